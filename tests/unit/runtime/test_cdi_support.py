"""Which runtimes are known to accept CDI devices."""

import json

import pytest

from gpunode.runtime.cdi_support import runtime_obstacle

ON = {"enableCDI": True, "cdiSpecDirs": ["/etc/cdi", "/var/run/cdi"]}


@pytest.mark.parametrize(
    ("name", "version", "config", "words"),
    [
        ("containerd", "1.7.24~ds1", ON, None),
        ("containerd", "v2.1.9-k3s1", {"cdiSpecDirs": ["/run/cdi/"]}, None),
        ("cri-o", "1.31.2", None, None),
        ("containerd", "1.6.20~ds1", ON, "not known"),
        ("containerd", "v1.7.1", ON, "not known"),
        ("containerd", "1.7.24", ON | {"enableCDI": False}, "enable_cdi is off"),
        ("containerd", "2.0.0", ON | {"cdiSpecDirs": ["/etc/cdi"]}, "does not read"),
        ("containerd", "2.0.0", None, "does not report"),
        ("docker", "27.0", ON, "not known"),
    ],
)
def test_cdi_is_used_only_if_the_runtime_is_known_to_accept_it(name, version, config, words):
    obstacle = runtime_obstacle(name, version, json.dumps(config))
    assert words in obstacle if words else obstacle is None
