"""Labels on a real API server, with a kubelet's identity under NodeRestriction."""

import json
import socket

from gpunode.config.settings import NodeConfig
from gpunode.k8s.client import open_node
from gpunode.sim.faults import CallFault
from gpunode.util.root import Root
from lab.pki import Authority
from lab.support import wait_for

NFD_LABEL = "feature.node.kubernetes.io/pci-10de.present"


def test_the_node_gets_what_the_labels_command_prints(agent, node):
    node.join().register()

    agent.start(node={})

    printed = dict(line.split("=") for line in agent.cli("labels").stdout.splitlines())
    assert node.wait_for_label("nvidia.com/gpu.count", "8") == printed
    assert (
        agent.wait_for("the report", lambda s: s["node"]["labels_published"])["node"]["name"]
        == node.name
    )


def test_drift_is_repaired_and_nothing_is_written_at_rest(agent, node):
    node.join().register()
    agent.start(node={})
    node.wait_for_label("nvidia.com/gpu.count", "8")
    drift = {"metadata": {"labels": {"nvidia.com/gpu.count": "1"}}}
    node.cluster.request("PATCH", f"nodes/{node.name}", drift)
    node.wait_for_label("nvidia.com/gpu.count", "8")

    def patches():
        return node.cluster.count_requests("PATCH", "nodes")

    counts = {
        "status": {"allocatable": {"nvidia.com/gpu": "8"}, "capacity": {"nvidia.com/gpu": "8"}}
    }
    before = patches()
    node.cluster.request("PATCH", f"nodes/{node.name}/status", counts)
    agent.wait_for("another sync", lambda status: status["resources"][0]["node_allocatable"] == 8)
    assert patches() == before > 0


def test_a_watch_begins_though_the_servers_cache_of_nodes_is_behind_etcd(node):
    node.join().register()
    node.cluster.request("POST", "namespaces", {"metadata": {"name": node.name}})
    seen = []

    with open_node(Root(node.root), NodeConfig()) as api:
        api.watch(seen.append)

    assert [update["metadata"]["name"] for update in seen] == [node.name]


def test_a_change_of_hardware_changes_only_our_labels(agent, node):
    node.join().register({"team": "vision", NFD_LABEL: "true"})
    agent.start(node={})
    assert any("sriov" in key for key in node.wait_for_label("nvidia.com/gpu.count", "8"))
    agent.stop()

    agent.start(node={}, simulate="t4")

    labels = node.wait_for_label("nvidia.com/gpu.product", "Tesla-T4")
    assert not any("sriov" in key for key in labels)
    assert labels["team"] == "vision"
    assert NFD_LABEL not in node.metadata["annotations"]["gpunode/labels"]


def test_a_driver_failure_and_a_restart_during_it_remove_no_label(agent, node):
    node.join().register()
    agent.start(node={}, labels={"timestamp": False})
    labels = node.wait_for_label("nvidia.com/gpu.count", "8")
    agent.inject(CallFault("UNKNOWN"))
    agent.wait_for_problem("driver.failed")
    agent.stop()

    agent.start(node={}, labels={"timestamp": False})
    agent.wait_for("a sync", lambda status: status["node"]["labels_published"])

    assert node.metadata["labels"] == labels


def test_each_missing_step_of_joining_is_reported_while_gpus_are_advertised(agent, kubelet, node):
    kubelet.start()
    agent.start(node={})
    session = kubelet.watching()

    def step(problem_id):
        # Any new configuration ends the back-off, which would otherwise grow with each step.
        agent.configure(node={}, poll_interval_seconds=0.1 + len(problem_id) / 1000)
        agent.cli("config", "reload")
        agent.wait_for_problem(problem_id)
        assert session.allocate(session.healthy)

    step("node.no_credentials")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        node.join(server=f"https://127.0.0.1:{closed.getsockname()[1]}")
        step("node.api_unreachable")
    node.join(signer=Authority())
    step("node.refused")
    node.join()
    step("node.not_found")

    node.register()
    assert node.wait_for_label("nvidia.com/gpu.count", "8")


def test_a_refusal_for_another_nodes_name_quotes_the_api_server(agent, node):
    node.join().register()
    problem = agent.start(node={"name": "someone-else"}).wait_for_problem("node.refused")
    assert "403" in problem["seen"]
    assert "someone-else" in problem["seen"]


def test_an_api_server_that_never_answers_blocks_neither_allocation_nor_a_stop(
    agent, kubelet, node
):
    kubelet.start()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        node.join(server=f"https://127.0.0.1:{silent.getsockname()[1]}")
        agent.start(node={})
        with silent.accept()[0]:
            session = kubelet.watching()
            assert session.allocate(session.healthy)
            agent.stop()

    assert agent.process.returncode == 0


