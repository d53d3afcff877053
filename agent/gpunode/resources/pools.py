"""Applies the pools: each GPU and partition goes to the first pool that selects it."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from gpunode.config.profile import ConfigProfile, Pool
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
from gpunode.vendors.interface import Vendor

ADDRESS, PRODUCT, PROFILE = "PCI address", "product name", "partition profile"


@dataclass(frozen=True)
class _Candidate:
    """A device, with the facts by which a pool can select it."""

    device: Device
    vendor: str
    # Every name by which a pool's `gpus` can select it, normalised.
    names: frozenset[str]
    # None if it could not be read.
    product: str | None
    # The partition's profile, such as a MIG profile. None for a whole GPU.
    profile: str | None
    has_address: bool
    is_profile_guessed: bool

    def qualified(self, name: str) -> str:
        """Returns the resource name, with the vendor's domain added if it has none."""
        return name if "/" in name else f"{self.device.default_resource.partition('/')[0]}/{name}"


def apply_pools(
    pools: Sequence[Pool], snapshot: Snapshot, devices: Sequence[Device], domains: Mapping[str, str]
) -> tuple[list[Device], list[Problem]]:
    """Returns the devices with the resource configs of their pools, and the pools' problems.

    `domains` has each vendor's name by the domain of its resources. One resource never has the
    devices of two vendors.
    """
    if not pools:
        return list(devices), []
    gpus = {
        gpu.id: (inventory.vendor, gpu)
        for inventory in snapshot.inventories
        for gpu in inventory.gpus
    }
    advertised = [(device, *gpus[device.gpu_id]) for device in devices if device.config]
    addresses = {_normalised(gpu.pci_address) for gpu in snapshot.gpus if gpu.pci_address}
    on_bus = {
        _normalised(card.address)
        for inventory in snapshot.inventories
        for card in inventory.pci_devices
    }
    unlisted = on_bus - addresses
    taken: dict[str, Device] = {}
    owners: dict[str | None, str] = {}
    problems = []
    for position, pool in enumerate(pools):
        vendor = owners.get(pool.resource) or _vendor_of(pool, domains)
        candidates = [
            _candidate(device, name, gpu, has_index=name == (vendor or snapshot.first_vendor))
            for device, name, gpu in advertised
            if vendor in (None, name) and pool.vendor in (None, name)
        ]
        unknown = {
            candidate.device.id: _unknown_facts(pool, candidate, addresses)
            for candidate in candidates
        }
        selected = [
            candidate
            for candidate in candidates
            if _selects(pool, candidate, unknown[candidate.device.id])
        ]
        members = [candidate for candidate in selected if candidate.device.id not in taken]
        if members and "/" in (pool.resource or ""):
            owner = owners.setdefault(pool.resource, members[0].vendor)
            members = [candidate for candidate in members if candidate.vendor == owner]
        members = members[: pool.count]
        for candidate in members:
            if facts := unknown[candidate.device.id]:
                taken[candidate.device.id] = replace(candidate.device, config=None)
                problems.append(_undecided(f"pools[{position}]", candidate.device, facts))
            else:
                taken[candidate.device.id] = _in_pool(candidate, pool)
        # A selector that seems to match nothing may be meant for a device that cannot be read.
        if not any(unknown[candidate.device.id] for candidate in members):
            misses = _mismatches(
                pool, candidates, selected, members, unlisted if pool.exclude else set()
            )
            problems += (_unmatched(f"pools[{position}]", pool, seen) for seen in misses)
    return [taken.get(device.id, device) for device in devices], problems


