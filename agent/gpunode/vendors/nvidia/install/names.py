"""What Debian, Ubuntu and NVIDIA call the driver's packages."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from gpunode.host.apt.packages import upstream
from gpunode.host.system import System
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.generations import Flavour
from gpunode.vendors.nvidia.install.request import PackageSource

TOOLKIT = (
    "nvidia-container-toolkit",
    "nvidia-container-toolkit-base",
    "libnvidia-container-tools",
    "libnvidia-container1",
)
# What Fabric Manager needs beside it from NVLink 5 on.
SUBNET_MANAGER = ("nvlsm", "infiniband-diags")
# From here on, NVIDIA's names for Ubuntu leave the branch out.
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
# Debian's libnvcuvid1 and libglx-nvidia0 are libnvidia-tesla-470-nvcuvid1 and
# libglx-nvidia-tesla-470-0 in a Tesla driver.
_TESLA = re.compile(r"(?<=^lib)nvidia-tesla-(?=cuda|nvcuvid|nvoptix)|-tesla(-(?=\d))?")


class Need(Enum):
    """How a part's version relates to that of the set's first package."""

    SAME_VERSION = auto()
    # Some branches have the package, and others have its files in another.
    WHERE_OFFERED = auto()
    ANY_VERSION = auto()


@dataclass(frozen=True)
class Part:
    """One package of the set, under the first of its names that is offered."""

    names: tuple[str, ...]
    need: Need = Need.SAME_VERSION


def driver_parts(
    system: System, source: PackageSource, branch: int, flavour: Flavour
) -> list[Part]:
    """The kernel module first, then what computing needs. Nothing for a display."""
    open_ = "-open" if flavour is Flavour.OPEN else ""
    match system.id, source:
        case "debian", PackageSource.DISTRIBUTION:
            module = (f"nvidia{open_}-kernel-dkms", f"nvidia{open_}-kernel-support")
            libraries = ("libcuda1", "libnvidia-cfg1", "libnvidia-ml1", "libnvidia-nvvm4")
            return named_parts(*module, *libraries, "nvidia-smi", "nvidia-persistenced")
        case "debian", PackageSource.NVIDIA:
            return [
                *named_parts(f"nvidia-kernel{open_}-dkms", "libcuda1", "nvidia-persistenced"),
                Part(("nvidia-driver-cuda", "nvidia-smi")),
            ]
        case "ubuntu", PackageSource.DISTRIBUTION:
            return named_parts(
                f"nvidia-dkms-{branch}-server{open_}",
                f"nvidia-headless-{branch}-server{open_}",
                f"nvidia-utils-{branch}-server",
            )
        case "ubuntu", PackageSource.NVIDIA:
            suffix = f"-{branch}" if branch < FIRST_UNNAMED_BRANCH else ""
            return [
                *named_parts(f"nvidia-dkms{suffix}{open_}", f"nvidia-headless{suffix}{open_}"),
                Part((f"nvidia-utils{suffix}",), Need.WHERE_OFFERED),
                Part(("nvidia-persistenced",), Need.WHERE_OFFERED),
            ]
    raise GpunodeError(
        f"the driver's package names are known for Debian and Ubuntu, and this is {system.name}: "
        "give each with --package"
    )


def named_parts(*names: str) -> list[Part]:
    return [
        Part((name,), Need.SAME_VERSION if is_versioned(name) else Need.ANY_VERSION)
        for name in names
    ]


def fabric_manager_part(source: PackageSource, branch: int) -> Part:
    names = (f"nvidia-fabricmanager-{branch}", "nvidia-fabricmanager")
    return Part(names[::-1] if source is PackageSource.NVIDIA else names)


def is_fabric_manager(name: str) -> bool:
    return "fabricmanager" in name


def is_toolkit(name: str) -> bool:
    return bool(_TOOLKIT.match(name))


def is_driver(name: str) -> bool:
    return bool(_DRIVER.match(name)) and not is_toolkit(name)


def is_versioned(name: str) -> bool:
    """Whether a package must be at the driver's version. A few tools work with any."""
    return is_driver(name) and not _TOOL.match(name) and not name.startswith("linux-")


def may_be_held(name: str) -> bool:
    """A prebuilt module must follow the kernel, and the InfiniBand tools their libraries."""
    return not name.startswith(("linux-", "infiniband-"))


def is_core(name: str) -> bool:
    """The module's source and the CUDA library, of which a host can use one version only."""
    return is_versioned(name) and bool(_MODULE.match(name) or _CUDA_LIBRARY.match(name))


def is_dkms_module(name: str) -> bool:
    return bool(_MODULE.match(name)) and "dkms" in name


def module_flavour(name: str) -> Flavour | None:
    """None for a package that holds no kernel module."""
    if not _MODULE.match(name):
        return None
    return Flavour.OPEN if "-open" in name else Flavour.PROPRIETARY


def driver_version(name: str, version: str) -> str | None:
    """The driver that a package was made for. None if its version is of another kind."""
    number = upstream(version)
    return number if is_driver(name) and re.fullmatch(r"\d{3}(\.\d+)+", number) else None


def comes_with_driver(name: str, version: str) -> bool:
    """Unlike much else that bears NVIDIA's name, such as the CUDA toolkit or a DGX's settings."""
    is_tool_or_module = _TOOL.match(name) or (name.startswith("linux-") and is_driver(name))
    return bool(is_tool_or_module or driver_version(name, version))


def family(name: str) -> str:
    """Returns what a package's name has in common with its names in other branches and flavours."""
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
    """Returns whether a package is a part of the driver that every set brings in its own way."""
    is_native = ":" not in name
    return bool(_INTERNAL.match(name) or _MODULE.match(name) or (is_native and is_core(name)))
