"""Faults, recoveries, restarts, reboots and time in any order, against the four promises."""

import asyncio
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from helpers.rig import LOST, SOUND, Card, Rig

SLOTS = st.integers(0, 2)
LONGEST_HOLD = 240
OUTAGES_BEFORE_A_LATCH = 3


@dataclass
class Truth:
    """What really is the matter with one card, kept without looking at the agent's ledger."""

    needs_reset: bool = False
    worn: bool = False
    quarantined: bool = False
    # It may be withheld for these, though it need not be.
    doubts: set = field(default_factory=set)
    outages: int = 0


class Promises(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory(prefix="gpunode-")
        self.loop = asyncio.new_event_loop()
        self.run = self.loop.run_until_complete
        self.rig = Rig(Path(self.directory.name), count=3)
        self.truths = [Truth() for _ in self.rig.cards]
        self.paused_until = None

    def teardown(self):
        self.run(self.rig.kill())
        self.loop.close()
        self.directory.cleanup()

    @initialize(says_what_it_needs=st.booleans())
    def start(self, says_what_it_needs):
        self.no_action = 0 if says_what_it_needs else None
        for card in self.rig.cards:
            card.reads(recovery_action=self.no_action)
        self.run(self.rig.start())

    @property
    def is_paused(self):
        return self.paused_until is not None and self.rig.clock.now() < self.paused_until

    def is_watched(self, slot):
        return not (self.is_paused or self.rig.nvml_fails or self.rig.cards[slot].failure)

    def is_unfit(self, slot):
        truth = self.truths[slot]
        return truth.needs_reset or truth.worn or truth.quarantined or not self.is_watched(slot)

    def note_outage(self, *slots):
        for slot in slots:
            self.truths[slot].outages += 1
            self.truths[slot].doubts.add("hold")
            if self.truths[slot].outages > OUTAGES_BEFORE_A_LATCH:
                self.truths[slot].doubts.add("latch")

    @rule(slot=SLOTS, number=st.sampled_from([13, 31, 45, 63, 94, 777]))
    def harmless_xid(self, slot, number):
        before = self.rig.withdrawn.keys()
        self.run(self.rig.xid(self.rig.cards[slot], number))
        assert self.rig.withdrawn.keys() <= before

    @rule(
        slot=SLOTS, number=st.sampled_from([48, 79, 119]), channel=st.sampled_from(["log", "nvml"])
    )
    def fatal_xid(self, slot, number, channel):
        card, truth = self.rig.cards[slot], self.truths[slot]
        truth.needs_reset = True
        truth.doubts.add("unproven")
        card.reads(recovery_action=None if self.no_action is None else 1)
        self.run(self.rig.xid(card, number, channels=["log" if self.is_paused else channel]))

    @rule(slot=SLOTS)
    def reset(self, slot):
        card, truth = self.rig.cards[slot], self.truths[slot]
        truth.needs_reset = False
        card.reads(recovery_action=self.no_action)
        self.run(self.rig.poll())

    @rule(slot=SLOTS)
    def wear_out(self, slot):
        if not self.rig.cards[slot].telemetry.remap_failed:
            self.truths[slot].worn = True
            self.rig.cards[slot].reads(remap_failed=True)
            self.run(self.rig.poll())

    @rule(slot=SLOTS)
    def lose_or_find(self, slot):
        card = self.rig.cards[slot]
        card.failure = None if card.failure else LOST
        self.note_outage(*[slot] * bool(card.failure))
        self.run(self.rig.poll())

    @rule()
    def break_or_mend_nvml(self):
        self.rig.nvml_fails = not self.rig.nvml_fails
        for truth in self.truths if self.rig.nvml_fails else ():
            truth.doubts.add("hold")
        self.run(self.rig.poll())

    @rule(slot=SLOTS)
    def quarantine(self, slot):
        self.truths[slot].quarantined = True
        self.run(self.rig.ask("quarantine", self.rig.cards[slot]))

    @rule(slot=SLOTS)
    def release(self, slot):
        """An operator who looks first: the GPU has been reset, and its wear is on show."""
        truth = self.truths[slot]
        if self.is_watched(slot) and not truth.needs_reset:
            self.run(self.rig.ask("release", self.rig.cards[slot]))
            self.truths[slot] = Truth()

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
    def wait_out_every_hold(self):
        watched = [slot for slot in range(3) if self.is_watched(slot)]
        for seconds in (5, LONGEST_HOLD):
            self.run(self.rig.clock.advance(seconds))
        for slot in watched:
            self.truths[slot].doubts.discard("hold")

    @rule(xid_meanwhile=st.none() | SLOTS)
    def kill_and_restart(self, xid_meanwhile):
        before = {gpu.id: gpu.healthy for gpu in self.rig.snapshot.gpus}
        self.run(self.rig.kill())
        if xid_meanwhile is not None:
            self.fatal_xid(xid_meanwhile, 48, "log")
            before[self.rig.cards[xid_meanwhile].uuid] = False
        self.run(self.rig.start())
        # The fourth: a pod that kubelet admits again finds its GPU as it was.
        assert self.rig.lists[0].keys() == before.keys()
        assert all(self.rig.lists[0][uuid] for uuid, was_healthy in before.items() if was_healthy)

    @rule(new_card=st.none() | SLOTS)
    def reboot(self, new_card):
        self.run(self.rig.shut_down())
        self.rig.nvml_fails, self.paused_until = False, None
        if new_card is not None:
            self.rig.cards[new_card], self.truths[new_card] = (
                Card(new_card, telemetry=SOUND),
                Truth(),
            )
        for slot, card in enumerate(self.rig.cards):
            card.failure = None
            card.reads(recovery_action=self.no_action)
            truth = self.truths[slot]
            self.truths[slot] = Truth(worn=truth.worn, quarantined=truth.quarantined)
        self.run(self.rig.start())
        assert [self.rig.lists[0][card.uuid] for card in self.rig.cards] == [
            not self.is_unfit(slot) for slot in range(3)
        ]

    @invariant()
    def no_gpu_is_advertised_that_cannot_run_a_job_or_be_watched(self):
        assert set(filter(self.is_unfit, range(3))) <= self.rig.withdrawn.keys()

    @invariant()
    def a_failure_stays_with_its_gpu_and_its_part(self):
        for slot in self.rig.withdrawn:
            assert self.is_unfit(slot) or self.truths[slot].doubts
        assert "agent.part_failed" not in self.rig.problems

    @invariant()
    def every_wait_shows_its_cause_and_its_fix(self):
        for gpu in self.rig.snapshot.gpus:
            if gpu.fault:
                assert gpu.fault in self.rig.statuses.value.problems
                assert gpu.fault.seen
                assert gpu.fault.fix not in ("", "Nothing needs doing.")

    @invariant()
    def the_ids_that_running_jobs_hold_stay_listed(self):
        assert {gpu.id for gpu in self.rig.snapshot.gpus} == {card.uuid for card in self.rig.cards}


TestPromises = Promises.TestCase
TestPromises.settings = settings(max_examples=60, stateful_step_count=40)
