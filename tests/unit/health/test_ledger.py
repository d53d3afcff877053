"""How the ledger is saved and loaded, also when it is damaged or from another version."""

import json
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.health.ledger import Ledger
from gpunode.health.store import BATCH_INTERVAL, RETRY_INTERVAL, LedgerStore
from gpunode.host.boot import BOOT_ID
from gpunode.node.condition import condition_of
from gpunode.util.root import Root
from gpunode.util.state_file import MAX_BYTES
from helpers.clock import soon
from helpers.rig import Card, Rig

FORMAT_1 = Path(__file__).with_name("ledger-format-1.json")


def format_1():
    return {key: value for key, value in json.loads(FORMAT_1.read_text()).items() if key != "crc32"}


def with_checksum(document):
    return json.dumps(document | {"crc32": zlib.crc32(json.dumps(document).encode())})


def contains(whole, part):
    """Returns whether `whole` has all of `part`. It may have other keys too."""
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def revision(rig):
    return json.loads(rig.store.copy.read_text())["revision"]


async def test_a_fault_is_stored_before_its_snapshot_is_published(rig):
    stored = []
    snapshots = rig.pipeline.snapshots
    publish = snapshots.set
    snapshots.set = lambda new: (stored.append(LedgerStore(rig.root).peek()), publish(new))

    await rig.xid(rig.cards[0], 48, channels=["nvml"])

    assert stored[0].records[0].faults[0].code == "xid.48"


async def test_repeats_are_batched_and_nothing_is_written_while_idle(rig):
    await rig.xid(rig.cards[0], 48)
    await rig.poll(4)
    before = revision(rig)
    await rig.poll(20)
    assert revision(rig) == before

    for _ in range(10 * BATCH_INTERVAL):
        await rig.xid(rig.cards[0], 48)
        await rig.clock.advance(0.25)
    assert 0 < revision(rig) - before <= 3


async def test_counts_that_a_kill_lost_are_restored_from_the_log(rig):
    await rig.xid(rig.cards[0], 13)
    await rig.poll(4)
    await rig.xid(rig.cards[0], 13)
    await rig.restart()
    await rig.poll()

    assert rig.gpu(rig.cards[0]).event_counts == {"xid.13": 2}


async def test_a_fault_while_the_agent_was_down_is_in_the_very_first_list(rig):
    await rig.kill()
    await rig.xid(rig.cards[3], 79)
    await rig.start()

    assert list(rig.lists[0].values()) == [True, True, True, False]


