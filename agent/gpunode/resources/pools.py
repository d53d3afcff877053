"""Gives each GPU and slice to the first pool that selects it."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from gpunode.config.profile import Pool
from gpunode.model import (
    Device,
    DriverState,
    Gpu,
    Inventory,
    Problem,
    ResourceConfig,
    Severity,
    Sharing,
    Snapshot,
    problem_ids,
)

ADDRESS, PRODUCT, PROFILE = "PCI address", "product name", "profile"


@dataclass(frozen=True)
class _Candidate:
    unit: Device
    vendor: str
    names: frozenset[str]
    # None if it could not be read.
    product: str | None
    # None for a whole GPU.
    profile: str | None
    has_address: bool
    is_profile_guessed: bool

    def in_its_domain(self, name: str) -> str:
        return name if "/" in name else f"{self.unit.default_resource.partition('/')[0]}/{name}"


def apply_pools(
    pools: Sequence[Pool], snapshot: Snapshot, devices: Sequence[Device], domains: Mapping[str, str]
) -> tuple[list[Device], list[Problem]]:
    """`domains` has each vendor's name by its resources' domain. A resource has one vendor."""
    if not pools:
        return list(devices), []
    gpus = {gpu.id: (each.vendor, gpu) for each in snapshot.inventories for gpu in each.gpus}
    offered = [(device, *gpus[device.gpu_id]) for device in devices if device.config]
    addresses = {_plain(gpu.pci_address) for gpu in snapshot.gpus if gpu.pci_address}
    on_bus = {_plain(d.address) for each in snapshot.inventories for d in each.pci_devices}
    unlisted = on_bus - addresses
    taken: dict[str, Device] = {}
    owners: dict[str | None, str] = {}
    problems = []
    for position, pool in enumerate(pools):
        vendor = owners.get(pool.resource) or _vendor_of(pool, domains)
        candidates = [
            _candidate(device, name, gpu, has_index=name == (vendor or snapshot.first_vendor))
            for device, name, gpu in offered
            if vendor in (None, name) and pool.vendor in (None, name)
        ]
        doubts = {each.unit.id: _doubts(pool, each, addresses) for each in candidates}
        selected = [each for each in candidates if _selects(pool, each, doubts[each.unit.id])]
        own = [each for each in selected if each.unit.id not in taken]
        if own and "/" in (pool.resource or ""):
            owner = owners.setdefault(pool.resource, own[0].vendor)
            own = [each for each in own if each.vendor == owner]
        own = own[: pool.count]
        for each in own:
            if unread := doubts[each.unit.id]:
                taken[each.unit.id] = replace(each.unit, config=None)
                problems.append(_undecided(f"pools[{position}]", each.unit, unread))
            else:
                taken[each.unit.id] = _in_pool(each, pool)
        # A selector that seems to match nothing may be meant for the device that is in doubt.
        if not any(doubts[each.unit.id] for each in own):
            misses = _misses(pool, candidates, selected, own, unlisted if pool.exclude else set())
            problems += (_unmatched(f"pools[{position}]", pool, seen) for seen in misses)
    return [taken.get(device.id, device) for device in devices], problems


def ignore_excluded_cards(inventory: Inventory, pools: Sequence[Pool]) -> Inventory:
    """Returns the inventory with a note, not a fault, for each unlisted card that is excluded."""
    excluded = {_plain(name) for pool in pools if pool.exclude for name in pool.gpus}
    listed = {gpu.pci_address for gpu in inventory.gpus}
    unlisted = {each.address for each in inventory.host_pci_devices} - listed
    unwanted = {address for address in unlisted if _plain(address) in excluded}
    # A GPU whose address cannot be read may be any of the cards that seem unlisted.
    if not unwanted or None in listed or inventory.driver.state is not DriverState.READY:
        return inventory
    devices = (
        replace(each, is_ignored=True) if each.address in unwanted else each
        for each in inventory.pci_devices
    )
    problems = [
        p for p in inventory.problems if p.id != problem_ids.GPU_UNLISTED or unwanted != unlisted
    ]
    for address in sorted(unwanted):
        seen = f"the driver does not list the card at {address}, which a pool excludes"
        problems.append(Problem(problem_ids.GPU_IGNORED, Severity.NOTE, seen, "Nothing."))
    return replace(inventory, pci_devices=tuple(devices), problems=tuple(problems))


def _vendor_of(pool: Pool, domains: Mapping[str, str]) -> str | None:
    named = (
        domains.get((name or "").rpartition("/")[0]) for name in (pool.resource, pool.instead_of)
    )
    return next(filter(None, named), pool.vendor)


def _candidate(device: Device, vendor: str, gpu: Gpu, has_index: bool) -> _Candidate:
    """A slice answers to its GPU's names too. Each vendor counts from 0, so one has indexes."""
    names = {device.id, gpu.id, gpu.pci_address or ""}
    names |= {device.index, str(gpu.index)} if has_index else set()
    part = next((each for each in gpu.topology.slices if each.id == device.id), None)
    return _Candidate(
        device,
        vendor,
        frozenset(map(_plain, names)),
        gpu.product,
        part.profile if part else None,
        has_address=gpu.pci_address is not None,
        is_profile_guessed=bool(part and part.is_profile_guessed),
    )


