"""The Node labels by which NVIDIA's gpu-operator decides which of its operands run on a node."""

import re
from collections.abc import Mapping

# gpu-operator runs each of its operands on the nodes where this label, with its name, is "true".
OPERAND_LABEL = "nvidia.com/gpu.deploy."
# The operands whose work the agent takes over.
OPERANDS = (
    *("device-plugin", "gpu-feature-discovery", "dcgm-exporter", "dcgm", "mig-manager"),
    "node-status-exporter",
)
# The other operands wait for the validator's files, which it removes when it exits.
VALIDATOR = "operator-validator"
# These labels do not describe the GPUs. They are settings of gpu-operator and its operands, which
# no labeller writes, and a timestamp that changes at every start.
NON_DESCRIPTIVE_LABELS = re.compile(
    r".*/(gpu\.deploy\..*|gpu\.present|gpu\.workload\..*|gpu-driver-.*|mig\.config.*"
    r"|device-plugin\.config|gfd\.timestamp)"
)


def switch_off_labels(labels: Mapping[str, str], operands: tuple[str, ...]) -> dict[str, str]:
    """Returns the labels that take operands off a Node, or none if gpu-operator has not set any."""
    is_managed = any(key.startswith(OPERAND_LABEL) for key in labels)
    return {OPERAND_LABEL + operand: "false" for operand in operands if is_managed}


def obstacle(labels: Mapping[str, str]) -> str | None:
    """Returns why the operands cannot be taken off a Node with these labels now, or None."""
    states = (value for key, value in labels.items() if key.startswith(OPERAND_LABEL))
    if any(state.startswith("paused-") for state in states):
        return "gpu-operator is changing its MIG layout or driver. Wait until it has finished."
    return None
