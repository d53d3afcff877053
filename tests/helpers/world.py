"""What can happen to a GPU node, and the four promises, judged without the agent's own records.

Each step takes `pick`, which chooses one item of a list. Hypothesis or a seeded generator gives it.
"""

import asyncio
import functools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from gpunode.config.serving import serving_of
from gpunode.config.settings import Config
from gpunode.kubelet import saved_allocations
from gpunode.kubelet.api import deviceplugin_pb2 as api
from helpers.hosts import plan_for
from helpers.model_host import ModelHost
from helpers.rig import LOST

POOLS = [
    [],
    [{"replicas": 2}],
    [{"replicas": 3}],
    [{"resource": "renamed"}],
    [{"whole": True, "replicas": 2, "sharing": "mps"}],
    [{"whole": True, "replicas": 3, "sharing": "mps"}],
    [{"gpus": ["0"], "exclude": True}],
    [{"products": ["X"], "resource": "by-name"}],
]
# Each instance's size by its number. None is MIG off.
LAYOUTS = [None, {1: 3, 2: 3}, {0: 7}, {1: 7}]
OFFERS = "/var/lib/gpunode/offers.json"
LONGEST_HOLD = 240
OUTAGES_BEFORE_A_LATCH = 3
STEPS = []


def step(weight=1, when=lambda _world: True):
    def register(function):
        STEPS.append(Step(function, weight, when))
        return function

    return register


@dataclass(frozen=True)
class Step:
    function: object
    weight: int
    is_possible: object

    def __repr__(self):
        return self.function.__name__


@dataclass(frozen=True)
class Form:
    """How a pod has a GPU, or would get it."""

    slot: int
    unit_id: str
    resource: str
    is_shared: bool
    mps_replicas: int | None = None

    def conflicts_with(self, other):
        if self.unit_id == other.unit_id:
            return self != other or not self.is_shared
        return self.slot == other.slot and "GPU-" in (self.unit_id[:4], other.unit_id[:4])


@dataclass
class Truth:
    """What really is the matter with one card."""

    needs_reset: bool = False
    # The slices, by ID, that a fault of one instance has left unfit.
    bad_slices: set = field(default_factory=set)
    is_quarantined: bool = False
    outages: int = 0


def agent_runs(world):
    return world.host.agent_runs


def takes_pods(world):
    return world.kubelet.is_running and world.kubelet.has_heard_of_pods


