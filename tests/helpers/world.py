"""The true state of the model's GPU node, which its steps change and its promise checks read."""

import asyncio
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from gpunode.config.profile import build_profile
from gpunode.config.settings import Config
from helpers.hosts import plan_for
from helpers.model_host import ModelHost

# The MIG layouts: each instance's size by its number. None means that MIG is off.
LAYOUTS = [None, {1: 3, 2: 3}, {0: 7}, {1: 7}]
ADVERTISED_FILE = "/var/lib/gpunode/offers.json"
LONGEST_RECOVERY_DELAY = 240


@dataclass(frozen=True)
class Form:
    """The form in which a pod has a GPU, or would get it: which device, and how it is shared."""

    slot: int
    hardware_id: str
    resource: str
    is_shared: bool
    mps_replicas: int | None = None

    def conflicts_with(self, other):
        if self.hardware_id == other.hardware_id:
            return self != other or not self.is_shared
        return self.slot == other.slot and "GPU-" in (self.hardware_id[:4], other.hardware_id[:4])


@dataclass
class TrueFaults:
    """The faults that one card really has, whatever the agent believes."""

    needs_reset: bool = False
    # The IDs of the partitions that a fault of one instance has made unusable.
    faulty_partitions: set = field(default_factory=set)
    is_quarantined: bool = False
    outages: int = 0


def takes_pods(world):
    return world.kubelet.is_running and world.kubelet.has_received_pods


class World:
    """A node of two GPUs, with the agent, kubelet, and a record of what is really so."""

    def __init__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="gpunode-")
        self.loop = asyncio.new_event_loop()
        self.host = ModelHost(Path(self._directory.name), count=2)
        self.kubelet, self.cards = self.host.kubelet, self.host.cards
        for card in self.cards:
            card.uuid = f"GPU-0000000000000{card.slot}"
        self.cards[1].set_mig_layout(LAYOUTS[1])
        self.true_faults = [TrueFaults() for _ in self.cards]
        self.forms = {}
        # The pods that the agent has had a chance to learn of, and has not been made to forget.
        self.traceable = set()
        # The pods that this run of the agent has allocated devices to, through this run of kubelet.
        self.allocated_by_agent = set()
        self.is_paused, self.pause_ends = False, None
        # The text that offers.json keeps while it cannot be written.
        self.unwritable_offers = None
        self.kubelet.start()
        self.kubelet.has_received_pods = True
        self.loop.run_until_complete(self._begin())

    def close(self):
        self.loop.run_until_complete(self.host.kill())
        self.loop.close()
        self._directory.cleanup()

    async def _begin(self):
        self.host.configs.set(Config(base_profile=build_profile({"mig_strategy": "mixed"})))
        await self.host.start()
        await self.host.settle()

    def is_watched(self, card):
        """Returns whether the agent is running and can read the card."""
        is_unreadable = self.is_paused or self.host.nvml_fails or card.failure
        return self.host.agent_runs and not is_unreadable

    def is_usable(self, card):
        faults = self.true_faults[card.slot]
        return self.is_watched(card) and not (faults.needs_reset or faults.is_quarantined)

    def idle_cards(self):
        busy = {self.forms[pod].slot for pod in self.kubelet.pods}
        return [card for card in self.cards if card.slot not in busy and not card.failure]

    def advertised_form(self, resource, device_id):
        hardware_id = device_id.partition("::")[0]
        [slot] = [card.slot for card in self.cards if card.uuid[4:] in hardware_id]
        [device] = [
            device
            for device in self.host.snapshot.resources[resource].devices
            if device.id == hardware_id
        ]
        mps_replicas = device.config.replicas if device.config.sharing == "mps" else None
        return Form(slot, hardware_id, resource, "::" in device_id, mps_replicas)

    def is_leaving(self, resource, device_id):
        return any(
            device_id in device.leaving_ids
            for device in self.host.snapshot.resources[resource].devices
        )

    def has_free_readmission_id(self):
        return any(
            device_id in self.host.snapshot.resources[resource].readmission_ids
            for resource, device_id in self.kubelet.available()
        )

    def configured(self, card):
        """Returns the IDs that the card would have on a host where nothing has ever happened."""
        name, card.name = card.name, "X"
        devices, _ = plan_for(self.host.configs.value.base_profile, self.host.driver.inventory())
        card.name = name
        is_refused = card.mig_mode and any(
            device.config and device.config.sharing == "mps" for device in devices
        )
        return {
            (device.config.resource, device_id)
            for device in devices
            if device.gpu_id == card.uuid and not (is_refused and device.is_whole_gpu)
            for device_id in device.device_ids
        }

    def pick_init_only(self, pick):
        return not self.kubelet.disk_is_full and pick([False, False, True])

    def is_untraceable(self, pod):
        """Returns whether the agent could learn of the pod from no file, API or memory."""
        kubelet = self.kubelet
        # With no checkpoint the agent can wait for the API. An outdated one gives no such sign.
        can_ask = not (kubelet.api_hangs and kubelet.has_checkpoint)
        is_listed = can_ask and pod in kubelet.allocated and not pod.is_init_only
        return not (
            kubelet.is_in_checkpoint(pod)
            or is_listed
            or pod in self.traceable | self.allocated_by_agent
        )

    async def advance(self, seconds):
        await self.host.clock.advance(seconds)
        await self.host.settle()
        if self.is_paused and self.host.clock.now() >= self.pause_ends:
            self.is_paused = False
        if seconds > 10 and self.host.agent_runs:
            await self.host.clock.advance(1)
            is_listing = takes_pods(self) and not self.kubelet.api_hangs
            self.traceable |= {
                pod
                for pod in self.kubelet.pods
                if self.kubelet.is_in_checkpoint(pod) or (is_listing and not pod.is_init_only)
            }

    async def wait_out_recovery_delays(self):
        for seconds in (11, 11, LONGEST_RECOVERY_DELAY, 11):
            await self.advance(seconds)

    async def kill_agent(self):
        await self.host.kill()
        self.allocated_by_agent.clear()
        self.restore_unwritten_offers()

    def restore_unwritten_offers(self):
        if self.unwritable_offers is not None:
            self.host.root.path(ADVERTISED_FILE).write_text(self.unwritable_offers)

    def end_forgotten_pods(self, is_chosen):
        self.end_pods(lambda pod: not self.kubelet.is_in_checkpoint(pod) and is_chosen(pod))

    def end_pods(self, is_chosen):
        for pod in list(filter(is_chosen, self.kubelet.pods)):
            self.end_pod(pod)

    def end_pod(self, pod):
        self.kubelet.end(pod)
        self.traceable.discard(pod)
        del self.forms[pod]
