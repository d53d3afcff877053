"""Evicts a node's pods, or some of them, as far as their disruption budgets allow."""

from collections import Counter
from collections.abc import Collection, Sequence

from gpunode.fleet.claim import Claim
from gpunode.fleet.cluster import Cluster, ClusterError, Object, controller_of, name_of
from gpunode.host.changes import Changes
from gpunode.k8s.selectors import Requirement
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed

BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
CORDON_TAINT = "node.kubernetes.io/unschedulable"
# The scheduler may place a pod elsewhere on another try. After this many, it evidently will not.
MAX_RETURNS = 3


def drain(claim: Claim, only: Collection[str], force: bool, timeout: float) -> Changes:
    """With no names in `only`, all pods. What cannot be evicted is refused before the cordon."""
    cluster, evictions = claim.cluster, _Evictions(claim, only, force)
    evictions.refuse_losses(evictions.pods())
    claim.confirm(timeout)
    changes = claim.cordon()
    pods = evictions.start()
    changes.actions += [f"evict {name_of(pod)}" for pod in pods]
    for pod in pods if cluster.dry_run else ():
        if budgets := _spent_budgets(cluster, pod):
            changes.warnings.append(f"{name_of(pod)} would wait for the budget {listed(budgets)}.")
    if left := cluster.wait_until_none(evictions.evict_remaining, timeout):
        raise GpunodeError(f"{claim.node} is not drained after {timeout:g} s: {'; '.join(left)}")
    changes.notes += (
        f"{name_of(pod)} came after the cordon, {_way_past_cordon(pod)}. It has no GPU, and stays."
        for pod in evictions.staying
    )
    return changes


class _Evictions:
    """The pods that one drain waits for: those that the cordon found, and later ones with a GPU.

    A controller may put a pod back on a cordoned node at once, so evicting whatever is there would
    never end.
    """

    def __init__(self, claim: Claim, only: Collection[str], force: bool) -> None:
        self._claim = claim
        self._only = only
        self._force = force
        self._first_uids: set[str] = set()
        self._later_uids: set[str] = set()
        # By controller, how many rounds have found a new GPU pod of it.
        self._returns: Counter[str] = Counter()
        self.staying: list[Object] = []

    def pods(self) -> list[Object]:
        pods = filter(_is_evictable, self._claim.cluster.pods_on(self._claim.node))
        return [pod for pod in pods if not self._only or name_of(pod) in self._only]

    def refuse_losses(self, pods: Sequence[Object]) -> None:
        losses = [f"{name_of(pod)} {why}" for pod in pods if (why := _loss(pod))]
        if losses and not self._force:
            raise GpunodeError(f"{listed(losses)}: end them, or set gpunode_fleet_drain_force")

    def start(self) -> list[Object]:
        """Returns the pods that are there now, and takes them as the ones to wait for."""
        pods = self.pods()
        self._first_uids = set(map(_uid, pods))
        return pods

    def evict_remaining(self) -> list[str]:
        """Evicts once each pod that has to go, and returns why each may still be there."""
        pods = self.pods()
        later = [pod for pod in pods if _uid(pod) not in self._first_uids]
        self.staying = [pod for pod in later if not _may_use_gpu(pod)]
        going = [pod for pod in pods if pod not in self.staying]
        self.refuse_losses(going)
        self._count_returns([pod for pod in later if _may_use_gpu(pod)])
        return [
            f"{name_of(pod)} {_evict(self._claim.cluster, pod)}"
            + (f", and came after the cordon, {_way_past_cordon(pod)}" if pod in later else "")
            for pod in going
        ]

    def _count_returns(self, pods: Sequence[Object]) -> None:
        new = [pod for pod in pods if _uid(pod) not in self._later_uids]
        self._later_uids.update(map(_uid, new))
        # By name, since an operator may make the pod's controller anew as well.
        by_owner = {_owner(pod): pod for pod in new}
        self._returns.update(by_owner.keys())
        for owner, pod in by_owner.items():
            if self._returns[owner] > MAX_RETURNS:
                raise GpunodeError(
                    f"{self._claim.node} cannot be drained: {owner} keeps putting back a pod "
                    f"that asks for a device, now {name_of(pod)}, {_way_past_cordon(pod)}. "
                    "Change that, or scale it down, and run this again."
                )


def _uid(pod: Object) -> str:
    return str(pod["metadata"]["uid"])


def _owner(pod: Object) -> str:
    if controller := controller_of(pod):
        return f"{controller['kind']} {pod['metadata']['namespace']}/{controller['name']}"
    return f"whatever creates {name_of(pod)}"


def _may_use_gpu(pod: Object) -> bool:
    """Whether it asks for a device. Any extended resource counts, as a pool can have any name."""
    spec = pod["spec"]
    containers = (*spec["containers"], *spec.get("initContainers", ()))
    limits = (container.get("resources", {}).get("limits", {}) for container in containers)
    names = (name for each in limits for name, count in each.items() if count != "0")
    return bool(spec.get("resourceClaims")) or any("/" in name for name in names)


def _way_past_cordon(pod: Object) -> str:
    for toleration in pod["spec"].get("tolerations", ()):
        if toleration.get("effect") in (None, "", "NoSchedule"):
            if not toleration.get("key"):
                return "as it tolerates every taint"
            if toleration["key"] == CORDON_TAINT:
                return f"as it tolerates {CORDON_TAINT}"
    return "as it sets nodeName or was being scheduled already"


def _is_evictable(pod: Object) -> bool:
    """A DaemonSet's pod would be back at once, and a static one is kubelet's own."""
    has_ended = pod["status"].get("phase") in ("Succeeded", "Failed")
    return not has_ended and controller_of(pod).get("kind") not in ("DaemonSet", "Node")


def _loss(pod: Object) -> str | None:
    if pod["metadata"].get("deletionTimestamp"):
        return None
    if not controller_of(pod):
        return "has no controller to make it again"
    scratch = (each["emptyDir"] for each in pod["spec"].get("volumes", ()) if "emptyDir" in each)
    # Nearly every GPU job has one in memory, for /dev/shm.
    return "has data in an emptyDir" if any(e.get("medium") != "Memory" for e in scratch) else None


def _evict(cluster: Cluster, pod: Object) -> str:
    """Returns why the pod may still be there."""
    metadata = pod["metadata"]
    if not metadata.get("deletionTimestamp"):
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": metadata["name"]},
            "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
        }
        try:
            path = "/api/v1/namespaces/{namespace}/pods/{name}/eviction".format(**metadata)
            cluster.create(path, eviction)
        except ClusterError as error:
            if error.reason == "Forbidden" and "being terminated" not in str(error):
                raise
            budgets = _spent_budgets(cluster, pod)
            return f"waits for the budget {listed(budgets)}" if budgets else f"stays: {error}"
    return "is still ending"


def _spent_budgets(cluster: Cluster, pod: Object) -> Sequence[str]:
    namespace, labels = pod["metadata"]["namespace"], pod["metadata"].get("labels") or {}
    return [
        name_of(budget)
        for budget in cluster.items(BUDGETS, fieldSelector=f"metadata.namespace={namespace}")
        if not budget["status"].get("disruptionsAllowed")
        and (selector := budget["spec"].get("selector")) is not None
        and all(each.is_met_by(labels) for each in _requirements(selector))
    ]


def _requirements(selector: Object) -> list[Requirement]:
    exact = [Requirement(k, "In", [v]) for k, v in selector.get("matchLabels", {}).items()]
    expressions = selector.get("matchExpressions", ())
    return exact + [Requirement(e["key"], e["operator"], e.get("values", ())) for e in expressions]
