"""Builds the report and writes the output directory, with UUIDs and serial numbers masked."""

import json
import os
import platform
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpunode import __version__
from gpunode.gpucheck.build import build_id
from gpunode.gpucheck.run import CAPTURE_FILE, CheckRun
from gpunode.gpucheck.target import Target
from gpunode.util.text import timestamp
from gpunode.vendors.nvidia.crosscheck.masking import Masker
from gpunode.vendors.nvidia.crosscheck.results import (
    CheckState,
    Group,
    overall_state,
    unchecked_groups,
)

FORMAT = 1
RAW_DIRECTORY = "raw"


def write_files(
    directory: Path, run: CheckRun, target: Target, started_at: float
) -> dict[str, Any]:
    """Writes report.json, the capture and the raw outputs, and returns the report."""
    masker = Masker(run.evidence.values())
    text = masker.mask(json.dumps(_describe(run, target, started_at), indent=2, default=str))
    files = {f"{RAW_DIRECTORY}/{name}": masker.mask(raw) for name, raw in run.evidence.items()}
    files |= {"report.json": text} | ({CAPTURE_FILE: run.capture} if run.capture else {})
    for name, content in files.items():
        write_new(directory / name, content)
    report: dict[str, Any] = json.loads(text)
    return report


def write_new(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("x", encoding="utf-8", errors="replace") as file:
        file.write(text.rstrip("\n") + "\n")


def _describe(run: CheckRun, target: Target, started_at: float) -> dict[str, Any]:
    counts = Counter((result.group, result.state) for result in run.results)
    results = sorted(run.results, key=lambda result: list(Group).index(result.group))
    return {
        "format": FORMAT,
        "version": __version__,
        "build": build_id(),
        "time": timestamp(started_at),
        "state": overall_state(run.results),
        "simulated": target.is_simulated,
        "host": {
            "kernel": platform.release(),
            "architecture": platform.machine(),
            "python": platform.python_version(),
            "uid": os.geteuid(),
            "driver_version": run.report.driver_version,
            "gpus": [gpu.identity.name for gpu in run.report.gpus if gpu.identity],
            "libraries_outside_ld_cache": target.uncached_directory(),
        },
        "unchecked": unchecked_groups(run.results),
        "counts": {g.value: {s.value: counts[g, s] for s in CheckState} for g in Group},
        "checks": [asdict(result) for result in results],
    }
