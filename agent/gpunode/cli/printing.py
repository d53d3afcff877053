"""Prints a command's report, as JSON or as text."""

import json
from collections.abc import Callable
from typing import Any

import click


def print_report(
    report: dict[str, Any], as_json: bool, print_text: Callable[[dict[str, Any]], None]
) -> None:
    """Prints the report as JSON if `as_json`, and otherwise through `print_text`."""
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        print_text(report)
