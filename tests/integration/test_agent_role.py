"""The agent role's steps before an installation, with the built package and a scratch root."""

import json
import os
import sys

import pytest

from lab.support import PROJECT, run

pytestmark = pytest.mark.tooling


@pytest.fixture
def play(dist, root, tmp_path):
    """Runs task files of the role for hosts that each have a root of their own."""

    def play(task_files, hosts, *options):
        inventory = {
            name: {
                "ansible_connection": "local",
                "ansible_python_interpreter": sys.executable,
                "gpunode_agent_package": str(next(dist.glob("*.deb"))),
                "gpunode_common_payload": str(dist / "gpunode.pyz"),
                **variables,
            }
            for name, variables in hosts.items()
        }
        for name in hosts:
            (root / name).mkdir(exist_ok=True)
        tasks = [{"include_role": {"name": "gpunode_agent", "tasks_from": n}} for n in task_files]
        own_root = f"{root}/{{{{ inventory_hostname }}}}"
        environment = {"GPUNODE_ROOT": own_root, "TMPDIR": str(tmp_path)}
        book = {"hosts": "all", "gather_facts": False, "environment": environment, "tasks": tasks}
        (tmp_path / "play.yml").write_text(json.dumps([book]))
        (tmp_path / "hosts.json").write_text(json.dumps({"all": {"hosts": inventory}}))
        extra = {
            "__gpunode_agent_config_file": f"{own_root}/etc/gpunode/config.yaml",
            "gpunode_preflight_allow_unsupported": True,
        }
        return run(
            "ansible-playbook",
            *("--inventory", tmp_path / "hosts.json", "--extra-vars", json.dumps(extra)),
            *(*options, tmp_path / "play.yml"),
            env=os.environ | {"ANSIBLE_CONFIG": str(PROJECT / "ansible.cfg")},
            check=False,
            timeout=170,
        ).stdout

    return play


def recap(output):
    """Returns each host's numbers of changed and failed tasks."""
    rows = (line.split() for line in output.partition("PLAY RECAP")[2].splitlines()[1:] if line)
    return {row[0]: f"{row[3]} {row[5]}" for row in rows}


def test_the_new_version_reads_the_configuration_that_it_would_run_on(play, scratch_host, tmp_path):
    scratch_host.write("/kept/etc/gpunode/config.yaml", "simulat: t4\n")
    scratch_host.write("/replaced/etc/gpunode/config.yaml", "simulat: t4\n")
    scratch_host.write("/named/counters.csv", "DCGM_FI_DEV_GPU_TEMP, gague\n")
    hosts = {
        "kept": {"__gpunode_agent_keeps_config": True},
        "replaced": {"gpunode_agent_config": {"metrics": {"allow": ["203.0.113.7"]}}},
        "named": {
            "gpunode_agent_config": {"metrics": {"dcgm": {"counters_file": "/counters.csv"}}}
        },
    }

    output = play(["package", "check"], hosts, "--check")

    assert recap(output) == {
        "kept": "changed=0 failed=1",
        "replaced": "changed=0 failed=0",
        "named": "changed=0 failed=1",
    }, output
    assert "config.yaml:1: simulat" in output
    assert "counters.csv:1" in output
    assert list(tmp_path.glob("gpunode.*")) == []


def test_each_host_gets_its_own_clusters_addresses_or_keeps_what_it_has(
    play, fleet, scratch_host, root
):
    earlier = "192.0.2.0/24\n"
    node = {"metadata": {"name": "public"}, "spec": {"podCIDRs": ["198.51.100.0/24"]}}
    node["status"] = {"addresses": [{"type": "InternalIP", "address": "203.0.113.7"}]}
    fleet.cluster.request("POST", "nodes", node)
    access = {
        "gpunode_common_kubectl": fleet.kubectl,
        "gpunode_common_kubeconfig": fleet.kubeconfig,
    }
    hosts = {
        "first": access,
        "second": access,
        "broken": access | {"gpunode_common_kubectl": str(root / "no-kubectl")},
        "without": {},
    }
    files = {name: root / name / "etc/gpunode/cluster-networks" for name in hosts}
    for name in ("broken", "without"):
        scratch_host.write(f"/{name}/etc/gpunode/cluster-networks", earlier)

    output = play(["networks"], hosts)

    assert all(row.endswith("failed=0") for row in recap(output).values()), output
    for name in ("first", "second"):
        assert files[name].read_text().splitlines()[1:] == ["198.51.100.0/24", "203.0.113.7/32"]
    assert files["broken"].read_text() == files["without"].read_text() == earlier
    assert "kubectl cannot be run" in output
    assert "gpunode_common_kubeconfig is not set" in output

    assert recap(play(["networks"], hosts, "--limit=second")) == {"second": "changed=0 failed=0"}

    fleet.clear()
    play(["networks"], hosts, "--limit=first")
    assert (files["first"].exists(), files["second"].exists()) == (False, True)
