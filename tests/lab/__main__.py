"""`python -m lab`: for Molecule, and for working in the lab by hand."""

import os
import signal
import sys

import click

from lab.image import image
from lab.lab import Lab
from lab.support import LabError

suite_option = click.option("--suite", default=os.environ.get("SUITE", "bookworm"))


@click.group()
def lab():
    """A one-node cluster whose node is a Debian VM."""


@lab.command("image")
@suite_option
def build_image(suite):
    """Build the VM's image, unless it is cached."""
    image(suite)


@lab.command()
@suite_option
def up(suite):
    """Start a fresh lab."""
    Lab().up(suite)


@lab.command()
def down():
    """Stop the lab and delete all but its logs."""
    Lab().down()


@lab.command()
@click.argument("name")
def save(name):
    """Save the VM and the cluster as the snapshot NAME."""
    Lab().save(name)


@lab.command()
@click.argument("name")
def restore(name):
    """Return to the snapshot NAME, such as `bare` or `installed`."""
    Lab().restore(name)


@lab.command()
@click.argument("script")
def shell(script):
    """Run SCRIPT as root in the VM."""
    done = Lab().vm.shell(script, check=False)
    click.echo(done.stdout + done.stderr, nl=False)
    sys.exit(done.returncode)


# So that a start that is told to end cleans up as one that fails does.
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    lab()
except LabError as error:
    sys.exit(f"lab: {error}")
