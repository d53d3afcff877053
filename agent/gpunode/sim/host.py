"""Installs a simulated host, gives the agent access to it, and injects faults while it runs."""

import os
import uuid
from collections.abc import Collection
from pathlib import Path

from gpunode.daemon.machine import ADVERTISED_FILE, Machine
from gpunode.health.store import LEDGER, LedgerStore
from gpunode.host import kmsg
from gpunode.host.boot import BOOT_ID
from gpunode.sim import events
from gpunode.sim.amd_tree import device_nodes, install_gpus
from gpunode.sim.faults import Faults, load_faults, store_faults
from gpunode.sim.files import bridges_above
from gpunode.sim.profile import SimulatorProfile, dump_profile, load_profile
from gpunode.sim.tree import STATE_DIRECTORY, SimulatedRoot, write_tree
from gpunode.util.errors import GpunodeError
from gpunode.util.files import make_public_directory, write_atomically
from gpunode.util.root import Root
from gpunode.util.worker_client import python_command
from gpunode.vendors.amd.vendor import Amd
from gpunode.vendors.interface import Vendor
from gpunode.vendors.nvidia.vendor import Nvidia
from gpunode.vendors.registry import real_vendors

CHANNELS = ("log", "nvml")


class SimulatedHost:
    """A simulated host. Its state is in files, which the agent, its workers and commands share."""

    def __init__(self, root_directory: Path) -> None:
        self.root = SimulatedRoot(root_directory)
        self._profile_file = self.root.path(f"{STATE_DIRECTORY}/profile.yaml")
        self._faults_file = self.root.path(f"{STATE_DIRECTORY}/faults.json")

    def refuse_real_gpus(self, profile: SimulatorProfile) -> None:
        """Raises GpunodeError if the simulation would take the place of a real GPU."""
        nodes = device_nodes(list(install_gpus(profile.amd, 0, Faults())))
        vendors = real_vendors(Root(self.root.directory))
        real = [gpu.address for vendor in vendors for gpu in vendor.source.pci_gpus() or ()]
        for path, number in nodes.items():
            if self.root.device_number(path) not in (None, os.makedev(*number)):
                real.append(path)
        if real:
            raise GpunodeError(
                f"this host has a real GPU at {real[0]}, which a simulation would replace; "
                "use `gpunode demo` instead"
            )

    def install(self, profile: SimulatorProfile) -> None:
        """Installs the profile's GPUs. Existing faults stay until they are cleared or a reboot."""
        self.refuse_real_gpus(profile)
        make_public_directory(self._profile_file.parent)
        write_atomically(self._profile_file, dump_profile(profile))
        write_tree(self.root, profile, self.faults)
        for stream in (kmsg.DEVICE, events.QUEUE):
            self.root.path(stream).touch()
        if not self.root.exists(BOOT_ID):
            write_atomically(self.root.path(BOOT_ID), f"{uuid.uuid4()}\n")

    def inject(self, faults: Faults) -> None:
        write_tree(self.root, self.profile, faults)
        store_faults(self._faults_file, faults)

    def raise_xid(
        self,
        gpu: int,
        number: int,
        instance: int | None = None,
        channels: Collection[str] = CHANNELS,
    ) -> None:
        slot = self.profile.gpus[gpu].pci.address.rpartition(".")[0]
        location = slot if instance is None else f"{slot} GPU-I:{instance:02}"
        if "nvml" in channels:
            events.enqueue(self.root, [events.QueuedXid(gpu, number, instance)])
        if "log" in channels:
            self.log(f"NVRM: Xid (PCI:{location}): {number}, pid=4242, name=trainer, simulated")

    def log_amdgpu(self, gpu: int, text: str) -> None:
        self.log(f"amdgpu {self.profile.pci_devices[gpu].address}: amdgpu: {text}")

    def raise_sxid(self, number: int) -> None:
        self.log(f"nvidia-nvswitch0: SXid (PCI:0000:07:00.0): {number}, Fatal, simulated")

    def raise_pcie_error(self, gpu: int) -> None:
        bridge = bridges_above(self.profile.pci_devices[gpu])[-1]
        severity = "severity=Uncorrectable (Fatal), type=simulated"
        self.log(f"pcieport {bridge}: PCIe Bus Error: {severity}")

    def log(self, *messages: str) -> None:
        events.write_log(self.root, messages)

    @property
    def is_installed(self) -> bool:
        return self._profile_file.exists()

    @property
    def profile(self) -> SimulatorProfile:
        return load_profile(self._profile_file)

    @property
    def faults(self) -> Faults:
        return load_faults(self._faults_file)

    @property
    def nvidia(self) -> Nvidia:
        return Nvidia(self.root, python_command("gpunode.sim.worker", str(self.root.directory)))

    @property
    def amd(self) -> Amd:
        return Amd(self.root, python_command("gpunode.sim.amd_worker", str(self.root.directory)))

    @property
    def vendors(self) -> tuple[Vendor, ...]:
        return self.nvidia, self.amd

    def machine(self, profile_name: str) -> Machine:
        """Each profile is a host of its own, whose GPUs no other one misses."""
        suffix = f"-simulated-{Path(profile_name).stem}.json"
        store = LedgerStore(self.root, LEDGER.removesuffix(".json") + suffix)
        advertised = ADVERTISED_FILE.removesuffix(".json") + suffix
        log = events.SimulatedKernelLog(self.root)
        return Machine(
            self.root, self.vendors, log, store, simulated=True, advertised_path=advertised
        )
