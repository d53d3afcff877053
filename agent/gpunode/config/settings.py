"""The agent's settings. schema.json describes each one."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gpunode.config.metrics import DcgmConfig, MetricsConfig, TlsConfig
from gpunode.config.profile import KEYS, Profile, overlaid, profile_of
from gpunode.util.errors import describe
from gpunode.util.networks import read_networks
from gpunode.util.root import Root

DEFAULT_FILE = "/etc/gpunode/config.yaml"
# What `gpunode adopt` found another plugin to advertise. The file above wins, key by key.
ADOPTED_FILE = "/etc/gpunode/adopted.yaml"
# The cluster's public addresses, which the playbooks add to `metrics.allow`. They have a file of
# their own because upgrade.yml leaves config.yaml alone, and an older version would refuse the key.
CLUSTER_NETWORKS_FILE = "/etc/gpunode/cluster-networks"
# What `gpunode config check --json` printed just before the package was upgraded.
PREVIOUS_FILE = "/var/lib/gpunode/config-before-upgrade.json"
SCHEMA_FILE = Path(__file__).with_name("schema.json")


@dataclass(frozen=True)
class NodeConfig:
    enabled: bool = True
    name: str | None = None
    kubeconfig: str | None = None


@dataclass(frozen=True)
class RuleOverride:
    code: str
    action: str | None = None
    withdraw: bool | None = None


@dataclass(frozen=True)
class HealthConfig:
    expected_gpus: int = 0
    hold_seconds: float = 15
    withdraw_all: bool = False
    rules: tuple[RuleOverride, ...] = ()


@dataclass(frozen=True)
class Config:
    log_level: str = "info"
    shadow: bool = False
    poll_interval_seconds: float = 5
    health: HealthConfig = HealthConfig()
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    node: NodeConfig = NodeConfig()
    simulate: str | None = None
    base_profile: Profile = field(default_factory=Profile)
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    default_profile: str | None = None
    profile_fallbacks: tuple[str, ...] = ("named", "single", "empty")
    # About NVIDIA's keys that have no effect here.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    # Why the file is refused, if these are the settings from before an upgrade in its place.
    rejection: str | None = None

    def as_document(self) -> dict[str, Any]:
        """Every setting, under the file's keys."""
        document = asdict(self)
        del document["warnings"], document["rejection"], document["metrics"]["dcgm"]["counters"]
        profile: dict[str, Any] = document.pop("base_profile")
        return document | profile


def load_config(root: Root, chosen: Path | None = None) -> Config:
    """Read the chosen file, which must exist, or else the default one, which need not."""
    path = chosen or root.path(DEFAULT_FILE)
    values, warnings = _read(path, is_needed=chosen is not None)
    adopted, _ = _read(root.path(ADOPTED_FILE), is_needed=False)
    base = overlaid(adopted, {key: values.pop(key) for key in KEYS if key in values})
    profiles = values.pop("profiles", {})
    if "profile_fallbacks" in values:
        values["profile_fallbacks"] = tuple(values["profile_fallbacks"])
    metrics = _metrics_of(values.pop("metrics", {}), root)
    node = NodeConfig(**values.pop("node", {}))
    health = values.pop("health", {})
    rules = tuple(RuleOverride(**rule) for rule in health.pop("rules", ()))
    config = Config(
        health=HealthConfig(rules=rules, **health),
        metrics=metrics,
        node=node,
        base_profile=profile_of(base),
        profiles={name: profile_of(overlaid(base, own)) for name, own in profiles.items()},
        warnings=warnings,
        **values,
    )
    return with_cluster_networks(config, root)


def with_cluster_networks(config: Config, root: Root) -> Config:
    """Returns the settings with the playbooks' networks added to `metrics.allow`."""
    path = root.path(CLUSTER_NETWORKS_FILE)
    try:
        allow = tuple(dict.fromkeys((*config.metrics.allow, *read_networks(path))))
    except (OSError, ValueError) as error:
        # Damage here costs some scrapers their access, and must not cost the node its GPUs.
        warning = f"{path}: ignored until a playbook writes it again: {describe(error)}"
        return replace(config, warnings=(*config.warnings, warning))
    return replace(config, metrics=replace(config.metrics, allow=allow))


def _read(path: Path, is_needed: bool) -> tuple[dict[str, Any], tuple[str, ...]]:
    if not is_needed and not os.path.lexists(path):
        return {}, ()

    from gpunode.config.reading import read_config

    return read_config(path)


def _metrics_of(values: dict[str, Any], root: Root) -> MetricsConfig:
    values["allow"] = tuple(values.get("allow", ()))
    dcgm, tls = values.pop("dcgm", {}), values.pop("tls", None)
    if "counters_file" in dcgm:
        from gpunode.config.counters import read_counters

        dcgm["counters"] = read_counters(root.path(dcgm["counters_file"]))
    return MetricsConfig(tls=TlsConfig(**tls) if tls else None, dcgm=DcgmConfig(**dcgm), **values)
