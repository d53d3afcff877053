"""The manual and the man page: their links work, and they agree with the code."""

import functools
import json
import re
import sys
from collections import Counter
from dataclasses import fields
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt

from gpunode.cli.machine import real_vendors
from gpunode.cli.main import gpunode
from gpunode.config import SCHEMA_FILE
from gpunode.health.decoding import STORED_NAMES
from gpunode.health.ledger import ActiveFault, GpuRecord, Ledger
from gpunode.health.rules import COMMON_RULES
from gpunode.model import HistoryEvent, PauseState
from gpunode.model.problem_ids import PROBLEMS
from gpunode.util.root import Root
from helpers.agent import ENVIRONMENT
from lab.support import PROJECT, run

pytestmark = pytest.mark.tooling
DOCS = PROJECT / "docs"
# The path of a Markdown file, with an optional anchor. The lookbehind skips the end of a URL, a
# glob or a template, whose path cannot be checked.
MENTION = re.compile(r"(?<![\w./:}*$-])[\w.][\w./-]*\.md\b(?:#[\w-]+)?")


def tracked_files():
    names = run("git", "ls-files", "-z", cwd=PROJECT).stdout.split("\0")
    return [PROJECT / name for name in names if (PROJECT / name).is_file()]


@functools.cache
def parsed(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links(page):
    """Returns the target of each link and image on the page."""
    inline = [child for token in parsed(page) for child in token.children or ()]
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def anchors(page):
    """Returns the anchor of each heading, as GitHub makes it."""
    tokens, counts, result = parsed(page), Counter(), set()
    for position, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[position + 1].children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            result.add(f"{anchor}-{counts[anchor]}" if counts[anchor] else anchor)
            counts[anchor] += 1
    return result


def exists(target, directory, page=None):
    """Returns whether a relative link leads to a file, and to a heading if it has an anchor."""
    path, _, anchor = unquote(target).partition("#")
    destination = directory / path if path else page
    return destination.exists() and (not anchor or anchor in anchors(destination))


def missing_from(page, names):
    """Returns the names that the page does not have as code."""
    text = (DOCS / page).read_text()
    return sorted(name for name in names if f"`{name}`" not in text)


def test_the_link_check_notices_a_missing_file_and_a_missing_heading(tmp_path):
    page = tmp_path / "page"
    page.write_text(
        "# The `gpu.count` label\n\n"
        "[a](#the-gpucount-label) [b](page#the-gpucount-label) `[c](only-code)`\n\n"
        "| [d](#gone) |\n|---|\n| [e](gone) |\n"
    )

    assert [target for target in links(page) if not exists(target, tmp_path, page)] == [
        "#gone",
        "gone",
    ]


def test_every_relative_link_leads_to_a_file_and_a_heading():
    pages = [path for path in tracked_files() if path.suffix == ".md"]

    broken = [
        f"{page.relative_to(PROJECT)}: {target}"
        for page in pages
        for target in links(page)
        if not urlsplit(target).scheme and not exists(target, page.parent, page)
    ]

    assert DOCS / "index.md" in pages
    assert broken == []


def test_every_page_that_any_file_mentions_exists():
    texts = {path: path.read_text(errors="replace") for path in tracked_files()}
    mentions = [
        (path, mention)
        for path, text in texts.items()
        if ".md" in text  # The pattern is slow on the many files that mention no page.
        for mention in MENTION.findall(text)
    ]

    # Text that is generated into the manual, such as the runbook, has paths relative to docs/.
    broken = [
        f"{path.relative_to(PROJECT)}: {mention}"
        for path, mention in mentions
        if not any(exists(mention, directory) for directory in (PROJECT, path.parent, DOCS))
    ]

    assert PROJECT / "monitoring/alerts.yml" in dict(mentions)
    assert broken == []


def test_the_index_links_to_every_page():
    linked = {DOCS / target.partition("#")[0] for target in links(DOCS / "index.md")}

    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "index.md"}


def test_the_generated_files_are_up_to_date():
    command = [sys.executable, PROJECT / "tools/generate.py", "--check"]

    checked = run(*command, env=ENVIRONMENT, check=False)

    assert checked.returncode == 0, checked.stderr


def test_the_troubleshooting_page_has_every_problem_id_and_fault_code():
    rules = [
        *COMMON_RULES,
        *(rule for vendor in real_vendors(Root()) for rule in vendor.source.rules),
    ]

    assert missing_from("troubleshooting.md", [*PROBLEMS, *(rule.code for rule in rules)]) == []


def test_the_configuration_page_has_every_key():
    def keys(schema, prefix=""):
        for name, child in schema["properties"].items():
            yield from keys(child, f"{prefix}{name}.") if "properties" in child else [prefix + name]

    schema = json.loads(SCHEMA_FILE.read_text())

    assert missing_from("reference/configuration.md", keys(schema)) == []


def test_the_page_on_file_formats_has_every_field_of_the_ledger():
    stored_classes = (Ledger, GpuRecord, ActiveFault, HistoryEvent, PauseState)
    names = {field.name for stored_class in stored_classes for field in fields(stored_class)}
    keys = {STORED_NAMES.get(name, name) for name in names}

    assert missing_from("internals/file-formats.md", keys) == []


def test_the_commands_page_has_every_command():
    page = (DOCS / "reference/commands.md").read_text()

    assert [name for name in gpunode.commands if not re.search(f"`{name}[` ]", page)] == []


def test_the_man_page_has_every_command_and_option():
    def words(command):
        for parameter in command.params:
            yield from (flag for flag in parameter.opts if flag.startswith("--"))
        if isinstance(command, click.Group):
            for name, child in command.commands.items():
                yield name
                yield from words(child)

    manual = (PROJECT / "packaging/gpunode.8").read_text().replace("\\-", "-")

    assert {word for word in words(gpunode) if word not in manual} == set()
