"""Detects a vGPU from its PCI configuration space.

Only a privileged process can read more than the start of that space, so `gpunode prepare` saves a
copy for the agent.
"""

import contextlib
from collections.abc import Iterable, Iterator

from gpunode.host import pci
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import RUNTIME_DIRECTORY, Root

COPIES = f"{RUNTIME_DIRECTORY}/pci-config"
CONFIG_SPACE_SIZE = 256
# The offset of the pointer to the first PCI capability, and the ID of a vendor's own capability.
CAPABILITY_POINTER, VENDOR_SPECIFIC = 0x34, 9
# In a vGPU's capability: the offset of the first record, and the length of a text field.
FIRST_RECORD, FIELD_LENGTH = 5, 10


def save_config_spaces(root: Root, addresses: Iterable[str]) -> None:
    """Saves each GPU's configuration space where the agent can read it, unless it is saved."""
    for address in addresses:
        if not root.exists(f"{COPIES}/{address}") and (space := _read_space(root, address)):
            with contextlib.suppress(OSError):
                make_public_directory(root.path(COPIES))
                write_atomically(root.path(f"{COPIES}/{address}"), space.hex(), durable=False)


def traits(root: Root, addresses: Iterable[str]) -> dict[str, str]:
    """Returns the `vgpu.*` labels, or none if a GPU's configuration space cannot be read."""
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
        if len(space := bytes.fromhex(root.read(f"{COPIES}/{address}") or "")) == CONFIG_SPACE_SIZE:
            return space
    return None


def _read_space(root: Root, address: str) -> bytes | None:
    try:
        with root.path(f"{pci.DEVICES}/{address}/config").open("rb", buffering=0) as file:
            space = file.read(CONFIG_SPACE_SIZE)
    except OSError:
        return None
    return space if len(space) == CONFIG_SPACE_SIZE else None


def _vendor_capabilities(space: bytes) -> Iterator[bytes]:
    """Yields the vendor-specific entries in the linked list of PCI capabilities."""
    position, seen = space[CAPABILITY_POINTER], {0}
    while position not in seen and position + 2 < CONFIG_SPACE_SIZE:
        seen.add(position)
        if space[position] == VENDOR_SPECIFIC:
            yield space[position : position + space[position + 2]]
        position = space[position + 1]


def _host_driver(capability: bytes) -> dict[str, str]:
    """Returns the labels for the hypervisor's driver version and branch.

    Each record consists of its kind, its length and its data. Kind 0 describes that driver.
    """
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
