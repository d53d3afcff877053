"""`gpunode node`: the commands about this host's Node, most of which the playbooks run."""

import json
from functools import partial
from pathlib import Path

import click

from gpunode.cli.fleet import JOB
from gpunode.cli.options import config_option, dry_run_option, json_option
from gpunode.config.settings import Config
from gpunode.daemon.control.client import ask_agent, is_agent_running
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root


@click.group()
def node() -> None:
    """Name, verify or clean this host's Kubernetes Node."""


@node.command()
@config_option
@dry_run_option
@json_option
@click.pass_obj
def reset(root: Root, config_file: Path | None, dry_run: bool, as_json: bool) -> int:
    """Remove gpunode's labels and conditions, and restore the labels that it replaced."""
    from gpunode.cli.changing import change_host
    from gpunode.cli.machine import load_config_in_force
    from gpunode.node.reset import reset_node

    try:
        config = load_config_in_force(root, config_file)
    except GpunodeError as error:
        if config_file:
            raise
        # An invalid config must not keep gpunode from being removed.
        click.echo(f"{error}\nContinuing with the defaults.", err=True)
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


@node.command()
@click.option("--job", type=JOB, required=True, metavar="NAME")
@click.option("--resumed", is_flag=True, help="Keep the baseline of an unfinished earlier run.")
@dry_run_option
@json_option
@click.pass_obj
def baseline(root: Root, job: str, resumed: bool, dry_run: bool, as_json: bool) -> None:
    """Save the agent's status before a job, for the rollout to verify the node against."""
    from gpunode.fleet.baseline import current_status, save_baseline, saved_baseline

    status = current_status(partial(ask_agent, root, "status"), partial(_has_agent_process, root))
    if not resumed and not dry_run:
        save_baseline(root, job, status)
    before = (resumed and saved_baseline(root, job)) or status
    report = json.dumps({"status": status, "baseline": before})
    click.echo(report if as_json else before.get("summary", "the agent is not running"))


@node.command()
@click.option(
    "--expected-gpus",
    type=click.IntRange(0),
    default=1,
    metavar="N",
    help="Require this many healthy GPUs.",
)
@click.option(
    "--may-be-empty", multiple=True, metavar="RESOURCE", help="Accept no healthy device of this."
)
@click.option("--allow-shadow", is_flag=True, help="Accept an agent that is in shadow mode.")
@click.option("--no-cluster", is_flag=True, help="Do not check kubelet and the Node.")
@click.option(
    "--timeout", type=click.IntRange(0), default=120, metavar="SECONDS", show_default=True
)
@json_option
@click.pass_obj
def verify(
    root: Root,
    expected_gpus: int,
    may_be_empty: tuple[str, ...],
    allow_shadow: bool,
    no_cluster: bool,
    timeout: int,
    as_json: bool,
) -> None:
    """Wait until kubelet and the Node show what the agent advertises, and scrape the metrics."""
    from gpunode.fleet.verification import Expectation, scrape_metrics, wait_until_met

    expectation = Expectation(expected_gpus, may_be_empty, allow_shadow, not no_cluster)
    status = wait_until_met(expectation, partial(ask_agent, root, "status"), timeout)
    scrape_metrics(status)
    click.echo(json.dumps(status, indent=2) if as_json else status["summary"])


def _has_agent_process(root: Root) -> bool:
    """Whether an agent runs. Only systemd knows of one that has no lock or socket yet."""
    from gpunode.host.systemd import properties

    if is_agent_running(root):
        return True
    return properties(root, "gpunode.service", "MainPID").get("MainPID", "0") != "0"


def _is_labelling(root: Root) -> bool:
    return is_agent_running(root) and not ask_agent(root, "status").get("shadow")
