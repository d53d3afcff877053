"""Changes a host so that its AMD GPUs work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gpunode.host import devices, modules, pci
from gpunode.util.root import Root
from gpunode.vendors.amd import kernel
from gpunode.vendors.amd.models import is_discrete
from gpunode.vendors.interface import DriverInstaller, DriverOptions


@dataclass(frozen=True)
class AmdAdmin:
    """The Admin interface for AMD's GPUs."""

    root: Root

    def prepare(self, dry_run: bool) -> Iterator[str]:
        """Loads amdgpu, and adds the symlinks in /dev/char that udev has not created.

        The kernel creates the device nodes itself.
        """
        if not kernel.find_host_gpus(self.root):
            return
        if not kernel.is_loaded(self.root):
            if not dry_run:
                modules.load(self.root, kernel.MODULE)
            yield f"load the module {kernel.MODULE}"
        for path, number in kernel.existing_nodes(self.root).items():
            if not devices.has_symlink(self.root, number):
                if not dry_run:
                    devices.create_symlink(self.root, path, number)
                yield f"link {devices.symlink_path(number)} to {path}"

    def wanted_modules(self, peer_memory: bool) -> list[str]:
        # A card that is bound to another driver is passed through, or is an old display card.
        gpus = pci.find_gpus(self.root, kernel.PCI_VENDOR) or ()
        return [kernel.MODULE] if any(gpu.driver in (None, kernel.MODULE) for gpu in gpus) else []

    def needs_driver(self, options: DriverOptions) -> bool:
        return bool(options.amd_packages) or any(map(is_discrete, kernel.find_host_gpus(self.root)))

    def driver_installer(
        self, options: DriverOptions, warn: Callable[[str], None]
    ) -> DriverInstaller:
        # The apt code is slow to import, and `prepare` runs before every start of the agent.
        from gpunode.vendors.amd.install import install_driver

        return partial(install_driver, self.root, options.amd_packages)
