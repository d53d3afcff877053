"""The files in monitoring/, tested with a real Prometheus."""

import json
import re

import pytest
import yaml

from gpunode.exporter.catalogue import CATALOGUE
from gpunode.sim.faults import CallFault
from helpers.agent import SETTINGS
from helpers.prometheus import MONITORING, Prometheus, promtool, shipped
from lab.binaries import conda_binaries
from lab.support import PROJECT, run, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.tooling]
# The queries of NVIDIA's Grafana dashboard 12239, with its filters.
NVIDIAS_DASHBOARD = [
    f'DCGM_FI_{name}{{instance=~"$instance", gpu=~"0|1"}}'
    for name in (
        "DEV_GPU_TEMP",
        "DEV_POWER_USAGE",
        "DEV_SM_CLOCK",
        "DEV_GPU_UTIL",
        "DEV_FB_USED",
        "PROF_PIPE_TENSOR_ACTIVE",
    )
]


@pytest.fixture
def prometheus(tmp_path):
    prometheus = Prometheus(tmp_path)
    yield prometheus
    prometheus.stop()


def dashboard_queries():
    panels = shipped("dashboard.json")["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


def test_the_rules_pass_their_tests_and_each_alert_has_a_test_and_a_runbook_entry():
    promtool("test", "rules", "alerts.test.yml", cwd=MONITORING)

    tests = (MONITORING / "alerts.test.yml").read_text()
    runbook = yaml.safe_load((PROJECT / "tools/runbook.yml").read_text())
    alerts = [rule for rule in shipped("alerts.yml")["groups"][0]["rules"] if "alert" in rule]
    for rule in alerts:
        assert f'alertname="{rule["alert"]}"' in tests
        assert rule["annotations"]["runbook"] == f"docs/troubleshooting.md#{rule['alert'].lower()}"
    assert list(runbook) == [rule["alert"] for rule in alerts]


def test_the_rules_and_the_dashboard_use_only_series_that_exist():
    text = (MONITORING / "alerts.yml").read_text() + " ".join(dashboard_queries())

    used = {name.removesuffix("_bucket") for name in re.findall(r"(?<!:)gpunode_\w+", text)}

    assert used - {metric.name for metric in CATALOGUE} == set()


def test_the_files_for_the_prometheus_operator_match_the_plain_ones():
    def snake_case(rules):
        return [{re.sub("L", "_l", key): value for key, value in rule.items()} for rule in rules]

    [job], spec = (
        shipped("scrape-kubernetes.yml")["scrape_configs"],
        shipped("scrape-config.yml")["spec"],
    )
    naming = {"replacement": job["job_name"], "target_label": "job"}
    assert snake_case(spec["relabelings"]) == [*job["relabel_configs"], naming]
    assert snake_case(spec["metricRelabelings"]) == job["metric_relabel_configs"]
    assert shipped("prometheus-rule.yml")["spec"] == shipped("alerts.yml")


def test_every_query_has_data_and_one_lost_gpu_fires_one_alert(
    agent, kubelet, prometheus, scratch_host, tmp_path
):
    scratch_host.write("/proc/sys/fs/inotify/max_user_instances", "128")
    kubelet.start()
    agent.start(metrics=SETTINGS["metrics"] | {"checkup_interval_seconds": 600})
    session = kubelet.watching()
    kubelet.run_pod("team/train", "nvidia.com/gpu", session.healthy[:1])
    session.allocate(session.healthy[:1])
    host = {"gpunode_agent_config": {"metrics": {"listen": agent.http().url.netloc.decode()}}}
    targets = write_targets(tmp_path, {"gpu-1": host})
    [job] = shipped("scrape-static.yml")["scrape_configs"]
    prometheus.start(job | {"static_configs": [], "file_sd_configs": [{"files": [str(targets)]}]})
    prometheus.wait_for("gpunode_gpus_allocatable == 8 and on () gpunode_gpu_allocation")
    critical = 'ALERTS{severity="critical"}'
    assert prometheus.query(critical) == []

    agent.inject(CallFault("GPU_IS_LOST", gpu=3))
    agent.host.raise_xid(3, 79)

    def fired():
        alerts = prometheus.get("alerts")["alerts"]
        firing = [alert for alert in alerts if alert["labels"]["severity"] == "critical"]
        return firing if "xid.79" in json.dumps(firing) else None

    [alert] = wait_for("the alert", fired, timeout=60, interval=0.2)
    assert (alert["labels"]["alertname"], alert["labels"]["instance"]) == (
        "GpunodeGpuFailed",
        "gpu-1",
    )
    assert alert["annotations"]["verdict"] == "GPU 3: xid.79, action: reboot"
    for query in (*dashboard_queries(), *NVIDIAS_DASHBOARD):
        prometheus.wait_for(query.replace("$instance", "gpu-1").replace("$__rate_interval", "1m"))
    own = (line for line in agent.http().text.splitlines(True) if "DCGM_" not in line)
    promtool("check", "metrics", input="".join(own))

    agent.ask("pause", seconds=600, reason="a new riser")
    prometheus.wait_for(f"absent({critical})")


def test_node_discovery_finds_only_the_gpu_nodes(agent, kubelet, node, prometheus):
    node.cluster.request("POST", "nodes", {"metadata": {"name": "no-gpu"}})
    address = {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}
    node.cluster.request("PATCH", "nodes/no-gpu/status", {"status": address})
    node.join().register().set_status(**address)
    kubelet.run_pod("team/train", "nvidia.com/gpu", ["GPU-6513270e-269e-4d37-b2a7-4de452e6b438"])
    port = agent.start(node={}).http().url.port
    text = json.dumps(shipped("scrape-kubernetes.yml")["scrape_configs"][0])
    job = json.loads(text.replace(":9400", f":{port}"))
    job["kubernetes_sd_configs"][0]["kubeconfig_file"] = (
        f"{node.cluster.directory}/admin.kubeconfig"
    )

    prometheus.start(job, conda_binaries("prometheus"))

    [found] = prometheus.wait_for('DCGM_FI_DEV_GPU_UTIL{pod="train", exported_pod="train"}')
    assert (found["metric"]["instance"], found["metric"]["Hostname"]) == (node.name, node.name)
    assert len(prometheus.get("targets")["activeTargets"]) == 1


def write_targets(directory, hosts):
    inventory, output = directory / "inventory.json", directory / "targets.json"
    inventory.write_text(json.dumps({"gpu_nodes": {"hosts": hosts}}))
    playbook = PROJECT / "playbooks/targets.yml"
    run("ansible-playbook", "-i", inventory, playbook, "-e", f"gpunode_targets_file={output}")
    return output


def test_the_target_list_follows_each_hosts_address_and_settings(tmp_path):
    def with_metrics(**metrics):
        return {"gpunode_agent_config": {"metrics": metrics}}

    hosts = {
        "a.invalid": None,
        "b": {"ansible_host": "2001:db8::1", **with_metrics(listen=9500, tls={"key": "/k"})},
        "c": with_metrics(enabled=False),
        "d": {"ansible_host": "192.0.2.4", **with_metrics(listen="0.0.0.0:9400")},
    }

    assert json.loads(write_targets(tmp_path, hosts).read_text()) == [
        {"targets": ["a.invalid:9400"], "labels": {"instance": "a.invalid", "__scheme__": "http"}},
        {"targets": ["[2001:db8::1]:9500"], "labels": {"instance": "b", "__scheme__": "https"}},
        {"targets": ["192.0.2.4:9400"], "labels": {"instance": "d", "__scheme__": "http"}},
    ]
