"""Exports methods as C functions. A method fills in its output arguments, or raises NVMLError."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_uint, c_void_p
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")
Function = Callable[..., None]


class Device(c_void_p):
    """A device handle: the GPU's position plus one, since zero would be a null pointer."""


# The handle of a MIG device is its GPU's handle plus HANDLE_BASE * (its index + 1).
HANDLE_BASE = 1024
TEXT = (c_void_p, c_uint)
OUT = POINTER(c_uint)
SIGNATURES: dict[str, tuple[Any, ...]] = {}


def export(*argument_types: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SIGNATURES[function.__name__] = argument_types
        return function

    return register


def require(condition: object, error: int) -> None:
    """Makes the C function return this NVML error unless the condition holds."""
    if not condition:
        raise pynvml.NVMLError(error)


def supported(value: T | None) -> T:
    """Returns the value, or raises NVML's NOT_SUPPORTED error for None."""
    if value is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return value


def fill_pci_info(info: Any, address: str) -> None:
    domain, bus, slot = address.split(":")
    info.busId = f"{domain:0>8}:{bus}:{slot}".upper()
    info.domain, info.bus, info.device = (int(part, 16) for part in (domain, bus, slot[:2]))


def copy_text(text: str | None, buffer: int, size: int) -> None:
    data = supported(text).encode() + b"\0"
    require(len(data) <= size, pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
    ctypes.memmove(buffer, data, len(data))
