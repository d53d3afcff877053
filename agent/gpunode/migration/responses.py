"""Checks the Allocate responses that kubelet has checkpointed for running pods.

Kubelet uses such a response again whenever the container restarts, so whatever it refers to must
still exist after the migration.
"""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from grpclib import GRPCError

from gpunode.deviceplugin.responses import container_edits
from gpunode.model import Allocation, ContainerEdits, Injection, Resource
from gpunode.util.root import PODS_DIRECTORY
from gpunode.util.text import listed

# Files under these directories, such as MPS's pipes or a driver, were put there by the old plugin's
# pods, and disappear with them.
TEMPORARY_DIRECTORIES = ("/run/", "/var/run/")


@dataclass(frozen=True)
class CheckpointedResponse:
    """The response that one container got for one resource."""

    pod: str
    resource: str
    device_ids: list[str]
    edits: ContainerEdits

    def obstacles(self, our_cdi_names: Set[str]) -> Iterator[str]:
        """Yields a message for each thing that the container would lack when it restarts."""
        ours = {name.partition("/")[0] for name in our_cdi_names}
        # gpunode replaces only the CDI specs of its own CDI vendors, and leaves the others alone.
        replaced = (name for name in _cdi_names(self.edits) if name.partition("/")[0] in ours)
        if lost := [name for name in replaced if name not in our_cdi_names]:
            yield f"{self.pod} needs the CDI device {listed(lost, 2)}, which gpunode lacks"
        paths = [mount.host_path for mount in self.edits.mounts]
        paths += self.edits.devices.values()
        if lost := [
            path
            for path in paths
            if path.startswith(TEMPORARY_DIRECTORIES) and not path.startswith(PODS_DIRECTORY)
        ]:
            yield f"{self.pod} needs {listed(lost, 2)}, which is removed with the old plugin's pods"

    def compare(self, resource: Resource, injection: Injection) -> dict[str, object] | None:
        """Returns how gpunode's response would differ, or None if it would refuse these IDs."""
        try:
            ours = _describe_edits(container_edits(resource, injection, self.device_ids))
        except GRPCError:
            return None
        theirs = _describe_edits(self.edits)
        return {"pod": self.pod, "lost": sorted(theirs - ours), "added": sorted(ours - theirs)}


def checkpointed_responses(allocations: Iterable[Allocation]) -> list[CheckpointedResponse]:
    """Returns one response for each container and resource."""
    responses: dict[tuple[str, str, str], CheckpointedResponse] = {}
    for allocation in allocations:
        if allocation.response:
            empty = CheckpointedResponse(
                allocation.owner, allocation.resource, [], allocation.response
            )
            key = allocation.owner, allocation.container, allocation.resource
            responses.setdefault(key, empty).device_ids.extend(allocation.device_ids)
    return list(responses.values())


def _cdi_names(edits: ContainerEdits) -> list[str]:
    annotated = (name for value in edits.annotations.values() for name in value.split(","))
    return [*edits.cdi_devices, *annotated]


def _describe_edits(edits: ContainerEdits) -> set[str]:
    return {
        *(f"env {name}={value}" for name, value in edits.env.items()),
        *(f"mount {mount.container_path}" for mount in edits.mounts),
        *(f"device {path}" for path in edits.devices.values()),
        *(f"cdi {name}" for name in _cdi_names(edits)),
    }
