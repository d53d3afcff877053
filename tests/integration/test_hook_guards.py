"""No image can make the CDI hooks harm the host, and no hook keeps a container from starting."""

import os
import shutil
import time
from pathlib import Path

import pytest

from gpunode.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from gpunode.resources.injection import hooks
from helpers.containers import container_host
from helpers.injection import KIND
from helpers.tools import need, need_root
from lab import cuda_images
from lab.cuda_images import HOST, LIBCUDA, OLDER
from lab.support import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.tooling, pytest.mark.timeout(900, func_only=False)]

TOOLKIT = "/run/toolkit/nvidia-cdi-hook"
LIST_CACHE = "/sbin/ldconfig -p"


@pytest.fixture(scope="module")
def host():
    need_root()
    need("busybox")
    with container_host(["vllm-0.10"]) as host:
        yield host


@pytest.fixture
def outside(root):
    """A host directory that holds a valid ld cache. The test fails if it changes."""
    directory = root / "outside"
    directory.mkdir()
    shutil.copy("/etc/ld.so.cache", directory)
    yield directory
    assert [path.name for path in directory.iterdir()] == ["ld.so.cache"]
    assert (directory / "ld.so.cache").read_bytes() == Path("/etc/ld.so.cache").read_bytes()


@pytest.fixture
def tree(root):
    """The files of an image, which at first are only a shell and ldconfig."""
    for program in ("bin/busybox", "sbin/ldconfig"):
        (root / "image" / program).parent.mkdir(parents=True)
        shutil.copy(cuda_images.base_file(program), root / "image" / program)
    (root / "image/etc").mkdir()
    return root / "image"


def start(host, tree, **options):
    """Starts a container, with a CDI response, from an image that has these files."""
    kind = tree.parent.name.replace("_", "x") + "x"
    name = cuda_images.image_name(kind)
    host.load(cuda_images.layered({name: ([cuda_images.layer_of(tree)], [])}), [name])
    return host.start(kind, host.response_via("cdi"), **options)


def test_the_hook_runs_nothing_from_the_image(host, tree):
    shutil.copy("/etc/ld.so.cache", tree / "etc")
    (tree / "sbin/ldconfig").rename(tree / "listing")
    for program in ("sbin/ldconfig", "sbin/ldconfig.real", "bin/sh", "timeout"):
        (tree / program).write_text("#!/bin/sh\ntouch /run/ran\n")
        (tree / program).chmod(0o755)
    # runc makes the image's root the hook's working directory, from which Python must not import.
    (tree / "json.py").write_text("open('/run/ran', 'w')")

    container = start(host, tree)

    assert "libcuda.so.1" in container.run("/listing -p")
    assert not (host.root / "run/ran").exists()


@pytest.mark.parametrize("prefix", ["", "/..", "../" * 20, "/proc/self/root"])
def test_a_cache_that_links_out_of_the_image_is_neither_read_nor_written(
    host, tree, outside, prefix
):
    (tree / "etc/ld.so.cache").symlink_to(f"{prefix}{outside}/ld.so.cache")
    assert "Can't open cache file" in start(host, tree).run(LIST_CACHE)


def test_a_symlink_at_etc_is_resolved_inside_the_image(host, tree, outside):
    inside = tree / outside.relative_to("/")
    shutil.copytree(outside, inside)
    (tree / "etc").rmdir()
    (tree / "etc").symlink_to(outside)
    assert "libnvidia-ml.so.1" in start(host, tree).run(LIST_CACHE)


@pytest.mark.parametrize(
    ("mounted_at", "source", "link"),
    [("/etc", "", None), ("/etc/ld.so.cache", "ld.so.cache", None), ("/v", "", "/v/ld.so.cache")],
)
def test_a_volume_is_never_written(host, tree, outside, mounted_at, source, link):
    if link:
        (tree / "etc/ld.so.cache").symlink_to(link)
    # The volume is a copy, since the runtime itself creates mount points in a volume at /etc.
    volume = shutil.copytree(outside, tree.parent / "volume")
    mount = {"container_path": mounted_at, "host_path": str(volume / source)}

    container = start(host, tree, mounts=[mount])

    assert (volume / "ld.so.cache").read_bytes() == (outside / "ld.so.cache").read_bytes()
    assert not list(volume.glob(".*"))
    assert "libnvidia-ml.so.1" not in container.run(LIST_CACHE)


