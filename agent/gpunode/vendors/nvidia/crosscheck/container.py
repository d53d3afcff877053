"""Checks what a container would get from an Allocate response: its paths, and a working libcuda."""

import json
import os
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpunode.host import programs
from gpunode.host.programs import ProgramError
from gpunode.util.clock import Clock
from gpunode.util.text import counted, listed
from gpunode.util.worker_client import python_command
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.crosscheck.host import CheckedHost, run_program
from gpunode.vendors.nvidia.crosscheck.results import CheckState, Group, Result
from gpunode.vendors.nvidia.crosscheck.scratch_root import ScratchRoot
from gpunode.vendors.nvidia.driver_files import CUDA, LIBRARY_NAME, MULTIARCH
from gpunode.vendors.nvidia.library import SONAME


@dataclass
class Container:
    """The device nodes, mounts and hooks that a container runtime would give one container."""

    # Device numbers and host files, both keyed by their path in the container.
    nodes: dict[str, int | None] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    hook_paths: list[str] = field(default_factory=list)
    # The paths and CDI devices that the response names and that do not exist.
    missing: list[str] = field(default_factory=list)

    @property
    def libraries(self) -> Mapping[str, Path]:
        """The host files that are mounted in the container's library directory, keyed by name."""
        places = ((*posixpath.split(path), file) for path, file in self.files.items())
        return {name: file for directory, name, file in places if directory == MULTIARCH}


def check_paths(
    root: ScratchRoot, container: Container, minor: int | None, kind: str, subject: str
) -> Iterator[Result]:
    """Checks the paths, device nodes and driver files. `minor` is that of the allocated GPU."""

    def result(name: str, wrong: list[str], fine: str) -> Result:
        state = CheckState.FAULT if wrong else CheckState.OK
        return Result(Group.PATHS, f"{kind}: {name}", state, listed(wrong) or fine, subject)

    count = len(container.nodes) + len(container.files) + len(container.hook_paths)
    missing = [f"{path} does not exist" for path in dict.fromkeys(container.missing)]
    yield result("every path exists", missing, counted(count, "path"))

    own = [] if minor is None else [kernel.gpu_node(minor)]
    wrong = [
        f"{path} is not the host's device of that name"
        for path, number in container.nodes.items()
        if number is None or number != root.host.device_number(path)
    ]
    required = (*kernel.ESSENTIAL_NODES, *own)
    wrong += [f"the container lacks {node}" for node in required if node not in container.nodes]
    of_gpus = (path for path in container.nodes if path.removeprefix("/dev/nvidia").isdecimal())
    wrong += [f"{path} belongs to another GPU" for path in of_gpus if own and path not in own]
    yield result("device nodes", wrong, listed(sorted(container.nodes)))

    needed = [f"{MULTIARCH}/{name}" for name in (CUDA, SONAME)]
    needed += ["/usr/bin/nvidia-smi"] if programs.find(root.host, "nvidia-smi") else []
    lacking = [f"the container lacks {path}" for path in needed if path not in container.files]
    yield result("driver files", lacking, listed(map(posixpath.basename, needed)))


class CudaCheck:
    """Checks in a child process that libcuda initialises from a container's files."""

    def __init__(self, target: CheckedHost, scratch: Path, deadline: float, clock: Clock) -> None:
        self._target = target
        self._scratch = scratch
        self._deadline = deadline
        self._clock = clock
        self._obstacle = target.cuda_obstacle()

    async def run(self, container: Container, device_id: str) -> tuple[CheckState, str]:
        """Runs cuInit with the container's libraries, which must see exactly this device."""
        if self._obstacle:
            return CheckState.SKIPPED, self._obstacle
        if not (library := container.libraries.get(CUDA)) or not library.exists():
            return CheckState.FAULT, f"the Allocate response has no {CUDA}"
        if self._target.is_simulated and not library.read_bytes().strip():
            return CheckState.SKIPPED, "the simulator's libcuda is an empty file"
        with tempfile.TemporaryDirectory(dir=self._scratch) as directory:
            for name, file in container.libraries.items():
                Path(directory, name).symlink_to(file)
            command = python_command("gpunode.vendors.nvidia.cuda_probe", f"{directory}/{CUDA}")
            environment = _environment(directory, device_id)
            try:
                done = await run_program(command, self._deadline, self._clock, environment)
            except ProgramError as error:
                self._obstacle = "libcuda did not respond earlier, so it was not tried again"
                return CheckState.FAULT, f"libcuda does not initialise: {error}"
        for line in reversed(done.stdout.splitlines()):
            if line.startswith('{"uuids"'):
                return _evaluate(json.loads(line), container, device_id)
        output = done.stderr.strip().rpartition("\n")[2]
        return CheckState.FAULT, f"the probe ended with status {done.returncode} {output}".strip()


def _environment(directory: str, device_id: str) -> dict[str, str]:
    # The caller's library directories stay, since Python itself may need them. A driver file that
    # is loaded from one of them is reported as a fault.
    search = ":".join(filter(None, [directory, os.environ.get("LD_LIBRARY_PATH")]))
    return {
        "LD_LIBRARY_PATH": search,
        "CUDA_VISIBLE_DEVICES": device_id,
        "CUDA_CACHE_DISABLE": "1",
        # Without this, cuInit would make the host's MPS daemon start a server.
        "CUDA_MPS_PIPE_DIRECTORY": directory,
        "HOME": directory,
    }


def _evaluate(
    probe: dict[str, Any], container: Container, device_id: str
) -> tuple[CheckState, str]:
    if probe["error"]:
        return CheckState.FAULT, probe["error"]
    library = str(container.libraries[CUDA])
    if probe["uuids"] != [device_id.partition("-")[2]]:
        seen = listed(probe["uuids"]) or "nothing"
        return CheckState.FAULT, f"libcuda sees {seen}, not {device_id}"
    if probe["mapped"] is None:
        return CheckState.WARNING, "cuInit succeeded, but /proc/self/maps does not show its file"
    given = {str(file) for file in container.files.values()}
    loaded = [path for path in probe["mapped"] if LIBRARY_NAME.match(posixpath.basename(path))]
    if foreign := [path for path in loaded if not _is_among(path, given)]:
        return CheckState.FAULT, f"{listed(foreign)} was loaded, and is not in the response"
    if not _is_among(library, set(loaded)):
        return CheckState.FAULT, f"{library} is not among the loaded files"
    return CheckState.OK, f"cuInit succeeded from {library}, and sees this device alone"


def _is_among(path: str, others: set[str]) -> bool:
    """Returns whether `others` has the same file. A bind mount can give one file two paths."""
    existing = (Path(other) for other in others if Path(other).exists())
    return path in others or (Path(path).exists() and any(map(Path(path).samefile, existing)))
