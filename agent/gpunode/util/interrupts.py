"""Keeps a signal, such as that of a dropped SSH connection, from leaving a change half done."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType

from gpunode.util.errors import GpunodeError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class InterruptError(GpunodeError):
    pass


@contextlib.contextmanager
def one_interrupt(error: type[BaseException] = InterruptError) -> Iterator[Callable[[], None]]:
    """The first signal raises `error` and the rest are ignored, so that undoing can finish.

    Yields a function that has the first ignored too.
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
    """Lets the block finish before a signal takes effect. Child processes get theirs as usual."""
    received: list[int] = []
    with _handled_by(lambda number, _frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    earlier = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        for number, earlier_handler in earlier.items():
            if earlier_handler is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, handler)
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)
