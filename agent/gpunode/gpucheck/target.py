"""Chooses the host that gpu-check runs on: the real one, or a simulated one."""

import contextlib
from pathlib import Path

from gpunode.config.settings import load_config
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import find_profile, load_profile
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.amd.vendor import Amd
from gpunode.vendors.nvidia.crosscheck.host import CheckedHost
from gpunode.vendors.nvidia.vendor import Nvidia


class Target(CheckedHost):
    """The checked host, with the real or simulated vendors that read its GPUs."""

    def __init__(self, directory: Path, is_simulated: bool) -> None:
        host = SimulatedHost(directory)
        super().__init__(host.root if is_simulated else Root(directory), is_simulated)
        self.nvidia = host.nvidia if is_simulated else Nvidia(self.root)
        self.amd = host.amd if is_simulated else Amd(self.root)


def choose_target(root: Root, profile: str | None, scratch: Path) -> Target:
    """Returns the real host, or the simulation that `profile` or else the config file names."""
    if profile is None:
        # No other setting is used, so a config file that is invalid or unreadable does not matter.
        with contextlib.suppress(GpunodeError, OSError):
            profile = load_config(root).simulate
        if not profile or SimulatedHost(root.directory).is_installed:
            return Target(root.directory, is_simulated=bool(profile))
    host = SimulatedHost(scratch)
    host.install(load_profile(Path(profile) if Path(profile).is_file() else find_profile(profile)))
    list(host.nvidia.admin.prepare(dry_run=False))
    return Target(scratch, is_simulated=True)
