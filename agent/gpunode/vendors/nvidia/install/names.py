"""The names that Debian, Ubuntu and NVIDIA's repositories give to the driver's packages.

A branch is the first number of a driver version, such as 550. A flavour is the open or the
proprietary kernel module.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

from gpunode.host.apt.packages import upstream_version
from gpunode.host.os_release import OsRelease
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install.request import PackageSource

TOOLKIT = (
    "nvidia-container-toolkit",
    "nvidia-container-toolkit-base",
    "libnvidia-container-tools",
    "libnvidia-container1",
)
# From NVLink 5 on, Fabric Manager also needs these packages.
SUBNET_MANAGER = ("nvlsm", "infiniband-diags")
# From this branch on, the names of NVIDIA's packages for Ubuntu do not include the branch.
FIRST_UNNAMED_BRANCH = 590

_TOOLKIT = re.compile(r"(lib)?nvidia-(container|docker)")
_DRIVER = re.compile(
    r"(lib[\w-]*|firmware-|xserver-xorg-video-|linux-(modules|objects|signatures)-)?nvidia"
    r"|cuda-drivers|libcuda(1|debugger)|libnv(cuvid|optix|sdm)|libxnvctrl|nvlink5"
)
_MODULE = re.compile(
    r"nvidia-([\w-]*kernel(-open)?-dkms|dkms)|linux-modules-nvidia-\d{3}(-server)?(-open)?-\d"
)
_CUDA_LIBRARY = re.compile(r"libcuda1|libnvidia-(compute|tesla[\w-]*-cuda1)")
_TOOL = re.compile(r"nvidia-(modprobe|persistenced|settings|xconfig)|libxnvctrl")
_INTERNAL = re.compile(
    r"firmware-nvidia|nvidia-([\w-]+-)?(kernel|firmware|headless|alternative|legacy-check)\b"
)
_BRANCH = re.compile(r"-(\d{3})(\.\d+)*(?=[-:]|$)")
_SERVER = re.compile(r"-server(?=[-:]|$)")
_OPEN = re.compile(r"-open(?=[-:]|$)")
# In Debian's Tesla drivers, libnvcuvid1 is called libnvidia-tesla-470-nvcuvid1, and libglx-nvidia0
# is called libglx-nvidia-tesla-470-0.
_TESLA = re.compile(r"(?<=^lib)nvidia-tesla-(?=cuda|nvcuvid|nvoptix)|-tesla(-(?=\d))?")


class VersionRule(Enum):
    """How a package's version must relate to the version that is chosen for its set."""

    SAME = auto()
    # The package is optional, because some branches ship its files in another package.
    SAME_IF_AVAILABLE = auto()
    ANY = auto()


@dataclass(frozen=True)
class WantedPackage:
    """One package of a set. It is installed under the first of its names that is available."""

    names: tuple[str, ...]
    rule: VersionRule = VersionRule.SAME


def driver_packages(
    system: OsRelease, source: PackageSource, branch: int, flavour: Flavour
) -> list[WantedPackage]:
    """Returns the packages of a compute-only driver, with the kernel module first."""
    open_ = "-open" if flavour is Flavour.OPEN else ""
    match system.id, source:
        case "debian", PackageSource.DISTRIBUTION:
            module = (f"nvidia{open_}-kernel-dkms", f"nvidia{open_}-kernel-support")
            libraries = ("libcuda1", "libnvidia-cfg1", "libnvidia-ml1", "libnvidia-nvvm4")
            return wanted_packages(*module, *libraries, "nvidia-smi", "nvidia-persistenced")
        case "debian", PackageSource.NVIDIA:
            return [
                *wanted_packages(f"nvidia-kernel{open_}-dkms", "libcuda1", "nvidia-persistenced"),
                WantedPackage(("nvidia-driver-cuda", "nvidia-smi")),
            ]
        case "ubuntu", PackageSource.DISTRIBUTION:
            return wanted_packages(
                f"nvidia-dkms-{branch}-server{open_}",
                f"nvidia-headless-{branch}-server{open_}",
                f"nvidia-utils-{branch}-server",
            )
        case "ubuntu", PackageSource.NVIDIA:
            suffix = f"-{branch}" if branch < FIRST_UNNAMED_BRANCH else ""
            return [
                *wanted_packages(f"nvidia-dkms{suffix}{open_}", f"nvidia-headless{suffix}{open_}"),
                WantedPackage((f"nvidia-utils{suffix}",), VersionRule.SAME_IF_AVAILABLE),
                WantedPackage(("nvidia-persistenced",), VersionRule.SAME_IF_AVAILABLE),
            ]
    raise GpunodeError(
        f"gpunode knows the driver's package names only for Debian and Ubuntu, and this host runs "
        f"{system.name}. Name each package with --package."
    )


