"""The settings that a profile can change: what is offered, how it is injected, and the labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

KEYS = ("pools", "mig_strategy", "injection", "amd", "labels")
OWN_STRATEGIES = ("auto", "direct")


@dataclass(frozen=True)
class Pool:
    resource: str | None = None
    exclude: bool = False
    # A device must pass each of these that is set.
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
        return any(strategy.startswith("cdi") for strategy in self.strategies)

    @property
    def needs_toolkit(self) -> bool:
        return not self.needs_cdi and self.strategies[0] in ("envvar", "volume-mounts")


@dataclass(frozen=True)
class AmdConfig:
    naming: str = "single"
    injection: str = "devices"


@dataclass(frozen=True)
class LabelsConfig:
    output: str = "node"
    file: str = "/etc/kubernetes/node-feature-discovery/features.d/gpunode"
    timestamp: bool = True
    machine_type_file: str = "/sys/class/dmi/id/product_name"


@dataclass(frozen=True)
class Profile:
    pools: tuple[Pool, ...] = ()
    mig_strategy: str = "none"
    injection: InjectionConfig = InjectionConfig()
    labels: LabelsConfig = LabelsConfig()
    amd: AmdConfig = AmdConfig()


def profile_of(values: Mapping[str, Any]) -> Profile:
    return Profile(
        tuple(Pool(**_frozen(pool)) for pool in values.get("pools", ())),
        values.get("mig_strategy", Profile.mig_strategy),
        InjectionConfig(**_frozen(values.get("injection", {}))),
        LabelsConfig(**values.get("labels", {})),
        AmdConfig(**values.get("amd", {})),
    )


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Sections are merged key by key, and lists are replaced."""
    sections = {
        key: overlaid(below[key], value)
        for key, value in above.items()
        if isinstance(value, dict) and key in below
    }
    return {**below, **above, **sections}


def contradictions(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What no schema can see, by key."""
    for position, pool in enumerate(values.get("pools", ())):
        key = f"pools[{position}]"
        if pool.get("exclude") and (served := pool.keys() & {"resource", "replicas", "sharing"}):
            yield key, f"what is excluded has no `{min(served)}`"
        elif "sharing" in pool and pool.get("replicas", 1) < 2:
            yield key, "`sharing` needs `replicas` of 2 or more"
        elif pool.get("whole") and pool.get("slices"):
            yield key, "`whole` and `slices` together select nothing"
    strategies = set(values.get("injection", {}).get("strategies", ()))
    if len(strategies) > 1 and (own := strategies & set(OWN_STRATEGIES)):
        yield "injection.strategies", f"`{min(own)}` stands alone"


def _frozen(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(each) if isinstance(each, list) else each for key, each in values.items()}
