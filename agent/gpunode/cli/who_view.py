"""The text output of `gpunode who`."""

from typing import Any

from rich.table import Table
from rich.text import Text

from gpunode.cli.terminal import UNKNOWN, gpu_names, mebibytes, number, open_console, plain
from gpunode.util.text import listed

COLOURS = {"busy": "green", "idle": "yellow", "unallocated": "bold red", "orphaned": "bold red"}
ADVICE = {
    "unallocated": "unallocated: in use with no allocation, so kubelet may give the GPU to a pod.",
    "orphaned": "orphaned: the process has outlived its pod. End it, or reboot if it will not end.",
}


def print_who(report: dict[str, Any]) -> None:
    """Prints a row for each owner of each GPU, and then notes on what needs attention."""
    console, gpus = open_console(), report["gpus"]
    headings = "GPU", "STATE", "BUSY", "MiB", "OWNER", "RESOURCE", "PROCESSES"
    table = Table(*headings, box=None, pad_edge=False)
    for gpu, name in zip(gpus, gpu_names(gpus), strict=True):
        busy = number(gpu["utilization_percent"], "%")
        for usage in gpu["claims"]:
            partition = f":{usage['slice']['index']}" if usage["slice"] else ""
            state = Text(usage["state"].value, COLOURS[usage["state"].value])
            table.add_row(name + partition, state, busy, *map(plain, _cells(usage)))
        if not gpu["claims"]:
            table.add_row(name, "free", busy)
    console.print(table)

    states = {usage["state"].value for gpu in gpus for usage in gpu["claims"]}
    notes = [text for state, text in ADVICE.items() if state in states]
    if services := [process for gpu in gpus for process in gpu["services"]]:
        notes.append(f"Also open in these services: {_processes(services)}")
    notes += (f"Not checked: {gap}" for gap in report["gaps"])
    if notes:
        console.print()
        console.print(*map(plain, notes), sep="\n")


def _cells(usage: dict[str, Any]) -> tuple[str, ...]:
    sizes = [process["memory_bytes"] for process in usage["processes"] if process["memory_bytes"]]
    containers = f" ({', '.join(usage['containers'])})" if usage["containers"] else ""
    count = f" x{usage['devices']}" if usage["devices"] > 1 else ""
    return (
        mebibytes(sum(sizes) or None),
        (usage["pod"] or usage["unit"]) + containers,
        (usage["resource"] or UNKNOWN) + count,
        _processes(usage["processes"]) or UNKNOWN,
    )


def _processes(processes: list[dict[str, Any]]) -> str:
    return listed(dict.fromkeys(f"{process['name']} ({process['pid']})" for process in processes))