def wanted_packages(*names: str) -> list[WantedPackage]:
    """Returns these packages, each with the version rule that its name implies."""
    return [
        WantedPackage((name,), VersionRule.SAME if needs_driver_version(name) else VersionRule.ANY)
        for name in names
    ]


def fabric_manager_package(source: PackageSource, branch: int) -> WantedPackage:
    """Returns Fabric Manager's package. The source decides which of its two names is preferred."""
    names = (f"nvidia-fabricmanager-{branch}", "nvidia-fabricmanager")
    return WantedPackage(names[::-1] if source is PackageSource.NVIDIA else names)


def is_fabric_manager(name: str) -> bool:
    return "fabricmanager" in name


def is_toolkit(name: str) -> bool:
    return bool(_TOOLKIT.match(name))


def is_driver(name: str) -> bool:
    """Returns whether a package has a driver package's name. The container toolkit's do not."""
    return bool(_DRIVER.match(name)) and not is_toolkit(name)


def needs_driver_version(name: str) -> bool:
    """Returns whether a package must be at the driver's version.

    A few tools work with any driver, and a prebuilt kernel module has the kernel's version.
    """
    return is_driver(name) and not _TOOL.match(name) and not name.startswith("linux-")


def may_be_held(name: str) -> bool:
    """Returns whether a package may be pinned and held.

    A prebuilt kernel module must be upgraded with the kernel, and the InfiniBand tools with their
    libraries.
    """
    return not name.startswith(("linux-", "infiniband-"))


def is_core(name: str) -> bool:
    """Returns whether a package is the kernel module's source or the CUDA driver library.

    A host can use only one version of these.
    """
    return needs_driver_version(name) and bool(_MODULE.match(name) or _CUDA_LIBRARY.match(name))


def is_dkms_module(name: str) -> bool:
    return bool(_MODULE.match(name)) and "dkms" in name


def module_flavour(name: str) -> Flavour | None:
    """Returns the flavour of the kernel module in a package, or None if it contains none."""
    if not _MODULE.match(name):
        return None
    return Flavour.OPEN if "-open" in name else Flavour.PROPRIETARY


def driver_version(name: str, version: str) -> str | None:
    """Returns the driver version that a package was built for, or None if there is none."""
    number = upstream_version(version)
    return number if is_driver(name) and re.fullmatch(r"\d{3}(\.\d+)+", number) else None


def comes_with_driver(name: str, version: str) -> bool:
    """Returns whether a package is released as part of the driver.

    Many packages with NVIDIA in their names are not, such as the CUDA toolkit or DGX settings.
    """
    is_tool_or_module = _TOOL.match(name) or (name.startswith("linux-") and is_driver(name))
    return bool(is_tool_or_module or driver_version(name, version))


def family(name: str) -> str:
    """Returns a package's name without its branch and its -server, -open or Tesla variant.

    Packages of one family, such as libnvidia-encode, replace each other when the driver changes.
    """
    for variant in (_BRANCH, _SERVER, _OPEN, _TESLA):
        name = variant.sub("", name)
    return name


def named_branch(name: str) -> int | None:
    """Returns the branch that is part of a package's name, if any."""
    return int(found[1]) if (found := _BRANCH.search(name)) else None


def is_server(name: str) -> bool:
    """Returns whether a package belongs to one of Ubuntu's -server drivers."""
    return bool(_SERVER.search(name))


def is_open(name: str) -> bool:
    """Returns whether a package is the variant for the open kernel module."""
    return bool(_OPEN.search(name))


def is_internal(name: str) -> bool:
    """Returns whether a package is an internal part of the driver, such as its firmware.

    Every driver pulls in these parts under its own names, so they need no separate replacement.
    """
    is_native = ":" not in name
    return bool(_INTERNAL.match(name) or _MODULE.match(name) or (is_native and is_core(name)))
