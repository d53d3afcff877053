"""Our drop-in across k0s's move to containerd 2.

The tests write k0s's files; containerd is real.
"""

import json

import pytest

from gpunode.model import Severity
from gpunode.util.errors import GpunodeError
from helpers.runtime_host import KUBEADM, TOOLKIT, V2, V3, host, read_toml

pytestmark = pytest.mark.slow
__all__ = ["host"]

MAIN = "/etc/k0s/containerd.toml"
DROP_IN = "/etc/k0s/containerd.d/gpunode.toml"
MERGED = "/run/k0s/containerd-cri.toml"
OUTDATED = "runtime.drop_in_outdated"
# These are the drop-ins that gpunode 0.1.0 wrote.
FOR_CDI = f"version = 2  # added by gpunode\n\n[{V2}]  # added by gpunode\n  enable_cdi = true\n"
FOR_HANDLER = f"""{FOR_CDI}
[{V2}.containerd]  # added by gpunode
  default_runtime_name = "nvidia"

[{V2}.containerd.runtimes.nvidia]  # added by gpunode
  runtime_type = "io.containerd.runc.v2"

[{V2}.containerd.runtimes.nvidia.options]  # added by gpunode
  SystemdCgroup = true
  BinaryName = "{TOOLKIT}"
"""


def k0s_1_35(host, has_toolkit=False):
    host.install("1.7", program="/var/lib/k0s/bin/containerd")
    host.script("/usr/local/bin/k0s", "echo v1.35.4+k0s.0")
    host.write(MAIN, f'# k0s_managed=true\nversion = 2\nimports = ["{MERGED}"]\n')
    host.write(MERGED, KUBEADM)
    if not has_toolkit:
        host.path(TOOLKIT).unlink()


def configured_by_0_1_0(host, text):
    k0s_1_35(host, has_toolkit=text != FOR_CDI)
    record = {"before": None, "written": text, "made_directories": ["/etc/k0s/containerd.d"]}
    originals = {"format": 1, "files": {DROP_IN: record}}
    host.write("/var/lib/gpunode/runtime-originals.json", json.dumps(originals))
    host.write(DROP_IN, text)
    host.write(MERGED, text + KUBEADM.removeprefix("version = 2"))


def upgrade_k0s(host, has_started):
    host.script("/usr/local/bin/k0s", "echo v1.36.3+k0s.1")
    if has_started:
        host.install("2", program="/var/lib/k0s/bin/containerd")
        imports = 'imports = ["/etc/k0s/containerd.d/*.toml"]'
        host.write(MAIN, f"# k0s_managed=true\nversion = 3\n{imports}\n[{V3}]\n")


def passes_preflight(host):
    """Whether every drop-in passes the rules of ValidateConfigFile in k0s 1.36."""
    trees = [read_toml(path.read_text()) for path in host.path(DROP_IN).parent.glob("*.toml")]
    return all(
        tree.get("version", 3) == 3 and "io.containerd.grpc.v1.cri" not in tree.get("plugins", {})
        for tree in trees
    )


def test_no_drop_in_is_written_for_cdi_alone(host):
    k0s_1_35(host)
    before = host.files()

    changes = host.configure()

    assert (changes.changed, changes.warnings, host.files()) == (False, [], before)
    assert OUTDATED not in host.examine()[1]


@pytest.mark.parametrize("file", ["/etc/gpunode/config.yaml", "/opt/next.yaml"])
def test_a_strategy_that_needs_cdi_gets_it_with_a_warning(host, file):
    k0s_1_35(host)
    host.write(file, "injection: {strategies: [cdi-cri]}\n")
    options = ["--agent-config", host.path(file)] if "next" in file else []

    done = host.cli("configure", *options)

    assert (done.returncode, "before you upgrade k0s" in done.stdout) == (1, True), done.stderr
    assert host.read(DROP_IN) == FOR_CDI


