"""`gpunode fleet`: the playbooks' steps on the controller."""

import json
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from gpunode.cli.options import dry_run_option, json_option, spelled
from gpunode.host.changes import Changes

if TYPE_CHECKING:
    from gpunode.fleet.claim import Claim

NODE = spelled(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "a Node's name")
JOB = spelled(r"[a-z]([a-z-]{0,30}[a-z])?", "a job's name, such as upgrade")
timeout_option = click.option(
    "--timeout", type=click.IntRange(0), default=600, metavar="SECONDS", show_default=True
)


@click.group()
def fleet() -> None:
    """The playbooks' steps on the controller, through kubectl."""


def step(function: Callable[..., tuple[Changes, dict[str, Any]] | Changes]) -> click.Command:
    """A command that acts on one node, for one run of a playbook."""

    @click.option("--node", type=NODE, required=True, metavar="NAME")
    @click.option("--job", type=JOB, required=True, metavar="NAME")
    @click.option("--pid", type=click.IntRange(2, 2**31 - 1), required=True, help="The run's.")
    @click.option("--kubectl", default="kubectl", metavar="PROGRAM")
    @click.option("--kubeconfig", required=True, metavar="FILE")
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
        **own: Any,
    ) -> int:
        from gpunode.cli.changing import report_changes
        from gpunode.fleet.claim import Claim
        from gpunode.fleet.cluster import Cluster

        cluster = Cluster([kubectl, f"--kubeconfig={kubeconfig}"], dry_run)
        outcome = function(Claim(cluster, node, job, pid), **own)
        changes, more = outcome if isinstance(outcome, tuple) else (outcome, {})
        return report_changes(changes, dry_run, as_json, **more)

    return fleet.command(function.__name__.replace("_", "-"))(run)


@step
@click.option("--break-lock", is_flag=True, help="Even from a run that may be alive.")
def claim(claim: "Claim", break_lock: bool) -> tuple[Changes, dict[str, Any]]:
    """Keep other runs off the node."""
    return Changes(), {"is_resumed": claim.take(break_lock)}


@step
def cordon(claim: "Claim") -> Changes:
    """Keep new pods off the node."""
    return claim.cordon()


@step
@click.option("--pod", "pods", multiple=True, metavar="NAMESPACE/NAME", help="Only these.")
@click.option("--force", is_flag=True, help="Also pods with no controller, or with local data.")
@timeout_option
def drain(claim: "Claim", pods: tuple[str, ...], force: bool, timeout: int) -> Changes:
    """Cordon the node and evict its pods, within their disruption budgets."""
    from gpunode.fleet.drain import drain

    return drain(claim, pods, force, timeout)


@step
@timeout_option
def switch_off(claim: "Claim", timeout: int) -> tuple[Changes, dict[str, Any]]:
    """Take the old plugin, labeller and exporter off the node."""
    from gpunode.fleet import stack, switches

    urls = [each.metrics_url for each in stack.components(claim.cluster, claim.node)]
    before = {"exporters": [*filter(None, urls)], "was_off": switches.is_off(claim)}
    return switches.switch_off(claim, timeout), before


@step
def switch_on(claim: "Claim") -> Changes:
    """Bring them back."""
    from gpunode.fleet import switches

    return switches.switch_on(claim)


@step
@click.option("--failure", metavar="TEXT", help="Leave the node cordoned, with this reason.")
def finish(claim: "Claim", failure: str | None) -> Changes:
    """Let go of the node, and undo this job's cordon."""
    return claim.finish(failure)


@fleet.command()
@click.option("--kubectl", default="kubectl", metavar="PROGRAM")
@click.option("--kubeconfig", required=True, metavar="FILE")
def networks(kubectl: str, kubeconfig: str) -> None:
    """Print the public addresses of the cluster's nodes and pods as JSON."""
    from gpunode.fleet.cluster import Cluster
    from gpunode.fleet.networks import cluster_networks

    cluster = Cluster([kubectl, f"--kubeconfig={kubeconfig}"], dry_run=True)
    found, warnings = cluster_networks(cluster)
    click.echo(json.dumps({"networks": found, "warnings": warnings}))


@fleet.command()
@click.argument("file", type=click.File("rb"))
def summarise(file: BinaryIO) -> None:
    """Print the fleet report's tables as JSON. FILE has each host's `bundle` or `error`."""
    from gpunode.fleet.summary import summarise
    from gpunode.util.jsonfile import read_json

    click.echo(json.dumps(summarise(read_json(file))))