def _plain(name: str) -> str:
    """One spelling for each name. NVML pads a PCI domain, and lspci leaves out a zero one."""
    *domain, bus, slot = ["", *name.lower().split(":")]
    if "." in slot and bus:
        return f"{int(domain[-1] or '0', 16):x}:{bus}:{slot}"
    return ":".join(str(int(n)) if n.isdecimal() else n for n in name.lower().split(":"))


def _is_address(name: str) -> bool:
    return ":" in name and "." in name


def _fits(text: str | None, pattern: str) -> bool:
    """`*` is the only wildcard."""
    return text is not None and fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def _doubts(pool: Pool, each: _Candidate, known_addresses: Set[str]) -> list[str]:
    """Returns the facts that the pool selects by, and that could not be read of this device."""
    names = set(map(_plain, pool.gpus))
    unclaimed = [name for name in names - known_addresses if _is_address(name)]
    unread = {
        ADDRESS: not each.has_address and unclaimed and not names & each.names,
        PRODUCT: each.product is None and pool.products and "*" not in pool.products,
        PROFILE: each.is_profile_guessed and pool.slices and "*" not in pool.slices,
    }
    return [fact for fact, is_unread in unread.items() if is_unread]


def _selects(pool: Pool, each: _Candidate, doubts: Sequence[str]) -> bool:
    """Returns whether the pool selects the device, or might if the facts in doubt were known."""
    matches = {
        ADDRESS: not pool.gpus or any(_plain(name) in each.names for name in pool.gpus),
        PRODUCT: not pool.products or any(_fits(each.product or "", p) for p in pool.products),
        PROFILE: not pool.slices or any(_fits(each.profile, name) for name in pool.slices),
    }
    return (
        all(is_match or fact in doubts for fact, is_match in matches.items())
        and (not pool.whole or each.unit.is_whole_gpu)
        and (
            not pool.instead_of or each.in_its_domain(pool.instead_of) == each.unit.default_resource
        )
    )


def _in_pool(each: _Candidate, pool: Pool) -> Device:
    if pool.exclude:
        return replace(each.unit, config=None)
    sharing = Sharing(pool.sharing) if pool.replicas > 1 else Sharing.NONE
    resource = each.in_its_domain(pool.resource or each.unit.default_resource)
    return replace(
        each.unit,
        config=ResourceConfig(resource, sharing, pool.replicas),
        is_packed=pool.placement == "pack",
        is_one_per_container=sharing is Sharing.MPS
        or (pool.one_per_container and pool.replicas > 1),
        withdraws_all=pool.withdraw_all,
    )


def _misses(
    pool: Pool,
    candidates: Sequence[_Candidate],
    selected: Sequence[_Candidate],
    own: Sequence[_Candidate],
    unlisted: Set[str],
) -> Iterator[str]:
    """Yields what the pool asks for in vain. It may also name the addresses in `unlisted`."""
    names = [name for name in pool.gpus if _plain(name) not in unlisted]
    if pool.gpus and not names:
        return
    idle = [name for name in names if all(_plain(name) not in c.names for c in candidates)]
    idle += [name for name in pool.products if not any(_fits(c.product, name) for c in candidates)]
    idle += [name for name in pool.slices if not any(_fits(c.profile, name) for c in candidates)]
    yield from (f"{name!r} matches nothing on this host" for name in idle)
    if selected and not own:
        yield "earlier pools have taken all that it selects"
    elif not selected and not idle:
        yield "it selects nothing on this host"
    elif own and len(own) < (pool.count or 0):
        yield f"it has only {len(own)} of the {pool.count} that it asks for"


def _undecided(key: str, unit: Device, unread: Sequence[str]) -> Problem:
    device = f"{'GPU' if unit.is_whole_gpu else 'slice'} {unit.index} ({unit.id})"
    seen = f"{device} is not offered: {key} selects by {' and '.join(unread)}, which cannot be read"
    fix = "It returns once the driver answers. To place it now, name its ID in an earlier pool."
    return Problem(problem_ids.POOL_UNDECIDED, Severity.FAULT, seen, fix)


def _unmatched(key: str, pool: Pool, seen: str) -> Problem:
    name = pool.resource or pool.instead_of
    fix = "Correct it, unless it is meant for other hosts."
    # One file often serves hosts of several kinds, but a GPU that is named should be here.
    severity = Severity.WARNING if pool.gpus else Severity.NOTE
    return Problem(
        problem_ids.POOL_UNMATCHED, severity, f"{key}{f' ({name})' if name else ''}: {seen}", fix
    )
