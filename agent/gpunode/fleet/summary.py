"""The tables of the fleet report, from each host's bundle."""

import json
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpunode.health.rules import FLAPPING, is_outage_code
from gpunode.support.archive import MAX_CHARACTERS
from gpunode.util.errors import GpunodeError, describe
from gpunode.util.text import counted, listed, version_key

PARTS = ("manifest", "status", "doctor", "events")
REPEATS = 2
# A fault that is blamed on one of these says nothing about the card.
NOT_THE_CARD = ("operator", "gpunode", "host")
Row = tuple[object, ...]


@dataclass(frozen=True)
class Host:
    name: str
    manifest: Any
    status: Any
    doctor: Any
    events: Any

    @property
    def gpus(self) -> list[Any]:
        return list(self.status.get("gpus", ()))

    @property
    def findings(self) -> list[Any]:
        """The doctor passes the agent's problems on, but is not run during a pause."""
        return list(self.doctor.get("findings") or self.status.get("problems", ()))


def summarise(sources: Any) -> dict[str, Any]:
    """`sources` has each host's `bundle`, or the `error` that kept it from making one."""
    if not isinstance(sources, dict):
        raise GpunodeError("expected an object with each host's bundle under its name")
    hosts, missing = [], []
    for name in sorted(sources, key=lambda name: (version_key(name), name)):
        try:
            hosts.append(_read(name, sources[name]))
        except (GpunodeError, OSError, EOFError, tarfile.TarError, zlib.error) as error:
            missing.append((name, describe(error)))
        except (AttributeError, LookupError, TypeError, ValueError):
            missing.append((name, "its bundle is not as `gpunode bundle` writes it"))
    tables: list[tuple[str, tuple[str, ...], Sequence[Row]]] = [
        ("Not collected", ("Host", "Why"), missing)
    ]
    tables += [(title, columns, list(rows(hosts))) for title, (columns, rows) in TABLES.items()]
    gpus = [gpu for host in hosts for gpu in host.gpus]
    return {
        "headline": f"{counted(len(sources), 'host')}; "
        f"{sum(bool(gpu['healthy']) for gpu in gpus)} of {counted(len(gpus), 'GPU')} take pods",
        "tables": [
            {"title": title, "columns": columns, "rows": [[*map(_cell, row)] for row in rows]}
            for title, columns, rows in tables
        ],
    }


def _read(name: str, source: Mapping[str, str]) -> Host:
    if "error" in source:
        raise GpunodeError(source["error"])
    parts: dict[str, Any] = {part: {} for part in PARTS}
    with tarfile.open(source["bundle"]) as archive:
        for member in archive:
            part = Path(member.name).name.removesuffix(".json")
            if part in PARTS and member.isfile() and (file := archive.extractfile(member)):
                parts[part] = json.loads(file.read(MAX_CHARACTERS))
    host = Host(name, **parts)
    for _, rows in TABLES.values():  # So that one odd bundle costs only its own rows.
        list(rows([host]))
    return host


def _cell(value: object) -> str:
    return "-" if value in (None, "") else str(value)


def _troubles(hosts: list[Host]) -> Iterator[Row]:
    for severity in ("fault", "unchecked", "warning"):
        for host in hosts:
            if severity == "unchecked" and not host.doctor:
                yield host.name, severity, None, "the doctor did not run", "gpunode doctor"
            for each in host.findings:
                if each["severity"] == severity and not _is_unsafe(each):
                    yield host.name, severity, each["id"], each["seen"], each["fix"]


def _unsafe(hosts: list[Host]) -> Iterator[Row]:
    for host in hosts:
        for each in filter(_is_unsafe, host.findings):
            yield host.name, each["id"], each["seen"], each["fix"]


def _is_unsafe(finding: Any) -> bool:
    """Returns whether a check has found that the GPUs would not come back from a reboot."""
    return finding.get("link") == "reboot" and finding["severity"] in ("fault", "warning")


def _outages(hosts: list[Host]) -> Iterator[Row]:
    for host in hosts:
        if starts := list(_outage_starts(host.events)):
            yield host.name, len(starts), _tally(starts), starts[-1]["time"]


