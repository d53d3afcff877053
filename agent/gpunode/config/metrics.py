"""The settings of the metrics exporter. schema.json describes each key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TlsConfig:
    """The `metrics.tls` section: the paths of the PEM files for HTTPS."""

    certificate: str
    key: str
    client_ca: str | None = None


@dataclass(frozen=True)
class DcgmCounter:
    """One line of dcgm-exporter's counters file: a DCGM field, its metric type and its help."""

    field: str
    kind: str
    help: str = ""


@dataclass(frozen=True)
class DcgmConfig:
    """The `metrics.dcgm` section: the series that replace those of dcgm-exporter."""

    counters_file: str | None = None
    mig: str = "instances"
    hostname_label: str = "Hostname"
    # This is no config key. It holds the contents of `counters_file` at the time of loading.
    counters: tuple[DcgmCounter, ...] | None = None


@dataclass(frozen=True)
class MetricsConfig:
    """The `metrics` section: where /metrics is served, to whom, and with which series."""

    enabled: bool = True
    listen: str = ":9400"
    also_listen: str | None = None
    # Loading adds the cluster's networks, which the playbooks have found, to this list.
    allow: tuple[str, ...] = ()
    amd_prefix: str = ""
    checkup_interval_seconds: int = 600
    tls: TlsConfig | None = None
    dcgm: DcgmConfig = DcgmConfig()
