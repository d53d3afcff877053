"""Every parser quickly returns a result or a clear error, whatever its input is.

Each round corrupts a valid sample. `make soak` sets PARSER_ROUNDS to run many more.
"""

import contextlib
import json
import os
import random
import time
import zlib

import pytest

from gpunode.config.compat.dcgm_counters import read_counters
from gpunode.config.compat.mig_parted import read_layout
from gpunode.config.settings import load_config
from gpunode.health.store import LedgerStore
from gpunode.host import kmsg
from gpunode.k8s.credentials import load_credentials
from gpunode.sim.amd_profile import table_of
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.amd import log as amd_log
from gpunode.vendors.amd.table import parse_table
from gpunode.vendors.nvidia import log as nvidia_log
from helpers.hosts import profile
from lab.cluster import kubeconfig
from lab.pki import Authority
from lab.support import PROJECT

ROUNDS = int(os.environ.get("PARSER_ROUNDS", 200))
# This limits the thread's CPU time, so that a busy machine does not fail the test.
MAX_SECONDS = 5
TRICKY_BYTES = (
    *(b"\0", b"\xff\xfe", b"\r\n", b"\n", b"\t", b'"', b"'", b"{", b"[", b"]", b": ", b",", b"- "),
    *(b"&a ", b"*a", b"<<: ", b"!!binary ", b"null", b"[]", b"{}", b"-1", b"1e999", b"9" * 5000),
    *(b"\\ud800", "²٣".encode(), b" " * 5000, b"[" * 2000),
)
CONFIG = b"""\
log_level: info
health: {expected_gpus: 8, rules: [{code: xid.13, withdraw: true}]}
metrics: {listen: ":9400"}
pools:
  - {resource: nvidia.com/t4, products: ["*T4"], replicas: 4}
profiles:
  shared: |
    sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 2, devices: [0]}]}}
"""
LAYOUTS = b"""\
version: v1
mig-configs:
  a:
    - {devices: [0], device-filter: "0x20B010DE", mig-enabled: true, mig-devices: {1g.5gb: 7}}
"""
COUNTERS = b"# Clocks\nDCGM_FI_DEV_SM_CLOCK, gauge, In MHz.\nDCGM_FI_DRIVER_VERSION, label, It.\n"
LOG = b"""\
4,1,2,-;NVRM: Xid (PCI:0000:18:00 GPU-I:03): 145, pid=7, name=a, Fatal XC1 i0 Link 3
4,2,3,-;nvidia-nvswitch0: SXid (PCI:0000:07:00.0): 23001, Fatal, x
3,3,4,-;amdgpu 0000:27:00.0: amdgpu: ring gfx_0.0.0 timeout, signaled seq=1
"""


def corrupted(sample, rng):
    data = bytearray(sample)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice((0, 0, 1, 2, 8, 64))
        copy_from = rng.randrange(len(sample))
        choices = (b"", rng.randbytes(1), rng.choice(TRICKY_BYTES), sample[copy_from:][:40])
        data[start:end] = rng.choice(choices)
    return bytes(data)


def read_log(file):
    for message in filter(None, map(kmsg.parse, file.read_bytes().split(b"\n"))):
        nvidia_log.parse_events(message.text)
        amd_log.parse_events(message.text)


def read_ledger(file):
    """Reads a ledger after fixing its checksum, which would otherwise reject every round."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError, TypeError):
        (document := json.loads(file.read_bytes())).pop("crc32", None)
        file.write_text(json.dumps(document | {"crc32": zlib.crc32(json.dumps(document).encode())}))
    LedgerStore(Root(file.parent), f"/{file.name}").peek()


def kubelet_kubeconfig(directory):
    authority = Authority()
    (directory / "key.pem").write_text(authority.issue_node("gpu-1"))
    return kubeconfig("https://api.invalid", authority.certificate, "key.pem").encode()


PARSERS = {
    "config": (lambda _: CONFIG, lambda file: load_config(Root(file.parent), file)),
    "kernel log": (lambda _: LOG, read_log),
    "gpu_metrics": (
        lambda _: table_of(profile("mi300x-cpx").amd.gpus[0]),
        lambda file: parse_table(file.read_bytes()),
    ),
    "counters": (lambda _: COUNTERS, read_counters),
    "kubeconfig": (
        kubelet_kubeconfig,
        lambda file: load_credentials(Root(file.parent), f"/{file.name}"),
    ),
    "ledger": (
        lambda _: (PROJECT / "tests/unit/health/ledger-format-1.json").read_bytes(),
        read_ledger,
    ),
    "MIG layouts": (lambda _: LAYOUTS, lambda file: read_layout(file, None)),
}


@pytest.mark.timeout(180 + ROUNDS // 10)
@pytest.mark.parametrize("name", PARSERS)
def test_any_input_gives_a_result_or_a_clear_error(root, name):
    make_sample, parse = PARSERS[name]
    (file := root / "input").write_bytes(sample := make_sample(root))
    parse(file)

    for seed in range(ROUNDS):
        file.write_bytes(corrupted(sample, random.Random(seed)))
        started, message = time.thread_time(), "input"
        try:
            parse(file)
        except GpunodeError as error:
            message = str(error)
        assert "input" in message, f"seed {seed}: the error does not name the file"
        assert time.thread_time() - started < MAX_SECONDS, f"seed {seed}"
