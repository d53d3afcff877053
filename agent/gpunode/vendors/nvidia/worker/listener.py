"""Waits for NVML's events in a thread of the worker, and sends them to the agent."""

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

EVENT_TYPES = (
    pynvml.nvmlEventTypeXidCriticalError
    | pynvml.nvmlEventTypeDoubleBitEccError
    | pynvml.nvmlEventTypeDramRetirementFailure
    | pynvml.nvmlEventTypeGpuUnavailableError
    | pynvml.nvmlEventTypeGpuRecoveryAction
)
WAIT_MILLISECONDS = 5000
# How long a poll waits for a new event set's first wait call, which should return at once.
FIRST_WAIT_SECONDS = 0.5
MAX_BATCH = 1000
# This pause lets a burst of events collect into batches.
PAUSE_AFTER_BATCH = 0.005
PAUSE_AFTER_ERROR = 1
ERRORS_BEFORE_A_WARNING = 3
# The seconds after which an event set that fails is created again.
RETRY_INTERVAL = 60


class EventListener:
    """Keeps one NVML event set for the GPUs that are currently readable."""

    def __init__(
        self, notify: Callable[[object], None], announce: Callable[[str | None], None]
    ) -> None:
        """`announce` is called with a GPU's name before calls to it, and with None afterwards."""
        self._new_set = partial(EventSet, notify, announce)
        self._event_set = self._new_set({})

    def listen_to(self, handles: Mapping[str, Any]) -> str | None:
        """Listens to exactly these GPUs, and returns the error that prevents it, if any.

        The keys are PCI addresses or UUIDs. One lost GPU may make every wait on its event set fail,
        so each change of GPUs gets a new set.
        """
        old = self._event_set
        if handles.keys() != old.gpu_names:
            self._event_set = self._new_set(handles)
        elif old.failure and time.monotonic() - old.created_at >= RETRY_INTERVAL:
            self._event_set = self._new_set(handles, old.wait_failure)
        old.is_active = old is self._event_set
        return self._event_set.failure


class EventSet:
    """An NVML event set, with a thread that waits on it for as long as `is_active` is true."""

    def __init__(
        self,
        notify: Callable[[object], None],
        announce: Callable[[str | None], None],
        handles: Mapping[str, Any],
        wait_failure: str | None = None,
    ) -> None:
        self.gpu_names = frozenset(handles)
        self.created_at = time.monotonic()
        self.is_active = True
        # The previous set's error is still reported until a wait on this one succeeds.
        self.wait_failure = wait_failure
        self._notify = notify
        self._announce = announce
        self._has_waited = threading.Event()
        self._setup_failure = self._start(handles) if handles else None

    @property
    def failure(self) -> str | None:
        return self._setup_failure or self.wait_failure

    def _start(self, handles: Mapping[str, Any]) -> str | None:
        """Registers the GPUs and starts the thread. Returns the last error, if there was one."""
        try:
            event_set = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError as error:
            return str(error)
        names, failure = {}, None
        for name, handle in handles.items():
            self._announce(name)
            try:
                types = pynvml.nvmlDeviceGetSupportedEventTypes(handle) & EVENT_TYPES
                pynvml.nvmlDeviceRegisterEvents(handle, types, event_set)
                names[_pointer(handle)] = name
            except pynvml.NVMLError as error:
                failure = f"{name}: {error}"
        self._announce(None)
        threading.Thread(target=self._listen, args=(event_set, names), daemon=True).start()
        # If waiting on these GPUs crashes NVML, the crash must fail this poll to be noticed.
        self._has_waited.wait(FIRST_WAIT_SECONDS if names else 0)
        return failure

    def _listen(self, event_set: Any, names: dict[int, str]) -> None:
        errors = 0
        while names and self.is_active:
            milliseconds = WAIT_MILLISECONDS if self._has_waited.is_set() else 0
            xids, needs_poll, error = _collect(event_set, names, milliseconds)
            self._has_waited.set()
            errors = errors + 1 if error else 0
            if not error or errors >= ERRORS_BEFORE_A_WARNING:
                self.wait_failure = error
            # Each set is a separate channel, since its replacement may receive the same events.
            if xids or needs_poll:
                self._notify(EventBatch(f"nvml {id(self)}", xids, needs_poll))
            if xids or needs_poll or error:
                time.sleep(PAUSE_AFTER_ERROR if error else PAUSE_AFTER_BATCH)
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(event_set)


def _collect(
    event_set: Any, names: dict[int, str], milliseconds: int
) -> tuple[tuple[Xid, ...], bool, str | None]:
    """Waits for one event, and also takes those that are queued behind it.

    Returns the Xids, whether a poll is needed, and the error that ended the wait, if any.
    """
    counts: Counter[tuple[str, int, int | None]] = Counter()
    needs_poll, failure = False, None
    try:
        for position in range(MAX_BATCH):
            event = pynvml.nvmlEventSetWait_v2(event_set, 0 if position else milliseconds)
            name = names.get(_pointer(event.device))
            if name and event.eventType == pynvml.nvmlEventTypeXidCriticalError:
                instance = None if event.gpuInstanceId == WHOLE_GPU else event.gpuInstanceId
                counts[name, event.eventData, instance] += 1
            else:
                needs_poll = True
    except pynvml.NVMLError as error:
        failure = None if error.value == pynvml.NVML_ERROR_TIMEOUT else str(error)
        # The error does not say which GPU is lost, but a poll finds out.
        needs_poll |= error.value == pynvml.NVML_ERROR_GPU_IS_LOST
    return tuple(Xid(*key, count) for key, count in counts.items()), needs_poll, failure


def _pointer(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0
