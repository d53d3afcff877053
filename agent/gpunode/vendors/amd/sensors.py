"""Reads one GPU's sensors, under the names and in the units of AMD's exporter.

Any read may block. A meter's name is followed by its labels' values, as in `gpu_clock/system/0`.
"""

import errno
import re
from collections.abc import Iterator

from gpunode.vendors.amd.sysfs import Directory
from gpunode.vendors.amd.table import Table, Values, parse_table

Meters = dict[str, float]
MIB = 1024 * 1024
MICROJOULES_PER_COUNT = 15.259
SLOWEST_LINK = 2.5
HWMON = {
    "temp1_input": ("gpu_edge_temperature", 1e3),
    "temp2_input": ("gpu_junction_temperature", 1e3),
    "temp3_input": ("gpu_memory_temperature", 1e3),
    "power1_input": ("gpu_package_power", 1e6),
    "power1_average": ("gpu_average_package_power", 1e6),
    "freq1_input": ("gpu_clock/system/0", 1e6),
    "freq2_input": ("gpu_clock/memory/0", 1e6),
}
COUNTS = {
    "gpu_busy_percent": "gpu_gfx_activity",
    "mem_busy_percent": "gpu_umc_activity",
    "pcie_replay_count": "pcie_replay_count",
}
MEMORIES = {"vram": "vram", "vis_vram": "visible_vram", "gtt": "gtt"}
CLOCKS = {"sclk": "system", "mclk": "memory", "socclk": "soc", "vclk": "video", "dclk": "data"}
# Each field of the table has a meter, in which {} stands for the engine or link, and a factor.
TABLE = {
    "edge": ("gpu_edge_temperature", 1),
    "hotspot": ("gpu_junction_temperature", 1),
    "memory": ("gpu_memory_temperature", 1),
    "hbm": ("gpu_hbm_temperature/{}", 1),
    "apu_gfx": ("gpu_edge_temperature", 0.01),
    "power": ("gpu_package_power", 1),
    "average_power": ("gpu_average_package_power", 1),
    "apu_power": ("gpu_average_package_power", 0.001),
    "energy": ("gpu_energy_consumed", MICROJOULES_PER_COUNT),
    "gfx": ("gpu_gfx_activity", 1),
    "umc": ("gpu_umc_activity", 1),
    "gfx_busy": ("gpu_gfx_busy_instantaneous/{}", 1),
    "vcn_busy": ("gpu_vcn_busy_instantaneous/{}", 1),
    "jpeg_busy": ("gpu_jpeg_busy_instantaneous/{}", 1),
    "gfxclk": ("gpu_clock/system/{}", 1),
    "uclk": ("gpu_clock/memory/{}", 1),
    "socclk": ("gpu_clock/soc/{}", 1),
    "vclk": ("gpu_clock/video/{}", 1),
    "dclk": ("gpu_clock/data/{}", 1),
    "bandwidth": ("gpu_vram_max_bandwidth", 1),
    "pcie_speed": ("pcie_speed", 0.1),
    "pcie_now": ("pcie_bandwidth", 1),
    "pcie_total": ("pcie_bidirectional_bandwidth", 1),
    "replays": ("pcie_replay_count", 1),
    "recoveries": ("pcie_recovery_count", 1),
    "rollovers": ("pcie_replay_rollover_count", 1),
    "naks_sent": ("pcie_nack_sent_count", 1),
    "naks_received": ("pcie_nack_received_count", 1),
    "xgmi_read": ("gpu_xgmi_link_rx/{}", 1),
    "xgmi_written": ("gpu_xgmi_link_tx/{}", 1),
    "ticks": ("gpu_violation_current_accumulated_counter", 1),
    "prochot": ("gpu_violation_processor_hot_residency_accumulated", 1),
    "ppt": ("gpu_violation_ppt_residency_accumulated", 1),
    "socket_hot": ("gpu_violation_socket_thermal_residency_accumulated", 1),
    "vr_hot": ("gpu_violation_vr_thermal_residency_accumulated", 1),
    "hbm_hot": ("gpu_violation_hbm_thermal_residency_accumulated", 1),
}
# Firmware leaves these at zero where it has no sensor.
NEVER_ZERO = ("edge", "hotspot", "memory", "hbm", "energy", "pcie_speed")
PERCENTAGES = ("gfx", "umc", "gfx_busy", "vcn_busy", "jpeg_busy")


