"""A simulated host: set it up, run the agent on it, and break it while it runs."""

from pathlib import Path

from gpunode.base.errors import GpunodeError
from gpunode.base.files import make_public_directory, write_atomically
from gpunode.base.root import Root
from gpunode.daemon.machine import Machine
from gpunode.hardware import pci
from gpunode.hardware.child import python_command
from gpunode.hardware.nvidia.kernel import PCI_VENDOR
from gpunode.hardware.nvidia.vendor import Nvidia
from gpunode.sim.faults import Faults, load_faults, store_faults
from gpunode.sim.profile import Profile, dump_profile, load_profile
from gpunode.sim.tree import STATE_DIRECTORY, SimulatedRoot, write_tree


class SimulatedHost:
    """All state is in files under the root, which agent, worker and command line share."""

    def __init__(self, root_directory: Path) -> None:
        self.root = SimulatedRoot(root_directory)
        self._profile_file = self.root.path(f"{STATE_DIRECTORY}/profile.yaml")
        self._faults_file = self.root.path(f"{STATE_DIRECTORY}/faults.json")

    def refuse_real_gpus(self) -> None:
        if real := pci.find_gpus(Root(self.root.directory), PCI_VENDOR):
            raise GpunodeError(
                f"this host has a real GPU at {real[0].address}, whose device nodes a simulation "
                "would replace; use `gpunode demo` instead"
            )

    def install(self, profile: Profile) -> None:
        """Fit the profile's GPUs. Faults stay until they are cleared or the host reboots."""
        self.refuse_real_gpus()
        make_public_directory(self._profile_file.parent)
        write_atomically(self._profile_file, dump_profile(profile))
        write_tree(self.root, profile, self.faults.module_loaded)

    def inject(self, faults: Faults) -> None:
        write_tree(self.root, self.profile, faults.module_loaded)
        store_faults(self._faults_file, faults)

    @property
    def is_installed(self) -> bool:
        return self._profile_file.exists()

    @property
    def profile(self) -> Profile:
        return load_profile(self._profile_file)

    @property
    def faults(self) -> Faults:
        return load_faults(self._faults_file)

    @property
    def nvidia(self) -> Nvidia:
        return Nvidia(self.root, python_command("gpunode.sim.worker", str(self.root.directory)))

    @property
    def machine(self) -> Machine:
        return Machine(self.root, (self.nvidia,), simulated=True)
