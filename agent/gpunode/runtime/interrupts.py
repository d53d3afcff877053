"""Keeps a signal, such as that of a dropped SSH connection, from leaving a change half done."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from types import FrameType

from gpunode.base.errors import GpunodeError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class InterruptError(GpunodeError):
    pass


@contextlib.contextmanager
def one_interrupt() -> Iterator[Callable[[], None]]:
    """The first signal raises InterruptError and the rest are ignored, so that undoing can finish.

    Yields a function that has the first ignored too.
    """

    def ignore() -> None:
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(number: int, _frame: FrameType | None) -> None:
        ignore()
        raise InterruptError(f"interrupted by {signal.Signals(number).name}")

    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        for number, handler in handlers.items():
            if handler is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, interrupt)
        yield ignore
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
