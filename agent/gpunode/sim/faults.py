"""The faults of a simulated host. They are kept in a file, so they can change while it runs."""

import functools
import json
import uuid
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import dacite

from gpunode.sim.mig import MigState
from gpunode.sim.profile import SimulatedGpu
from gpunode.util.files import write_atomically

# With these effects, the call sleeps or keeps a CPU busy until the fault is cleared.
HANG = "hang"
SPIN = "spin"
# With these, the process aborts, has a segmentation fault, or is killed as after a kernel oops.
CRASH = "crash"
SEGFAULT = "segfault"
KILL = "kill"
LOST = "GPU_IS_LOST"


@dataclass(frozen=True)
class CallFault:
    """Makes matching NVML calls stall, end the process, or return an error such as GPU_IS_LOST."""

    effect: str
    function: str = "*"
    gpu: int | None = None


@dataclass(frozen=True)
class ReadingOverride:
    """Overrides one reading of the simulator profile. None makes the reading unsupported."""

    name: str
    value: bool | int | None
    gpu: int | None = None


@dataclass(frozen=True)
class FileChange:
    """Overrides a sysfs file of an AMD GPU or, under the name `partitions`, its partition count."""

    name: str
    text: str
    gpu: int | None = None


@dataclass(frozen=True)
class Job:
    """A process that the driver lists as working on a GPU."""

    pid: int
    gpu: int
    instance: int | None = None
    memory_bytes: int = 1 << 30


@dataclass(frozen=True)
class Faults:
    """All injected faults. A GPU is named by its position in the profile, with NVIDIA's first."""

    module_loaded: bool = True
    library_installed: bool = True
    # The version of the library on disk, if it differs from the kernel module's.
    library_version: str | None = None
    calls: tuple[CallFault, ...] = ()
    readings: tuple[ReadingOverride, ...] = ()
    # GPUs that the driver does not list, that have left the PCI bus, or that were swapped.
    unlisted: tuple[int, ...] = ()
    removed: tuple[int, ...] = ()
    replaced: tuple[int, ...] = ()
    # The UUIDs of MIG devices that have been destroyed.
    destroyed: tuple[str, ...] = ()
    jobs: tuple[Job, ...] = ()
    files: tuple[FileChange, ...] = ()
    # How long a GPU takes to register with the fabric again after a change of MIG mode resets it.
    registration_seconds: float = 0
    # MIG changes are not faults. They are stored here because they also last only until a reboot.
    divisions: tuple[MigState, ...] = ()

    def effect_on(self, function: str, gpu: int | None) -> str | None:
        for fault in self.calls:
            if fnmatchcase(function, fault.function) and fault.gpu in (None, gpu):
                return fault.effect
        return LOST if gpu in self.removed else None

    def applied_to(self, gpu: SimulatedGpu, position: int) -> SimulatedGpu:
        if values := {r.name: r.value for r in self.readings if r.gpu in (None, position)}:
            gpu = replace(gpu, telemetry=replace(gpu.telemetry, **values))  # type: ignore[arg-type]
        for mig in (state for state in self.divisions if state.gpu == position):
            gpu = mig.applied_to(gpu)
        if self.destroyed:
            left = tuple(d for d in gpu.structure.mig_devices if d.uuid not in self.destroyed)
            gpu = replace(gpu, structure=replace(gpu.structure, mig_devices=left))
        if position in self.replaced:
            other = f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, gpu.identity.uuid)}"
            gpu = replace(
                gpu, identity=replace(gpu.identity, uuid=other, serial=f"9{position:012}")
            )
        return gpu


def load_faults(path: Path) -> Faults:
    try:
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return Faults()


def store_faults(path: Path, faults: Faults) -> None:
    write_atomically(path, json.dumps(asdict(faults)), durable=False)


@functools.lru_cache(maxsize=1)  # Every call into the simulated NVML reads the file.
def _parse(data: bytes) -> Faults:
    return dacite.from_dict(Faults, json.loads(data), dacite.Config(cast=[tuple]))
