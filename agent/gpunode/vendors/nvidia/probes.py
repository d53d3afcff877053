"""Turns NVML's readings into results for the health rules, keyed by each rule's code."""

from collections.abc import Sequence

from gpunode.model import LinkReading, problem_ids
from gpunode.vendors.nvidia.nvml import report
from gpunode.vendors.nvidia.nvml.report import GpuReport, Telemetry

# The rule for each value of nvmlDeviceGpuRecoveryAction_t. Zero means that no action is needed.
RECOVERY_CODES = {
    1: "recovery.reset",
    2: "recovery.reboot",
    3: "recovery.stop_peer_traffic",
    4: "recovery.reset",
    5: "recovery.imex",
    6: "recovery.reset",
    7: "recovery.reboot",
}
# Bits of nvmlClocksEventReasons. HARDWARE_SLOWDOWN is set together with either of the others, or
# alone.
THERMAL, POWER_BRAKE, HARDWARE_SLOWDOWN = 0x20 | 0x40, 0x80, 0x8
# The GPU's table of retired pages has room for 64.
MANY_RETIRED_PAGES = 60
FABRIC_STATES = {
    report.FABRIC_NOT_STARTED: "its registration has not started",
    report.FABRIC_IN_PROGRESS: "its registration is still in progress",
}
BLOCKED_BY_MIG = (
    "its MIG devices were created before it joined, and `gpunode mig apply` recreates them"
)
# The two-bit fields of the fabric's health mask, by their shift. In each, 0 is unknown, 1 is true
# and 2 is false.
FABRIC_FAULTS = {
    0: "bandwidth is degraded",
    2: "routes are being recovered",
    4: "a route is unhealthy",
    6: "it is recovering from an access timeout",
}
# In the mask's next four bits, 0 is unknown, 1 is a correct configuration, and any other value is
# the reason why it is incorrect.
FABRIC_CONFIGURATION_SHIFT = 8
# A GPU below this utilisation counts as idle. An idle GPU narrows and slows its PCIe link to save
# power.
BUSY_PERCENT = 20


def probes(gpu: GpuReport, fabric_manager_runs: bool | None) -> dict[str, str | None]:
    """Returns the result of each rule that the GPU's readings can test.

    None means that the reading is clean. A string, even an empty one, means that the rule applies,
    and gives the detail. A rule is absent if its reading is unavailable. `fabric_manager_runs` is
    None on a host that has no NVSwitches to manage.
    """
    if gpu.failure:
        return {"gpu.reset_required": ""} if gpu.failure.code == report.RESET_REQUIRED else {}
    telemetry = gpu.telemetry
    return {
        "gpu.reset_required": None,
        "gpu.readings_fail": ", ".join(gpu.failed_calls) or None,
        **_memory(telemetry),
        **_recovery(telemetry.recovery_action),
        **_fabric(telemetry, fabric_manager_runs, bool(gpu.structure.mig_devices)),
        **_slowdowns(telemetry.clock_event_reasons),
    }


def nvlinks(
    gpu: GpuReport, host_gpus: Sequence[GpuReport], host_has_switches: bool
) -> dict[str, LinkReading]:
    """Returns how many NVLinks are up and how many should be, under the rule's code."""
    telemetry = gpu.telemetry
    if telemetry.nvlinks_up is None:
        return {}
    is_switched = host_has_switches or bool(telemetry.fabric_state)
    # MIG turns a GPU's NVLinks off. Without NVSwitches, that also affects its peers' links.
    ends = [gpu] if is_switched else host_gpus
    is_off = any(end.structure.mig_mode for end in ends)
    # Every link is expected to be up only with NVSwitches and another linked GPU. A card may lack
    # its bridge, and a virtual machine with one GPU of an HGX board has all links turned off.
    has_peer = any(peer.telemetry.nvlinks_up for peer in host_gpus if peer is not gpu)
    expected = telemetry.nvlink_count if is_switched and has_peer else None
    return {"nvlink.down": LinkReading(telemetry.nvlinks_up, expected=expected, is_off=is_off)}


