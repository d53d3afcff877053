"""Judges how long a start and a poll take, by the limits that the agent itself has."""

import statistics
from collections.abc import Sequence

from gpunode.config.settings import Config
from gpunode.daemon.systemd import READY_DEADLINE
from gpunode.gpucheck.results import Group, Result, State
from gpunode.util.text import counted


def judge_start(name: str, seconds: float) -> Result:
    detail = f"{seconds:.2f} s until kubelet had a list"
    if seconds > READY_DEADLINE:
        detail += f"; at boot, kubelet waits only {READY_DEADLINE} s for it"
    state = State.WARNING if seconds > READY_DEADLINE else State.OK
    return Result(Group.TIMING, name, state, detail, ours=round(seconds, 3))


def judge_polls(name: str, seconds: Sequence[float], gpus: int) -> Result:
    median, slowest, limit = statistics.median(seconds), max(seconds), Config.poll_interval_seconds
    detail = (
        f"{1000 * median:.1f} ms for {counted(gpus, 'GPU')} "
        f"(median of {len(seconds)}; slowest {1000 * slowest:.1f} ms)"
    )
    if slowest > limit:
        detail += f"; the default poll interval is {limit:g} s"
    state = State.WARNING if slowest > limit else State.OK
    return Result(Group.TIMING, name, state, detail, ours=round(median, 6))
