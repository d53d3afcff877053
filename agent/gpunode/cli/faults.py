"""`gpunode simulate`: injects faults into a running simulation."""

import click

from gpunode.cli.options import dry_run_option
from gpunode.sim.host import SimulatedHost
from gpunode.sim.named_faults import NAMES, InvalidFaultError, NamedFault
from gpunode.util.root import Root


@click.command()
@click.argument("fault", type=click.Choice(NAMES))
@click.argument("value", required=False)
@click.option("--gpu", type=click.IntRange(min=0), metavar="INDEX", help="Affect only this GPU.")
@dry_run_option
@click.pass_obj
def simulate(root: Root, fault: str, value: str | None, gpu: int | None, dry_run: bool) -> None:
    """Inject a fault into the running simulation, or clear them all."""
    try:
        inject = NamedFault(fault, value, gpu).injector(SimulatedHost(root.directory))
    except InvalidFaultError as error:
        raise click.UsageError(str(error)) from None
    if not dry_run:
        inject()
    target = "the host" if gpu is None else f"GPU {gpu}"
    words = f"{fault} {value}" if value else fault
    click.echo(f"{'would apply' if dry_run else 'applied'} `{words}` to {target}")