def pcie_link(telemetry: Telemetry, slot_width: int | None) -> dict[str, LinkReading]:
    """Returns the PCIe link's width and generation, under their rules' codes."""
    is_idle = (telemetry.gpu_utilization_percent or 0) < BUSY_PERCENT
    readings = {}
    if telemetry.pcie_width is not None:
        # NVML's maximum is not enough, since it may be the card's even in a narrower slot.
        expected = min(telemetry.pcie_max_width or 0, slot_width or 0) or None
        readings["pcie.narrow"] = LinkReading(telemetry.pcie_width, is_idle, expected)
    if telemetry.pcie_generation is not None:
        readings["pcie.slow"] = LinkReading(telemetry.pcie_generation, is_idle)
    return readings


def _memory(telemetry: Telemetry) -> dict[str, str | None]:
    flags = {
        "memory.remap_pending": telemetry.remap_pending,
        "memory.remap_failed": telemetry.remap_failed,
        "memory.sram_worn": telemetry.sram_threshold_exceeded,
        "memory.unrepairable": telemetry.unrepairable_memory,
        "memory.retirement_pending": telemetry.retirement_pending,
    }
    found = {code: "" if flag else None for code, flag in flags.items() if flag is not None}
    if (errors := telemetry.uncorrected_ecc_errors) is not None:
        found["memory.uncorrected"] = f"{errors} since the last reset" if errors else None
    if (pages := telemetry.retired_pages) is not None:
        found["memory.many_retired"] = f"{pages} pages" if pages >= MANY_RETIRED_PAGES else None
    return found


def _recovery(action: int | None) -> dict[str, str | None]:
    """Returns the results for the driver's recovery action.

    Only the action "none" is a clean reading. If the action changes from "reset" to "reboot", the
    GPU has still not been reset.
    """
    if action is None:
        return {}
    if action == 0:
        return dict.fromkeys([*RECOVERY_CODES.values(), "recovery.unknown"])
    if action in RECOVERY_CODES:
        return {RECOVERY_CODES[action]: ""}
    return {"recovery.unknown": f"number {action}"}


def _fabric(
    telemetry: Telemetry, manager_runs: bool | None, has_mig_devices: bool
) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    if state := telemetry.fabric_state:
        status = telemetry.fabric_status
        failure = f"joining failed with NVML error {status}" if status else None
        found[problem_ids.FABRIC_NOT_READY] = FABRIC_STATES.get(state, failure)
        if report.is_fabric_blocked_by_mig(state, has_mig_devices):
            found[problem_ids.FABRIC_NOT_READY] = BLOCKED_BY_MIG
    elif manager_runs is not None:
        # GPUs before Hopper do not report whether they have joined the fabric.
        found[problem_ids.FABRIC_NOT_READY] = (
            None if manager_runs else "Fabric Manager is not running"
        )
    faults = _fabric_faults(telemetry.fabric_health_mask or 0)
    if summary := telemetry.fabric_health:
        found["fabric.degraded"] = None if summary == report.FABRIC_HEALTHY else faults
    elif telemetry.fabric_health_mask:
        found["fabric.degraded"] = faults or None
    return found


def _fabric_faults(mask: int) -> str:
    """Describes the faults in the fabric's health mask. The text is empty if there are none."""
    faults = [fault for shift, fault in FABRIC_FAULTS.items() if mask >> shift & 0b11 == 1]
    if (reason := mask >> FABRIC_CONFIGURATION_SHIFT & 0b1111) > 1:
        faults.append(f"its configuration is incorrect (reason {reason})")
    return ", ".join(faults)


def _slowdowns(reasons: int | None) -> dict[str, str | None]:
    if reasons is None:
        return {}
    is_hot = reasons & THERMAL
    is_power_limited = reasons & POWER_BRAKE or (reasons & HARDWARE_SLOWDOWN and not is_hot)
    return {
        "thermal.slowdown": "" if is_hot else None,
        "power.slowdown": "" if is_power_limited else None,
    }
