"""Pure functions that build an inventory from the worker's report."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpunode.model import (
    Driver,
    DriverState,
    Gpu,
    GpuTopology,
    Inventory,
    Partition,
    PciDevice,
    Problem,
    Readings,
)
from gpunode.vendors.amd import models, problems
from gpunode.vendors.amd.kernel import KFD_NODE
from gpunode.vendors.amd.report import Card, SysfsReport
from gpunode.vendors.amd.sensors import MIB
from gpunode.vendors.amd.topology import KfdPartition

EMPTY = Inventory("amd", "amd.com/gpu")
# These are keys of `traits`. Those in the second line are also the names of labels.
MODE, DEVICE_ID, FAMILY = "mode", "device-id", "family"
VRAM, SIMDS, UNITS = "vram", "simd-count", "cu-count"


def without_gpus(devices: Sequence[PciDevice], state: DriverState, problem: Problem) -> Inventory:
    """Returns an inventory that has no usable GPU, because of this problem."""
    return replace(EMPTY, driver=Driver(state), pci_devices=tuple(devices), problems=(problem,))


def build_inventory(
    devices: Sequence[PciDevice],
    report: SysfsReport,
    nodes: Collection[str],
    indexes: Mapping[str, int],
) -> Inventory:
    """Returns the inventory.

    `nodes` are the device nodes that exist, and `indexes` is by address.
    """
    cards = {card.address: card for card in report.cards}
    # An APU that can run no job only drives the host's display, so it is left out.
    devices = [
        device
        for device in devices
        if models.is_discrete(device) or cards.get(device.address, Card("")).partitions
    ]
    gpus = tuple(
        _gpu(device, indexes[device.address], cards.get(device.address), nodes)
        for device in devices
        if not device.is_passed_through
    )
    if not gpus:
        return without_gpus(devices, DriverState.NO_HARDWARE, problems.no_hardware())
    return replace(
        EMPTY,
        driver=Driver(DriverState.READY, report.texts.get("version")),
        pci_devices=tuple(devices),
        gpus=gpus,
        shared_device_nodes=(KFD_NODE,) if KFD_NODE in nodes else (),
        traits=report.texts,
    )


def _gpu(device: PciDevice, index: int, card: Card | None, nodes: Collection[str]) -> Gpu:
    address = device.address
    gpu = Gpu(address, index, address, numa_node=device.numa_node)
    if card is None:
        return replace(gpu, fault=problems.unbound(index, address))
    texts, meters = card.texts, card.meters
    total, used = (meters.get(f"gpu_{part}_vram") for part in ("total", "used"))
    partitions_total = sum(partition.vram_bytes or 0 for partition in card.partitions)
    return replace(
        gpu,
        product=texts.get("product_name") or texts.get("table_name"),
        is_product_guessed=not texts.get("product_name"),
        unread_traits=() if _mode(texts) else (MODE,),
        serial=texts.get("serial_number"),
        memory_bytes=int(total * MIB) if total else partitions_total or None,
        device_nodes=_existing_nodes(card.partitions[0], nodes) if card.partitions else (),
        topology=_topology(device, card, nodes)
        if card.partitions and not card.failure
        else GpuTopology(),
        readings=Readings(
            meters.get("gpu_edge_temperature", meters.get("gpu_junction_temperature")),
            meters.get("gpu_power_usage"),
            meters.get("gpu_gfx_activity"),
            None if used is None else int(used * MIB),
        ),
        meters=meters,
        instance_meters=dict(enumerate(card.partition_meters)),
        probes=card.probes,
        fault=_fault(index, card, nodes),
    )


def _fault(index: int, card: Card, nodes: Collection[str]) -> Problem | None:
    if not card.partitions:
        return problems.no_compute(index, card.address)
    if card.failure:
        return problems.unreadable(index, card.address, card.failure)
    missing = {KFD_NODE, *card.partitions[0].device_nodes} - set(nodes)
    return problems.nodes_missing(missing) if missing else None


def _topology(device: PciDevice, card: Card, nodes: Collection[str]) -> GpuTopology:
    texts, first = card.texts, card.partitions[0]
    mode = _mode(texts)
    # Cards before Navi have no IP discovery table, but their gfx target starts with the core's
    # version.
    core_version = texts.get("core_version") or str((first.target or 0) // 10000)
    traits = {
        MODE: mode,
        DEVICE_ID: None if device.device_id is None else f"{device.device_id:04x}",
        FAMILY: models.family(core_version),
    }
    is_partitioned = len(card.partitions) > 1
    partitions = (
        Partition(
            partition.id,
            position,
            position,
            mode or "partition",
            _existing_nodes(partition, nodes),
            _traits(partition),
            not mode,
        )
        for position, partition in enumerate(card.partitions)
    )
    return GpuTopology(
        is_partitioned,
        tuple(partitions) if is_partitioned else (),
        dict.fromkeys(card.xgmi_peers, 1),
        {**texts, **_traits(first), **{name: text for name, text in traits.items() if text}},
    )


def _mode(texts: Mapping[str, str]) -> str | None:
    """Returns the compute and memory partition modes as one name, such as `cpx_nps4`."""
    modes = texts.get("compute_mode"), texts.get("memory_mode")
    return "{}_{}".format(*modes) if all(modes) else None


def _traits(partition: KfdPartition) -> dict[str, str]:
    size = partition.vram_bytes and f"{int(partition.vram_bytes // MIB / 1024 + 0.5)}G"
    traits = {VRAM: size, SIMDS: partition.simd_count, UNITS: partition.cu_count}
    return {name: str(value) for name, value in traits.items() if value}


def _existing_nodes(partition: KfdPartition, nodes: Collection[str]) -> tuple[str, ...]:
    """Returns the partition's device nodes, or none if any of them is missing."""
    has_all = all(node in nodes for node in partition.device_nodes)
    return tuple(partition.device_nodes) if has_all else ()
