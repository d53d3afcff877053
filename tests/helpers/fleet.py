"""Nodes and pods on a real API server with no kubelet, and the steps of `gpunode fleet` on them."""

import contextlib
import io
import json
import os
import sys
import uuid
import zipfile

from gpunode.cli.main import main
from helpers.apt_host import Result
from lab.binaries import kubernetes_binaries
from lab.support import PROJECT, run, wait_for

PODS = "namespaces/default/pods"
DAEMONSETS = "/apis/apps/v1/namespaces/default/daemonsets"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"


def pod_spec(image="none", **more):
    return {
        "containers": [{"name": "main", "image": image}],
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 0,
        **more,
    }


def daemonset(name, spec, **metadata):
    template = {"metadata": {"labels": {"app": name}}, "spec": spec}
    selector = {"matchLabels": {"app": name}}
    return {
        "metadata": {"name": name, **metadata},
        "spec": {"selector": selector, "template": template},
    }


def budget(name):
    selector = {"matchLabels": {"app": name}}
    return {"metadata": {"name": name}, "spec": {"minAvailable": 1, "selector": selector}}


def owned_by(kind, name, uid, api_version):
    owner = {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}
    return {"ownerReferences": [owner]}


def checkout_payload(directory):
    """Writes a stand-in for gpunode.pyz that has the checkout's code, and returns its path."""
    source, payload = PROJECT / "agent", directory / "checkout.pyz"
    start = f"import sys; sys.path.insert(0, {str(source)!r}); import gpunode.__main__"
    command = f"{[sys.executable, '-c', start]} + sys.argv[1:]"
    with zipfile.ZipFile(payload, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", f"import os, sys; os.execv({sys.executable!r}, {command})")
        for path in source.rglob("*.py"):
            archive.write(path, path.relative_to(source))
    return payload


def write_rollout(directory, tasks):
    """Writes a role with these tasks, and returns its path."""
    (directory / "job/tasks").mkdir(parents=True)
    (directory / "job/tasks/main.yml").write_text(tasks)
    return directory / "job"


class Fleet:
    """A cluster as its administrator sees it."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.kubectl = str(kubernetes_binaries() / "kubectl")
        self.kubeconfig = str(cluster.directory / "admin.kubeconfig")

    def clear(self):
        for collection in (DAEMONSETS, BUDGETS, PODS, "nodes"):
            self.cluster.request("DELETE", collection)

    def add_node(self, labels=None):
        name = f"node-{uuid.uuid4().hex[:8]}"
        labels = labels or {"kubernetes.io/hostname": name}
        node = {
            "metadata": {"name": name, "labels": labels},
            "status": {"capacity": {"pods": "99"}},
        }
        self.cluster.request("POST", "nodes", node)
        return name

    def node(self, name):
        return self.cluster.get(f"nodes/{name}")

    def is_cordoned(self, name):
        return self.node(name)["spec"].get("unschedulable", False)

    def annotations(self, name):
        found = self.node(name)["metadata"].get("annotations", {})
        return {key: value for key, value in found.items() if key.startswith("gpunode/")}

    def cordon_by_hand(self, name, value=True):
        self.cluster.request(
            "PATCH", f"nodes/{name}?fieldManager=kubectl", {"spec": {"unschedulable": value}}
        )

    def add_pod(self, name, node, has_controller=True, **spec):
        """Adds a pod that is running and ready, as far as the API server knows."""
        controller = self.cluster.request(
            "POST", "namespaces/default/configmaps", {"metadata": {"generateName": "x"}}
        )
        owner = owned_by(
            "ConfigMap", controller["metadata"]["name"], controller["metadata"]["uid"], "v1"
        )
        metadata = {"name": name, "labels": {"app": name}, **(owner if has_controller else {})}
        self.cluster.request(
            "POST", PODS, {"metadata": metadata, "spec": pod_spec(nodeName=node, **spec)}
        )
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self.cluster.request("PATCH", f"{PODS}/{name}/status", {"status": status})

    def pods(self, node):
        """Returns the UIDs of the node's pods, by their `app` labels."""
        listed = self.cluster.get(f"{PODS}?fieldSelector=spec.nodeName={node}")["items"]
        return {pod["metadata"]["labels"]["app"]: pod["metadata"]["uid"] for pod in listed}

    def wait_for_pods(self, node, apps):
        wait_for(f"{apps} on {node}", lambda: self.pods(node).keys() == set(apps), 60, 0.2)
        return self.pods(node)

    def step(self, name, node, *options, job="upgrade", pid=None):
        """Runs `gpunode fleet NAME` on a node, in this process."""
        common = ["--node", node, "--job", job, "--pid", pid or os.getpid(), "--json"]
        common += ["--kubectl", self.kubectl, "--kubeconfig", self.kubeconfig]
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            try:
                main("fleet", name, *map(str, [*common, *options]))
            except SystemExit as end:
                code = end.code
        return Result(code, output.getvalue(), errors.getvalue())

    def steps(self, node, *names, **options):
        return [self.step(name, node, **options).report for name in names]

    def roll_out(self, directory, root, hosts):
        """Runs _rollout.yml for Nodes whose host is the scratch `root` on this machine."""
        variables = {
            "ansible_connection": "local",
            "ansible_become": False,
            "ansible_python_interpreter": sys.executable,
            "gpunode_preflight_allow_unsupported": True,
            "gpunode_common_payload": str(checkout_payload(directory)),
            "gpunode_common_kubectl": self.kubectl,
            "gpunode_common_kubeconfig": self.kubeconfig,
            "gpunode_fleet_node_name": "{{ inventory_hostname }}",
        }
        inventory = directory / "hosts.json"
        inventory.write_text(json.dumps({"gpu_nodes": {"hosts": hosts, "vars": variables}}))
        return run(
            *("ansible-playbook", "-i", inventory, PROJECT / "playbooks/_rollout.yml"),
            env=os.environ | {"ANSIBLE_PIPELINING": "true", "GPUNODE_ROOT": str(root)},
            timeout=170,
            check=False,
        )
