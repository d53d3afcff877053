"""Checks the four promises over random histories of a node. The model is in helpers/world*.py."""

import contextlib
import os
import random

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from helpers.world import World
from helpers.world_steps import take_step

YEAR = 365 * 24 * 3600


class Node(RuleBasedStateMachine):
    """Lets Hypothesis pick the steps of one history."""

    def __init__(self):
        super().__init__()
        self.world = World()

    def teardown(self):
        self.world.close()

    @rule(data=st.data())
    def something_happens(self, data):
        take_step(self.world, lambda choices: data.draw(st.sampled_from(list(choices))))


# Shrinking a history that fails takes up to five minutes, and a timeout would hide the failure.
TestNode = pytest.mark.timeout(900)(Node.TestCase)
TestNode.settings = settings(
    max_examples=40, stateful_step_count=60, phases=[Phase.generate, Phase.shrink]
)


@pytest.mark.skipif("SOAK_YEARS" not in os.environ, reason="`make soak` runs it")
@pytest.mark.timeout(3600)
def test_a_year_in_the_life_of_one_node():
    seed, steps = int(os.environ.get("SOAK_SEED", "1")), 0
    generator = random.Random(seed)
    with contextlib.closing(World()) as world:
        while world.host.clock.now() < YEAR * float(os.environ["SOAK_YEARS"]):
            take_step(world, lambda choices: generator.choice(list(choices)))
            steps += 1
        print(f"seed {seed}: {steps} steps in {world.host.clock.now() / 86400:.0f} days")
