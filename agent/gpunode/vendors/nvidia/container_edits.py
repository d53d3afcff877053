"""Finds the device nodes, files and hooks that a container needs to use NVIDIA's GPUs."""

from collections.abc import Iterator
from functools import partial

from gpunode.config.profile import InjectionConfig
from gpunode.host import pci, programs
from gpunode.model import DeviceSpec, Gpu, InjectionSpec, Inventory, VendorRuntime
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel, problems
from gpunode.vendors.nvidia.cdi_hooks import hook_commands, own_hook_files
from gpunode.vendors.nvidia.driver_files import (
    CUDA,
    MULTIARCH,
    driver_files,
    existing,
    libraries_in,
)
from gpunode.vendors.nvidia.library import SONAME
from gpunode.vendors.nvidia.runtime import HANDLER_PROGRAM, OPERATOR_TOOLKIT, obeys_visible_devices

CDI_VENDOR = "k8s.device-plugin.nvidia.com"
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
IMEX = "imex-channel"
IMEX_NODES = "/dev/nvidia-caps-imex-channels"
# These IMEX channels stay in the CDI specs even if the config does not ask for them, because a
# pod's checkpointed response may still name one.
DEFAULT_CHANNELS = range(64)
RUNTIMES = (HANDLER_PROGRAM, f"{HANDLER_PROGRAM}-hook", f"{OPERATOR_TOOLKIT}/{HANDLER_PROGRAM}")
# Most CUDA images have this directory in LD_LIBRARY_PATH, which the loader searches before the ld
# cache.
IMAGE_LIBRARY_PATH = "/usr/local/nvidia/lib64"
# Debian's loader searches this directory last. The usual directories cannot be used with NVIDIA's
# runtime, which creates symlinks there and fails if a mount is in the way.
SPARE_LIBRARY_PATH = "/usr/lib"


def imex_node(channel: int) -> str:
    return f"{IMEX_NODES}/channel{channel}"


def find_injection_spec(root: Root, inventory: Inventory, config: InjectionConfig) -> InjectionSpec:
    """Returns what containers need from this host, with a problem for anything that is missing."""
    version = inventory.driver.version or ""
    files = driver_files(root, version)
    extras = _optional_devices(root, config)
    requested = [f"{name}=all" for name in config.features]
    requested += [f"{IMEX}={channel}" for channel in config.imex_channels]
    chosen = tuple(dict.fromkeys(name for name in requested if extras[name].device_nodes))

    found = []
    for name in dict.fromkeys(name for name in requested if name not in chosen):
        is_needed = config.imex_required and name.startswith(IMEX)
        found.append(problems.extra_missing(name.removesuffix("=all"), is_needed))
    names = {file.name for file in files}
    if config.needs_toolkit:
        if not any(programs.find(root, program) for program in RUNTIMES):
            found.append(problems.no_toolkit())
    elif CUDA not in names and inventory.healthy_count:
        # libcuda is certainly missing only if NVML's library and the module were found. Otherwise
        # the driver may be somewhere that was not searched.
        found.append(problems.cuda_missing(version, SONAME in names and kernel.is_loaded(root)))
    return InjectionSpec(
        inventory.vendor,
        CDI_VENDOR,
        DeviceSpec(inventory.shared_device_nodes, files),
        {device: nodes for gpu in inventory.gpus for device, nodes in _nodes_by_device(root, gpu)},
        extras,
        chosen,
        # Without this, NVIDIA's runtime would act on an image's NVIDIA_VISIBLE_DEVICES=all on hosts
        # where it is the default runtime.
        {VISIBLE_DEVICES: "void"},
        dict(hook_commands(root, inventory, files, config.hook_program)),
        tuple(found),
        default_env={"TRITON_LIBCUDA_PATH": MULTIARCH},
        direct_files=libraries_in(IMAGE_LIBRARY_PATH, files) if config.prefer_host_driver else (),
        hook_files=own_hook_files(),
        # The libraries are mounted as well, because NVIDIA's runtime omits those that the image's
        # NVIDIA_DRIVER_CAPABILITIES does not ask for.
        runtime=VendorRuntime(
            VISIBLE_DEVICES,
            libraries_in(SPARE_LIBRARY_PATH, files),
            partial(obeys_visible_devices, root),
        ),
    )


def _nodes_by_device(root: Root, gpu: Gpu) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the ID and the device nodes of a GPU, and of each of its MIG devices."""
    if not gpu.device_nodes:
        return
    names = root.names(f"{pci.DEVICES}/{gpu.pci_address}/drm") or ()
    graphics = _present(root, *(f"/dev/dri/{name}" for name in names))
    mig_devices = [mig for mig in gpu.topology.slices if mig.device_nodes]
    # A GPU that has MIG on and is advertised whole can run a job only in its MIG devices.
    capability_nodes = dict.fromkeys(node for mig in mig_devices for node in mig.device_nodes)
    yield gpu.id, (*gpu.device_nodes, *graphics, *capability_nodes)
    for mig in mig_devices:
        own_graphics = graphics if mig.profile.endswith("+gfx") else ()
        yield mig.id, (*gpu.device_nodes, *own_graphics, *mig.device_nodes)


def _present(root: Root, *nodes: str) -> tuple[str, ...]:
    return tuple(node for node in nodes if root.device_number(node) is not None)


def _optional_devices(root: Root, config: InjectionConfig) -> dict[str, DeviceSpec]:
    """Returns what each feature and IMEX channel adds to a container, by its CDI name."""

    def nodes(directory: str, *prefixes: str) -> tuple[str, ...]:
        names = (name for name in root.names(directory) or () if name.startswith(prefixes))
        return _present(root, *(f"{directory}/{name}" for name in names))

    present = set(root.names(IMEX_NODES) or ())
    channels = [*config.imex_channels, *(n for n in DEFAULT_CHANNELS if f"channel{n}" in present)]
    return {
        "gds=all": DeviceSpec(
            nodes("/dev", "nvidia-fs"), tuple(existing(root, "/run/udev", "/etc/cufile.json"))
        ),
        "mofed=all": DeviceSpec(nodes("/dev/infiniband", "uverbs", "rdma_cm")),
        "gdrcopy=all": DeviceSpec(_present(root, "/dev/gdrdrv")),
        **{
            f"{IMEX}={channel}": DeviceSpec(_present(root, imex_node(channel)))
            for channel in channels
        },
    }
