"""Plans the sysctls that limit inotify and open files."""

from functools import partial

from gpunode.host import dropins, sysctl
from gpunode.host.tuning.plan import HEADER, MinimumLimits, TuningPlan
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root


def plan_system_limits(
    plan: TuningPlan, root: Root, floors: MinimumLimits, is_booted: bool
) -> None:
    """Plans each sysctl as the highest of its minimum, its live value and its value at boot."""
    lines, lower_files = [], []
    for key, minimum in (floors.inotify | floors.descriptors).items():
        settings = sysctl.at_boot(root, key)
        ours = [setting for setting in settings if dropins.is_ours(setting.file)]
        others = [setting for setting in settings if setting not in ours]
        live = sysctl.live(root, key) if is_booted else None
        known = [setting.value for setting in ours + others[-1:]] + ([] if live is None else [live])
        # systemd raises the two limits on open files to their maximum at boot, and a fixed number
        # would undo that.
        if key in floors.descriptors and not ours and min(known, default=minimum) >= minimum:
            continue

        value = max([minimum, *known])
        lines.append(f"{key} = {value}\n")
        lower_files += [setting.file for setting in others if setting.value < value]
        if live is not None and live < value:
            plan.steps[f"raise {key} from {live} to {value}"] = partial(_raise, root, key, value)
        for legacy in sysctl.in_file(root, sysctl.LEGACY_FILE, key):
            if legacy.value < value:
                plan.warnings.append(
                    f"{legacy.file} sets {key} to {legacy.value}, which `sysctl --system` "
                    "would restore. Remove that line."
                )
    plan.files[f"/etc/sysctl.d/{dropins.name_after(lower_files)}"] = HEADER + "".join(lines)


def _raise(root: Root, key: str, value: int) -> None:
    try:
        sysctl.set_live(root, key, value)
    except OSError as error:
        raise GpunodeError(f"cannot set {key} to {value}: {describe(error)}") from None
    if (actual := sysctl.live(root, key)) != value:
        raise GpunodeError(f"{key} was set to {value}, and reads back as {actual}")