def read_sensors(device: Directory) -> tuple[Meters, list[Meters]]:
    """Returns the GPU's meters and each partition's. A plain file overrides the metrics table."""
    meters = dict(_memory(device))
    # Reading the sensors would wake a suspended GPU, and keep it awake.
    if device.text("power/runtime_status") == "suspended":
        return meters, []
    table = parse_table(device.data("gpu_metrics")) or Table({})
    meters |= _from_table(table.board) | dict(_files(device)) | dict(_clock_ranges(device))
    # On a card with its own bridge, the file gives the speed of the link to that bridge, so the
    # table is preferred. Old tables have no valid speed.
    if (speed := _from_table(table.board).get("pcie_speed", 0)) >= SLOWEST_LINK:
        meters["pcie_speed"] = speed
    power = meters.get("gpu_package_power", meters.get("gpu_average_package_power"))
    meters |= {} if power is None else {"gpu_power_usage": power}
    return meters, [_from_table(values) for values in table.partitions]


def is_resetting(device: Directory) -> bool:
    """Returns whether the GPU is being reset.

    amdgpu refuses reads during a reset. Newer versions also refuse them while a GPU is suspended.
    """

    def is_awake() -> bool:
        return device.text("power/runtime_status") not in ("suspending", "suspended", "resuming")

    error = is_awake() and device.root.read_error(f"{device.path}/gpu_busy_percent")
    return error in (errno.EPERM, errno.EBUSY) and is_awake()


def memory_meters(kind: str, total: int | None, used: int | None) -> Meters:
    """Returns the total, used and free MiB of one kind of memory, as far as they are known."""
    free = None if total is None or used is None else max(0, total - used)
    sizes = {"total": total, "used": used, "free": free}
    return {f"gpu_{part}_{kind}": size / MIB for part, size in sizes.items() if size is not None}


def _from_table(values: Values) -> Meters:
    return {
        TABLE[field][0].format(position): round(value * TABLE[field][1], 6)
        for field in values.keys() & TABLE
        for position, value in enumerate(values[field])
        if value is not None and (position == 0 or "{}" in TABLE[field][0])
        if (value or field not in NEVER_ZERO) and (value <= 100 or field not in PERCENTAGES)
    }


def _memory(device: Directory) -> Iterator[tuple[str, float]]:
    for file, kind in MEMORIES.items():
        total, used = (device.number(f"mem_info_{file}_{part}") for part in ("total", "used"))
        yield from memory_meters(kind, total, used).items()


def _files(device: Directory) -> Iterator[tuple[str, float]]:
    for hwmon in (device / "hwmon").names()[:1]:
        for file, (name, divisor) in HWMON.items():
            if (value := device.number(f"hwmon/{hwmon}/{file}")) is not None:
                yield name, value / divisor
    for file, name in COUNTS.items():
        if (value := device.number(file)) is not None:
            yield name, value
    for file, name in {"current": "pcie_speed", "max": "pcie_max_speed"}.items():
        if speed := re.match(r"[0-9]+(\.[0-9]+)?(?= GT/s)", device.text(f"{file}_link_speed")):
            yield name, float(speed[0])


def _clock_ranges(device: Directory) -> Iterator[tuple[str, float]]:
    for file, kind in CLOCKS.items():
        # The level "S" is deep sleep, which is not part of the range.
        levels = re.findall(
            r"^[0-9]+: *([0-9]{1,9})mhz", device.text(f"pp_dpm_{file}"), re.I | re.M
        )
        if levels:
            yield f"gpu_min_clock/{kind}/0", min(map(int, levels))
            yield f"gpu_max_clock/{kind}/0", max(map(int, levels))
