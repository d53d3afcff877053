"""Which addresses the exporter answers, and what it keeps about the others."""

import asyncio
import json
import logging

import pytest

from gpunode.config.settings import load_config
from gpunode.daemon.control.views import describe_status
from gpunode.exporter.allow_list import KEEP_SECONDS, MAX_CLIENTS, AllowList
from gpunode.model import Snapshot, Status
from gpunode.util.errors import GpunodeError
from gpunode.util.networks import parse_address
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel
from gpunode.util.watchable import Watchable


@pytest.fixture
def load(scratch_host, root):
    def load(allow):
        scratch_host.write("/etc/gpunode/config.yaml", json.dumps({"metrics": {"allow": allow}}))
        return load_config(Root(root))

    return load


@pytest.fixture
def statuses():
    return StatusStore(Status(Snapshot()))


def served(allow_list, addresses):
    return [text for text in addresses.split() if allow_list.includes(parse_address(text))]


def test_only_the_internal_ranges_are_served_by_default(load, statuses, clock):
    allow_list = AllowList(Watchable(load([])), statuses, clock)
    inside = """127.0.0.1 127.9.9.9 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.1 169.254.1.1
        100.64.0.0 100.127.255.255 ::1 fc00::1 fdff::1 fe80::1%eth0 febf::1 ::ffff:10.0.0.1"""
    neighbours = "9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 100.63.255.255 100.128.0.0"
    private_to_python = "192.0.2.1 198.18.0.1 203.0.113.7 240.0.0.1 2001:db8::1 2001::1"
    embedded_ipv4 = "::ffff:203.0.113.7 ::10.0.0.1 2002:a00:1:: 64:ff9b::10.0.0.1 a00:1::"

    assert served(allow_list, inside) == inside.split()
    assert served(allow_list, f"{neighbours} {private_to_python} {embedded_ipv4}") == []


@pytest.mark.parametrize(
    ("allow", "expected"),
    [
        (["203.0.113.7"], "203.0.113.7 ::ffff:203.0.113.7"),
        ("198.51.100.0/24, 2001:DB8::/48", "198.51.100.9 2001:db8::1"),
        (["::ffff:198.51.100.0/120"], "198.51.100.9"),
        (["0.0.0.0/0"], "203.0.113.7 ::ffff:203.0.113.7 198.51.100.9"),
        (["::/0"], "2001:db8::1"),
    ],
)
def test_allow_adds_to_the_default(load, statuses, clock, allow, expected):
    allow_list = AllowList(Watchable(load(allow)), statuses, clock)

    found = served(allow_list, "10.0.0.1 203.0.113.7 ::ffff:203.0.113.7 198.51.100.9 2001:db8::1")

    assert found == ["10.0.0.1", *expected.split()]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("prometheus.example.org", "write it like '203.0.113.7'"),
        ("203.0.113.7:9090", "write it like"),
        ("203.0.113.256", "not an IP address"),
        ("203.0.113.010", "not an IP address"),
        ("203.0.113.0/33", "not an IP address"),
        ("203.0.113.7/24", "write 203.0.113.7 alone, or the range 203.0.113.0/24"),
        ("0.0.0.0", "write 0.0.0.0/0"),
    ],
)
def test_a_bad_entry_is_named(load, entry, cause):
    with pytest.raises(GpunodeError, match=r"config\.yaml.* metrics\.allow") as refusal:
        load(["192.0.2.1", entry])

    assert entry in str(refusal.value)
    assert cause in str(refusal.value)


def test_the_playbooks_list_is_added_and_damage_to_it_is_only_a_warning(load, scratch_host):
    scratch_host.write("/etc/gpunode/cluster-networks", "# A comment\r\n198.51.100.0/24\r\n\r\n")
    assert load(["192.0.2.1"]).metrics.allow == ("192.0.2.1/32", "198.51.100.0/24")

    scratch_host.write("/etc/gpunode/cluster-networks", "198.51.\n")
    config = load(["192.0.2.1"])

    assert config.metrics.allow == ("192.0.2.1/32",)
    assert "cluster-networks: ignored" in config.warnings[0]


async def test_many_refused_clients_give_one_note_and_a_bounded_list_that_expires(
    load, statuses, clock, caplog
):
    allow_list = AllowList(Watchable(load([])), statuses, clock)
    review = asyncio.create_task(allow_list.review_refusals())
    state, problems = describe_status(statuses.value)["state"], set()

    with caplog.at_level(logging.INFO):
        for number in range(2000):
            allow_list.record_refusal(parse_address(f"2001:db8::{number:x}"))
            problems.add(statuses.value.problems)

    report = describe_status(statuses.value)
    assert (report["state"], len(problems), len(caplog.records)) == (state, 1, 1)
    assert len(report["metrics"]["refused"]) == MAX_CLIENTS
    assert report["metrics"]["refused"][0]["address"] == "2001:db8::7cf"
    await clock.advance(KEEP_SECONDS - 5)
    assert statuses.value.problems
    await clock.advance(10)
    assert (statuses.value.refused_clients, statuses.value.problems) == ((), ())
    await cancel(review)
