"""Reads amdgpu's RAS error counts and bad pages. A virtual function has few or none."""

import re
from collections import Counter

from gpunode.vendors.amd.sysfs import Directory

KINDS = {"ue": "uncorrect", "ce": "correct", "de": "deferred"}
# These are the hardware blocks, under the names that AMD's exporter gives them.
BLOCKS = (
    *("umc", "sdma", "gfx", "mmhub", "athub", "bif", "hdp", "xgmi_wafl", "df", "smn", "sem"),
    *("mp0", "mp1", "fuse", "mca", "vcn", "jpeg", "ih", "mpio"),
)
PAGE_CODES = {"P": "ras.pages_pending", "F": "ras.pages_failed"}


def read_ras(device: Directory) -> tuple[dict[str, float], dict[str, str | None]]:
    """Returns the error counts as meters, and the health probes by rule code.

    A probe's value describes what is wrong, or is None if it read clean.
    """
    ras = device / "ras"
    files = ras.names()
    counts = {block: ras.properties(file) for file in files if (block := _block_of(file))}
    # During a reset, a block's file has text and no counts. No total or clean probe is reported
    # then.
    is_complete = bool(counts) and all("ue" in values for values in counts.values())
    meters: dict[str, float] = {}
    for key, kind in KINDS.items():
        known = {block: values[key] for block, values in counts.items() if key in values}
        meters |= {f"gpu_ecc_{kind}_{block}": count for block, count in known.items()}
        meters |= {f"gpu_ecc_{kind}_total": sum(known.values())} if known and is_complete else {}

    probes: dict[str, str | None] = {}
    errors = [f"{values['ue']} in {block}" for block, values in counts.items() if values.get("ue")]
    if errors or is_complete:
        probes["ras.uncorrected"] = ", ".join(errors) or None
    if (pages := ras.root.read(f"{ras.path}/gpu_vram_bad_pages")) is not None:
        states = Counter(re.findall(r": ([A-Z])$", pages, re.M))
        probes |= {
            code: str(states[state]) if states[state] else None
            for state, code in PAGE_CODES.items()
        }
    return meters, probes


def _block_of(file: str) -> str | None:
    match = re.fullmatch(r"(\w+)_err_count|aca_(\w+)", file)
    return (match[1] or match[2]).removeprefix("pcie_") if match else None
