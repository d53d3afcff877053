"""The replies of NVIDIA's device plugin, for each of its list strategies."""

import uuid
from collections.abc import Sequence

from gpunode.config.serving import InjectionConfig
from gpunode.hardware.nvidia.kit import IMEX, VISIBLE_DEVICES, imex_node
from gpunode.model import Edits, Kit, Mount, Unit

VOLUMES = "/var/run/nvidia-container-devices"


def upstream_edits(kit: Kit, config: InjectionConfig, units: Sequence[Unit]) -> Edits:
    strategies = set(config.strategies)
    names = [unit.index if config.ids == "index" else unit.id for unit in units]
    channels = [each for each in config.imex_channels if f"{IMEX}={each}" in kit.chosen]
    cdi_names = [f"{kit.cdi_vendor}/{each}" for each in (*(f"gpu={n}" for n in names), *kit.chosen)]

    edits = Edits({f"NVIDIA_{feature.upper()}": "enabled" for feature in config.features})
    if "envvar" in strategies:
        edits |= Edits({VISIBLE_DEVICES: ",".join(names)})
        edits |= Edits({"NVIDIA_IMEX_CHANNELS": ",".join(map(str, channels))} if channels else {})
    if "volume-mounts" in strategies:
        paths = [*names, *(f"imex/{channel}" for channel in channels)]
        mounts = tuple(Mount(f"{VOLUMES}/{path}", "/dev/null") for path in paths)
        edits |= Edits({VISIBLE_DEVICES: VOLUMES}, mounts)
    if "cdi-annotations" in strategies:
        key = f"{config.annotation_prefix}nvidia-device-plugin_{uuid.uuid4()}"
        edits |= Edits(annotations={key: ",".join(cdi_names)})
    if "cdi-cri" in strategies:
        edits |= Edits(cdi_devices=tuple(cdi_names))
    if config.pass_device_specs and strategies & {"envvar", "volume-mounts"}:
        own = (node for unit in units for node in unit.device_nodes)
        nodes = (*kit.common.device_nodes, *own, *map(imex_node, channels))
        edits |= Edits(devices={node: node for node in nodes})
    return edits
