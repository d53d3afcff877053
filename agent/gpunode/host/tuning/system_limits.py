"""Floors for the kernel's own limits."""

from functools import partial

from gpunode.host import dropins, sysctl
from gpunode.host.tuning.floors import Floors
from gpunode.host.tuning.plan import HEADER, Plan
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.root import Root


def plan_system_limits(plan: Plan, root: Root, floors: Floors, is_booted: bool) -> None:
    """Keeps the highest of what is wanted, what is live and what the next boot would set."""
    lines, lower_files = [], []
    for key, floor in (floors.inotify | floors.descriptors).items():
        settings = sysctl.at_boot(root, key)
        ours = [each for each in settings if dropins.is_ours(each.file)]
        others = [each for each in settings if each not in ours]
        live = sysctl.live(root, key) if is_booted else None
        known = [each.value for each in ours + others[-1:]] + ([] if live is None else [live])
        # systemd raises these two to their maximum at boot, and a fixed number would undo that.
        if key in floors.descriptors and not ours and min(known, default=floor) >= floor:
            continue

        value = max([floor, *known])
        lines.append(f"{key} = {value}\n")
        lower_files += [each.file for each in others if each.value < value]
        if live is not None and live < value:
            plan.steps[f"raise {key} from {live} to {value}"] = partial(_raise, root, key, value)
        for legacy in sysctl.in_file(root, sysctl.LEGACY_FILE, key):
            if legacy.value < value:
                plan.warnings.append(
                    f"{legacy.file} sets {key} to {legacy.value}, which `sysctl --system` "
                    "would bring back. Take that line out."
                )
    plan.files[f"/etc/sysctl.d/{dropins.name_after(lower_files)}"] = HEADER + "".join(lines)


def _raise(root: Root, key: str, value: int) -> None:
    try:
        sysctl.set_live(root, key, value)
    except OSError as error:
        raise GpunodeError(f"cannot set {key} to {value}: {describe(error)}") from None
    if (actual := sysctl.live(root, key)) != value:
        raise GpunodeError(f"{key} was set to {value}, and reads back as {actual}")