def ignore_excluded_cards(inventory: Inventory, pools: Sequence[Pool]) -> Inventory:
    """Returns the inventory with a note, not a fault, for each excluded card that is unlisted.

    An unlisted card is one that is on the PCI bus, but that the driver does not list.
    """
    excluded = {_normalised(name) for pool in pools if pool.exclude for name in pool.gpus}
    listed = {gpu.pci_address for gpu in inventory.gpus}
    unlisted = {card.address for card in inventory.host_pci_devices} - listed
    unwanted = {address for address in unlisted if _normalised(address) in excluded}
    # A GPU whose address cannot be read may be any of the cards that seem unlisted.
    if not unwanted or None in listed or inventory.driver.state is not DriverState.READY:
        return inventory
    devices = (
        replace(card, is_ignored=True) if card.address in unwanted else card
        for card in inventory.pci_devices
    )
    problems = [
        problem
        for problem in inventory.problems
        if problem.id != problem_ids.GPU_UNLISTED or unwanted != unlisted
    ]
    for address in sorted(unwanted):
        seen = f"the driver does not list the card at {address}, which a pool excludes"
        fix = "Nothing needs to be done."
        problems.append(Problem(problem_ids.GPU_IGNORED, Severity.NOTE, seen, fix))
    return replace(inventory, pci_devices=tuple(devices), problems=tuple(problems))


def _vendor_of(pool: Pool, domains: Mapping[str, str]) -> str | None:
    """Returns the vendor that the pool names, through a resource's domain or its `vendor` key."""
    named = (
        domains.get((name or "").rpartition("/")[0]) for name in (pool.resource, pool.instead_of)
    )
    return next(filter(None, named), pool.vendor)


def _candidate(device: Device, vendor: str, gpu: Gpu, has_index: bool) -> _Candidate:
    """Returns the device as a candidate. A partition can be selected by its GPU's names too.

    Every vendor numbers its GPUs from 0, so only one vendor's devices can be selected by index.
    """
    names = {device.id, gpu.id, gpu.pci_address or ""}
    names |= {device.index, str(gpu.index)} if has_index else set()
    partition = next((part for part in gpu.topology.slices if part.id == device.id), None)
    return _Candidate(
        device,
        vendor,
        frozenset(map(_normalised, names)),
        gpu.product,
        partition.profile if partition else None,
        has_address=gpu.pci_address is not None,
        is_profile_guessed=bool(partition and partition.is_profile_guessed),
    )


def _normalised(name: str) -> str:
    """Returns one spelling for an ID, an index or a PCI address.

    Addresses differ in their PCI domain: NVML pads it, and lspci leaves it out if it is zero.
    """
    *domain, bus, slot = ["", *name.lower().split(":")]
    if "." in slot and bus:
        return f"{int(domain[-1] or '0', 16):x}:{bus}:{slot}"
    return ":".join(
        str(int(part)) if part.isdecimal() else part for part in name.lower().split(":")
    )


def _is_address(name: str) -> bool:
    return ":" in name and "." in name


def _matches(text: str | None, pattern: str) -> bool:
    """Returns whether the text matches the pattern, in which `*` is the only wildcard."""
    return text is not None and fnmatchcase(text, pattern.replace("[", "[[]").replace("?", "[?]"))


def _unknown_facts(pool: Pool, candidate: _Candidate, known_addresses: Set[str]) -> list[str]:
    """Returns the facts that the pool selects by, and that could not be read of this device."""
    names = set(map(_normalised, pool.gpus))
    unmatched = [name for name in names - known_addresses if _is_address(name)]
    unread = {
        ADDRESS: not candidate.has_address and unmatched and not names & candidate.names,
        PRODUCT: candidate.product is None and pool.products and "*" not in pool.products,
        PROFILE: candidate.is_profile_guessed and pool.slices and "*" not in pool.slices,
    }
    return [fact for fact, is_unread in unread.items() if is_unread]


def _selects(pool: Pool, candidate: _Candidate, unknown_facts: Sequence[str]) -> bool:
    """Returns whether the pool selects the device, or might if the unknown facts were known."""
    matches = {
        ADDRESS: not pool.gpus or any(_normalised(name) in candidate.names for name in pool.gpus),
        PRODUCT: not pool.products
        or any(_matches(candidate.product or "", p) for p in pool.products),
        PROFILE: not pool.slices or any(_matches(candidate.profile, name) for name in pool.slices),
    }
    return (
        all(is_match or fact in unknown_facts for fact, is_match in matches.items())
        and (not pool.whole or candidate.device.is_whole_gpu)
        and (
            not pool.instead_of
            or candidate.qualified(pool.instead_of) == candidate.device.default_resource
        )
    )


