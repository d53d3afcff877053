"""Reaches the API server from a host, with the credentials of its kubelet.

That identity can lock, cordon and uncordon its own Node, and list and evict that Node's pods. It
cannot read or change another Node, change taints, or read DaemonSets and disruption budgets. So it
cannot count how many nodes are out of service, and it learns of a budget only from a refused
eviction. The API server enforces budgets all the same.
"""

import contextlib
from typing import Any

import httpx

from gpunode.config.settings import NodeConfig
from gpunode.k8s.api import Api, ApiError, Method, Object
from gpunode.k8s.client import CONNECTION_ERRORS, http_client
from gpunode.k8s.credentials import load_credentials
from gpunode.util.errors import describe
from gpunode.util.root import Root

TIMEOUT = 30


class KubeletApi(Api):
    """Reads the credentials again for each request, since kubelet may rotate them in a drain."""

    def __init__(self, root: Root, config: NodeConfig, dry_run: bool = False) -> None:
        super().__init__(dry_run)
        self._root = root
        self._config = config

    def request(self, method: Method, path: str, body: Object | None = None) -> Any:
        credentials = load_credentials(self._root, self._config.kubeconfig)
        try:
            with http_client(credentials, TIMEOUT) as client:
                response = client.request(
                    method,
                    credentials.server.rstrip("/") + path,
                    json=body,
                )
            if not response.is_success:
                raise _refusal(response)
            return response.json()
        except CONNECTION_ERRORS as error:
            cause = f"no usable answer from {credentials.route}: {describe(error)}"
            raise ApiError(cause) from None


def _refusal(response: httpx.Response) -> ApiError:
    """Returns the error for a Status object. Its causes name the budget that blocks an eviction."""
    prefix = f"the API server answered {response.status_code}"
    # A proxy in between may answer with something other than a Status.
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        status = response.json()
        causes = (cause["message"] for cause in status.get("details", {}).get("causes", ()))
        return ApiError(f"{prefix}: {' '.join([status['message'], *causes])}", status.get("reason"))
    return ApiError(f"{prefix}: {response.reason_phrase}")
