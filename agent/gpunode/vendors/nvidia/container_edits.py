"""What a container needs for NVIDIA's GPUs, as found on the host."""

from collections.abc import Iterator
from functools import partial

from gpunode.config.profile import InjectionConfig
from gpunode.host import pci, programs
from gpunode.model import DeviceSpec, Gpu, InjectionSpec, Inventory, VendorRuntime
from gpunode.util.root import Root
from gpunode.vendors.nvidia import kernel, problems
from gpunode.vendors.nvidia.driver_files import (
    CUDA,
    MULTIARCH,
    driver_files,
    existing,
    libraries_in,
)
from gpunode.vendors.nvidia.hooks import hook_commands, own_hook_files
from gpunode.vendors.nvidia.library import SONAME
from gpunode.vendors.nvidia.runtime import HANDLER_PROGRAM, OPERATOR_TOOLKIT, obeys_visible_devices

CDI_VENDOR = "k8s.device-plugin.nvidia.com"
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
IMEX = "imex-channel"
IMEX_NODES = "/dev/nvidia-caps-imex-channels"
# These are kept in place unasked, for the replays of pods that were given one earlier.
USUAL_CHANNELS = range(64)
RUNTIMES = (HANDLER_PROGRAM, f"{HANDLER_PROGRAM}-hook", f"{OPERATOR_TOOLKIT}/{HANDLER_PROGRAM}")
# Most CUDA images have this in LD_LIBRARY_PATH, which the loader searches before their ld cache.
IMAGE_LIBRARY_PATH = "/usr/local/nvidia/lib64"
# Debian's loader searches this last. NVIDIA's runtime makes links in the usual directories, and
# fails where a mount is in the way.
SPARE_LIBRARY_PATH = "/usr/lib"


def imex_node(channel: int) -> str:
    return f"{IMEX_NODES}/channel{channel}"


def find_injection_spec(root: Root, inventory: Inventory, config: InjectionConfig) -> InjectionSpec:
    version = inventory.driver.version or ""
    files = driver_files(root, version)
    extras = _extras(root, config)
    asked = [f"{name}=all" for name in config.features]
    asked += [f"{IMEX}={channel}" for channel in config.imex_channels]
    chosen = tuple(dict.fromkeys(name for name in asked if extras[name].device_nodes))

    found = []
    for name in dict.fromkeys(name for name in asked if name not in chosen):
        is_needed = config.imex_required and name.startswith(IMEX)
        found.append(problems.extra_missing(name.removesuffix("=all"), is_needed))
    names = {file.name for file in files}
    if config.needs_toolkit:
        found += (
            [] if any(programs.find(root, each) for each in RUNTIMES) else [problems.no_toolkit()]
        )
    elif CUDA not in names and inventory.healthy_count:
        # Without NVML's file and a module in sight, we cannot be sure that we looked everywhere.
        found.append(problems.cuda_missing(version, SONAME in names and kernel.is_loaded(root)))
    return InjectionSpec(
        inventory.vendor,
        CDI_VENDOR,
        DeviceSpec(inventory.shared_device_nodes, files),
        {device: nodes for gpu in inventory.gpus for device, nodes in _nodes(root, gpu)},
        extras,
        chosen,
        # Or NVIDIA's runtime, where it is the default, would act on an image's `all`.
        {VISIBLE_DEVICES: "void"},
        dict(hook_commands(root, inventory, files, config.hook_program)),
        tuple(found),
        default_env={"TRITON_LIBCUDA_PATH": MULTIARCH},
        direct_files=libraries_in(IMAGE_LIBRARY_PATH, files) if config.prefer_host_driver else (),
        hook_files=own_hook_files(),
        # The runtime leaves out what the image's NVIDIA_DRIVER_CAPABILITIES does not ask for.
        runtime=VendorRuntime(
            VISIBLE_DEVICES,
            libraries_in(SPARE_LIBRARY_PATH, files),
            partial(obeys_visible_devices, root),
        ),
    )


def _nodes(root: Root, gpu: Gpu) -> Iterator[tuple[str, tuple[str, ...]]]:
    if not gpu.device_nodes:
        return
    names = root.names(f"{pci.DEVICES}/{gpu.pci_address}/drm") or ()
    graphics = _present(root, *(f"/dev/dri/{name}" for name in names))
    slices = [each for each in gpu.topology.slices if each.device_nodes]
    # A divided GPU that is offered whole can run a job only in its slices.
    granting = dict.fromkeys(node for each in slices for node in each.device_nodes)
    yield gpu.id, (*gpu.device_nodes, *graphics, *granting)
    for each in slices:
        own_graphics = graphics if each.profile.endswith("+gfx") else ()
        yield each.id, (*gpu.device_nodes, *own_graphics, *each.device_nodes)


def _present(root: Root, *nodes: str) -> tuple[str, ...]:
    return tuple(node for node in nodes if root.device_number(node) is not None)


def _extras(root: Root, config: InjectionConfig) -> dict[str, DeviceSpec]:
    def nodes(directory: str, *prefixes: str) -> tuple[str, ...]:
        names = (name for name in root.names(directory) or () if name.startswith(prefixes))
        return _present(root, *(f"{directory}/{name}" for name in names))

    present = set(root.names(IMEX_NODES) or ())
    channels = [*config.imex_channels, *(n for n in USUAL_CHANNELS if f"channel{n}" in present)]
    return {
        "gds=all": DeviceSpec(
            nodes("/dev", "nvidia-fs"), tuple(existing(root, "/run/udev", "/etc/cufile.json"))
        ),
        "mofed=all": DeviceSpec(nodes("/dev/infiniband", "uverbs", "rdma_cm")),
        "gdrcopy=all": DeviceSpec(_present(root, "/dev/gdrdrv")),
        **{f"{IMEX}={each}": DeviceSpec(_present(root, imex_node(each))) for each in channels},
    }
