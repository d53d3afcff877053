"""NVML's events, awaited in a thread of the worker and passed on as they come."""

import contextlib
import ctypes
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pynvml

from gpunode.vendors.nvidia.nvml.report import WHOLE_GPU, EventBatch, Xid

WANTED = (
    pynvml.nvmlEventTypeXidCriticalError
    | pynvml.nvmlEventTypeDoubleBitEccError
    | pynvml.nvmlEventTypeDramRetirementFailure
    | pynvml.nvmlEventTypeGpuUnavailableError
    | pynvml.nvmlEventTypeGpuRecoveryAction
)
WAIT_MILLISECONDS = 5000
# How long a poll waits for a new set's first wait, which should return at once.
FIRST_WAIT_SECONDS = 0.5
MAX_BATCH = 1000
# Lets a storm gather into batches.
BREATHER = 0.005
PAUSE_AFTER_ERROR = 1
ERRORS_BEFORE_A_WARNING = 3
RETRY_INTERVAL = 60


class Listener:
    def __init__(
        self, tell: Callable[[object], None], announce: Callable[[str | None], None]
    ) -> None:
        """`announce` is called with a GPU's name before calls to it, and with None after them."""
        self._new_set = partial(EventSet, tell, announce)
        self._events = self._new_set({})

    def follow(self, handles: Mapping[str, Any]) -> str | None:
        """Listen to these GPUs, by address or UUID, and no others. Returns what prevents it.

        One lost GPU may fail every wait on its set, so each change of GPUs gets a new set.
        """
        old = self._events
        if handles.keys() != old.followed:
            self._events = self._new_set(handles)
        elif old.failure and time.monotonic() - old.made_at >= RETRY_INTERVAL:
            self._events = self._new_set(handles, old.wait_failure)
        old.is_wanted = old is self._events
        return self._events.failure


class EventSet:
    def __init__(
        self,
        tell: Callable[[object], None],
        announce: Callable[[str | None], None],
        handles: Mapping[str, Any],
        wait_failure: str | None = None,
    ) -> None:
        self.followed = frozenset(handles)
        self.made_at = time.monotonic()
        self.is_wanted = True
        # It stands until a wait works.
        self.wait_failure = wait_failure
        self._tell = tell
        self._announce = announce
        self._has_waited = threading.Event()
        self._setup_failure = self._start(handles) if handles else None

    @property
    def failure(self) -> str | None:
        return self._setup_failure or self.wait_failure

    def _start(self, handles: Mapping[str, Any]) -> str | None:
        try:
            events = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError as error:
            return str(error)
        names, failure = {}, None
        for name, handle in handles.items():
            self._announce(name)
            try:
                types = pynvml.nvmlDeviceGetSupportedEventTypes(handle) & WANTED
                pynvml.nvmlDeviceRegisterEvents(handle, types, events)
                names[_pointer(handle)] = name
            except pynvml.NVMLError as error:
                failure = f"{name}: {error}"
        self._announce(None)
        threading.Thread(target=self._listen, args=(events, names), daemon=True).start()
        # If waiting on these GPUs crashes NVML, that must fail this poll and not go unseen.
        self._has_waited.wait(FIRST_WAIT_SECONDS if names else 0)
        return failure

    def _listen(self, events: Any, names: dict[int, str]) -> None:
        errors = 0
        while names and self.is_wanted:
            milliseconds = WAIT_MILLISECONDS if self._has_waited.is_set() else 0
            xids, wants_poll, error = _collect(events, names, milliseconds)
            self._has_waited.set()
            errors = errors + 1 if error else 0
            if not error or errors >= ERRORS_BEFORE_A_WARNING:
                self.wait_failure = error
            # Its own channel, since the set that takes over may hear the same events.
            if xids or wants_poll:
                self._tell(EventBatch(f"nvml {id(self)}", xids, wants_poll))
            if xids or wants_poll or error:
                time.sleep(PAUSE_AFTER_ERROR if error else BREATHER)
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(events)


def _collect(
    events: Any, names: dict[int, str], milliseconds: int
) -> tuple[tuple[Xid, ...], bool, str | None]:
    """Wait for one event, and take those that are queued behind it."""
    counts: Counter[tuple[str, int, int | None]] = Counter()
    wants_poll, failure = False, None
    try:
        for position in range(MAX_BATCH):
            event = pynvml.nvmlEventSetWait_v2(events, 0 if position else milliseconds)
            name = names.get(_pointer(event.device))
            if name and event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                instance = None if event.gpuInstanceId == WHOLE_GPU else event.gpuInstanceId
                counts[name, event.eventData, instance] += 1
            else:
                wants_poll = True
    except pynvml.NVMLError as error:
        failure = None if error.value == pynvml.NVML_ERROR_TIMEOUT else str(error)
        # The error does not say whose it is, and a poll does.
        wants_poll |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
    return tuple(Xid(*key, count) for key, count in counts.items()), wants_poll, failure


def _pointer(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0
