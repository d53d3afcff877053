"""Blocking calls to the API server about this host's own Node, with kubelet's credentials."""

import contextlib
import json
import math
import random
import re
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote

import httpx
from socksio import SOCKSError

from gpunode import __version__
from gpunode.config.settings import NodeConfig
from gpunode.k8s.credentials import JOIN, Credentials, CredentialsError, load_credentials
from gpunode.model import ProblemId, problem_ids
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root

REQUEST_TIMEOUT = 10
# A watch lasts a random time in this range. That bounds how long it takes to notice a dead
# connection, or to start using a rotated certificate.
WATCH_SECONDS = (120, 240)
MAX_RETRY_AFTER = 300
# A strategic merge patch merges conditions by their type, and so keeps the other conditions.
PATCH_TYPE = "application/strategic-merge-patch+json"
# The statuses with which the API server rejects the content of a patch.
REJECTIONS = (httpx.codes.BAD_REQUEST, httpx.codes.FORBIDDEN, httpx.codes.UNPROCESSABLE_ENTITY)
CONNECTION_ERRORS = (httpx.HTTPError, httpx.InvalidURL, SOCKSError, OSError, ValueError)


class NodeError(GpunodeError):
    """A call to the API server failed. `id` and `fix` describe it as a problem."""

    def __init__(self, problem_id: ProblemId, cause: str, fix: str, node_name: str | None) -> None:
        super().__init__(cause)
        self.id = problem_id
        self.fix = fix
        self.node_name = node_name
        # How many seconds the API server has asked us to wait.
        self.retry_after = 0.0


class NodeApi:
    """The calls about one Node. `open_node` creates it, and turns its errors into NodeError."""

    def __init__(self, client: httpx.Client, credentials: Credentials, name: str) -> None:
        self.name = name
        self._client = client
        core = f"{credentials.server.rstrip('/')}/api/v1"
        self._nodes_url = f"{core}/nodes"
        self._url = f"{core}/nodes/{quote(name, safe='')}"
        self._namespaces_url = f"{core}/namespaces"

    def get(self) -> Any:
        """Returns the Node object."""
        return self._client.get(self._url).raise_for_status().json()

    def get_pod(self, namespace: str, name: str) -> Any:
        """Returns a pod of this node, or None if it is gone or may not be read."""
        url = f"{self._namespaces_url}/{quote(namespace, safe='')}/pods/{quote(name, safe='')}"
        response = self._client.get(url)
        is_unavailable = response.status_code in (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND)
        return None if is_unavailable else response.raise_for_status().json()

    def patch(self, patch: Mapping[str, Any], subresource: str = "") -> None:
        self._patch(self._url + subresource, patch).raise_for_status()

    def try_patch(self, patch: Mapping[str, Any]) -> str | None:
        """Patches the Node. Returns the API server's message if it rejects the patch, or None."""
        response = self._patch(self._url, patch)
        if response.status_code in REJECTIONS:
            return _detail(response)
        response.raise_for_status()
        return None

    def watch(self, on_node: Callable[[Any], bool]) -> None:
        """Calls `on_node` with the Node, now and at each change, until the watch ends.

        The watch also ends when `on_node` returns false.
        """
        # With an older etcd, the API server times out because it cannot prove that its cache is
        # current. In that case, accept the cached Node.
        if self._watch(on_node, {}) == httpx.codes.GATEWAY_TIMEOUT:
            self._watch(on_node, {"resourceVersion": "0"})

    def _watch(self, on_node: Callable[[Any], bool], start: Mapping[str, str]) -> int | None:
        """Runs one watch, and returns the code of the error that ended it, if any."""
        seconds = random.randint(*WATCH_SECONDS)
        query = {"fieldSelector": f"metadata.name={self.name}", "timeoutSeconds": str(seconds)}
        with self._client.stream(
            "GET",
            self._nodes_url,
            params={"watch": "true", **query, **start},
            timeout=httpx.Timeout(REQUEST_TIMEOUT, read=seconds + REQUEST_TIMEOUT),
        ) as response:
            if not response.is_success:
                response.read()
                response.raise_for_status()
            # iter_lines is avoided, since it also splits at separators that JSON allows in strings.
            unfinished = b""
            for chunk in response.iter_bytes():
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        return int(event["object"].get("code", 0))
                    if event["type"] in ("ADDED", "MODIFIED") and not on_node(event["object"]):
                        return None
        return None

    def record_event(self, event: Mapping[str, Any]) -> None:
        """Updates the Event of that name, or creates it. Kubelet may not read Events to check."""
        url = f"{self._namespaces_url}/{event['metadata'].get('namespace', 'default')}/events"
        response = self._patch(f"{url}/{event['metadata']['name']}", event)
        if response.status_code == httpx.codes.NOT_FOUND:
            response = self._client.post(url, json=event)
        response.raise_for_status()

    def _patch(self, url: str, patch: Mapping[str, Any]) -> httpx.Response:
        headers = {"Content-Type": PATCH_TYPE}
        return self._client.patch(url, json=patch, headers=headers)


