"""The report of collect.yml, from real bundles."""

import html.parser
import io
import json
import sys
import tarfile

import pytest

from gpunode.fleet.summary import summarise
from helpers.fleet import checkout_payload
from lab.support import PROJECT, run

HOSTILE = "<script>alert(1)</script> {{ 6 * 7 }}"


@pytest.fixture
def sources(agent, root):
    agent.start()
    for number in (48, 79):
        agent.host.raise_xid(3, number)
    agent.ask("quarantine", gpus=["5"], reason=HOSTILE)
    agent.wait_for("the faults", lambda status: len(status["gpus"][3]["verdicts"]) == 2)
    agent.cli("bundle", "--output", root / "gpu-1.tar.gz")
    finding = {
        "id": "reboot.nouveau",
        "link": "reboot",
        "severity": "warning",
        "seen": "s",
        "fix": "f",
    }
    parts = {"manifest": {"time": "t", "omissions": {}}, "doctor": {"findings": [finding]}}
    with tarfile.open(root / "gpu-2.tar.gz", "w:gz") as archive:
        for name, content in parts.items():
            member = tarfile.TarInfo(f"x/{name}.json")
            member.size = len(data := json.dumps(content).encode())
            archive.addfile(member, io.BytesIO(data))
    (root / "gpu-3.tar.gz").write_bytes((root / "gpu-1.tar.gz").read_bytes()[:200])
    found = {f"gpu-{n}": {"bundle": str(root / f"gpu-{n}.tar.gz")} for n in (1, 2, 3)}
    return found | {"gpu-10": {"error": HOSTILE}}


def test_the_tables_say_what_the_bundles_do(sources):
    summary = summarise(sources)

    tables = {table["title"]: table["rows"] for table in summary["tables"]}
    assert summary["headline"] == "4 hosts; 6 of 8 GPUs take pods"
    assert [row[0] for row in tables["Not collected"]] == ["gpu-3", "gpu-10"]
    assert tables["Unsafe to reboot"] == [["gpu-2", "reboot.nouveau", "s", "f"]]
    [offender] = tables["Repeat offenders"]
    assert offender[:4] == ["0000000000103", "gpu-1", "2", "1 x xid.48, 1 x xid.79"]
    assert ["nvidia driver", "550.163.01", "1", "gpu-1"] in tables["Versions"]
    assert [row[-1] for row in tables["GPUs"]].count("healthy") == 6


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(value for name, value in attributes if name in ("src", "href"))

    def handle_data(self, data):
        self.text += data


@pytest.mark.tooling
def test_the_page_needs_nothing_else_and_keeps_a_hosts_text_as_text(sources, root):
    (root / "sources.json").write_text(json.dumps(sources))
    variables = {
        "ansible_python_interpreter": sys.executable,
        "gpunode_common_on_controller": [sys.executable, str(checkout_payload(root))],
        "__gpunode_collect_sources": f"{{{{ lookup('file', '{root}/sources.json') | from_json }}}}",
        "gpunode_collect_directory": str(root),
    }
    run(
        *("ansible", "localhost", "-m", "include_role", "-e", json.dumps(variables)),
        *("-a", f"name={PROJECT}/roles/gpunode_collect tasks_from=report"),
    )

    page = Page((root / "report.html").read_text())

    assert page.text.count(HOSTILE) == 2
    assert not page.tags & {"script", "link", "img"}
    assert all(target.startswith("#") for target in page.attributes)
