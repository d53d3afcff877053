"""The doctor's checks, their options and their results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpunode.model.problem_ids import Stage
from gpunode.model.problems import Problem


@dataclass(frozen=True)
class Fact:
    """Something that the doctor saw at a stage, broken or not. Identical hosts have equal facts."""

    stage: Stage
    text: str


@dataclass(frozen=True)
class Check:
    """One of the doctor's checks.

    They run in parallel, so one that hangs loses only its results.
    """

    stage: Stage
    subject: str
    run: Callable[[], Iterable[Fact | Problem]]


@dataclass(frozen=True)
class CheckOptions:
    """What the user expects of the host, and how long a check may wait for an answer."""

    timeout: float
    expected_gpus: int = 1
    minimum_driver_version: str | None = None
    # A simulated driver has no files on disk to check.
    simulated: bool = False
    # A passive run asks no driver and no API server, so it can be repeated without harm.
    is_passive: bool = False


@dataclass(frozen=True)
class Headroom:
    """How much of a kernel limit is used by the user or process that is nearest to it."""

    limit: str
    used: int
    size: int


@dataclass(frozen=True)
class Checkup:
    """What the last unattended run of the doctor found."""

    problems: tuple[Problem, ...] = ()
    headroom: tuple[Headroom, ...] = ()
    # This is None if the next boot was not, or could not be, checked.
    is_reboot_safe: bool | None = None
