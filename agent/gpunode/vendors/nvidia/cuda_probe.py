"""The process that loads libcuda and calls cuInit. It creates no context, and prints JSON."""

import ctypes
import json
import uuid
from pathlib import Path
from typing import Any


class CudaError(Exception):
    pass


def main(library: str) -> None:
    answer: dict[str, Any] = {"uuids": [], "error": None}
    try:
        answer["uuids"] = _visible_uuids(ctypes.CDLL(library))
    except (OSError, AttributeError, CudaError) as error:
        answer["error"] = str(error)
    answer["mapped"] = _mapped_files()
    # On a line of its own, whatever the library has printed.
    print(f"\n{json.dumps(answer)}", flush=True)


def _visible_uuids(cuda: ctypes.CDLL) -> list[str]:
    def call(function: str, *arguments: object) -> None:
        if code := getattr(cuda, function)(*arguments):
            name = ctypes.c_char_p()
            cuda.cuGetErrorName(code, ctypes.byref(name))
            raise CudaError(f"{function} returned {code} ({(name.value or b'unknown').decode()})")

    call("cuInit", 0)
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    call("cuDeviceGetCount", ctypes.byref(count))
    # Only the second version gives a MIG device's own UUID.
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
