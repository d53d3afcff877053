"""Pools, MIG and MPS in the running agent."""

import json
import os
import signal

import grpc
import pytest

from gpunode.sim.faults import CallFault
from gpunode.sim.profile import dump_profile
from helpers.hosts import profile, with_gpu
from helpers.tools import need
from lab import driver
from lab.support import run, wait_for

pytestmark = pytest.mark.slow
T4 = {"resource": "t4", "products": ["*T4"]}
MPS = {"gpus": [1], "resource": "mps", "replicas": 4, "sharing": "mps"}


@pytest.fixture(autouse=True)
def _kubelet_runs(kubelet):
    kubelet.start()


def reload(agent, **settings):
    agent.configure(**settings)
    agent.ask("reload")


def test_a_change_touches_only_the_pools_concerned(agent, kubelet):
    agent.start(simulate="mixed", pools=[T4])
    kubelet.wait_for_healthy({"gpu": 2, "t4": 2})
    untouched = kubelet.session_of("gpu")

    reload(agent, simulate="mixed", pools=[T4 | {"replicas": 3, "resource": "t4.shared"}])

    kubelet.wait_for_healthy({"gpu": 2, "t4.shared": 6})
    assert (kubelet.session_of("gpu"), len(untouched.lists)) == (untouched, 1)


def test_the_longest_names_get_sockets_of_their_own(agent, kubelet):
    names = ["x" * 62 + last for last in "ab"]
    agent.start(simulate="mixed", pools=[{"count": 2, "resource": name} for name in names])
    kubelet.wait_for_healthy(dict.fromkeys(names, 2))


def test_an_excluded_gpu_is_monitored_and_not_advertised(agent, kubelet):
    agent.start(pools=[{"gpus": [6, 7], "exclude": True}])
    kubelet.wait_for_healthy({"gpu": 6})
    agent.host.raise_xid(7, 79)
    agent.wait_for_problem("xid.79")
    assert [gpu["resource"] for gpu in agent.status()["gpus"]][5:] == ["nvidia.com/gpu", None, None]


def test_a_fault_withdraws_every_replica_and_with_withdraw_all_every_gpu(agent, kubelet):
    agent.start(simulate="mixed", pools=[T4 | {"replicas": 4}, {"withdraw_all": True}])
    agent.host.raise_xid(1, 79)
    kubelet.wait_for_healthy({"gpu": 2, "t4": 4})
    agent.host.raise_xid(0, 79)
    kubelet.wait_for_healthy({"gpu": 0, "t4": 0})


@pytest.mark.parametrize(("strategy", "lack"), [("envvar", "no_toolkit"), ("cdi-cri", "no_cdi")])
def test_a_strategy_that_the_host_does_not_support_is_reported(agent, strategy, lack):
    agent.start(simulate="t4", injection={"strategies": strategy})
    assert "`auto`" in agent.wait_for_problem(f"injection.{lack}")["fix"]


def test_too_many_replicas_are_refused_and_cost_no_capacity(agent, kubelet):
    agent.start(simulate="t4", pools=[{"replicas": 2, "one_per_container": True}])
    session = kubelet.watching()
    for _ in range(5):
        with pytest.raises(grpc.RpcError, match="may ask for 1 and not 2"):
            session.allocate(session.healthy)
    assert session.allocate(session.healthy[:1])
    assert len(session.lists) == 1


def test_partitions_fail_alone_and_keep_their_names_while_nvml_is_down(agent, kubelet):
    counts = {"gpu": 1, "mig-3g.20gb": 3, "mig-2g.10gb": 1, "mig-1g.5gb": 1, "mig-1g.5gb.me": 1}
    agent.start(simulate="a100-mig", mig_strategy="mixed")
    kubelet.wait_for_healthy(counts)
    assert "0:3    1g.5gb+me" in agent.cli("status").stdout

    agent.host.raise_xid(1, 109, instance=2)
    kubelet.wait_for_healthy(counts | {"mig-3g.20gb": 2})
    agent.inject(CallFault("UNKNOWN"))
    agent.stop()
    agent.start(simulate="a100-mig", mig_strategy="mixed")
    kubelet.wait_for_healthy(dict.fromkeys(counts, 0))


