"""The error counts and bad pages that amdgpu keeps. A virtual function has few or none."""

import re
from collections import Counter

from gpunode.vendors.amd.sysfs import Directory

KINDS = {"ue": "uncorrect", "ce": "correct", "de": "deferred"}
# Under the exporter's names.
BLOCKS = (
    *("umc", "sdma", "gfx", "mmhub", "athub", "bif", "hdp", "xgmi_wafl", "df", "smn", "sem"),
    *("mp0", "mp1", "fuse", "mca", "vcn", "jpeg", "ih", "mpio"),
)
PAGE_CODES = {"P": "ras.pages_pending", "F": "ras.pages_failed"}


def read_ras(device: Directory) -> tuple[dict[str, float], dict[str, str | None]]:
    """Meters, and probes by the codes of the rule table."""
    ras = device / "ras"
    files = ras.names()
    counts = {block: ras.properties(file) for file in files if (block := _block_of(file))}
    # During a reset a block answers with words. A total or a clean bill must then wait.
    is_whole = bool(counts) and all("ue" in each for each in counts.values())
    meters: dict[str, float] = {}
    for key, kind in KINDS.items():
        known = {block: each[key] for block, each in counts.items() if key in each}
        meters |= {f"gpu_ecc_{kind}_{block}": count for block, count in known.items()}
        meters |= {f"gpu_ecc_{kind}_total": sum(known.values())} if known and is_whole else {}

    probes: dict[str, str | None] = {}
    errors = [f"{each['ue']} in {block}" for block, each in counts.items() if each.get("ue")]
    if errors or is_whole:
        probes["ras.uncorrected"] = ", ".join(errors) or None
    if (pages := ras.root.read(f"{ras.path}/gpu_vram_bad_pages")) is not None:
        states = Counter(re.findall(r": ([A-Z])$", pages, re.M))
        probes |= {code: str(states[s]) if states[s] else None for s, code in PAGE_CODES.items()}
    return meters, probes


def _block_of(file: str) -> str | None:
    match = re.fullmatch(r"(\w+)_err_count|aca_(\w+)", file)
    return (match[1] or match[2]).removeprefix("pcie_") if match else None
