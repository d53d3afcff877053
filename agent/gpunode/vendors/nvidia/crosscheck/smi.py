"""Runs nvidia-smi with read-only options, and parses its output into text values by name."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpunode.util.clock import Clock
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.crosscheck.host import run_program
from gpunode.vendors.nvidia.diagnostics import PROCESS_LIST

NO_VALUE = ("N/A", "[N/A]", "[Not Supported]", "Not Supported", "")
# These texts, and any other text in brackets, mean that nvidia-smi could not read a value.
ERRORS = re.compile(r"\[.*|Unknown Error|Insufficient Permissions|GPU is lost|.*been deprecated")
# Driver 610 and later append this to a value that has been renamed.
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

    # Keyed by a field of --query-gpu, or by a line of -q with its headings, as in "Fabric/State".
    values: Mapping[str, str]
    # For a GPU: the text after each "Link N: ", keyed by the option of `nvidia-smi nvlink`.
    links: Mapping[str, Sequence[str]] = field(default_factory=dict)
    mig_devices: tuple["Section", ...] = ()

    def text(self, *names: str) -> str | None:
        """Returns the value of the first of these names that is there, or None for N/A."""
        for name in names:
            # When a whole section does not apply, -q prints its heading with the value N/A.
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
class SmiSample:
    """Everything that nvidia-smi reports at one moment about the host and its GPUs."""

    host: Section
    gpus: tuple[Section, ...]

    @property
    def whole_gpus(self) -> list[Section]:
        return [gpu for gpu in self.gpus if gpu.values.get("mig.mode.current") != "Enabled"]

    @property
    def device_ids(self) -> list[str]:
        """The UUIDs of the devices that kubelet can allocate: whole GPUs and MIG devices."""
        devices = (device for gpu in self.gpus for device in gpu.mig_devices)
        return sorted(section.values["uuid"] for section in (*self.whole_gpus, *devices))

    def gpu(self, uuid: str) -> Section:
        for gpu in self.gpus:
            if gpu.values["uuid"] == uuid:
                return gpu
        raise NotComparableError("nvidia-smi does not list this GPU")


def parse_sample(fields: Sequence[str], table: str, outputs: Mapping[str, str]) -> SmiSample:
    """Parses the CSV table of --query-gpu and the outputs of the other options."""
    rows = list(csv.reader(table.strip().splitlines(), skipinitialspace=True))[1:]
    if not rows or any(len(row) != len(fields) for row in rows) or "uuid" not in fields:
        raise GpunodeError(f"nvidia-smi's table cannot be parsed: {table[-200:].strip()!r}")
    head, *parts = re.split(r"^GPU [0-9A-Fa-f:.]+$", outputs["-q"], flags=re.M)
    host = _lines(head) | {f"--version/{k}": v for k, v in _lines(outputs["--version"]).items()}
    gpus = []
    for row in rows:
        values = dict(zip(fields, map(str.strip, row), strict=True))
        part = next((part for part in parts if values["uuid"] in part), "")
        own = {name: _of_gpu(text, values.get("index")) for name, text in outputs.items()}
        links = {name[7:]: LINK_LINE.findall(own[name]) for name in own if "nvlink" in name}
        devices = _mig_devices(part, own["-L"])
        gpus.append(Section(host | _lines(part) | values, links, devices))
    host["driver_version"] = gpus[0].values["driver_version"]
    return SmiSample(Section(host), tuple(gpus))


def _lines(text: str) -> dict[str, str]:
    """Parses the `name : value` lines of an indented listing, with their headings in the keys."""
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


# These names come from `nvidia-smi --help-query-gpu`. Other values are read from `nvidia-smi -q`.
QUERY_FIELDS = """
    index uuid name pci.bus_id driver_version vbios_version inforom.img inforom.oem inforom.ecc
    inforom.pwr compute_cap persistence_mode mig.mode.current gpu_recovery_action
    pcie.link.gen.current pcie.link.width.current pcie.link.width.max fan.speed pstate
    clocks_throttle_reasons.active clocks_event_reasons_counters.sw_power_cap
    clocks_event_reasons_counters.sync_boost memory.total memory.reserved memory.used memory.free
    utilization.gpu utilization.memory utilization.encoder utilization.decoder
    ecc.errors.corrected.volatile.total ecc.errors.corrected.aggregate.total
    ecc.errors.uncorrected.volatile.total ecc.errors.uncorrected.aggregate.total
    retired_pages.single_bit_ecc.count retired_pages.double_bit.count retired_pages.pending
    temperature.gpu temperature.memory power.draw power.limit clocks.current.sm
    clocks.current.memory
"""
UNKNOWN_FIELD = re.compile(r'Field "([^"]+)" is not a valid field to query')
OTHER_OPTIONS = ("-q", "-L", "--version", "nvlink -s", "nvlink -p", "nvlink -e")


class NvidiaSmi:
    """Takes samples with nvidia-smi, leaving out the fields that its version does not know."""

    def __init__(self, program: Path, deadline: float, clock: Clock) -> None:
        # Each command line with its output, not yet masked.
        self.transcript: list[str] = []
        self._program = program
        self._deadline = deadline
        self._clock = clock
        self._fields = QUERY_FIELDS.split()

    async def sample(self, is_before: bool) -> SmiSample:
        """Runs every query once and returns the parsed output, or raises GpunodeError.

        Changing values are queried closest to gpunode's reading: last before it, and first after
        it.
        """
        table = "" if is_before else await self._query()
        outputs = {option: (await self._run(option))[1] for option in OTHER_OPTIONS}
        table = table or await self._query()
        return parse_sample(self._fields, table, outputs)

    async def _query(self) -> str:
        while True:
            status, text = await self._run(f"--query-gpu={','.join(self._fields)} --format=csv")
            unknown = UNKNOWN_FIELD.search(text)
            if unknown and unknown[1] in self._fields:
                self._fields.remove(unknown[1])
            elif status:
                output = " ".join(text.split())[:300]
                raise GpunodeError(f"nvidia-smi ended with status {status}: {output}")
            else:
                return text

    async def _run(self, option: str) -> tuple[int, str]:
        command = [str(self._program), *option.split()]
        done = await run_program(command, self._deadline, self._clock)
        # The process list is removed because it names other users' jobs.
        text = PROCESS_LIST.sub("", done.stdout)
        self.transcript.append(
            f"$ nvidia-smi {option}  # exit status {done.returncode}\n{text}{done.stderr}"
        )
        return done.returncode, text + done.stderr if done.returncode else text
