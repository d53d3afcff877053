"""Installs the drivers of all vendors together, and waits for jobs to leave the GPUs."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import cache

from gpunode.host.apt.transaction import InstallMode
from gpunode.host.changes import Changes
from gpunode.util.errors import GpunodeError
from gpunode.util.interrupts import deferred_interrupts
from gpunode.util.text import listed
from gpunode.vendors.interface import DriverInstaller, DriverOptions, Pause, Vendor


def choose_installers(
    vendors: Sequence[Vendor], options: DriverOptions, warn: Callable[[str], None]
) -> list[DriverInstaller]:
    """Returns an installer for each driver that the host needs. Raises if an option is missing."""
    needed = [vendor for vendor in vendors if vendor.admin.needs_driver(options)]
    # A host with no GPU at all is building a machine image, which gets the default vendor's driver.
    return [vendor.admin.driver_installer(options, warn) for vendor in needed or vendors[:1]]


def install_drivers(
    installers: Sequence[DriverInstaller], pause: Pause, mode: InstallMode
) -> Changes:
    """Runs the installers, with the agent paused from the first change of a package to the end."""
    with contextlib.ExitStack() as until_done:

        @cache  # All vendors share one pause.
        def pause_agent() -> None:
            # A hung driver can still be replaced on disk, which may be the fix that it needs.
            until_done.enter_context(pause.paused(needs_closed_devices=False))
            # Interrupting apt would leave the driver half installed.
            until_done.enter_context(deferred_interrupts())

        # If a later vendor refuses, it must do so before the first has changed anything.
        for install in installers[1:] if mode.installs else ():
            install(pause_agent, InstallMode(dry_run=True))
        changes = sum((install(pause_agent, mode) for install in installers), Changes())
    if mode.installs:
        pause.end_abandoned()
    return changes


def wait_until_idle(vendors: Sequence[Vendor], timeout: int) -> list[str]:
    """Waits until no job has a GPU open, and returns a note on each vendor's other processes."""
    deadline = time.monotonic() + timeout
    while jobs := listed(filter(None, (vendor.processes.describe_jobs() for vendor in vendors))):
        if time.monotonic() >= deadline:
            raise GpunodeError(f"after {timeout} s, the GPUs are still in use by {jobs}")
        time.sleep(1)
    holders = filter(None, (vendor.processes.describe_open_processes() for vendor in vendors))
    return [f"No job runs. The driver is held by {names}." for names in holders]
