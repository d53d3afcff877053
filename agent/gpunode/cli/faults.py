"""`gpunode simulate`: injects faults into a running simulation."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import click

from gpunode.cli.options import dry_run_option
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

if TYPE_CHECKING:
    from gpunode.sim.faults import Faults
    from gpunode.sim.host import SimulatedHost

CALL_EFFECTS = {
    "lost": "GPU_IS_LOST",
    "error": "UNKNOWN",
    "hang": "hang",
    "spin": "spin",
    "crash": "crash",
}
AMDGPU_LINES = {
    "ring-timeout": "ring comp_1.0.0 timeout, signaled seq=1, emitted seq=2",
    "reset-failed": "GPU reset(1) failed",
}
GPU_FAULTS = (*AMDGPU_LINES, "xid", "pcie-error", "unlisted", "removed", "replaced", "job")
HOST_FAULTS = ("sxid", "mismatch", "no-driver", "clear")
VALUES = {"xid": "a number", "sxid": "a number", "set": "NAME=VALUE", "job": "a process ID"}


@click.command()
@click.argument("fault", type=click.Choice([*CALL_EFFECTS, "set", *GPU_FAULTS, *HOST_FAULTS]))
@click.argument("value", required=False)
@click.option("--gpu", type=click.IntRange(min=0), metavar="INDEX", help="Affect only this GPU.")
@dry_run_option
@click.pass_obj
def simulate(root: Root, fault: str, value: str | None, gpu: int | None, dry_run: bool) -> None:
    """Inject a fault into the running simulation, or clear them all."""
    from gpunode.sim.host import SimulatedHost

    if gpu is not None and fault in HOST_FAULTS:
        raise click.UsageError(f"{fault} affects the whole host, so it takes no --gpu")
    if gpu is None and fault in GPU_FAULTS:
        raise click.UsageError(f"{fault} needs --gpu")
    if (value is None) == (fault in VALUES):
        raise click.UsageError(f"{fault} takes {VALUES.get(fault, 'no value')}")
    host = SimulatedHost(root.directory)
    if not host.is_installed:
        raise GpunodeError("no simulation runs here: set `simulate` in the config file")
    profile = host.profile
    if gpu is not None and gpu >= len(profile.pci_devices):
        raise click.UsageError(f"--gpu must be between 0 and {len(profile.pci_devices) - 1}")
    is_amd = (gpu or 0) >= len(profile.gpus)
    if fault in (("xid", "sxid", "mismatch", "crash", "spin") if is_amd else AMDGPU_LINES):
        raise click.UsageError(f"{fault} cannot be simulated on this vendor's GPUs")

    inject = _event(host, fault, value or "", gpu or 0)
    if fault == "set" and is_amd:
        inject = partial(host.inject, _with_file(host, value or "", gpu))
    inject = inject or partial(host.inject, _faults(host.faults, fault, value or "", gpu))
    if not dry_run:
        inject()
    target = "the host" if gpu is None else f"GPU {gpu}"
    words = f"{fault} {value}" if value else fault
    click.echo(f"{'would apply' if dry_run else 'applied'} `{words}` to {target}")


def _event(host: "SimulatedHost", fault: str, value: str, gpu: int) -> Callable[[], None] | None:
    if fault in AMDGPU_LINES:
        return partial(host.log_amdgpu, gpu, AMDGPU_LINES[fault])
    if fault == "pcie-error":
        return partial(host.raise_pcie_error, gpu)
    if fault == "xid":
        return partial(host.raise_xid, gpu, _number(fault, value))
    if fault == "sxid":
        return partial(host.raise_sxid, _number(fault, value))
    return None


def _with_file(host: "SimulatedHost", value: str, gpu: int | None) -> "Faults":
    from gpunode.sim.faults import FileChange

    name, _, text = value.partition("=")
    known = sorted({name for card in host.profile.amd.gpus for name in card.files})
    if name not in known and not re.fullmatch("partitions=[1-8]", value):
        raise click.UsageError(f"set takes partitions=1 to 8, or one of {', '.join(known)}")
    return replace(host.faults, files=(*host.faults.files, FileChange(name, text, gpu)))


def _number(fault: str, value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value):
        raise click.UsageError(f"{fault} takes {VALUES[fault]}")
    return int(value)


def _faults(faults: "Faults", fault: str, value: str, gpu: int | None) -> "Faults":
    from gpunode.sim.faults import CallFault, Faults, Job, ReadingOverride
    from gpunode.sim.profile import parse_reading

    if fault in CALL_EFFECTS:
        call = CallFault(CALL_EFFECTS[fault], "nvmlDevice*", gpu)
        return replace(faults, calls=(call, *faults.calls))
    if fault == "set":
        name, _, text = value.partition("=")
        try:
            reading = ReadingOverride(name, parse_reading(name, text), gpu)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        return replace(faults, readings=(*faults.readings, reading))
    if fault == "job":
        return replace(faults, jobs=(*faults.jobs, Job(_number(fault, value), gpu or 0)))
    if fault in GPU_FAULTS:
        return replace(faults, **{fault: (*getattr(faults, fault), gpu)})  # type: ignore[arg-type]
    if fault == "mismatch":
        return replace(faults, library_version="999.99")
    if fault == "no-driver":
        return replace(faults, module_loaded=False, library_installed=False)
    return Faults(divisions=faults.divisions)
