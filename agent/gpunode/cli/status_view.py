"""`gpunode status` for people."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpunode.base.text import printable

COLOURS = {"ok": "green", "starting": "yellow", "warning": "yellow", "fault": "red", "note": "blue"}
UNKNOWN = "-"


def print_status(report: dict[str, Any]) -> None:
    # Wide enough never to cut a value short: a narrow terminal wraps instead.
    # Emoji codes are off, or the `:ab:` in a PCI address would be one.
    console = Console(width=10_000, highlight=False, markup=False, emoji=False)
    state = report["state"]
    simulated = "  (simulated GPUs)" if report["simulated"] else ""
    title = f"gpunode {report['version']}: "
    console.print(Text.assemble(title, (state, f"bold {COLOURS[state]}"), (simulated, "yellow")))
    if report["gpus"]:
        console.print()
        console.print(_gpu_table(report["gpus"]))
    console.print()
    for heading, text in _parts(report):
        console.print(Text.assemble((f"{heading:<9}", "bold"), _plain(text)))
    for problem in report["problems"]:
        severity = problem["severity"]
        console.print()
        console.print(Text.assemble((severity, f"bold {COLOURS[severity]}"), f" {problem['id']}"))
        console.print(_plain(f"  {problem['seen']}"))
        console.print(_plain(f"  {problem['fix']}"))


def _gpu_table(gpus: list[dict[str, Any]]) -> Table:
    table = Table("GPU", "PRODUCT", "PCI", "NUMA", "HEALTH", box=None, pad_edge=False)
    for heading in ("TEMP", "POWER", "BUSY", "MEMORY MiB"):
        table.add_column(heading, justify="right")
    # On the usual host, every row would say the same.
    is_varied = len({gpu.get("resource") for gpu in gpus}) > 1 or any(g.get("slices") for g in gpus)
    if is_varied:
        table.add_column("RESOURCE")
    for gpu in gpus:
        used, total = (_mib(gpu[key]) for key in ("memory_used_bytes", "memory_bytes"))
        table.add_row(
            str(gpu["index"]),
            _plain(gpu["product"] or UNKNOWN),
            gpu["pci_address"] or UNKNOWN,
            _number(gpu["numa_node"]),
            _health(gpu),
            _number(gpu["temperature_celsius"], " C"),
            _number(gpu["power_watts"], " W"),
            _number(gpu["utilization_percent"], "%"),
            f"{used} / {total}",
            *([_plain(gpu["resource"] or UNKNOWN)] if is_varied else []),
        )
        for each in gpu.get("slices", ()):
            health = _health({"healthy": not each["fault"], "fault": each["fault"]})
            names = f"{gpu['index']}:{each['index']}", _plain(f"  {each['profile']}")
            table.add_row(*names, "", "", health, *[""] * 4, _plain(each["resource"] or UNKNOWN))
    return table


def _health(gpu: dict[str, Any]) -> Text:
    if not gpu["healthy"]:
        return Text(gpu["fault"], "bold red")
    warnings = [verdict["id"] for verdict in gpu.get("verdicts", ())]
    return Text(f"healthy ({warnings[0]})", "yellow") if warnings else Text("healthy", "green")


def _parts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for driver in report["drivers"]:
        name = " ".join(filter(None, (driver["vendor"], driver["version"])))
        yield "Driver", f"{name}: {driver['state']}"
    for resource in report["resources"]:
        link = "watched" if resource["kubelet_connected"] else "not watched"
        healthy = f"{resource['healthy']} of {resource['total']} healthy"
        shared = "".join(f", {each}" for each in resource.get("sharing", ()) if each != "none")
        shared += f", {resource['leaving']} leaving" if resource.get("leaving") else ""
        yield "Kubelet", f"{resource['name']}: {healthy}{shared}, {link}"
    if profile := report.get("profile"):
        yield "Profile", profile
    node = report["node"]
    published = "labels published" if node["labels_published"] else "labels not published"
    published = published if node["enabled"] else "switched off"
    yield "Node", f"{node['name']}: {published}" if node["name"] else published
    address = report["metrics"]["address"]
    yield "Metrics", f"{address}/metrics" if address else "not served"


def _plain(text: str) -> Text:
    """Text from the host is never markup, and never a terminal's escape sequence."""
    return Text(printable(text))


def _number(value: float | None, unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def _mib(size: int | None) -> str:
    return UNKNOWN if size is None else str(size >> 20)