class World:
    def __init__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="gpunode-")
        self._loop = asyncio.new_event_loop()
        self.host = ModelHost(Path(self._directory.name), count=2)
        self.kubelet, self.cards = self.host.kubelet, self.host.cards
        for card in self.cards:
            card.uuid = f"GPU-0000000000000{card.slot}"
        self.cards[1].divide(LAYOUTS[1])
        self.truths = [Truth() for _ in self.cards]
        self.forms = {}
        # The pods that the agent has had a chance to learn of, and has not been made to forget.
        self.traceable = set()
        # The pods that this run of the agent has admitted through this run of kubelet.
        self.granted = set()
        self.is_paused, self._pause_ends = False, None
        # The text that offers.json is stuck at while it cannot be written.
        self.unwritable_offers = None
        self.kubelet.start()
        self.kubelet.has_heard_of_pods = True
        self._loop.run_until_complete(self._begin())

    def take_step(self, pick):
        """Makes one thing happen, and checks the promises."""
        chosen = pick([s for s in STEPS if s.is_possible(self) for _ in range(s.weight)])
        self._loop.run_until_complete(self._take(chosen, pick))

    def close(self):
        self._loop.run_until_complete(self.host.kill())
        self._loop.close()
        self._directory.cleanup()

    async def _begin(self):
        self.host.configs.set(Config(serving=serving_of({"mig_strategy": "mixed"})))
        await self.host.start()
        await self.host.settle()

    async def _take(self, chosen, pick):
        await chosen.function(self, pick)
        await self.host.settle()
        self.check()

    # The hardware.

    @step(3)
    async def fatal_xid(self, pick):
        card = pick(self.cards)
        place = ""
        if (
            card.mig_devices
            and self.is_watched(card)
            and (device := pick([*card.mig_devices, None]))
        ):
            self.truths[card.slot].bad_slices.add(device.uuid)
            place = f" GPU-I:{device.gpu_instance:02}"
        else:
            self.truths[card.slot].needs_reset = True
        await self.host.kernel_says(
            f"NVRM: Xid (PCI:{card.address[:-2]}{place}): 48, pid=7, name=a, b"
        )

    @step()
    async def lose_or_find_gpu(self, pick):
        card = pick(self.cards)
        card.failure = None if card.failure else LOST
        self.truths[card.slot].outages += bool(card.failure)
        await self.host.poll()

    @step()
    async def driver_outages(self, pick):
        for _ in range(pick([1, 4])):
            self.host.nvml_fails = True
            await self.host.poll()
            await self.host.settle()
            self.check()
            self.host.nvml_fails = False
            await self._wait_out_holds()

    @step()
    async def name_fails_or_returns(self, pick):
        card = pick(self.cards)
        card.name = None if card.name else "X"
        await self.host.poll()

    # The operator.

    @step(4)
    async def change_pools(self, pick):
        values = {"pools": pick(POOLS), "mig_strategy": pick(["mixed", "mixed", "none"])}
        self.host.configs.set(Config(serving=serving_of(values)))

    @step(3, when=lambda world: agent_runs(world) and world.idle_cards())
    async def change_mig(self, pick):
        card, layout = pick(self.idle_cards()), pick(LAYOUTS)
        truth, before = self.truths[card.slot], card.mig_devices
        await self.host.ask("pause", reason="a MIG change", seconds=600)
        card.divide(layout)
        if truth.bad_slices and card.mig_devices != before:
            truth.needs_reset = True
        await self.host.ask("resume")
        self.is_paused = False

    @step(when=agent_runs)
    async def quarantine(self, pick):
        card = pick(self.cards)
        self.truths[card.slot].is_quarantined = True
        await self.host.ask("quarantine", card)

    @step(2, when=lambda world: any(map(world.is_watched, world.cards)))
    async def reset_and_release(self, pick):
        card = pick([card for card in self.cards if self.is_watched(card)])
        await self.host.ask("release", card)
        self.truths[card.slot] = Truth()

    @step(when=agent_runs)
    async def pause_or_resume(self, _pick):
        self.is_paused = not self.is_paused
        if self.is_paused:
            self._pause_ends = self.host.clock.now() + 3600
            await self.host.ask("pause", reason="work", seconds=3600)
        else:
            await self.host.ask("resume")

    # Pods.

    @step(8, when=lambda world: takes_pods(world) and world.kubelet.available())
    async def admit_pod(self, pick):
        resource, device_id = pick(self.kubelet.available())
        form = self.form_on_offer(resource, device_id)
        # It raises if a device that is listed Healthy and free is refused.
        response = await self.host.allocate(resource, device_id)
        pod = self.kubelet.add_pod(resource, device_id, response, self._pick_init_only(pick))
        self.forms[pod] = form
        self.granted |= set() if pod.is_init_only else {pod}

    @step(4, when=lambda world: world.kubelet.pods)
    async def end_pod(self, pick):
        self._end(pick(self.kubelet.pods))

    @step(3, when=lambda world: takes_pods(world) and world.idle_cards())
    async def rival_admits_pod(self, pick):
        """Another plugin takes the GPUs over, admits a pod, and may be stopped at once."""
        await self.host.set_rival(True)
        await self.host.settle()
        card = pick(self.idle_cards())
        unit_id = pick([card.uuid, *(device.uuid for device in card.mig_devices)])
        resource, suffix = pick(["nvidia.com/gpu", "nvidia.com/gpu.shared"]), pick(["", "::1"])
        response = api.ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": unit_id})
        # No plugin could be sure of sharing a GPU with a daemon of ours on it.
        self.host.daemons.stop(card.uuid)
        pod = self.kubelet.add_pod(
            resource, unit_id + suffix, response.SerializeToString(), self._pick_init_only(pick)
        )
        self.forms[pod] = Form(card.slot, unit_id, resource, bool(suffix))
        await self.host.set_rival(pick([False, False, True]))

    @step(4, when=lambda world: world.host.has_rival)
    async def rival_stops(self, _pick):
        await self.host.set_rival(False)

    # Restarts.

    @step(3, when=agent_runs)
    async def kill_agent(self, pick):
        await self._kill_agent()
        lost = pick([None, None, OFFERS, saved_allocations.FILE, "/var/lib/gpunode/health.json"])
        if lost:
            self.host.root.path(lost).unlink(missing_ok=True)
        if lost == saved_allocations.FILE:
            self.traceable.clear()
        if pick([True, False]):
            await self.host.start()

    @step(12, when=lambda world: not agent_runs(world))
    async def start_agent(self, _pick):
        await self.host.start()

    @step(2)
    async def restart_kubelet(self, pick):
        self.kubelet.stop()
        await self.host.disconnect()
        self._end_forgotten_pods(lambda pod: pod not in self.traceable)
        self.granted.clear()
        self.kubelet.start()
        if pick([True, False]):
            await self.host.settle()
            self.kubelet.has_heard_of_pods = True

    @step(12, when=lambda world: not world.kubelet.has_heard_of_pods)
    async def kubelet_hears_of_pods(self, _pick):
        self.kubelet.has_heard_of_pods = True

    @step(2, when=agent_runs)
    async def reboot(self, pick):
        """The fourth promise: a pod that returns finds its device, unless that is unfit."""
        self.kubelet.stop()
        await self.host.shut_down()
        self._restore_unwritten_offers()
        self.host.daemons.replicas.clear()
        self.host.has_rival = self.is_paused = False
        self._end_forgotten_pods(lambda _pod: True)
        self.traceable, self.granted = set(), set()
        for card in self.cards:
            card.failure = None
            self.truths[card.slot] = Truth(is_quarantined=self.truths[card.slot].is_quarantined)
        for pod in list(self.kubelet.pods):
            self.kubelet.kill(pod)
            if pick([False, False, True]):
                self._end(pod)
        await self.host.start()
        self.kubelet.api_hangs = False
        self.kubelet.start()
        await self.host.settle()
        for pod in list(self.kubelet.pods):
            if self.truths[self.forms[pod].slot].is_quarantined:
                self._end(pod)
            else:
                assert pod.device_id in self.kubelet.healthy.get(pod.resource, ()), pod
                self.kubelet.run(pod)
        self.kubelet.has_heard_of_pods = True

    # Files and sockets.

    @step(2)
    async def lose_checkpoint(self, pick):
        # An init container's devices are in no other source.
        self._end_pods(lambda pod: pod.is_init_only and pod not in self.traceable)
        self.kubelet.lose_checkpoint(is_damaged=pick([False, True]))

    @step()
    async def kubelets_disk_fills_or_empties(self, _pick):
        self.kubelet.disk_is_full = not self.kubelet.disk_is_full
        self.kubelet.write_checkpoint()

    @step()
    async def kubelets_api_hangs_or_answers(self, _pick):
        self.kubelet.api_hangs = not self.kubelet.api_hangs

    @step()
    async def offers_become_unwritable_or_writable(self, _pick):
        stuck = self.host.root.read(OFFERS) or ""
        self.unwritable_offers = stuck if self.unwritable_offers is None else None

    # Time.

    @step(4)
    async def wait(self, pick):
        await self._advance(pick([1, 11, 600, 50_000]))

    @step(3, when=lambda world: agent_runs(world) and takes_pods(world))
    async def come_to_rest(self, _pick):
        """The second and third promises: what nothing holds back is offered as configured."""
        self.kubelet.api_hangs = self.kubelet.disk_is_full = False
        self.kubelet.write_checkpoint()
        await self.host.set_rival(False)
        await self._wait_out_holds()
        for card in self.idle_cards():
            truth = self.truths[card.slot]
            if (
                self.is_fit(card)
                and not truth.bad_slices
                and truth.outages <= OUTAGES_BEFORE_A_LATCH
            ):
                assert self._configured(card) <= set(self.kubelet.available()), self.host.problems

    # The promises that hold after every step.

    def check(self):
        self._end_pods(self._is_beyond_knowing)
        configured = functools.cache(lambda slot: self._configured(self.cards[slot]))
        for resource, device_id in self.kubelet.available():
            form = self.form_on_offer(resource, device_id)
            card, truth = self.cards[form.slot], self.truths[form.slot]
            assert self.is_fit(card), f"{device_id} is Healthy, and its GPU is not fit"
            # A leaving ID stays Healthy for a pod that may return. No other is outside its pool.
            assert self._is_leaving(resource, device_id) or (resource, device_id) in configured(
                form.slot
            )
            assert form.unit_id not in truth.bad_slices, f"{device_id} has an uncleared fault"
            assert not (truth.bad_slices and form.unit_id == card.uuid), (
                f"{device_id} has a bad slice"
            )
            for pod in self.kubelet.pods:
                assert not form.conflicts_with(self.forms[pod]), f"{form} is offered beside {pod}"
                assert pod.key != (resource, device_id), f"{device_id} is free, and {pod} has it"
        for pod in filter(self.kubelet.is_alive, self.kubelet.pods):
            form = self.forms[pod]
            daemon = self.host.daemons.replicas.get(self.cards[form.slot].uuid)
            assert daemon == form.mps_replicas, f"the MPS daemon has changed under {pod}"
        if self.host.agent_runs:
            self._check_that_waits_are_shown()

    def _check_that_waits_are_shown(self):
        shown = self.host.board.value.problems
        assert "agent.part_failed" not in self.host.problems, shown
        for resource in self.host.snapshot.resources.values():
            for unit in resource.units:
                assert not unit.fault or (unit.fault in shown and unit.fault.fix), unit.fault

    # What the steps and the promises share.

    def is_watched(self, card):
        is_away = self.is_paused or self.host.nvml_fails or card.failure
        return self.host.agent_runs and not is_away

    def is_fit(self, card):
        truth = self.truths[card.slot]
        return self.is_watched(card) and not (truth.needs_reset or truth.is_quarantined)

    def idle_cards(self):
        busy = {self.forms[pod].slot for pod in self.kubelet.pods}
        return [card for card in self.cards if card.slot not in busy and not card.failure]

    def form_on_offer(self, resource, device_id):
        unit_id = device_id.partition("::")[0]
        [slot] = [card.slot for card in self.cards if card.uuid[4:] in unit_id]
        [unit] = [u for u in self.host.snapshot.resources[resource].units if u.id == unit_id]
        mps_replicas = unit.terms.replicas if unit.terms.sharing == "mps" else None
        return Form(slot, unit_id, resource, "::" in device_id, mps_replicas)

    def _is_leaving(self, resource, device_id):
        return any(device_id in unit.held for unit in self.host.snapshot.resources[resource].units)

    def _configured(self, card):
        """Returns the IDs that the card would have on a host where nothing has ever happened."""
        name, card.name = card.name, "X"
        units, _ = plan_for(self.host.configs.value.serving, self.host.driver.inventory())
        card.name = name
        is_refused = card.mig_mode and any(u.terms and u.terms.sharing == "mps" for u in units)
        return {
            (unit.terms.resource, device_id)
            for unit in units
            if unit.gpu_id == card.uuid and not (is_refused and unit.is_whole)
            for device_id in unit.device_ids
        }

    def _pick_init_only(self, pick):
        return not self.kubelet.disk_is_full and pick([False, False, True])

    def _is_beyond_knowing(self, pod):
        """Returns whether no file, API or memory of the agent's could tell of the pod."""
        kubelet = self.kubelet
        # With no checkpoint the agent can wait for the API. An outdated one gives no such sign.
        can_ask = not (kubelet.api_hangs and kubelet.has_checkpoint)
        is_listed = can_ask and pod in kubelet.allocated and not pod.is_init_only
        return not (
            kubelet.is_in_checkpoint(pod) or is_listed or pod in self.traceable | self.granted
        )

    async def _advance(self, seconds):
        await self.host.clock.advance(seconds)
        await self.host.settle()
        if self.is_paused and self.host.clock.now() >= self._pause_ends:
            self.is_paused = False
        if seconds > 10 and self.host.agent_runs:
            await self.host.clock.advance(1)
            is_listing = takes_pods(self) and not self.kubelet.api_hangs
            self.traceable |= {
                pod
                for pod in self.kubelet.pods
                if self.kubelet.is_in_checkpoint(pod) or (is_listing and not pod.is_init_only)
            }

    async def _wait_out_holds(self):
        for seconds in (11, 11, LONGEST_HOLD, 11):
            await self._advance(seconds)

    async def _kill_agent(self):
        await self.host.kill()
        self.granted.clear()
        self._restore_unwritten_offers()

    def _restore_unwritten_offers(self):
        if self.unwritable_offers is not None:
            self.host.root.path(OFFERS).write_text(self.unwritable_offers)

    def _end_forgotten_pods(self, is_chosen):
        self._end_pods(lambda pod: not self.kubelet.is_in_checkpoint(pod) and is_chosen(pod))

    def _end_pods(self, is_chosen):
        for pod in list(filter(is_chosen, self.kubelet.pods)):
            self._end(pod)

    def _end(self, pod):
        self.kubelet.end(pod)
        self.traceable.discard(pod)
        del self.forms[pod]
