"""Saves the agent's view of the allocations in /run, for its next start and for commands.

The file only adds to what kubelet reports, so it is ignored if it is missing or damaged.
"""

import logging
from dataclasses import dataclass, field, replace

from gpunode.model import Allocation
from gpunode.util.root import RUNTIME_DIRECTORY, Root
from gpunode.util.state_file import StateFile, StateFileError

log = logging.getLogger(__name__)

FILE = f"{RUNTIME_DIRECTORY}/allocations.json"


@dataclass(frozen=True)
class SavedAllocations:
    """The content of allocations.json. These fields, and those of Allocation, are its keys."""

    # The identities of kubelet's sockets, which tell one run of kubelet from the next.
    kubelet_run: str = ""
    allocations: list[Allocation] = field(default_factory=list)
    # Pods that are known to have ended, although the checkpoint still has them.
    ended_pod_uids: list[str] = field(default_factory=list)


def load(root: Root) -> SavedAllocations:
    try:
        saved = _file(root).load() or SavedAllocations()
    except StateFileError as error:
        log.debug("no allocations are loaded: %s", error)
        return SavedAllocations()
    has_ids = all(allocation.device_ids for allocation in saved.allocations)
    return saved if has_ids else SavedAllocations()


def save(root: Root, saved: SavedAllocations) -> None:
    """Saves the allocations, without the facts that come from the checkpoint. Raises OSError."""
    allocations = [
        replace(allocation, response=None, is_checkpointed=False)
        for allocation in saved.allocations
    ]
    _file(root).save(replace(saved, allocations=allocations))


def _file(root: Root) -> StateFile[SavedAllocations]:
    return StateFile(root.path(FILE), SavedAllocations, format=None, mode=0o600, is_durable=False)
