"""Keeps what the agent knows of the allocations in /run, for its next start and for commands.

The file only adds to what kubelet says, so one that is missing or damaged is passed over.
"""

import json
import logging
from dataclasses import dataclass, field
from enum import Enum

import dacite

from gpunode.base.errors import GpunodeError, describe
from gpunode.base.files import write_atomically
from gpunode.base.jsonfile import read_json
from gpunode.base.root import RUNTIME_DIRECTORY, Root
from gpunode.model import Allocation

log = logging.getLogger(__name__)

FILE = f"{RUNTIME_DIRECTORY}/allocations.json"
SAVED_FIELDS = ("resource", "device_ids", "pod", "container", "pod_uid", "state", "is_listed")


@dataclass(frozen=True)
class SavedAllocations:
    # Tells one run of kubelet from the next.
    kubelet_run: str = ""
    allocations: list[Allocation] = field(default_factory=list)
    # Pods that are known to have ended, although the checkpoint still has them.
    ended_pod_uids: list[str] = field(default_factory=list)


def load(root: Root) -> SavedAllocations:
    try:
        with root.path(FILE).open("rb") as file:
            saved = dacite.from_dict(
                SavedAllocations, read_json(file), dacite.Config(cast=[Enum, tuple])
            )
    except (
        OSError,
        GpunodeError,
        ValueError,
        TypeError,
        AttributeError,
        dacite.DaciteError,
    ) as error:
        log.debug("no allocations are loaded from %s: %s", FILE, describe(error))
        return SavedAllocations()
    return saved if all(each.device_ids for each in saved.allocations) else SavedAllocations()


def save(root: Root, saved: SavedAllocations) -> None:
    """Raises OSError."""
    rows = [{name: getattr(each, name) for name in SAVED_FIELDS} for each in saved.allocations]
    text = json.dumps(vars(saved) | {"allocations": rows})
    write_atomically(root.path(FILE), text, mode=0o600, durable=False)
