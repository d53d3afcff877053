"""The replies that kubelet has stored for running pods, and will use again at each restart."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from grpclib import GRPCError

from gpunode.deviceplugin.responses import container_edits
from gpunode.model import Allocation, ContainerEdits, Injection, Resource
from gpunode.util.root import PODS_DIRECTORY
from gpunode.util.text import listed

# What is under these was put there by the old stack's pods, such as MPS's pipes or a driver.
PASSING = ("/run/", "/var/run/")


@dataclass(frozen=True)
class CheckpointedResponse:
    pod: str
    resource: str
    device_ids: list[str]
    reply: ContainerEdits

    def obstacles(self, our_cdi_names: Set[str]) -> Iterator[str]:
        ours = {name.partition("/")[0] for name in our_cdi_names}
        # Specs of other vendors' names are left as they are.
        replaced = (name for name in _cdi_names(self.reply) if name.partition("/")[0] in ours)
        if lost := [name for name in replaced if name not in our_cdi_names]:
            yield f"{self.pod} needs the CDI device {listed(lost, 2)}, which we lack"
        paths = [each.host_path for each in self.reply.mounts]
        paths += self.reply.devices.values()
        if lost := [p for p in paths if p.startswith(PASSING) and not p.startswith(PODS_DIRECTORY)]:
            yield f"{self.pod} needs {listed(lost, 2)}, which goes with the old plugin's pods"

    def beside(self, resource: Resource, injection: Injection) -> dict[str, object] | None:
        """What a new pod would be given in place of this. None if we would refuse these IDs."""
        try:
            theirs, ours = (
                _parts(self.reply),
                _parts(container_edits(resource, injection, self.device_ids)),
            )
        except GRPCError:
            return None
        return {"pod": self.pod, "lost": sorted(theirs - ours), "added": sorted(ours - theirs)}


def checkpointed_responses(allocations: Sequence[Allocation]) -> Iterator[CheckpointedResponse]:
    """Yields one for each container and resource."""
    replays: dict[tuple[str, str, str], CheckpointedResponse] = {}
    for each in allocations:
        if each.response:
            empty = CheckpointedResponse(each.owner, each.resource, [], each.response)
            key = each.owner, each.container, each.resource
            replays.setdefault(key, empty).device_ids.extend(each.device_ids)
    yield from replays.values()


def _cdi_names(reply: ContainerEdits) -> list[str]:
    annotated = (name for value in reply.annotations.values() for name in value.split(","))
    return [*reply.cdi_devices, *annotated]


def _parts(reply: ContainerEdits) -> set[str]:
    return {
        *(f"env {name}={value}" for name, value in reply.env.items()),
        *(f"mount {each.container_path}" for each in reply.mounts),
        *(f"device {path}" for path in reply.devices.values()),
        *(f"cdi {name}" for name in _cdi_names(reply)),
    }
