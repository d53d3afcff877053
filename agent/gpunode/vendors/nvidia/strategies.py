"""Reproduces the Allocate responses of NVIDIA's device plugin, for each device list strategy.

A strategy is a way to tell the container runtime which devices a container gets:
- `envvar` lists them in NVIDIA_VISIBLE_DEVICES;
- `volume-mounts` mounts /dev/null once for each, under the device's name;
- `cdi-annotations` and `cdi-cri` name CDI devices, in an annotation or in the CRI's own field.
Several strategies can be used together.
"""

from collections.abc import Sequence

from gpunode.config.profile import InjectionConfig
from gpunode.model import ContainerEdits, Device, Injection, InjectionSpec, Mount
from gpunode.vendors.nvidia.container_edits import IMEX, VISIBLE_DEVICES, imex_node

VOLUME_DIRECTORY = "/var/run/nvidia-container-devices"


def plugin_injection(
    spec: InjectionSpec, config: InjectionConfig, devices: Sequence[Device]
) -> Injection:
    """Returns the injection that gives the same responses as NVIDIA's plugin with this config."""
    return Injection(
        mode=",".join(dict.fromkeys(config.strategies)),
        before=_common_edits(spec, config),
        by_device={device.id: _device_edits(spec, config, device) for device in devices},
        after=_extra_edits(spec, config),
    )


def _common_edits(spec: InjectionSpec, config: InjectionConfig) -> ContainerEdits:
    """Returns the variables and the shared device nodes that every container gets."""
    env = {f"NVIDIA_{feature.upper()}": "enabled" for feature in config.features}
    if "volume-mounts" in config.strategies:
        env[VISIBLE_DEVICES] = VOLUME_DIRECTORY
    return ContainerEdits(env) | _node_edits(config, spec.common.device_nodes)


def _device_edits(spec: InjectionSpec, config: InjectionConfig, device: Device) -> ContainerEdits:
    """Returns the edits that name one GPU or MIG device."""
    name = device.index if config.ids == "index" else device.id
    edits = _cdi_edits(spec, config, [f"gpu={name}"]) | _node_edits(config, device.device_nodes)
    # With both strategies, the variable names the directory of mounts and not the devices.
    if "volume-mounts" in config.strategies:
        edits |= _volume_edits([name])
    elif "envvar" in config.strategies:
        edits |= ContainerEdits({VISIBLE_DEVICES: name})
    return edits


def _extra_edits(spec: InjectionSpec, config: InjectionConfig) -> ContainerEdits:
    """Returns the edits for the IMEX channels and the features, such as GDS, that the host has."""
    channels = [
        channel for channel in config.imex_channels if f"{IMEX}={channel}" in spec.enabled_extras
    ]
    nodes = [imex_node(channel) for channel in channels]
    edits = _cdi_edits(spec, config, spec.enabled_extras) | _node_edits(config, nodes)
    if "volume-mounts" in config.strategies:
        edits |= _volume_edits([f"imex/{channel}" for channel in channels])
    if "envvar" in config.strategies and channels:
        edits |= ContainerEdits({"NVIDIA_IMEX_CHANNELS": ",".join(map(str, channels))})
    return edits


def _volume_edits(names: Sequence[str]) -> ContainerEdits:
    mounts = tuple(Mount(f"{VOLUME_DIRECTORY}/{name}", "/dev/null") for name in names)
    return ContainerEdits(mounts=mounts)


def _cdi_edits(
    spec: InjectionSpec, config: InjectionConfig, names: Sequence[str]
) -> ContainerEdits:
    """Names these CDI devices, in the ways that the strategies ask for."""
    qualified = tuple(f"{spec.cdi_vendor}/{name}" for name in names)
    annotations = {}
    if "cdi-annotations" in config.strategies and qualified:
        # A unique suffix is added to this key when a response is assembled.
        annotations[f"{config.annotation_prefix}nvidia-device-plugin"] = ",".join(qualified)
    cdi_devices = qualified if "cdi-cri" in config.strategies else ()
    return ContainerEdits(annotations=annotations, cdi_devices=cdi_devices)


def _node_edits(config: InjectionConfig, nodes: Sequence[str]) -> ContainerEdits:
    """Passes these device nodes if `pass_device_specs` is set and a strategy is not CDI."""
    if config.pass_device_specs and {"envvar", "volume-mounts"} & set(config.strategies):
        return ContainerEdits(devices={node: node for node in nodes})
    return ContainerEdits()
