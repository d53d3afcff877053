"""The agent's real logic, from NVML's report to kubelet's calls, connected to the model kubelet."""

import asyncio
from types import SimpleNamespace

from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.deviceplugin.service import PATH, DevicePlugin
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.util.tasks import cancel
from gpunode.vendors.nvidia.mps import NvidiaMps
from helpers.clock import soon
from helpers.model_kubelet import ModelClient, ModelKubelet
from helpers.rig import Rig

MAX_ROUNDS = 20


class FakeMpsDaemons(NvidiaMps):
    """MPS daemons as entries in a dict. Like the real ones, they keep running without the agent."""

    def __init__(self, root):
        super().__init__(root)
        self.replicas = {}

    def started(self):
        return list(self.replicas)

    def keep_running(self, gpu, replicas):
        self.replicas[gpu.id] = replicas

    def stop(self, gpu_id):
        self.replicas.pop(gpu_id, None)


class ModelHost(Rig):
    """A Rig whose device plugins answer a ModelKubelet directly, with no socket between them."""

    def __init__(self, directory, count):
        super().__init__(directory, count)
        self.kubelet = ModelKubelet(self.root)
        self.pod_resources = ModelClient(self.root, self.clock, self.kubelet)
        self.daemons = FakeMpsDaemons(self.root)
        self.agent_runs = self.has_conflict = False
        # By resource: the plugin that kubelet is connected to, and the task that sends its lists.
        self._streams = {}
        self.view["capability_nodes"] = {
            (card.slot, instance, part): f"/dev/nvidia-caps/{card.slot}-{instance}-{part}"
            for card in self.cards
            for instance in range(4)
            for part in (None, 0)
        }

    def new_vendor(self):
        vendor = super().new_vendor()
        vendor.mps = self.daemons
        return vendor

    def new_statuses(self):
        statuses = super().new_statuses()
        statuses.conflicts.set(self._conflicts())
        return statuses

    async def start(self):
        await super().start()
        self.agent_runs = True

    async def kill(self):
        self.agent_runs = False
        await self.disconnect()
        await super().kill()

    async def set_conflict(self, has_conflict):
        self.has_conflict = has_conflict
        await self.disconnect()
        if self.agent_runs:
            if not has_conflict:
                await self.clock.advance(2)  # The agent gives kubelet this long to notice.
            self.statuses.conflicts.set(self._conflicts())

    async def disconnect(self):
        await cancel(*(task for _, task in self._streams.values()))
        self._streams, self.kubelet.healthy = {}, {}

    async def settle(self):
        """Lets everything run, and registers each resource as the plugin's endpoints do."""
        await self.clock.settle()
        for _ in range(MAX_ROUNDS):
            if not self.agent_runs:
                return
            # The agent reads kubelet's files again whenever one changes in kubelet's directory.
            if self.allocations.views.value is not self.allocations.current():
                await self.clock.settle()
                continue
            advertised = self.snapshot.resources.keys()
            if (
                not self.kubelet.is_running
                or self.has_conflict
                or advertised == self._streams.keys()
            ):
                return
            for resource in self._streams.keys() - advertised:
                await cancel(self._streams.pop(resource)[1])
                self.kubelet.healthy.pop(resource, None)
            for resource in sorted(advertised - self._streams.keys()):
                await self._register(resource)
            await self.clock.settle()
        raise AssertionError("the agent and kubelet do not reach a steady state")

    async def allocate(self, resource, device_id):
        """Returns the container's response as kubelet stores it. Raises GRPCError."""
        request, answers = api.AllocateRequest(container_requests=[{"device_ids": [device_id]}]), []
        call = SimpleNamespace(request=request.SerializeToString(), answer=answers.append)
        if pending := self._streams[resource][0].methods.unary[f"{PATH}/Allocate"](call):
            await soon(pending)
        return (
            api.AllocateResponse.FromString(answers[0]).container_responses[0].SerializeToString()
        )

    async def _register(self, resource):
        await soon(self.allocations.catch_up())
        await self.clock.settle()
        pipeline = self.pipeline
        recorder = AllocateRecorder(
            self.statuses, self.clock, self.allocations, pipeline.allocate_failed
        )
        plugin = DevicePlugin(resource, pipeline.snapshots, recorder, pipeline.builder.cdi)

        async def send(encoded):
            self.kubelet.receive_list(resource, encoded)

        stream = plugin.methods.streaming[f"{PATH}/ListAndWatch"](SimpleNamespace(send=send))
        self._streams[resource] = plugin, asyncio.create_task(stream)

    def _conflicts(self):
        return {"nvidia": "nvidia-gpu.sock"} if self.has_conflict else {}
