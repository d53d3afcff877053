"""Commands that run and record simulated hosts."""

from pathlib import Path

import click

from gpunode.cli.options import FILE, config_option
from gpunode.config.settings import load_config
from gpunode.util.root import Root


@click.command()
@click.option(
    "--profile", default="h100x8", show_default=True, help="h100x8, mi300x, ..., or a file."
)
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

    from gpunode.sim import capture as recorder
    from gpunode.sim.host import SimulatedHost
    from gpunode.sim.profile import dump_profile
    from gpunode.util.clock import Clock
    from gpunode.vendors.amd.vendor import Amd
    from gpunode.vendors.nvidia.vendor import Nvidia

    is_simulated = load_config(root, config_file).simulate
    host = SimulatedHost(root.directory)
    nvidia, amd = (host.nvidia, host.amd) if is_simulated else (Nvidia(root), Amd(root))
    profile = asyncio.run(recorder.capture(nvidia, Clock(), amd))
    text = dump_profile(recorder.anonymised(profile) if anonymise else profile)
    if output:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    else:
        click.echo(text, nl=False)
