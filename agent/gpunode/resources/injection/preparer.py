"""Prepares the host for one vendor's containers, and chooses how they get their devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpunode.config.profile import InjectionConfig
from gpunode.model import (
    Device,
    DriverState,
    Injection,
    InjectionSpec,
    Inventory,
    Problem,
    Severity,
    problem_ids,
)
from gpunode.resources.injection import cdi, edits, staging
from gpunode.resources.injection.cdi_watch import CdiWatch
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.root import Root
from gpunode.vendors.interface import Vendor

# How often to prepare again, for changes that no poll shows, such as an installed library or a
# deleted path.
RECHECK_INTERVAL = 4
OWN_MODES = {"cdi": edits.through_cdi, "runtime": edits.through_runtime, "direct": edits.directly}


class DevicePreparer:
    """Keeps one vendor's stable paths and CDI specs in place, and builds its Injection."""

    def __init__(self, vendor: Vendor, root: Root, clock: Clock, cdi_watch: CdiWatch) -> None:
        self._vendor = vendor
        self._root = root
        self._clock = clock
        self._cdi_watch = cdi_watch
        self._spec: InjectionSpec | None = None
        self._config = InjectionConfig()
        self._devices: Sequence[Device] = ()
        self._injection: Injection | None = None
        self._has_specs = False
        # By a runtime handler's program: whether it is the vendor's runtime, and usable.
        self._usable_programs: dict[str, bool] = {}
        self._problems: list[Problem] = []
        self._inputs: object = None
        self._checked_at = 0.0

    def prepare(
        self,
        inventory: Inventory,
        devices: Sequence[Device],
        config: InjectionConfig,
        is_standby: bool = False,
        is_allocated: Callable[[str], bool] = lambda _hardware_id: False,
    ) -> list[Problem]:
        """Updates the paths and specs if needed, and returns the problems.

        A fault among the problems means that no container would get a working GPU. With
        `is_standby`, another plugin advertises the GPUs, so its CDI specs are not overwritten.
        """
        if inventory.driver.state is not DriverState.READY:
            return []  # What is in place stays, for the containers that restart meanwhile.
        indexes = {device.id: device.index for device in devices}
        nodes = inventory.shared_device_nodes, [device.device_nodes for device in devices]
        unreadable = [
            device.id for device in devices if not device.device_nodes and is_allocated(device.id)
        ]
        inputs = config, inventory.driver, indexes, nodes, is_standby, unreadable
        if inputs != self._inputs or self._clock.now() - self._checked_at >= RECHECK_INTERVAL:
            self._inputs, self._checked_at, self._config = inputs, self._clock.now(), config
            # A device that has vanished keeps its edits while it is allocated, because an Allocate
            # that is waiting for the runtime may still need them.
            vanished = [
                old for old in self._devices if old.id not in indexes and is_allocated(old.id)
            ]
            self._devices, self._injection = [*devices, *vanished], None
            try:
                self._problems = self._put_in_place(inventory, indexes, is_standby, unreadable)
            except OSError as error:
                self._problems = [
                    _failed("the device and driver paths for pods", error, Severity.FAULT)
                ]
        return self._problems

    def injection(self) -> Injection:
        """Returns how containers get the devices that were prepared last."""
        is_auto, mode = self._config.strategies[0] == "auto", self._mode()
        if not self._spec:
            return Injection(mode)
        if not self._injection or self._injection.mode != mode:
            if build := OWN_MODES.get(mode):
                injection = build(self._spec, [device.id for device in self._devices])
            else:
                injection = self._vendor.devices.plugin_injection(
                    self._spec, self._config, self._devices
                )
            self._injection = replace(injection, mode=mode, depends_on_runtime=is_auto)
        return self._injection

    def _mode(self) -> str:
        """Returns the configured strategies, or for `auto` the best mode that works now."""
        if self._config.strategies[0] != "auto":
            return ",".join(dict.fromkeys(self._config.strategies))
        if self._has_specs and self._cdi_watch.obstacle is None:
            return "cdi"
        return "runtime" if self._is_vendor_runtime_the_default() else "direct"

    def _is_vendor_runtime_the_default(self) -> bool:
        program = self._cdi_watch.default_program
        if not (program and self._spec and self._spec.runtime):
            return False
        if program not in self._usable_programs:
            self._usable_programs[program] = self._spec.runtime.is_usable(program)
        return self._usable_programs[program]

    def _put_in_place(
        self, inventory: Inventory, indexes: dict[str, str], is_standby: bool, unreadable: list[str]
    ) -> list[Problem]:
        """Writes the stable paths and the CDI specs, and returns the problems.

        `unreadable` has the allocated devices whose nodes the driver cannot report at the moment.
        They keep the nodes that they had.
        """
        spec = self._vendor.devices.injection_spec(inventory, self._config)
        spec = self._spec = replace(
            spec, nodes={**staging.staged_nodes(self._root, spec, unreadable), **spec.nodes}
        )
        self._usable_programs = {}
        staging.stage(self._root, spec)
        self._has_specs = False
        try:
            cdi.write_specs(self._root, spec, indexes, only_missing=is_standby)
        except OSError as error:
            severity = Severity.FAULT if self._config.needs_cdi else Severity.WARNING
            return [*spec.problems, _failed("the CDI specs", error, severity)]
        self._has_specs = True
        return list(spec.problems)


def _failed(what: str, error: OSError, severity: Severity) -> Problem:
    seen = f"{what} cannot be written: {error.strerror or describe(error)}"
    fix = "Check that /run and /dev are writable and have free space. gpunode keeps trying."
    return Problem(problem_ids.INJECTION_FAILED, severity, seen, fix)
