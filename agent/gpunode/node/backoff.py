import random

FIRST_DELAY = 1
MAX_DELAY = 60


class Backoff:
    """Delays that double. They are jittered, so that a fleet does not call in step."""

    def __init__(self) -> None:
        self._delay: float = FIRST_DELAY

    def reset(self) -> None:
        self._delay = FIRST_DELAY

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(2 * self._delay, MAX_DELAY)
        return jittered(delay)


def jittered(seconds: float) -> float:
    return seconds * random.uniform(0.7, 1)
