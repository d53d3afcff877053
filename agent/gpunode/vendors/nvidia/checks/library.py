"""Checks NVML: the library's file, and what the library reports about the GPUs."""

import asyncio
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpunode.model import CheckOptions, Fact, Problem, Severity, Stage, problem_ids
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.text import counted, listed
from gpunode.util.worker_client import (
    WorkerError,
    WorkerHungError,
    WorkerKilledError,
    WorkerProcess,
    WorkerStarvedError,
    WorkerStoppedError,
)
from gpunode.vendors.nvidia import kernel, problems
from gpunode.vendors.nvidia.checks import devices, fabric
from gpunode.vendors.nvidia.inventory import build_inventory
from gpunode.vendors.nvidia.library import find_library
from gpunode.vendors.nvidia.nvml.client import FIRST_DEADLINE, ask_worker
from gpunode.vendors.nvidia.nvml.report import NvmlReport, Progress, parse_notification
from gpunode.vendors.nvidia.source import read_kernel_view


def examine_file(root: Root) -> Iterator[Fact | Problem]:
    """Checks that the library is installed, and has the same version as the loaded module."""
    library, loaded = find_library(root), kernel.module_version(root)
    if library is None:
        # Where NVML can be tried, `examine_nvml` finds out whether the dynamic loader has it.
        if not devices.are_ready_for_nvml(root):
            yield _as_finding(problems.library_missing())
        return
    yield Fact(Stage.LIBRARY, f"libnvidia-ml {library.version or 'of unknown version'}")
    if loaded and library.version not in (None, loaded):
        why = "Running jobs continue, but new ones cannot reach their GPUs."
        problem = problems.version_mismatch(loaded, f"{library.path} ({library.version})")
        yield replace(problem, why=why)


def examine_nvml(
    root: Root, worker_command: Sequence[str], options: CheckOptions
) -> Iterator[Fact | Problem]:
    """Reads the GPUs through NVML once, and yields the problems that the agent would report."""
    if not devices.are_ready_for_nvml(root):
        return
    updates: list[Any] = []
    try:
        report = asyncio.run(read_nvml(worker_command, options.timeout, updates.append))
    except WorkerHungError as error:
        yield Problem(
            problem_ids.DRIVER_NO_ANSWER,
            Severity.UNCHECKED,
            seen=f"NVML gave {error}{_current_gpu(updates)}",
            fix=f"gpunode doctor --timeout {FIRST_DEADLINE}  # if that fails too, drain and reboot",
            why="The driver is hung, or is slow to start because persistence mode is off.",
        )
        return
    except (WorkerStarvedError, WorkerStoppedError, WorkerKilledError):
        # NVML causes none of these, so the check is reported as not run.
        raise
    except WorkerError as error:
        yield _as_finding(problems.nvml_failed(f"{error}{_current_gpu(updates)}"))
        return

    inventory = build_inventory(read_kernel_view(root, report.minors), report)
    found = [*inventory.problems, *(gpu.fault for gpu in inventory.gpus if gpu.fault)]
    # Other checks already report the shared device nodes and the library's file.
    reported = {problem_ids.DRIVER_MISMATCH} if inventory.gpus and not options.simulated else set()
    if kernel.missing_nodes(root, ()) & set(kernel.ESSENTIAL_NODES):
        reported.add(problem_ids.DEVICES_MISSING)
    yield from (_as_finding(problem) for problem in found if problem.id not in reported)
    if products := sorted({gpu.product or "unnamed" for gpu in inventory.gpus}):
        count = counted(len(inventory.gpus), "GPU")
        yield Fact(Stage.LIBRARY, f"NVML lists {count}: {listed(products)}")
    yield from _examine_persistence(report)
    yield from fabric.examine_state(root, report)


async def read_nvml(
    worker_command: Sequence[str],
    deadline: float,
    on_notification: Callable[[Any], None] = lambda _notification: None,
) -> NvmlReport:
    """Returns one NVML report, from a worker that is started for it."""
    # A worker that is stuck in the kernel outlives this process, and must not keep the stderr pipe
    # of whoever ran the command open.
    async with WorkerProcess(
        worker_command, Clock(), stderr=subprocess.DEVNULL, on_notification=on_notification
    ) as worker:
        return await ask_worker(worker, deadline)


def _current_gpu(updates: Sequence[Any]) -> str:
    """Returns a clause that names the GPU which the worker was reading, if it was reading one."""
    last = parse_notification(updates[-1]) if updates else None
    if isinstance(last, Progress) and last.index is not None:
        return f" while reading GPU {last.index}"
    return ""


def _examine_persistence(report: NvmlReport) -> Iterator[Problem]:
    if off := [str(gpu.index) for gpu in report.gpus if gpu.telemetry.persistence_mode is False]:
        yield Problem(
            problem_ids.DRIVER_PERSISTENCE_OFF,
            Severity.WARNING,
            seen=f"persistence mode is off on GPU {listed(off, 16)}",
            fix="systemctl enable --now nvidia-persistenced && nvidia-smi --persistence-mode=1",
            why="An idle GPU is shut down, so jobs start slowly and its error counts are lost.",
        )


def _as_finding(problem: Problem) -> Problem:
    """Returns one of the agent's problems with the doctor's explanation and stage."""
    stage = Stage.DEVICES if problem.id.startswith("devices.") else Stage.LIBRARY
    why = "A GPU that NVML cannot read is not advertised."
    return replace(problem, why=why, found_at=stage)