def test_a_new_mig_layout_reaches_kubelet_the_spec_and_the_labels(agent, kubelet, root):
    gone = profile("a100-halves").gpus[0].structure.mig_devices[0].uuid
    spec = root / "run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
    agent.start(simulate="a100-halves", mig_strategy="single")
    assert gone in spec.read_text()

    agent.inject(destroyed=(gone,))

    kubelet.wait_for_healthy({"gpu": 3})
    assert gone not in spec.read_text()
    assert agent.ask("labels")["nvidia.com/gpu.count"] == "3"


@pytest.mark.parametrize("how", ["reload", "restart", "restart with its memory lost"])
def test_a_change_waits_for_the_pod_that_has_the_gpu(agent, kubelet, root, how):
    agent.start(simulate="mixed", pools=[T4 | {"replicas": 2}])
    kubelet.wait_for_healthy({"gpu": 2, "t4": 4})
    allocated = kubelet.session_of("t4").healthy[:1]
    kubelet.checkpoint_pod(t4=allocated)

    if how == "reload":
        reload(agent, simulate="mixed")
    else:
        agent.kill()
        if "lost" in how:
            (root / "var/lib/gpunode/offers-simulated-mixed.json").write_text("[")
        agent.start(simulate="mixed")

    kubelet.wait_for_healthy({"gpu": 3, "t4": 1})
    assert "GPU 1 waits for pod uid-1" in agent.wait_for_problem("pool.waiting")["seen"]
    kubelet.checkpoint_pod()
    kubelet.wait_for_healthy({"gpu": 4})


def test_a_pod_that_kubelet_has_not_checkpointed_yet_is_waited_for(agent, kubelet):
    agent.start(simulate="t4")
    session = kubelet.watching()
    session.allocate(session.healthy)

    reload(agent, simulate="t4", pools=[T4])

    assert "being admitted" in agent.wait_for_problem("pool.waiting")["seen"]
    kubelet.wait_for_healthy({"t4": 1})


SYSTEMCTL = """#!/bin/sh
gpu=${3#*@}
directory=${0%/usr/bin/*}/run/gpunode-pods/mps/${gpu%.service}
export CUDA_MPS_PIPE_DIRECTORY=$directory/pipe CUDA_MPS_LOG_DIRECTORY=$directory/log
case $1 in
start) "${0%/*}/nvidia-cuda-mps-control" -d </dev/null >/dev/null 2>&1 || true ;;
stop) kill -KILL "$(cat "$directory"/pipe/*.pid)" ;;
esac
"""


class Daemons:
    """Runs NVIDIA's real MPS control daemon. The lab tests run it under the real systemd."""

    def __init__(self, root):
        need("apt-get")
        # Under a scratch root, a real UUID makes the path too long for the daemon's sockets.
        short = with_gpu(profile("mixed"), 1, identity={"uuid": "GPU-1"})
        (root / "host.yaml").write_text(dump_profile(short))
        self.settings = {"simulate": str(root / "host.yaml"), "pools": [MPS]}
        self.directory = root / "run/gpunode-pods/mps"
        self.control = root / "usr/bin/nvidia-cuda-mps-control"
        self.control.parent.mkdir(parents=True)
        self.control.symlink_to(driver.package("nvidia-cuda-mps") / "usr/bin" / self.control.name)
        (root / "usr/bin/systemctl").write_text(SYSTEMCTL)
        (root / "usr/bin/systemctl").chmod(0o755)

    @property
    def pids(self):
        return [int(path.read_text()) for path in self.directory.glob("*/pipe/*.pid")]

    def ask(self, command):
        [pipes] = self.directory.glob("*/pipe")
        environment = {"CUDA_MPS_PIPE_DIRECTORY": str(pipes)}
        return run(self.control, input=f"{command}\n", env=environment).stdout.strip()


@pytest.fixture
def daemons(root, agent):
    yield (daemons := Daemons(root))
    agent.stop()
    for pid in daemons.pids:
        os.kill(pid, signal.SIGKILL)


def test_mps_is_listed_once_its_limits_are_set_and_survives_an_agent_restart(
    agent, kubelet, daemons
):
    agent.start(**daemons.settings)
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})
    session, pids = kubelet.session_of("mps"), daemons.pids

    assert daemons.ask("get_default_active_thread_percentage") == "25.0"
    assert daemons.ask("get_default_device_pinned_mem_limit 0") == "3G"
    [response] = session.allocate(session.healthy[:1])
    mounts = {
        mount.container_path: agent.host.root.path(mount.host_path) for mount in response.mounts
    }
    assert (mounts[response.envs["CUDA_MPS_PIPE_DIRECTORY"]] / "control").is_socket()
    assert mounts["/dev/shm"].is_dir()

    agent.kill()
    agent.start(**daemons.settings)
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})
    assert ([len(devices) for devices in kubelet.session_of("mps").lists], daemons.pids) == (
        [4],
        pids,
    )