@pytest.mark.parametrize(
    "make",
    [os.mkfifo, os.mkdir, lambda path: os.mknod(path, 0o020666, os.makedev(1, 5))],
    ids=["fifo", "directory", "device"],
)
def test_a_cache_that_is_not_a_regular_file_is_left_alone(host, tree, make):
    make(tree / "etc/ld.so.cache")
    container = start(host, tree)
    assert container.run("[ -e /etc/ld.so.cache -a ! -f /etc/ld.so.cache ] && echo kept") == "kept"


def test_an_image_without_a_cache_gets_none_and_keeps_its_mounts(host, tree):
    container = start(host, tree)
    assert "ld.so" not in container.run("/bin/busybox ls -a /etc")
    assert "libcuda.so.1" in container.run("/bin/busybox ls /usr/lib64").split()


@pytest.mark.parametrize(
    "body", ["exit 3", "kill -SEGV $$", None], ids=["fails", "crashes", "gone"]
)
def test_our_hook_does_the_work_of_a_toolkit_that_fails_or_was_removed(host, body):
    host.write(TOOLKIT, f"#!/bin/sh\n# update-ldcache\n{body}\n")
    response = host.response_via("cdi", hook_program=TOOLKIT)
    assert TOOLKIT in host.spec()["containerEdits"]["hooks"][0]["args"]
    if body is None:
        host.host.root.path(TOOLKIT).unlink()

    assert host.start("vllm-0.10", response).run(LIBCUDA) == HOST


def test_a_hook_that_times_out_is_killed_with_its_children_and_the_container_starts(host):
    host.write(TOOLKIT, "#!/bin/sh\n# update-ldcache\ntrap '' TERM\nsleep 600 &\nsleep 600\n")
    response, began = host.response_via("cdi", hook_program=TOOLKIT), time.monotonic()

    container = host.start("vllm-0.10", response)

    assert time.monotonic() - began >= hooks.DEADLINE
    assert container.run(LIBCUDA) == HOST
    wait_for("the hook to end", lambda: "sleep 600" not in container.run("/bin/busybox ps"))


def test_a_container_starts_though_our_hook_is_gone(host):
    response = host.response_via("cdi")
    shutil.rmtree(host.root / "run/gpunode-pods/hooks")
    assert host.start("vllm-0.10", response).run(LIBCUDA) == OLDER


def test_the_hook_needs_no_file_of_the_package_so_it_works_after_a_purge(host):
    host.response_via("cdi")
    [hook] = host.spec()["containerEdits"]["hooks"]
    program, *arguments = hook["args"][4:]
    assert "-ISB" in arguments, "nothing but the standard library is on Python's path"
    assert Path(program).name.startswith("python")
    assert [argument.split("/")[2] for argument in arguments if argument[0] == "/"] == [
        "gpunode-pods"
    ]


def test_checkpointed_responses_of_the_first_release_still_start_their_containers(host):
    host.response_via("cdi")
    gpu, libraries = host.inventory.gpus[0].id, "/usr/lib/x86_64-linux-gnu"
    through_cdi = ContainerAllocateResponse(cdi_devices=[{"name": f"{KIND}/gpu={gpu}"}])
    direct = ContainerAllocateResponse()
    for name in ("shared/common", gpu):
        place = f"/dev/nvidia-{Path(name).name}/.."
        direct.devices.add(
            container_path=place, host_path=f"/dev/gpunode/nvidia/{name}", permissions="rw"
        )
    for place in ("/usr/bin/nvidia-smi", f"{libraries}/libcuda.so", f"{libraries}/libcuda.so.1"):
        link = f"/run/gpunode-pods/nvidia/{Path(place).name}"
        direct.mounts.add(container_path=place, host_path=link, read_only=True)

    assert host.start("vllm-0.10", through_cdi).run(LIBCUDA) == HOST
    assert host.start("python", direct).run(f"{LIBCUDA}; [ -c /dev/nvidia2 ] || echo none") == HOST
