"""Enables and starts the driver's systemd services, since not every package does so itself."""

from gpunode.host import programs, systemd
from gpunode.host.changes import Changes
from gpunode.util.root import Root

PERSISTENCED = "nvidia-persistenced.service"
FABRIC_MANAGER = "nvidia-fabricmanager.service"
START_TIMEOUT = 300


def enable(root: Root, name: str, changes: Changes, dry_run: bool) -> None:
    """Enables and starts a disabled service, and records that in `changes`.

    A masked service stays masked. If a reboot is needed, the service is only enabled, because it
    could not start yet.
    """
    if systemd.properties(root, name, "UnitFileState").get("UnitFileState") != "disabled":
        return
    changes.actions.append(f"enable {'' if changes.reboot_needed else 'and start '}{name}")
    if not dry_run:
        programs.run(root, "systemctl", "enable", "--no-reload", "--", name)
        if not changes.reboot_needed:
            _start(root, name, changes)


def start_if_failed(root: Root, name: str, changes: Changes, dry_run: bool) -> None:
    """Starts an enabled service that has failed. One that the user stopped stays stopped."""
    unit = systemd.properties(root, name, "UnitFileState", "ActiveState")
    if (unit.get("UnitFileState"), unit.get("ActiveState")) == ("enabled", "failed"):
        changes.actions.append(f"start {name}")
        if not dry_run:
            _start(root, name, changes)


def _start(root: Root, name: str, changes: Changes) -> None:
    try:
        programs.run(root, "systemctl", "start", "--", name, timeout=START_TIMEOUT)
    except programs.ProgramError as error:
        changes.warnings.append(f"{name} did not start: {error}")
