"""Helpers for calling NVML: which errors lose one value, and which make the GPU unreadable."""

import re
from collections.abc import Callable
from typing import Any

import pynvml

# These errors mean that the GPU or driver does not support the value, which says nothing about the
# GPU's health.
UNAVAILABLE = {
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_DATA,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
}
# These errors mean that the GPU is unreachable, whichever call returns them.
FATAL = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    pynvml.NVML_ERROR_RESET_REQUIRED,
    pynvml.NVML_ERROR_UNINITIALIZED,
}


class OptionalCalls:
    """Makes a group of NVML calls, each of which returns None if it fails.

    One broken sensor therefore loses only its own value. A FATAL error is raised at once.
    """

    def __init__(self) -> None:
        # The calls that failed for a reason other than being unsupported.
        self.failed: list[str] = []
        self._any_succeeded = False
        self._error: Exception | None = None

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            value = function(*arguments)
        except UnicodeDecodeError:
            return None
        except pynvml.NVMLError as error:
            if error.value in FATAL:
                raise
            if error.value not in UNAVAILABLE:
                self._error = error
                self.failed.append(f"{function.__name__.strip('_')} ({error})")
            return None
        self._any_succeeded = True
        return value

    def raise_if_all_failed(self) -> None:
        """Raises the last error if some call failed and none succeeded."""
        if self._error is not None and not self._any_succeeded:
            raise self._error


def if_supported(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns a call's result, or None if it is unsupported. Any other error is raised."""
    call = OptionalCalls()
    value = call(function, *arguments)
    call.raise_if_all_failed()
    return value


def pci_address(pci: Any) -> str | None:
    """Returns a PCI address as sysfs writes it. NVML uses capitals and an eight-digit domain."""
    bus_id = (pci.busId or pci.busIdLegacy).lower() if pci else ""
    match = re.fullmatch(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", bus_id)
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None
