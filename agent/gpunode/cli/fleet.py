"""`gpunode fleet`: single steps of a rollout, and what the playbooks ask of the cluster."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any, BinaryIO

import click

from gpunode.cli.options import dry_run_option, json_option, text_matching
from gpunode.host.changes import Changes
from gpunode.k8s.node_lock import NODE_NAME, NodeLock

NODE = text_matching(NODE_NAME, "a Node's name")
JOB = text_matching(r"[a-z]([a-z-]{0,30}[a-z])?", "a rollout's name, such as upgrade")
kubectl_option = click.option("--kubectl", default="kubectl", metavar="PROGRAM")
kubeconfig_option = click.option("--kubeconfig", required=True, metavar="FILE")
timeout_option = click.option(
    "--timeout", type=click.IntRange(0), default=600, metavar="SECONDS", show_default=True
)
# What a step has changed, with any further keys for its JSON.
Outcome = Changes | tuple[Changes, dict[str, Any]]


@click.group()
def fleet() -> None:
    """Act on the cluster through kubectl, as the playbooks do."""


def step(function: Callable[..., Outcome]) -> click.Command:
    """Makes a command of a function that acts on one node under its lock."""

    @click.option("--node", type=NODE, required=True, metavar="NAME")
    @click.option("--job", type=JOB, required=True, metavar="NAME")
    @click.option(
        "--pid",
        type=click.IntRange(2, 2**31 - 1),
        required=True,
        help="The process that owns the lock for the whole run.",
    )
    @kubectl_option
    @kubeconfig_option
    @dry_run_option
    @json_option
    @wraps(function)
    def run(
        node: str,
        job: str,
        pid: int,
        kubectl: str,
        kubeconfig: str,
        dry_run: bool,
        as_json: bool,
        **options: Any,
    ) -> int:
        from gpunode.cli.changing import report_changes
        from gpunode.k8s.kubectl_api import KubectlApi

        lock = NodeLock(KubectlApi(kubectl, kubeconfig, dry_run), node, job, pid)
        outcome = function(lock, **options)
        changes, more = outcome if isinstance(outcome, tuple) else (outcome, {})
        return report_changes(changes, dry_run, as_json, **more)

    return fleet.command(function.__name__.replace("_", "-"))(run)


@step
@click.option("--break-lock", is_flag=True, help="Take it even from a run that may be alive.")
def claim(lock: NodeLock, break_lock: bool) -> Outcome:
    """Take the node's lock, which keeps other runs off it."""
    return Changes(), {"is_resumed": lock.acquire(break_lock)}


@step
def cordon(lock: NodeLock) -> Outcome:
    """Keep new pods off the node."""
    return lock.cordon()


@step
@click.option("--pod", "pods", multiple=True, metavar="NAMESPACE/NAME", help="Evict only these.")
@click.option("--force", is_flag=True, help="Also evict pods with local data or no controller.")
@timeout_option
def drain(lock: NodeLock, pods: tuple[str, ...], force: bool, timeout: int) -> Outcome:
    """Cordon the node and evict its pods, within their disruption budgets."""
    from gpunode.k8s.drain import drain

    return drain(lock, pods, force, timeout)


@step
@timeout_option
def switch_off(lock: NodeLock, timeout: int) -> Outcome:
    """Take the old plugin, labeller and exporter off the node."""
    from gpunode.fleet import operands

    before = operands.describe_stack(lock)
    return operands.switch_off(lock, timeout), before


@step
def switch_on(lock: NodeLock) -> Outcome:
    """Bring the old plugin, labeller and exporter back to the node."""
    from gpunode.fleet import operands

    return operands.switch_on(lock)


@step
@click.option("--failure", metavar="TEXT", help="Leave the node cordoned, with this reason.")
def finish(lock: NodeLock, failure: str | None) -> Outcome:
    """Release the node's lock, and undo this rollout's cordon."""
    return lock.release(failure)


@fleet.command()
@kubectl_option
@kubeconfig_option
def networks(kubectl: str, kubeconfig: str) -> None:
    """Print the public addresses of the cluster's nodes and pods as JSON."""
    from gpunode.fleet.networks import cluster_networks
    from gpunode.k8s.kubectl_api import KubectlApi

    found, warnings = cluster_networks(KubectlApi(kubectl, kubeconfig))
    click.echo(json.dumps({"networks": found, "warnings": warnings}))


@fleet.command()
@kubectl_option
@kubeconfig_option
def daemonsets(kubectl: str, kubeconfig: str) -> None:
    """Print what `doctor --daemonsets` needs of the cluster's DaemonSets, as JSON."""
    from gpunode.fleet.stack import daemonset_placements
    from gpunode.k8s.kubectl_api import KubectlApi

    click.echo(json.dumps({"items": [*daemonset_placements(KubectlApi(kubectl, kubeconfig))]}))


@fleet.command()
@click.argument("file", type=click.File("rb"))
def summarise(file: BinaryIO) -> None:
    """Print the fleet report's tables as JSON. FILE has each host's `bundle` or `error`."""
    from gpunode.fleet.summary import summarise
    from gpunode.util.jsonfile import read_json

    click.echo(json.dumps(summarise(read_json(file))))
