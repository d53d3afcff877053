"""One blocking round trip to the API server: read our Node, and patch it if it differs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx

from gpunode import __version__
from gpunode.base.errors import GpunodeError, describe
from gpunode.base.root import Root
from gpunode.config.settings import NodeConfig
from gpunode.model import Problem, Severity, Snapshot
from gpunode.node.credentials import Credentials, load_credentials
from gpunode.node.labels import label_patch

log = logging.getLogger(__name__)

REQUEST_TIMEOUT = 10


@dataclass(frozen=True)
class Outcome:
    node_name: str | None = None
    allocatable: Mapping[str, int] | None = None
    problem: Problem | None = None


def sync_node(root: Root, config: NodeConfig, snapshot: Snapshot) -> Outcome:
    try:
        credentials = load_credentials(root, config.kubeconfig)
    except GpunodeError as error:
        fix = "Join the node to a cluster, or set node.kubeconfig."
        return Outcome(config.name, problem=_unpublished("no_credentials", str(error), fix))

    name = config.name or credentials.node_name
    try:
        allocatable = _patch_labels(credentials, name, snapshot)["status"].get("allocatable", {})
        counts = {
            resource: _count(allocatable.get(resource, "0")) for resource in snapshot.resources
        }
    except httpx.HTTPStatusError as error:
        return Outcome(name, problem=_refusal(name, error.response))
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, KeyError) as error:
        cause = f"no usable answer from {credentials.server}: {describe(error)}"
        fix = "Check the route to the API server. gpunode keeps trying."
        return Outcome(name, problem=_unpublished("api_unreachable", cause, fix))
    return Outcome(name, counts)


def _patch_labels(credentials: Credentials, name: str, snapshot: Snapshot) -> Any:
    headers = {
        "User-Agent": f"gpunode/{__version__}",
        "Content-Type": "application/merge-patch+json",
    }
    if credentials.token:
        headers["Authorization"] = f"Bearer {credentials.token}"
    url = f"{credentials.server.rstrip('/')}/api/v1/nodes/{quote(name, safe='')}"
    extensions = {"sni_hostname": credentials.tls_server_name}
    with httpx.Client(
        verify=credentials.tls,
        proxy=credentials.proxy,
        headers=headers,
        timeout=REQUEST_TIMEOUT,
        trust_env=False,
    ) as client:
        node = client.get(url, extensions=extensions).raise_for_status().json()
        if patch := label_patch(node["metadata"], snapshot.labels, snapshot.conclusive):
            client.patch(url, json=patch, extensions=extensions).raise_for_status()
            log.info("changed %d labels on Node %s", len(patch["metadata"]["labels"]), name)
    return node


def _count(quantity: str) -> int:
    """Kubernetes writes a round thousand as `1k`."""
    return int(quantity.replace("k", "000"))


def _refusal(name: str, response: httpx.Response) -> Problem:
    if response.status_code == httpx.codes.NOT_FOUND:
        fix = "Wait for kubelet to register it, or set node.name."
        return _unpublished("not_found", f"the API server has no Node {name}", fix)
    try:
        detail = str(response.json()["message"])[:300]
    except (ValueError, KeyError, TypeError):
        detail = response.reason_phrase
    cause = f"the API server answered {response.status_code} for Node {name}: {detail}"
    return _unpublished("refused", cause, "Check kubelet's credentials, and node.name if set.")


def _unpublished(reason: str, cause: str, fix: str) -> Problem:
    return Problem(f"node.{reason}", Severity.WARNING, f"labels are not published: {cause}", fix)
