"""Node labels under gpu-feature-discovery's names, with its values."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpunode.base.labels import label_value
from gpunode.base.text import version_key
from gpunode.hardware.nvidia.makeup import CLIQUE, COMPUTE_CAPABILITY, MIG_CAPABLE
from gpunode.hardware.pci import feature_labels
from gpunode.hardware.vendor import Circumstances
from gpunode.model import Driver, Gpu, Inventory, Sharing, Slice, Unit

OPERANDS = (
    "container-toolkit",
    "dcgm",
    "dcgm-exporter",
    "device-plugin",
    "driver",
    "gpu-feature-discovery",
    "node-status-exporter",
    "operator-validator",
)
MODES = {0x030000: "graphics", 0x030200: "compute"}
FAMILIES = {
    1: "tesla",
    2: "fermi",
    3: "kepler",
    5: "maxwell",
    6: "pascal",
    7: "volta",
    8: "ampere",
    9: "hopper",
    10: "blackwell",
    12: "blackwell",
    13: "rubin",
}
# By the major version: from which minor one it is another family.
LATER_FAMILIES = {7: (5, "turing"), 8: (9, "ada-lovelace")}

# None: it is not known, and is left out.
Texts = dict[str, str | None]


def labels(inventory: Inventory, given: Circumstances) -> dict[str, str]:
    texts = _driver_labels(inventory.driver) | dict(inventory.traits)
    if inventory.gpus:
        units = {unit.id: unit for unit in given.units}
        texts |= _host_labels(inventory, given) | _gpu_labels(inventory.gpus, units)
        texts |= _mig_labels(inventory.gpus, units, given.mig_strategy)
    values = {name: label_value(text) for name, text in texts.items() if text is not None}
    known = {
        f"nvidia.com/{name}": value for name, value in values.items() if value or not texts[name]
    }
    return feature_labels(inventory.pci_devices) | known


def operator_labels(present: Mapping[str, str]) -> dict[str, str]:
    """gpu-operator answers the PCI label with the ones that its DaemonSets select."""
    has_gpu = present.get("feature.node.kubernetes.io/pci-10de.present") == "true"
    if not has_gpu or present.get("nvidia.com/gpu.deploy.operands") == "false":
        return {}
    operands = [
        *OPERANDS,
        *(["mig-manager"] if present.get("nvidia.com/mig.capable") == "true" else []),
    ]
    keys = ["nvidia.com/gpu.present", *(f"nvidia.com/gpu.deploy.{name}" for name in operands)]
    return {key: "true" for key in keys if key not in present}


def _driver_labels(driver: Driver) -> Texts:
    texts: Texts = {}
    for prefix, older_prefix, version, names in (
        ("cuda.driver-version", "cuda.driver", driver.version, ("major", "minor", "revision")),
        ("cuda.runtime-version", "cuda.runtime", driver.compute_api_version, ("major", "minor")),
    ):
        texts[f"{prefix}.full"] = version or None
        for name, part in zip(names, [*version.split("."), ""] if version else (), strict=False):
            texts[f"{prefix}.{name}"] = part
            texts[f"{older_prefix}.{'rev' if name == 'revision' else name}"] = part
    return texts


def _host_labels(inventory: Inventory, given: Circumstances) -> Texts:
    traits = [gpu.makeup.traits for gpu in inventory.gpus]
    addresses = {gpu.pci_address for gpu in inventory.gpus}
    classes = {each.class_code for each in inventory.pci_devices if each.address in addresses}
    cliques = {each[CLIQUE] for each in traits if CLIQUE in each}
    uses_mps = any(unit.terms and unit.terms.sharing is Sharing.MPS for unit in given.units)
    return {
        "gfd.timestamp": None if given.started_at is None else str(int(given.started_at)),
        "gpu.machine": given.machine or "unknown",
        "gpu.mode": MODES.get(classes.pop(), "unknown") if len(classes) == 1 else "unknown",
        "gpu.clique": cliques.pop() if len(cliques) == 1 else None,
        "mig.capable": str(any(MIG_CAPABLE in each for each in traits)).lower(),
        "mig.strategy": None if given.mig_strategy == "none" else given.mig_strategy,
        "mps.capable": str(uses_mps).lower(),
    }


def _gpu_labels(gpus: Sequence[Gpu], units: Mapping[str, Unit]) -> Texts:
    """They describe one model: the most numerous, of those without MIG if there are any."""
    whole = [gpu for gpu in gpus if not gpu.makeup.is_partitioned]
    [(product, _)] = Counter(gpu.product for gpu in whole or gpus).most_common(1)
    alike = [gpu for gpu in gpus if gpu.product == product]
    sizes = [gpu.memory_bytes for gpu in alike if gpu.memory_bytes]
    own = [units[gpu.id] for gpu in whole if gpu.product == product and gpu.id in units]
    texts = _described(product, len(alike), own) | ({} if whole else {"replicas": "0"})
    texts["memory"] = str(min(sizes) >> 20) if sizes else None
    if capability := max(gpu.makeup.traits.get(COMPUTE_CAPABILITY, "") for gpu in alike):
        major, minor = version_key(capability)
        first_minor, later = LATER_FAMILIES.get(major, (minor + 1, ""))
        texts["family"] = later if minor >= first_minor else FAMILIES.get(major, "undefined")
        texts |= {"compute.major": str(major), "compute.minor": str(minor)}
    return _under("gpu", texts)


def _mig_labels(gpus: Sequence[Gpu], units: Mapping[str, Unit], strategy: str) -> Texts:
    divided = [gpu for gpu in gpus if gpu.makeup.is_partitioned]
    by_profile: dict[str, list[tuple[Gpu, Slice]]] = {}
    for gpu in divided:
        for part in gpu.makeup.slices:
            by_profile.setdefault(part.profile.replace("+", "."), []).append((gpu, part))
    if strategy == "none" or not divided:
        return {}
    is_even = len(by_profile) == 1 and all(gpu.makeup.slices for gpu in gpus)
    if strategy == "single" and not is_even:
        product = divided[0].product and f"{divided[0].product}-MIG-INVALID"
        nothing = dict.fromkeys(("count", "replicas", "memory"), "0")
        return _under("gpu", {**nothing, "product": product, "sharing-strategy": ""})

    texts: Texts = {}
    for profile, members in by_profile.items():
        gpu, part = members[0]
        own = [units[each.id] for _, each in members if each.id in units]
        described = _described(gpu.product and f"{gpu.product}-MIG-{profile}", len(members), own)
        texts |= _under(
            "gpu" if strategy == "single" else f"mig-{profile}", described | part.traits
        )
    return texts


def _described(product: str | None, count: int, units: Sequence[Unit]) -> Texts:
    shared = ((u.terms, u.stock_name) for u in units if u.terms and u.terms.replicas > 1)
    terms, stock_name = next(shared, (None, None))
    # Under its stock name, only the product tells a pod that it would share.
    suffix = "-SHARED" if terms and terms.resource == stock_name else ""
    return {
        "product": product and product + suffix,
        "count": str(count),
        "replicas": str(terms.replicas if terms else 1),
        "sharing-strategy": (terms.sharing if terms else Sharing.NONE).value,
    }


def _under(prefix: str, texts: Mapping[str, str | None]) -> Texts:
    return {f"{prefix}.{name}": text for name, text in texts.items()}
