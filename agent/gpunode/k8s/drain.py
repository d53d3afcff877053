"""Evicts a node's pods, or some of them, as far as their disruption budgets allow.

`kubectl drain` cannot evict a named list of pods, which a MIG change needs.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from gpunode.host.changes import Changes
from gpunode.k8s.api import Api, ApiError, Object, controller_of, name_of
from gpunode.k8s.node_lock import NodeLock
from gpunode.k8s.selectors import Requirement
from gpunode.util.errors import GpunodeError
from gpunode.util.text import listed

BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
CORDON_TAINT = "node.kubernetes.io/unschedulable"
# The scheduler may place a pod elsewhere on another try. After this many, it evidently will not.
MAX_RETURNS = 3


def drain(lock: NodeLock, only: Collection[str], force: bool, timeout: float) -> Changes:
    """Cordons the node, evicts the pods named in `only` or else all pods, and waits for them.

    Unless `force` is set, a pod whose eviction would lose something is refused before the cordon.
    """
    api, evictions = lock.api, _Evictions(lock, only, force)
    evictions.refuse_losses(evictions.pods())
    lock.renew(timeout)
    changes = lock.cordon()
    pods = evictions.start()
    changes.actions += [f"evict {name_of(pod)}" for pod in pods]
    for pod in pods if api.dry_run else ():
        if budgets := _exhausted_budgets(api, pod):
            changes.warnings.append(f"{name_of(pod)} would wait for the budget {listed(budgets)}.")
    if left := api.wait_until_none(evictions.evict_remaining, timeout):
        raise GpunodeError(f"{lock.node} is not drained after {timeout:g} s: {'; '.join(left)}")
    changes.notes += (
        f"{name_of(pod)} came after the cordon, {_how_admitted(pod)}. It has no GPU, and stays."
        for pod in evictions.staying
    )
    return changes


class _Evictions:
    """The pods that one drain waits for: those that the cordon found, and later ones with a GPU.

    A controller may put a pod back on a cordoned node at once, so evicting whatever is there would
    never end.
    """

    def __init__(self, lock: NodeLock, only: Collection[str], force: bool) -> None:
        self._api = lock.api
        self._node = lock.node
        self._only = only
        self._force = force
        self._first_uids: set[str] = set()
        self._later_uids: set[str] = set()
        # For each controller, the number of polls that have found a new GPU pod of it.
        self._returns: Counter[str] = Counter()
        # The pods that came after the cordon and use no GPU.
        self.staying: list[Object] = []

    def pods(self) -> list[Object]:
        """Returns the node's pods that this drain covers."""
        pods = filter(_is_evictable, self._api.pods_on(self._node))
        return [pod for pod in pods if not self._only or name_of(pod) in self._only]

    def refuse_losses(self, pods: Sequence[Object]) -> None:
        """Raises if evicting any of the pods would lose something, unless the drain is forced."""
        losses = [f"{name_of(pod)} {loss}" for pod in pods if (loss := _loss(pod))]
        if losses and not self._force:
            raise GpunodeError(
                f"{listed(losses)}. Delete those pods, or set gpunode_fleet_drain_force."
            )

    def start(self) -> list[Object]:
        """Returns the pods that are there now, and takes them as the ones to wait for."""
        pods = self.pods()
        self._first_uids = set(map(_uid, pods))
        return pods

    def evict_remaining(self) -> list[str]:
        """Tries once to evict each pod that has to go, and returns why each may still be there."""
        pods = self.pods()
        later = [pod for pod in pods if _uid(pod) not in self._first_uids]
        self.staying = [pod for pod in later if not _may_use_gpu(pod)]
        going = [pod for pod in pods if pod not in self.staying]
        self.refuse_losses(going)
        self._count_returns([pod for pod in later if _may_use_gpu(pod)])
        return [
            f"{name_of(pod)} {_evict(self._api, pod)}"
            + (f", and came after the cordon, {_how_admitted(pod)}" if pod in later else "")
            for pod in going
        ]

    def _count_returns(self, pods: Sequence[Object]) -> None:
        new = [pod for pod in pods if _uid(pod) not in self._later_uids]
        self._later_uids.update(map(_uid, new))
        # Owners are told apart by name, since an operator may recreate the controller as well.
        by_owner = {_owner(pod): pod for pod in new}
        self._returns.update(by_owner.keys())
        for owner, pod in by_owner.items():
            if self._returns[owner] > MAX_RETURNS:
                raise GpunodeError(
                    f"{self._node} cannot be drained: {owner} keeps putting back a pod "
                    f"that asks for a device, now {name_of(pod)}, {_how_admitted(pod)}. "
                    "Change that, or scale it down, and run this again."
                )


