"""Prints verdicts.md from the rule table."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from gpunode.cli.machine import real_vendors
from gpunode.config.settings import HealthConfig
from gpunode.health.context import HealthContext
from gpunode.health.ledger import GpuRecord
from gpunode.health.messages import next_step
from gpunode.health.rules import COMMON, Rules
from gpunode.model import Action, Rule, Withdrawal
from gpunode.util.root import Root

RULES = [rule for vendor in real_vendors(Root()) for rule in vendor.source.rules]
CONTEXT = HealthContext(Rules(RULES), HealthConfig(), {"any": "RESET "}, 0, 0)
ANY_GPU = GpuRecord("any", pci_address="ADDRESS")
RESETS = " or ".join(f"`{each.source.reset_command.strip()}`" for each in real_vendors(Root()))
HEADINGS = {
    Withdrawal.UNTIL_RELEASE: "Withdrawn until it is replaced or released",
    Withdrawal.UNTIL_PROOF: "Withdrawn until there is proof",
    Withdrawal.WHILE_SEEN: "Withdrawn while it lasts",
    Withdrawal.NEVER: "Not withdrawn",
}
INTRODUCTION = f"""\
# Verdicts

`make docs` generates this page from the rule table. [health.md](health.md) says how a GPU returns,
and how to change a rule. One marked * cannot be changed.
`RESET` stands for {RESETS}."""


def rows(rules: Iterable[Rule]) -> Iterator[str]:
    for rule, alike in groupby(rules, key=lambda rule: replace(rule, code="")):
        codes = ", ".join(f"`{each.code}`" for each in alike) + (" \\*" if rule.fixed else "")
        meaning = rule.meaning[0].upper() + rule.meaning[1:]
        meaning += f", in {rule.polls} polls running" if rule.polls > 1 else ""
        meaning += f", unless `{rule.excused_by}` accounts for them" if rule.excused_by else ""
        yield f"| {codes} | {meaning}. {rule.advice}".rstrip() + f" | {rule.blame.value} |"


def section(withdrawal: Withdrawal) -> Iterator[str]:
    yield f"\n## {HEADINGS[withdrawal]}"
    for action in reversed(Action):
        kind = action, withdrawal
        if rules := [r for r in (*RULES, *COMMON) if (r.action, r.withdrawal) == kind]:
            step = next_step(replace(rules[0], advice=""), ANY_GPU, CONTEXT)
            yield f"\n**Action `{action.value}`.** {step}\n"
            yield "| Code | Meaning | Blame |\n|---|---|---|"
            yield from rows(rules)


print(INTRODUCTION)
for each in HEADINGS:
    print(*section(each), sep="\n")
