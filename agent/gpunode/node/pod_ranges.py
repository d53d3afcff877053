"""The Node's public pod ranges, which are kept on disk for a start without the API server."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from gpunode.base.board import Board
from gpunode.base.errors import describe
from gpunode.base.files import make_public_directory, write_atomically
from gpunode.base.networks import public_networks, read_networks
from gpunode.base.root import Root
from gpunode.base.tasks import in_thread
from gpunode.model import Status

log = logging.getLogger(__name__)

FILE = "/var/lib/gpunode/pod-ranges"


def public_pod_ranges(node: Any) -> tuple[str, ...]:
    return tuple(map(str, public_networks((node.get("spec") or {}).get("podCIDRs") or ())))


async def remember_pod_ranges(root: Root, board: Board) -> None:
    """Posts the stored ranges unless the present ones are known, and stores each change."""
    path = root.path(FILE)
    try:
        stored = await in_thread(partial(read_networks, path))
    except (OSError, ValueError) as error:
        log.warning("cannot read the Node's pod ranges from %s: %s", path, describe(error))
        stored = None
    if board.value.pod_ranges is None:
        board.post(pod_ranges=stored)
    while True:
        stored = (await board.until(partial(_has_other_ranges, stored))).pod_ranges
        try:
            await in_thread(partial(_store, path, stored or ()))
        except OSError as error:
            log.warning("cannot store the Node's pod ranges in %s: %s", path, describe(error))


def _has_other_ranges(stored: tuple[str, ...] | None, status: Status) -> bool:
    return status.pod_ranges != stored


def _store(path: Path, ranges: tuple[str, ...]) -> None:
    if ranges:
        make_public_directory(path.parent)
        write_atomically(path, "".join(f"{each}\n" for each in ranges))
    else:
        path.unlink(missing_ok=True)
