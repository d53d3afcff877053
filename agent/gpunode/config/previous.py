"""The settings as the previous version read them, which the package saves before an upgrade.

A new version may refuse a file that the old one took. The agent must not stay down for that: five
minutes after a device plugin has gone, kubelet restarts none of the containers that use it.
"""

import contextlib
from dataclasses import replace

import dacite

from gpunode.config.counters import read_counters
from gpunode.config.profile import KEYS
from gpunode.config.settings import PREVIOUS_FILE, Config, with_cluster_networks
from gpunode.util.errors import GpunodeError
from gpunode.util.jsonfile import read_json
from gpunode.util.root import Root


def load_previous_config(root: Root) -> Config | None:
    """Returns the saved settings, or None if there are none that can be read."""
    try:
        with root.path(PREVIOUS_FILE).open("rb") as file:
            document = read_json(file)["config"]
        document["base_profile"] = {key: document.pop(key) for key in KEYS}
        config = dacite.from_dict(Config, document, dacite.Config(cast=[tuple]))
    except (OSError, LookupError, TypeError, AttributeError, GpunodeError, dacite.DaciteError):
        return None
    # If the counters file is what this version refuses, the default fields are served.
    if counters_file := config.metrics.dcgm.counters_file:
        with contextlib.suppress(GpunodeError):
            dcgm = replace(config.metrics.dcgm, counters=read_counters(root.path(counters_file)))
            config = replace(config, metrics=replace(config.metrics, dcgm=dcgm))
    return with_cluster_networks(config, root)
