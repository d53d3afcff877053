"""The agent's settings, and the function that loads them. schema.json describes each key.

The field names are config keys and are stored in config-before-upgrade.json, so they cannot change.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gpunode.config.metrics import DcgmConfig, MetricsConfig, TlsConfig
from gpunode.config.profile import PROFILE_KEYS, ConfigProfile, build_profile, overlay
from gpunode.util.errors import describe
from gpunode.util.networks import read_networks
from gpunode.util.root import Root

DEFAULT_FILE = "/etc/gpunode/config.yaml"
# `gpunode adopt` writes the settings that reproduce another plugin's resources here. A key in
# config.yaml overrides the same key in this file.
ADOPTED_FILE = "/etc/gpunode/adopted.yaml"
# The playbooks write the cluster's public addresses here, and they are added to `metrics.allow`.
# They are not in config.yaml because upgrade.yml does not edit that file, and because an older
# version would reject the key.
CLUSTER_NETWORKS_FILE = "/etc/gpunode/cluster-networks"
# The package saves the output of `gpunode config check --json` here just before an upgrade.
PREVIOUS_FILE = "/var/lib/gpunode/config-before-upgrade.json"


@dataclass(frozen=True)
class NodeConfig:
    """The `node` section: how the agent reaches its Node on the API server."""

    enabled: bool = True
    name: str | None = None
    kubeconfig: str | None = None


@dataclass(frozen=True)
class RuleOverride:
    """One entry of `health.rules`, which changes a health rule. None keeps the rule's default."""

    code: str
    action: str | None = None
    withdraw: bool | None = None


@dataclass(frozen=True)
class HealthConfig:
    """The `health` section: when GPUs are withdrawn, and when they return."""

    expected_gpus: int = 0
    hold_seconds: float = 15
    withdraw_all: bool = False
    rules: tuple[RuleOverride, ...] = ()


@dataclass(frozen=True)
class Config:
    """All of the agent's settings.

    `base_profile` holds the config profile keys at the top of the file. Each entry of `profiles` is
    complete: it is the base profile with that profile's changes applied.
    """

    log_level: str = "info"
    shadow: bool = False
    hold_admission: bool = True
    poll_interval_seconds: float = 5
    health: HealthConfig = HealthConfig()
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    node: NodeConfig = NodeConfig()
    simulate: str | None = None
    base_profile: ConfigProfile = field(default_factory=ConfigProfile)
    profiles: Mapping[str, ConfigProfile] = field(default_factory=dict)
    default_profile: str | None = None
    profile_fallbacks: tuple[str, ...] = ("named", "single", "empty")
    # Loading found these harmless problems, such as an imported key that has no effect in gpunode.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    # If the config file was rejected and these are the settings from before an upgrade, this is
    # the reason for the rejection.
    rejection: str | None = None

    def as_document(self) -> dict[str, Any]:
        """Returns every setting under its key in the config file."""
        document = asdict(self)
        del document["warnings"], document["rejection"], document["metrics"]["dcgm"]["counters"]
        profile: dict[str, Any] = document.pop("base_profile")
        return document | profile


def load_config(root: Root, explicit_path: Path | None = None) -> Config:
    """Returns the settings from the config file, adopted.yaml and the cluster networks file.

    `explicit_path` must exist if it is given. The default config file may be absent.
    """
    path = explicit_path or root.path(DEFAULT_FILE)
    values, warnings = _read(path, is_required=explicit_path is not None)
    adopted, _ = _read(root.path(ADOPTED_FILE), is_required=False)
    base = overlay(adopted, {key: values.pop(key) for key in PROFILE_KEYS if key in values})
    profiles = values.pop("profiles", {})
    if "profile_fallbacks" in values:
        values["profile_fallbacks"] = tuple(values["profile_fallbacks"])
    metrics = _build_metrics(values.pop("metrics", {}), root)
    node = NodeConfig(**values.pop("node", {}))
    health = values.pop("health", {})
    rules = tuple(RuleOverride(**rule) for rule in health.pop("rules", ()))
    config = Config(
        health=HealthConfig(rules=rules, **health),
        metrics=metrics,
        node=node,
        base_profile=build_profile(base),
        profiles={
            name: build_profile(overlay(base, changes)) for name, changes in profiles.items()
        },
        warnings=warnings,
        **values,
    )
    return with_cluster_networks(config, root)


def with_cluster_networks(config: Config, root: Root) -> Config:
    """Returns the settings with the cluster's networks added to `metrics.allow`."""
    path = root.path(CLUSTER_NETWORKS_FILE)
    try:
        allow = tuple(dict.fromkeys((*config.metrics.allow, *read_networks(path))))
    except (OSError, ValueError) as error:
        # A damaged file locks some scrapers out, but must not stop the agent from advertising GPUs.
        warning = f"{path}: ignored until a playbook writes it again: {describe(error)}"
        return replace(config, warnings=(*config.warnings, warning))
    return replace(config, metrics=replace(config.metrics, allow=allow))


def _read(path: Path, is_required: bool) -> tuple[dict[str, Any], tuple[str, ...]]:
    if not is_required and not os.path.lexists(path):
        return {}, ()

    # The YAML and schema libraries are slow to import, and a host with no file does not need them.
    from gpunode.config.config_file import read_config

    return read_config(path)


def _build_metrics(values: dict[str, Any], root: Root) -> MetricsConfig:
    values["allow"] = tuple(values.get("allow", ()))
    dcgm, tls = values.pop("dcgm", {}), values.pop("tls", None)
    if "counters_file" in dcgm:
        # This import is late for the same reason as the one in `_read`.
        from gpunode.config.compat.dcgm_counters import read_counters

        dcgm["counters"] = read_counters(root.path(dcgm["counters_file"]))
    return MetricsConfig(tls=TlsConfig(**tls) if tls else None, dcgm=DcgmConfig(**dcgm), **values)
