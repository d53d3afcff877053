"""A hook runs as root on the host, so it must never get the container's environment."""

from pathlib import Path

import pytest

from helpers.injection import PreparedHost
from helpers.tools import need, need_root
from lab.image import POD_IMAGE, image_archive
from lab.runtime import Runtime, runc_program
from lab.support import run

pytestmark = [pytest.mark.slow, pytest.mark.tooling]

# This script contains the names of its hooks, because gpunode looks for them in the program's file.
RECORDER = """#!/bin/sh
# enable-cuda-compat update-ldcache disable-device-node-modification
env >/run/seen-by-$1
"""


def test_runc_1_1_gives_no_hook_the_variables_of_the_container(root, clock):
    need_root()
    need("busybox")
    bench, runc = PreparedHost(root, clock), runc_program("1.1")
    assert "runc version 1.1." in run(runc, "--version").stdout
    bench.supports_cdi = True
    bench.write("/run/nvidia-cdi-hook", RECORDER)
    response = bench.response_for(0, injection={"hook_program": "/run/nvidia-cdi-hook"})
    files = {"bin/busybox": Path("/bin/busybox").read_bytes()}
    (root / "image.tar").write_bytes(image_archive(POD_IMAGE, files, ["FROM_IMAGE=marker"]))

    runtime = Runtime(root, POD_IMAGE, runc)
    try:
        runtime.load(root / "image.tar", [POD_IMAGE])
        container = runtime.start(POD_IMAGE, response, env={"FROM_POD": "marker"})
        assert container.run("echo $FROM_IMAGE $FROM_POD") == "marker marker"
    finally:
        runtime.stop()

    environments = [path.read_text() for path in root.glob("run/seen-by-*")]
    assert len(environments) == 3
    assert not any("marker" in environment for environment in environments)
