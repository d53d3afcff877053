"""Finds the public addresses from which a scraper inside the cluster may reach a host."""

from collections.abc import Callable, Iterator

from gpunode.k8s.api import Api, ApiError, Object
from gpunode.util.networks import NetworkSet, public_networks
from gpunode.util.text import listed


def cluster_networks(api: Api) -> tuple[list[str], list[str]]:
    """Returns the public addresses and ranges of the nodes and pods, and any warnings.

    A pod's request to another node often has its own node's address, since the CNI masquerades it.
    """
    warnings = []

    def read(path: str, addresses_of: Callable[[Object], Iterator[str]]) -> list[str]:
        try:
            return [text for item in api.paged_items(path) for text in addresses_of(item)]
        except ApiError as error:
            if error.reason == "Forbidden":
                warnings.append(f"Some pods' addresses may be missing. {error}")
            elif error.reason != "NotFound":  # The cluster does not use that CNI.
                raise
            return []

    known = [text for node in api.paged_items("/api/v1/nodes") for text in _of_node(node)]
    known += read("/apis/crd.projectcalico.org/v1/ippools", _of_calico_pool)
    known += read("/apis/cilium.io/v2/ciliumnodes", _of_cilium_node)
    covered = NetworkSet(public_networks(known))
    pods = read("/api/v1/pods", _of_pod)
    if uncovered := [
        text
        for text in pods
        if any(network.network_address not in covered for network in public_networks([text]))
    ]:
        warnings.append(
            f"The public pod addresses {listed(uncovered, 3)} are in no range that the cluster "
            "names. They are allowed, but a new pod may get another address. Add the CNI's range "
            "to metrics.allow."
        )
    return [str(network) for network in public_networks([*known, *uncovered])], warnings


def _of_node(node: Object) -> Iterator[str]:
    yield from node["spec"].get("podCIDRs") or ()
    for address in node["status"].get("addresses") or ():
        if address["type"] in ("InternalIP", "ExternalIP"):
            yield address["address"]


def _of_calico_pool(pool: Object) -> Iterator[str]:
    spec = pool.get("spec") or {}
    if spec.get("allowedUses") != ["LoadBalancer"]:
        yield spec.get("cidr", "")


def _of_cilium_node(node: Object) -> Iterator[str]:
    ipam = (node.get("spec") or {}).get("ipam") or {}
    yield from ipam.get("podCIDRs") or ()
    for pool in (ipam.get("pools") or {}).get("allocated") or ():
        yield from pool.get("cidrs") or ()


def _of_pod(pod: Object) -> Iterator[str]:
    """Yields a pod's addresses, unless it has ended and they may be someone else's by now."""
    if pod["status"].get("phase") not in ("Succeeded", "Failed"):
        yield from (entry["ip"] for entry in pod["status"].get("podIPs") or ())