def http_client(credentials: Credentials, timeout: float) -> httpx.Client:
    """Returns a client that logs in with these credentials, through their proxy if any."""
    headers = {"User-Agent": f"gpunode/{__version__}"}
    if credentials.token:
        headers["Authorization"] = f"Bearer {credentials.token}"
    return httpx.Client(
        verify=credentials.tls,
        proxy=credentials.proxy,
        headers=headers,
        timeout=timeout,
        trust_env=False,
        event_hooks={"request": [partial(_limit_socks_handshake, timeout)]},
    )


def _limit_socks_handshake(timeout: float, request: httpx.Request) -> None:
    """Has the kernel time out the reads of a SOCKS handshake, for which httpcore sets no limit."""

    def trace(event: str, details: Mapping[str, Any]) -> None:
        if event == "socks.connect_tcp.complete":
            connection = details["return_value"].get_extra_info("socket")
            limit = struct.pack("ll", math.ceil(timeout), 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)

    request.extensions["trace"] = trace


@contextlib.contextmanager
def open_node(
    root: Root, config: NodeConfig, timeout: float = REQUEST_TIMEOUT
) -> Iterator[NodeApi]:
    """Yields the API for this host's Node.

    Any failure in the block, including a response of the wrong shape, is raised as a NodeError.
    """
    try:
        credentials = load_credentials(root, config.kubeconfig)
    except GpunodeError as error:
        fix = error.fix if isinstance(error, CredentialsError) else JOIN
        raise NodeError(problem_ids.NODE_NO_CREDENTIALS, str(error), fix, config.name) from None

    name = config.name or credentials.node_name
    try:
        with http_client(credentials, timeout) as client:
            yield NodeApi(client, credentials, name)
    except httpx.HTTPStatusError as error:
        raise _error_for(name, error.response) from None
    except (*CONNECTION_ERRORS, KeyError, TypeError) as error:
        cause = f"no valid response from {credentials.route}: {describe(error)}"
        fix = "Check that this host can reach the API server."
        raise NodeError(problem_ids.NODE_API_UNREACHABLE, cause, fix, name) from None


def allocatable(node: Any, resource: str) -> int:
    """Returns a Node's allocatable count of a resource."""
    return _count(node["status"].get("allocatable", {}).get(resource, "0"))


def capacities(node: Any) -> dict[str, int]:
    """Returns a Node's capacity of each resource that is a plain count."""
    quantities = node["status"].get("capacity", {}).items()
    return {name: _count(text) for name, text in quantities if re.fullmatch("[0-9]+k?", text)}


def _count(quantity: str) -> int:
    # Kubernetes writes a round thousand as `1k`.
    return int(quantity.replace("k", "000"))


def _error_for(name: str, response: httpx.Response) -> NodeError:
    if response.status_code == httpx.codes.NOT_FOUND:
        fix = "Wait for kubelet to register it, or set node.name."
        return NodeError(
            problem_ids.NODE_NOT_FOUND, f"the API server has no Node {name}", fix, name
        )
    cause = f"the API server answered {response.status_code} for Node {name}: {_detail(response)}"
    if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
        fix = "Check kubelet's credentials, and node.name if it is set."
        return NodeError(problem_ids.NODE_REFUSED, cause, fix, name)
    fix = "gpunode tries again after the delay that the API server asked for."
    error = NodeError(problem_ids.NODE_THROTTLED, cause, fix, name)
    seconds = response.headers.get("Retry-After", "")
    asked = min(int(seconds[:9]), MAX_RETRY_AFTER) if seconds.isdecimal() else 1
    error.retry_after = asked * random.uniform(1, 1.3)
    return error


def _detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["message"])[:300]
    except (ValueError, KeyError, TypeError):
        return response.reason_phrase
