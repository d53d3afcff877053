"""Produces the agent's Allocate responses and CDI specs for a scratch host, within the test."""

import json

from gpunode.config.profile import build_profile
from gpunode.deviceplugin import responses
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.model import Resource
from gpunode.resources.injection.preparer import DevicePreparer
from helpers.hosts import install_host, plan_for

KIND = "k8s.device-plugin.nvidia.com"


def allocate(resource, injection, device_ids):
    """Returns one container's Allocate response, as kubelet would decode it."""
    encoded = responses.encoded_response(responses.container_edits(resource, injection, device_ids))
    return api.AllocateResponse.FromString(encoded).container_responses[0]


class PreparedHost:
    """A simulated host with a real DevicePreparer, for which it also stands in as the CdiWatch."""

    def __init__(self, root, clock, host_profile="h100x8"):
        self.root, self.clock = root, clock
        self.supports_cdi, self.default_program = False, None
        self.install(host_profile)
        self.restart()

    def allocate(self, resource, device_ids):
        return allocate(resource, self.preparer.injection(), device_ids)

    def restart(self):
        """Forgets what the preparer has in memory, as a restart of the agent does."""
        self.preparer = DevicePreparer(self.host.nvidia, self.host.root, self.clock, self)

    @property
    def obstacle(self):
        """Why CDI cannot be used. The preparer reads this and `default_program` of a CdiWatch."""
        return None if self.supports_cdi else "CDI is off"

    def install(self, host_profile):
        """Installs the hardware of a simulator profile."""
        self.host, self.inventory = install_host(self.root, host_profile)

    def prepare(self, config_profile=None, **values):
        """Prepares the host with a config profile or its settings, and returns the resource."""
        config_profile = config_profile or build_profile(values)
        devices, _ = plan_for(config_profile, self.inventory)
        self.problems = self.preparer.prepare(self.inventory, devices, config_profile.injection)
        devices = tuple(device for device in devices if device.config)
        return Resource(devices[0].config.resource, self.inventory, devices)

    def response_for(self, *positions, **values):
        """Returns the Allocate response for the devices at these positions."""
        resource = self.prepare(**values)
        return allocate(
            resource, self.preparer.injection(), [resource.devices[n].id for n in positions]
        )

    def nodes(self, response):
        """Returns the device nodes that a runtime would find through the response, by name."""
        directories = [self.host.root.path(device.host_path) for device in response.devices]
        return {
            str(path.relative_to(directory)): path.read_text()
            for directory in directories
            for path in directory.rglob("*")
            if path.is_file()
        }

    def write(self, path, text=""):
        self.host.root.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.host.root.path(path).write_text(text)
        self.host.root.path(path).chmod(0o755)

    def spec(self, kind="gpu"):
        """Returns the CDI spec of this kind."""
        return json.loads(self.host.root.read(f"/run/cdi/{KIND}-{kind}.json"))
