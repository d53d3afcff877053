"""Readings under the names, units and labels of AMD's device metrics exporter."""

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache

from gpunode.config.metrics import MetricsConfig
from gpunode.model import Gpu, Inventory, Metric, Samples, ScrapeContext
from gpunode.vendors.amd import models
from gpunode.vendors.amd.inventory import DEVICE_ID
from gpunode.vendors.amd.ras import BLOCKS, KINDS
from gpunode.vendors.amd.sensors import MEMORIES

CLOCK = "clock_type clock_index"
LIMITS = {
    "processor_hot": "the processor's heat signal",
    "ppt": "the power limit",
    "socket_thermal": "the socket's heat",
    "vr_thermal": "the regulators' heat",
    "hbm_thermal": "the memory's heat",
}
# Each series has its help text, and its labels besides those of the partition. All are gauges.
SERIES: dict[str, tuple[str, str]] = {
    "gpu_nodes_total": ("GPUs and partitions on the host.", ""),
    "gpu_health": ("1 if this GPU or partition may take new pods.", ""),
    "gpu_edge_temperature": ("Edge temperature, degrees Celsius.", ""),
    "gpu_junction_temperature": ("Hotspot temperature, degrees Celsius.", ""),
    "gpu_memory_temperature": ("Memory temperature, degrees Celsius.", ""),
    "gpu_hbm_temperature": ("One memory stack's temperature, degrees Celsius.", "hbm_index"),
    "gpu_package_power": ("Power now, watts.", ""),
    "gpu_average_package_power": ("Average power, watts.", ""),
    "gpu_power_usage": ("Power now or, failing that, average power, watts.", ""),
    "gpu_energy_consumed": ("Energy so far, microjoules.", ""),
    "gpu_gfx_activity": ("Load of the graphics engine, percent.", ""),
    "gpu_umc_activity": ("Load of the memory controller, percent.", ""),
    "gpu_gfx_busy_instantaneous": ("Load of one compute die now, percent.", "xcc_index"),
    "gpu_vcn_busy_instantaneous": ("Load of one video engine now, percent.", "xcc_index"),
    "gpu_jpeg_busy_instantaneous": ("Load of one JPEG engine now, percent.", "xcc_index"),
    **{
        f"gpu_{part}_{kind}": (f"{part.capitalize()} {kind.replace('_', ' ')}, MiB.", "")
        for kind in MEMORIES.values()
        for part in ("total", "used", "free")
    },
    "gpu_vram_max_bandwidth": ("The memory's bandwidth at its top clock, GB a second.", ""),
    "gpu_clock": ("A clock now, MHz.", CLOCK),
    "gpu_min_clock": ("A clock's lowest level, MHz.", CLOCK),
    "gpu_max_clock": ("A clock's highest level, MHz.", CLOCK),
    "pcie_speed": ("The PCIe link's speed now, GT a second.", ""),
    "pcie_max_speed": ("The PCIe link's top speed, GT a second.", ""),
    "pcie_bandwidth": ("Traffic now, as the firmware gives it.", ""),
    "pcie_bidirectional_bandwidth": ("Accumulated traffic, as the firmware gives it.", ""),
    "pcie_replay_count": ("Packets sent again.", ""),
    "pcie_recovery_count": ("Recoveries of the link.", ""),
    "pcie_replay_rollover_count": ("Rollovers of the replay counter.", ""),
    "pcie_nack_sent_count": ("Packets that the GPU refused.", ""),
    "pcie_nack_received_count": ("Packets from the GPU that were refused.", ""),
    "gpu_xgmi_link_rx": ("Read over one XGMI link so far, KB.", "link_index"),
    "gpu_xgmi_link_tx": ("Written over one XGMI link so far, KB.", "link_index"),
    "gpu_violation_current_accumulated_counter": ("Ticks in which limits were checked.", ""),
    **{
        f"gpu_violation_{name}_residency_accumulated": (f"Ticks throttled by {cause}.", "")
        for name, cause in LIMITS.items()
    },
    **{
        f"gpu_ecc_{kind}_{block}": (f"Errors of the kind {kind}, in {block}.", "")
        for kind in KINDS.values()
        for block in ("total", *BLOCKS)
    },
}
IN_MIB = tuple(f"_{kind}" for kind in MEMORIES.values())


def samples(
    inventory: Inventory, config: MetricsConfig, scrape: ScrapeContext
) -> Iterator[Samples]:
    """Yields the series of each GPU and partition.

    A GPU's own values are reported only with its first partition, so that sums are correct.
    """
    prefix = config.amd_prefix
    count = 0
    for gpu in inventory.gpus:
        gpu_labels, partitions = (
            _labels(inventory, gpu) | {"hostname": scrape.hostname},
            gpu.topology.slices,
        )
        for position, device_id in enumerate(
            [partition.id for partition in partitions] or [gpu.id]
        ):
            is_known = partitions or "compute_mode" in gpu.topology.traits
            labels = {"gpu_id": str(count), "gpu_partition_id": str(position) if is_known else "NA"}
            meters = {**({} if position else gpu.meters), **gpu.instance_meters.get(position, {})}
            labels |= gpu_labels | scrape.pod_labels([device_id])
            yield from _grouped(meters | {"gpu_health": gpu.healthy}, labels, prefix)
            count += 1
    yield from _grouped({"gpu_nodes_total": count}, {"hostname": scrape.hostname}, prefix)


def _labels(inventory: Inventory, gpu: Gpu) -> dict[str, str]:
    traits = gpu.topology.traits
    deployment = "vm_pf" if "virtual" in inventory.traits else "baremetal"
    is_virtual_function = int(traits.get(DEVICE_ID, "0"), 16) in models.VIRTUAL
    return {
        "card_model": traits.get("product_number") or gpu.product or "",
        "card_series": gpu.product or "",
        "serial_number": gpu.serial or "",
        "driver_version": inventory.driver.version or "",
        "vbios_version": traits.get("vbios_version", ""),
        "gpu_compute_partition_type": traits.get("compute_mode", "none"),
        "gpu_memory_partition_type": traits.get("memory_mode", "none"),
        "deployment_mode": "vm_vf" if is_virtual_function else deployment,
    }


def _grouped(meters: Mapping[str, float], labels: dict[str, str], prefix: str) -> Iterator[Samples]:
    """Yields the meters as series, grouped by the labels that their keys add."""
    groups: dict[tuple[tuple[str, str], ...], list[tuple[Metric, float]]] = {}
    for key, value in meters.items():
        name, *label_values = key.split("/")
        if name in SERIES:
            extra_labels = tuple(zip(SERIES[name][1].split(), label_values, strict=True))
            number = math.floor(value) if name.endswith(IN_MIB) else value
            groups.setdefault(extra_labels, []).append((_metric(prefix, name), number))
    return (Samples(labels | dict(extra_labels), values) for extra_labels, values in groups.items())


@lru_cache(maxsize=2 * len(SERIES))
def _metric(prefix: str, name: str) -> Metric:
    return Metric(prefix + name, SERIES[name][0])
