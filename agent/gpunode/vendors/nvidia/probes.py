"""What NVML's readings say about a GPU's health, by the codes of the rule table."""

from gpunode.model import problem_ids
from gpunode.vendors.nvidia.nvml import report
from gpunode.vendors.nvidia.nvml.report import GpuReport, Telemetry

# nvmlDeviceGpuRecoveryAction_t. Zero asks for nothing.
RECOVERY_CODES = {
    1: "recovery.reset",
    2: "recovery.reboot",
    3: "recovery.stop_peer_traffic",
    4: "recovery.reset",
    5: "recovery.imex",
    6: "recovery.reset",
    7: "recovery.reboot",
}
# nvmlClocksEventReasons. The hardware slowdown comes with either of the others, or alone.
THERMAL, POWER_BRAKE, HARDWARE_SLOWDOWN = 0x20 | 0x40, 0x80, 0x8
# The GPU's table of retired pages has room for 64.
MANY_RETIRED_PAGES = 60
FABRIC_STATES = {
    report.FABRIC_NOT_STARTED: "its registration has not started",
    report.FABRIC_IN_PROGRESS: "its registration is still in progress",
}
CUT_OFF_BY_MIG = "its MIG slices were created too early, and `gpunode mig apply` creates them again"
# The two-bit fields of the fabric's health mask, by their shifts. 0 is unknown, 1 true, 2 false.
FABRIC_FAULTS = {
    0: "bandwidth is degraded",
    2: "routes are being recovered",
    4: "a route is unhealthy",
    6: "it is recovering from an access timeout",
}
# The mask's next four bits. 0 is unknown, 1 correct, and any other value names a mistake.
FABRIC_CONFIGURATION_SHIFT = 8


def probes(gpu: GpuReport, fabric_manager_runs: bool | None) -> dict[str, str | None]:
    """`fabric_manager_runs` is None on a host that has no switches to manage."""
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
    """Only "none" is clean: a driver that goes from "reset" to "reboot" has not been reset."""
    if action is None:
        return {}
    if action == 0:
        return dict.fromkeys([*RECOVERY_CODES.values(), "recovery.unknown"])
    if action in RECOVERY_CODES:
        return {RECOVERY_CODES[action]: ""}
    return {"recovery.unknown": f"number {action}"}


def _fabric(
    telemetry: Telemetry, manager_runs: bool | None, has_slices: bool
) -> dict[str, str | None]:
    found: dict[str, str | None] = {}
    if state := telemetry.fabric_state:
        status = telemetry.fabric_status
        failure = f"joining failed with NVML error {status}" if status else None
        found[problem_ids.FABRIC_NOT_READY] = FABRIC_STATES.get(state, failure)
        if report.is_cut_off_by_mig(state, has_slices):
            found[problem_ids.FABRIC_NOT_READY] = CUT_OFF_BY_MIG
    elif manager_runs is not None:
        # GPUs before Hopper do not say whether they have joined.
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
    """What the fabric's health mask says is wrong. Empty if nothing is."""
    faults = [fault for shift, fault in FABRIC_FAULTS.items() if mask >> shift & 0b11 == 1]
    if (reason := mask >> FABRIC_CONFIGURATION_SHIFT & 0b1111) > 1:
        faults.append(f"its configuration is incorrect (reason {reason})")
    return ", ".join(faults)


def _slowdowns(reasons: int | None) -> dict[str, str | None]:
    if reasons is None:
        return {}
    is_hot = reasons & THERMAL
    is_braked = reasons & POWER_BRAKE or (reasons & HARDWARE_SLOWDOWN and not is_hot)
    return {"thermal.slowdown": "" if is_hot else None, "power.slowdown": "" if is_braked else None}
