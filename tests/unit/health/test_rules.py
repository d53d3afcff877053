"""The rule tables: their overrides, and that they cover every code that is reported."""

import ast
import re
from pathlib import Path

import pytest

import gpunode
from gpunode.cli.machine import real_vendors
from gpunode.config.settings import RuleOverride
from gpunode.health.rules import COMMON_RULES, Rules, family_of
from gpunode.model import problem_ids
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root

PACKAGE = Path(gpunode.__file__).parent
RULES_BY_VENDOR = {vendor.name: vendor.source.rules for vendor in real_vendors(Root())}
NVIDIA_RULES = RULES_BY_VENDOR["nvidia"]
EVERY_VENDOR = pytest.mark.parametrize("vendor", RULES_BY_VENDOR)
CODE = re.compile(r"[a-z]+\.(?:[a-z_0-9]+|\*)")
# These look like codes, but are file names, domains, or the names of traits and labels.
NOT_A_CODE = re.compile(
    r".*\.(?:com|conf|json|lock|log|service|so|txt|yaml)|(?:engines|slices|vgpu)\..*"
)
# The modules and packages of a vendor that report nothing to the health monitor.
NOT_A_SOURCE = {"crosscheck", "checks", "labels", "metrics", "rules"}


def strings_in(node):
    """Yields every string in the syntax tree, with `*` for each substitution in an f-string."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "*" for part in node.values)
    else:
        for child in ast.iter_child_nodes(node):
            yield from strings_in(child)


def problem_ids_used_as_codes(tree):
    """Yields the registered ids that are the key of a reading, or the code of an event."""
    for node in ast.walk(tree):
        match node:
            case ast.Dict(keys=candidates):
                pass
            case (
                ast.Subscript(slice=key) | ast.Call(func=ast.Name("HardwareEvent"), args=[key, *_])
            ):
                candidates = [key]
            case _:
                continue
        for candidate in candidates:
            match candidate:
                case ast.Attribute(value=ast.Name("problem_ids"), attr=name):
                    yield getattr(problem_ids, name)


def reported_codes(vendor):
    """Returns every code in the vendor's modules, and in the parser of PCIe errors.

    Every module and every string that looks like a code counts, unless it is excluded above. So a
    new module, or a new way of reporting a code, is covered without a change here.
    """
    directory = PACKAGE / "vendors" / vendor
    files = [PACKAGE / "host/aer.py"] + [
        file
        for file in directory.rglob("*.py")
        if file.relative_to(directory).parts[0].removesuffix(".py") not in NOT_A_SOURCE
    ]
    codes = set()
    for tree in (ast.parse(file.read_text()) for file in files):
        codes |= {*filter(CODE.fullmatch, strings_in(tree)), *problem_ids_used_as_codes(tree)}
    return {code for code in codes if not NOT_A_CODE.fullmatch(code)}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([RuleOverride("xdi.79", "none")], "no rule has the code xdi.79; did you mean xid.79"),
        ([RuleOverride("thermal.5", "none")], "no rule has the code"),
        ([RuleOverride("driver.hung", withdraw=False)], "cannot be changed"),
        ([RuleOverride("xid.13")], "give xid.13 an `action`"),
        ([RuleOverride("xid.13", "none")] * 2, r"rules\[1\]: xid.13 is listed twice"),
    ],
)
def test_an_override_that_cannot_be_applied_is_named(overrides, words):
    with pytest.raises(GpunodeError, match=words):
        Rules(NVIDIA_RULES, overrides)


@EVERY_VENDOR
def test_every_code_that_a_vendor_reports_has_a_rule(vendor):
    assert reported_codes(vendor) - Rules(RULES_BY_VENDOR[vendor]).table.keys() == set()


@EVERY_VENDOR
def test_every_rule_of_a_vendor_is_for_a_code_that_it_reports(vendor):
    """This also proves that `reported_codes` overlooks none of the ways to report a code."""
    known = reported_codes(vendor) | problem_ids.PROBLEMS.keys()
    codes = [rule.code for rule in RULES_BY_VENDOR[vendor]]

    assert [code for code in codes if not known & {code, family_of(code)}] == []


def test_no_code_has_two_rules():
    vendor_rules = [rule for rules in RULES_BY_VENDOR.values() for rule in rules]

    assert len(Rules(vendor_rules).table) == len(COMMON_RULES) + len(vendor_rules)


def test_no_application_error_withdraws_a_gpu():
    table = Rules(rule for rules in RULES_BY_VENDOR.values() for rule in rules).table
    blamed = [rule for rule in table.values() if rule.blame == "application"]

    assert len(blamed) > 5
    assert not any(rule.withdraws for rule in blamed)
