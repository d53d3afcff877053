"""Edits of containerd's files, verified by the real 1.6, 1.7 and 2.x. No daemon runs here."""

import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpunode.util.errors import GpunodeError
from helpers.runtime_host import (
    CONFIG,
    DOCKER,
    DROP_IN,
    KUBEADM,
    TOOLKIT,
    V2,
    V3,
    host,
    read_toml,
    runtime_table,
)
from lab.containerd import SUITES

pytestmark = pytest.mark.slow
__all__ = ["host"]

every_series = pytest.mark.parametrize("series", SUITES)
SAMPLES = Path(os.environ.get("GPUNODE_SAMPLES", "/nonexistent"), "containerd")
NO_SAMPLES = pytest.param(None, marks=pytest.mark.skip("GPUNODE_SAMPLES is not set"))


def set_values(tree, above=()):
    """Returns the values of a tree that are not false, zero or empty, by key."""
    values = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            values |= set_values(value, (*above, name))
        elif value:
            values[(*above, name)] = value
    return values


def assert_gpu_ready(host, series):
    cri = host.cri()
    handlers = cri["containerd"]["runtimes"]
    default = handlers[cri["containerd"]["default_runtime_name"]]
    assert cri.get("enable_cdi") is (None if series == "1.6" else True)
    assert handlers["nvidia"]["options"]["BinaryName"].endswith("nvidia-container-runtime")
    assert handlers["nvidia"]["runtime_type"] == default["runtime_type"] != ""
    return handlers["nvidia"], default


def assert_only_ours_changed(before, after):
    # 1.x lists its imports in another order each time.
    before, after = (set_values(dump | {"imports": []}) for dump in (before, after))
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert {key for key in changed if not {"enable_cdi", "nvidia"} & set(key)} == set()


def assert_idempotent_and_revertible(host, original):
    assert not host.configure().changed
    host.revert()
    assert host.files() == original


def assert_refused(host, reason, **options):
    files = host.files()
    with pytest.raises(GpunodeError, match=reason):
        host.configure(**options)
    assert host.files() == files


@every_series
@pytest.mark.parametrize(
    "sample", sorted(SAMPLES.glob("*.toml")) or [NO_SAMPLES], ids=lambda path: path and path.stem
)
def test_real_configurations_are_edited_and_reverted(host, series, sample):
    text = sample.read_text()
    original = host.install(series, text).files()
    program_reads = 2 if series != "2" else host.dump("/none")["version"]
    if read_toml(text).get("version", 1) > program_reads:
        return assert_refused(host, "version")
    if "${RUNTIME}" in text:
        return assert_refused(host, "RUNTIME")

    before = host.dump()
    host.configure()
    ours, default = assert_gpu_ready(host, series)
    assert ours["base_runtime_spec"] == default["base_runtime_spec"]
    if "nvidia" not in text:
        assert ours["options"]["SystemdCgroup"] == default["options"]["SystemdCgroup"]
    if not before["disabled_plugins"]:
        assert_only_ours_changed(before, host.dump())
    remaining = iter(host.read().splitlines())
    kept = [
        line
        for line in text.splitlines()
        if not re.match(r"\s*(enable_cdi|disabled_plugins)", line)
    ]
    assert all(line in remaining for line in kept)
    return assert_idempotent_and_revertible(host, original)


@every_series
@pytest.mark.parametrize("text", [None, DOCKER], ids=["missing", "docker"])
def test_a_host_with_no_cri_settings_keeps_its_runc(host, series, text):
    original = host.install(series, text).files()
    host.configure()
    assert_gpu_ready(host, series)
    assert list(host.handlers()) == ["nvidia", "runc"]
    assert host.dump()["disabled_plugins"] == []
    assert read_toml(host.read())["version"] == (3 if series == "2" else 2)
    assert_idempotent_and_revertible(host, original)


@every_series
def test_version_1_stays_version_1(host, series):
    host.install(series, '[plugins.cri]\nsandbox_image = "mine"\n')
    before = host.dump()
    host.configure()
    assert_gpu_ready(host, series)
    assert_only_ours_changed(before, host.dump())
    assert "version" not in read_toml(host.read())


