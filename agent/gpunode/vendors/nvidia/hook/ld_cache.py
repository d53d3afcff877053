"""Reads, edits and writes /etc/ld.so.cache, in the format of glibc's dl-cache.h."""

import os
import re
import struct
from bisect import bisect_left, bisect_right

PATH = "/etc/ld.so.cache"
# A desktop with 3,000 libraries has a cache of about 200 KiB.
MAX_BYTES = 2 << 20
MAX_ENTRIES = 16_384
# Entries may share their strings, so the file's size does not limit the sum of their lengths.
MAX_TEXT_BYTES = 4 << 20

# Before glibc 2.32, ldconfig wrote a table in this older format in front of the current one.
OLD_MAGIC, OLD_HEADER, OLD_ENTRY_SIZE = b"ld.so-1.7.0", struct.Struct("<12sI"), 12
MAGIC = b"glibc-ld.so.cache1.1"
# The header has the magic, the number of entries, the size of the strings, the byte order, and the
# offset of the extensions.
HEADER = struct.Struct("<20sIIB3xI12x")
LITTLE_ENDIAN = 2
# An entry has the ABI, the offsets of the name and the path, the oldest supported kernel, and the
# required CPU features.
ENTRY = struct.Struct("<iIIIQ")
EXTENSIONS, EXTENSIONS_MAGIC = struct.Struct("<II"), 0xEAA42174
# The tag, flags, offset and size of one extension.
SECTION, HWCAPS_TAG = struct.Struct("<IIII"), 1
MAX_SECTIONS = MAX_HWCAPS = 64
# The ABI of a 64-bit glibc library, by machine.
ABIS = {"x86_64": 0x0303, "aarch64": 0x0A03}

Entry = tuple[int, bytes, bytes, int, int]


class LdCache:
    """The entries of an ld cache. Invalid data raises ValueError or struct.error."""

    def __init__(self, data: bytes) -> None:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        self._data, self._start, self._text_bytes = data, 0, 0
        if data.startswith(OLD_MAGIC):
            old_count = OLD_HEADER.unpack_from(data)[1]
            self._start = _aligned(OLD_HEADER.size + old_count * OLD_ENTRY_SIZE, 8)
        magic, count, _, _, extensions = HEADER.unpack_from(data, self._start)
        if magic != MAGIC:
            raise ValueError("it is not in glibc's format")
        if count > MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES} entries")
        first = self._start + HEADER.size
        rows = (ENTRY.unpack_from(data, first + n * ENTRY.size) for n in reversed(range(count)))
        self._abi = ABIS[os.uname().machine]
        # The file is sorted by name in descending order. This list ascends, for bisect.
        self._entries: list[Entry] = [
            (abi, self._text(name), self._text(path), kernel, features)
            for abi, name, path, kernel, features in rows
        ]
        # The names of the glibc-hwcaps subdirectories, to which entries refer by index.
        self._hwcaps = self._read_hwcaps(extensions) if extensions else []

    def paths(self, name: str) -> list[str]:
        """Returns this machine's files for a library, in the order that the loader tries them."""
        entries = reversed(self._entries[self._span(name)])
        return [os.fsdecode(entry[2]) for entry in entries if entry[0] == self._abi]

    def set(self, name: str, path: str) -> None:
        """Makes this path the library's only file. Entries for other ABIs, such as i386, stay."""
        span = self._span(name)
        others = [entry for entry in self._entries[span] if entry[0] != self._abi]
        self._entries[span] = [*others, (self._abi, os.fsencode(name), os.fsencode(path), 0, 0)]

    def to_bytes(self) -> bytes:
        """Returns the file in the current format, which every loader since glibc 2.2 reads."""
        strings, strings_offset = bytearray(), HEADER.size + len(self._entries) * ENTRY.size

        def add_string(text: bytes) -> int:
            offset = strings_offset + len(strings)
            strings.extend(text + b"\0")
            return offset

        table = b"".join(
            ENTRY.pack(abi, add_string(name), add_string(path), kernel, features)
            for abi, name, path, kernel, features in reversed(self._entries)
        )
        hwcaps = struct.pack(f"<{len(self._hwcaps)}I", *map(add_string, self._hwcaps))
        padded = bytes(strings.ljust(_aligned(len(strings), 4), b"\0"))
        extensions, extensions_offset = b"", 0
        if hwcaps:
            extensions_offset = strings_offset + len(padded)
            hwcaps_offset = extensions_offset + EXTENSIONS.size + SECTION.size
            section = SECTION.pack(HWCAPS_TAG, 0, hwcaps_offset, len(hwcaps))
            extensions = EXTENSIONS.pack(EXTENSIONS_MAGIC, 1) + section + hwcaps
        header = HEADER.pack(
            MAGIC, len(self._entries), len(strings), LITTLE_ENDIAN, extensions_offset
        )
        return header + table + padded + extensions

    def _span(self, name: str) -> slice:
        """Returns the range of the entries that have this library name."""

        def key(entry: Entry) -> list[tuple[int, int]]:
            return _sort_key(entry[1])

        wanted = _sort_key(os.fsencode(name))
        start = bisect_left(self._entries, wanted, key=key)
        return slice(start, bisect_right(self._entries, wanted, start, key=key))

    def _text(self, offset: int) -> bytes:
        start = self._start + offset
        end = self._data.find(b"\0", start, start + 4096)
        self._text_bytes += end - start
        if end < 0 or self._text_bytes > MAX_TEXT_BYTES:
            raise ValueError("its strings are cut off or too long")
        return self._data[start:end]

    def _read_hwcaps(self, start: int) -> list[bytes]:
        magic, count = EXTENSIONS.unpack_from(self._data, start)
        if magic != EXTENSIONS_MAGIC or count > MAX_SECTIONS:
            raise ValueError("its extensions are damaged")
        for number in range(count):
            section_offset = start + EXTENSIONS.size + number * SECTION.size
            tag, _, offset, size = SECTION.unpack_from(self._data, section_offset)
            if tag == HWCAPS_TAG:
                if size // 4 > MAX_HWCAPS:
                    raise ValueError("its extensions are damaged")
                return [*map(self._text, struct.unpack_from(f"<{size // 4}I", self._data, offset))]
        return []


def _sort_key(name: bytes) -> list[tuple[int, int]]:
    """Sorts as glibc's _dl_cache_libcmp does: digits compare as numbers, after all other bytes."""
    parts = re.findall(rb"[0-9]+|[^0-9]", name)
    return [(1, int(part)) if part.isdigit() else (0, part[0]) for part in parts]


def _aligned(size: int, alignment: int) -> int:
    return size + -size % alignment
