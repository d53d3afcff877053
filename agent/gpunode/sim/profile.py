"""Loads and saves simulator profiles, which hold what sysfs and NVML report about a host."""

import json
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from gpunode.config.schema_reader import load_document
from gpunode.model import PciDevice
from gpunode.sim.amd_profile import AmdGpu, AmdProfile, check
from gpunode.util.yamlfile import FileError
from gpunode.vendors.amd import kernel as amd_kernel
from gpunode.vendors.nvidia.kernel import PCI_VENDOR
from gpunode.vendors.nvidia.nvml.report import (
    Identity,
    Meters,
    Structure,
    Telemetry,
    parse_structure,
)

FORMAT = 1
BUILT_IN = Path(__file__).with_name("profiles")
SCHEMA_FILE = Path(__file__).with_name("profile.schema.json")
METER_KEYS = ("meters", "texts", "instance_meters")


@dataclass(frozen=True)
class SimulatedGpu:
    """One NVIDIA GPU of a simulator profile."""

    pci: PciDevice
    identity: Identity
    telemetry: Telemetry
    structure: Structure = field(default_factory=Structure)
    meters: Meters = field(default_factory=Meters)
    pcie_slot_width: int | None = None


@dataclass(frozen=True)
class SimulatorProfile:
    """A simulated host. profile.schema.json describes its file."""

    origin: str
    driver_version: str | None
    cuda_version: int | None
    # The NVIDIA GPUs. The two versions above are also NVIDIA's.
    gpus: tuple[SimulatedGpu, ...]
    amd: AmdProfile = field(default_factory=AmdProfile)

    @property
    def pci_devices(self) -> list[PciDevice]:
        return [*(gpu.pci for gpu in self.gpus), *(gpu.pci for gpu in self.amd.gpus)]


def find_profile(name: str) -> Path:
    """Returns the file of a simulator profile, given a built-in name or an absolute path."""
    if name.startswith("/"):
        return Path(name)
    known = {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"))}
    if name not in known:
        raise FileError(f"no profile is named {name!r}; there are {', '.join(known)}")
    return known[name]


def load_profile(path: Path) -> SimulatorProfile:
    document = load_document(path, json.loads(SCHEMA_FILE.read_text()))
    if not document.keys() & {"nvidia", "amd"}:
        raise FileError(f"{path}: the profile needs an `nvidia` or an `amd` section")
    nvidia, amd = (document.get(name, {"gpus": []}) for name in ("nvidia", "amd"))
    for key in ("uuid", "pci_address", "minor"):
        values = [gpu[key] for gpu in (*nvidia["gpus"], *amd["gpus"]) if key in gpu]
        if repeated := [value for value in values if values.count(value) > 1]:
            raise FileError(f"{path}: two GPUs have the {key} {repeated[0]}")
    mig_uuids = [device["uuid"] for gpu in nvidia["gpus"] for device in gpu.get("mig_devices", ())]
    if len(set(mig_uuids)) < len(mig_uuids):
        raise FileError(f"{path}: two MIG devices have the same uuid")
    gpus = tuple(map(_parse_gpu, nvidia["gpus"]))
    try:
        amd_part = AmdProfile(tuple(map(_parse_amd_gpu, amd["gpus"])), amd.get("driver_version"))
    except ValueError as error:
        raise FileError(f"{path}: {error}") from None
    versions = nvidia.get("driver_version"), nvidia.get("cuda_version")
    return SimulatorProfile(document["origin"], *versions, gpus, amd_part)


def parse_reading(name: str, text: str) -> bool | int | None:
    """Parses a value for one of a GPU's readings. Raises ValueError if the schema forbids it."""
    names = [item.name for item in fields(Telemetry)]
    if name not in names:
        raise ValueError(f"{name!r} is not one of {', '.join(names)}")
    gpu = json.loads(SCHEMA_FILE.read_text())["properties"]["nvidia"]["properties"]["gpus"]
    schema = gpu["items"]["properties"][name]
    if text == "unsupported":
        return None
    if schema["type"] == "boolean":
        if text not in ("true", "false"):
            raise ValueError(f"{name} must be true, false or unsupported")
        return text == "true"
    limit = schema.get("maximum", 2**63 - 1)
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) > limit:
        raise ValueError(f"{name} must be a whole number up to {limit}, or unsupported")
    return int(text)


def dump_profile(profile: SimulatorProfile) -> str:
    nvidia = {
        "driver_version": profile.driver_version,
        "cuda_version": profile.cuda_version,
        "gpus": [_dump_gpu(gpu) for gpu in profile.gpus],
    }
    amd = {
        "driver_version": profile.amd.driver_version,
        "gpus": [_known(_dump_pci(g.pci) | asdict(g) | {"pci": None}) for g in profile.amd.gpus],
    }
    document: dict[str, Any] = {"format": FORMAT, "origin": profile.origin}
    document |= {"nvidia": _known(nvidia)} if profile.gpus or not profile.amd.gpus else {}
    document |= {"amd": _known(amd)} if profile.amd.gpus else {}
    return yaml.safe_dump(document, sort_keys=False, explicit_start=True)


def _parse_gpu(values: dict[str, Any]) -> SimulatedGpu:
    def pick(kind: type) -> dict[str, Any]:
        return {item.name: values.get(item.name) for item in fields(kind)}

    pci = _parse_pci(values, PCI_VENDOR)
    meters = Meters(*(values.get(key, {}) for key in METER_KEYS))
    identity, telemetry = Identity(**pick(Identity)), Telemetry(**pick(Telemetry))
    slot_width = values.get("pcie_slot_width")
    return SimulatedGpu(pci, identity, telemetry, parse_structure(values), meters, slot_width)


def _parse_amd_gpu(values: dict[str, Any]) -> AmdGpu:
    own = {item.name: values[item.name] for item in fields(AmdGpu) if item.name in values}
    check(gpu := AmdGpu(_parse_pci(values, amd_kernel.PCI_VENDOR), **own))
    return gpu


def _parse_pci(values: dict[str, Any], vendor: int) -> PciDevice:
    return PciDevice(
        address=values["pci_address"],
        vendor_id=vendor,
        device_id=int(values["pci_device_id"], 16) if "pci_device_id" in values else None,
        class_code=int(values.get("pci_class", "0x030200"), 16),
        numa_node=values.get("numa_node"),
        sriov_capable=values.get("sriov_capable", False),
        bridges=tuple(values.get("pci_bridges", ())),
    )


def _dump_pci(pci: PciDevice) -> dict[str, Any]:
    return {
        "pci_address": pci.address,
        "pci_device_id": None if pci.device_id is None else f"{pci.device_id:#06x}",
        "pci_class": f"{pci.class_code:#08x}",
        "numa_node": pci.numa_node,
        "sriov_capable": pci.sriov_capable,
        "pci_bridges": pci.bridges,
    }


def _dump_gpu(gpu: SimulatedGpu) -> dict[str, Any]:
    return _known(
        asdict(gpu.identity)
        | _dump_pci(gpu.pci)
        | asdict(gpu.telemetry)
        | {"pcie_slot_width": gpu.pcie_slot_width}
        | asdict(gpu.structure, dict_factory=lambda pairs: _known(dict(pairs)))
        | dict(zip(METER_KEYS, asdict(gpu.meters).values(), strict=True))
    )


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, (), {})}
