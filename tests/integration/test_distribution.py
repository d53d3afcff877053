"""What leaves the checkout: the wheel, the collection, and the files that must agree."""

import json
import os
import re
import shutil
import sys
import tarfile
from dataclasses import fields

import click
import pytest
import yaml

from gpunode import __version__
from gpunode.cli.main import gpunode
from gpunode.config.settings import SCHEMA_FILE
from gpunode.health.ledger import ActiveFault, GpuRecord, Ledger
from gpunode.model import HistoryEvent, Maintenance
from helpers.agent import ENVIRONMENT
from lab.support import PROJECT, run

pytestmark = pytest.mark.tooling
ROLES = sorted((PROJECT / "roles").iterdir())
ELSEWHERE = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def read(name):
    return (PROJECT / name).read_text()


def wheel(directory):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory, cwd=PROJECT)
    return next(directory.glob("*.whl"))


def git_url(directory):
    """A repository of the working tree, so that uncommitted work is what gets tested."""
    git = ["git", f"--git-dir={directory}/source.git", f"--work-tree={PROJECT}"]
    run("git", "init", "--bare", directory / "source.git")
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-m", "Test")
    return f"git+file://{directory}/source.git"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_pip_installs_a_working_command_with_no_compiler(tmp_path, source):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    (programs / "git").symlink_to(shutil.which("git"))
    options = {"cwd": tmp_path, "env": ELSEWHERE | {"PATH": str(programs), "CC": "false"}}

    run(programs / "pip", "install", source(tmp_path), timeout=170, **options)

    assert "kubelet sees nvidia.com/gpu: 8" in run(programs / "gpunode", "demo", **options).stdout


def test_the_collection_holds_only_its_own_and_its_playbook_finds_its_roles(tmp_path):
    options = {"cwd": tmp_path, "env": ELSEWHERE | {"ANSIBLE_COLLECTIONS_PATH": str(tmp_path)}}
    run("ansible-galaxy", "collection", "build", PROJECT, **options)
    [archive] = tmp_path.glob("*.tar.gz")
    run("ansible-galaxy", "collection", "install", "--offline", archive, **options)

    inventory = ["--inventory", PROJECT / "inventory.example.yml"]
    for playbook in ("gpunode.gpunode.site", PROJECT / "playbooks/site.yml"):
        tasks = run("ansible-playbook", *inventory, "--list-tasks", playbook, **options).stdout
        assert all(f"gpunode_{role} : " in tasks for role in ("preflight", "runtime", "verify"))
    with tarfile.open(archive) as members:
        assert not {"agent", "bench", "tests", "build", ".venv"} & set(members.getnames())


def test_the_generated_grpc_modules_match_the_proto_file(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpclib_python")]
    protos = [path.relative_to(PROJECT) for path in (PROJECT / "agent").rglob("*.proto")]
    run(sys.executable, "-m", "grpc_tools.protoc", "-Iagent", *outputs, *protos, cwd=PROJECT)

    generated = list(tmp_path.rglob("*.py*"))
    assert len(generated) == 3 * len(protos) > 0
    for path in generated:
        assert path.read_text() == read(f"agent/{path.relative_to(tmp_path)}"), "run make proto"


def test_the_version_is_the_same_everywhere():
    assert yaml.safe_load(read("galaxy.yml"))["version"] == __version__
    assert read("packaging/debian/changelog").startswith(f"gpunode ({__version__}) ")


@pytest.mark.parametrize("role", ROLES, ids=lambda role: role.name)
def test_a_roles_defaults_match_its_argument_specs(role):
    specs = yaml.safe_load(read(role / "meta/argument_specs.yml"))["argument_specs"]["main"]
    defaults = yaml.safe_load(read(role / "defaults/main.yml"))

    assert {name: option["default"] for name, option in specs["options"].items()} == defaults


@pytest.mark.parametrize(
    "name",
    [
        *(f"docs/{page.stem}.md" for page in sorted(PROJECT.glob("docs/*.py"))),
        "monitoring/dashboard.json",
        "monitoring/prometheus-rule.yml",
    ],
)
def test_a_generated_file_matches_its_source(name):
    source = PROJECT / f"{name.partition('.')[0].replace('-', '_')}.py"

    assert run(sys.executable, source, env=ENVIRONMENT).stdout == read(name), "run make docs"


def test_the_page_on_the_ledger_has_every_field():
    names = {
        field.name
        for kind in (Ledger, GpuRecord, ActiveFault, HistoryEvent, Maintenance)
        for field in fields(kind)
    }
    assert {name for name in names if f"`{name}`" not in read("docs/ledger.md")} == set()


def test_the_man_page_has_every_command_and_option():
    def words(command):
        yield from (flag for each in command.params for flag in each.opts if flag.startswith("--"))
        if isinstance(command, click.Group):
            for name, child in command.commands.items():
                yield name
                yield from words(child)

    manual = read("packaging/gpunode.8").replace("\\-", "-")
    assert {word for word in words(gpunode) if word not in manual} == set()


def test_the_docs_have_every_key_and_problem():
    def keys(schema, prefix=""):
        for name, child in schema["properties"].items():
            yield from keys(child, f"{prefix}{name}.") if "properties" in child else [prefix + name]

    source = "".join(path.read_text() for path in (PROJECT / "agent").rglob("*.py"))
    problems = re.findall(r'Problem\(\s*"([a-z_.]+)"', source)
    names = [*keys(json.loads(SCHEMA_FILE.read_text())), *problems]
    manual = "".join(read(f"docs/{page}.md") for page in ("agent", "configuration", "problems"))
    assert len(problems) > 10
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_docs_have_every_finding():
    source = "".join(path.read_text() for path in (PROJECT / "agent").rglob("*.py"))
    findings = re.findall(r'Problem\(\s*"([a-z_.]+)"', source)
    obstacles = re.findall(r'Obstacle\(\s*"([a-z_]+)"', source)
    manual = read("docs/doctor.md") + read("docs/runtime.md")
    assert len(findings) > 30
    assert len(obstacles) > 10
    assert [name for name in findings + obstacles if not re.search(f"[`.]{name}`", manual)] == []
