"""Formats the report of `gpunode gpu-check` as text."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from gpunode.cli.doctor_view import COLOURS
from gpunode.util.text import printable

WIDTH = 100
STATES = ("ok", "skipped", "warning", "fault")
# The other groups have too many passed checks to list. report.json has them all.
SHOWN_WHEN_OK = ("libcuda", "timing", "capture")
SIMULATED = "SIMULATED GPUs: this report says nothing about real hardware."


def render_report(report: dict[str, Any]) -> str:
    parts = (_heading(report), _counts(report), _details(report), _skips(report), _verdict(report))
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in parts)))


def _heading(report: dict[str, Any]) -> Iterator[str]:
    host = report["host"]
    yield f"gpunode {report['version']}, build {report['build']}, at {report['time']}"
    if report["simulated"]:
        yield click.style(SIMULATED, bold=True)
    yield printable(
        f"Kernel {host['kernel']} on {host['architecture']}, Python {host['python']}, "
        f"uid {host['uid']}"
    )
    for product, count in Counter(host["gpus"]).items():
        yield printable(f"{count} x {product}, driver {host['driver_version']}")
    if directory := host["libraries_outside_ld_cache"]:
        yield printable(f"The ld cache has no NVML, so the agent was pointed at {directory}.")


def _counts(report: dict[str, Any]) -> Iterator[str]:
    yield f"{'':<10}" + "".join(f"{state.upper():>9}" for state in STATES)
    for group, counts in report["counts"].items():
        if any(counts.values()):
            yield f"{group:<10}" + "".join(f"{counts[state] or '-':>9}" for state in STATES)


def _details(report: dict[str, Any]) -> Iterator[str]:
    """Yields the faults, warnings and measurements. GPUs with the same result share one entry."""
    subjects: dict[tuple[str, str, str, str], list[str]] = {}
    for state in ("fault", "warning", "ok"):
        for check in report["checks"]:
            if check["state"] == state and (state != "ok" or check["group"] in SHOWN_WHEN_OK):
                key = state, check["group"], check["name"], check["detail"]
                subjects.setdefault(key, []).append(check["subject"])
    for (state, group, name, detail), names in subjects.items():
        where = f" ({', '.join(names)})" if any(names) else ""
        yield f"{_coloured(state)} {printable(f'{group}: {name}{where}')}"
        yield _indented(detail)


def _skips(report: dict[str, Any]) -> Iterator[str]:
    by_reason: dict[str, dict[str, dict[str, None]]] = {}
    for check in report["checks"]:
        if check["state"] == "skipped":
            groups = by_reason.setdefault(check["detail"], {})
            groups.setdefault(check["group"], {})[check["name"]] = None
    for reason, groups in by_reason.items():
        yield f"skipped: {printable(reason)}"
        for group, names in groups.items():
            is_whole = group in report["unchecked"] and len(names) > len(STATES)
            yield _indented(f"{group}: {f'{len(names)} values' if is_whole else ', '.join(names)}")


def _verdict(report: dict[str, Any]) -> Iterator[str]:
    unchecked = f"; could not check {', '.join(report['unchecked'])}" if report["unchecked"] else ""
    simulated = " (simulated GPUs)" if report["simulated"] else ""
    yield f"Result: {_coloured(report['state'])}{unchecked}{simulated}"


def _indented(text: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent="    ",
        subsequent_indent="      ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _coloured(state: str) -> str:
    return click.style(state, fg=COLOURS[state], bold=True)
