"""Commands that run, record and break simulated hosts."""

from dataclasses import replace
from pathlib import Path

import click

from gpunode.base.errors import GpunodeError
from gpunode.base.root import Root
from gpunode.cli.options import FILE, config_option, dry_run_option
from gpunode.config.settings import load_config

CALL_EFFECTS = {"lost": "GPU_IS_LOST", "error": "UNKNOWN", "hang": "hang", "crash": "crash"}


@click.command()
@click.option("--profile", default="h100x8", show_default=True, help="h100x8, t4, or a file.")
def demo(profile: str) -> None:
    """Watch the agent serve a simulated host. Needs no root, GPU or cluster."""
    import asyncio

    from gpunode.cli.demo import run_demo

    asyncio.run(run_demo(str(Path(profile).resolve()) if Path(profile).is_file() else profile))


@click.command()
@config_option
@click.option("--output", "-o", type=FILE, metavar="FILE", help="Write to this new file.")
@click.option("--anonymise", is_flag=True, help="Replace UUIDs and serial numbers.")
@click.pass_obj
def capture(root: Root, config_file: Path | None, output: Path | None, anonymise: bool) -> None:
    """Record this host's GPUs as a simulator profile."""
    import asyncio

    from gpunode.base.clock import Clock
    from gpunode.hardware.nvidia.vendor import Nvidia
    from gpunode.sim import capture as recorder
    from gpunode.sim.host import SimulatedHost
    from gpunode.sim.profile import dump_profile

    is_simulated = load_config(root, config_file).simulate
    nvidia = SimulatedHost(root.directory).nvidia if is_simulated else Nvidia(root)
    profile = asyncio.run(recorder.capture(nvidia, Clock()))
    text = dump_profile(recorder.anonymised(profile) if anonymise else profile)
    if output:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    else:
        click.echo(text, nl=False)


@click.command()
@click.argument("fault", type=click.Choice([*CALL_EFFECTS, "no-driver", "clear"]))
@click.option("--gpu", type=click.IntRange(min=0), metavar="INDEX", help="Only this GPU.")
@dry_run_option
@click.pass_obj
def simulate(root: Root, fault: str, gpu: int | None, dry_run: bool) -> None:
    """Inject a fault into the running simulation, or clear them all."""
    from gpunode.sim.faults import CallFault, Faults
    from gpunode.sim.host import SimulatedHost
    from gpunode.sim.tree import STATE_DIRECTORY

    if gpu is not None and fault not in CALL_EFFECTS:
        raise click.UsageError(f"{fault} concerns the whole host, so it takes no --gpu")
    if not root.exists(STATE_DIRECTORY):
        raise GpunodeError("no simulation runs here: set `simulate` in the configuration")
    host = SimulatedHost(root.directory)
    if gpu is not None and gpu >= len(host.profile.gpus):
        raise click.UsageError(f"the last simulated GPU is {len(host.profile.gpus) - 1}")

    if fault == "clear":
        faults = Faults()
    elif fault == "no-driver":
        faults = replace(host.faults, module_loaded=False, library_installed=False)
    else:
        call = CallFault(CALL_EFFECTS[fault], "nvmlDevice*", gpu)
        faults = replace(host.faults, calls=(call, *host.faults.calls))
    if not dry_run:
        host.inject(faults)
    target = "the host" if gpu is None else f"GPU {gpu}"
    click.echo(f"{'would apply' if dry_run else 'applied'} `{fault}` to {target}")
