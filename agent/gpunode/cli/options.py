"""Options that several commands take."""

from pathlib import Path

import click

FILE = click.Path(path_type=Path, readable=False)

config_option = click.option(
    "--config",
    "config_file",
    type=FILE,
    metavar="FILE",
    help="Read this file, not /etc/gpunode/config.yaml.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Say what would change.")