RUNC = 'runtime_type = "io.containerd.runc.v2", options = { SystemdCgroup = true }'
STYLES = [
    KUBEADM,
    f"version = 2\n[{V2}]\ncontainerd = {{ runtimes = {{ runc = {{ {RUNC} }} }} }}\n",
    f"version = 2\n{V2} = {{ containerd.runtimes.runc = {{ {RUNC} }} }}\n",
    f"version = 2\n[{V2}.containerd.runtimes]\nrunc = {{ {RUNC} }}\n",
    f'version = 2\n{V2}.containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"\n'
    f"{V2}.containerd.runtimes.runc.options.SystemdCgroup = true\n",
]
EXTRAS = [
    "# caf\u00e9\n",
    "[debug]\nlevel = 'info'\n",
    "[plugins.'io.containerd.x.v1.y']\nz = [\n1,\n]\n",
]


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    series=st.sampled_from(list(SUITES)),
    style=st.sampled_from(STYLES),
    extras=st.lists(st.sampled_from(EXTRAS), unique=True),
    newline=st.sampled_from(["\n", "\r\n"]),
    set_default=st.booleans(),
)
def test_any_toml_style_is_edited_and_reverted(host, series, style, extras, newline, set_default):
    text = (style + "".join(extras)).rstrip().replace("\n", newline)
    original = host.install(series, text).files()
    host.configure(set_default)
    assert assert_gpu_ready(host, series)[0]["options"]["SystemdCgroup"] is True
    assert read_toml(host.read())["version"] == 2
    assert host.read().count("\n") == host.read().count(newline)
    host.revert()
    assert host.files() == original


def test_bytes_that_only_1_x_accepts_are_kept(host):
    text = f"\ufeff{KUBEADM}# caf\udce9\n"
    assert_refused(host.install("2", text), "without a byte order mark")
    original = host.install("1.7").files()
    host.configure()
    assert_gpu_ready(host, "1.7")
    assert host.read().startswith(text)
    assert_idempotent_and_revertible(host, original)


@pytest.mark.parametrize("series", ["1.7", "2"])
def test_cri_settings_in_an_import_are_edited(host, series):
    host.install(series, 'version = 2\nimports = ["conf.d/*.toml"]\n')
    host.write("/etc/containerd/conf.d/10-cri.toml", f"{KUBEADM}[{V2}]\nenable_cdi = false\n")
    host.write("/etc/containerd/conf.d/20-debug.toml", "version = 2\n[debug]\nlevel = 'warn'\n")
    original, before = host.files(), host.dump()
    host.configure()
    assert assert_gpu_ready(host, series)[0]["options"]["SystemdCgroup"] is True
    assert_only_ours_changed(before, host.dump())
    assert_idempotent_and_revertible(host, original)


def test_1_6_does_not_look_for_a_relative_pattern_beside_the_file(host):
    host.install("1.6", 'version = 2\nimports = ["conf.d/*.toml"]\n')
    host.write(DROP_IN, KUBEADM)
    assert [file.path for file in host.configure().files] == [CONFIG]
    assert_gpu_ready(host, "1.6")


def test_a_newer_import_that_cancels_the_main_file_gets_the_edit(host):
    host.install("2", KUBEADM.replace("\n", '\nimports = ["conf.d/*.toml"]\n', 1))
    if host.dump()["version"] > 3:
        pytest.skip("from 2.3, containerd itself refuses an import newer than the main file")
    host.write(DROP_IN, "version = 3\n" + runtime_table(V3, "runc"))
    host.configure()
    assert assert_gpu_ready(host, "2")[0]["options"]["SystemdCgroup"] is True


def test_what_nvidia_ctk_wrote_is_kept(host):
    host.install("1.7", KUBEADM.replace("\n", '\nimports = ["/etc/containerd/conf.d/*.toml"]\n', 1))
    theirs = KUBEADM + runtime_table(V2, "nvidia", "/opt/toolkit/nvidia-container-runtime")
    host.write(DROP_IN, theirs)
    assert [file.path for file in host.configure().files] == [DROP_IN]
    assert host.read(DROP_IN).startswith(theirs)
    assert host.cri(DROP_IN)["enable_cdi"] is True
    assert_refused(
        host, "/opt/toolkit/nvidia-container-runtime, which is missing", set_default=True
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("version = 2\n[plugins\n", r"rejects /etc/containerd/config.toml: .*\(2, "),
        ('version = 2\nimports = ["/etc/gone.toml"]\n', "/etc/gone.toml, which does not exist"),
        (f'version = 2\n[{V2}.containerd]\ndefault_runtime_name = "x"\n', "'x' is not defined"),
        (KUBEADM.replace("runc.v2", "kata.v2"), "is made as a copy of the default one"),
        (
            'version = 2\n[proxy_plugins.a]\ntype = "x"\n',
            r"type=x panic: plugin: no type\. Nothing",
        ),
        ("#" * 600_000, "larger than the limit"),
    ],
    ids=["syntax", "import", "default", "sandbox", "panic", "size"],
)
def test_a_file_that_cannot_be_edited_safely_is_left_alone(host, text, reason):
    assert_refused(host.install("1.7", text), reason)


