"""Runs Debian's Prometheus and promtool, on the loopback address."""

import httpx
import yaml

from lab.debian import unpacked
from lab.support import PROJECT, Daemons, free_ports, run, wait_for

MONITORING = PROJECT / "monitoring"


def debians_binaries():
    return unpacked("prometheus", "bookworm") / "usr/bin"


def promtool(*arguments, **options):
    return run(debians_binaries() / "promtool", *arguments, **options)


def shipped(name):
    """Returns the content of a YAML file in monitoring/."""
    return yaml.safe_load((MONITORING / name).read_text())


class Prometheus:
    """A Prometheus server with one scrape job."""

    def __init__(self, directory):
        self._daemons = Daemons(directory)
        self._directory = directory
        self._address = f"127.0.0.1:{free_ports(1)[0]}"

    def start(self, job, binaries=None):
        """Starts with the shipped alerts, but without their delays, which promtool tests."""
        rules = shipped("alerts.yml")
        for rule in rules["groups"][0]["rules"]:
            rule.pop("for", None)
        intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": intervals, "rule_files": ["rules.yml"], "scrape_configs": [job]}
        for name, content in {"rules.yml": rules, "prometheus.yml": config}.items():
            (self._directory / name).write_text(yaml.safe_dump(content))
        self._daemons.start(
            "prometheus",
            (binaries or debians_binaries()) / "prometheus",
            f"--config.file={self._directory}/prometheus.yml",
            f"--storage.tsdb.path={self._directory}/data",
            f"--web.listen-address={self._address}",
        )

    def stop(self):
        self._daemons.stop_all()

    def get(self, path, **parameters):
        """Returns the data of an API call, or None while Prometheus is starting."""
        self._daemons.check()
        try:
            url = f"http://{self._address}/api/v1/{path}"
            response = httpx.get(url, params=parameters, trust_env=False, timeout=30)
        except httpx.ConnectError:
            return None
        return None if response.status_code == 503 else response.raise_for_status().json()["data"]

    def query(self, expression):
        return (self.get("query", query=expression) or {}).get("result")

    def wait_for(self, expression):
        return wait_for(expression, lambda: self.query(expression), timeout=60, interval=0.2)
