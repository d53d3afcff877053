"""The list of supported GPU vendors, and queries across all of them."""

from collections.abc import Sequence

from gpunode.config.profile import InjectionConfig
from gpunode.config.settings import Config
from gpunode.util.root import Root
from gpunode.vendors.amd.vendor import Amd
from gpunode.vendors.interface import ContainerToolkit, Vendor
from gpunode.vendors.nvidia.vendor import Nvidia

# The first is the default: a bare GPU index names one of its GPUs, and a host without any GPU gets
# its driver.
VENDORS = (Nvidia, Amd)


def real_vendors(root: Root) -> tuple[Vendor, ...]:
    """Returns every vendor, set up for the host's real GPUs and not for simulated ones."""
    return tuple(vendor_class(root) for vendor_class in VENDORS)


def container_toolkit(root: Root) -> ContainerToolkit:
    """Returns the container toolkit. The runtime's configuration supports exactly one."""
    [toolkit] = (vendor.toolkit for vendor in real_vendors(root) if vendor.toolkit)
    return toolkit


def injection_configs(vendors: Sequence[Vendor], config: Config) -> list[InjectionConfig]:
    """Returns the injection settings of every config profile, for the vendors that have GPUs here.

    On a host without GPUs, it returns those of every vendor.
    """
    present = [vendor for vendor in vendors if vendor.source.pci_gpus()] or vendors
    profiles = config.base_profile, *config.profiles.values()
    return [vendor.devices.injection_config(profile) for vendor in present for profile in profiles]