def test_a_handler_is_written_with_a_warning_that_the_doctor_repeats(host):
    k0s_1_35(host, has_toolkit=True)

    [warning] = host.configure().warnings

    problem = host.examine()[1][OUTDATED]
    assert (problem.severity, problem.fix in warning) == (Severity.WARNING, True)
    assert not passes_preflight(host)
    host.revert()
    assert (passes_preflight(host), OUTDATED in host.examine()[1]) == (True, False)


def test_an_earlier_releases_drop_in_for_cdi_is_removed_before_the_upgrade(host):
    configured_by_0_1_0(host, FOR_CDI)
    assert host.examine()[1][OUTDATED].severity is Severity.WARNING
    assert host.configure(dry_run=True).changed

    assert host.configure().warnings == []

    assert not host.path(DROP_IN).parent.exists()
    assert not host.path("/var/lib/gpunode").exists()


def test_an_earlier_releases_handler_stays_while_k0s_accepts_it(host):
    configured_by_0_1_0(host, FOR_HANDLER)

    changes = host.configure()

    assert (changes.changed, "before you upgrade k0s" in changes.warnings[0]) == (False, True)


@pytest.mark.parametrize("has_rebooted", [False, True])
@pytest.mark.parametrize("command", ["configure", "revert"])
def test_a_drop_in_that_keeps_k0s_from_starting_is_removed(host, command, has_rebooted):
    configured_by_0_1_0(host, FOR_HANDLER)
    upgrade_k0s(host, has_started=False)
    if has_rebooted:
        host.path(MERGED).unlink()
    assert host.examine()[1][OUTDATED].severity is Severity.FAULT

    changes = getattr(host, command)()

    assert passes_preflight(host)
    assert ("--set-default" in " ".join(changes.warnings)) == (command == "configure")
    # The old containerd is still there, and must not bring the old format back.
    if not has_rebooted:
        host.write(MERGED, KUBEADM)
    host.configure()
    assert passes_preflight(host)


def test_under_containerd_2_the_handler_is_rewritten_and_stays_the_default(host):
    configured_by_0_1_0(host, FOR_HANDLER)
    upgrade_k0s(host, has_started=True)

    assert host.configure().warnings == []

    assert passes_preflight(host)
    fact, problems = host.examine()
    assert fact.endswith("CDI on, handlers nvidia, runc")
    assert not problems.keys() & {OUTDATED, "runtime.drift"}
    assert not host.configure().changed
    host.revert()
    assert not host.path(DROP_IN).parent.exists()


@pytest.mark.parametrize(
    ("text", "command"), [(FOR_CDI, "configure"), (FOR_HANDLER, "revert")], ids=["cdi", "handler"]
)
def test_under_containerd_2_an_old_drop_in_can_be_removed(host, text, command):
    configured_by_0_1_0(host, text)
    upgrade_k0s(host, has_started=True)

    getattr(host, command)()

    assert not host.path(DROP_IN).exists()


def test_what_someone_else_has_put_into_our_drop_in_is_kept_and_pointed_out(host):
    configured_by_0_1_0(host, FOR_CDI)
    host.write(DROP_IN, FOR_CDI + '  sandbox_image = "own"\n')
    upgrade_k0s(host, has_started=False)

    warnings = host.configure().warnings

    assert read_toml(host.read(DROP_IN))["plugins"] == {
        "io.containerd.grpc.v1.cri": {"sandbox_image": "own"}
    }
    assert "gpunode did not write its settings" in warnings[-1]


def test_a_handler_is_not_removed_while_pods_use_it(host, monkeypatch):
    configured_by_0_1_0(host, FOR_HANDLER)
    upgrade_k0s(host, has_started=False)
    monkeypatch.setattr(
        "gpunode.runtime.revert.pods_using", lambda _root, _socket, names: [*names] and ["ml/a"]
    )

    with pytest.raises(GpunodeError, match="ml/a"):
        host.configure()

    assert host.read(DROP_IN) == FOR_HANDLER
