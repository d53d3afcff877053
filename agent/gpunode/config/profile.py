"""Config profiles: the settings that can differ between Nodes that share one config file.

A profile says which resources are advertised, how containers get their GPUs, and how labels are
published. schema.json describes each key.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

PROFILE_KEYS = ("pools", "mig_strategy", "injection", "amd", "labels")
# These injection strategies cannot be combined with any other.
STANDALONE_STRATEGIES = ("auto", "direct")


@dataclass(frozen=True)
class Pool:
    """One entry of `pools`: a selection of devices, and how they are advertised and shared."""

    resource: str | None = None
    exclude: bool = False
    # The fields down to `count` are selectors. A device must match every one that is set.
    vendor: str | None = None
    gpus: tuple[str, ...] = ()
    products: tuple[str, ...] = ()
    slices: tuple[str, ...] = ()
    whole: bool = False
    instead_of: str | None = None
    count: int | None = None

    replicas: int = 1
    sharing: str = "time-slicing"
    placement: str = "spread"
    one_per_container: bool = False
    withdraw_all: bool = False


@dataclass(frozen=True)
class InjectionConfig:
    """The `injection` section: how a container gets its NVIDIA GPUs."""

    strategies: tuple[str, ...] = ("auto",)
    ids: str = "uuid"
    pass_device_specs: bool = False
    annotation_prefix: str = "cdi.k8s.io/"
    hook_program: str | None = None
    features: tuple[str, ...] = ()
    imex_channels: tuple[int, ...] = ()
    imex_required: bool = False
    prefer_host_driver: bool = True

    @property
    def needs_cdi(self) -> bool:
        """Whether the strategies require CDI support in the container runtime."""
        return any(strategy.startswith("cdi") for strategy in self.strategies)

    @property
    def needs_toolkit(self) -> bool:
        """Whether the strategies work only through the NVIDIA Container Toolkit's runtime."""
        return not self.needs_cdi and self.strategies[0] in ("envvar", "volume-mounts")


@dataclass(frozen=True)
class AmdConfig:
    """The `amd` section: how AMD GPUs are named, and how a container gets them."""

    naming: str = "single"
    injection: str = "devices"


@dataclass(frozen=True)
class LabelsConfig:
    """The `labels` section: how the Node's GPU labels are published."""

    output: str = "node"
    file: str = "/etc/kubernetes/node-feature-discovery/features.d/gpunode"
    timestamp: bool = True
    machine_type_file: str = "/sys/class/dmi/id/product_name"


@dataclass(frozen=True)
class ConfigProfile:
    """One complete config profile."""

    pools: tuple[Pool, ...] = ()
    mig_strategy: str = "none"
    injection: InjectionConfig = InjectionConfig()
    labels: LabelsConfig = LabelsConfig()
    amd: AmdConfig = AmdConfig()


def build_profile(values: Mapping[str, Any]) -> ConfigProfile:
    """Returns the config profile for validated values, with defaults for the missing keys."""
    return ConfigProfile(
        tuple(Pool(**_lists_to_tuples(pool)) for pool in values.get("pools", ())),
        values.get("mig_strategy", ConfigProfile.mig_strategy),
        InjectionConfig(**_lists_to_tuples(values.get("injection", {}))),
        LabelsConfig(**values.get("labels", {})),
        AmdConfig(**values.get("amd", {})),
    )


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` applied. Sections merge key by key, and lists are replaced."""
    sections = {
        key: overlay(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and key in base
    }
    return {**base, **changes, **sections}


def find_contradictions(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields a key and a message for each invalid combination that the schema cannot express."""
    for position, pool in enumerate(values.get("pools", ())):
        key = f"pools[{position}]"
        if pool.get("exclude") and (
            conflicting := pool.keys() & {"resource", "replicas", "sharing"}
        ):
            yield key, f"a pool with `exclude` cannot have `{min(conflicting)}`"
        elif "sharing" in pool and pool.get("replicas", 1) < 2:
            yield key, "`sharing` needs `replicas` of 2 or more"
        elif pool.get("whole") and pool.get("slices"):
            yield key, "`whole` and `slices` together select no device; remove one of them"
    strategies = set(values.get("injection", {}).get("strategies", ()))
    if len(strategies) > 1 and (standalone := strategies & set(STANDALONE_STRATEGIES)):
        yield (
            "injection.strategies",
            f"`{min(standalone)}` cannot be combined with another strategy",
        )


def _lists_to_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }
