"""What the doctor asks and finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpunode.model.problem_ids import Stage
from gpunode.model.problems import Problem


@dataclass(frozen=True)
class Fact:
    """What a link looks like, broken or not. Alike hosts have equal facts."""

    stage: Stage
    text: str


@dataclass(frozen=True)
class Check:
    """One look at the host. Checks run side by side, so one that hangs costs only its own news."""

    stage: Stage
    subject: str
    run: Callable[[], Iterable[Fact | Problem]]


@dataclass(frozen=True)
class CheckOptions:
    """What the operator expects of the host, and how long a slow answer is waited for."""

    timeout: float
    expected_gpus: int = 1
    minimum_driver_version: str | None = None
    # A simulated driver has no files on disk to look at.
    simulated: bool = False
    # Ask no driver and no API server, so that it can be repeated without harm.
    is_passive: bool = False


@dataclass(frozen=True)
class Headroom:
    """How much of a kernel limit is taken, by whoever is nearest to it."""

    limit: str
    used: int
    size: int


@dataclass(frozen=True)
class Checkup:
    """What the last unattended run of the doctor found."""

    problems: tuple[Problem, ...] = ()
    headroom: tuple[Headroom, ...] = ()
    # None if the next boot was not, or could not be, examined.
    is_reboot_safe: bool | None = None
