"""Formats series in Prometheus's text format.

prometheus_client's formatter is not used, because it would add `_total` to the names of DCGM's
counters, and would escape a GPU's labels again for each of its series at each scrape.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate

from gpunode.exporter.catalogue import CATALOGUE
from gpunode.model import Durations, Metric, Samples
from gpunode.model.metrics import DURATION_BOUNDS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SPECIAL_NUMBERS = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}


def series_text(groups: Iterable[Samples]) -> bytes:
    """Returns the series grouped by metric, as the format requires. None values are left out."""
    families: dict[str, list[str]] = {}
    for group in groups:
        labels = _labels(tuple(group.labels.items()))
        for metric, value in group.values:
            if value is not None:
                if metric.name not in families:
                    families[metric.name] = [_heading(metric)]
                families[metric.name].append(f"{metric.name}{labels} {_number(value)}\n")
    return _encode(map("".join, families.values()))


def histogram_text(metric: Metric, by_labels: Mapping[tuple[str, str], Durations]) -> bytes:
    """Returns one histogram for each combination of label values."""
    lines = [_heading(metric)] if by_labels else []
    bounds = [*map(_number, DURATION_BOUNDS), "+Inf"]
    for label_values, durations in by_labels.items():
        pairs = tuple(zip(CATALOGUE[metric], label_values, strict=True))
        for bound, count in zip(bounds, accumulate(durations.counts), strict=True):
            lines.append(
                f"{metric.name}_bucket{_labels((*pairs, ('le', bound)))} {_number(count)}\n"
            )
        totals = {"count": sum(durations.counts), "sum": durations.total_seconds}
        for suffix, total in totals.items():
            lines.append(f"{metric.name}_{suffix}{_labels(pairs)} {_number(total)}\n")
    return _encode(lines)


def _heading(metric: Metric) -> str:
    return f"# HELP {metric.name} {_escape(metric.help)}\n# TYPE {metric.name} {metric.kind}\n"


@lru_cache(maxsize=4096)
def _labels(pairs: tuple[tuple[str, str], ...]) -> str:
    """Returns the labels sorted and in braces. An empty label is the same as none to Prometheus."""
    escaped = ((name, _escape(value).replace('"', r"\"")) for name, value in sorted(pairs) if value)
    text = ",".join(f'{name}="{value}"' for name, value in escaped)
    return f"{{{text}}}" if text else ""


# The cache is small, because counters and ages fill it with values that never come again.
@lru_cache(maxsize=1024)
def _number(value: float) -> str:
    text = repr(float(value))
    return SPECIAL_NUMBERS.get(text, text)


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def _encode(lines: Iterable[str]) -> bytes:
    # A label may hold bytes that were not UTF-8, and those must not fail the whole scrape.
    return "".join(lines).encode(errors="replace")
