"""The replies of NVIDIA's device plugin, for each of its list strategies."""

from collections.abc import Iterable, Sequence

from gpunode.config.profile import InjectionConfig
from gpunode.model import ContainerEdits, Device, Injection, InjectionSpec, Mount
from gpunode.vendors.nvidia.container_edits import IMEX, VISIBLE_DEVICES, imex_node

VOLUMES = "/var/run/nvidia-container-devices"


def plugin_injection(
    spec: InjectionSpec, config: InjectionConfig, devices: Sequence[Device]
) -> Injection:
    """Returns the injection that gives the same responses as NVIDIA's plugin with this config."""
    strategies = set(config.strategies)
    channels = [channel for channel in config.imex_channels if f"{IMEX}={channel}" in spec.chosen]
    passes_nodes = config.pass_device_specs and bool(strategies & {"envvar", "volume-mounts"})

    def edits(
        env: dict[str, str], volumes: Iterable[str], cdi: Iterable[str], nodes: Iterable[str]
    ) -> ContainerEdits:
        """Returns one part of a response, with only what the chosen strategies use."""
        mounts = tuple(Mount(f"{VOLUMES}/{name}", "/dev/null") for name in volumes)
        names = tuple(f"{spec.cdi_vendor}/{name}" for name in cdi)
        annotations = {f"{config.annotation_prefix}nvidia-device-plugin": ",".join(names)}
        return ContainerEdits(
            env,
            mounts if "volume-mounts" in strategies else (),
            {node: node for node in nodes} if passes_nodes else {},
            annotations if names and "cdi-annotations" in strategies else {},
            names if "cdi-cri" in strategies else (),
        )

    env = {f"NVIDIA_{feature.upper()}": "enabled" for feature in config.features}
    if "envvar" in strategies and channels:
        env["NVIDIA_IMEX_CHANNELS"] = ",".join(map(str, channels))
    if "volume-mounts" in strategies:
        env[VISIBLE_DEVICES] = VOLUMES
    by_device = {}
    for device in devices:
        name = device.index if config.ids == "index" else device.id
        listed = (
            {VISIBLE_DEVICES: name} if "envvar" in strategies and VISIBLE_DEVICES not in env else {}
        )
        by_device[device.id] = edits(listed, [name], [f"gpu={name}"], device.device_nodes)
    return Injection(
        ",".join(dict.fromkeys(config.strategies)),
        by_device,
        before=edits(env, (), (), spec.common.device_nodes),
        after=edits({}, [f"imex/{n}" for n in channels], spec.chosen, map(imex_node, channels)),
    )
