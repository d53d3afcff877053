"""What a container needs of the host in order to use a GPU, and how it is handed over."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpunode.model.problems import Problem


@dataclass(frozen=True)
class File:
    host_path: str
    container_paths: tuple[str, ...]
    # The same for every version of the driver.
    name: str
    is_writable: bool = False


@dataclass(frozen=True)
class Parts:
    device_nodes: tuple[str, ...] = ()
    files: tuple[File, ...] = ()


@dataclass(frozen=True)
class Kit:
    """One vendor's, as it is on the host now."""

    vendor: str
    # The first half of its CDI kinds.
    cdi_vendor: str
    common: Parts = Parts()
    # By the ID of each GPU and slice.
    nodes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # By the second half of their CDI names, such as `gds=all`.
    extras: Mapping[str, Parts] = field(default_factory=dict)
    # The extras that every container gets.
    chosen: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # Command lines, run by the runtime as it creates a container.
    hooks: tuple[tuple[str, ...], ...] = ()
    problems: tuple[Problem, ...] = ()


@dataclass(frozen=True)
class Mount:
    container_path: str
    host_path: str
    is_read_only: bool = False


@dataclass(frozen=True)
class Edits:
    """One container's share of an Allocate reply."""

    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    # The host's path by the container's.
    devices: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    cdi_devices: tuple[str, ...] = ()

    def __or__(self, other: "Edits") -> "Edits":
        return Edits(
            {**self.env, **other.env},
            (*self.mounts, *other.mounts),
            {**self.devices, **other.devices},
            {**self.annotations, **other.annotations},
            (*self.cdi_devices, *other.cdi_devices),
        )
