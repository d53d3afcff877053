"""NVML: its file, and what it says of the GPUs."""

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
from gpunode.vendors.nvidia.nvml.report import Progress, Report, parse_news
from gpunode.vendors.nvidia.source import view_kernel


def examine_file(root: Root) -> Iterator[Fact | Problem]:
    library, loaded = find_library(root), kernel.module_version(root)
    if library is None:
        if not devices.are_ready_for_nvml(root):  # Where NVML can be tried, the loader has the say.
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
    if not devices.are_ready_for_nvml(root):
        return
    news: list[Any] = []
    try:
        report = asyncio.run(read_nvml(worker_command, options.timeout, news.append))
    except WorkerHungError as error:
        yield Problem(
            problem_ids.DRIVER_NO_ANSWER,
            Severity.UNCHECKED,
            seen=f"NVML gave {error}{_place(news)}",
            fix=f"gpunode doctor --timeout {FIRST_DEADLINE}  # if that fails too, drain and reboot",
            why="The driver is wedged, or is slow to start because persistence mode is off.",
        )
        return
    except (WorkerStarvedError, WorkerStoppedError, WorkerKilledError):
        raise  # None of these is NVML's doing, so the check is reported as not run.
    except WorkerError as error:
        yield _as_finding(problems.nvml_failed(f"{error}{_place(news)}"))
        return

    inventory = build_inventory(view_kernel(root, report.minors), report)
    found = [*inventory.problems, *(gpu.fault for gpu in inventory.gpus if gpu.fault)]
    # Other checks have told of the shared nodes, and of the library's file.
    told = {problem_ids.DRIVER_MISMATCH} if inventory.gpus and not options.simulated else set()
    if kernel.missing_nodes(root, ()) & set(kernel.ESSENTIAL_NODES):
        told.add(problem_ids.DEVICES_MISSING)
    yield from (_as_finding(each) for each in found if each.id not in told)
    if products := sorted({gpu.product or "unnamed" for gpu in inventory.gpus}):
        count = counted(len(inventory.gpus), "GPU")
        yield Fact(Stage.LIBRARY, f"NVML lists {count}: {listed(products)}")
    yield from _examine_persistence(report)
    yield from fabric.examine_state(root, report)


async def read_nvml(
    worker_command: Sequence[str],
    deadline: float,
    on_news: Callable[[Any], None] = lambda _news: None,
) -> Report:
    # A worker stuck in the kernel outlives us, and must not hold our caller's pipe open.
    worker = WorkerProcess(worker_command, Clock(), stderr=subprocess.DEVNULL, on_news=on_news)
    try:
        return await ask_worker(worker, deadline)
    finally:
        await worker.stop()


def _place(news: Sequence[Any]) -> str:
    """Returns words that name the GPU at which the worker last was, if it was at one."""
    last = parse_news(news[-1]) if news else None
    if isinstance(last, Progress) and last.index is not None:
        return f" while reading GPU {last.index}"
    return ""


def _examine_persistence(report: Report) -> Iterator[Problem]:
    if off := [str(gpu.index) for gpu in report.gpus if gpu.telemetry.persistence_mode is False]:
        yield Problem(
            problem_ids.DRIVER_PERSISTENCE_OFF,
            Severity.WARNING,
            seen=f"persistence mode is off on GPU {listed(off, 16)}",
            fix="systemctl enable --now nvidia-persistenced && nvidia-smi --persistence-mode=1",
            why="An idle GPU is torn down, so jobs start slowly and its error counts are lost.",
        )


def _as_finding(problem: Problem) -> Problem:
    """Returns one of the agent's problems with the doctor's explanation and stage."""
    stage = Stage.DEVICES if problem.id.startswith("devices.") else Stage.LIBRARY
    why = "A GPU that NVML cannot read is not advertised."
    return replace(problem, why=why, found_at=stage)
