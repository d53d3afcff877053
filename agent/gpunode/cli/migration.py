"""`gpunode diff` and `gpunode adopt`, which prepare a migration from another device plugin."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from gpunode.cli import exits
from gpunode.cli.changing import change_host
from gpunode.cli.machine import load_config_in_force
from gpunode.cli.options import config_option, dry_run_option, json_option
from gpunode.daemon.control.client import ask_agent
from gpunode.k8s.client import NodeError, capacities, open_node
from gpunode.migration import labels_and_metrics
from gpunode.migration.adopted_file import write_adopted_file
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.util.text import printable

MAX_LINES_SHOWN = 12


@click.command()
@config_option
@click.option(
    "--metrics",
    "urls",
    multiple=True,
    metavar="URL",
    help="Compare the metric names with those of the old exporter at this URL.",
)
@json_option
@click.pass_obj
def diff(root: Root, config_file: Path | None, urls: Sequence[str], as_json: bool) -> int:
    """Show what would change if the agent replaced the running device plugin. Needs root."""
    report, labels, gaps = _preview(root, config_file)
    report["labels"] = (
        {} if labels is None else labels_and_metrics.compare_labels(labels, report["labels"])
    )
    report["obstacles"] += labels_and_metrics.label_obstacles(report["labels"])
    ours, theirs = labels_and_metrics.series_names(report.pop("metrics")), set()
    for url in urls:
        try:
            theirs |= labels_and_metrics.series_names(labels_and_metrics.scrape(url))
        except GpunodeError as error:
            gaps.append(f"the old exporter's names: {error}")
    report["metrics"] = {"kept": len(theirs & ours), "lost": sorted(theirs - ours)}
    report["gaps"] = gaps
    lines = map(printable, _lines(report, has_metrics=bool(theirs)))
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))
    return exits.FAULT if report["obstacles"] else exits.COULD_NOT_CHECK if gaps else exits.OK


@click.command()
@config_option
@dry_run_option
@json_option
@click.pass_obj
def adopt(root: Root, config_file: Path | None, dry_run: bool, as_json: bool) -> int:
    """Configure the agent to advertise the running plugin's resource names and device IDs."""
    write = partial(
        write_adopted_file,
        root,
        preview=lambda: _preview(root, config_file)[0],
        reload=partial(ask_agent, root, "reload"),
        dry_run=dry_run,
    )
    return change_host(root, write, dry_run, as_json)


def _preview(root: Root, config_file: Path | None) -> tuple[Any, dict[str, str] | None, list[str]]:
    """Returns the agent's report, the Node's labels if readable, and what was not compared."""
    try:
        with open_node(root, load_config_in_force(root, config_file).node) as api:
            node = api.get()
            labels, capacity = node["metadata"].get("labels", {}), capacities(node)
    except NodeError as error:
        return ask_agent(root, "diff"), None, [f"the Node's labels: {error}"]
    return ask_agent(root, "diff", capacity=capacity), labels, []


def _lines(report: dict[str, Any], has_metrics: bool) -> Iterator[str]:
    for resource in report["resources"]:
        yield f"{resource['name']}: {resource['kept']} IDs stay"
        yield from _changes(resource["lost"], resource["added"])
        yield from (f"  ! {device} would take no new pods" for device in resource["withdrawn"])
    for name, example in report["replies"].items():
        yield f"What a new pod gets for {name}, compared with {example['pod']}:"
        yield from _changes(example["lost"], example["added"])
    yield f"Labels: {len(report['labels'])} differ"
    for key, values in report["labels"].items():
        yield from _changes(*([] if value is None else [f"{key}={value}"] for value in values))
    if has_metrics:
        yield f"Metrics: {report['metrics']['kept']} names stay"
        yield from _changes(report["metrics"]["lost"], [])
    yield from (f"Not compared: {gap}" for gap in report["gaps"])
    yield from (f"Warning: {warning}" for warning in report["warnings"])
    yield from (f"Obstacle: {obstacle}" for obstacle in report["obstacles"])
    if report["adoption"] is not None:
        yield "Run `gpunode adopt` to keep the current resource names and device IDs."


def _changes(lost: Sequence[str], added: Sequence[str]) -> Iterator[str]:
    for sign, names in (("-", lost), ("+", added)):
        yield from (f"  {sign} {name}" for name in names[:MAX_LINES_SHOWN])
        if len(names) > MAX_LINES_SHOWN:
            yield f"  {sign} and {len(names) - MAX_LINES_SHOWN} more"
