"""Everything that the first release stored opens, whole, in this one.

Dataclass fields and enum values are the file formats, and most readers ignore unknown keys, so a
renamed field loses data without any error. These tests load files written by the first release's
own code, save them again, and compare the contents. Paths and keys are spelt out on purpose.
"""

import asyncio
import json
import shutil
import sys

import pytest
import yaml

from gpunode.cli.machine import open_machine
from gpunode.config.settings import load_config
from gpunode.health.store import LedgerStore
from gpunode.host.originals import Originals
from gpunode.model import Gpu, Snapshot, Status
from gpunode.resources.store import ResourceStore
from gpunode.runtime.discovery import RuntimeOverrides
from gpunode.runtime.journal import load_journal, save_journal
from gpunode.sim.faults import ReadingOverride, store_faults
from gpunode.sim.host import SimulatedHost
from gpunode.sim.profile import dump_profile, find_profile, load_profile
from gpunode.util.clock import Clock
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.vendors.nvidia.mig.store import load, save
from gpunode.vendors.nvidia.mps import NvidiaMps
from gpunode.vendors.nvidia.vgpu import traits
from helpers.agent import COMMAND, ENVIRONMENT
from helpers.runtime_host import CONFIG, KUBEADM, host
from lab.package import FIRST_RELEASE
from lab.support import PROJECT, run, wait_for

pytestmark = pytest.mark.slow
__all__ = ["host"]

LEDGER_FILES = ("var/lib/gpunode/health.json", "run/gpunode/health.json")
# A running agent changes these keys of the ledger as it polls, restarts or hears from kubelet.
TRANSIENT_KEYS = {"clean_since", "heard", "excused", "bad_polls", "in_service", "pods"}


@pytest.fixture(scope="module")
def old_environment(tmp_path_factory):
    """The environment in which Python imports the first release."""
    directory = tmp_path_factory.mktemp("source")
    run("git", "-C", PROJECT, "archive", "--output", directory / "a.tar", FIRST_RELEASE, "agent")
    run("tar", "-xf", "a.tar", cwd=directory)
    return ENVIRONMENT | {"PYTHONPATH": str(directory / "agent")}


@pytest.fixture(scope="module")
def old_state(old_environment, tmp_path_factory):
    directory = tmp_path_factory.mktemp("state")
    script = PROJECT / "tests/helpers/write_state_17aa4df.py"
    run(sys.executable, script, directory, env=old_environment)
    return directory


@pytest.fixture
def upgraded(old_state, root):
    """A scratch host with the files that the first release left."""
    shutil.copytree(old_state / "host", root, dirs_exist_ok=True)
    return Root(root)


def differences(old, new, place=""):
    """Yields each value of `old` that `new` has lost or changed. `new` may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is lost"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    elif old != new:
        yield f"{place} was {old!r}, and is {new!r}"


def assert_kept(old, new):
    assert old
    assert list(differences(old, new)) == []


def read_json(path):
    return json.loads(path.read_text())


def take_json(path):
    """Returns a file's content and deletes it, so that only a new save can bring it back."""
    content = read_json(path)
    path.unlink()
    return content


@pytest.mark.parametrize(("kept", "deleted"), [LEDGER_FILES, LEDGER_FILES[::-1]])
def test_either_copy_of_the_ledger_is_kept_whole(upgraded, root, kept, deleted):
    old = take_json(root / deleted)
    assert read_json(root / kept) == old
    files = LedgerStore(upgraded)

    new = json.loads(files.encode(files.open()))

    assert not files.found_damage
    assert_kept(old | {"revision": old["revision"] + 1, "crc32": new["crc32"]}, new)


async def test_offers_json_is_kept_whole(upgraded, root):
    board, saved = StatusStore(Status(Snapshot())), root / "saved.json"
    loaded = ResourceStore(
        open_machine(upgraded, load_config(upgraded, None)).advertised_file, board, Clock()
    )
    writer = ResourceStore(saved, board, Clock())
    writer.set(loaded.value)
    assert not board.value.problems_by_task

    task = asyncio.create_task(writer.keep_written())
    try:
        await asyncio.to_thread(wait_for, "the file to be saved", saved.exists, 10)
    finally:
        task.cancel()

    assert_kept(read_json(root / "var/lib/gpunode/offers.json"), read_json(saved))


@pytest.mark.parametrize("owner", ["kernel", "runtime"])
def test_the_saved_originals_are_kept_whole(upgraded, root, owner):
    path = root / f"var/lib/gpunode/{owner}-originals.json"
    originals = Originals(upgraded, owner)
    old = take_json(path)
    for name, original in list(originals.files.items()):
        originals.remember(name, original)
    assert_kept(old, read_json(path))


def test_kernel_revert_restores_the_original_files(upgraded, root, agent):
    done = agent.cli("kernel", "revert")
    assert done.returncode == 0, done.stderr
    original = b"# J\xfcrgen's\r\nfs.inotify.max_user_watches = 8192\n"
    assert (root / "etc/sysctl.d/90-gpunode.conf").read_bytes() == original
    assert not (root / "etc/modules-load.d").exists()


def test_the_runtime_journal_is_kept_whole(upgraded, root):
    path = root / "run/gpunode-runtime-restart.json"
    journal = load_journal(upgraded)
    old = take_json(path)
    save_journal(upgraded, journal)
    assert_kept(old, read_json(path))


