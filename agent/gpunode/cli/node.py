"""`gpunode node`."""

from functools import partial
from pathlib import Path

import click

from gpunode.base.errors import GpunodeError
from gpunode.base.root import Root
from gpunode.cli.options import config_option, dry_run_option, json_option
from gpunode.config.settings import Config, load_config
from gpunode.daemon.client import is_agent_running


@click.group()
def node() -> None:
    """Change this host's Kubernetes Node."""


@node.command()
@config_option
@dry_run_option
@json_option
@click.pass_obj
def reset(root: Root, config_file: Path | None, dry_run: bool, as_json: bool) -> int:
    """Remove our labels and conditions, and restore the labels that we replaced."""
    from gpunode.cli.changing import change_host
    from gpunode.node.reset import reset_node

    try:
        config = load_config(root, config_file)
    except GpunodeError as error:
        if config_file:
            raise
        # A bad file must not stand in the way of removing us.
        click.echo(f"{error}\nGoing on with the defaults.", err=True)
        config = Config()
    if config.node.enabled and not dry_run and is_agent_running(root):
        raise GpunodeError("the agent would put the labels back: run `systemctl stop gpunode`")
    return change_host(root, partial(reset_node, root, config, dry_run), dry_run, as_json)
