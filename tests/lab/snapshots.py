"""The states from which the lab's tests start, so that no test depends on an earlier one.

A snapshot holds the VM's memory and disk, and the cluster's objects. It is made when a test first
needs it, from its parent. A test selects one with the marker `starts_from`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpunode.sim.profile import dump_profile
from helpers.hosts import profile
from lab import driver
from lab.lab import BARE_HOST, UNJOINED_HOST, Lab
from lab.node import CONFIG, PROFILE, Node
from lab.playbooks import play


@dataclass(frozen=True)
class Snapshot:
    name: str
    parent: "Snapshot | None" = None
    # Turns a node in the parent's state into one in this state.
    prepare: Callable[[Node], None] | None = None

    def restore(self):
        lab = Lab()
        if lab.has_saved(self.name):
            lab.restore(self.name)
        else:
            self.parent.restore()
            self.prepare(Node())
            lab.save(self.name)


def _install_gpunode(_node):
    play("site")


def _install_nvidia_files(node):
    node.vm.write("/var/tmp/driver.tgz", driver.packed(driver.driver_files()))
    node.vm.write("/var/tmp/glibc.tar", driver.glibc_image())
    matching = replace(profile("h100x8"), driver_version=driver.driver_version())
    node.vm.write(PROFILE, dump_profile(matching))
    node.vm.write(CONFIG, f"simulate: {PROFILE}\n")
    node.vm.shell("""
        tar -xzf /var/tmp/driver.tgz -C /
        ctr --namespace k8s.io images import /var/tmp/glibc.tar
        systemctl restart gpunode
    """)
    node.wait_until_served()


# A host before `kubeadm join`, and the node after it. No playbook has touched either, and
# `python -m lab up` saves both.
UNJOINED = Snapshot(UNJOINED_HOST)
BARE = Snapshot(BARE_HOST)
# The node after site.yml, with eight simulated H100s. Molecule saves it after its own runs.
INSTALLED = Snapshot("installed", BARE, _install_gpunode)
# The node with Debian's NVIDIA programs and libraries, and simulated GPUs of the same version.
WITH_NVIDIA_FILES = Snapshot("with-nvidia-files", INSTALLED, _install_nvidia_files)
