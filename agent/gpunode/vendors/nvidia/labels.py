"""Node labels under gpu-feature-discovery's names.

`nvidia.com/NAME.*` describes the resource `nvidia.com/NAME`, as the pools have left it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpunode.host.pci import feature_labels
from gpunode.model import Driver, Gpu, Inventory, Partition, ResourceConfig, Sharing, problem_ids
from gpunode.util.labels import MAX_LENGTH, label_value
from gpunode.util.text import version_key
from gpunode.vendors.interface import LabelContext
from gpunode.vendors.nvidia.topology import CLIQUE, COMPUTE_CAPABILITY, MIG_CAPABLE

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


class _Device(NamedTuple):
    """A GPU, or a slice of it, that is offered to pods."""

    gpu: Gpu
    part: Partition | None
    default_resource: str
    config: ResourceConfig
    is_invalid: bool

    @property
    def kind(self) -> str | None:
        """The slice's profile, or the whole GPU's product."""
        return self.part.profile.replace("+", ".") if self.part else self.gpu.product


def labels(inventory: Inventory, context: LabelContext) -> dict[str, str]:
    texts = _driver_labels(inventory.driver) | dict(inventory.traits)
    if inventory.gpus:
        devices = _offered(inventory, context)
        texts |= _host_labels(inventory, context)
        texts |= _under(inventory.resource, _gpu_labels(inventory, devices))
        for name in {each.default_resource for each in devices} - {inventory.resource}:
            texts |= _under(name, _resource_labels(name, _members(name, devices)))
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


def _host_labels(inventory: Inventory, context: LabelContext) -> Texts:
    uses_mps = any(
        device.config and device.config.sharing is Sharing.MPS for device in context.devices
    )
    return {
        "gfd.timestamp": None if context.started_at is None else str(int(context.started_at)),
        "gpu.machine": context.machine or "unknown",
        "mig.capable": str(
            any(MIG_CAPABLE in gpu.topology.traits for gpu in inventory.gpus)
        ).lower(),
        "mig.strategy": None if context.mig_strategy == "none" else context.mig_strategy,
        "mps.capable": str(uses_mps).lower(),
    }


def _offered(inventory: Inventory, context: LabelContext) -> list[_Device]:
    gpus = {gpu.id: gpu for gpu in inventory.gpus}
    slices = {part.id: part for gpu in inventory.gpus for part in gpu.topology.slices}
    return [
        _Device(
            gpus[device.gpu_id],
            slices.get(device.id),
            device.default_resource,
            device.config,
            is_invalid=bool(device.fault and device.fault.id == problem_ids.MIG_UNLIKE),
        )
        for device in context.devices
        if device.config
    ]


def _members(name: str, devices: Sequence[_Device]) -> list[_Device]:
    """Returns the devices that the labels under this resource's name describe.

    If pools have renamed all of them, those are the devices of the largest such pool. That is what
    gpu-feature-discovery does for `nvidia.com/gpu.shared`, and existing selectors rely on it.
    """
    if own := [each for each in devices if each.config.resource == name]:
        return own
    renamed: dict[str, list[_Device]] = {}
    for device in devices:
        if device.default_resource == name:
            renamed.setdefault(device.config.resource, []).append(device)
    return max(renamed.values(), key=len, default=[])


def _gpu_labels(inventory: Inventory, devices: Sequence[_Device]) -> Texts:
    """Returns what goes under `gpu.`. With nothing offered there, it still names the hardware."""
    members = _members(inventory.resource, devices)
    gpus = [each.gpu for each in members] or inventory.gpus
    model = _most_numerous_model([each.gpu for each in _most_numerous_kind(members)] or gpus)
    texts = _connection_labels(inventory, gpus) | _model_labels(model)
    nothing = {"count": "0", "replicas": "0"}
    if not members:
        return texts | nothing | {"sharing-strategy": Sharing.NONE.value}
    if any(each.is_invalid for each in members):
        product = _product(model[0], "-MIG-INVALID")
        return texts | nothing | {"product": product, "memory": "0", "sharing-strategy": ""}
    return texts | _resource_labels(inventory.resource, members)


def _resource_labels(name: str, members: Sequence[_Device]) -> Texts:
    """Returns the product and number of the most numerous kind of device, and the sharing.

    A pod may get any of the members, so the resource is shared if one of them is.
    """
    alike = _most_numerous_kind(members)
    first, config = alike[0], max((each.config for each in members), key=lambda t: t.replicas)
    suffix = f"-MIG-{first.kind}" if first.part else ""
    # Under the default resource name, only the product label shows that the GPU is shared.
    suffix += "-SHARED" if config.replicas > 1 and config.resource == name else ""
    return {
        "product": _product(first.gpu, suffix),
        "count": str(len(alike)),
        "replicas": str(config.replicas),
        "sharing-strategy": config.sharing.value,
        **(first.part.traits if first.part else {}),
    }


def _product(gpu: Gpu, suffix: str) -> str | None:
    """Returns the product with its suffix. If that is too long for a label, the suffix is kept."""
    name = label_value(gpu.product or "")[: MAX_LENGTH - len(suffix)]
    return name + suffix if name else None


def _most_numerous_kind(devices: Sequence[_Device]) -> list[_Device]:
    kinds = dict(Counter(each.kind for each in devices).most_common(1))
    return [each for each in devices if each.kind in kinds]


def _most_numerous_model(gpus: Sequence[Gpu]) -> list[Gpu]:
    [(product, _)] = Counter(gpu.product for gpu in gpus).most_common(1)
    return [gpu for gpu in gpus if gpu.product == product]


def _model_labels(gpus: Sequence[Gpu]) -> Texts:
    sizes = [gpu.memory_bytes for gpu in gpus if gpu.memory_bytes]
    texts = {"product": gpus[0].product, "memory": str(min(sizes) >> 20) if sizes else None}
    if capability := max(gpu.topology.traits.get(COMPUTE_CAPABILITY, "") for gpu in gpus):
        major, minor = version_key(capability)
        first_minor, later = LATER_FAMILIES.get(major, (minor + 1, ""))
        texts["family"] = later if minor >= first_minor else FAMILIES.get(major, "undefined")
        texts |= {"compute.major": str(major), "compute.minor": str(minor)}
    return texts


def _connection_labels(inventory: Inventory, gpus: Sequence[Gpu]) -> Texts:
    """Returns the PCI class and the NVLink clique, where all of these GPUs agree on them."""
    addresses = {gpu.pci_address for gpu in gpus}
    classes = {each.class_code for each in inventory.pci_devices if each.address in addresses}
    cliques = {gpu.topology.traits[CLIQUE] for gpu in gpus if CLIQUE in gpu.topology.traits}
    return {
        "mode": MODES.get(classes.pop(), "unknown") if len(classes) == 1 else "unknown",
        "clique": cliques.pop() if len(cliques) == 1 else None,
    }


def _under(resource: str, texts: Texts) -> Texts:
    prefix = resource.partition("/")[2]
    return {f"{prefix}.{name}": text for name, text in texts.items()}
