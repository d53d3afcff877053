"""Checks the GPUs of every vendor on the PCI bus."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpunode.host import pci
from gpunode.model import Fact, PciDevice, Problem, Severity, Stage, problem_ids
from gpunode.util.text import counted, listed
from gpunode.vendors.interface import Vendor


def examine(vendors: Sequence[Vendor], expected: int) -> Iterator[Fact | Problem]:
    """Counts the GPUs by model, and yields a problem if there are fewer than `expected`."""
    by_vendor = [vendor.source.pci_gpus() for vendor in vendors]
    if None in by_vendor:
        yield Problem(
            problem_ids.HARDWARE_UNSEEN,
            Severity.UNCHECKED,
            seen=f"{pci.DEVICES} cannot be read",
            fix="Run gpunode on the host itself, with /sys mounted.",
            why="Only the bus shows a GPU that its driver has lost.",
        )
        return
    found = [gpu for gpus in by_vendor for gpu in gpus or ()]
    usable = [gpu for gpu in found if gpu.is_expected]
    models = sorted(Counter(map(_model, usable)).items())
    yield Fact(Stage.PCI, ", ".join(f"{count} x {model}" for model, count in models) or "no GPU")

    if passed_through := [
        f"{gpu.address} ({gpu.driver})" for gpu in found if gpu.is_passed_through
    ]:
        yield Problem(
            problem_ids.HARDWARE_PASSED_THROUGH,
            Severity.NOTE,
            seen=f"set aside for virtual machines: {listed(passed_through)}",
            fix="Nothing. To use one on this host: driverctl unset-override ADDRESS",
            why="That is deliberate, so these GPUs are left alone and not counted.",
        )
    if len(usable) < expected:
        yield _too_few(
            usable,
            expected,
            is_deliberate=bool(passed_through) and len(usable) + len(passed_through) >= expected,
        )


def _too_few(gpus: Sequence[PciDevice], expected: int, is_deliberate: bool) -> Problem:
    seen = f"the PCI bus has {counted(len(gpus), 'GPU')} for this host, of {expected} expected"
    seen += f": {listed((gpu.address for gpu in gpus), 16)}" if gpus else ""
    return Problem(
        problem_ids.HARDWARE_TOO_FEW,
        Severity.WARNING if is_deliberate else Severity.FAULT,
        seen=seen,
        fix="lspci -nnk; journalctl -k --grep 'fallen off|AER'  # then a cold power cycle",
        why="No driver can reach a card that is unpowered, badly seated or off the bus.",
    )


def _model(gpu: PciDevice) -> str:
    return f"{gpu.vendor_id:04x}:{'????' if gpu.device_id is None else f'{gpu.device_id:04x}'}"