async def test_a_boot_id_that_cannot_be_read_proves_no_reboot(rig):
    await rig.xid(rig.cards[0], 48, channels=["nvml"])
    rig.root.path(BOOT_ID).unlink()
    await rig.restart()
    await rig.reboot()

    assert rig.withdrawn == {0: "xid.48"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "\0" * len(text),
        lambda text: "{}",
        lambda text: '{"format": 1, "revision": 9}',
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"entries": [', '"entries": [5, ', 1),
        lambda text: text.replace('"entries"', '"entrees"'),
        lambda text: text.replace("xid.48", "xid.49"),
        lambda text: text.replace('"boot_seen_at": 0', '"boot_seen_at": NaN'),
        lambda text: "[" * 100_000,
        lambda text: text + " " * MAX_BYTES,
    ],
)
async def test_a_damaged_ledger_is_set_aside_reported_and_rebuilt(rig, damage):
    await rig.xid(rig.cards[0], 48)
    rig.cards[1].reads(remap_failed=True)
    rig.cards[2].reads(uncorrected_ecc_errors=2)
    await soon(rig.pipeline.save())
    await rig.kill()
    damaged = damage(rig.store.path.read_text())
    rig.store.path.write_text(damaged)
    rig.store.copy.unlink()

    await rig.start()

    assert list(rig.lists[0].values()) == [False, False, False, True]
    assert rig.history[0] == ("warning", "ledger.damaged")
    await rig.reboot()
    assert "ledger.damaged" in rig.problems
    set_aside = rig.root.path("/var/lib/gpunode/health.json.damaged")
    assert set_aside.read_text() == damaged
    set_aside.unlink()
    await rig.clock.advance(BATCH_INTERVAL)
    assert "ledger.damaged" not in rig.problems


async def test_the_node_condition_is_unknown_while_a_damaged_ledger_exists(rig):
    await rig.shut_down()
    rig.store.path.write_text("{")
    await rig.start()
    condition = condition_of(rig.snapshot)
    assert (condition.status, condition.reason) == ("Unknown", "LedgerDamaged")

    rig.root.path("/var/lib/gpunode/health.json.damaged").unlink()
    await rig.poll(3)
    assert condition_of(rig.snapshot).status == "False"


@pytest.mark.parametrize(("lost", "is_reported"), [(400, False), (700, True)])
async def test_messages_that_the_kernel_dropped_unread_are_reported(rig, lost, is_reported):
    for number in range(800):
        if number == 600:
            await rig.poll(3)
            await rig.kill()
        await rig.log_kernel_message("eth0: link up")
    rig.log.messages.set(rig.log.messages.value[lost:])
    await rig.start()
    await rig.poll()

    assert rig.history == [("event", "log.overrun")] * is_reported


async def test_with_a_full_disk_faults_still_withdraw_and_survive_a_restart(rig):
    rig.disk_is_full = True
    await rig.xid(rig.cards[0], 48, channels=["nvml"])
    assert "a reboot would undo this" in (await rig.ask("quarantine", rig.cards[1]))["warnings"][0]
    await rig.restart()
    await soon(rig.statuses.until(lambda _: "ledger.unwritable" in rig.problems))
    assert list(rig.lists[0].values()) == [False, False, True, True]

    rig.disk_is_full = False
    await rig.clock.advance(RETRY_INTERVAL)
    await soon(rig.statuses.until(lambda _: "ledger.unwritable" not in rig.problems))
    await rig.reboot()
    assert rig.withdrawn == {1: "gpu.quarantined"}


async def test_the_temporary_file_of_an_interrupted_write_is_removed(rig):
    await soon(rig.pipeline.save())
    leftover = rig.store.path.with_name(".health.json.x1y2")
    leftover.touch()
    await rig.restart()
    assert not leftover.exists()


def test_format_1_is_loaded_and_saved_without_loss(root):
    store = LedgerStore(Root(root))
    store.write(FORMAT_1.read_text())
    original = format_1()

    written = json.loads(store.encode(store.open()))

    assert contains(written | {"revision": original["revision"]}, original)
    assert store.damage() is None


async def test_a_later_versions_keys_are_tolerated_and_its_faults_honoured(root):
    document = format_1()
    record = document["records"][0]
    record["entries"][0] |= {"code": "future.fault", "novelty": 1}
    rig = Rig(root, count=0)
    rig.cards = [Card(0, record["id"])]
    LedgerStore(rig.root).write(with_checksum(document | {"novelty": []}))

    await rig.start()

    assert rig.gpu(rig.cards[0]).fault.id == "future.fault"
    assert "ledger.damaged" not in rig.problems
    await rig.kill()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(st.data())
def test_any_one_changed_value_gives_a_ledger_or_a_report(tmp_path_factory, data):
    document = parent = format_1()
    while True:
        key = data.draw(
            st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
        )
        if not (
            parent[key] and isinstance(parent[key], dict | list) and data.draw(st.integers(0, 4))
        ):
            break
        parent = parent[key]
    parent[key] = data.draw(JSON)
    store = LedgerStore(Root(tmp_path_factory.mktemp("ledger")))
    store.write_copy(with_checksum(document))

    ledger = store.open()

    assert (ledger == Ledger()) is (store.damage() is not None)
    assert json.loads(store.encode(ledger))


async def rewrite(rig, change):
    """Restarts the agent on a ledger that a later version has changed."""
    await soon(rig.pipeline.save())
    await rig.kill()
    document = json.loads(rig.store.path.read_text())
    del document["crc32"]
    change(document)
    for path in (rig.store.path, rig.store.copy):
        path.write_text(with_checksum(document))
    await rig.start()


@pytest.mark.parametrize(
    "change",
    [
        lambda ledger: ledger["history"][0].update(kind="repaired"),
        lambda ledger: ledger["history"][0].update(blame="rack", action="reseat"),
        lambda ledger: ledger["history"].append({"kind": {"test": "burn-in"}, "number": 2}),
        lambda ledger: ledger["records"][0]["entries"][0].update(action="reseat"),
        lambda ledger: ledger["records"][0]["entries"][0].update(withdrawal="until-tested"),
        lambda ledger: ledger["records"][0].update(outages=[{"at": 5}], makeup="sliced"),
        lambda ledger: ledger["records"].append({"vendor": "intel", "id": "0"}),
        lambda ledger: ledger.update(bytes_read=2**64, nanoseconds=1.8e18),
    ],
)
async def test_what_a_later_version_wrote_never_loses_a_quarantine(rig, change):
    await rig.ask("quarantine", rig.cards[0])
    await rewrite(rig, change)

    assert rig.problems == ["gpu.quarantined"]
    await rig.ask("release", rig.cards[0])
    assert rig.withdrawn == {}


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ({"code": "test.failed", "action": "reseat", "withdrawal": "until-tested"}, "test.failed"),
        ({"code": "test.failed", "polled": True, "fix": "Reseat it."}, "test.failed"),
        ({"code": "xid.999", "instance": "1/0", "since": "yesterday"}, "xid.999"),
        (["test", "failed"], "gpu.unknown_fault"),
    ],
)
async def test_a_fault_of_an_unknown_kind_stays_until_it_is_released(rig, fault, code):
    await rewrite(rig, lambda ledger: ledger["records"][0]["entries"].append(fault))
    rig.nvml_fails = True
    await rig.poll()
    rig.nvml_fails = False
    await rig.reboot()
    await rig.poll(10)

    assert rig.withdrawn == {0: code}
    await rig.ask("release", rig.cards[0])
    assert rig.problems == []


async def test_a_warning_with_an_unknown_action_withdraws_nothing(rig):
    fault = {"code": "fan.slow", "action": "reseat", "withdrawal": "never"}
    await rewrite(rig, lambda ledger: ledger["records"][0]["entries"].append(fault))

    assert (rig.withdrawn, "ledger.damaged" in rig.problems) == ({}, False)
