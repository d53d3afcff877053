"""The confined agent converges on being watched, whatever happens to kubelet."""

import json
from pathlib import Path

from lab.node import eventually, problems

PLUGINS = "/var/lib/kubelet/device-plugins"


def registrations(node):
    return node.vm.output("journalctl --unit gpunode").count("kubelet is watching")


def registers_again_after(node, script):
    node.wait_until_served()
    before = registrations(node)
    node.vm.shell(script)
    eventually("a new registration", lambda: registrations(node) > before)
    node.wait_until_served()
    return registrations(node) - before


def test_kubelet_restarted(node):
    assert registers_again_after(node, "systemctl restart kubelet") == 1


def test_our_socket_deleted(node):
    assert registers_again_after(node, f"rm {PLUGINS}/gpunode-*.sock") == 1
    assert len(node.gpu_nodes_in(node.start_pod(gpus=1))) == 4


def test_the_directory_deleted_and_made_again(node):
    reset = f"systemctl stop kubelet; rm -r {PLUGINS}; systemctl start kubelet"
    assert registers_again_after(node, reset) == 1


def test_neither_unit_needs_the_other_and_a_late_link_is_followed(node):
    node.vm.shell(f"""
        systemctl stop kubelet
        rm -r {PLUGINS}
        cp -a /var/lib/kubelet /home/kubelet
        mv /var/lib/kubelet /var/lib/kubelet.before
        systemctl restart gpunode
    """)
    assert node.unit("kubelet", "ActiveState") == "inactive"
    # The unit's status line names one problem, and kubelet's credentials are missing too.
    node.wait_for_status(
        "the agent to miss kubelet",
        lambda status: "kubelet.absent" in problems(status),
    )
    assert node.vm.shell("test -e /var/lib/kubelet", check=False).returncode == 1

    node.vm.shell("ln -s /home/kubelet /var/lib/kubelet; systemctl start kubelet")
    node.wait_until_served()


def test_back_within_two_seconds_with_and_without_inotify(node):
    """It uses the stand-in, since the real kubelet's start takes all of the emulated CPU."""
    node.vm.write(
        "/tmp/recovery_times.py", Path(__file__).with_name("recovery_times.py").read_text()
    )
    limit = node.vm.output("sysctl --values fs.inotify.max_user_instances")
    node.vm.shell("systemctl stop kubelet")
    watching = json.loads(node.vm.output("python3 /tmp/recovery_times.py"))

    node.vm.shell("sysctl fs.inotify.max_user_instances=0; systemctl restart gpunode")
    node.wait_for_status("the start to end", lambda status: status["node"]["labels_published"])
    polling = json.loads(node.vm.output("python3 /tmp/recovery_times.py"))
    assert "fs.inotify.max_user_instances has run out" in json.dumps(node.status()["problems"])
    node.vm.shell(f"sysctl fs.inotify.max_user_instances={limit}; systemctl start kubelet")

    print(f"seconds to the first list, with inotify: {watching}, without: {polling}")
    assert max(*watching.values(), *polling.values()) < 2
    node.wait_for_status("inotify to be taken up again", lambda status: status["state"] == "ok")
