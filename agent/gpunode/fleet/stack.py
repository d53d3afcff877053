"""Finds the GPU stack that runs on a node as DaemonSets: plugin, labeller, exporter and others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from gpunode.k8s.api import Api, Object, controller_of
from gpunode.vendors.operators import amd
from gpunode.vendors.operators.daemonsets import DRA_DRIVER, EXPORTER_PORTS, GPU_STACK, ROLES
from gpunode.vendors.operators.nvidia import OPERAND_LABEL

DAEMONSETS = "/apis/apps/v1/daemonsets"


@dataclass(frozen=True)
class Component:
    """One DaemonSet of the GPU stack, with its pod on the node."""

    daemonset: Object
    pod: Object
    # What it does, by gpu-operator's name where gpu-operator has such an operand.
    role: str
    # Whether gpu-operator runs it.
    is_operand: bool

    @property
    def owner(self) -> Object:
        """The reference to the DaemonSet's controller, which is empty if it has none."""
        return controller_of(self.daemonset)

    @property
    def metrics_url(self) -> str | None:
        """Where the pod serves metrics, if it is an exporter and has an address."""
        address = self.pod["status"].get("podIP")
        if self.role not in EXPORTER_PORTS or not address:
            return None
        containers = self.pod["spec"]["containers"]
        ports = (port for container in containers for port in container.get("ports", ()))
        number = next((port["containerPort"] for port in ports), EXPORTER_PORTS[self.role])
        return f"http://{f'[{address}]' if ':' in address else address}:{number}/metrics"


def components(api: Api, node: str) -> Iterator[Component]:
    daemonsets = {item["metadata"]["uid"]: item for item in api.items(DAEMONSETS)}
    for pod in api.pods_on(node):
        if not (daemonset := daemonsets.get(controller_of(pod).get("uid"))):
            continue
        spec = daemonset["spec"]["template"]["spec"]
        labels = [key for key in spec.get("nodeSelector", ()) if key.startswith(OPERAND_LABEL)]
        names = " ".join([daemonset["metadata"]["name"], *_images(spec)])
        is_amd_operand = controller_of(daemonset).get("kind") == amd.KIND
        if labels:
            yield Component(daemonset, pod, labels[0].removeprefix(OPERAND_LABEL), True)
        elif is_amd_operand or GPU_STACK.search(names) or re.search(DRA_DRIVER, names):
            roles = (role for role, pattern in ROLES.items() if re.search(pattern, names))
            yield Component(daemonset, pod, next(roles, "other"), False)


def daemonset_placements(api: Api) -> Iterator[Object]:
    """Yields the cluster's DaemonSets, cut down to their names, images and where they run.

    That is all that `gpunode doctor --daemonsets` reads. The list is sent to every host, and the
    rest of it is large and may hold secrets.
    """
    for daemonset in api.paged_items(DAEMONSETS):
        spec = daemonset["spec"]["template"]["spec"]
        pod = {key: spec.get(key) for key in ("nodeSelector", "affinity")}
        pod["containers"] = [{"image": image} for image in _images(spec)]
        metadata = {key: daemonset["metadata"][key] for key in ("name", "namespace")}
        yield {"metadata": metadata, "spec": {"template": {"spec": pod}}}


def _images(pod_spec: Object) -> list[str]:
    return [container.get("image", "") for container in pod_spec["containers"]]
