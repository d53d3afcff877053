"""Judges one of our values by what nvidia-smi said just before and just after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NoReturn, TypeVar

from gpunode.gpucheck.results import Group, Result, State
from gpunode.gpucheck.smi_output import Look, NotComparableError

T = TypeVar("T")
UNKNOWN = "gpu-check has no rule for it"


@dataclass(frozen=True)
class Reference(Generic[T]):
    """How to get a value from nvidia-smi's answers, in our units."""

    # Returns None for N/A, and raises NotComparableError if nvidia-smi cannot tell.
    read: Callable[[T], Any]
    # How far ours may lie outside of the two looks. None: it must equal one of them.
    slack: float | None = None
    # Turns our value into the form that nvidia-smi has.
    convert: Callable[[Any], Any] | None = None

    def scaled(self, factor: float) -> "Reference[T]":
        def read(source: T) -> float | None:
            return None if (value := self.read(source)) is None else value * factor

        return replace(self, read=read, slack=(self.slack or 0) * factor)

    def within(self, select: Callable[[Look], T]) -> "Reference[Look]":
        """Returns the same reference, for the part of a look that `select` picks."""
        return Reference(lambda look: self.read(select(look)), self.slack, self.convert)


def not_compared(reason: str) -> Reference[Any]:
    def read(_source: object) -> NoReturn:
        raise NotComparableError(reason)

    return Reference(read)


@dataclass(frozen=True)
class Comparer:
    group: Group
    # Before and after our reading. Empty if nvidia-smi gave none, and `absence` then says why.
    looks: Sequence[Look]
    absence: str = ""

    def compare(
        self, name: str, subject: str, ours: Any, reference: Reference[Look] | None
    ) -> Result:
        def result(state: State, detail: str, theirs: Sequence[object] = ()) -> Result:
            return Result(self.group, name, state, detail, subject, ours, tuple(theirs))

        if reference is None:
            return result(State.WARNING, UNKNOWN)
        if not self.looks:
            return result(State.SKIPPED, self.absence)
        try:
            theirs = [reference.read(look) for look in self.looks]
        except NotComparableError as error:
            return result(State.SKIPPED, str(error))
        if reference.convert and ours is not None:
            ours = reference.convert(ours)
        return result(*_judge(ours, theirs, reference.slack), theirs)


def _judge(ours: Any, theirs: Sequence[Any], slack: float | None) -> tuple[State, str]:
    known = [value for value in theirs if value is not None]
    if ours is None and len(known) < len(theirs):
        return State.SKIPPED, "neither gpunode nor nvidia-smi has a value for it here"
    said = " and then ".join(dict.fromkeys(map(_shown, theirs)))
    detail = f"gpunode has {_shown(ours)}, and nvidia-smi {said}"
    if not known:
        return State.WARNING, detail
    if ours is None or slack is None:
        return State.OK if ours in known else State.FAULT, detail
    if min(known) - slack <= ours <= max(known) + slack:
        return State.OK, detail
    if max(known) - min(known) > slack:
        return State.WARNING, f"{detail}; it moves too fast to be sure, so try an idle GPU"
    return State.FAULT, f"{detail} (slack {_shown(slack)})"


def _shown(value: object) -> str:
    if value is None:
        return "no value"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
