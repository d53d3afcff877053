"""Compares the node labels with values worked out afresh from nvidia-smi's answers."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from gpunode.gpucheck.comparison import Comparer, Reference, not_compared
from gpunode.gpucheck.references import NOT_SHOWN, OF_MIG_DEVICE, READINGS, text
from gpunode.gpucheck.results import Result
from gpunode.gpucheck.smi_output import Look, NotComparableError, Section

PREFIX = "nvidia.com/"
SIMULATED_LABEL = "gpunode/simulated"
PCI_LABEL = re.compile(r"feature\.node\.kubernetes\.io/pci-(?:([0-9a-f]{4})_)?10de\.(.+)")
MIG_LABEL = re.compile(r"nvidia\.com/mig-(.+?gb(?:[.-]me(?:\.all)?|\.gfx)?)\.(.+)")
OPERATOR_LABEL = re.compile(r"nvidia\.com/gpu\.(present|deploy\..+)")
CONFIGURED = not_compared("it follows from the configuration, not from the GPU")
MODES = {"0300": "graphics", "0302": "compute"}
# By a MIG label's ending, the field of MigDevice that it shows.
MIG_TRAITS = {
    "memory": "memory_mib",
    "multiprocessors": "multiprocessors",
    "slices.gi": "gpu_slices",
    "slices.ci": "compute_slices",
    "engines.copy": "copy_engines",
    "engines.decoder": "decoders",
    "engines.encoder": "encoders",
    "engines.jpeg": "jpeg_engines",
    "engines.ofa": "ofa_engines",
}


def _as_label(value: str | None) -> str | None:
    return value and "-".join(re.sub(r"[^\w. -]", "", value).split())


def _whole(look: Look) -> list[Section]:
    return [gpu for gpu in look.gpus if gpu.values.get("mig.mode.current") != "Enabled"]


def _candidates(look: Look) -> list[Section]:
    """Returns the GPUs that are offered as `nvidia.com/gpu`, or all of them if none is."""
    return _whole(look) or list(look.gpus)


def _described(look: Look) -> list[Section]:
    """Returns the candidates of the most numerous model."""
    [(name, _)] = Counter(gpu.text("name") for gpu in _candidates(look)).most_common(1)
    return [gpu for gpu in _candidates(look) if gpu.text("name") == name]


def _count(look: Look) -> int:
    return len(_described(look)) if _whole(look) else 0


def _memory(look: Look) -> float | None:
    sizes = [OF_MIG_DEVICE["memory_mib"].read(gpu) for gpu in _described(look)]
    return min(filter(None, sizes), default=None)


def _family(look: Look) -> str | None:
    name = _as_label(_described(look)[0].text("Product Architecture"))
    return name and name.lower()


def _pci_classes(gpus: Iterable[Section]) -> set[str]:
    parts = ("PCI/Base Classcode", "PCI/Sub Classcode")
    return {"".join(f"{int(gpu.text(p) or '0', 16):02x}" for p in parts) for gpu in gpus}


def _mode(look: Look) -> str:
    classes = _pci_classes(_candidates(look))
    return MODES.get(classes.pop(), "unknown") if len(classes) == 1 else "unknown"


def _clique(look: Look) -> str | None:
    cliques = {READINGS["clique"].read(gpu) for gpu in _candidates(look)} - {None}
    return cliques.pop() if len(cliques) == 1 else None


def _is_vgpu(gpu: Section) -> bool:
    return gpu.text("GPU Virtualization Mode/Virtualization Mode") == "VGPU"


def _of_any_gpu(condition: Callable[[Section], object]) -> Reference[Look]:
    return Reference(lambda look: str(any(map(condition, look.gpus))).lower())


def _part(version: Callable[[Look], str | None], position: int) -> Reference[Look]:
    return Reference(lambda look: (whole := version(look)) and [*whole.split("."), ""][position])


def _driver(look: Look) -> str | None:
    return look.host.text("driver_version")


def _cuda(look: Look) -> str | None:
    return look.host.text("CUDA UMD Version", "CUDA Version")


def _capability(look: Look) -> str | None:
    return _described(look)[0].text("compute_cap")


LABELS: dict[str, Reference[Look]] = {
    "cuda.driver-version.full": Reference(_driver),
    "cuda.driver-version.major": _part(_driver, 0),
    "cuda.driver-version.minor": _part(_driver, 1),
    "cuda.driver-version.revision": _part(_driver, 2),
    "cuda.driver.major": _part(_driver, 0),
    "cuda.driver.minor": _part(_driver, 1),
    "cuda.driver.rev": _part(_driver, 2),
    "cuda.runtime-version.full": Reference(_cuda),
    "cuda.runtime-version.major": _part(_cuda, 0),
    "cuda.runtime-version.minor": _part(_cuda, 1),
    "cuda.runtime.major": _part(_cuda, 0),
    "cuda.runtime.minor": _part(_cuda, 1),
    "gpu.product": Reference(lambda look: _as_label(_described(look)[0].text("name"))),
    "gpu.count": Reference(_count, convert=int),
    "gpu.memory": Reference(_memory, slack=1, convert=int),
    "gpu.family": Reference(_family),
    "gpu.compute.major": _part(_capability, 0),
    "gpu.compute.minor": _part(_capability, 1),
    "gpu.mode": Reference(_mode),
    "gpu.clique": Reference(_clique),
    "mig.capable": _of_any_gpu(text("mig.mode.current").read),
    "vgpu.present": _of_any_gpu(_is_vgpu),
    "vgpu.host-driver-version": NOT_SHOWN,
    "vgpu.host-driver-branch": NOT_SHOWN,
    "gpu.machine": NOT_SHOWN,
    "gfd.timestamp": NOT_SHOWN,
    "gpu.replicas": CONFIGURED,
    "gpu.sharing-strategy": CONFIGURED,
    "mig.strategy": CONFIGURED,
    "mps.capable": CONFIGURED,
}
PCI_PRESENT = "feature.node.kubernetes.io/pci-10de.present"
NEEDS_PCI = (PCI_PRESENT, f"{PREFIX}gpu.mode", f"{PREFIX}vgpu.present")


def reference_for(key: str) -> Reference[Look] | None:
    """Returns how to check this label, or None for one that is not known."""
    if match := PCI_LABEL.fullmatch(key):
        present = Reference[Look](partial(_is_present, match[1]))
        return {"present": present, "sriov.capable": NOT_SHOWN}.get(match[2])
    if match := MIG_LABEL.fullmatch(key):
        return _mig_references(match[1]).get(match[2])
    if key == SIMULATED_LABEL:
        return CONFIGURED
    if OPERATOR_LABEL.fullmatch(key):
        return not_compared("it is set only on a Node, for gpu-operator")
    return LABELS.get(key.removeprefix(PREFIX))


def compare_labels(
    labels: Mapping[str, str], comparer: Comparer, unreadable: Mapping[str, str]
) -> Iterator[Result]:
    """Yields a result for each label that is set or should be.

    `unreadable` has the reason for each label whose source is hidden from the agent here.
    """
    profiles = {
        _profile(device) for look in comparer.looks for g in look.gpus for device in g.mig_devices
    }
    expected = [
        PCI_PRESENT,
        *(PREFIX + name for name in LABELS),
        *(f"{PREFIX}mig-{name}.{ending}" for name in profiles for ending in _mig_references(name)),
    ]
    for key in sorted({*labels, *expected}):
        reference = not_compared(unreadable[key]) if key in unreadable else reference_for(key)
        yield comparer.compare(key, "", labels.get(key), reference)


def _is_present(pci_class: str | None, look: Look) -> str:
    if pci_class and pci_class not in _pci_classes(look.gpus):
        raise NotComparableError("it is about a device on the bus that nvidia-smi does not list")
    return str(bool(look.gpus)).lower()


def _profile(device: Section) -> str:
    return device.values["profile"].replace("+", ".")


def _mig_references(profile: str) -> dict[str, Reference[Look]]:
    def members(look: Look) -> list[tuple[Section, Section]]:
        return [(g, d) for g in look.gpus for d in g.mig_devices if _profile(d) == profile]

    def first(look: Look) -> tuple[Section, Section]:
        if not (found := members(look)):
            raise NotComparableError(f"nvidia-smi lists no MIG device of {profile}")
        return found[0]

    def trait(name: str) -> Reference[Look]:
        reference = OF_MIG_DEVICE[name]
        return Reference(lambda look: reference.read(first(look)[1]), reference.slack, int)

    return {
        "count": Reference(lambda look: len(members(look)), convert=int),
        "product": Reference(
            lambda look: f"{_as_label(first(look)[0].text('name'))}-MIG-{profile}"
        ),
        "replicas": CONFIGURED,
        "sharing-strategy": CONFIGURED,
        **{ending: trait(name) for ending, name in MIG_TRAITS.items()},
    }
