"""Loads the config, and builds the Machine for the real host or for a simulated one.

The simulator is imported only where it is used, so that it does not slow a real agent's start.
"""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpunode.config.settings import DEFAULT_FILE, Config, load_config
from gpunode.daemon.machine import Machine
from gpunode.health.rules import Rules
from gpunode.health.store import LedgerStore
from gpunode.host.kmsg import KernelLog
from gpunode.model import Withdrawal
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.interface import PartitionContext, Partitioner, Vendor
from gpunode.vendors.registry import real_vendors


def load_checked_config(root: Root, chosen: Path | None) -> Config:
    """Returns the config, or raises if the agent could not start with it.

    `chosen` is the file that --config names, or None for the default one.
    """
    return _checked(load_config(root, chosen), root, chosen)


def load_config_in_force(root: Root, chosen: Path | None) -> Config:
    """Returns the configuration or, if an upgrade has made it invalid, the settings from before."""
    try:
        return load_checked_config(root, chosen)
    except GpunodeError as error:
        from gpunode.config.previous import load_previous_config

        if not chosen and (previous := load_previous_config(root)):
            with contextlib.suppress(GpunodeError):
                return _checked(replace(previous, rejection=str(error)), root, chosen)
        raise


def _checked(config: Config, root: Root, chosen: Path | None) -> Config:
    """Checks what the schema cannot, and returns the config with the vendors' warnings added."""
    vendors = real_vendors(root)
    try:
        _health_rules(vendors, config)
    except GpunodeError as error:
        raise GpunodeError(f"{chosen or root.path(DEFAULT_FILE)}: {error}") from None
    warnings = (
        warning
        for vendor in vendors
        if vendor.config_warnings
        for warning in vendor.config_warnings(config.metrics)
    )
    config = replace(config, warnings=(*config.warnings, *warnings))
    if config.simulate:
        from gpunode.sim.host import SimulatedHost
        from gpunode.sim.profile import find_profile, load_profile

        try:
            profile = load_profile(find_profile(config.simulate))
            SimulatedHost(root.directory).refuse_real_gpus(profile)
        except GpunodeError as error:
            raise GpunodeError(f"{chosen or root.path(DEFAULT_FILE)}: simulate: {error}") from None
    return config


def _health_rules(vendors: Sequence[Vendor], config: Config) -> Rules:
    return Rules((rule for vendor in vendors for rule in vendor.source.rules), config.health.rules)


def partitioners(root: Root, machine: Machine, config: Config) -> dict[str, Partitioner]:
    """Returns the Partitioner of each vendor that has one, by the vendor's name."""
    rules = _health_rules(machine.vendors, config)

    def lasting_faults(gpu_id: str) -> list[str]:
        faults = {record.id: record.faults for record in machine.store.peek().records}
        lasting = (Withdrawal.UNTIL_PROOF, Withdrawal.UNTIL_RELEASE)
        unproven = (fault for fault in faults.get(gpu_id, ()) if not fault.proof)
        return sorted({fault.code for fault in unproven if fault.withdrawal in lasting})

    context = PartitionContext(root, lambda code: rules[code].withdraws, lasting_faults)
    return {
        vendor.name: partitioner
        for vendor in machine.vendors
        if (partitioner := vendor.partitioner(context))
    }


def open_machine(root: Root, config: Config, dry_run: bool = False) -> Machine:
    """Returns the Machine. Unless `dry_run`, it first sets up any simulation in the config."""
    if not config.simulate:
        return Machine(root, real_vendors(root), KernelLog(root), LedgerStore(root))

    from gpunode.sim.host import SimulatedHost
    from gpunode.sim.profile import find_profile, load_profile

    host = SimulatedHost(root.directory)
    if not dry_run:
        host.install(load_profile(find_profile(config.simulate)))
    return host.machine(config.simulate)


def simulation_needs_privileges(root: Root, config: Config) -> bool:
    """Whether `open_machine` would have to create device nodes for the config's simulation."""
    if not config.simulate:
        return False

    from gpunode.sim.host import SimulatedHost
    from gpunode.sim.profile import find_profile, load_profile
    from gpunode.sim.tree import missing_amd_nodes

    profile, host = load_profile(find_profile(config.simulate)), SimulatedHost(root.directory)
    return bool(missing_amd_nodes(host.root, profile, host.faults))


@contextlib.contextmanager
def observe_machine(root: Root, config: Config) -> Iterator[Machine]:
    """Yields the Machine without changing the host.

    A simulation that has not started yet is set up in a temporary directory.
    """
    if not config.simulate:
        yield open_machine(root, config)
        return

    from gpunode.sim.host import SimulatedHost
    from gpunode.sim.profile import find_profile, load_profile

    profile, host = load_profile(find_profile(config.simulate)), SimulatedHost(root.directory)
    if host.is_installed and host.profile == profile:
        yield host.machine(config.simulate)
        return
    with tempfile.TemporaryDirectory(prefix="gpunode-") as scratch:
        host = SimulatedHost(Path(scratch))
        host.install(profile)
        for vendor in host.vendors:
            list(vendor.admin.prepare(dry_run=False))
        yield replace(open_machine(root, config, dry_run=True), root=root, vendors=host.vendors)
