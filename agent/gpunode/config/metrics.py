"""The exporter's settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TlsConfig:
    certificate: str
    key: str
    client_ca: str | None = None


@dataclass(frozen=True)
class Counter:
    """One line of dcgm-exporter's counters file."""

    field: str
    kind: str
    help: str = ""


@dataclass(frozen=True)
class DcgmConfig:
    counters_file: str | None = None
    mig: str = "instances"
    hostname_label: str = "Hostname"
    # What that file held when the configuration was loaded.
    counters: tuple[Counter, ...] | None = None


@dataclass(frozen=True)
class MetricsConfig:
    enabled: bool = True
    listen: str = ":9400"
    also_listen: str | None = None
    # Once loaded, it also has the cluster's networks that the playbooks have found.
    allow: tuple[str, ...] = ()
    amd_prefix: str = ""
    checkup_interval_seconds: int = 600
    tls: TlsConfig | None = None
    dcgm: DcgmConfig = DcgmConfig()
