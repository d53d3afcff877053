import re

import pytest

from gpunode.config.settings import RuleOverride
from gpunode.health.rules import COMMON, Rules
from gpunode.util.errors import GpunodeError
from gpunode.vendors.nvidia.rules import RULES
from lab.support import PROJECT


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([RuleOverride("xdi.79", "none")], "no rule has the code xdi.79; did you mean xid.79"),
        ([RuleOverride("thermal.5", "none")], "no rule has the code"),
        ([RuleOverride("driver.hung", withdraw=False)], "cannot be changed"),
        ([RuleOverride("xid.13")], "give xid.13 an `action`"),
        ([RuleOverride("xid.13", "none")] * 2, r"rules\[1\]: xid.13 is there twice"),
    ],
)
def test_an_override_that_cannot_be_applied_is_named(overrides, words):
    with pytest.raises(GpunodeError, match=words):
        Rules(RULES, overrides)


def test_no_code_has_two_rules():
    assert len(Rules(RULES).table) == len(COMMON) + len(RULES)


def test_no_application_can_cost_capacity():
    blamed = [rule for rule in RULES if rule.blame == "application"]
    assert len(blamed) > 5
    assert not any(rule.withdraws for rule in blamed)


def test_every_code_that_a_source_reports_has_a_rule():
    files = ("nvidia/probes.py", "nvidia/log.py", "../host/aer.py")
    source = "".join((PROJECT / "agent/gpunode/vendors" / name).read_text() for name in files)
    codes = set(re.findall(r'"([a-z]+\.[a-z_0-9]+)"', source))
    assert len(codes) > 20
    assert codes - Rules(RULES).table.keys() == set()
