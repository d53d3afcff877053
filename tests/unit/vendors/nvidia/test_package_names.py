import pytest

from gpunode.host.system import System
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install import names
from gpunode.vendors.nvidia.install.catalogue import Catalogue
from gpunode.vendors.nvidia.install.request import PackageSource


@pytest.mark.parametrize("system", ["debian", "ubuntu"])
@pytest.mark.parametrize("source", PackageSource)
@pytest.mark.parametrize("branch", [580, 590])
@pytest.mark.parametrize("flavour", Flavour)
def test_each_set_leads_with_its_one_module(system, source, branch, flavour):
    parts = names.driver_parts(System(system, "", ""), source, branch, flavour)
    module, *others = [name for part in parts for name in part.names]
    assert (names.module_flavour(module), names.is_dkms_module(module)) == (flavour, True)
    assert all(names.is_driver(name) and not names.module_flavour(name) for name in others)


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
def test_modules_from_elsewhere_are_recognised(name, flavour):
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


def test_of_two_builds_of_one_driver_the_modules_own_is_taken():
    offered = {
        "nvidia-dkms-580": ["580.95.05-0ubuntu1", "580.95.05-0ubuntu0.24.04.2"],
        "nvidia-utils-580": ["580.95.05-0ubuntu1", "580.95.05-0ubuntu0.24.04.2"],
        "nvidia-fabricmanager": ["590.48.01-1", "580.95.05-1"],
        "nvidia-persistenced": ["590.48.01-1", "580.65.06-1"],
    }
    chosen = Catalogue({}, offered).select(
        names.named_parts(*offered), "580.95.05-0ubuntu0.24.04.2"
    )
    assert chosen.packages == {name: versions[1] for name, versions in offered.items()}
