"""Reads the configuration formats of other projects, so that a user's existing files keep working.

- `plugin_config`: the `version: v1` file of NVIDIA's device plugin, also as the plugin logs it.
- `plugin_flags`: the plugin's environment variables and arguments, which override that file.
- `helm`: the Helm values of the plugin and of gpu-operator, and gpu-operator's ClusterPolicy.
- `operator_container`: the variables and arguments that gpu-operator gives the plugin's container.
- `detection` tells these formats apart, and `deployment` reads whichever one it found.
- `configmap`: a ConfigMap and the files inside it.
- `dcgm_counters`: dcgm-exporter's counters file.
- `mig_parted`: mig-parted's MIG layouts.
"""

import json
from pathlib import Path
from typing import Any


def load_schema(name: str) -> dict[str, Any]:
    """Returns the JSON Schema in this package's file NAME.schema.json."""
    schema: dict[str, Any] = json.loads(Path(__file__).with_name(f"{name}.schema.json").read_text())
    return schema
