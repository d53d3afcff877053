"""`gpunode node`."""

import json
from functools import partial
from pathlib import Path

import click

from gpunode.cli.options import config_option, dry_run_option, json_option
from gpunode.config.settings import Config
from gpunode.daemon.control.client import ask_agent, is_agent_running
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root


@click.group()
def node() -> None:
    """This host's Kubernetes Node."""


@node.command()
@config_option
@dry_run_option
@json_option
@click.pass_obj
def reset(root: Root, config_file: Path | None, dry_run: bool, as_json: bool) -> int:
    """Remove our labels and conditions, and restore the labels that we replaced."""
    from gpunode.cli.changing import change_host
    from gpunode.cli.machine import load_config_in_force
    from gpunode.node.reset import reset_node

    try:
        config = load_config_in_force(root, config_file)
    except GpunodeError as error:
        if config_file:
            raise
        # A bad file must not stand in the way of removing us.
        click.echo(f"{error}\nGoing on with the defaults.", err=True)
        config = Config()
    if config.node.enabled and not dry_run and _is_labelling(root):
        raise GpunodeError("the agent would put the labels back: run `systemctl stop gpunode`")
    return change_host(root, partial(reset_node, root, config, dry_run), dry_run, as_json)


@node.command()
@config_option
@json_option
@click.pass_obj
def name(root: Root, config_file: Path | None, as_json: bool) -> None:
    """Print the Node's name, by the configuration or by kubelet's credentials."""
    from gpunode.cli.machine import load_config_in_force
    from gpunode.k8s.credentials import load_credentials

    config = load_config_in_force(root, config_file).node
    found = config.name or load_credentials(root, config.kubeconfig).node_name
    click.echo(json.dumps({"name": found}) if as_json else found)


def _is_labelling(root: Root) -> bool:
    return is_agent_running(root) and not ask_agent(root, "status").get("shadow")
