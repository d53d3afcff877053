"""The `gpunode demo` and `gpunode capture` commands."""

from pathlib import Path

import click

from gpunode.cli.options import FILE, config_option
from gpunode.config.settings import load_config
from gpunode.util.root import Root


@click.command()
@click.option(
    "--profile", default="h100x8", show_default=True, help="A built-in simulator profile or a file."
)
def demo(profile: str) -> None:
    """Run the agent on a simulated host. Needs no root, GPU or cluster."""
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

    from gpunode.gpucheck.target import Target
    from gpunode.sim import capture as recorder
    from gpunode.sim.profile import dump_profile
    from gpunode.util.clock import Clock

    target = Target(root.directory, is_simulated=bool(load_config(root, config_file).simulate))
    profile = asyncio.run(recorder.capture(target.nvidia, Clock(), target.amd))
    text = dump_profile(recorder.anonymised(profile) if anonymise else profile)
    if output:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    else:
        click.echo(text, nl=False)