def _in_pool(candidate: _Candidate, pool: Pool) -> Device:
    if pool.exclude:
        return replace(candidate.device, config=None)
    sharing = Sharing(pool.sharing) if pool.replicas > 1 else Sharing.NONE
    resource = candidate.qualified(pool.resource or candidate.device.default_resource)
    return replace(
        candidate.device,
        config=ResourceConfig(resource, sharing, pool.replicas),
        is_packed=pool.placement == "pack",
        is_one_per_container=sharing is Sharing.MPS
        or (pool.one_per_container and pool.replicas > 1),
        withdraws_all=pool.withdraw_all,
    )


def _mismatches(
    pool: Pool,
    candidates: Sequence[_Candidate],
    selected: Sequence[_Candidate],
    members: Sequence[_Candidate],
    unlisted: Set[str],
) -> Iterator[str]:
    """Yields a message for each thing that the pool asks for and does not get.

    It is no mismatch for the pool to name one of the PCI addresses in `unlisted`.
    """
    names = [name for name in pool.gpus if _normalised(name) not in unlisted]
    if pool.gpus and not names:
        return
    unmatched = [
        name
        for name in names
        if all(_normalised(name) not in candidate.names for candidate in candidates)
    ]
    unmatched += [
        name
        for name in pool.products
        if not any(_matches(candidate.product, name) for candidate in candidates)
    ]
    unmatched += [
        name
        for name in pool.slices
        if not any(_matches(candidate.profile, name) for candidate in candidates)
    ]
    yield from (f"{name!r} matches nothing on this host" for name in unmatched)
    if selected and not members:
        yield "earlier pools have taken all the devices that it selects"
    elif not selected and not unmatched:
        yield "it selects nothing on this host"
    elif members and len(members) < (pool.count or 0):
        yield f"it has only {len(members)} of the {pool.count} devices that it asks for"


def _undecided(key: str, device: Device, unknown_facts: Sequence[str]) -> Problem:
    seen = (
        f"{'GPU' if device.is_whole_gpu else 'partition'} {device.index} ({device.id}) is not "
        f"advertised: {key} selects by {' and '.join(unknown_facts)}, which cannot be read"
    )
    fix = "Wait for the driver to answer, or name the device's ID in an earlier pool."
    return Problem(problem_ids.POOL_UNDECIDED, Severity.FAULT, seen, fix)


def _unmatched(key: str, pool: Pool, seen: str) -> Problem:
    name = pool.resource or pool.instead_of
    fix = "Correct the pool in the config, unless it is meant for other hosts."
    # One config file often covers hosts of several kinds, but a GPU that it names should be here.
    severity = Severity.WARNING if pool.gpus else Severity.NOTE
    return Problem(
        problem_ids.POOL_UNMATCHED, severity, f"{key}{f' ({name})' if name else ''}: {seen}", fix
    )


def plan_devices(
    snapshot: Snapshot, profile: ConfigProfile, vendors: Sequence[Vendor]
) -> tuple[list[Device], list[Problem]]:
    """Returns every device with the resource config that the profile gives it, and any problems.

    The plan does not take running pods into account.
    """
    by_name = {vendor.name: vendor for vendor in vendors}
    defaults = [
        device
        for inventory in snapshot.inventories
        for device in by_name[inventory.vendor].devices.default_devices(inventory, profile)
    ]
    domains = {vendor.source.empty_inventory.domain: name for name, vendor in by_name.items()}
    pooled, pool_problems = apply_pools(profile.pools, snapshot, defaults, domains)
    # While a driver cannot be read, a pool that matches no GPU is no sign of a mistake.
    devices: list[Device] = []
    problems = [
        problem
        for problem in pool_problems
        if snapshot.is_authoritative or problem.id != problem_ids.POOL_UNMATCHED
    ]
    for inventory in snapshot.inventories:
        gpu_ids = {gpu.id for gpu in inventory.gpus}
        of_vendor = [device for device in pooled if device.gpu_id in gpu_ids]
        validated, found = by_name[inventory.vendor].devices.validate(inventory, of_vendor, profile)
        devices += validated
        problems += found
    return devices, problems
