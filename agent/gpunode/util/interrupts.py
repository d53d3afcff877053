"""Keeps a signal, such as that of a dropped SSH connection, from leaving a change half done."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType

from gpunode.util.errors import GpunodeError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class InterruptError(GpunodeError):
    """A signal interrupted the command."""


@contextlib.contextmanager
def one_interrupt(error: type[BaseException] = InterruptError) -> Iterator[Callable[[], None]]:
    """Raises `error` at the first signal and ignores later ones, so that a rollback can finish.

    Yields a function which, once called, makes the block ignore the first signal too.
    """

    def ignore() -> None:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(number: int, _frame: FrameType | None) -> None:
        ignore()
        raise error(f"interrupted by {signal.Signals(number).name}")

    with _handled_by(interrupt):
        yield ignore


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Delays a signal until the block has finished. Child processes still receive theirs."""
    received: list[int] = []
    with _handled_by(lambda number, _frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    previous = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        for number, previous_handler in previous.items():
            # A signal that is already ignored, as under nohup, stays ignored.
            if previous_handler is not signal.SIG_IGN:
                signal.signal(number, handler)
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)
