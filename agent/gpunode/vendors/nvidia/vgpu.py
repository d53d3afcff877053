"""Whether a GPU is a vGPU, from its PCI configuration space.

Only a privileged process may read that far, so `prepare` leaves a copy for the agent.
"""

import contextlib
from collections.abc import Iterable, Iterator

from gpunode.host import pci
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import RUNTIME_DIRECTORY, Root

COPIES = f"{RUNTIME_DIRECTORY}/pci-config"
SIZE = 256
FIRST_CAPABILITY, VENDOR_SPECIFIC = 0x34, 9
FIRST_RECORD, FIELD_LENGTH = 5, 10


def keep_copies(root: Root, addresses: Iterable[str]) -> None:
    for address in addresses:
        if not root.exists(f"{COPIES}/{address}") and (space := _read_space(root, address)):
            with contextlib.suppress(OSError):
                make_public_directory(root.path(COPIES))
                write_atomically(root.path(f"{COPIES}/{address}"), space.hex(), durable=False)


def traits(root: Root, addresses: Iterable[str]) -> dict[str, str]:
    """Under the labels' names. Empty if any GPU's space cannot be had."""
    found = {}
    for address in addresses:
        space = _read_copy(root, address) or _read_space(root, address)
        if space is None:
            return {}
        for capability in _vendor_capabilities(space):
            if capability[3:5] == b"VF":
                return {"vgpu.present": "true", **_host_driver(capability)}
        found = {"vgpu.present": "false"}
    return found


def _read_copy(root: Root, address: str) -> bytes | None:
    with contextlib.suppress(ValueError):
        if len(space := bytes.fromhex(root.read(f"{COPIES}/{address}") or "")) == SIZE:
            return space
    return None


def _read_space(root: Root, address: str) -> bytes | None:
    try:
        with root.path(f"{pci.DEVICES}/{address}/config").open("rb", buffering=0) as file:
            space = file.read(SIZE)
    except OSError:
        return None
    return space if len(space) == SIZE else None


def _vendor_capabilities(space: bytes) -> Iterator[bytes]:
    position, seen = space[FIRST_CAPABILITY], {0}
    while position not in seen and position + 2 < SIZE:
        seen.add(position)
        if space[position] == VENDOR_SPECIFIC:
            yield space[position : position + space[position + 2]]
        position = space[position + 1]


def _host_driver(capability: bytes) -> dict[str, str]:
    """Each record is its kind, its length and its data. Kind 0 is the host's driver."""
    rest = capability[FIRST_RECORD:]
    while len(rest) > 1 and rest[0] and rest[1]:
        rest = rest[rest[1] :]
    if len(rest) < 2 + 2 * FIELD_LENGTH or rest[0]:
        return {}
    version, branch = (
        rest[start : start + FIELD_LENGTH].strip(b"\0").decode(errors="ignore")
        for start in (2, 2 + FIELD_LENGTH)
    )
    return {"vgpu.host-driver-version": version, "vgpu.host-driver-branch": branch}
