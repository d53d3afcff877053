"""An upgrade from the first release, which accepted a configuration that this one refuses."""

import shlex
import stat

import pytest
import yaml

from helpers.agent import COMMAND, ENVIRONMENT, SETTINGS
from lab.package import FIRST_RELEASE
from lab.support import PROJECT, run, wait_for

pytestmark = pytest.mark.slow
SAVED = "var/lib/gpunode/config-before-upgrade.json"
SHARING = {
    "pools": [{"gpus": ["0"], "resource": "gpu.shared", "replicas": 4}],
    "profiles": {"other": {"pools": [{"exclude": True}]}},
    "profile_fallbacks": ["empty"],
    "health": {"hold_seconds": 0, "rules": [{"code": "xid.109", "action": "none"}]},
    "metrics": SETTINGS["metrics"] | {"dcgm": {"counters_file": "/counters.csv"}},
}
GOOD = yaml.safe_dump(SETTINGS | SHARING)
IN_CP1252 = f"# J\N{LATIN SMALL LETTER U WITH DIAERESIS}rgen's GPUs\n{GOOD}".encode("cp1252")


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    run("git", "-C", PROJECT, "archive", "--output", directory / "a.tar", FIRST_RELEASE, "agent")
    run("tar", "-xf", "a.tar", cwd=directory)
    return directory / "agent"


@pytest.fixture
def script(agent, tmp_path):
    """Runs a maintainer script under the scratch root, with `gpunode` being the given source."""
    agent.configure()
    agent.config_file.write_bytes(IN_CP1252)
    (agent.root / "counters.csv").write_text("DCGM_FI_DEV_GPU_TEMP, gauge\n")
    (tmp_path / "gpunode").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    (tmp_path / "gpunode").chmod(0o755)

    def script(name, *arguments, source=PROJECT / "agent"):
        environment = ENVIRONMENT | {
            "PATH": f"{tmp_path}:{ENVIRONMENT['PATH']}",
            "PYTHONPATH": str(source),
            "DPKG_ROOT": str(agent.root),
            "GPUNODE_ROOT": str(agent.root),
            "GPUNODE_ALLOW_RELOAD": "1",
        }
        return run("sh", PROJECT / "packaging/debian" / name, *arguments, env=environment).stderr

    return script


def start_on_the_file_as_it_is(agent):
    agent.configure = lambda: None
    return agent.start()


def test_the_agent_advertises_as_before_and_says_why_until_the_file_is_corrected(
    agent, kubelet, script, first_release
):
    script("preinst", "upgrade", "0.1.0", source=first_release)
    said = script("postinst", "configure", "0.1.0")

    assert "config.yaml:1: this line is not valid UTF-8" in said
    assert "continues with the settings from before the upgrade" in said
    assert stat.S_IMODE((agent.root / SAVED).stat().st_mode) == 0o600

    kubelet.start()
    start_on_the_file_as_it_is(agent)
    kubelet.wait_for_healthy({"gpu": 7, "gpu.shared": 4})
    assert agent.wait_for_series("a scrape", bool).names("DCGM") == {"DCGM_FI_DEV_GPU_TEMP"}

    # Neither a further upgrade nor a reboot loses those settings.
    script("preinst", "upgrade", "0.2.0")
    agent.reboot()
    assert "defaults" not in agent.cli("prepare").stderr
    agent.start()
    kubelet.wait_for_healthy({"gpu": 7, "gpu.shared": 4})
    agent.ask("quarantine", gpus=["3"], reason="a problem that is listed first")
    status = agent.wait_for("the quarantine", lambda status: "quarantined" in status["summary"])
    assert "config.yaml:1: this line is not valid UTF-8" in status["summary"]
    assert agent.cli("config", "check").returncode == 2
    findings = agent.cli("doctor", "--json").stdout
    assert ("config.rejected" in findings, "config.invalid" in findings) == (True, False)

    agent.config_file.write_text(GOOD)
    assert agent.ask("reload") == {"changed": [], "restart_needed": False}
    assert "config.rejected" not in [problem["id"] for problem in agent.status()["problems"]]
    wait_for("the saved settings to go", lambda: not (agent.root / SAVED).exists())


def test_an_upgrade_with_a_good_file_says_nothing_and_keeps_nothing(agent, script, first_release):
    agent.config_file.write_text(GOOD)

    said = script("preinst", "upgrade", "0.1.0", source=first_release)
    said += script("postinst", "configure", "0.1.0")

    assert (said, list((agent.root / SAVED).parent.iterdir())) == ("", [])


def test_a_file_that_both_versions_refuse_fails_the_agent_and_not_dpkg(
    agent, script, first_release
):
    agent.config_file.write_text("simulat: t4\n")

    script("preinst", "upgrade", "0.1.0", source=first_release)
    said = script("postinst", "configure", "0.1.0")

    assert "did you mean simulate?" in said
    assert "The agent cannot start" in said
    assert list((agent.root / SAVED).parent.iterdir()) == []


@pytest.mark.parametrize("saved", ["", "[]", '{"config": null}', '{"config": {"pools": 3}}'])
def test_damaged_saved_settings_leave_the_files_own_error(agent, scratch_host, saved):
    scratch_host.write("/etc/gpunode/config.yaml", "simulat: t4\n")
    scratch_host.write(f"/{SAVED}", saved)

    done = agent.cli("run")

    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "did you mean simulate?" in done.stderr
