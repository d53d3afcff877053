"""How to recognise the vendors' own DaemonSets, by their names and images."""

import re

# Matches the DaemonSets that do the agent's work, or replace the driver or the container runtime.
GPU_STACK = re.compile(
    r"(nvidia|amdgpu)-(gpu-|operator-|container-)?(device-plugin|driver|toolkit|validator|labeller)"
    r"|(nvidia|rocm)/(k8s/)?(k8s-device-plugin|driver[:@]|container-toolkit)"
    r"|gpu-operator-validator|gpu-feature-discovery|dcgm|mig-manager|rocm/device-metrics-exporter"
)
DRA_DRIVER = r"(nvidia|amd|gpu)\S*[-/]dra-driver|dra-driver-(nvidia-)?gpu"
TOOLKIT = "container-toolkit"
# A DaemonSet that is not gpu-operator's gets the first role that matches its name or its images.
ROLES = {
    "dra-driver": DRA_DRIVER,
    "driver": r"(nvidia|amdgpu)-(gpu-)?driver|nvidia/driver[:@]",
    TOOLKIT: r"container-toolkit",
    "dcgm-exporter": r"dcgm-exporter",
    "metrics-exporter": r"metrics-exporter",
}
EXPORTER_PORTS = {"dcgm-exporter": 9400, "metrics-exporter": 5000}
