"""`gpunode who` for people."""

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
    console, gpus = open_console(), report["gpus"]
    headings = "GPU", "STATE", "BUSY", "MiB", "OWNER", "RESOURCE", "PROCESSES"
    table = Table(*headings, box=None, pad_edge=False)
    for gpu, name in zip(gpus, gpu_names(gpus), strict=True):
        busy = number(gpu["utilization_percent"], "%")
        for claim in gpu["claims"]:
            part = f":{claim['slice']['index']}" if claim["slice"] else ""
            state = Text(claim["state"].value, COLOURS[claim["state"].value])
            table.add_row(name + part, state, busy, *map(plain, _cells(claim)))
        if not gpu["claims"]:
            table.add_row(name, "free", busy)
    console.print(table)

    states = {claim["state"].value for gpu in gpus for claim in gpu["claims"]}
    notes = [text for state, text in ADVICE.items() if state in states]
    if context := [each for gpu in gpus for each in gpu["services"]]:
        notes.append(f"Also open in these services: {_processes(context)}")
    notes += (f"Not checked: {gap}" for gap in report["gaps"])
    if notes:
        console.print()
        console.print(*map(plain, notes), sep="\n")


def _cells(claim: dict[str, Any]) -> tuple[str, ...]:
    sizes = [each["memory_bytes"] for each in claim["processes"] if each["memory_bytes"]]
    containers = f" ({', '.join(claim['containers'])})" if claim["containers"] else ""
    count = f" x{claim['devices']}" if claim["devices"] > 1 else ""
    return (
        mebibytes(sum(sizes) or None),
        (claim["pod"] or claim["unit"]) + containers,
        (claim["resource"] or UNKNOWN) + count,
        _processes(claim["processes"]) or UNKNOWN,
    )


def _processes(processes: list[dict[str, Any]]) -> str:
    return listed(dict.fromkeys(f"{each['name']} ({each['pid']})" for each in processes))
