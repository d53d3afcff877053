"""Prints the report of `gpunode status` as text."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpunode.cli.terminal import UNKNOWN, gpu_names, mebibytes, number, open_console, plain
from gpunode.util.text import counted, listed

COLOURS = {"ok": "green", "starting": "yellow", "warning": "yellow", "fault": "red", "note": "blue"}
MAX_PODS_SHOWN = 2


def print_status(report: dict[str, Any]) -> None:
    open_console().print(Group(*_lines(report)))


def watch_status(reports: Iterable[dict[str, Any]]) -> None:
    """Prints each report. On a terminal, each one replaces the previous one.

    A report has the key `error` if the agent did not answer.
    """
    frames = (
        Group(*map(plain, report["error"].splitlines()) if "error" in report else _lines(report))
        for report in reports
    )
    if not (screen := open_console(width=None)).is_terminal:
        for frame in frames:
            open_console().print(frame, "")
        return
    with Live(console=screen, screen=True, auto_refresh=False) as live:
        for frame in frames:
            live.update(frame, refresh=True)


def _lines(report: dict[str, Any]) -> Iterator[RenderableType]:
    state = report["state"]
    simulated = "  (simulated GPUs)" if report["simulated"] else ""
    title = f"gpunode {report['version']}: "
    yield Text.assemble(title, (state, f"bold {COLOURS[state]}"), (simulated, "yellow"))
    if report["gpus"]:
        yield ""
        yield _gpu_table(report["gpus"])
    yield ""
    for heading, text in _summary_rows(report):
        yield Text.assemble((f"{heading:<9}", "bold"), plain(text))
    for problem in report["problems"]:
        severity = problem["severity"]
        yield ""
        yield Text.assemble((severity, f"bold {COLOURS[severity]}"), f" {problem['id']}")
        yield plain(f"  {problem['seen']}")
        yield plain(f"  {problem['fix']}")


def _gpu_table(gpus: list[dict[str, Any]]) -> Table:
    table = Table("GPU", "PRODUCT", "PCI", "NUMA", "HEALTH", box=None, pad_edge=False)
    for heading in ("TEMP", "POWER", "BUSY", "MEMORY MiB"):
        table.add_column(heading, justify="right")
    # The resource is shown only where it varies, since on most hosts every row has the same one.
    shows_resource = len({gpu.get("resource") for gpu in gpus}) > 1 or any(
        gpu.get("slices") for gpu in gpus
    )
    has_pods = any(device.get("pods") for gpu in gpus for device in (gpu, *gpu.get("slices", ())))
    for heading in ["RESOURCE"] * shows_resource + ["PODS"] * has_pods:
        table.add_column(heading)

    def usage_cells(device: dict[str, Any]) -> list[Text]:
        pods = listed(device.get("pods", ()), MAX_PODS_SHOWN)
        cells = [device.get("resource")] * shows_resource + [pods] * has_pods
        return [plain(cell or UNKNOWN) for cell in cells]

    for gpu, label in zip(gpus, gpu_names(gpus), strict=True):
        used, total = (mebibytes(gpu[key]) for key in ("memory_used_bytes", "memory_bytes"))
        table.add_row(
            label,
            plain(gpu["product"] or UNKNOWN),
            gpu["pci_address"] or UNKNOWN,
            number(gpu["numa_node"]),
            _health(gpu),
            number(gpu["temperature_celsius"], " C"),
            number(gpu["power_watts"], " W"),
            number(gpu["utilization_percent"], "%"),
            f"{used} / {total}",
            *usage_cells(gpu),
        )
        for partition in gpu.get("slices", ()):
            health = _health({"healthy": not partition["fault"], "fault": partition["fault"]})
            names = f"{label}:{partition['index']}", plain(f"  {partition['profile']}")
            table.add_row(*names, "", "", health, *[""] * 4, *usage_cells(partition))
    return table


def _health(gpu: dict[str, Any]) -> Text:
    if not gpu["healthy"]:
        return Text(gpu["fault"], "bold red")
    warnings = [verdict["id"] for verdict in gpu.get("verdicts", ())]
    return Text(f"healthy ({warnings[0]})", "yellow") if warnings else Text("healthy", "green")


def _hold_summary(hold: dict[str, Any]) -> str:
    if not hold["protected"]:
        return f"not protected, since {hold['reason']}"
    if hold["holding"]:
        return "protected; kubelet is being held now"
    text = f"protected by a lease on {hold['file']}"
    text += f", since {hold['reason']}" if hold["reason"] else ""
    if hold["last_outcome"]:
        text += f"; kubelet was last held for {hold['last_seconds']:.1f} s ({hold['last_outcome']})"
    return text


def _summary_rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for driver in report["drivers"]:
        name = " ".join(filter(None, (driver["vendor"], driver["version"])))
        yield "Driver", f"{name}: {driver['state']}"
    for resource in report["resources"]:
        connection = "connected" if resource["kubelet_connected"] else "not connected"
        healthy = f"{resource['healthy']} of {resource['total']} healthy"
        shared = "".join(f", {mode}" for mode in resource.get("sharing", ()) if mode != "none")
        shared += f", {resource['leaving']} leaving" if resource.get("leaving") else ""
        yield "Kubelet", f"{resource['name']}: {healthy}{shared}, {connection}"
    if hold := report.get("admission_hold"):
        yield "Restarts", _hold_summary(hold)
    if profile := report.get("profile"):
        yield "Profile", profile
    node = report["node"]
    published = "labels published" if node["labels_published"] else "labels not published"
    published = published if node["enabled"] else "switched off"
    yield "Node", f"{node['name']}: {published}" if node["name"] else published
    address = report["metrics"]["address"]
    scheme = "https://" if report["metrics"].get("tls") else ""
    yield "Metrics", f"{scheme}{address}/metrics" if address else "not served"
    for client in report["metrics"].get("refused", ()):
        requests = counted(client["requests"], "request")
        yield "Refused", f"{client['address']}: {requests}, the last at {client['last']}"
