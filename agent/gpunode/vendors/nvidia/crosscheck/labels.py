"""Compares the node labels with values that are derived independently from nvidia-smi."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel, vgpu
from gpunode.vendors.nvidia.crosscheck.comparison import Comparer, Reference, not_compared
from gpunode.vendors.nvidia.crosscheck.readings import MIG_READINGS, NOT_SHOWN, READINGS, text
from gpunode.vendors.nvidia.crosscheck.results import Result
from gpunode.vendors.nvidia.crosscheck.smi import NotComparableError, Section, SmiSample

PREFIX = "nvidia.com/"
SIMULATED_LABEL = "gpunode/simulated"
PCI_LABEL = re.compile(r"feature\.node\.kubernetes\.io/pci-(?:([0-9a-f]{4})_)?10de\.(.+)")
MIG_LABEL = re.compile(r"nvidia\.com/mig-(.+?gb(?:[.-]me(?:\.all)?|\.gfx)?)\.(.+)")
OPERATOR_LABEL = re.compile(r"nvidia\.com/gpu\.(present|deploy\..+)")
CONFIGURED = not_compared("it follows from the configuration, not from the GPU")
MODES = {"0300": "graphics", "0302": "compute"}
# The field of MigDevice that a MIG label shows, keyed by the end of the label's name.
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


def _candidates(sample: SmiSample) -> list[Section]:
    """Returns the GPUs that are advertised as `nvidia.com/gpu`, or all GPUs if there are none."""
    return sample.whole_gpus or list(sample.gpus)


def _described(sample: SmiSample) -> list[Section]:
    """Returns the GPUs that the labels describe: the candidates of the most common model."""
    [(name, _)] = Counter(gpu.text("name") for gpu in _candidates(sample)).most_common(1)
    return [gpu for gpu in _candidates(sample) if gpu.text("name") == name]


def _count(sample: SmiSample) -> int:
    return len(_described(sample)) if sample.whole_gpus else 0


def _memory(sample: SmiSample) -> float | None:
    sizes = [MIG_READINGS["memory_mib"].read(gpu) for gpu in _described(sample)]
    return min(filter(None, sizes), default=None)


def _family(sample: SmiSample) -> str | None:
    name = _as_label(_described(sample)[0].text("Product Architecture"))
    return name and name.lower()


def _pci_classes(gpus: Iterable[Section]) -> set[str]:
    parts = ("PCI/Base Classcode", "PCI/Sub Classcode")
    return {"".join(f"{int(gpu.text(p) or '0', 16):02x}" for p in parts) for gpu in gpus}


def _mode(sample: SmiSample) -> str:
    classes = _pci_classes(_candidates(sample))
    return MODES.get(classes.pop(), "unknown") if len(classes) == 1 else "unknown"


def _clique(sample: SmiSample) -> str | None:
    cliques = {READINGS["clique"].read(gpu) for gpu in _candidates(sample)} - {None}
    return cliques.pop() if len(cliques) == 1 else None


def _is_vgpu(gpu: Section) -> bool:
    return gpu.text("GPU Virtualization Mode/Virtualization Mode") == "VGPU"


def _of_any_gpu(condition: Callable[[Section], object]) -> Reference[SmiSample]:
    return Reference(lambda sample: str(any(map(condition, sample.gpus))).lower())


def _parts(
    prefix: str, version: Callable[[SmiSample], str | None], *endings: str
) -> dict[str, Reference[SmiSample]]:
    def read(position: int, sample: SmiSample) -> str | None:
        return (full := version(sample)) and [*full.split("."), ""][position]

    return {f"{prefix}.{ending}": Reference(partial(read, at)) for at, ending in enumerate(endings)}


def _driver(sample: SmiSample) -> str | None:
    return sample.host.text("driver_version")


def _cuda(sample: SmiSample) -> str | None:
    return sample.host.text("CUDA UMD Version", "CUDA Version")


def _capability(sample: SmiSample) -> str | None:
    return _described(sample)[0].text("compute_cap")


LABELS: dict[str, Reference[SmiSample]] = {
    "cuda.driver-version.full": Reference(_driver),
    **_parts("cuda.driver-version", _driver, "major", "minor", "revision"),
    **_parts("cuda.driver", _driver, "major", "minor", "rev"),
    "cuda.runtime-version.full": Reference(_cuda),
    **_parts("cuda.runtime-version", _cuda, "major", "minor"),
    **_parts("cuda.runtime", _cuda, "major", "minor"),
    "gpu.product": Reference(lambda sample: _as_label(_described(sample)[0].text("name"))),
    "gpu.count": Reference(_count, convert=int),
    "gpu.memory": Reference(_memory, tolerance=1, convert=int),
    "gpu.family": Reference(_family),
    **_parts("gpu.compute", _capability, "major", "minor"),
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


def reference_for(key: str) -> Reference[SmiSample] | None:
    """Returns how to check this label, or None for one that is not known."""
    if match := PCI_LABEL.fullmatch(key):
        present = Reference[SmiSample](partial(_is_present, match[1]))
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
    gpus = (gpu for sample in comparer.samples for gpu in sample.gpus)
    profiles = {_profile(device) for gpu in gpus for device in gpu.mig_devices}
    expected = [
        PCI_PRESENT,
        *(PREFIX + name for name in LABELS),
        *(f"{PREFIX}mig-{name}.{ending}" for name in profiles for ending in _mig_references(name)),
    ]
    for key in sorted({*labels, *expected}):
        reference = not_compared(unreadable[key]) if key in unreadable else reference_for(key)
        yield comparer.compare(key, "", labels.get(key), reference)


def _is_present(pci_class: str | None, sample: SmiSample) -> str:
    if pci_class and pci_class not in _pci_classes(sample.gpus):
        raise NotComparableError("it is about a device on the bus that nvidia-smi does not list")
    return str(bool(sample.gpus)).lower()


def _profile(device: Section) -> str:
    return device.values["profile"].replace("+", ".")


def _mig_references(profile: str) -> dict[str, Reference[SmiSample]]:
    def members(sample: SmiSample) -> list[tuple[Section, Section]]:
        return [(g, d) for g in sample.gpus for d in g.mig_devices if _profile(d) == profile]

    def first(sample: SmiSample) -> tuple[Section, Section]:
        if not (found := members(sample)):
            raise NotComparableError(f"nvidia-smi lists no MIG device of {profile}")
        return found[0]

    def trait(name: str) -> Reference[SmiSample]:
        reference = MIG_READINGS[name]
        return Reference(lambda sample: reference.read(first(sample)[1]), reference.tolerance, int)

    return {
        "count": Reference(lambda sample: len(members(sample)), convert=int),
        "product": Reference(
            lambda sample: f"{_as_label(first(sample)[0].text('name'))}-MIG-{profile}"
        ),
        "replicas": CONFIGURED,
        "sharing-strategy": CONFIGURED,
        **{ending: trait(name) for ending, name in MIG_TRAITS.items()},
    }


def unreadable_labels(root: Root) -> dict[str, str]:
    """Returns the labels that the agent cannot determine here, each with the reason."""
    addresses = [gpu.address for gpu in kernel.find_host_gpus(root)]
    if not addresses:
        return dict.fromkeys(NEEDS_PCI, "/sys shows no NVIDIA GPU on the PCI bus here")
    if not vgpu.traits(root, addresses):
        return {f"{PREFIX}vgpu.present": "the PCI configuration space needs CAP_SYS_ADMIN"}
    return {}
