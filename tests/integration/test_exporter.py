"""The exporter in the running agent: its series, ports, probes and TLS."""

import contextlib
import socket
import ssl
import stat

import httpx
import pytest

from gpunode.sim.faults import CallFault
from gpunode.sim.profile import dump_profile
from gpunode.vendors.nvidia.fields import FIELDS
from helpers.agent import SETTINGS
from helpers.hosts import partitioned_h100s, profile, with_gpu
from lab.pki import Authority
from lab.support import wait_for

METRICS = SETTINGS["metrics"]
TLS = {"certificate": "/tls.pem", "key": "/tls.pem"}


def simulate(agent, host_profile):
    (path := agent.root / "profile.yaml").write_text(dump_profile(host_profile))
    return str(path)


def test_a_lost_gpu_loses_its_readings_and_shows_as_unhealthy(agent):
    assert agent.start().http().text.count("\nDCGM_FI_DEV_GPU_TEMP{") == 8

    agent.inject(CallFault("GPU_IS_LOST", gpu=3))
    agent.wait_for_problem("gpu.unreadable")

    metrics = agent.http().text
    assert metrics.count("\nDCGM_FI_DEV_GPU_TEMP{") == 7
    assert 'gpunode_gpus_healthy{vendor="nvidia"} 7.0' in metrics
    assert 'gpunode_problem{id="gpu.unreadable",severity="fault"} 1.0' in metrics


def test_a_port_in_use_stops_only_the_metrics_and_only_until_it_is_free(agent, kubelet):
    kubelet.start()
    with socket.create_server(("127.0.0.1", 0)) as other_exporter:
        address = f"127.0.0.1:{other_exporter.getsockname()[1]}"
        agent.start(metrics={"listen": address})

        assert len(kubelet.watching().healthy) == 8
        assert f"{address}: Address already in use" in agent.cli("status").stdout

    assert agent.wait_until_ok()["metrics"]["address"] == address


def test_other_requests_get_their_proper_answers(agent):
    agent.start()
    assert agent.http(path="/metrics?x=1").headers["content-type"].startswith("text/plain; version")
    assert agent.http("HEAD").status_code == 200
    assert agent.http(path="/").status_code == 404
    assert agent.http("POST").status_code == 405


def test_idle_and_garbled_clients_do_not_keep_a_scrape_out(agent):
    url = agent.start().http().url
    with contextlib.ExitStack() as stack:
        for _ in range(90):
            last = stack.enter_context(socket.create_connection((url.host, url.port), timeout=30))
        last.sendall(b"\x16\x03\x01 not http\r\n\r\n")

        assert last.recv(100).startswith(b"HTTP/1.1 400")
        assert agent.http().status_code == 200


def test_every_field_travels_from_nvml_to_its_series(agent):
    gpu = profile("h100x8").gpus[0]
    texts = {field.meter: "NVIDIA" for field in FIELDS if field.metric.kind == "label"}
    numbers = {field.meter: 50 for field in FIELDS if not hasattr(gpu.telemetry, field.meter)}
    numbers |= {"vgpu_licensed": 1, "nvlink_kib_per_second": 8e9}
    full = {"meters": {"numbers": numbers, "texts": texts}}
    host = with_gpu(profile("h100x8"), 0, **full, telemetry={"retirement_pending": False})
    lines = (f"{field.metric.name}, {field.metric.kind}\n" for field in FIELDS)
    (agent.root / "all.csv").write_text("".join(lines))
    dcgm = {"counters_file": "/all.csv"}
    agent.start(simulate=simulate(agent, host), metrics=METRICS | {"dcgm": dcgm})

    series = agent.wait_for_series("rates", lambda s: s.all("DCGM_FI_PROF_SM_ACTIVE", gpu="0"))

    first = {
        sample.name: sample
        for sample in series.samples
        if sample.labels.get("UUID") == gpu.identity.uuid
    }
    assert {*first, *first["DCGM_FI_DEV_GPU_TEMP"].labels} >= {
        field.metric.name for field in FIELDS
    }
    assert first["DCGM_FI_PROF_NVLINK_RX_BYTES"].value == 50 << 20
    assert first["DCGM_FI_PROF_SM_ACTIVE"].value == 0.5
    assert first["DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL"].value == pytest.approx(8e6, rel=0.5)

    (agent.root / "all.csv").write_text("DCGM_FI_DEV_GPU_TEMP, gauge\nDCGM_FI_DEV_NEW, gauge\n")
    assert "DCGM_FI_DEV_NEW has no series" in agent.cli("config", "check").stderr
    agent.ask("reload")
    agent.wait_for_series("one field", lambda s: s.names("DCGM") == {"DCGM_FI_DEV_GPU_TEMP"})


def test_a_mig_device_shows_its_memory_its_load_and_its_pod(agent, kubelet):
    kubelet.start()
    agent.start(simulate=simulate(agent, partitioned_h100s()), mig_strategy="mixed")
    session = kubelet.watching()
    kubelet.run_pod("team/infer", "nvidia.com/mig-1g.10gb", session.healthy[2:3])
    session.allocate(session.prefer(session.healthy, 1))

    series = agent.wait_for_series(
        "the pod", lambda s: s.all("DCGM_FI_PROF_DRAM_ACTIVE", pod="infer")
    )

    assert series.value("DCGM_FI_DEV_FB_FREE", pod="infer") == 9984
    assert series.value("DCGM_FI_PROF_GR_ENGINE_ACTIVE", pod="infer") == 0.2
    assert series.value("gpunode_admission_duration_seconds_count", call="allocate") == 1
    assert "team/infer" in agent.cli("status").stdout


