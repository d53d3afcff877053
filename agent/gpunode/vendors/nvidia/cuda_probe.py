"""A child process that loads libcuda and lists the GPUs that it sees, creating no context."""

import ctypes
import json
import uuid
from pathlib import Path
from typing import Any


class CudaError(Exception):
    """A CUDA call returned an error."""


def main(library: str) -> None:
    """Prints the visible UUIDs, any error, and the files that were loaded, as JSON."""
    result: dict[str, Any] = {"uuids": [], "error": None}
    try:
        result["uuids"] = _visible_uuids(ctypes.CDLL(library))
    except (OSError, AttributeError, CudaError) as error:
        result["error"] = str(error)
    result["mapped"] = _mapped_files()
    # The JSON starts a new line, since the library may have printed a partial one.
    print(f"\n{json.dumps(result)}", flush=True)


def _visible_uuids(cuda: ctypes.CDLL) -> list[str]:
    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            name = ctypes.c_char_p()
            cuda.cuGetErrorName(code, ctypes.byref(name))
            raise CudaError(f"{function} returned {code} ({(name.value or b'unknown').decode()})")

    call("cuInit", 0)
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuDeviceGetCount", ctypes.byref(count))
    # Only version 2 returns a MIG device's own UUID.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(cuda, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    uuids = []
    for ordinal in range(count.value):
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call(get_uuid, raw, device)
        uuids.append(str(uuid.UUID(bytes=raw.raw)))
    return uuids


def _mapped_files() -> list[str] | None:
    try:
        rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    except OSError:
        return None
    return sorted({row[5] for row in rows if len(row) == 6 and row[5].startswith("/")})
