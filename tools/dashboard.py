"""Prints dashboard.json, for Grafana."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

Panel = dict[str, Any]
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
HOSTS = 'instance=~"$instance"'
WIDTH = 24
PER_GPU = "{{instance}} {{vendor}} {{gpu}}"


def of(name: str, *matchers: str) -> str:
    return f"gpunode_{name}{{{', '.join([HOSTS, *matchers])}}}"


def panel(kind: str, title: str, queries: dict[str, str], unit: str, **options: Any) -> Panel:
    """`queries` has each expression by its legend."""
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
    """With these labels as its columns, and the value too if that has a heading."""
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


def spread(title: str, name: str, *labels: str) -> Panel:
    legend = " ".join(f"{{{{{label}}}}}" for label in labels)
    return bars(title, {legend: f"count by ({', '.join(labels)}) ({of(name)})"})


STAGES = {
    "Expected": "gpus_expected",
    "On the bus": "gpus_on_bus",
    "Healthy": "gpus_healthy",
    "Allocatable": "gpus_allocatable",
    "Allocated": "gpus_allocated",
}
FUNNEL = {stage: f"sum({of(name)})" for stage, name in STAGES.items()}
FUNNEL["Busy"] = f"sum({of('gpu_utilization_ratio')} > bool 0)"
# A GPU that does not say how busy it is, as under MIG, still shows its pods.
LOAD_OF_PODS = (
    f"{of('gpu_allocation')} * 0 + on (instance, uuid) group_left () {of('gpu_utilization_ratio')}"
    f" or {of('gpu_allocation')} * NaN"
)
ADMISSIONS = f"rate({of('admission_duration_seconds_bucket')}[$__rate_interval])"

SECTIONS = {
    "Capacity": [[bars("GPUs now", FUNNEL), graph("GPUs over time", FUNNEL)]],
    "Needing action": [
        [
            table(
                "GPUs",
                of("gpu_health", 'state!="healthy"'),
                "instance vendor gpu state reason action blame uuid",
            )
        ],
        [
            table(
                "Problems of the agent", of("problem", 'severity!="note"'), "instance severity id"
            ),
            table(
                "Findings of the doctor",
                of("doctor_finding", 'severity!="note"'),
                "instance severity id",
            ),
            table("Xids and other events", of("gpu_events_total"), "instance gpu code", "count"),
        ],
    ],
    "Versions": [
        [
            spread("Hosts by driver", "driver_info", "vendor", "version"),
            spread("Hosts by kernel", "host_info", "kernel"),
            spread("Hosts by agent", "build_info", "version"),
            spread("GPUs by product", "gpu_info", "product"),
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
            graph("Busy", {PER_GPU: of("gpu_utilization_ratio")}, "percentunit"),
            graph("Memory in use", {PER_GPU: of("gpu_memory_used_bytes")}, "bytes"),
        ],
        [
            graph("Power", {PER_GPU: of("gpu_power_watts")}, "watt"),
            graph("Temperature", {PER_GPU: of("gpu_temperature_celsius")}, "celsius"),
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
                {"{{limit}}": f"max by (limit) ({of('limit_used')} / {of('limit_size')})"},
                "percentunit",
            ),
        ]
    ],
}


def laid_out(sections: dict[str, list[list[Panel]]], height: int = 8) -> Iterator[Panel]:
    top = 0
    for title, rows in sections.items():
        yield {"type": "row", "title": title, "gridPos": {"x": 0, "y": top, "w": WIDTH, "h": 1}}
        top += 1
        for row in rows:
            width = WIDTH // len(row)
            for position, each in enumerate(row):
                yield each | {"gridPos": {"x": position * width, "y": top, "w": width, "h": height}}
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
panels = [each | {"id": number} for number, each in enumerate(laid_out(SECTIONS), 1)]
print(json.dumps(DASHBOARD | {"panels": panels}, indent=1))
