"""The agent's replies and CDI specs for a scratch host, with no process between."""

import json

from gpunode.config.profile import profile_of
from gpunode.deviceplugin import responses
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import Resource
from gpunode.resources.injection.preparer import DevicePreparer
from helpers.hosts import fit, plan_for

KIND = "k8s.device-plugin.nvidia.com"


def allocate(resource, injection, device_ids):
    encoded = responses.encoded_response(responses.container_edits(resource, injection, device_ids))
    return api.AllocateResponse.FromString(encoded).container_responses[0]


class Bench:
    def __init__(self, root, clock, host_profile="h100x8"):
        self.root, self.clock = root, clock
        self.takes_cdi, self.default_program = False, None
        self.fit(host_profile)
        self.restart()

    def allocate(self, resource, device_ids):
        return allocate(resource, self.preparer.injection(), device_ids)

    def restart(self):
        self.preparer = DevicePreparer(self.host.nvidia, self.host.root, self.clock, self)

    @property
    def obstacle(self):
        """With `default_program`, this is what the agent has learnt from the runtime."""
        return None if self.takes_cdi else "CDI is off"

    def fit(self, host_profile):
        self.host, self.inventory = fit(self.root, host_profile)

    def offer(self, serving=None, **values):
        serving = serving or profile_of(values)
        devices, _ = plan_for(serving, self.inventory)
        self.problems = self.preparer.prepare(self.inventory, devices, serving.injection)
        devices = tuple(device for device in devices if device.config)
        return Resource(devices[0].config.resource, self.inventory, devices)

    def reply(self, *positions, **values):
        resource = self.offer(**values)
        return allocate(
            resource, self.preparer.injection(), [resource.devices[n].id for n in positions]
        )

    def nodes(self, reply):
        """As a runtime finds them, by name."""
        found = [self.host.root.path(each.host_path) for each in reply.devices]
        return {
            str(p.relative_to(d)): p.read_text() for d in found for p in d.rglob("*") if p.is_file()
        }

    def write(self, path, text=""):
        self.host.root.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.host.root.path(path).write_text(text)
        self.host.root.path(path).chmod(0o755)

    def spec(self, kind="gpu"):
        return json.loads(self.host.root.read(f"/run/cdi/{KIND}-{kind}.json"))
