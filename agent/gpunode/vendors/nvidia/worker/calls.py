"""What an error from NVML costs, one value or the GPU, and how NVML spells an address."""

import re
from collections.abc import Callable
from typing import Any

import pynvml

# This GPU or driver does not offer the value, which says nothing about its health.
UNAVAILABLE = {
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_DATA,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
}
# The GPU is out of reach, whichever call says so.
FATAL = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH,
    pynvml.NVML_ERROR_RESET_REQUIRED,
    pynvml.NVML_ERROR_UNINITIALIZED,
}


class Calls:
    """A round of optional calls. One broken sensor costs its value; all of them, the GPU."""

    def __init__(self) -> None:
        self.failed: list[str] = []
        self._answered = False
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
        self._answered = True
        return value

    def raise_if_all_failed(self) -> None:
        if self._error is not None and not self._answered:
            raise self._error


def if_offered(function: Callable[..., Any], *arguments: Any) -> Any:
    """None if the driver does not offer the value. Any other error is raised."""
    call = Calls()
    value = call(function, *arguments)
    call.raise_if_all_failed()
    return value


def pci_address(pci: Any) -> str | None:
    """sysfs's spelling. NVML pads the domain to eight digits and writes in capitals."""
    bus_id = (pci.busId or pci.busIdLegacy).lower() if pci else ""
    match = re.fullmatch(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", bus_id)
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None
