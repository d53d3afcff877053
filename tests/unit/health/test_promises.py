"""Checks gpunode's four promises under faults, recoveries, restarts and reboots in any order."""

import asyncio
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from helpers.rig import HEALTHY_TELEMETRY, LOST, Card, Rig

SLOTS = st.integers(0, 2)
LONGEST_DELAY = 240
OUTAGES_BEFORE_FLAPPING = 3


@dataclass
class CardState:
    """The true state of one card, tracked independently of the agent's ledger."""

    needs_reset: bool = False
    worn: bool = False
    quarantined: bool = False
    # The agent may withdraw the GPU for these reasons, but does not have to.
    allowed_reasons: set = field(default_factory=set)
    outages: int = 0


class Promises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory(prefix="gpunode-")
        self.loop = asyncio.new_event_loop()
        self.run = self.loop.run_until_complete
        self.rig = Rig(Path(self.directory.name), count=3)
        self.states = [CardState() for _ in self.rig.cards]
        self.paused_until = None

    def teardown(self):
        self.run(self.rig.kill())
        self.loop.close()
        self.directory.cleanup()

    @initialize(has_recovery_action=st.booleans())
    def start(self, has_recovery_action):
        self.no_action = 0 if has_recovery_action else None
        for card in self.rig.cards:
            card.reads(recovery_action=self.no_action)
        self.run(self.rig.start())

    @property
    def is_paused(self):
        return self.paused_until is not None and self.rig.clock.now() < self.paused_until

    def is_watched(self, slot):
        return not (self.is_paused or self.rig.nvml_fails or self.rig.cards[slot].failure)

    def must_be_withdrawn(self, slot):
        state = self.states[slot]
        return state.needs_reset or state.worn or state.quarantined or not self.is_watched(slot)

    def count_outage(self, *slots):
        for slot in slots:
            self.states[slot].outages += 1
            self.states[slot].allowed_reasons.add("recovery delay")
            if self.states[slot].outages > OUTAGES_BEFORE_FLAPPING:
                self.states[slot].allowed_reasons.add("flapping")

    @rule(slot=SLOTS, number=st.sampled_from([13, 31, 45, 63, 94, 777]))
    def harmless_xid(self, slot, number):
        before = self.rig.withdrawn.keys()
        self.run(self.rig.xid(self.rig.cards[slot], number))
        assert self.rig.withdrawn.keys() <= before

    @rule(
        slot=SLOTS, number=st.sampled_from([48, 79, 119]), channel=st.sampled_from(["log", "nvml"])
    )
    def fatal_xid(self, slot, number, channel):
        card, state = self.rig.cards[slot], self.states[slot]
        state.needs_reset = True
        state.allowed_reasons.add("unproven")
        card.reads(recovery_action=None if self.no_action is None else 1)
        self.run(self.rig.xid(card, number, channels=["log" if self.is_paused else channel]))

    @rule(slot=SLOTS)
    def reset(self, slot):
        card, state = self.rig.cards[slot], self.states[slot]
        state.needs_reset = False
        card.reads(recovery_action=self.no_action)
        self.run(self.rig.poll())

    @rule(slot=SLOTS)
    def wear_out(self, slot):
        if not self.rig.cards[slot].telemetry.remap_failed:
            self.states[slot].worn = True
            self.rig.cards[slot].reads(remap_failed=True)
            self.run(self.rig.poll())

    @rule(slot=SLOTS)
    def lose_or_find(self, slot):
        card = self.rig.cards[slot]
        card.failure = None if card.failure else LOST
        self.count_outage(*[slot] * bool(card.failure))
        self.run(self.rig.poll())

    @rule()
    def break_or_fix_nvml(self):
        self.rig.nvml_fails = not self.rig.nvml_fails
        for state in self.states if self.rig.nvml_fails else ():
            state.allowed_reasons.add("recovery delay")
        self.run(self.rig.poll())

    @rule(slot=SLOTS)
    def quarantine(self, slot):
        self.states[slot].quarantined = True
        self.run(self.rig.ask("quarantine", self.rig.cards[slot]))

    @rule(slot=SLOTS)
    def release(self, slot):
        """Releases as a careful operator would: only after a reset, and with any wear visible."""
        state = self.states[slot]
        if self.is_watched(slot) and not state.needs_reset:
            self.run(self.rig.ask("release", self.rig.cards[slot]))
            self.states[slot] = CardState()

    @rule(seconds=st.sampled_from([30, 3600]))
    def pause(self, seconds):
        self.paused_until = self.rig.clock.now() + seconds
        self.run(self.rig.ask("pause", reason="test", seconds=seconds))

    @precondition(lambda self: self.is_paused)
    @rule()
    def resume(self):
        self.paused_until = None
        self.run(self.rig.ask("resume"))

    @rule(seconds=st.sampled_from([1, 20, 100, 100_000]))
    def wait(self, seconds):
        self.run(self.rig.clock.advance(seconds))

    @rule()
    def wait_out_every_recovery_delay(self):
        watched = [slot for slot in range(3) if self.is_watched(slot)]
        for seconds in (5, LONGEST_DELAY):
            self.run(self.rig.clock.advance(seconds))
        for slot in watched:
            self.states[slot].allowed_reasons.discard("recovery delay")

    @rule(xid_meanwhile=st.none() | SLOTS)
    def kill_and_restart(self, xid_meanwhile):
        before = {gpu.id: gpu.healthy for gpu in self.rig.snapshot.gpus}
        self.run(self.rig.kill())
        if xid_meanwhile is not None:
            self.fatal_xid(xid_meanwhile, 48, "log")
            before[self.rig.cards[xid_meanwhile].uuid] = False
        self.run(self.rig.start())
        # A restart harms no job: a pod that kubelet readmits finds its GPU as it was.
        assert self.rig.lists[0].keys() == before.keys()
        assert all(self.rig.lists[0][uuid] for uuid, was_healthy in before.items() if was_healthy)

    @rule(new_card=st.none() | SLOTS)
    def reboot(self, new_card):
        self.run(self.rig.shut_down())
        self.rig.nvml_fails, self.paused_until = False, None
        if new_card is not None:
            self.rig.cards[new_card], self.states[new_card] = (
                Card(new_card, telemetry=HEALTHY_TELEMETRY),
                CardState(),
            )
        for slot, card in enumerate(self.rig.cards):
            card.failure = None
            card.reads(recovery_action=self.no_action)
            state = self.states[slot]
            self.states[slot] = CardState(worn=state.worn, quarantined=state.quarantined)
        self.run(self.rig.start())
        assert [self.rig.lists[0][card.uuid] for card in self.rig.cards] == [
            not self.must_be_withdrawn(slot) for slot in range(3)
        ]

    @invariant()
    def no_gpu_is_advertised_that_cannot_run_a_job_or_be_watched(self):
        assert set(filter(self.must_be_withdrawn, range(3))) <= self.rig.withdrawn.keys()

    @invariant()
    def a_failure_affects_only_its_own_gpu_and_task(self):
        for slot in self.rig.withdrawn:
            assert self.must_be_withdrawn(slot) or self.states[slot].allowed_reasons
        assert "agent.part_failed" not in self.rig.problems

    @invariant()
    def every_wait_shows_its_cause_and_its_fix(self):
        for gpu in self.rig.snapshot.gpus:
            if gpu.fault:
                assert gpu.fault in self.rig.statuses.value.problems
                assert gpu.fault.seen
                assert gpu.fault.fix not in ("", "No action is needed.")

    @invariant()
    def the_ids_that_running_jobs_use_stay_listed(self):
        assert {gpu.id for gpu in self.rig.snapshot.gpus} == {card.uuid for card in self.rig.cards}


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=60, stateful_step_count=40)
