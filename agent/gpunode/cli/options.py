"""Options that several commands take."""

import re
from collections.abc import Callable
from pathlib import Path

import click

FILE = click.Path(path_type=Path, readable=False)


def text_matching(pattern: str, example: str) -> Callable[[str], str]:
    """Returns an option type that accepts only text that matches the pattern.

    Such text is safe to put in a file or a command. `example` describes it in the error message.
    """

    def validate(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise click.BadParameter(f"{value!r} is not {example}")
        return value

    return validate


config_option = click.option(
    "--config",
    "config_file",
    type=FILE,
    metavar="FILE",
    help="Read this file instead of /etc/gpunode/config.yaml.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Show what would change, without changing it."
)
download_only_option = click.option(
    "--download-only", is_flag=True, help="Download the packages without installing them."
)
# A name may not end in + or -, which apt would read as a request to install or remove it.
PACKAGE = text_matching(r"[a-z0-9][a-z0-9+.-]*[a-z0-9]", "a package's name, without a version")
