"""The wheel and the Ansible collection, and the files in the checkout that must agree."""

import os
import shutil
import sys
import tarfile

import pytest
import yaml

from gpunode import __version__
from lab.support import PROJECT, run

pytestmark = [pytest.mark.slow, pytest.mark.tooling]
ROLES = sorted((PROJECT / "roles").iterdir())
WITHOUT_PYTHONPATH = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def read(name):
    return (PROJECT / name).read_text()


def wheel(directory):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory, cwd=PROJECT)
    return next(directory.glob("*.whl"))


def git_url(directory):
    """Returns the URL of a new repository of the working tree, including uncommitted changes."""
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
    options = {"cwd": tmp_path, "env": WITHOUT_PYTHONPATH | {"PATH": str(programs), "CC": "false"}}

    run(programs / "pip", "install", source(tmp_path), timeout=170, **options)

    assert "kubelet sees nvidia.com/gpu: 8" in run(programs / "gpunode", "demo", **options).stdout


def test_the_collection_has_no_development_files_and_its_playbook_finds_its_roles(tmp_path):
    options = {
        "cwd": tmp_path,
        "env": WITHOUT_PYTHONPATH | {"ANSIBLE_COLLECTIONS_PATH": str(tmp_path)},
    }
    run("ansible-galaxy", "collection", "build", PROJECT, **options)
    [archive] = tmp_path.glob("*.tar.gz")
    run("ansible-galaxy", "collection", "install", "--offline", archive, **options)

    inventory = ["--inventory", PROJECT / "inventory.example.yml"]
    for playbook in ("gpunode.gpunode.site", PROJECT / "playbooks/site.yml"):
        tasks = run("ansible-playbook", *inventory, "--list-tasks", playbook, **options).stdout
        assert all(f"gpunode_{role} : " in tasks for role in ("preflight", "runtime", "verify"))
    with tarfile.open(archive) as members:
        names = set(members.getnames())
    assert not {"agent", "bench", "tests", "tools", "build", ".venv"} & names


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
