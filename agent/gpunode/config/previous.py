"""Loads the settings that the package saved before an upgrade, as the old version read them.

A new version may reject a config file that the old one accepted. The agent must start anyway,
because five minutes after a device plugin has gone, kubelet stops restarting the containers that
use its devices.
"""

import contextlib
from dataclasses import replace

import dacite

from gpunode.config.compat.dcgm_counters import read_counters
from gpunode.config.profile import PROFILE_KEYS
from gpunode.config.settings import PREVIOUS_FILE, Config, with_cluster_networks
from gpunode.util.errors import GpunodeError
from gpunode.util.jsonfile import read_json
from gpunode.util.root import Root


def load_previous_config(root: Root) -> Config | None:
    """Returns the saved settings, or None if there are none that can be read."""
    try:
        with root.path(PREVIOUS_FILE).open("rb") as file:
            document = read_json(file)["config"]
        document["base_profile"] = {key: document.pop(key) for key in PROFILE_KEYS}
        config = dacite.from_dict(Config, document, dacite.Config(cast=[tuple]))
    except (OSError, LookupError, TypeError, AttributeError, GpunodeError, dacite.DaciteError):
        return None
    # This version may be rejecting the counters file itself. The default fields are exported then.
    if counters_file := config.metrics.dcgm.counters_file:
        with contextlib.suppress(GpunodeError):
            dcgm = replace(config.metrics.dcgm, counters=read_counters(root.path(counters_file)))
            config = replace(config, metrics=replace(config.metrics, dcgm=dcgm))
    return with_cluster_networks(config, root)