def test_a_pod_whose_volume_hides_the_daemons_memory_gets_an_event(agent, kubelet, daemons, node):
    node.join().register()
    agent.start(**daemons.settings, node={"enabled": True})
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})
    replicas = kubelet.session_of("mps").healthy
    for replica, (name, path) in zip(
        replicas, [("fine", "/a"), ("hides", "/dev/shm/")], strict=False
    ):
        container = {
            "name": "main",
            "image": "x",
            "volumeMounts": [{"name": "v", "mountPath": path}],
        }
        spec = {"nodeName": node.name, "containers": [container], "volumes": [{"name": "v"}]}
        node.cluster.request(
            "POST", "namespaces/default/pods", {"metadata": {"name": name}, "spec": spec}
        )
        kubelet.run_pod(f"default/{name}", "nvidia.com/mps", [replica])

    query = "events?fieldSelector=reason=MpsSharedMemoryHidden"
    [event] = wait_for("the Event", lambda: node.cluster.get(query)["items"], 60)

    assert event["involvedObject"]["name"] == "hides"
    assert event["message"].startswith("The volume v hides")


def test_a_pod_that_has_an_ended_pods_name_changes_no_list(agent, kubelet, daemons, root):
    """Kubelet makes the new pod's log directory only after it has mounted the volumes."""
    (root / "var/log/pods/ml_web-0_old").mkdir(parents=True)
    agent.start(**daemons.settings)
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})
    session = kubelet.session_of("mps")
    allocated = session.healthy[:1]

    kubelet.checkpoint_pod(*session.allocate(allocated), mps=allocated)
    kubelet.run_pod("ml/web-0", "nvidia.com/mps", allocated)

    status = agent.wait_for("the pod", lambda status: status["gpus"][1]["pods"])
    assert (len(session.lists), status["problems"]) == (1, [])


def test_new_replicas_bring_new_limits_even_at_the_same_percentage(agent, kubelet, daemons):
    agent.start(**daemons.settings | {"pools": [MPS | {"replicas": 17}]})
    kubelet.wait_for_healthy({"gpu": 3, "mps": 17})
    reload(agent, **daemons.settings | {"pools": [MPS | {"replicas": 20}]})
    kubelet.wait_for_healthy({"gpu": 3, "mps": 20})
    assert daemons.ask("get_default_device_pinned_mem_limit 0") == "768M"


def test_a_daemon_that_hangs_withdraws_its_gpu_until_it_answers(agent, kubelet, daemons):
    agent.start(**daemons.settings)
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})
    os.kill(daemons.pids[0], signal.SIGSTOP)
    kubelet.wait_for_healthy({"gpu": 3, "mps": 0})
    os.kill(daemons.pids[0], signal.SIGCONT)
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})


def test_a_pause_stops_a_daemon_only_once_its_pods_are_gone(agent, kubelet, daemons):
    agent.start(**daemons.settings)
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})
    kubelet.checkpoint_pod(mps=kubelet.session_of("mps").healthy[:1])

    agent.ask("pause", reason="upgrade", seconds=600)
    assert daemons.ask("get_default_active_thread_percentage") == "25.0"
    kubelet.checkpoint_pod()
    wait_for("the daemon to end", lambda: not daemons.pids)

    agent.ask("resume")
    kubelet.wait_for_healthy({"gpu": 3, "mps": 4})


@pytest.mark.parametrize(
    ("host", "pool", "words"),
    [
        ("mixed", MPS, "nvidia-cuda-mps-control is not installed"),
        ("mixed", MPS | {"gpus": [0], "replicas": 17}, "at most 16 replicas"),
        ("a100-mig", MPS, "not supported with MIG"),
    ],
)
def test_a_gpu_that_cannot_use_mps_takes_no_pods(agent, kubelet, host, pool, words):
    agent.start(simulate=host, pools=[pool])
    agent.wait_for("the cause", lambda status: words in json.dumps(status["problems"]))
    kubelet.wait_for_healthy({"gpu": len(profile(host).gpus) - 1, "mps": 0})
