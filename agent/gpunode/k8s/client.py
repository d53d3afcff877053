"""Blocking calls to the API server about this host's own Node, as its kubelet."""

import contextlib
import json
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import httpx

from gpunode import __version__
from gpunode.config.settings import NodeConfig
from gpunode.k8s.credentials import Credentials, load_credentials
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

REQUEST_TIMEOUT = 10
# A silent connection is found out, and a rotated certificate taken up, within this time.
WATCH_SECONDS = (120, 240)
MAX_RETRY_AFTER = 300
# Strategic, so that conditions are merged by their type.
PATCH_TYPE = "application/strategic-merge-patch+json"
OBJECTIONS = (httpx.codes.BAD_REQUEST, httpx.codes.FORBIDDEN, httpx.codes.UNPROCESSABLE_ENTITY)


class NodeError(GpunodeError):
    def __init__(self, reason: str, cause: str, fix: str, node_name: str | None) -> None:
        super().__init__(cause)
        self.id = f"node.{reason}"
        self.fix = fix
        self.node_name = node_name
        self.retry_after = 0.0


class NodeApi:
    def __init__(self, client: httpx.Client, credentials: Credentials, name: str) -> None:
        self.name = name
        self._client = client
        core = f"{credentials.server.rstrip('/')}/api/v1"
        self._nodes_url = f"{core}/nodes"
        self._url = f"{core}/nodes/{quote(name, safe='')}"
        self._namespaces_url = f"{core}/namespaces"
        self._extensions = {"sni_hostname": credentials.tls_server_name}

    def get(self) -> Any:
        return self._client.get(self._url, extensions=self._extensions).raise_for_status().json()

    def get_pod(self, namespace: str, name: str) -> Any:
        """Returns a pod of this node, or None if it is gone or may not be read."""
        url = f"{self._namespaces_url}/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"
        reply = self._client.get(url, extensions=self._extensions)
        is_out_of_reach = reply.status_code in (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND)
        return None if is_out_of_reach else reply.raise_for_status().json()

    def patch(self, patch: Mapping[str, Any], subresource: str = "") -> None:
        self._patch(self._url + subresource, patch).raise_for_status()

    def try_patch(self, patch: Mapping[str, Any]) -> str | None:
        """Returns the server's objection to what the patch says."""
        reply = self._patch(self._url, patch)
        if reply.status_code in OBJECTIONS:
            return _detail(reply)
        reply.raise_for_status()
        return None

    def watch(self, tell: Callable[[Any], bool]) -> None:
        """Tell the Node as it is and at each change, until the watch ends or `tell` says no."""
        # Over an older etcd, the server cannot prove its cache fresh. Then take it as it is.
        if self._watch(tell, {}) == httpx.codes.GATEWAY_TIMEOUT:
            self._watch(tell, {"resourceVersion": "0"})

    def _watch(self, tell: Callable[[Any], bool], start: Mapping[str, str]) -> int | None:
        """Returns the code of the error with which the server has ended it."""
        seconds = random.randint(*WATCH_SECONDS)
        query = {"fieldSelector": f"metadata.name={self.name}", "timeoutSeconds": str(seconds)}
        with self._client.stream(
            "GET",
            self._nodes_url,
            params={"watch": "true", **query, **start},
            timeout=httpx.Timeout(REQUEST_TIMEOUT, read=seconds + REQUEST_TIMEOUT),
            extensions=self._extensions,
        ) as reply:
            if not reply.is_success:
                reply.read()
                reply.raise_for_status()
            # Not iter_lines, which also splits at separators that JSON leaves in its strings.
            unfinished = b""
            for chunk in reply.iter_bytes():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        return int(event["object"].get("code", 0))
                    if event["type"] in ("ADDED", "MODIFIED") and not tell(event["object"]):
                        return None
        return None

    def record_event(self, event: Mapping[str, Any]) -> None:
        """Update the Event of that name, or create it. A kubelet may not read Events."""
        url = f"{self._namespaces_url}/{event['metadata'].get('namespace', 'default')}/events"
        reply = self._patch(f"{url}/{event['metadata']['name']}", event)
        if reply.status_code == httpx.codes.NOT_FOUND:
            reply = self._client.post(url, json=event, extensions=self._extensions)
        reply.raise_for_status()

    def _patch(self, url: str, patch: Mapping[str, Any]) -> httpx.Response:
        headers = {"Content-Type": PATCH_TYPE}
        return self._client.patch(url, json=patch, headers=headers, extensions=self._extensions)


@contextlib.contextmanager
def open_node(
    root: Root, config: NodeConfig, timeout: float = REQUEST_TIMEOUT
) -> Iterator[NodeApi]:
    """Whatever goes wrong inside, an answer of the wrong shape included, is a NodeError."""
    try:
        credentials = load_credentials(root, config.kubeconfig)
    except GpunodeError as error:
        fix = "Join the node to a cluster, or set node.kubeconfig."
        raise NodeError("no_credentials", str(error), fix, config.name) from None

    name = config.name or credentials.node_name
    headers = {"User-Agent": f"gpunode/{__version__}"}
    if credentials.token:
        headers["Authorization"] = f"Bearer {credentials.token}"
    try:
        with httpx.Client(
            verify=credentials.tls,
            proxy=credentials.proxy,
            headers=headers,
            timeout=timeout,
            trust_env=False,
        ) as client:
            yield NodeApi(client, credentials, name)
    except httpx.HTTPStatusError as error:
        raise _refusal(name, error.response) from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, KeyError, TypeError) as error:
        cause = f"no usable answer from {credentials.server}: {describe(error)}"
        fix = "Check the route to the API server."
        raise NodeError("api_unreachable", cause, fix, name) from None


def allocatable(node: Any, resource: str) -> int:
    return _count(node["status"].get("allocatable", {}).get(resource, "0"))


def capacities(node: Any) -> dict[str, int]:
    quantities = node["status"].get("capacity", {}).items()
    return {name: _count(text) for name, text in quantities if re.fullmatch("[0-9]+k?", text)}


def _count(quantity: str) -> int:
    # Kubernetes writes a round thousand as `1k`.
    return int(quantity.replace("k", "000"))


def _refusal(name: str, response: httpx.Response) -> NodeError:
    if response.status_code == httpx.codes.NOT_FOUND:
        fix = "Wait for kubelet to register it, or set node.name."
        return NodeError("not_found", f"the API server has no Node {name}", fix, name)
    cause = f"the API server answered {response.status_code} for Node {name}: {_detail(response)}"
    if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
        return NodeError(
            "refused", cause, "Check kubelet's credentials, and node.name if set.", name
        )
    error = NodeError("throttled", cause, "gpunode waits as long as it is told to.", name)
    seconds = response.headers.get("Retry-After", "")
    asked = min(int(seconds[:9]), MAX_RETRY_AFTER) if seconds.isdecimal() else 1
    error.retry_after = asked * random.uniform(1, 1.3)
    return error


def _detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["message"])[:300]
    except (ValueError, KeyError, TypeError):
        return response.reason_phrase