def test_a_failing_call_for_metrics_loses_only_its_series(agent):
    agent.start().wait_for_series("profiling", lambda s: s.names("DCGM_FI_PROF"))

    agent.inject(CallFault("UNKNOWN", "nvmlGpm*"), CallFault("UNKNOWN", "*PcieReplay*"))

    gone = "DCGM_FI_PROF", "DCGM_FI_DEV_PCIE_REPLAY"
    series = agent.wait_for_series("them to go", lambda s: not s.names(gone))
    assert len(series.all("gpunode_gpu_health", state="healthy")) == 8
    assert len(series.all("DCGM_FI_DEV_ENC_UTIL")) == 8


def test_it_is_ready_only_while_kubelet_has_a_healthy_device(agent, kubelet):
    assert agent.start().http(path="/readyz").text == "kubelet does not watch every resource\n"
    kubelet.start()
    wait_for("readiness", lambda: agent.http(path="/readyz").status_code == 200)

    agent.inject(CallFault("UNKNOWN", "nvmlDevice*"))

    wait_for("unreadiness", lambda: agent.http(path="/readyz").status_code == 503)
    assert agent.http(path="/healthz").status_code == 200


def test_the_first_scrape_starts_a_checkup(agent, scratch_host):
    scratch_host.write("/proc/sys/fs/inotify/max_user_instances", "2")
    scratch_host.add_process(7, "hog", "anon_inode:inotify", "anon_inode:inotify")
    agent.start(metrics=METRICS | {"checkup_interval_seconds": 600})

    series = agent.wait_for_series("a checkup", lambda s: s.all("gpunode_doctor_finding"))

    assert series.value("gpunode_limit_used", limit="inotify_instances") == 2
    assert series.all("gpunode_doctor_finding", id="limits.inotify_instances", link="limits")
    assert series.value("gpunode_source_up", source="checkup") == 1
    assert "hog" not in series.text
    assert stat.S_IMODE((agent.root / "run/gpunode/checkup.json").stat().st_mode) == 0o600


def https(agent, authority, client_file=None):
    context = ssl.create_default_context(cadata=authority.certificate)
    if client_file:
        context.load_cert_chain(client_file)
    address = agent.wait_for("the port", lambda s: s["metrics"]["address"])["metrics"]["address"]
    try:
        return httpx.get(f"https://{address}/metrics", verify=context, trust_env=False, timeout=30)
    except httpx.TransportError:
        return None


def issue_certificate(agent):
    authority = Authority()
    (agent.root / "tls.pem").write_text(authority.issue("agent", addresses=["127.0.0.1"]))
    return authority


def test_only_clients_of_the_named_authority_are_served(agent):
    authority = issue_certificate(agent)
    (agent.root / "ca.pem").write_text(authority.certificate)
    for name, issuer in {"ours": authority, "foreign": Authority()}.items():
        (agent.root / name).write_text(issuer.issue("prometheus"))
    url = agent.start().http().url
    address = f"{url.host}:{url.port}"
    agent.configure(metrics=METRICS | {"listen": address, "tls": TLS | {"client_ca": "/ca.pem"}})
    agent.ask("reload")
    agent.wait_for(
        "TLS", lambda s: s["metrics"] == {"address": address, "tls": True, "refused": []}
    )

    with contextlib.ExitStack() as stack:
        for _ in range(90):  # These clients never begin a handshake.
            stack.enter_context(socket.create_connection((url.host, url.port), timeout=30))
        assert "gpunode_build_info" in https(agent, authority, agent.root / "ours").text
    assert https(agent, authority, agent.root / "foreign") is None
    assert https(agent, authority) is None
    with pytest.raises(httpx.TransportError):
        agent.http()


def test_a_certificate_may_come_late_be_renewed_or_be_damaged(agent):
    agent.start(metrics=METRICS | {"tls": TLS})
    assert "tls.pem: No such file" in agent.wait_for_problem("metrics.tls")["seen"]
    assert agent.status()["metrics"]["address"] is None

    assert https(agent, issue_certificate(agent))
    renewed = issue_certificate(agent)
    wait_for("the new certificate", lambda: https(agent, renewed))
    (agent.root / "tls.pem").write_text("cut short")

    seen = agent.wait_for_problem("metrics.tls")["seen"]
    assert "the last good certificate is still used" in seen
    assert https(agent, renewed)


def test_idle_clients_use_a_bounded_number_of_descriptors(agent):
    def descriptors():
        series = agent.wait_for_series("a scrape", bool)
        return series.value("gpunode_limit_used", limit="agent_files")

    url, before = agent.start().http().url, descriptors()
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(socket.create_connection((url.host, url.port), timeout=30))

        assert 50 < descriptors() - before <= 70
