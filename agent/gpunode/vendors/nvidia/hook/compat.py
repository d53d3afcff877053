"""Finds the image's CUDA forward compatibility libraries, if they suit the host's driver."""

import json
import re
import struct
from io import BufferedReader

from .rootfs import RootFs

USUAL_DIRECTORY = "/usr/local/cuda/compat"
VERSIONED_CUDA = re.compile(r"libcuda\.so\.([0-9]{1,9}(?:\.[0-9]{1,9})+)")
# ELF_HEADER reads an ELF64 file's magic with its class and byte order, and the offset, size and
# number of its program headers. SEGMENT reads one program header's type, offset and size.
ELF_HEADER, ELF_MAGIC = struct.Struct("<6s26xQ14xHH"), b"\x7fELF\x02\x01"
SEGMENT, PT_NOTE = struct.Struct("<I4xQ16xQ16x"), 4
MAX_SEGMENTS = 64
MAX_NOTE_BYTES = 4096
# The ELF note .note.cuda.fwd_compatibility consists of this owner name, followed by JSON.
COMPAT_NOTE = re.compile(rb"NVIDIA Corporation\0+(\{[^\0]*\})")


def usable_libraries(rootfs: RootFs, directory: str, host_version: str) -> dict[str, str]:
    """Returns the directory's libraries by name if they should replace the host's, or else none."""
    names = rootfs.names(directory)
    found = [match for name in names if (match := VERSIONED_CUDA.fullmatch(name))]
    if len(found) != 1 or not (library := rootfs.open(f"{directory}/{found[0][0]}")):
        return {}
    with library:
        branches = _supported_branches(library)
    version, host = _numbers(found[0][1]), _numbers(host_version)
    # NVIDIA's enable-cuda-compat hook applies the same two rules.
    if branches is None:
        is_usable = version[:1] > host[:1]
    else:
        is_usable = version > host and host[0] in branches
    if not is_usable or "libcuda.so.1" not in names:
        return {}
    paths = {name: f"{directory}/{name}" for name in names if re.match(r"lib.+\.so(\.|$)", name)}
    # Both names must lead to one file, or a process could load two drivers.
    return paths | {"libcuda.so": paths["libcuda.so.1"]}


def _supported_branches(library: BufferedReader) -> list[object] | None:
    """Returns the driver branches that the library's note lists, or None if it has no such note."""
    try:
        magic, table_offset, entry_size, count = ELF_HEADER.unpack(library.read(ELF_HEADER.size))
        if magic != ELF_MAGIC or entry_size != SEGMENT.size or count > MAX_SEGMENTS:
            return []
        library.seek(table_offset)
        for kind, offset, size in SEGMENT.iter_unpack(library.read(count * SEGMENT.size)):
            if kind == PT_NOTE:
                library.seek(offset)
                if note := COMPAT_NOTE.search(library.read(min(size, MAX_NOTE_BYTES))):
                    return list(json.loads(note[1])["driver"])
    except (struct.error, OSError, ValueError, LookupError, TypeError, RecursionError):
        return []  # A damaged library supports no driver, and the host's is used.
    return None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", version)))
