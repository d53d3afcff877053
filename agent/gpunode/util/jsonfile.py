"""Reads JSON that another program printed, however a shell has saved it."""

import json
from typing import Any, BinaryIO

from gpunode.util.errors import GpunodeError

MAX_BYTES = 64 * 1024 * 1024


def read_json(file: BinaryIO) -> Any:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise GpunodeError(f"larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return json.loads(data)  # From bytes, it tells UTF-8 from UTF-16, with or without a mark.
    except (ValueError, RecursionError) as error:
        raise GpunodeError(f"not valid JSON: {error}") from None
