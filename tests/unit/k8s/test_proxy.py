"""Choosing the proxy as kubelet does. The rules are those of golang.org/x/net/http/httpproxy."""

import pytest

from gpunode.k8s.proxy import proxy_for
from gpunode.kubelet.discovery import Kubelet
from gpunode.kubelet.environment import kubelet_environment

PROXY = "http://proxy.example:3128"


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_direct"),
    [
        ("10.1.2.3:6443", "", False),
        ("10.1.2.3:6443", "localhost, 10.0.0.0/8", True),
        ("10.1.2.3:6443", "192.168.0.0/16,fd00::/8", False),
        ("10.1.2.3:6443", "10.1.2.3", True),
        ("10.1.2.3:6443", "10.1.2.3:6443", True),
        ("10.1.2.3:6443", "10.1.2.3:443", False),
        ("[fd00::1]:6443", "fd00::/8", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("api.example.org", "example.org", True),
        ("api.example.org", ".Example.ORG", True),
        ("api.example.org", "*.example.org", True),
        ("api.example.org", "api.example.org:443", True),
        ("api.example.org", "10.0.0.0/8,ample.org", False),
        ("example.org", ".example.org", False),
        ("example.org", "*", True),
        ("127.0.0.1:6444", "", True),
        ("localhost:6443", "", True),
    ],
)
def test_no_proxy(server, no_proxy, is_direct):
    environment = {"HTTPS_PROXY": PROXY, "no_proxy": no_proxy}
    assert proxy_for(f"https://{server}", None, environment) == (None if is_direct else PROXY)


@pytest.mark.parametrize(
    ("configured", "environment", "expected"),
    [
        (None, {"HTTP_PROXY": PROXY}, None),
        (None, {"https_proxy": "proxy.example:3128"}, PROXY),
        (None, {"HTTPS_PROXY": PROXY, "https_proxy": "other"}, PROXY),
        ("socks5://a:1080", {"HTTPS_PROXY": PROXY, "NO_PROXY": "*"}, "socks5://a:1080"),
    ],
)
def test_which_setting_wins(configured, environment, expected):
    assert proxy_for("https://api.example.org", configured, environment) == expected


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:s3cret@a",
        "http://me:s3cret#@a",
        "me:s3cret/2@a",
        "me:12/s3cret@a",
        "me:a[s3cret]@a",
    ],
)
def test_an_invalid_url_is_refused_without_showing_the_password(url):
    with pytest.raises(
        ValueError, match=r"^kubelet's HTTPS_PROXY is not an http, https or socks5"
    ) as raised:
        proxy_for("https://api.example.org", None, {"HTTPS_PROXY": url})
    assert "s3cret" not in str(raised.value)


def test_a_readable_environment_of_kubelets_replaces_our_own(scratch_host, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    scratch_host.write("/proc/7/environ", "NO_PROXY=a=b\0PATH=/bin\0")

    found = kubelet_environment(scratch_host.root, Kubelet(pid=7))

    assert found == {"NO_PROXY": "a=b", "PATH": "/bin"}


def test_otherwise_the_variables_of_kubelets_unit_are_added_to_our_own(scratch_host, monkeypatch):
    monkeypatch.setenv("A", "ours")
    monkeypatch.setenv("B", "ours")
    scratch_host.write("/run/systemd/system/x", "")
    scratch_host.write("/etc/default/kubelet", "# E=no\r\nD = 'file, one'\r\nF=a,\\\nb c\n")
    scratch_host.write(
        "/shown",
        'Environment=B=unit "C=two words" D=unit\n'
        "EnvironmentFiles=/absent (ignore_errors=yes)\n"
        "EnvironmentFiles=/etc/default/kubelet (ignore_errors=yes)\n",
    )
    scratch_host.script("systemctl", "cat shown")

    found = kubelet_environment(scratch_host.root, Kubelet(unit="kubelet.service", pid=7))

    expected = ["ours", "unit", "two words", "file, one", None, "a,b c"]
    assert [found.get(name) for name in "ABCDEF"] == expected
