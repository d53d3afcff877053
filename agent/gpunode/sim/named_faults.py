"""The faults that `gpunode simulate` injects by name, and what each does to a simulated host."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gpunode.sim.faults import (
    CRASH,
    HANG,
    LOST,
    SPIN,
    CallFault,
    Faults,
    FileChange,
    Job,
    ReadingOverride,
)
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import parse_reading
from gpunode.util.errors import GpunodeError

CALL_EFFECTS = {"lost": LOST, "error": "UNKNOWN", "hang": HANG, "spin": SPIN, "crash": CRASH}
AMDGPU_LINES = {
    "ring-timeout": "ring comp_1.0.0 timeout, signaled seq=1, emitted seq=2",
    "reset-failed": "GPU reset(1) failed",
}
NVIDIA_ONLY = ("xid", "sxid", "mismatch", "crash", "spin")
GPU_FAULTS = (*AMDGPU_LINES, "xid", "pcie-error", "unlisted", "removed", "replaced", "job")
HOST_FAULTS = ("sxid", "mismatch", "no-driver", "clear")
NAMES = (*CALL_EFFECTS, "set", *GPU_FAULTS, *HOST_FAULTS)
VALUES = {"xid": "a number", "sxid": "a number", "set": "NAME=VALUE", "job": "a process ID"}


class InvalidFaultError(Exception):
    """A fault's value or GPU does not fit its name, or does not fit the simulated host."""


@dataclass(frozen=True)
class NamedFault:
    """One of NAMES, with its value and the index of its GPU where it takes those."""

    name: str
    value: str | None
    gpu: int | None

    def __post_init__(self) -> None:
        if self.gpu is not None and self.name in HOST_FAULTS:
            raise InvalidFaultError(f"{self.name} affects the whole host, so it takes no --gpu")
        if self.gpu is None and self.name in GPU_FAULTS:
            raise InvalidFaultError(f"{self.name} needs --gpu")
        if (self.value is None) == (self.name in VALUES):
            raise InvalidFaultError(f"{self.name} takes {VALUES.get(self.name, 'no value')}")

    def injector(self, host: SimulatedHost) -> Callable[[], None]:
        """Checks the fault against the host, and returns the function that injects it."""
        if not host.is_installed:
            raise GpunodeError("no simulation runs here: set `simulate` in the config file")
        profile, gpu = host.profile, self.gpu or 0
        if self.gpu is not None and gpu >= len(profile.pci_devices):
            raise InvalidFaultError(f"--gpu must be between 0 and {len(profile.pci_devices) - 1}")
        is_amd = gpu >= len(profile.gpus)
        if self.name in (NVIDIA_ONLY if is_amd else AMDGPU_LINES):
            raise InvalidFaultError(f"{self.name} cannot be simulated on this vendor's GPUs")

        if self.name in AMDGPU_LINES:
            return partial(host.log_amdgpu, gpu, AMDGPU_LINES[self.name])
        if self.name == "pcie-error":
            return partial(host.raise_pcie_error, gpu)
        if self.name == "xid":
            return partial(host.raise_xid, gpu, self._number())
        if self.name == "sxid":
            return partial(host.raise_sxid, self._number())
        if self.name == "set" and is_amd:
            return partial(host.inject, self._with_sysfs_file(host))
        return partial(host.inject, self._added_to(host.faults))

    def _number(self) -> int:
        if not self.value or not re.fullmatch(r"[0-9]{1,9}", self.value):
            raise InvalidFaultError(f"{self.name} takes {VALUES[self.name]}")
        return int(self.value)

    def _with_sysfs_file(self, host: SimulatedHost) -> Faults:
        name, _, text = (self.value or "").partition("=")
        known = sorted({name for card in host.profile.amd.gpus for name in card.files})
        if name not in known and not re.fullmatch("partitions=[1-8]", self.value or ""):
            raise InvalidFaultError(f"set takes partitions=1 to 8, or one of {', '.join(known)}")
        return replace(host.faults, files=(*host.faults.files, FileChange(name, text, self.gpu)))

    def _added_to(self, faults: Faults) -> Faults:
        if self.name in CALL_EFFECTS:
            call = CallFault(CALL_EFFECTS[self.name], "nvmlDevice*", self.gpu)
            return replace(faults, calls=(call, *faults.calls))
        if self.name == "set":
            name, _, text = (self.value or "").partition("=")
            try:
                reading = ReadingOverride(name, parse_reading(name, text), self.gpu)
            except ValueError as error:
                raise InvalidFaultError(str(error)) from None
            return replace(faults, readings=(*faults.readings, reading))
        if self.name == "job":
            return replace(faults, jobs=(*faults.jobs, Job(self._number(), self.gpu or 0)))
        if self.name in GPU_FAULTS:
            gpus = (*getattr(faults, self.name), self.gpu)
            return replace(faults, **{self.name: gpus})  # type: ignore[arg-type]
        if self.name == "mismatch":
            return replace(faults, library_version="999.99")
        if self.name == "no-driver":
            return replace(faults, module_loaded=False, library_installed=False)
        return Faults(divisions=faults.divisions)
