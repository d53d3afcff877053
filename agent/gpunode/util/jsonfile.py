"""Reads JSON that a command printed, in whichever Unicode encoding the shell saved it."""

import json
from typing import Any, BinaryIO

from gpunode.util.errors import GpunodeError

MAX_BYTES = 64 * 1024 * 1024


def read_json(file: BinaryIO) -> Any:
    """Returns the file's value. The caller must add the file's name to any GpunodeError."""
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise GpunodeError(f"the file is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        # Given bytes, json.loads detects UTF-8 and UTF-16, with or without a byte order mark.
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise GpunodeError(f"not valid JSON: {error}") from None
