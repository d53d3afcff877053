"""The GPUs on the PCI bus, whoever made them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gpunode.base.text import counted, listed
from gpunode.hardware import pci
from gpunode.hardware.vendor import Vendor
from gpunode.model import Fact, Finding, Link, PciDevice, Severity


def examine(vendors: Sequence[Vendor], expected: int) -> Iterator[Fact | Finding]:
    by_vendor = [vendor.pci_gpus() for vendor in vendors]
    if None in by_vendor:
        yield Finding(
            "hardware.unseen",
            Link.PCI,
            Severity.UNCHECKED,
            f"{pci.DEVICES} cannot be read",
            "Only the bus shows a GPU that its driver has lost.",
            "Run gpunode on the host itself, with /sys mounted.",
        )
        return
    found = [gpu for gpus in by_vendor for gpu in gpus or ()]
    ours = [gpu for gpu in found if gpu.is_expected]
    models = sorted(Counter(map(_model, ours)).items())
    yield Fact(Link.PCI, ", ".join(f"{count} x {model}" for model, count in models) or "no GPU")

    if set_aside := [f"{gpu.address} ({gpu.driver})" for gpu in found if gpu.is_passed_through]:
        yield Finding(
            "hardware.passed_through",
            Link.PCI,
            Severity.NOTE,
            f"set aside for virtual machines: {listed(set_aside)}",
            "That is deliberate, so these GPUs are left alone and not counted.",
            "Nothing. To serve one here: driverctl unset-override ADDRESS",
        )
    if len(ours) < expected:
        yield _too_few(
            ours, expected, is_deliberate=bool(set_aside) and len(ours) + len(set_aside) >= expected
        )


def _too_few(gpus: Sequence[PciDevice], expected: int, is_deliberate: bool) -> Finding:
    seen = f"the PCI bus has {counted(len(gpus), 'GPU')} for this host, of {expected} expected"
    seen += f": {listed((gpu.address for gpu in gpus), 16)}" if gpus else ""
    return Finding(
        "hardware.too_few",
        Link.PCI,
        Severity.WARNING if is_deliberate else Severity.FAULT,
        seen,
        "No driver can reach a card that is unpowered, badly seated or off the bus.",
        "lspci -nnk; journalctl -k --grep 'fallen off|AER'  # then a cold power cycle",
    )


def _model(gpu: PciDevice) -> str:
    return f"{gpu.vendor_id:04x}:{'????' if gpu.device_id is None else f'{gpu.device_id:04x}'}"
