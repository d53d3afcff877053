"""The driver's daemons, which not every package enables."""

from collections.abc import Collection

from gpunode.base.root import Root
from gpunode.host import programs, units
from gpunode.host.changes import Changes

PERSISTENCE = "nvidia-persistenced.service"
FABRIC_MANAGER = "nvidia-fabricmanager.service"
START_TIMEOUT = 300


def enable(root: Root, names: Collection[str], changes: Changes, dry_run: bool) -> None:
    """Before a reboot that is due, they could not start. A masked one is left so."""
    for name in names:
        if units.properties(root, name, "UnitFileState").get("UnitFileState") != "disabled":
            continue
        changes.actions.append(f"enable {'' if changes.reboot_needed else 'and start '}{name}")
        if dry_run:
            continue
        programs.run(root, "systemctl", "enable", "--no-reload", "--", name)
        try:
            if not changes.reboot_needed:
                programs.run(root, "systemctl", "start", "--", name, timeout=START_TIMEOUT)
        except programs.ProgramError as error:
            changes.warnings.append(f"{name} did not start: {error}")
