"""Changes a host so that its NVIDIA GPUs work.

The `install` package is imported only where it is used, since it is slow to import and `prepare`
runs before every start of the agent.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.interface import DriverInstaller, DriverOptions
from gpunode.vendors.nvidia import kernel
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.prepare import prepare


@dataclass(frozen=True)
class NvidiaAdmin:
    """The Admin interface for NVIDIA's GPUs."""

    root: Root

    def prepare(self, dry_run: bool) -> Iterator[str]:
        return prepare(self.root, dry_run)

    def wanted_modules(self, peer_memory: bool) -> list[str]:
        from gpunode.vendors.nvidia.install import switch_modules

        gpu_modules = kernel.wanted_modules(self.root, peer_memory)
        return gpu_modules + switch_modules.wanted_modules(self.root)

    def needs_driver(self, options: DriverOptions) -> bool:
        return bool(kernel.find_host_gpus(self.root))

    def driver_installer(
        self, options: DriverOptions, warn: Callable[[str], None]
    ) -> DriverInstaller:
        from gpunode.vendors.nvidia.install.installer import install_driver
        from gpunode.vendors.nvidia.install.request import InstallRequest, PackageSource

        if not options.version:
            raise GpunodeError("NVIDIA's driver needs --version (gpunode_driver_version)")
        request = InstallRequest(
            version=options.version,
            source=PackageSource(options.source),
            flavour=None if options.flavour == "auto" else Flavour(options.flavour),
            fabric_manager={"auto": None, "yes": True, "no": False}[options.fabric_manager],
            toolkit_version=options.toolkit_version,
            packages=options.packages,
            repositories=options.repositories,
            keys=options.keys,
            force=options.force,
        )
        return partial(install_driver, self.root, request, warn)
