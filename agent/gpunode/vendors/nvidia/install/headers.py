"""The kernel headers that DKMS builds the module against."""

import re
from dataclasses import dataclass, field

from gpunode.host import boot
from gpunode.util.root import Root
from gpunode.vendors.nvidia.install.catalogue import Catalogue, NotOfferedError

PREFIX = "linux-headers-"


@dataclass(frozen=True)
class Headers:
    # None leaves the choice of version to apt.
    missing: dict[str, str | None] = field(default_factory=dict)
    # Distributions drop the headers of old kernels, and an image is baked under a foreign one.
    cover_running_kernel: bool = True


def find_headers(root: Root, catalogue: Catalogue) -> Headers:
    running = boot.running_kernel(root)
    upcoming = chosen.release if (chosen := boot.next_kernel(root)) else running
    lacking = {
        release
        for release in (running, upcoming)
        if PREFIX + release not in catalogue.installed
        and not root.exists(f"/lib/modules/{release}/build")
    }
    unobtainable = {release for release in lacking if PREFIX + release not in catalogue.offered}
    if upcoming in unobtainable:
        raise NotOfferedError(
            f"no repository offers {PREFIX}{upcoming}, so the module cannot be built for the "
            "kernel that boots next: install a current kernel first"
        )
    missing: dict[str, str | None] = {
        PREFIX + each: None for each in sorted(lacking - unobtainable)
    }
    missing |= kernel_metapackage_twins(catalogue, PREFIX)
    return Headers(missing, running not in unobtainable)


def kernel_metapackage_twins(catalogue: Catalogue, prefix: str) -> dict[str, str | None]:
    """Returns the missing metapackages, such as linux-headers-amd64, that cover later kernels.

    Each is at the version of the installed linux-image metapackage, so that it brings no kernel.
    """
    twins = {
        prefix + series[1]: version
        for name, version in catalogue.installed.items()
        if (series := re.fullmatch(r"linux-image-([a-z].*)", name))
    }
    return {
        name: version
        for name, version in twins.items()
        if name not in catalogue.installed and version in catalogue.offered.get(name, ())
    }
