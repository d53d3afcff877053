"""The entry point of the agent that gpu-check starts: the real agent, under a scratch root."""

import asyncio
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpunode.config.settings import load_config
from gpunode.daemon.agent import Agent
from gpunode.daemon.logs import set_log_level, start_logging
from gpunode.daemon.machine import Machine
from gpunode.daemon.systemd import Notifier
from gpunode.gpucheck.target import Target
from gpunode.health.store import LedgerStore
from gpunode.host.kmsg import KernelLog
from gpunode.sim.events import SimulatedKernelLog
from gpunode.util.clock import Clock
from gpunode.util.worker_server import die_with_parent
from gpunode.vendors.nvidia.admin import NvidiaAdmin
from gpunode.vendors.nvidia.crosscheck.host import CAP_SYS_ADMIN, drop_capabilities
from gpunode.vendors.nvidia.crosscheck.scratch_root import ScratchRoot
from gpunode.vendors.nvidia.vendor import Nvidia

# With these variables, the agent would talk to systemd or have it start gpunode-prepare.service.
SYSTEMD_VARIABLES = ("GPUNODE_CONFINED", "NOTIFY_SOCKET", "WATCHDOG_USEC", "JOURNAL_STREAM")


class ReadOnlyAdmin(NvidiaAdmin):
    """An admin that loads no kernel module and creates no device node."""

    def prepare(self, dry_run: bool) -> Iterator[str]:
        return iter(())


def main(scratch_directory: str, host_directory: str, kind: str) -> None:
    # The packaged service also runs without this capability, which the driver requires for any
    # change to a GPU's modes.
    drop_capabilities(CAP_SYS_ADMIN)
    die_with_parent()
    for name in SYSTEMD_VARIABLES:
        os.environ.pop(name, None)

    target = Target(Path(host_directory), is_simulated=kind == "simulated")
    root = ScratchRoot.of(target, Path(scratch_directory))
    nvidia = Nvidia(root, target.nvidia.worker_command)
    nvidia.admin = ReadOnlyAdmin(root)
    kernel_log = SimulatedKernelLog(target.root) if target.is_simulated else KernelLog(root)
    machine = Machine(root, (nvidia,), kernel_log, LedgerStore(root), target.is_simulated)
    load = partial(load_config, root)
    config = load()
    start_logging()
    set_log_level(config.log_level)
    asyncio.run(Agent(machine, config, load, Notifier(), Clock()).run_until_signalled())
