"""Reads a repository's OpenPGP public keys, and formats them for an apt sources file."""

import base64
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from gpunode.util.errors import GpunodeError

BEGIN, END = (f"-----{edge} PGP PUBLIC KEY BLOCK-----" for edge in ("BEGIN", "END"))
# A public key packet starts with one of these bytes, by its encoding (RFC 9580, section 4.2).
KEY_PACKET_STARTS = (b"\x98", b"\x99", b"\x9a", b"\xc6")
MAX_BYTES = 1024 * 1024


def read_key(path: Path) -> bytes:
    """Returns the binary packets of a key file, which may be ASCII-armoured or binary."""
    if not path.is_file():
        raise GpunodeError(f"the repository key {path} is not a file")
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    packets = content if content.startswith(KEY_PACKET_STARTS) else _unarmour(content)
    if len(content) > MAX_BYTES or not packets.startswith(KEY_PACKET_STARTS):
        raise GpunodeError(f"{path} is not an OpenPGP public key in ASCII-armoured or binary form")
    return packets


def format_signed_by(keys: Iterable[bytes]) -> str:
    """Returns the keys as one ASCII-armoured block, for the value of a `Signed-By` field.

    The deb822 format indents every line of a value, and writes an empty line as a dot.
    """
    body = textwrap.wrap(base64.b64encode(b"".join(keys)).decode(), 64)
    return "".join(f"\n {line}" for line in (BEGIN, ".", *body, END))


def _unarmour(content: bytes) -> bytes:
    """Returns the packets of all ASCII-armoured blocks, or no bytes if a block is malformed."""
    packets = b""
    for block in re.findall(f"{BEGIN}(.*?){END}", content.decode(errors="replace"), re.S):
        lines = map(str.strip, block.splitlines())
        body = "".join(line for line in lines if ":" not in line and not line.startswith("="))
        try:
            packets += base64.b64decode(body, validate=True)
        except ValueError:
            return b""
    return packets
