"""What a container needs of the host in order to use a GPU, and how it is handed over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpunode.model.problems import Problem


@dataclass(frozen=True)
class DriverFile:
    host_path: str
    container_paths: tuple[str, ...]
    # The same for every version of the driver.
    name: str
    is_socket: bool = False


@dataclass(frozen=True)
class DeviceSpec:
    device_nodes: tuple[str, ...] = ()
    files: tuple[DriverFile, ...] = ()


@dataclass(frozen=True)
class VendorRuntime:
    """How to ask the vendor's own container runtime for GPUs."""

    # The environment variable in which it takes their IDs.
    variable: str
    # What is mounted as well, at paths that the runtime does not use.
    files: tuple[DriverFile, ...]
    # Whether a handler's program is that runtime, and set up to obey the variable.
    is_usable: Callable[[str], bool] = field(compare=False)


@dataclass(frozen=True)
class InjectionSpec:
    """One vendor's, as it is on the host now."""

    vendor: str
    # The first half of its CDI kinds.
    cdi_vendor: str
    common: DeviceSpec = DeviceSpec()
    # By the ID of each GPU and slice.
    nodes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # By the second half of their CDI names, such as `gds=all`.
    extras: Mapping[str, DeviceSpec] = field(default_factory=dict)
    # The extras that every container gets.
    chosen: tuple[str, ...] = ()
    # Under CDI these replace a pod's own variables.
    env: Mapping[str, str] = field(default_factory=dict)
    # Command lines by name, which the runtime runs in this order as it creates a container.
    hooks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    # Variables that a pod may set otherwise.
    default_env: Mapping[str, str] = field(default_factory=dict)
    # Further places for the common files, where no hook runs.
    direct_files: tuple[DriverFile, ...] = ()
    # The text of each file that the hooks need, by its path on the host.
    hook_files: Mapping[str, str] = field(default_factory=dict)
    runtime: VendorRuntime | None = None


@dataclass(frozen=True)
class Mount:
    container_path: str
    host_path: str
    is_read_only: bool = False


@dataclass(frozen=True)
class ContainerEdits:
    """One container's share of an Allocate reply."""

    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    # The host's path by the container's.
    devices: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    cdi_devices: tuple[str, ...] = ()

    def __or__(self, other: "ContainerEdits") -> "ContainerEdits":
        return ContainerEdits(
            {**self.env, **other.env},
            (*self.mounts, *other.mounts),
            {**self.devices, **other.devices},
            {**self.annotations, **other.annotations},
            (*self.cdi_devices, *other.cdi_devices),
        )


@dataclass(frozen=True)
class Injection:
    """How containers get one vendor's devices, as the parts from which a response is assembled.

    A container's edits are `before`, then those of each of its devices, then `after`. Where several
    of these parts set the same variable or annotation, their values are joined with commas.
    """

    # `cdi`, `runtime` or `direct` for gpunode's own modes, and otherwise the strategies' names.
    mode: str
    # By the ID of each GPU and partition.
    by_device: Mapping[str, ContainerEdits] = field(default_factory=dict)
    before: ContainerEdits = ContainerEdits()
    after: ContainerEdits = ContainerEdits()
    # Whether the mode was chosen by what the container runtime supports, and so may change.
    depends_on_runtime: bool = False
