"""Measures the time that our CDI hook adds to a container's start.

See docs/internals/performance.md.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from timing import show

from helpers.containers import container_host
from helpers.injection import KIND
from lab import cuda_images

ROUNDS = 30
LIBRARIES = 1500
TARGET_MS = 100


def large_image():
    """Returns an image with a compat directory and an ld cache of `LIBRARIES` entries."""
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch)
        cuda_images.write_base(tree)
        cuda_images.write_compat(tree, cuda_images.OLDER)
        template = cuda_images.base_file("lib/*/libanl.so.1").read_bytes()
        for number in range(LIBRARIES):
            name = f"l{number:05}.so.1"
            library = template.replace(b"libanl.so.1", name.encode())
            (tree / f"usr/lib/x86_64-linux-gnu/lib{name}").write_bytes(library)
        cuda_images.ldconfig(tree, f"/usr/local/cuda-{cuda_images.OLDER}/compat")
        return cuda_images.layered(
            {cuda_images.image_name("large"): ([cuda_images.layer_of(tree)], [])}
        )


def copy_without_hooks(host, response):
    """Returns a response for the same GPU, from a copy of our CDI spec that has no hooks."""
    spec, bare = host.spec(), type(response)()
    del spec["containerEdits"]["hooks"]
    (host.root / "run/cdi/bare.json").write_text(json.dumps(spec | {"kind": "lab.invalid/gpu"}))
    bare.CopyFrom(response)
    for device in bare.cdi_devices:
        device.name = device.name.replace(KIND, "lab.invalid")
    return bare


def start_time(host, response, expected_libcuda):
    container = host.runtime.create(cuda_images.image_name("large"), response)
    started = time.perf_counter()
    container.start()
    seconds = time.perf_counter() - started
    assert container.run(cuda_images.LIBCUDA) == expected_libcuda
    assert int(container.run("/sbin/ldconfig -p").split()[0]) > LIBRARIES
    container.remove()
    return seconds


with container_host([]) as host:
    host.load(large_image(), [cuda_images.image_name("large")])
    response = host.response_via("cdi")
    bare = copy_without_hooks(host, response)
    pairs = [
        (start_time(host, bare, cuda_images.OLDER), start_time(host, response, cuda_images.HOST))
        for _ in range(ROUNDS)
    ]

show("StartContainer without the hook", [without for without, _ in pairs])
show("StartContainer with it", [hooked for _, hooked in pairs])
added = 1000 * statistics.median(hooked - without for without, hooked in pairs)
print(f"The hook adds {added:.0f} ms, of {TARGET_MS} allowed")
sys.exit(added >= TARGET_MS)
