"""Finds the packages that each kernel needs its own copy of, such as the headers for DKMS."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from gpunode.host import boot
from gpunode.util.root import Root
from gpunode.vendors.nvidia.install.catalogue import Catalogue, NotAvailableError

HEADERS_PREFIX = "linux-headers-"


@dataclass(frozen=True)
class KernelPackages:
    """The packages of one kind that must be installed for the host's kernels."""

    # The version of each package. None leaves the choice of version to apt.
    missing: dict[str, str | None] = field(default_factory=dict)
    # False if the running kernel's package is unavailable. Distributions drop the packages of old
    # kernels, and a disk image is built under the builder's kernel.
    cover_running_kernel: bool = True


def find_headers(root: Root, catalogue: Catalogue) -> KernelPackages:
    """Returns the headers that DKMS needs for the running kernel, the next one and later ones."""
    headers = find_kernel_packages(
        root,
        catalogue,
        HEADERS_PREFIX,
        is_needed=lambda release: not root.exists(f"/lib/modules/{release}/build"),
        describe_failure=lambda release: (
            f"no apt repository has {HEADERS_PREFIX}{release}, so DKMS cannot build the module "
            "for the kernel that boots next. Install a current kernel first."
        ),
    )
    headers.missing.update(missing_metapackages(catalogue, HEADERS_PREFIX))
    return headers


def find_kernel_packages(
    root: Root,
    catalogue: Catalogue,
    prefix: str,
    is_needed: Callable[[str], bool],
    describe_failure: Callable[[str], str],
) -> KernelPackages:
    """Returns the packages named `prefix` + release that the running and the next kernel lack.

    Raises NotAvailableError if the next kernel's package is needed and unavailable. Both
    callbacks are given a kernel release.
    """
    running = boot.running_kernel(root)
    upcoming = next_kernel.release if (next_kernel := boot.next_kernel(root)) else running
    lacking = {
        release
        for release in (running, upcoming)
        if prefix + release not in catalogue.installed and is_needed(release)
    }
    unavailable = {release for release in lacking if prefix + release not in catalogue.available}
    if upcoming in unavailable:
        raise NotAvailableError(describe_failure(upcoming))
    missing = [prefix + release for release in sorted(lacking - unavailable)]
    return KernelPackages(dict.fromkeys(missing), running not in unavailable)


def missing_metapackages(catalogue: Catalogue, prefix: str) -> dict[str, str]:
    """Returns the missing metapackages, such as linux-headers-amd64, that cover later kernels.

    Each is at the version of the installed linux-image metapackage, so that it does not pull in
    a new kernel.
    """
    metapackages = {
        prefix + series[1]: version
        for name, version in catalogue.installed.items()
        if (series := re.fullmatch(r"linux-image-([a-z].*)", name))
    }
    return {
        name: version
        for name, version in metapackages.items()
        if name not in catalogue.installed and version in catalogue.available.get(name, ())
    }
