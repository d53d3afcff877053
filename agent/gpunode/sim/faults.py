"""What is wrong with a simulated host. Kept in a file, so that it can change while it runs."""

import json
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from gpunode.base.files import write_atomically

HANG = "hang"
CRASH = "crash"


@dataclass(frozen=True)
class CallFault:
    """Matching NVML calls hang, crash, or return an error such as `GPU_IS_LOST`."""

    effect: str
    function: str = "*"
    gpu: int | None = None


@dataclass(frozen=True)
class Faults:
    module_loaded: bool = True
    library_installed: bool = True
    calls: tuple[CallFault, ...] = ()

    def effect_on(self, function: str, gpu: int | None) -> str | None:
        for fault in self.calls:
            if fnmatchcase(function, fault.function) and fault.gpu in (None, gpu):
                return fault.effect
        return None


def load_faults(path: Path) -> Faults:
    try:
        values = json.loads(path.read_text())
    except FileNotFoundError:
        return Faults()
    calls = tuple(CallFault(**call) for call in values.pop("calls"))
    return Faults(calls=calls, **values)


def store_faults(path: Path, faults: Faults) -> None:
    write_atomically(path, json.dumps(asdict(faults)))
