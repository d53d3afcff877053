"""Masks UUIDs and serial numbers. Equal values stay equal, so the files can still be compared."""

import re
import uuid
from collections.abc import Iterable

UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# Matches a serial number in the output of `nvidia-smi -q`, in JSON and in the metrics.
SERIAL = re.compile(
    r'(?:(?:Serial Number|PDI|GUID) +: |"serial": "|serial=")([^\s"]{5,})', re.IGNORECASE
)
NO_UUID = str(uuid.UUID(int=0))


class Masker:
    """Replaces UUIDs and serial numbers consistently across several texts."""

    def __init__(self, texts: Iterable[str]) -> None:
        """`texts` are searched for serial numbers, which are then masked wherever they occur."""
        found = dict.fromkeys(serial for text in texts for serial in SERIAL.findall(text))
        # A match without such a digit is an error message of nvidia-smi, or zeros for "no value".
        serials = [serial for serial in found if re.search("[1-9]", serial)]
        self._serials = {serial: f"MASKED{number:07}" for number, serial in enumerate(serials, 1)}
        self._uuids = {NO_UUID: NO_UUID}

    def mask(self, text: str) -> str:
        text = UUID.sub(self._other_uuid, text)
        for serial, masked in self._serials.items():
            text = re.sub(rf"(?<![\w-]){re.escape(serial)}(?!\w)", masked, text)
        return text

    def _other_uuid(self, match: re.Match[str]) -> str:
        return self._uuids.setdefault(match[0].lower(), str(uuid.UUID(int=len(self._uuids))))
