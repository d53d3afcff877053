"""Our resources and device IDs beside those that kubelet has been told of."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from gpunode.base.text import counted, listed
from gpunode.model import Snapshot, Unit, unit_id_of

IdsByResource = Mapping[str, Set[str]]


@dataclass(frozen=True)
class Comparison:
    name: str
    kept: int
    lost: list[str]
    added: list[str]
    # Kubelet names only healthy devices. These many more are in the Node's capacity.
    unnamed: int
    withdrawn: list[str]

    def obstacles(self) -> Iterator[str]:
        for verb, ids, allowed in (("lose", self.lost, 0), ("gain", self.added, self.unnamed)):
            if len(ids) > allowed:
                yield f"{self.name} would {verb} {counted(len(ids), 'ID')}: {listed(ids, 2)}"


def of_gpus(snapshot: Snapshot, ids: IdsByResource) -> IdsByResource:
    """Without the resources of network cards and the like."""
    known = {gpu.id for gpu in snapshot.gpus}
    known |= {each.id for gpu in snapshot.gpus for each in gpu.makeup.slices}
    return {
        name: own
        for name, own in ids.items()
        if name in snapshot.resources or known.intersection(map(unit_id_of, own))
    }


def unexplained(
    snapshot: Snapshot, advertised: IdsByResource, capacity: Mapping[str, int]
) -> Iterator[str]:
    """For a plugin that is down just now, the Node's capacity is all that there is to go by."""
    silent = {each.domain for each in snapshot.inventories}
    silent -= {name.partition("/")[0] for name in advertised}
    for name, count in sorted(capacity.items()):
        (domain, _, short), offer = name.partition("/"), snapshot.resources.get(name)
        is_of_gpus = domain in silent and (offer or short.startswith(("gpu", "mig-")))
        if is_of_gpus and count not in (0, offer and offer.total):
            yield f"the Node has {count} of {name}, whose plugin does not say just now which"


def compare(
    snapshot: Snapshot,
    planned: Sequence[Unit],
    advertised: IdsByResource,
    held: IdsByResource,
    capacity: Mapping[str, int],
) -> Iterator[Comparison]:
    """Compares each resource with what we would offer once no change waits for a pod.

    Where a vendor has no plugin now, all of ours may come, and only what pods hold counts.
    """
    offered = [unit for offer in snapshot.resources.values() for unit in offer.units]
    withdrawn = {unit.id for unit in offered if unit.fault and unit.fault.id != "pool.waiting"}
    by_name: dict[str, list[Unit]] = {}
    for unit in planned:
        if unit.terms:
            by_name.setdefault(unit.terms.resource, []).append(unit)
    domains = {name.partition("/")[0] for name in advertised}
    for name in sorted({*advertised, *held, *by_name}):
        units = by_name.get(name, [])
        ours = {each for unit in units for each in unit.device_ids}
        theirs = {*advertised.get(name, ()), *held.get(name, ())}
        room = capacity.get(name, 0) if name.partition("/")[0] in domains else len(ours)
        yield Comparison(
            name,
            kept=len(theirs & ours),
            lost=sorted(theirs - ours),
            added=sorted(ours - theirs),
            unnamed=max(0, room - len(theirs)),
            withdrawn=[unit.id for unit in units if unit.fault or unit.id in withdrawn],
        )
