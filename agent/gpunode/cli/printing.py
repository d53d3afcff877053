"""Prints a command's report, as JSON or as text."""

import json
from collections.abc import Callable
from typing import TypeVar

import click

Report = TypeVar("Report")


def print_report(report: Report, as_json: bool, print_text: Callable[[Report], None]) -> None:
    """Prints the report as JSON if `as_json`, and otherwise through `print_text`."""
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        print_text(report)
