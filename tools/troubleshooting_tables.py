"""The generated parts of docs/troubleshooting.md: problem ids, GPU fault codes and alerts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import yaml
from markup import Row, code_list, paragraphs, table

from gpunode.config.settings import HealthConfig
from gpunode.health.ledger import GpuRecord
from gpunode.health.messages import next_step
from gpunode.health.rules import COMMON_RULES, HealthContext, Rules
from gpunode.model import Action, Rule, Withdrawal
from gpunode.model.problem_ids import PROBLEMS
from gpunode.util.root import Root
from gpunode.vendors.registry import real_vendors

PROJECT = Path(__file__).parents[1]
STAGE_HEADINGS = {
    "pci": "The PCI bus",
    "module": "The kernel module",
    "library": "The driver and its GPUs",
    "devices": "Device nodes",
    "fabric": "The NVLink fabric",
    "limits": "The host's limits",
    "runtime": "The container runtime",
    "agent": "The agent",
    "kubelet": "Kubelet",
    "node": "The Node",
    "reboot": "The next reboot",
}
WITHDRAWAL_HEADINGS = {
    Withdrawal.UNTIL_RELEASE: "Withdrawn until the GPU is replaced or released",
    Withdrawal.UNTIL_PROOF: "Withdrawn until a reset, a reboot or a release",
    Withdrawal.WHILE_SEEN: "Withdrawn while the fault lasts",
    Withdrawal.NEVER: "Not withdrawn",
}


def problems() -> str:
    """Returns one table of problem ids for each of the doctor's stages."""
    rows: dict[str, list[Row]] = {stage: [] for stage in STAGE_HEADINGS}
    for problem_id, problem in sorted(PROBLEMS.items()):
        rows[problem.stage.value].append((f"`{problem_id}`", problem.meaning, problem.fix))
    return paragraphs(
        f"### {heading} (`{stage}`)\n\n{table(('Id', 'Meaning', 'What to do'), rows[stage])}"
        for stage, heading in STAGE_HEADINGS.items()
    )


def _rule_rows(rules: Iterable[Rule]) -> Iterator[Row]:
    """Yields one row for each run of rules that differ only in their code."""
    for rule, alike in groupby(rules, key=lambda rule: replace(rule, code="")):
        codes = code_list(same.code for same in alike) + (" \\*" if rule.fixed else "")
        meaning = f"{rule.meaning[0].upper()}{rule.meaning[1:]}."
        if rule.polls > 1:
            meaning += f" It counts when it is seen in {rule.polls} polls in a row."
        if rule.excused_by:
            meaning += f" It does not count if `{rule.excused_by}` accounts for it."
        yield codes, f"{meaning} {rule.advice}".rstrip(), rule.blame.value


def gpu_faults() -> str:
    """Returns the health rules, grouped by how long they withdraw a GPU and by their action."""
    vendors = real_vendors(Root())
    vendor_rules = [rule for vendor in vendors for rule in vendor.source.rules]
    # The next steps are the agent's own words, with placeholders for the GPU and its reset command.
    context = HealthContext(Rules(vendor_rules), HealthConfig(), {"any": "RESET "}, 0, 0)
    any_gpu = GpuRecord("any", pci_address="ADDRESS")
    reset_commands = code_list((vendor.source.reset_command.strip() for vendor in vendors), " or ")

    blocks = [f"`ADDRESS` is the GPU's PCI address, and `RESET` stands for {reset_commands}."]
    for withdrawal, heading in WITHDRAWAL_HEADINGS.items():
        blocks.append(f"### {heading}")
        for action in reversed(Action):
            rules = [
                rule
                for rule in (*vendor_rules, *COMMON_RULES)
                if (rule.action, rule.withdrawal) == (action, withdrawal)
            ]
            if rules:
                step = next_step(replace(rules[0], advice=""), any_gpu, context)
                blocks.append(f"**Action `{action.value}`.** {step}")
                blocks.append(table(("Code", "Meaning", "Blame"), _rule_rows(rules)))
    return paragraphs(blocks)


def alerts() -> str:
    """Returns a section for each alert. Its heading is the anchor of the alert's runbook link."""
    [group] = yaml.safe_load((PROJECT / "monitoring/alerts.yml").read_text())["groups"]
    runbook = yaml.safe_load((PROJECT / "tools/runbook.yml").read_text())
    return paragraphs(
        f"### {rule['alert']}\n\n"
        f"Severity: {rule['labels']['severity']}. "
        f"It fires after {int(rule['for'].removesuffix('m'))} minutes.\n\n"
        f"{runbook[rule['alert']].strip()}"
        for rule in group["rules"]
        if "alert" in rule
    )
