"""NVML: its file, and what it says of the GPUs."""

import asyncio
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpunode.base.clock import Clock
from gpunode.base.root import Root
from gpunode.base.text import counted, listed
from gpunode.hardware.child import (
    Child,
    ChildError,
    ChildHungError,
    ChildKilledError,
    ChildStarvedError,
    ChildStoppedError,
)
from gpunode.hardware.nvidia import kernel, problems
from gpunode.hardware.nvidia.checks import devices, fabric
from gpunode.hardware.nvidia.client import FIRST_DEADLINE, ask_worker
from gpunode.hardware.nvidia.inventory import build_inventory
from gpunode.hardware.nvidia.library import SONAME, find_library
from gpunode.hardware.nvidia.report import Progress, Report, parse_news
from gpunode.hardware.nvidia.source import view_kernel
from gpunode.model import Fact, Finding, Inquiry, Link, Problem, Severity

UNWATCHED = "A GPU that NVML cannot read is not advertised."


def examine_file(root: Root) -> Iterator[Fact | Finding]:
    library, loaded = find_library(root), kernel.module_version(root)
    if library is None:
        if not devices.suffice_for_nvml(root):  # Where NVML can be tried, the loader has the say.
            yield Finding(
                "driver.library_missing",
                Link.LIBRARY,
                Severity.FAULT,
                f"{SONAME} is not installed",
                UNWATCHED,
                "apt install libnvidia-ml1  # on Ubuntu: nvidia-utils-N-server",
            )
        return
    yield Fact(Link.LIBRARY, f"libnvidia-ml {library.version or 'of unknown version'}")
    if loaded and library.version not in (None, loaded):
        yield Finding(
            "driver.mismatch",
            Link.LIBRARY,
            Severity.FAULT,
            f"the loaded module is {loaded}, and {library.path} is {library.version}",
            "Jobs that are running go on, and every new one fails to reach its GPU.",
            "systemctl reboot  # after draining the node",
        )


def examine_nvml(
    root: Root, worker_command: Sequence[str], inquiry: Inquiry
) -> Iterator[Fact | Finding]:
    if not devices.suffice_for_nvml(root):
        return
    news: list[Any] = []
    try:
        report = asyncio.run(_ask(worker_command, inquiry.patience, news.append))
    except ChildHungError as error:
        yield Finding(
            "driver.no_answer",
            Link.LIBRARY,
            Severity.UNCHECKED,
            f"NVML gave {error}{_place(news)}",
            "The driver is wedged, or is slow to start because persistence mode is off.",
            f"gpunode doctor --timeout {FIRST_DEADLINE}  # if that fails too, drain and reboot",
        )
        return
    except (ChildStarvedError, ChildStoppedError, ChildKilledError):
        raise  # None of these is NVML's doing, so the check is reported as not run.
    except ChildError as error:
        yield _finding(problems.nvml_failed(f"{error}{_place(news)}"))
        return

    inventory = build_inventory(view_kernel(root, report.minors), report)
    found = [*inventory.problems, *(gpu.fault for gpu in inventory.gpus if gpu.fault)]
    # Other checks have told of the shared nodes, and of the library's file.
    told = {"driver.mismatch"} if inventory.gpus and not inquiry.simulated else set()
    if kernel.missing_nodes(root, ()) & set(kernel.ESSENTIAL_NODES):
        told.add("devices.missing")
    yield from (_finding(each) for each in found if each.id not in told)
    if products := sorted({gpu.product or "unnamed" for gpu in inventory.gpus}):
        count = counted(len(inventory.gpus), "GPU")
        yield Fact(Link.LIBRARY, f"NVML lists {count}: {listed(products)}")
    yield from _examine_persistence(report)
    yield from fabric.examine_state(root, report)


async def _ask(
    worker_command: Sequence[str], deadline: float, on_news: Callable[[Any], None]
) -> Report:
    # A worker stuck in the kernel outlives us, and must not hold our caller's pipe open.
    worker = Child(worker_command, Clock(), stderr=subprocess.DEVNULL, on_news=on_news)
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


def _examine_persistence(report: Report) -> Iterator[Finding]:
    if off := [str(gpu.index) for gpu in report.gpus if gpu.telemetry.persistence_mode is False]:
        yield Finding(
            "driver.persistence_off",
            Link.LIBRARY,
            Severity.WARNING,
            f"persistence mode is off on GPU {listed(off, 16)}",
            "An idle GPU is torn down, so jobs start slowly and its error counts are lost.",
            "systemctl enable --now nvidia-persistenced && nvidia-smi --persistence-mode=1",
        )


def _finding(problem: Problem) -> Finding:
    link = Link.DEVICES if problem.id.startswith("devices.") else Link.LIBRARY
    return Finding(problem.id, link, problem.severity, problem.seen, UNWATCHED, problem.fix)
