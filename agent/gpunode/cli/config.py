"""The `gpunode config` commands: check, import, reload and schema.

The commands import their readers late, so that other commands do not pay for loading them.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import click

from gpunode.cli import exits
from gpunode.cli.options import FILE, dry_run_option, json_option
from gpunode.config import SCHEMA_FILE
from gpunode.config.settings import DEFAULT_FILE
from gpunode.daemon.control.client import ask_agent
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root


@click.group()
def config() -> None:
    """Check, import or reload the configuration."""


@config.command()
@click.argument("file", type=FILE, required=False)
@json_option
@click.pass_obj
def check(root: Root, file: Path | None, as_json: bool) -> int:
    """Check a config file and list its errors. FILE defaults to /etc/gpunode/config.yaml."""
    from gpunode.cli.machine import load_checked_config

    try:
        settings = load_checked_config(root, file)
    except GpunodeError as error:
        if as_json:
            click.echo(json.dumps({"valid": False, "errors": str(error).splitlines()}, indent=2))
        else:
            click.echo(error, err=True)
        return exits.FAULT

    path = file or root.path(DEFAULT_FILE)
    if as_json:
        report = {"valid": True, "errors": [], "warnings": settings.warnings}
        click.echo(json.dumps({**report, "config": settings.as_document()}, indent=2))
    else:
        _print_warnings(settings.warnings)
        click.echo(f"{path}: {'valid' if path.exists() else 'absent, so the defaults apply'}")
    return exits.OK


@config.command("import")
@click.argument("file", type=FILE)
@click.argument("configmap", type=FILE, required=False)
def import_(file: Path, configmap: Path | None) -> int:
    """Convert the configuration of NVIDIA's device plugin to gpunode's, and print it.

    FILE may be the plugin's config file, its log, a ConfigMap, Helm values or a ClusterPolicy. If
    the Helm values or the ClusterPolicy only name their ConfigMap, save that ConfigMap to a file
    and pass it as CONFIGMAP.
    """
    import yaml

    from gpunode.config.config_file import import_config

    try:
        values, warnings = import_config(file, configmap)
    except GpunodeError as error:
        click.echo(error, err=True)
        return exits.FAULT
    _print_warnings(warnings)
    # The round trip through JSON copies repeated values, so that PyYAML writes no aliases for them.
    plain = json.loads(json.dumps(values))
    click.echo(yaml.safe_dump(plain, sort_keys=False, explicit_start=True), nl=False)
    return exits.OK


@config.command()
@dry_run_option
@json_option
@click.pass_obj
def reload(root: Root, dry_run: bool, as_json: bool) -> int:
    """Make the agent read its config file again. An invalid file changes nothing."""
    outcome = ask_agent(root, "preview-reload" if dry_run else "reload")
    changed = ", ".join(outcome["changed"]) or "nothing"
    text = f"{'would change' if dry_run else 'changed'}: {changed}"
    click.echo(json.dumps(outcome, indent=2) if as_json else text)
    if outcome["restart_needed"]:
        click.echo(
            "A change to `simulate` takes effect only after `systemctl restart gpunode`.", err=True
        )
        return exits.WARNING
    return exits.OK


@config.command()
def schema() -> None:
    """Print the configuration's JSON Schema."""
    click.echo(SCHEMA_FILE.read_text(), nl=False)


def _print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {warning}", err=True)