def test_an_edit_with_a_side_effect_is_refused(host):
    """This stand-in for a later containerd changes the sandbox image along with CDI."""
    host.install("1.7", KUBEADM, program="/opt/containerd")
    host.script(
        "/usr/bin/containerd",
        f'{host.program} "$@" | if grep -qs enable_cdi -- "$2"; then sed s/pause/x/; else cat; fi',
    )
    assert_refused(host, "would also change .*sandbox_image")


def test_a_symlink_is_written_through_and_the_mode_kept(host):
    host.install("1.7").write("/etc/site/containerd.toml", KUBEADM)
    host.path("/etc/site/containerd.toml").chmod(0o600)
    host.path("/etc/containerd").mkdir()
    host.path(CONFIG).symlink_to("../site/containerd.toml")
    host.configure()
    assert_gpu_ready(host, "1.7")
    assert host.path(CONFIG).is_symlink()
    assert host.path(CONFIG).stat().st_mode & 0o777 == 0o600


def test_an_edit_that_someone_makes_meanwhile_is_not_overwritten(host):
    host.install("1.7", KUBEADM).path("/run/systemd/system").mkdir(parents=True)
    host.script("/usr/bin/systemctl", f"echo '# Theirs.' >{host.path(CONFIG)}")
    with pytest.raises(GpunodeError, match="someone else has just changed"):
        host.configure()
    assert (host.read(), host.path("/var/lib/gpunode").exists()) == ("# Theirs.\n", False)


def test_a_symlink_out_of_an_image_is_not_followed(host, tmp_path):
    (tmp_path / "outside.toml").write_text(KUBEADM)
    host.install("1.7").path("/etc/containerd").mkdir()
    host.path(CONFIG).symlink_to(tmp_path / "outside.toml")
    assert_refused(host, "leads out of")


def test_the_handler_follows_the_one_it_was_copied_from(host):
    host.install("1.7", KUBEADM).configure(set_default=True)
    host.write(CONFIG, host.read().replace("SystemdCgroup = true", "SystemdCgroup = false", 1))
    host.configure()
    assert host.handlers()["nvidia"]["options"]["SystemdCgroup"] is False
    assert host.cri()["containerd"]["default_runtime_name"] == "nvidia"
    host.revert()
    assert host.read() == KUBEADM.replace("true", "false")


def test_the_unit_says_which_file_and_program(host):
    host.install("1.7", KUBEADM, program="/opt/bin/containerd").write("/etc/k8s.toml", KUBEADM)
    host.write("/lib/systemd/system/containerd.service", "ExecStart=/usr/bin/containerd\n")
    host.write(
        "/etc/systemd/system/containerd.service.d/site.conf",
        "[Service]\nExecStart=\nExecStart=/opt/bin/containerd \\\n  --config /etc/k8s.toml\n",
    )
    assert [file.path for file in host.configure().files] == ["/etc/k8s.toml"]


def test_the_command_plans_configures_and_reverts_another_file(host):
    absent = host.cli("configure")
    assert (absent.returncode, "Neither containerd" in absent.stdout) == (0, True)

    host.install("1.7").write("/etc/other.toml", KUBEADM)
    original = host.files()
    planned = json.loads(
        host.cli("configure", "--config=/etc/other.toml", "--dry-run", "--json").stdout
    )
    assert "+enable_cdi = true" in planned["files"][0]["diff"].replace("+  ", "+")
    assert (planned["changed"], planned["actions"], host.files()) == (True, [], original)

    assert host.cli("configure", "--config=/etc/other.toml").returncode == 0
    assert "nvidia" in host.handlers("/etc/other.toml")
    assert not host.configure().changed
    assert host.cli("revert").returncode == 0
    assert host.files() == original


def test_without_the_toolkit_only_cdi_is_enabled(host):
    host.install("1.7", KUBEADM).path(TOOLKIT).unlink()
    changes = host.configure(set_default=True)
    assert "cannot be the default" in changes.warnings[0]
    assert (host.cri()["enable_cdi"], list(host.handlers())) == (True, ["runc"])
