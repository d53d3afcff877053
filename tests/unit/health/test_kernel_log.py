"""The formats of NVIDIA's kernel messages, and text that must not be mistaken for one."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpunode.host import kmsg
from gpunode.vendors.nvidia.fabric_manager import FabricManager
from gpunode.vendors.nvidia.log import parse_events

A = "0000:3b:00.0"


def events_in(record):
    message = kmsg.parse(record.encode())
    return [(event.code, event.gpu) for event in parse_events(message.text)] if message else []


LINK_DOWN = (
    "NVRM: Xid (PCI:0000:3b:00): 149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 04 "
    "({:#010x} {:#010x} 0x00000000 0x00000000 0x00000000 0x00000000)"
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NVRM: Xid (0000:3b:00): 13, Graphics Exception", [("xid.13", A)]),
        (
            "NVRM: Xid (PCI:0000:3B:00): 79, pid='<unknown>', name=<unknown>, fallen off the bus",
            [("xid.79", A)],
        ),
        (
            "NVRM: Xid (PCI:0018:01:00 GPU-I:05 GPU-CI:00): 94, pid=5, Contained",
            [("xid.94", "0018:01:00.0")],
        ),
        (
            "NVRM: Xid (PCI:0000:3b:00): 45, pid=5, name=a, Ch 3 caused by previous Xid 149",
            [("xid.45", A)],
        ),
        ("NVRM: Xid (PCI:0000:3b:00): 145, RLW_RX Nonfatal XC0 i0 Link 00 (0x4)", [("xid.145", A)]),
        (
            "NVRM: Xid (PCI:0000:3b:00): 149, NETIR  Fatal   XC0 i0 Link -1 (0x2)",
            [("xid.149", A), ("nvlink.fatal", A)],
        ),
        # NVIDIA's catalogue says to ignore subcodes 38 and 40, in either layout of the first word.
        (LINK_DOWN.format(0x026001C6, 0), [("xid.149", A)]),
        (LINK_DOWN.format(0x028001C6, 0), [("xid.149", A)]),
        (LINK_DOWN.format(0x02800811, 0), [("xid.149", A)]),
        (LINK_DOWN.format(0x025001C6, 0), [("xid.149", A), ("nvlink.fatal", A)]),
        (LINK_DOWN.format(0x02800006, 0), [("xid.149", A), ("nvlink.fatal", A)]),
        (LINK_DOWN.format(0x028001C6, 1), [("xid.149", A), ("nvlink.fatal", A)]),
        (
            "NVRM: Xid (PCI:0000:3b:00): 154, "
            "GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)",
            [("xid.154", A), ("recovery.reset", A)],
        ),
        (
            "NVRM: Xid (PCI:0000:3b:00): 154, "
            "GPU recovery action changed from 0x1 (Reset) to 0x0 (None)",
            [("xid.154", A)],
        ),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", [("xid.79", A)]),
        (
            r"NVRM: The NVIDIA GPU 0000:3b:00.0\x0aNVRM: (PCI ID: 10de:2330) in this system has"
            r"\x0aNVRM: fallen off the bus and",
            [("xid.79", A)],
        ),
        (
            "NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:2015)",
            [("gpu.init_failed", A)],
        ),
        ("NVRM: GPU at PCI:0000:3b:00: GPU-6513270e", []),
        (
            "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress",
            [("sxid.12028", None)],
        ),
        ("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Severity 0 Engine instance 32", []),
    ],
)
def test_each_message_format_gives_its_events(text, expected):
    assert events_in(f"4,100,5000000,-,caller=T12;{text}") == expected


@pytest.mark.parametrize(
    "record",
    [
        "12,1,1,-;NVRM: Xid (PCI:0000:3b:00): 79, written by a user",
        " SUBSYSTEM=NVRM: Xid (PCI:0000:3b:00): 79, a continuation",
        '5,1,1,-;audit: name="/tmp/NVRM: Xid (PCI:0000:3b:00): 79, a file"',
        r"5,1,1,-;overlayfs: bad name \x0aNVRM: Xid (PCI:0000:3b:00): 79, a file",
    ],
)
def test_text_that_a_pod_can_put_in_the_log_is_not_an_event(record):
    assert events_in(record) == []


@given(st.text(max_size=15), st.sampled_from([13, 145, 154]))
def test_no_process_name_changes_the_code_of_its_xid(name, number):
    text = f"NVRM: Xid (PCI:0000:3b:00): {number}, pid=5, name={name}, A Nonfatal XC0 i0 Link 00"
    assert {event.code for event in parse_events(text)} <= {f"xid.{number}"}


def test_a_record_that_is_split_across_reads_is_read_whole():
    reading, writing = os.pipe2(os.O_NONBLOCK)
    reader = kmsg.BatchReader(reading)
    os.write(writing, b"4,7,1500000,-;first\n DEVICE=x\n4,8,2")
    [first] = reader.read().messages
    os.write(writing, b"000000,-;second \xff\n")
    [second] = reader.read().messages
    os.close(reading)
    os.close(writing)

    assert (first, second.position) == (kmsg.KernelMessage(7, 1.5, "first"), 8)


def test_fabric_manager_is_found_again_under_another_pid(scratch_host):
    manager = FabricManager(scratch_host.root)
    scratch_host.add_process(7, "nv-fabricmanage")
    assert manager.is_running()
    scratch_host.add_process(7, "bash")
    assert not manager.is_running()
    scratch_host.add_process(9, "nv-fabricmanage")
    assert manager.is_running()
