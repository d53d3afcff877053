"""The Grafana dashboard, from which monitoring/dashboard.json is generated."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

Panel = dict[str, Any]
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
HOSTS = 'instance=~"$instance"'
WIDTH = 24
PER_GPU = "{{instance}} {{vendor}} {{gpu}}"


def series(name: str, *matchers: str) -> str:
    """Returns a selector for one of gpunode's series, on the hosts that the viewer has chosen."""
    return f"gpunode_{name}{{{', '.join([HOSTS, *matchers])}}}"


def panel(kind: str, title: str, queries: dict[str, str], unit: str, **options: Any) -> Panel:
    """Returns a panel. `queries` maps each legend to its PromQL expression."""
    is_instant = kind != "timeseries"
    targets = [
        {
            "refId": chr(ord("A") + position),
            "expr": expression,
            "legendFormat": legend,
            "instant": is_instant,
            "range": not is_instant,
            "format": "table" if kind == "table" else "time_series",
        }
        for position, (legend, expression) in enumerate(queries.items())
    ]
    defaults = {"unit": unit, "min": 0, "color": {"mode": "palette-classic"}}
    return {
        "type": kind,
        "title": title,
        "datasource": SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": options,
    }


def bars(title: str, queries: dict[str, str]) -> Panel:
    last = {"calcs": ["lastNotNull"]}
    options = {"orientation": "horizontal", "displayMode": "basic", "reduceOptions": last}
    return panel("bargauge", title, queries, "none", **options)


def graph(title: str, queries: dict[str, str], unit: str = "none") -> Panel:
    return panel("timeseries", title, queries, unit)


def table(title: str, query: str, columns: str, value: str = "", unit: str = "none") -> Panel:
    """Returns a table with a column for each label in `columns`.

    If `value` is given, the query's value gets a column too, with that heading.
    """
    names = columns.split()
    layout = {
        "excludeByName": {"Time": True, "Value": not value},
        "indexByName": {name: position for position, name in enumerate([*names, "Value"])},
        "renameByName": {"Value": value},
    }
    result = panel("table", title, {"": f"max by ({', '.join(names)}) ({query})"}, unit)
    result["fieldConfig"]["overrides"] = [
        {
            "matcher": {"id": "byRegexp", "options": f"^({'|'.join(names)})$"},
            "properties": [{"id": "unit", "value": "string"}],
        }
    ]
    return result | {"transformations": [{"id": "organize", "options": layout}]}


def counts_by(title: str, name: str, *labels: str) -> Panel:
    """Returns a bar chart of how many series have each combination of the labels."""
    legend = " ".join(f"{{{{{label}}}}}" for label in labels)
    return bars(title, {legend: f"count by ({', '.join(labels)}) ({series(name)})"})


STAGES = {
    "Expected": "gpus_expected",
    "On the bus": "gpus_on_bus",
    "Healthy": "gpus_healthy",
    "Allocatable": "gpus_allocatable",
    "Allocated": "gpus_allocated",
}
FUNNEL = {stage: f"sum({series(name)})" for stage, name in STAGES.items()}
FUNNEL["Busy"] = f"sum({series('gpu_utilization_ratio')} > bool 0)"
# The second half keeps the pods of a GPU that reports no load, as happens under MIG.
LOAD_OF_PODS = (
    f"{series('gpu_allocation')} * 0 + on (instance, uuid) group_left ()"
    f" {series('gpu_utilization_ratio')} or {series('gpu_allocation')} * NaN"
)
ADMISSIONS = f"rate({series('admission_duration_seconds_bucket')}[$__rate_interval])"

SECTIONS = {
    "Capacity": [[bars("GPUs now", FUNNEL), graph("GPUs over time", FUNNEL)]],
    "Needing action": [
        [
            table(
                "GPUs",
                series("gpu_health", 'state!="healthy"'),
                "instance vendor gpu state reason action blame uuid",
            )
        ],
        [
            table(
                "Problems of the agent",
                series("problem", 'severity!="note"'),
                "instance severity id",
            ),
            table(
                "Findings of the doctor",
                series("doctor_finding", 'severity!="note"'),
                "instance severity id",
            ),
            table(
                "Xids and other events", series("gpu_events_total"), "instance gpu code", "count"
            ),
        ],
    ],
    "Versions": [
        [
            counts_by("Hosts by driver", "driver_info", "vendor", "version"),
            counts_by("Hosts by kernel", "host_info", "kernel"),
            counts_by("Hosts by agent", "build_info", "version"),
            counts_by("GPUs by product", "gpu_info", "product"),
        ]
    ],
    "Load": [
        [
            table(
                "Pods, and how busy their GPUs are",
                LOAD_OF_PODS,
                "instance vendor gpu slice namespace pod container resource",
                "busy",
                "percentunit",
            )
        ],
        [
            graph("Busy", {PER_GPU: series("gpu_utilization_ratio")}, "percentunit"),
            graph("Memory in use", {PER_GPU: series("gpu_memory_used_bytes")}, "bytes"),
        ],
        [
            graph("Power", {PER_GPU: series("gpu_power_watts")}, "watt"),
            graph("Temperature", {PER_GPU: series("gpu_temperature_celsius")}, "celsius"),
        ],
    ],
    "Agent": [
        [
            graph(
                "Admission, 99th percentile",
                {"{{call}}": f"histogram_quantile(0.99, sum by (call, le) ({ADMISSIONS}))"},
                "s",
            ),
            graph(
                "Limits, on the host nearest to each",
                {"{{limit}}": f"max by (limit) ({series('limit_used')} / {series('limit_size')})"},
                "percentunit",
            ),
        ]
    ],
}


def laid_out(sections: dict[str, list[list[Panel]]], height: int = 8) -> Iterator[Panel]:
    """Yields a heading row for each section, and its panels with their positions on the grid."""
    top = 0
    for title, rows in sections.items():
        yield {"type": "row", "title": title, "gridPos": {"x": 0, "y": top, "w": WIDTH, "h": 1}}
        top += 1
        for row in rows:
            width = WIDTH // len(row)
            for column, cell in enumerate(row):
                yield cell | {"gridPos": {"x": column * width, "y": top, "w": width, "h": height}}
            top += height


VARIABLES: Sequence[Panel] = [
    {"type": "datasource", "name": "datasource", "label": "Prometheus", "query": "prometheus"},
    {
        "type": "query",
        "name": "instance",
        "label": "Host",
        "datasource": SOURCE,
        "query": "label_values(gpunode_build_info, instance)",
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    },
]
DASHBOARD = {
    "uid": "gpunode",
    "title": "GPU nodes",
    "tags": ["gpunode"],
    "schemaVersion": 39,
    "refresh": "1m",
    "time": {"from": "now-6h", "to": "now"},
    "templating": {"list": VARIABLES},
}


def as_json() -> str:
    panels = [placed | {"id": number} for number, placed in enumerate(laid_out(SECTIONS), 1)]
    return json.dumps(DASHBOARD | {"panels": panels}, indent=1) + "\n"