def test_the_choice_of_runtime_is_kept_whole(upgraded, root):
    old = read_json(root / "var/lib/gpunode/runtime-choice.json")
    assert_kept(old, json.loads(RuntimeOverrides.load(upgraded).as_text()))


def test_mig_json_is_kept_whole(upgraded, root):
    path = root / "var/lib/gpunode/mig.json"
    targets = load(upgraded)
    old = take_json(path)
    save(upgraded, targets)
    assert_kept(old, read_json(path))
    assert list(map(str, targets.values())) == ["1 x 1c.3g.40gb, 1 x 2c.3g.40gb", "MIG off"]


def test_the_adopted_settings_still_apply(upgraded, root, agent):
    old = yaml.safe_load((root / "etc/gpunode/adopted.yaml").read_text())
    done = agent.cli("config", "check", "--json")
    assert_kept(old, json.loads(done.stdout)["config"])


def test_the_copy_of_a_pci_config_space_still_identifies_a_vgpu(upgraded):
    assert traits(upgraded, ["0000:18:00.0"]) == {"vgpu.present": "true"}


def test_a_running_mps_daemon_is_recognised_and_left_alone(upgraded, root):
    limits = root / "run/gpunode-pods/mps/GPU-a/limits"
    old, daemons = limits.read_text(), NvidiaMps(upgraded)
    assert daemons.started() == ["GPU-a"]
    # This host has no systemctl, so an attempt to start the daemon again would raise.
    daemons.keep_running(Gpu("GPU-a", 0, memory_bytes=80 << 30), 4)
    assert limits.read_text() == old


def test_the_faults_of_a_simulation_are_kept_whole(upgraded, root):
    store_faults(root / "saved.json", SimulatedHost(root).faults)
    old = read_json(root / "run/gpunode/simulation/faults.json")
    assert_kept(old, read_json(root / "saved.json"))


def test_shipped_and_captured_simulator_profiles_are_kept_whole(old_state):
    given = {path.stem: path for path in (old_state / "profiles/given").iterdir()}
    assert {"complete", "captured", "h100x8"} <= given.keys()
    for name, path in given.items():
        old = yaml.safe_load((old_state / "profiles/saved" / path.name).read_text())
        assert_kept({name: old}, {name: yaml.safe_load(dump_profile(load_profile(path)))})
    # A config may name any profile that was shipped.
    assert all(find_profile(name).exists() for name in given.keys() - {"complete", "captured"})


def test_the_new_agent_keeps_the_faults_and_devices_of_the_old_one(agent, kubelet, old_environment):
    """A real ledger also has fault codes, traits and baselines, whose names are stored as data."""
    settings = {"simulate": "a100-mig", "mig_strategy": "mixed"}
    ledger, offers = (
        agent.root / f"var/lib/gpunode/{name}-simulated-a100-mig.json"
        for name in ("health", "offers")
    )

    def without_transient_keys(values):
        return {key: value for key, value in values.items() if key not in TRANSIENT_KEYS}

    def fault_codes(status):
        return [sorted(verdict["id"] for verdict in gpu["verdicts"]) for gpu in status["gpus"]]

    kubelet.start()
    agent.start(environment=old_environment, **settings)
    agent.host.raise_xid(0, 48, instance=3, channels=["nvml"])
    agent.inject(readings=(ReadingOverride("remap_failed", True, gpu=1),))
    quarantine = ["--root", agent.root, "quarantine", "2", "--reason", "slow"]
    run(*COMMAND, *quarantine, env=old_environment)
    before = agent.wait_for("a fault on each GPU", lambda status: all(fault_codes(status)))
    wait_for("offers.json", offers.exists)
    agent.stop()
    old_ledger = json.loads(ledger.read_text(), object_hook=without_transient_keys)
    old_offers = read_json(offers)

    agent.start(**settings)
    after = agent.wait_for("the resources", lambda status: status["resources"])
    agent.stop()

    assert fault_codes(after) == fault_codes(before)
    assert [gpu["fault"] for gpu in after["gpus"]] == [
        "xid.48",
        "memory.remap_failed",
        "gpu.quarantined",
    ]
    assert_kept([gpu["slices"] for gpu in before["gpus"]], [gpu["slices"] for gpu in after["gpus"]])
    assert_kept(old_offers, read_json(offers))
    new_ledger = read_json(ledger)
    assert_kept(old_ledger["records"], new_ledger["records"])
    assert_kept(old_ledger["history"], new_ledger["history"])


def test_a_runtime_change_that_the_old_release_left_pending_is_rolled_back(host, old_environment):
    original = host.install("1.7", KUBEADM).boot().files()
    configure = ["--root", host.directory, "runtime", "configure", "--no-restart"]
    run(*COMMAND, *configure, env=old_environment, check=False)
    assert "nvidia" in host.read()
    # From here on, containerd fails to start for as long as its config has the change.
    failure = f'if grep -qs nvidia "$root{CONFIG}"; then echo --no-such-flag; fi'
    host.write("/systemd/before-start", f'{failure} >"$state/arguments"')

    done = host.cli("configure")

    assert (done.returncode, "rolled back" in done.stderr) == (2, True)
    assert host.files() == original
