"""Computes Node labels under the names that gpu-feature-discovery uses.

The labels `nvidia.com/NAME.*` describe the resource `nvidia.com/NAME`, after pools are applied.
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

# The components that gpu-operator deploys on every GPU node.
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
# The value of `gpu.mode`, by PCI class.
MODES = {0x030000: "graphics", 0x030200: "compute"}
# The architecture, by the major version of the compute capability.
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
# These major versions cover a second architecture, from the given minor version on.
LATER_FAMILIES = {7: (5, "turing"), 8: (9, "ada-lovelace")}

# Labels without their `nvidia.com/` prefix, whose values are not yet made valid. A value of None is
# unknown, and that label is omitted.
RawLabels = dict[str, str | None]


class _AdvertisedDevice(NamedTuple):
    """A GPU or MIG device that is advertised to kubelet."""

    gpu: Gpu
    partition: Partition | None
    default_resource: str
    config: ResourceConfig
    # Whether it is withdrawn because mig_strategy is `single` and the devices differ.
    is_invalid: bool

    @property
    def kind(self) -> str | None:
        """The MIG profile, or the product name of a whole GPU."""
        return self.partition.profile.replace("+", ".") if self.partition else self.gpu.product


def labels(inventory: Inventory, context: LabelContext) -> dict[str, str]:
    """Returns gpu-feature-discovery's labels, and Node Feature Discovery's PCI labels."""
    raw = _driver_labels(inventory.driver) | dict(inventory.traits)
    if inventory.gpus:
        devices = _advertised_devices(inventory, context)
        raw |= _host_labels(inventory, context)
        raw |= _prefixed(inventory.resource, _gpu_labels(inventory, devices))
        for name in {device.default_resource for device in devices} - {inventory.resource}:
            raw |= _prefixed(name, _resource_labels(name, _described_devices(name, devices)))
    values = {name: label_value(text) for name, text in raw.items() if text is not None}
    known = {
        f"nvidia.com/{name}": value for name, value in values.items() if value or not raw[name]
    }
    return feature_labels(inventory.pci_devices) | known


def operator_labels(present: Mapping[str, str]) -> dict[str, str]:
    """Returns the labels that gpu-operator would add to a Node that has these labels.

    When it sees NVIDIA's PCI label, it adds the labels that its DaemonSets select.
    """
    has_gpu = present.get("feature.node.kubernetes.io/pci-10de.present") == "true"
    if not has_gpu or present.get("nvidia.com/gpu.deploy.operands") == "false":
        return {}
    operands = [
        *OPERANDS,
        *(["mig-manager"] if present.get("nvidia.com/mig.capable") == "true" else []),
    ]
    keys = ["nvidia.com/gpu.present", *(f"nvidia.com/gpu.deploy.{name}" for name in operands)]
    return {key: "true" for key in keys if key not in present}


def _driver_labels(driver: Driver) -> RawLabels:
    raw: RawLabels = {}
    for prefix, older_prefix, version, names in (
        ("cuda.driver-version", "cuda.driver", driver.version, ("major", "minor", "revision")),
        ("cuda.runtime-version", "cuda.runtime", driver.compute_api_version, ("major", "minor")),
    ):
        raw[f"{prefix}.full"] = version or None
        for name, part in zip(names, [*version.split("."), ""] if version else (), strict=False):
            raw[f"{prefix}.{name}"] = part
            raw[f"{older_prefix}.{'rev' if name == 'revision' else name}"] = part
    return raw


def _host_labels(inventory: Inventory, context: LabelContext) -> RawLabels:
    uses_mps = any(
        device.config and device.config.sharing is Sharing.MPS for device in context.devices
    )
    is_mig_capable = any(MIG_CAPABLE in gpu.topology.traits for gpu in inventory.gpus)
    return {
        "gfd.timestamp": None if context.started_at is None else str(int(context.started_at)),
        "gpu.machine": context.machine or "unknown",
        "mig.capable": str(is_mig_capable).lower(),
        "mig.strategy": None if context.mig_strategy == "none" else context.mig_strategy,
        "mps.capable": str(uses_mps).lower(),
    }


def _advertised_devices(inventory: Inventory, context: LabelContext) -> list[_AdvertisedDevice]:
    gpus = {gpu.id: gpu for gpu in inventory.gpus}
    partitions = {mig.id: mig for gpu in inventory.gpus for mig in gpu.topology.slices}
    return [
        _AdvertisedDevice(
            gpus[device.gpu_id],
            partitions.get(device.id),
            device.default_resource,
            device.config,
            is_invalid=bool(device.fault and device.fault.id == problem_ids.MIG_UNLIKE),
        )
        for device in context.devices
        if device.config
    ]


def _described_devices(name: str, devices: Sequence[_AdvertisedDevice]) -> list[_AdvertisedDevice]:
    """Returns the devices that the labels under this resource's name describe.

    If pools have renamed all of them, those are the devices of the largest such pool. That is what
    gpu-feature-discovery does for `nvidia.com/gpu.shared`, and existing selectors rely on it.
    """
    if own := [device for device in devices if device.config.resource == name]:
        return own
    renamed: dict[str, list[_AdvertisedDevice]] = {}
    for device in devices:
        if device.default_resource == name:
            renamed.setdefault(device.config.resource, []).append(device)
    return max(renamed.values(), key=len, default=[])


def _gpu_labels(inventory: Inventory, devices: Sequence[_AdvertisedDevice]) -> RawLabels:
    """Returns the `gpu.*` labels, which name the hardware even if that resource has no devices."""
    members = _described_devices(inventory.resource, devices)
    gpus = [device.gpu for device in members] or inventory.gpus
    model = _most_numerous_model([device.gpu for device in _most_numerous_kind(members)] or gpus)
    raw = _connection_labels(inventory, gpus) | _model_labels(model)
    no_devices = {"count": "0", "replicas": "0"}
    if not members:
        return raw | no_devices | {"sharing-strategy": Sharing.NONE.value}
    if any(device.is_invalid for device in members):
        product = _product(model[0], "-MIG-INVALID")
        return raw | no_devices | {"product": product, "memory": "0", "sharing-strategy": ""}
    return raw | _resource_labels(inventory.resource, members)


def _resource_labels(name: str, members: Sequence[_AdvertisedDevice]) -> RawLabels:
    """Returns the product and count of the most numerous kind of device, and how it is shared.

    A pod may get any of the members, so the resource counts as shared if one of them is.
    """
    alike = _most_numerous_kind(members)
    first, config = alike[0], max(members, key=lambda device: device.config.replicas).config
    suffix = f"-MIG-{first.kind}" if first.partition else ""
    # Under the default resource name, only the product label shows that the GPU is shared.
    suffix += "-SHARED" if config.replicas > 1 and config.resource == name else ""
    return {
        "product": _product(first.gpu, suffix),
        "count": str(len(alike)),
        "replicas": str(config.replicas),
        "sharing-strategy": config.sharing.value,
        **(first.partition.traits if first.partition else {}),
    }


def _product(gpu: Gpu, suffix: str) -> str | None:
    """Returns the product name with a suffix. If that is too long, the name is shortened."""
    name = label_value(gpu.product or "")[: MAX_LENGTH - len(suffix)]
    return name + suffix if name else None


def _most_numerous_kind(devices: Sequence[_AdvertisedDevice]) -> list[_AdvertisedDevice]:
    kinds = dict(Counter(device.kind for device in devices).most_common(1))
    return [device for device in devices if device.kind in kinds]


def _most_numerous_model(gpus: Sequence[Gpu]) -> list[Gpu]:
    [(product, _)] = Counter(gpu.product for gpu in gpus).most_common(1)
    return [gpu for gpu in gpus if gpu.product == product]


def _model_labels(gpus: Sequence[Gpu]) -> RawLabels:
    sizes = [gpu.memory_bytes for gpu in gpus if gpu.memory_bytes]
    raw = {"product": gpus[0].product, "memory": str(min(sizes) >> 20) if sizes else None}
    if capability := max(gpu.topology.traits.get(COMPUTE_CAPABILITY, "") for gpu in gpus):
        major, minor = version_key(capability)
        first_minor, later = LATER_FAMILIES.get(major, (minor + 1, ""))
        raw["family"] = later if minor >= first_minor else FAMILIES.get(major, "undefined")
        raw |= {"compute.major": str(major), "compute.minor": str(minor)}
    return raw


def _connection_labels(inventory: Inventory, gpus: Sequence[Gpu]) -> RawLabels:
    """Returns the PCI class and the NVLink clique, where all of these GPUs agree on them."""
    addresses = {gpu.pci_address for gpu in gpus}
    classes = {device.class_code for device in inventory.pci_devices if device.address in addresses}
    cliques = {gpu.topology.traits[CLIQUE] for gpu in gpus if CLIQUE in gpu.topology.traits}
    return {
        "mode": MODES.get(classes.pop(), "unknown") if len(classes) == 1 else "unknown",
        "clique": cliques.pop() if len(cliques) == 1 else None,
    }


def _prefixed(resource: str, raw: RawLabels) -> RawLabels:
    prefix = resource.partition("/")[2]
    return {f"{prefix}.{name}": text for name, text in raw.items()}
