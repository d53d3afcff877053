"""The part of `gpunode diff` that the command works out itself: labels and metric names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import httpx

from gpunode.util.errors import GpunodeError, describe
from gpunode.vendors.operators.nvidia import NON_DESCRIPTIVE_LABELS

SCRAPE_TIMEOUT = 10
MAX_SCRAPE_BYTES = 16 * 1024 * 1024
# These series describe an exporter's own process, and so are not compared.
IGNORED_SERIES = ("go_", "process_", "promhttp_")


def compare_labels(current: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, Any]:
    """Returns the current value and gpunode's value of each GPU label that differs."""
    domains = {key.partition("/")[0] for key in ours} - {"feature.node.kubernetes.io"}
    theirs = {
        key: value
        for key, value in current.items()
        if key in ours or key.partition("/")[0] in domains
    }
    keys = sorted(key for key in {*theirs, *ours} if not NON_DESCRIPTIVE_LABELS.fullmatch(key))
    return {
        key: [theirs.get(key), ours.get(key)] for key in keys if theirs.get(key) != ours.get(key)
    }


def label_obstacles(changes: Mapping[str, Sequence[str | None]]) -> Iterator[str]:
    """Yields a message if the migration would turn MPS off.

    Device IDs look the same under MPS and time-slicing, so only this label shows it.
    """
    for key, (theirs, ours) in changes.items():
        if key.endswith("sharing-strategy") and theirs == "mps" and ours:
            yield f"{key} would change from mps to {ours}: give the pool `sharing: mps`"


def series_names(text: str) -> set[str]:
    """Returns the metric names in Prometheus's text format."""
    names = re.findall(r"^([a-zA-Z_:][\w:]*)[{ ]", text, re.M | re.A)
    return {name for name in names if not name.startswith(IGNORED_SERIES)}


def scrape(url: str) -> str:
    """Returns the body of a metrics endpoint. Raises GpunodeError."""
    body = bytearray()
    try:
        with httpx.stream("GET", url, timeout=SCRAPE_TIMEOUT, trust_env=False) as response:
            for chunk in response.raise_for_status().iter_bytes():
                if len(body := body + chunk) > MAX_SCRAPE_BYTES:
                    raise GpunodeError(f"{url}: larger than {MAX_SCRAPE_BYTES >> 20} MiB")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise GpunodeError(f"{url}: {describe(error).splitlines()[0]}") from None
    return body.decode(errors="replace")
