"""The agent on a node that kubeadm joins, with kubelet's certificates and proxy."""

import json
import time

import pytest

from lab import restarts
from lab.kubeadm import ENDPOINT
from lab.lab import NODE, Lab
from lab.node import CONFIG, eventually, problems
from lab.package import package
from lab.pki import Authority
from lab.playbooks import play
from lab.snapshots import UNJOINED

KUBECONFIG = "/etc/kubernetes/kubelet.conf"
CERTIFICATE = "/var/lib/kubelet/pki/kubelet-client-current.pem"
COUNT = "nvidia.com/gpu.count"


def install_with_apt(node):
    node.vm.write(CONFIG, "simulate: h100x8\n")
    node.vm.write(f"/tmp/{package().name}", package().read_bytes())
    node.vm.shell(f"apt-get install --yes /tmp/{package().name}")


def install_with_the_playbook(_node):
    play("site", gpunode_verify_cluster=False)


def assert_repairs_a_label(node):
    node.cluster.request("PATCH", f"nodes/{NODE}", {"metadata": {"labels": {COUNT: None}}})
    eventually("the label to be repaired", lambda: node.labels.get(COUNT) == "8")


@pytest.mark.starts_from(UNJOINED)
@pytest.mark.parametrize(
    "install", [install_with_apt, pytest.param(install_with_the_playbook, marks=pytest.mark.slow)]
)
def test_an_agent_that_was_installed_before_the_join_needs_no_restart(node, install):
    install(node)
    waiting = {"kubelet.absent", "node.no_credentials"}
    node.wait_for_status("the agent to wait", lambda status: waiting <= problems(status).keys())
    pid = node.unit("gpunode", "MainPID")

    Lab().join()

    node.wait_until_served()
    status = node.wait_for_status("no problem", lambda status: status["state"] == "ok")
    assert node.labels[COUNT] == "8"
    assert status["admission_hold"]["file"] == "/run/systemd/resolve/resolv.conf"
    assert node.unit("gpunode", "MainPID") == pid


def test_an_agent_that_was_installed_after_the_join_uses_the_bootstrapped_certificate(node):
    requests = node.cluster.get("/apis/certificates.k8s.io/v1/certificatesigningrequests")["items"]

    assert [each["spec"]["username"].startswith("system:bootstrap:") for each in requests] == [True]
    assert CERTIFICATE in node.vm.read(KUBECONFIG)
    assert_repairs_a_label(node)


@pytest.mark.slow
def test_the_agent_follows_a_rotation_from_a_certificate_that_was_handed_out(node):
    first = Authority.load(node.cluster.directory).issue_node(NODE, seconds=60)
    expiry = time.time() + 60
    node.vm.write("/etc/kubernetes/first.pem", first)
    node.vm.shell(f"""
        sed -i 's,{CERTIFICATE},/etc/kubernetes/first.pem,' {KUBECONFIG}
        rm /var/lib/kubelet/pki/kubelet-client-*
        systemctl restart kubelet
    """)

    eventually("the first certificate to expire", lambda: time.time() > expiry + 1)
    assert "first.pem" in node.vm.read(KUBECONFIG)
    assert_repairs_a_label(node)


@pytest.mark.slow
def test_the_confined_agent_and_the_doctor_use_the_proxy_of_kubelets_unit(node):
    def use(no_proxy):
        node.vm.write("/etc/default/kubelet", f'NO_PROXY="localhost, {no_proxy}"\n')
        node.vm.shell("systemctl restart kubelet; systemctl restart gpunode")

    # Nothing listens on this port of the VM, so a request through the proxy fails.
    proxy = "Environment=HTTPS_PROXY=http://user:s3cret@127.0.0.1:3128"
    restarts.add_drop_in(node, "kubelet.service", "Service", proxy)
    use("192.168.0.0/16")
    status = node.wait_for_status("the failure", lambda s: "node.api_unreachable" in problems(s))
    for report in map(json.dumps, (status, node.doctor())):
        assert f"{ENDPOINT} through http://127.0.0.1:3128" in report
        assert "s3cret" not in report

    use("10.0.0.0/8")
    assert_repairs_a_label(node)
