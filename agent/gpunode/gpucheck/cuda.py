"""Checks that libcuda loads from a reply's files, initialises, and sees the allocated device."""

import json
import os
import posixpath
import tempfile
from pathlib import Path
from typing import Any

from gpunode.gpucheck.programs import run_program
from gpunode.gpucheck.replies import Container
from gpunode.gpucheck.results import State
from gpunode.gpucheck.target import Target
from gpunode.host.programs import ProgramError
from gpunode.util.clock import Clock
from gpunode.util.text import listed
from gpunode.util.worker_client import python_command
from gpunode.vendors.nvidia.driver_files import CUDA, LIBRARY_NAME


class CudaCheck:
    def __init__(self, target: Target, scratch: Path, deadline: float, clock: Clock) -> None:
        self._target = target
        self._scratch = scratch
        self._deadline = deadline
        self._clock = clock
        self._obstacle = target.cuda_obstacle()

    async def run(self, container: Container, device_id: str) -> tuple[State, str]:
        """Returns the outcome for the container that was given this GPU or MIG device."""
        if self._obstacle:
            return State.SKIPPED, self._obstacle
        if not (library := container.libraries.get(CUDA)) or not library.exists():
            return State.FAULT, f"the reply has no {CUDA}"
        if self._target.is_simulated and not library.read_bytes().strip():
            return State.SKIPPED, "the simulator's libcuda is an empty file"
        with tempfile.TemporaryDirectory(dir=self._scratch) as directory:
            for name, file in container.libraries.items():
                Path(directory, name).symlink_to(file)
            command = python_command("gpunode.vendors.nvidia.cuda_probe", f"{directory}/{CUDA}")
            environment = _environment(directory, device_id)
            try:
                done = await run_program(command, self._deadline, self._clock, environment)
            except ProgramError as error:
                self._obstacle = "libcuda gave no answer before, and is not tried again"
                return State.FAULT, f"libcuda does not initialise: {error}"
        for line in reversed(done.stdout.splitlines()):
            if line.startswith('{"uuids"'):
                return _judge(json.loads(line), container, device_id)
        said = done.stderr.strip().rpartition("\n")[2]
        return State.FAULT, f"its process ended with status {done.returncode} {said}".strip()


def _environment(directory: str, device_id: str) -> dict[str, str]:
    # Python itself may need the caller's directories. A driver file from one of them is a fault.
    search = ":".join(filter(None, [directory, os.environ.get("LD_LIBRARY_PATH")]))
    return {
        "LD_LIBRARY_PATH": search,
        "CUDA_VISIBLE_DEVICES": device_id,
        "CUDA_CACHE_DISABLE": "1",
        # Otherwise cuInit would have the host's MPS daemon start a server.
        "CUDA_MPS_PIPE_DIRECTORY": directory,
        "HOME": directory,
    }


def _judge(answer: dict[str, Any], container: Container, device_id: str) -> tuple[State, str]:
    if answer["error"]:
        return State.FAULT, answer["error"]
    library = str(container.libraries[CUDA])
    if answer["uuids"] != [device_id.partition("-")[2]]:
        return State.FAULT, f"libcuda sees {listed(answer['uuids']) or 'nothing'}, not {device_id}"
    if answer["mapped"] is None:
        return State.WARNING, "cuInit succeeded, but /proc/self/maps does not say from which file"
    given = {str(file) for file in container.files.values()}
    loaded = [path for path in answer["mapped"] if LIBRARY_NAME.match(posixpath.basename(path))]
    if foreign := [path for path in loaded if not _is_among(path, given)]:
        return State.FAULT, f"{listed(foreign)} was loaded, and is not in the reply"
    if not _is_among(library, set(loaded)):
        return State.FAULT, f"{library} is not among the loaded files"
    return State.OK, f"cuInit succeeded from {library}, and sees this device alone"


def _is_among(path: str, others: set[str]) -> bool:
    """Returns whether one of the others is the same file, which a bind mount can give two names."""
    existing = (Path(other) for other in others if Path(other).exists())
    return path in others or (Path(path).exists() and any(map(Path(path).samefile, existing)))
