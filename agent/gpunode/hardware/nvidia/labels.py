"""Node labels under gpu-feature-discovery's names, with its values."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from gpunode.hardware.pci import feature_labels
from gpunode.model import Driver, Gpu, Inventory

MAX_VALUE_LENGTH = 63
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


def labels(inventory: Inventory) -> dict[str, str]:
    """A value that is not known is left out."""
    texts = _gpu_labels(inventory.gpus) | _driver_labels(inventory.driver)
    values = {f"nvidia.com/{name}": label_value(text or "") for name, text in texts.items()}
    known = {key: value for key, value in values.items() if value}
    return feature_labels(inventory.pci_devices) | known


def operator_labels(present: Mapping[str, str]) -> dict[str, str]:
    """gpu-operator answers the PCI label with the ones that its DaemonSets select."""
    has_gpu = present.get("feature.node.kubernetes.io/pci-10de.present") == "true"
    if not has_gpu or present.get("nvidia.com/gpu.deploy.operands") == "false":
        return {}
    keys = ["nvidia.com/gpu.present", *(f"nvidia.com/gpu.deploy.{name}" for name in OPERANDS)]
    return {key: "true" for key in keys if key not in present}


def label_value(text: str) -> str:
    """Upstream's clean-up, then the trimming without which Kubernetes refuses the whole patch."""
    words = re.sub(r"[^A-Za-z0-9_. -]", "", text).split()
    return "-".join(words).strip("-_.")[:MAX_VALUE_LENGTH].rstrip("-_.")


def _gpu_labels(gpus: Sequence[Gpu]) -> dict[str, str | None]:
    """The labels can describe one model only: the most numerous, and of those the first."""
    if not gpus:
        return {}
    [(product, count)] = Counter(gpu.product for gpu in gpus).most_common(1)
    sizes = [gpu.memory_bytes for gpu in gpus if gpu.product == product and gpu.memory_bytes]
    return {
        "gpu.count": str(count),
        "gpu.product": product,
        "gpu.memory": str(min(sizes) >> 20) if sizes else None,
    }


def _driver_labels(driver: Driver) -> dict[str, str | None]:
    texts: dict[str, str | None] = {}
    for prefix, older_prefix, version, names in (
        ("cuda.driver-version", "cuda.driver", driver.version, ("major", "minor", "revision")),
        ("cuda.runtime-version", "cuda.runtime", driver.compute_api_version, ("major", "minor")),
    ):
        texts[f"{prefix}.full"] = version
        for name, part in zip(names, (version or "").split("."), strict=False):
            texts[f"{prefix}.{name}"] = part
            texts[f"{older_prefix}.{'rev' if name == 'revision' else name}"] = part
    return texts
