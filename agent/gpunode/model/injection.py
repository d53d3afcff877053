"""What a container needs from the host in order to use a GPU, and how it gets that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gpunode.model.problems import Problem


@dataclass(frozen=True)
class DriverFile:
    """A file of the driver that is mounted into containers, such as a library or a socket."""

    host_path: str
    container_paths: tuple[str, ...]
    # The name of our symlink to the file. It is the same for every version of the driver.
    name: str
    is_socket: bool = False


@dataclass(frozen=True)
class DeviceSpec:
    """Device nodes and driver files that go into a container together."""

    device_nodes: tuple[str, ...] = ()
    files: tuple[DriverFile, ...] = ()


@dataclass(frozen=True)
class VendorRuntime:
    """How to ask the vendor's own container runtime, such as NVIDIA's, to inject GPUs."""

    # The environment variable from which the runtime reads the hardware IDs.
    variable: str
    # The files that gpunode mounts as well, at paths that the runtime does not use.
    files: tuple[DriverFile, ...]
    # Returns whether a runtime handler's program is this runtime, set up to honour the variable.
    # Only the DevicePreparer calls it. An InjectionSpec is never part of a snapshot.
    is_usable: Callable[[str], bool] = field(compare=False)


@dataclass(frozen=True)
class InjectionSpec:
    """Everything on the host that containers need in order to use one vendor's GPUs."""

    vendor: str
    # The part of a CDI kind before the slash.
    cdi_vendor: str
    # What every container gets, whichever devices it has.
    common: DeviceSpec = DeviceSpec()
    # Each device's own device nodes, by hardware ID.
    nodes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Optional devices, by the part of their CDI name after the slash, such as `gds=all`.
    extras: Mapping[str, DeviceSpec] = field(default_factory=dict)
    # The names of the extras that the config asks for, which every container gets.
    enabled_extras: tuple[str, ...] = ()
    # Environment variables. With CDI, they override the pod's own.
    env: Mapping[str, str] = field(default_factory=dict)
    # Hook command lines by name. The runtime runs them in this order as it creates a container.
    hooks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    # Environment variables that a pod may override.
    default_env: Mapping[str, str] = field(default_factory=dict)
    # Further mounts of the common files for the direct mode, in which no hook runs.
    direct_files: tuple[DriverFile, ...] = ()
    # The text of each file that the hooks need, by its path on the host.
    hook_files: Mapping[str, str] = field(default_factory=dict)
    runtime: VendorRuntime | None = None


@dataclass(frozen=True)
class Mount:
    """A bind mount in an Allocate response."""

    container_path: str
    host_path: str
    is_read_only: bool = False


@dataclass(frozen=True)
class ContainerEdits:
    """What an Allocate response adds to one container. `a | b` combines two of them."""

    env: Mapping[str, str] = field(default_factory=dict)
    mounts: tuple[Mount, ...] = ()
    # Device nodes: the path on the host, by the path in the container.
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
    # By hardware ID.
    by_device: Mapping[str, ContainerEdits] = field(default_factory=dict)
    before: ContainerEdits = ContainerEdits()
    after: ContainerEdits = ContainerEdits()
    # Whether the mode was chosen by what the container runtime supports, and so may change.
    depends_on_runtime: bool = False