def _outage_starts(history: Sequence[Any]) -> Iterator[Any]:
    """Yields the first line of each outage. 0.1.0 wrote a line for each GPU and each symptom."""
    is_open = False
    for line in history:
        if line["kind"] == "fault" and _is_outage(line):
            if not is_open or line.get("gpus"):
                yield line
            is_open = True
        elif line["kind"] == "rebooted" or (line["kind"] == "recovered" and _is_outage(line)):
            is_open = False


def _is_outage(line: Any) -> bool:
    return bool(line.get("gpus")) or is_outage_code(line["code"])


def _is_cards_own(line: Any) -> bool:
    """Returns whether a line of the history is a failure of the card that it names."""
    # A latch sums up faults that have lines of their own, and an SXid is a switch's.
    is_derived = line["code"] == FLAPPING or line["code"].startswith("sxid.")
    is_anothers = _is_outage(line) or line["blame"] in NOT_THE_CARD or line.get("caused_by")
    return line["kind"] == "fault" and bool(line["gpu_id"]) and not (is_derived or is_anothers)


def _tally(lines: Iterable[Any]) -> str:
    return listed(f"{n} x {code}" for code, n in Counter(e["code"] for e in lines).most_common())


def _offenders(hosts: list[Host]) -> Iterator[Row]:
    """By serial number, so that a card is followed from host to host."""
    faults: dict[str, list[tuple[str, Any]]] = {}
    for host in hosts:
        for line in filter(_is_cards_own, host.events):
            card = line["serial"] or f"{line['gpu_id']} in {host.name}"
            faults.setdefault(card, []).extend([(host.name, line)] * min(line["count"], 1000))
    for card, own in sorted(faults.items(), key=lambda item: -len(item[1])):
        if len(own) >= REPEATS:
            last = max(line["last_time"] for _, line in own)
            where = listed(dict.fromkeys(name for name, _ in own))
            yield card, where, len(own), _tally(line for _, line in own), last


def _versions(hosts: list[Host]) -> Iterator[Row]:
    spread: dict[tuple[str, str], list[str]] = {}
    for host in hosts:
        versions = {"agent": host.status.get("version")}
        versions |= {part: host.doctor.get(part) for part in ("system", "kernel")}
        versions |= {f"{d['vendor']} driver": d["version"] for d in host.status.get("drivers", ())}
        for part, version in versions.items():
            spread.setdefault((part, _cell(version)), []).append(host.name)
    for key, names in sorted(spread.items(), key=lambda item: (item[0][0], -len(item[1]))):
        yield *key, len(names), listed(names)


def _hosts(hosts: list[Host]) -> Iterator[Row]:
    for host in hosts:
        state = host.doctor.get("state") or host.status.get("state")
        summary = host.status.get("summary") or "the agent does not answer"
        yield host.name, state, summary, host.manifest["time"], listed(host.manifest["omissions"])


def _gpus(hosts: list[Host]) -> Iterator[Row]:
    for host in hosts:
        for gpu in host.gpus:
            names = (gpu[key] for key in ("index", "product", "serial", "pci_address", "id"))
            yield host.name, *names, "healthy" if gpu["healthy"] else gpu["fault"]


TABLES: dict[str, tuple[tuple[str, ...], Callable[[list[Host]], Iterator[Row]]]] = {
    "Faults and warnings": (("Host", "Severity", "Id", "Seen", "Fix"), _troubles),
    "Unsafe to reboot": (("Host", "Id", "Seen", "Fix"), _unsafe),
    "Host-wide outages": (("Host", "Outages", "Which", "Last"), _outages),
    "Repeat offenders": (("Card", "Hosts", "Faults", "Which", "Last"), _offenders),
    "Versions": (("Of", "Version", "Hosts", "Which"), _versions),
    "Hosts": (("Host", "State", "Serving", "Collected", "Left out"), _hosts),
    "GPUs": (("Host", "GPU", "Product", "Serial", "PCI", "ID", "Health"), _gpus),
}