def _uid(pod: Object) -> str:
    return str(pod["metadata"]["uid"])


def _owner(pod: Object) -> str:
    if controller := controller_of(pod):
        return f"{controller['kind']} {pod['metadata']['namespace']}/{controller['name']}"
    return f"whatever creates {name_of(pod)}"


def _may_use_gpu(pod: Object) -> bool:
    """Whether a pod asks for a device. Any extended resource counts: a pool can have any name."""
    spec = pod["spec"]
    containers = (*spec["containers"], *spec.get("initContainers", ()))
    all_limits = (container.get("resources", {}).get("limits", {}) for container in containers)
    names = (name for limits in all_limits for name, count in limits.items() if count != "0")
    return bool(spec.get("resourceClaims")) or any("/" in name for name in names)


def _how_admitted(pod: Object) -> str:
    """Returns a clause that says how a pod could start on a cordoned node."""
    for toleration in pod["spec"].get("tolerations", ()):
        if toleration.get("effect") in (None, "", "NoSchedule"):
            if not toleration.get("key"):
                return "as it tolerates every taint"
            if toleration["key"] == CORDON_TAINT:
                return f"as it tolerates {CORDON_TAINT}"
    return "as it sets nodeName or was being scheduled already"


def _is_evictable(pod: Object) -> bool:
    """Whether a drain evicts a pod. A DaemonSet's would return, and kubelet owns static pods."""
    has_ended = pod["status"].get("phase") in ("Succeeded", "Failed")
    return not has_ended and controller_of(pod).get("kind") not in ("DaemonSet", "Node")


def _loss(pod: Object) -> str | None:
    """Returns a clause that says what evicting the pod would lose for good, if anything."""
    if pod["metadata"].get("deletionTimestamp"):
        return None
    if not controller_of(pod):
        return "has no controller to recreate it"
    volumes = pod["spec"].get("volumes", ())
    media = (volume["emptyDir"].get("medium") for volume in volumes if "emptyDir" in volume)
    # An emptyDir in memory does not count, since nearly every GPU job has one for /dev/shm.
    return "has data in an emptyDir" if any(medium != "Memory" for medium in media) else None


def _evict(api: Api, pod: Object) -> str:
    """Requests the pod's eviction, and returns why it may still be there."""
    metadata = pod["metadata"]
    if not metadata.get("deletionTimestamp"):
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": metadata["name"]},
            "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
        }
        path = "/api/v1/namespaces/{namespace}/pods/{name}/eviction".format(**metadata)
        try:
            api.create(path, eviction)
        except ApiError as error:
            # A namespace that is being deleted forbids evictions, but its pods go anyway.
            if error.reason == "Forbidden" and "being terminated" not in str(error):
                raise
            budgets = _exhausted_budgets(api, pod)
            return f"waits for the budget {listed(budgets)}" if budgets else f"stays: {error}"
    return "is still terminating"


def _exhausted_budgets(api: Api, pod: Object) -> list[str]:
    """Returns the disruption budgets that cover the pod and allow no disruption now."""
    namespace, labels = pod["metadata"]["namespace"], pod["metadata"].get("labels") or {}
    try:
        budgets = api.items(BUDGETS, fieldSelector=f"metadata.namespace={namespace}")
    except ApiError as error:
        if error.reason != "Forbidden":
            raise
        return []  # Kubelet may not read budgets. A refused eviction still names the budget.
    return [
        name_of(budget)
        for budget in budgets
        if not budget["status"].get("disruptionsAllowed")
        and (selector := budget["spec"].get("selector")) is not None
        and all(requirement.is_met_by(labels) for requirement in _requirements(selector))
    ]


def _requirements(selector: Object) -> list[Requirement]:
    labels, terms = selector.get("matchLabels", {}), selector.get("matchExpressions", ())
    return [
        *(Requirement(key, "In", [value]) for key, value in labels.items()),
        *(Requirement(term["key"], term["operator"], term.get("values", ())) for term in terms),
    ]
