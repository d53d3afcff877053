"""Checks gpunode's package names against those that Debian, Ubuntu and NVIDIA publish."""

import pytest

from gpunode.host.os_release import OsRelease
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install import names
from gpunode.vendors.nvidia.install.catalogue import Catalogue
from gpunode.vendors.nvidia.install.request import PackageSource

OPEN, PROPRIETARY = Flavour.OPEN, Flavour.PROPRIETARY
DEBIAN_USERSPACE = (
    "libcuda1 libnvidia-cfg1 libnvidia-ml1 libnvidia-nvvm4 nvidia-smi nvidia-persistenced"
)
NVIDIA_DEBIAN_USERSPACE = "libcuda1 nvidia-persistenced nvidia-driver-cuda|nvidia-smi"
# The kernel module comes first. As in a Depends field, a bar separates alternatives.
PUBLISHED_NAMES = {
    ("debian", "distribution", 550): {
        PROPRIETARY: f"nvidia-kernel-dkms nvidia-kernel-support {DEBIAN_USERSPACE}",
        OPEN: f"nvidia-open-kernel-dkms nvidia-open-kernel-support {DEBIAN_USERSPACE}",
    },
    ("debian", "nvidia", 580): {
        PROPRIETARY: f"nvidia-kernel-dkms {NVIDIA_DEBIAN_USERSPACE}",
        OPEN: f"nvidia-kernel-open-dkms {NVIDIA_DEBIAN_USERSPACE}",
    },
    ("debian", "nvidia", 590): {
        PROPRIETARY: f"nvidia-kernel-dkms {NVIDIA_DEBIAN_USERSPACE}",
        OPEN: f"nvidia-kernel-open-dkms {NVIDIA_DEBIAN_USERSPACE}",
    },
    ("ubuntu", "distribution", 580): {
        PROPRIETARY: "nvidia-dkms-580-server nvidia-headless-580-server nvidia-utils-580-server",
        OPEN: "nvidia-dkms-580-server-open nvidia-headless-580-server-open nvidia-utils-580-server",
    },
    ("ubuntu", "distribution", 590): {
        PROPRIETARY: "nvidia-dkms-590-server nvidia-headless-590-server nvidia-utils-590-server",
        OPEN: "nvidia-dkms-590-server-open nvidia-headless-590-server-open nvidia-utils-590-server",
    },
    ("ubuntu", "nvidia", 580): {
        PROPRIETARY: "nvidia-dkms-580 nvidia-headless-580 nvidia-utils-580 nvidia-persistenced",
        OPEN: "nvidia-dkms-580-open nvidia-headless-580-open nvidia-utils-580 nvidia-persistenced",
    },
    ("ubuntu", "nvidia", 590): {
        PROPRIETARY: "nvidia-dkms nvidia-headless nvidia-utils nvidia-persistenced",
        OPEN: "nvidia-dkms-open nvidia-headless-open nvidia-utils nvidia-persistenced",
    },
}


@pytest.mark.parametrize(("system", "source", "branch"), PUBLISHED_NAMES)
@pytest.mark.parametrize("flavour", Flavour)
def test_a_driver_is_installed_under_its_published_names(system, source, branch, flavour):
    packages = names.driver_packages(
        OsRelease(system, "", ""), PackageSource(source), branch, flavour
    )
    chosen = " ".join("|".join(package.names) for package in packages)
    assert chosen == PUBLISHED_NAMES[system, source, branch][flavour]


@pytest.mark.parametrize(("system", "source", "branch"), PUBLISHED_NAMES)
@pytest.mark.parametrize("flavour", Flavour)
def test_published_names_are_recognised_as_the_driver(system, source, branch, flavour):
    module, *others = PUBLISHED_NAMES[system, source, branch][flavour].replace("|", " ").split()
    assert (names.module_flavour(module), names.is_dkms_module(module)) == (flavour, True)
    assert all(names.is_driver(name) and not names.module_flavour(name) for name in others)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("distribution", ("nvidia-fabricmanager-580", "nvidia-fabricmanager")),
        ("nvidia", ("nvidia-fabricmanager", "nvidia-fabricmanager-580")),
    ],
)
def test_fabric_manager_is_looked_for_under_the_sources_own_name_first(source, expected):
    assert names.fabric_manager_package(PackageSource(source), 580).names == expected


@pytest.mark.parametrize(
    "name",
    ["linux-image-6.8.0-1015-nvidia", "linux-nvidia", "nvidia-container-toolkit", "libcudart12"],
)
def test_a_kernel_a_toolkit_or_a_runtime_library_is_not_the_driver(name):
    assert not names.is_driver(name)


@pytest.mark.parametrize(
    ("name", "flavour"),
    [
        ("nvidia-tesla-470-kernel-dkms", Flavour.PROPRIETARY),
        ("linux-modules-nvidia-580-server-open-6.8.0-85-generic", Flavour.OPEN),
        ("nvidia-fs-dkms", None),
    ],
)
def test_kernel_modules_that_gpunode_does_not_install_are_recognised(name, flavour):
    assert names.module_flavour(name) == flavour


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("libnvidia-fbc1-535-server", "libnvidia-fbc1"),
        ("libnvidia-gl-570:i386", "libnvidia-gl:i386"),
        ("nvidia-driver-570-server-open", "nvidia-driver"),
        ("xserver-xorg-video-nvidia-570-server", "xserver-xorg-video-nvidia"),
        ("nvidia-opencl-icd", "nvidia-opencl-icd"),
        ("nvlink5-570", "nvlink5"),
        ("libnvidia-tesla-encode1", "libnvidia-encode1"),
        ("libnvidia-tesla-470-nvoptix1", "libnvoptix1"),
        ("libglx-nvidia-tesla-470-0", "libglx-nvidia0"),
        ("nvidia-tesla-535-vulkan-icd", "nvidia-vulkan-icd"),
    ],
)
def test_a_family_is_the_name_without_its_branch_and_variant(name, family):
    assert names.family(name) == family


def test_of_two_builds_of_one_driver_the_kernel_modules_revision_is_chosen():
    available = {
        "nvidia-dkms-580": ["580.95.05-0ubuntu1", "580.95.05-0ubuntu0.24.04.2"],
        "nvidia-utils-580": ["580.95.05-0ubuntu1", "580.95.05-0ubuntu0.24.04.2"],
        "nvidia-fabricmanager": ["590.48.01-1", "580.95.05-1"],
        "nvidia-persistenced": ["590.48.01-1", "580.65.06-1"],
    }
    chosen = Catalogue({}, available).select(
        names.wanted_packages(*available), "580.95.05-0ubuntu0.24.04.2"
    )
    assert chosen.packages == {name: versions[1] for name, versions in available.items()}
