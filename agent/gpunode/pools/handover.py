"""Keeps a GPU on its old terms for as long as a pod holds it, so that none is given out twice.

The pods' own device IDs and Allocate responses decide. What we remember of our earlier offers may
be missing or out of date, so it can only add a reason to wait.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpunode.base.text import listed
from gpunode.model import (
    Allocation,
    AllocationState,
    AllocationView,
    Certainty,
    Problem,
    Severity,
    Sharing,
    Terms,
    Unit,
)
from gpunode.pools.responses import fits, is_mps_client, is_renumbered, terms_behind

KUBELET_IS_SILENT = Problem(
    "pool.waiting",
    Severity.WARNING,
    "a change waits, since kubelet does not say which GPUs its pods hold",
    "See whether kubelet runs, and can read its kubelet_internal_checkpoint.",
)


@dataclass(frozen=True)
class Served:
    """How a unit was last offered. These fields are stored: see docs/pools.md."""

    gpu_id: str
    index: str
    terms: Terms | None = None
    device_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Handover:
    offered: Sequence[Unit]
    served: Mapping[str, Served]
    problems: Sequence[Problem] = ()
    # The allocations that a change waits for.
    awaited: Sequence[Allocation] = ()
    is_done: bool = True


def hand_over(
    wanted: Sequence[Unit], served: Mapping[str, Served], view: AllocationView
) -> Handover:
    """Returns what can be offered now: `wanted`, except where that conflicts with a pod."""
    units = {unit.id: unit for unit in wanted}
    target = {unit.id: _as_served(unit, served.get(unit.id)) for unit in wanted}
    places = {key: each for key, each in served.items() if each.gpu_id in units} | target
    by_unit = _by_unit(view.allocations, places, wanted)
    held = {
        key: own for key, own in by_unit.items() if _must_wait(units.get(key), served.get(key), own)
    }
    waits = {key: _waiting(places[key].index, own) for key, own in held.items()}
    unsure = _unsure_gpus(wanted, served, view.certainty)
    holders = [(places[key], units.get(key)) for key in held]
    blocked = {
        unit.id
        for unit in wanted
        if unit.id not in held and _is_blocked(unit, served.get(unit.id), holders)
    }

    is_known = view.certainty is not Certainty.UNKNOWN
    returning = {key for key in held if is_known and _may_return(key, by_unit, places)}

    offered: list[Unit] = []
    for unit in wanted:
        if unit.id in held:
            offered += _outgoing(unit, served.get(unit.id), held[unit.id], unit.id in returning)
        elif unit.terms and unit.id not in blocked and unit.gpu_id not in unsure:
            offered.append(unit)
    for key in sorted(held.keys() - units.keys()):
        place = places[key]
        gone = replace(units[place.gpu_id], id=key, index=place.index, device_nodes=())
        offered += _outgoing(replace(gone, fault=waits[key]), place, held[key], False)

    # Only a device list makes kubelet write its checkpoint, so a GPU that waits is never unlisted.
    causes = dict.fromkeys(unsure, KUBELET_IS_SILENT)
    causes |= {places[key].gpu_id: problem for key, problem in waits.items()}
    unlisted = causes.keys() - {unit.gpu_id for unit in offered}
    offered += [
        replace(unit, fault=unit.fault or causes[unit.gpu_id])
        for unit in wanted
        if unit.terms and unit.gpu_id in unlisted
    ]

    pending = held.keys() | blocked | {key for key, each in places.items() if each.gpu_id in unsure}
    kept = {key: each for key, each in served.items() if key in pending or key not in places}
    return Handover(
        offered,
        kept | {key: each for key, each in target.items() if key not in pending},
        [*waits.values(), *([KUBELET_IS_SILENT] if unsure else [])],
        [allocation for own in held.values() for allocation in own],
        is_done=not pending,
    )


def _as_served(unit: Unit, before: Served | None) -> Served:
    if before and not unit.device_nodes:  # Where it is cannot be seen just now.
        return replace(before, terms=unit.terms)
    return Served(unit.gpu_id, unit.index, unit.terms, unit.device_nodes)


def _by_unit(
    allocations: Sequence[Allocation], unit_ids: Collection[str], units: Sequence[Unit]
) -> dict[str, list[Allocation]]:
    by_unit: dict[str, list[Allocation]] = {}
    for allocation in allocations:
        for key in allocation.units_among(unit_ids) or _by_device_node(allocation, units):
            by_unit.setdefault(key, []).append(allocation)
    return by_unit


def _by_device_node(allocation: Allocation, units: Sequence[Unit]) -> list[str]:
    """Returns the GPUs of a pod whose plugin, like GKE's, has no UUID in its IDs or responses.

    Only the vendor's own resources count, since others hand out /dev/dri for displays and video.
    """
    nodes = set(allocation.response.devices.values()) if allocation.response else set()
    return [
        unit.id
        for unit in units
        if unit.is_whole and not nodes.isdisjoint(unit.device_nodes)
        if _is_vendors(allocation.resource, unit)
    ]


def _is_vendors(resource: str, unit: Unit) -> bool:
    return resource.partition("/")[0] == unit.stock_name.partition("/")[0]


def _unsure_gpus(
    wanted: Sequence[Unit], served: Mapping[str, Served], certainty: Certainty
) -> set[str]:
    """Returns the GPUs on which a pod that we do not know of could conflict with the offer."""
    if certainty is Certainty.COMPLETE:
        return set()
    return {
        unit.gpu_id
        for unit in wanted
        if certainty is Certainty.UNKNOWN
        or (unit.id in served and served[unit.id].terms != unit.terms)
    }


def _must_wait(unit: Unit | None, before: Served | None, allocations: Sequence[Allocation]) -> bool:
    if unit is None or not fits(unit.terms, unit, allocations):
        return True
    if any(each.state is AllocationState.LOST for each in allocations):
        return True
    # The same IDs may have been handed out with no daemon of ours behind them. Kubelet's next
    # checkpoint will tell.
    unproven = (a for a in allocations if not a.response and not (before and a.is_checkpointed))
    if unit.terms and unit.terms.sharing is Sharing.MPS and any(unproven):
        return True
    if before is None:
        return False
    is_altered = before.terms != unit.terms and fits(before.terms, unit, allocations)
    return is_altered or is_renumbered(unit, before.index, before.device_nodes, allocations)


def _is_blocked(
    unit: Unit, before: Served | None, holders: Sequence[tuple[Served, Unit | None]]
) -> bool:
    """Returns whether the unit overlaps another that a pod holds.

    A slice that is gone may have been anywhere on its GPU, except where an unchanged slice is.
    """
    is_new = before is None or before.terms != unit.terms
    return any(
        place.gpu_id == unit.gpu_id and (unit.is_whole or (other.is_whole if other else is_new))
        for place, other in holders
    )


def _may_return(
    key: str, by_unit: Mapping[str, Sequence[Allocation]], places: Mapping[str, Served]
) -> bool:
    """Returns whether kubelet may yet have to admit one of the unit's pods again.

    That pod may instead have ended, and its ID would then go to a new one. So the answer is no if
    a pod that certainly runs has the GPU in a different form.
    """
    gpu_id = places[key].gpu_id
    overlapping = [
        (each, (other, each.resource, each.is_shared, is_mps_client(each)))
        for other, allocations in by_unit.items()
        if places[other].gpu_id == gpu_id and (other == key or gpu_id in (key, other))
        for each in allocations
    ]
    states = {each.state for each, _ in overlapping}
    has_one_form = len({form for _, form in overlapping}) == 1
    return (
        any(each.state is AllocationState.UNCONFIRMED for each in by_unit[key])
        and AllocationState.LOST not in states
        and (has_one_form or AllocationState.ADMITTED not in states)
    )


def _outgoing(
    unit: Unit, before: Served | None, allocations: Sequence[Allocation], may_return: bool
) -> Iterator[Unit]:
    """Yields the unit with only its held IDs, under each resource through which pods hold it.

    They are Healthy while kubelet has yet to admit their pods again, or it would refuse them.
    After that they are Unhealthy, or the scheduler would send a queued pod as soon as one ends.
    """
    if before and is_renumbered(unit, before.index, before.device_nodes, allocations):
        seen = f"GPU {unit.index} has a new number, and a pod's reply has the old one"
        fix = "Delete that pod. The `auto` strategy does not depend on numbers."
        unit = replace(
            unit, fault=unit.fault or Problem("pool.renumbered", Severity.FAULT, seen, fix)
        )
    elif not may_return:
        unit = replace(unit, fault=unit.fault or _waiting(unit.index, allocations))
    ours = [each for each in allocations if each.unit_id == unit.id]
    for resource in dict.fromkeys(each.resource for each in ours):
        own = [each for each in ours if each.resource == resource]
        known = [terms for terms in (before and before.terms, unit.terms) if terms]
        # Any other resource is another plugin's, and we must not register it.
        if _is_vendors(resource, unit) or any(terms.resource == resource for terms in known):
            terms = next((each for each in known if fits(each, unit, own)), None)
            ids = tuple(sorted({device_id for each in own for device_id in each.device_ids}))
            yield replace(unit, terms=terms or terms_behind(unit, own), held=ids)


def _waiting(index: str, allocations: Sequence[Allocation]) -> Problem:
    if lost := {each.owner for each in allocations if each.state is AllocationState.LOST}:
        seen = (
            f"kubelet restarted without its checkpoint and no longer knows that "
            f"{listed(sorted(lost))} has GPU {index}, so that GPU takes no new pods"
        )
        return Problem(
            "kubelet.allocation_lost", Severity.WARNING, seen, "Let that pod end, or delete it."
        )
    pods = listed(sorted({each.owner for each in allocations}))
    seen = f"a change to GPU {index} waits for {pods}, and it takes no new pods meanwhile"
    return Problem("pool.waiting", Severity.WARNING, seen, "Let those pods end, or delete them.")
