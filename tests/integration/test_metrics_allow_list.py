"""Which clients may scrape, tested over real sockets in a private network namespace."""

import ctypes
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from helpers.agent import SETTINGS
from helpers.tools import need, skip_unless_ci
from lab.pki import Authority
from lab.support import run, wait_for

CLONE_NEWNET = 0x40000000
PUBLIC, PUBLIC_V6, POD = "203.0.113.7", "2001:db8::7", "198.51.100.9"
INTERNAL = ("10.1.2.3", "100.64.0.9", "169.254.7.7", "fd00::7", "fe80::7")
METRICS = SETTINGS["metrics"] | {"listen": ":9400", "also_listen": "0.0.0.0:5000"}


@pytest.fixture
def isolated():
    """Calls a function on a thread whose network has only a loopback device with those addresses.

    A process that the thread starts is in that network too.
    """
    need("ip")
    with ThreadPoolExecutor(max_workers=1) as thread:

        def call(function, *arguments, **options):
            return thread.submit(function, *arguments, **options).result(120)

        if call(ctypes.CDLL(None).unshare, CLONE_NEWNET):
            skip_unless_ci("this user may not create a network namespace")
        call(run, "ip", "link", "set", "lo", "up")
        for address in (PUBLIC, PUBLIC_V6, POD, *INTERNAL):
            call(run, "ip", "address", "add", address, "dev", "lo", *["nodad"] * (":" in address))
        yield call


@pytest.fixture
def get(isolated):
    def get(source, path="/metrics", port=9400, method="GET", tls=None):
        host = "[::1]" if ":" in source else "127.0.0.1"
        transport = httpx.HTTPTransport(local_address=source, verify=tls or False)
        with httpx.Client(transport=transport, trust_env=False, timeout=30) as client:
            url = f"{'https' if tls else 'http'}://{host}:{port}{path}"
            return client.request(method, url, headers={"X-Forwarded-For": "127.0.0.1"})

    return lambda *arguments, **options: isolated(get, *arguments, **options)


@pytest.fixture
def start(agent, isolated):
    def start(metrics=None, **settings):
        isolated(agent.start, metrics=METRICS | (metrics or {}), **settings)
        agent.wait_for("the port", lambda status: status["metrics"]["address"])

    return start


def test_a_public_client_is_refused_everywhere_until_it_is_allowed(agent, kubelet, start, get):
    kubelet.start()
    start()
    agent.wait_until_ok()

    for source in ("127.0.0.1", "::1", *INTERNAL[:-1]):
        assert "DCGM_FI_DEV_GPU_TEMP" in get(source).text
    for source, options in [
        (PUBLIC_V6, {}),
        (PUBLIC, {"port": 5000}),
        (PUBLIC, {"method": "POST"}),
        *((PUBLIC, {"path": path}) for path in ("/metrics", "/healthz", "/health", "/readyz", "/")),
    ]:
        response = get(source, **options)
        assert response.status_code == 403
        assert response.text.startswith(f"{source} may not read this. Add it to metrics.allow")

    shown, report = agent.cli("status"), agent.status()
    assert (shown.returncode, report["state"]) == (0, "ok")
    assert f"Refused  {PUBLIC}: 7 requests" in shown.stdout
    assert [(client["address"], client["requests"]) for client in report["metrics"]["refused"]] == [
        (PUBLIC, 7),
        (PUBLIC_V6, 1),
    ]
    assert agent.log.count("metrics.allow") == 3  # The first client, and the note with its fix.

    agent.configure(metrics=METRICS | {"allow": [PUBLIC, "2001:db8::/64"]})
    assert agent.ask("reload")["changed"] == ["metrics"]
    assert [get(source).status_code for source in (PUBLIC, PUBLIC_V6)] == [200, 200]
    agent.wait_for("the note to go", lambda s: not s["problems"] and not s["metrics"]["refused"])

    agent.configure(metrics=METRICS)
    agent.ask("reload")
    assert get(PUBLIC).status_code == 403


def test_a_link_local_client_is_served_and_a_port_scan_is_not_recorded(agent, start, isolated):
    def exchange(address, request):
        with socket.create_connection((address, 9400), timeout=30) as connection:
            connection.sendall(request)
            return connection.recv(12)

    start()

    assert isolated(exchange, "fe80::7%lo", b"GET /metrics HTTP/1.0\r\n\r\n") == b"HTTP/1.1 200"
    assert isolated(exchange, PUBLIC, b"\x16\x03\x01 not http\r\n\r\n") == b"HTTP/1.1 403"
    assert agent.status()["metrics"]["refused"] == []


def test_a_valid_certificate_is_served_from_anywhere_and_tls_alone_is_not(agent, start, get):
    authority = Authority()
    (agent.root / "tls.pem").write_text(authority.issue("agent", addresses=["127.0.0.1"]))
    (agent.root / "ca.pem").write_text(authority.certificate)
    (agent.root / "client.pem").write_text(authority.issue("prometheus"))
    context = ssl.create_default_context(cadata=authority.certificate)
    context.load_cert_chain(agent.root / "client.pem")
    tls = {"certificate": "/tls.pem", "key": "/tls.pem"}

    start({"tls": tls})
    assert get(PUBLIC, tls=context).status_code == 403

    agent.stop()
    start({"tls": tls | {"client_ca": "/ca.pem"}})
    assert "DCGM_FI_DEV_GPU_TEMP" in get(PUBLIC, tls=context).text


def test_the_nodes_pod_range_is_served_even_while_the_api_server_is_away(agent, node, start, get):
    stored = agent.root / "var/lib/gpunode/pod-ranges"
    node.join().register()
    agent.start(node={"enabled": True})
    ranges = {"spec": {"podCIDRs": ["198.51.100.0/24", "fd00:1::/64"]}}
    node.cluster.request("PATCH", f"nodes/{node.name}", ranges)
    wait_for("the range to be stored", stored.exists)
    assert stored.read_text() == "198.51.100.0/24\n"

    # The API server cannot be reached from the namespace.
    agent.reboot()
    start(node={"enabled": True})
    agent.wait_for_problem("node.api_unreachable")
    assert [get(source).status_code for source in (POD, PUBLIC)] == [200, 403]

    agent.configure(metrics=METRICS, node={"enabled": False})
    agent.ask("reload")
    wait_for("the range to be forgotten", lambda: not stored.exists())
    assert get(POD).status_code == 403
