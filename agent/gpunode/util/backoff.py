"""Delays between the attempts of something that keeps failing."""

import random


class Backoff:
    """A series of delays that doubles from `first` seconds until it reaches `limit`."""

    def __init__(self, first: float, limit: float) -> None:
        self._first = self._delay = first
        self._limit = limit

    def reset(self) -> None:
        self._delay = self._first

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(2 * self._delay, self._limit)
        return delay


def jittered(seconds: float) -> float:
    """Shortens a delay at random, so that a cluster's nodes do not all call at the same moment."""
    return seconds * random.uniform(0.7, 1)
