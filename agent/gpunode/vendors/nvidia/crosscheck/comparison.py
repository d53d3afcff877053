"""Compares one of gpunode's values with what nvidia-smi printed just before and just after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NoReturn, TypeVar

from gpunode.vendors.nvidia.crosscheck.results import CheckState, Group, Result
from gpunode.vendors.nvidia.crosscheck.smi import NotComparableError, SmiSample

T = TypeVar("T")
UNKNOWN = "gpu-check has no rule for comparing this value"


@dataclass(frozen=True)
class Reference(Generic[T]):
    """How to read from nvidia-smi's output the value that gpunode should have, in its units."""

    # Returns None for N/A, and raises NotComparableError if nvidia-smi cannot tell.
    read: Callable[[T], Any]
    # How far gpunode's value may lie outside the two samples. With None, it must equal one of them.
    tolerance: float | None = None
    # Converts gpunode's value to the form that `read` returns.
    convert: Callable[[Any], Any] | None = None

    def scaled(self, factor: float) -> "Reference[T]":
        def read(source: T) -> float | None:
            return None if (value := self.read(source)) is None else value * factor

        return replace(self, read=read, tolerance=(self.tolerance or 0) * factor)

    def within(self, select: Callable[[SmiSample], T]) -> "Reference[SmiSample]":
        """Returns this reference, applied to the part of a sample that `select` picks."""
        return Reference(lambda sample: self.read(select(sample)), self.tolerance, self.convert)


def not_compared(reason: str) -> Reference[Any]:
    """Returns a reference whose check is always skipped, for this reason."""

    def read(_source: object) -> NoReturn:
        raise NotComparableError(reason)

    return Reference(read)


@dataclass(frozen=True)
class Comparer:
    """Compares values with nvidia-smi's samples, and returns results for one group."""

    group: Group
    # The samples from before and after gpunode's reading. If there are none, `absence` says why.
    samples: Sequence[SmiSample]
    absence: str = ""

    def compare(
        self, name: str, subject: str, ours: Any, reference: Reference[SmiSample] | None
    ) -> Result:
        def result(state: CheckState, detail: str, theirs: Sequence[object] = ()) -> Result:
            return Result(self.group, name, state, detail, subject, ours, tuple(theirs))

        if reference is None:
            return result(CheckState.WARNING, UNKNOWN)
        if not self.samples:
            return result(CheckState.SKIPPED, self.absence)
        try:
            theirs = [reference.read(sample) for sample in self.samples]
        except NotComparableError as error:
            return result(CheckState.SKIPPED, str(error))
        if reference.convert and ours is not None:
            ours = reference.convert(ours)
        return result(*_evaluate(ours, theirs, reference.tolerance), theirs)


def _evaluate(ours: Any, theirs: Sequence[Any], tolerance: float | None) -> tuple[CheckState, str]:
    known = [value for value in theirs if value is not None]
    if ours is None and len(known) < len(theirs):
        return CheckState.SKIPPED, "neither gpunode nor nvidia-smi has a value for it here"
    output = " and then ".join(dict.fromkeys(map(_shown, theirs)))
    detail = f"gpunode has {_shown(ours)}, and nvidia-smi {output}"
    if not known:
        return CheckState.WARNING, detail
    if ours is None or tolerance is None:
        return CheckState.OK if ours in known else CheckState.FAULT, detail
    if min(known) - tolerance <= ours <= max(known) + tolerance:
        return CheckState.OK, detail
    if max(known) - min(known) > tolerance:
        return CheckState.WARNING, f"{detail}; it changes too fast to compare, so try an idle GPU"
    return CheckState.FAULT, f"{detail} (tolerance {_shown(tolerance)})"


def _shown(value: object) -> str:
    if value is None:
        return "no value"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
