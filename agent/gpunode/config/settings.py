"""The agent's settings. schema.json describes each one."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from gpunode.base.root import Root

DEFAULT_FILE = "/etc/gpunode/config.yaml"
SCHEMA_FILE = Path(__file__).with_name("schema.json")


@dataclass(frozen=True)
class MetricsConfig:
    enabled: bool = True
    listen: str = ":9400"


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
    poll_interval_seconds: float = 5
    health: HealthConfig = HealthConfig()
    metrics: MetricsConfig = MetricsConfig()
    node: NodeConfig = NodeConfig()
    simulate: str | None = None


def load_config(root: Root, chosen: Path | None = None) -> Config:
    """Read the chosen file, which must exist, or else the default one, which need not."""
    path = chosen or root.path(DEFAULT_FILE)
    if chosen is None and not os.path.lexists(path):
        return Config()

    from gpunode.config.document import load_document

    values = load_document(path, json.loads(SCHEMA_FILE.read_text()))
    metrics = MetricsConfig(**values.pop("metrics", {}))
    node = NodeConfig(**values.pop("node", {}))
    health = values.pop("health", {})
    rules = tuple(RuleOverride(**rule) for rule in health.pop("rules", ()))
    return Config(health=HealthConfig(rules=rules, **health), metrics=metrics, node=node, **values)