def test_reset_restores_the_labels_that_were_replaced_and_removes_only_ours(agent, node):
    theirs = {"nvidia.com/gpu.product": "Theirs", "nvidia.com/gpu.count": "8", "zone": "a"}
    before = node.join().register(theirs).metadata
    agent.start(node={})
    node.wait_for_label("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3")
    node.set_status(conditions=[{"type": name, "status": "True"} for name in ("Ready", "GpunodeX")])
    assert "systemctl stop gpunode" in agent.cli("node", "reset").stderr
    agent.stop()

    assert "would restore the labels nvidia.com/gpu.product=Theirs" in (
        agent.cli("node", "reset", "--dry-run").stdout
    )
    assert node.metadata["labels"] != theirs
    assert agent.cli("node", "reset").returncode == 0

    after = node.cluster.get(f"nodes/{node.name}")
    assert after["metadata"]["labels"] == theirs
    assert after["metadata"].get("annotations") == before.get("annotations")
    assert [condition["type"] for condition in after["status"]["conditions"]] == ["Ready"]
    agent.configure(mistyped=True)
    assert agent.cli("node", "reset").stdout == "nothing to change\n"


def test_the_condition_and_the_events_follow_a_fault_and_its_end(agent, node):
    node.join().register()
    agent.start(node={})
    healthy = node.wait_for_condition("False")
    assert (healthy["reason"], healthy["message"]) == ("Healthy", "8 of 8 GPUs take pods.")

    agent.host.raise_xid(3, 79)
    faulty = node.wait_for_condition("True")
    event = wait_for("an Event", lambda: node.events().get("Xid79"))
    assert (faulty["reason"], event["type"], event["count"]) == ("Xid79", "Warning", 1)
    for words in ("0000:5d:00.0", "fallen off the bus", "Drain the node and reboot."):
        assert words in faulty["message"]
        assert words in event["message"]

    agent.ask("release", gpus=["3"], reason="reseated")
    node.wait_for_condition("False")
    wait_for("the end", lambda: node.events().keys() == {"Xid79", "GpuReleased", "GpuRecovered"})

    agent.host.raise_xid(3, 79, channels=["log"])
    wait_for("the same Event again", lambda: node.events()["Xid79"]["count"] == 2)
    agent.ask("release", gpus=["3"], reason="reseated")
    agent.ask("pause", reason="upgrade", seconds=600)
    assert node.wait_for_condition("Unknown")["reason"] == "Maintenance"


def test_a_storm_causes_few_writes(agent, node):
    def writes():
        count = node.cluster.count_requests
        return (
            count("PATCH", "events") + count("POST", "events") + count("PATCH", "nodes", "status")
        )

    node.join().register()
    agent.start(node={})
    node.wait_for_condition("False")
    before = writes()

    agent.host.log(*(f"NVRM: Xid (PCI:0000:18:00): {1000 + n % 500}, storm" for n in range(20_000)))
    agent.host.log(*["NVRM: Xid (PCI:0000:2a:00): 119, storm"] * 20_000)

    wait_for("the fault's Event", lambda: "Xid119" in node.events())
    wait_for(
        "the count", lambda: agent.ask("explain", gpu="1")["event_counts"] == {"xid.119": 20_000}
    )
    assert 0 < writes() - before < 100


def test_the_doctor_compares_the_node_with_the_agent(agent, node):
    def problem_ids():
        report = json.loads(agent.cli("doctor", "--json", "--timeout=100").stdout)
        return {problem["id"] for problem in report["findings"] if problem["link"] == "node"}

    node.join()
    agent.start(node={})
    assert problem_ids() == {"node.not_found"}

    node.register()
    agent.stop()
    agent.start(node={})
    node.wait_for_label("nvidia.com/gpu.count", "8")
    assert problem_ids() == {"node.not_ready", "node.count_differs"}

    counts = {"nvidia.com/gpu": "8"}
    node.set_status(conditions=[{"type": "Ready", "status": "True"}], allocatable=counts)
    assert problem_ids() == set()


def test_the_doctor_predicts_a_daemonset_before_the_agent_has_labelled_the_node(agent, node, root):
    selector = {"nvidia.com/gpu.deploy.device-plugin": "true"}
    pod = {"nodeSelector": selector, "containers": [{"image": "plugin"}]}
    item = {"metadata": {"name": "nvidia-device-plugin"}, "spec": {"template": {"spec": pod}}}
    (root / "daemonsets.json").write_text(json.dumps({"items": [item]}))
    node.join().register()
    agent.configure(node={})
    doctor = ["doctor", "--timeout=100", "--daemonsets", root / "daemonsets.json"]
    assert (
        "default/nvidia-device-plugin would select this node once gpunode labels it"
        in agent.cli(*doctor).stdout
    )

    opt_out = {"metadata": {"labels": {"nvidia.com/gpu.deploy.operands": "false"}}}
    node.cluster.request("PATCH", f"nodes/{node.name}", opt_out)
    assert "node.gpu_daemonset" not in agent.cli(*doctor).stdout
