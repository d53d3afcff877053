"""Dispatches each C call to the simulated NVML, after applying the injected faults."""

import ctypes
import os
import resource
import signal
import time
import traceback
from ctypes import c_int, c_void_p
from typing import Any

import pynvml

from gpunode.sim.faults import CRASH, HANG, KILL, SEGFAULT, SPIN, Faults
from gpunode.sim.host import SimulatedHost
from gpunode.sim.libnvml.exports import HANDLE_BASE, SIGNATURES, Device
from gpunode.sim.libnvml.functions import Nvml
from gpunode.sim.libnvml.mig import mig_device

SIGNALS = {CRASH: signal.SIGABRT, SEGFAULT: signal.SIGSEGV, KILL: signal.SIGKILL}
# On a busy host, a thread that wakes more often than this is mostly runnable, not asleep.
HANG_POLL_SECONDS = 0.2


class Library:
    """What `ctypes.CDLL` would return: an object whose attributes are C functions."""

    def __init__(self, host: SimulatedHost) -> None:
        self._host = host
        self._nvml = Nvml(host)
        self._error_text = ctypes.create_string_buffer(64)
        self.nvmlErrorString = ctypes.CFUNCTYPE(c_void_p, c_int)(self._describe_error)

    def __getattr__(self, name: str) -> Any:
        is_exported = self._host.faults.effect_on(name, None) != "FUNCTION_NOT_FOUND"
        if name not in SIGNATURES or not is_exported:
            raise AttributeError(f"undefined symbol: {name}")
        prototype = ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])
        return prototype(lambda *arguments: self._call(name, list(arguments)))

    def _call(self, name: str, arguments: list[Any]) -> int:
        try:
            if not self._nvml.initialised and not name.startswith("nvmlInit"):
                raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
            position, part = None, 0
            if is_about_device := arguments and isinstance(arguments[0], Device):
                part, position = divmod((arguments[0].value or 0) - 1, HANDLE_BASE)
            elif "ByIndex" in name and arguments[0] < len(self._nvml.listed):
                position = self._nvml.listed[arguments[0]]
            elif name.startswith("nvmlEventSetWait"):
                for registered in self._nvml.registered_gpus(arguments[0]):
                    _end_process_for(self._host.faults.effect_on(name, registered))
            faults = self._apply_faults(name, position)
            if is_about_device and position is not None:
                gpu = faults.applied_to(self._nvml.gpus[position], position)
                arguments[0] = mig_device(gpu, part - 1) if part else gpu
            getattr(self._nvml, name)(*arguments)
        except pynvml.NVMLError as error:
            return int(error.value)
        except Exception:
            # ctypes would swallow the exception and give the caller an undefined result.
            traceback.print_exc()
            os._exit(1)
        return 0

    def _apply_faults(self, name: str, position: int | None) -> Faults:
        while (effect := (faults := self._host.faults).effect_on(name, position)) in (HANG, SPIN):
            if effect == HANG:
                time.sleep(HANG_POLL_SECONDS)
        if not faults.module_loaded:
            effect = "DRIVER_NOT_LOADED"
        _end_process_for(effect)
        if effect:
            raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{effect}"))
        return faults

    def _describe_error(self, code: int) -> int:
        self._error_text.value = f"Simulated error {code}".encode()
        return ctypes.addressof(self._error_text)


def _end_process_for(effect: str | None) -> None:
    if effect in SIGNALS:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(SIGNALS[effect])
