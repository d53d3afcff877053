"""nvidia-smi's answers as data. Values stay text, under nvidia-smi's own names."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpunode.util.errors import GpunodeError

NO_VALUE = ("N/A", "[N/A]", "[Not Supported]", "Not Supported", "")
# Besides anything in brackets, these say that nvidia-smi could not read a value.
ERRORS = re.compile(r"\[.*|Unknown Error|Insufficient Permissions|GPU is lost|.*been deprecated")
# Drivers from 610 add this to a value that has a new name.
DEPRECATION = re.compile(r" \[Deprecated.*")
GPU_HEADING = re.compile(r"^GPU (\d+): .*$", re.M)
MIG_LINE = re.compile(r"^ +MIG (\S+) +Device +(\d+): \(UUID: (\S+)\)", re.M)
LINK_LINE = re.compile(r"^\s+Link +\d+: (.*\S)", re.M)
MEMORY_PARTS = ("Total", "Reserved", "Used", "Free")


class NotComparableError(Exception):
    """There is nothing to compare a value with. The message says why."""


@dataclass(frozen=True)
class Section:
    """What nvidia-smi says about the host, one GPU or one MIG device."""

    # By a field of --query-gpu, or by a line of -q with its headings, as in "Fabric/State".
    values: Mapping[str, str]
    # Of a GPU: by nvlink's option, what follows each "Link N: ".
    links: Mapping[str, Sequence[str]] = field(default_factory=dict)
    mig_devices: tuple["Section", ...] = ()

    def text(self, *names: str) -> str | None:
        """Returns the value of the first of these names that is there, or None for N/A."""
        for name in names:
            # Where a whole part does not apply, -q has one line in place of its heading.
            heading = name.rpartition("/")[0]
            if name not in self.values and self.values.get(heading) in NO_VALUE:
                return None
            if (value := self.values.get(name)) is not None:
                if value not in NO_VALUE and ERRORS.fullmatch(value):
                    raise NotComparableError(f"nvidia-smi says {value}")
                return None if value in NO_VALUE else value
        raise NotComparableError(f"this nvidia-smi has no {names[0]}")

    def of_instance(self, instance: str) -> "Section":
        """Returns this GPU's values, with the memory and profile of one of its GPU instances."""
        for device in self.mig_devices:
            if device.values.get("GPU Instance ID") == instance:
                own = {k: v for k, v in self.values.items() if not k.startswith("memory.")}
                return replace(self, values={**own, **device.values, "uuid": own["uuid"]})
        raise NotComparableError(f"nvidia-smi does not show GPU instance {instance}")


@dataclass(frozen=True)
class Look:
    """Everything that nvidia-smi says at one moment, about the host and each GPU."""

    host: Section
    gpus: tuple[Section, ...]

    @property
    def device_ids(self) -> list[str]:
        """The UUIDs of what a pod can be given: each whole GPU, and each MIG device."""
        whole = (gpu for gpu in self.gpus if gpu.values.get("mig.mode.current") != "Enabled")
        devices = (device for gpu in self.gpus for device in gpu.mig_devices)
        return sorted(section.values["uuid"] for section in (*whole, *devices))

    def gpu(self, uuid: str) -> Section:
        for gpu in self.gpus:
            if gpu.values["uuid"] == uuid:
                return gpu
        raise NotComparableError("nvidia-smi does not list this GPU")


def parse_look(fields: Sequence[str], table: str, answers: Mapping[str, str]) -> Look:
    """Returns the look that the table of --query-gpu and the other answers make up."""
    rows = list(csv.reader(table.strip().splitlines(), skipinitialspace=True))[1:]
    if not rows or any(len(row) != len(fields) for row in rows) or "uuid" not in fields:
        raise GpunodeError(f"nvidia-smi's table is not understood: {table[-200:].strip()!r}")
    head, *parts = re.split(r"^GPU [0-9A-Fa-f:.]+$", answers["-q"], flags=re.M)
    host = _lines(head) | {f"--version/{k}": v for k, v in _lines(answers["--version"]).items()}
    gpus = []
    for row in rows:
        values = dict(zip(fields, map(str.strip, row), strict=True))
        part = next((part for part in parts if values["uuid"] in part), "")
        own = {name: _of_gpu(text, values.get("index")) for name, text in answers.items()}
        links = {name[7:]: LINK_LINE.findall(own[name]) for name in own if "nvlink" in name}
        devices = _mig_devices(part, own["-L"])
        gpus.append(Section(host | _lines(part) | values, links, devices))
    return Look(Section(host | {"driver_version": gpus[0].values["driver_version"]}), tuple(gpus))


def _lines(text: str) -> dict[str, str]:
    """Returns each `name : value` of an indented listing, under the headings above it."""
    values: dict[str, str] = {}
    headings: list[tuple[int, str]] = []
    for line in filter(str.strip, text.splitlines()):
        depth = len(line) - len(line.lstrip())
        headings = [heading for heading in headings if heading[0] < depth]
        name, separator, value = line.partition(" :")
        if separator:
            path = "/".join([*(heading for _, heading in headings), name.strip()])
            values.setdefault(path, DEPRECATION.sub("", value.strip()))
        else:
            headings.append((depth, name.strip()))
    return values


def _of_gpu(text: str, index: str | None) -> str:
    """Returns the lines below the heading `GPU <index>: ...`."""
    parts = GPU_HEADING.split(text)[1:]
    return dict(zip(parts[::2], parts[1::2], strict=True)).get(index, "")


def _mig_devices(details: str, listing: str) -> tuple[Section, ...]:
    blocks = re.findall(r"^    MIG Device *\n((?: {5,}.*\n)+)", details, re.M)
    by_index = {values.get("Index"): values for values in map(_lines, blocks)}
    devices = []
    for profile, index, uuid in MIG_LINE.findall(listing):
        values = by_index.get(index, {}) | {"Index": index, "profile": profile, "uuid": uuid}
        for heading in ("FB Memory Usage", "Shared FB Memory Usage"):
            found = (part for part in MEMORY_PARTS if f"{heading}/{part}" in values)
            values |= {f"memory.{part.lower()}": values[f"{heading}/{part}"] for part in found}
        devices.append(Section(values))
    return tuple(devices)
