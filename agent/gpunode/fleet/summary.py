"""Builds the tables of the fleet report from each host's support bundle."""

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
# A card is a repeat offender from this many faults of its own.
REPEATS = 2
# A fault that is blamed on one of these says nothing about the card.
NOT_THE_CARD = ("operator", "gpunode", "host")
Row = tuple[object, ...]


@dataclass(frozen=True)
class Host:
    """The JSON files in one host's support bundle. A file that is missing is empty here."""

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
        """The doctor's findings, or the agent's problems if a pause kept the doctor from running.

        The findings include those problems.
        """
        return list(self.doctor.get("findings") or self.status.get("problems", ()))


def summarise(sources: Any) -> dict[str, Any]:
    """Returns the report's headline and tables.

    `sources` has the path of each host's `bundle`, or the `error` that kept it from making one.
    """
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
    # A malformed bundle must fail here, where it costs only its own rows.
    for _, rows in TABLES.values():
        list(rows([host]))
    return host


def _cell(value: object) -> str:
    return "-" if value in (None, "") else str(value)


def _faults_and_warnings(hosts: list[Host]) -> Iterator[Row]:
    for severity in ("fault", "unchecked", "warning"):
        for host in hosts:
            if severity == "unchecked" and not host.doctor:
                yield host.name, severity, None, "the doctor did not run", "gpunode doctor"
            for finding in host.findings:
                if finding["severity"] == severity and not _is_unsafe(finding):
                    yield host.name, severity, finding["id"], finding["seen"], finding["fix"]


def _unsafe_to_reboot(hosts: list[Host]) -> Iterator[Row]:
    for host in hosts:
        for finding in filter(_is_unsafe, host.findings):
            yield host.name, finding["id"], finding["seen"], finding["fix"]


def _is_unsafe(finding: Any) -> bool:
    """Returns whether a check has found that the GPUs would not come back from a reboot."""
    return finding.get("link") == "reboot" and finding["severity"] in ("fault", "warning")


def _outages(hosts: list[Host]) -> Iterator[Row]:
    for host in hosts:
        if starts := list(_outage_starts(host.events)):
            yield host.name, len(starts), _tally(starts), starts[-1]["time"]


def _outage_starts(history: Sequence[Any]) -> Iterator[Any]:
    """Yields the first event of each outage. Version 0.1.0 wrote one for each GPU and symptom."""
    is_open = False
    for event in history:
        if event["kind"] == "fault" and _is_outage(event):
            if not is_open or event.get("gpus"):
                yield event
            is_open = True
        elif event["kind"] == "rebooted" or (event["kind"] == "recovered" and _is_outage(event)):
            is_open = False


def _is_outage(event: Any) -> bool:
    return bool(event.get("gpus")) or is_outage_code(event["code"])


def _is_cards_own(event: Any) -> bool:
    """Returns whether a history event is a failure of the card that it names."""
    # Flapping sums up faults that have history events of their own, and an SXid is an NVSwitch's.
    is_derived = event["code"] == FLAPPING or event["code"].startswith("sxid.")
    has_other_cause = _is_outage(event) or event["blame"] in NOT_THE_CARD or event.get("caused_by")
    is_gpu_fault = event["kind"] == "fault" and bool(event["gpu_id"])
    return is_gpu_fault and not is_derived and not has_other_cause


def _tally(events: Iterable[Any]) -> str:
    codes = Counter(event["code"] for event in events)
    return listed(f"{count} x {code}" for code, count in codes.most_common())


def _offenders(hosts: list[Host]) -> Iterator[Row]:
    """Yields the cards that keep failing. Their serial numbers follow them from host to host."""
    faults: dict[str, list[tuple[str, Any]]] = {}
    for host in hosts:
        for event in filter(_is_cards_own, host.events):
            card = event["serial"] or f"{event['gpu_id']} in {host.name}"
            faults.setdefault(card, []).extend([(host.name, event)] * min(event["count"], 1000))
    for card, card_faults in sorted(faults.items(), key=lambda item: -len(item[1])):
        if len(card_faults) >= REPEATS:
            last = max(event["last_time"] for _, event in card_faults)
            where = listed(dict.fromkeys(name for name, _ in card_faults))
            yield card, where, len(card_faults), _tally(event for _, event in card_faults), last


def _versions(hosts: list[Host]) -> Iterator[Row]:
    spread: dict[tuple[str, str], list[str]] = {}
    for host in hosts:
        drivers = host.status.get("drivers", ())
        versions = {"agent": host.status.get("version")}
        versions |= {part: host.doctor.get(part) for part in ("system", "kernel")}
        versions |= {f"{driver['vendor']} driver": driver["version"] for driver in drivers}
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
    "Faults and warnings": (("Host", "Severity", "Id", "Seen", "Fix"), _faults_and_warnings),
    "Unsafe to reboot": (("Host", "Id", "Seen", "Fix"), _unsafe_to_reboot),
    "Host-wide outages": (("Host", "Outages", "Which", "Last"), _outages),
    "Repeat offenders": (("Card", "Hosts", "Faults", "Which", "Last"), _offenders),
    "Versions": (("Of", "Version", "Hosts", "Which"), _versions),
    "Hosts": (("Host", "State", "Serving", "Collected", "Left out"), _hosts),
    "GPUs": (("Host", "GPU", "Product", "Serial", "PCI", "ID", "Health"), _gpus),
}
