"""The images that people run, under real containerd and runc, as user 1000 on a read-only root."""

import os
import socket

import grpc
import pytest

from helpers.containers import container_host
from helpers.hosts import with_gpu
from helpers.tools import need, need_root
from lab.cuda_images import DRIVER_CHECK, HOST, LIBCUDA, NEWER, OLDER, RECIPES, TRITON

pytestmark = [pytest.mark.tooling, pytest.mark.timeout(900, func_only=False)]

HOST_LIBCUDA = "/usr/lib/x86_64-linux-gnu/libcuda.so"
SOCKET = "/run/nvidia-persistenced/socket"


@pytest.fixture(scope="module", params=[("1.1", "1.7"), ("1.4", "2")], ids="-".join)
def host(request):
    need_root()
    need("busybox", "micromamba")
    with container_host(RECIPES, *request.param) as host:
        yield host


@pytest.fixture(params=["cdi", "direct"])
def reply(request, host):
    return host.reply_of(request.param)


def test_the_containers_are_unprivileged_and_read_only(host, reply):
    container = host.start("python", reply)
    assert container.run("/bin/busybox id -u") == "1000"
    assert container.run("/bin/busybox grep ' / ' /proc/mounts").split()[3].startswith("ro,")


def test_triton_finds_libcuda_in_an_image_that_knows_nothing_of_cuda(host, reply):
    container = host.start("python", reply)
    assert container.run(TRITON) == HOST_LIBCUDA
    assert container.run(LIBCUDA) == HOST


def test_under_cdi_triton_also_finds_it_in_the_ld_cache(host):
    script = f"unset TRITON_LIBCUDA_PATH; {TRITON}"
    assert host.start("python", host.reply_of("cdi")).run(script) == HOST_LIBCUDA
    assert "libcuda.so cannot found" in host.start("python", host.reply_of("direct")).run(script)


def test_a_pod_may_name_another_directory_for_triton(host, reply):
    container = host.start("python", reply, env={"TRITON_LIBCUDA_PATH": "/own"})
    assert container.run("echo $TRITON_LIBCUDA_PATH") == "/own"


def test_the_entry_point_of_nvidias_images_detects_the_driver(host, reply):
    assert host.start("cuda", reply).run(f"{DRIVER_CHECK}; {LIBCUDA}") == f"driver detected\n{HOST}"


@pytest.mark.parametrize("image", ["vllm", "vllm-conf"])
def test_an_older_compat_libcuda_in_the_cache_gives_way_to_the_hosts(host, reply, image):
    assert host.start(image, reply).run(LIBCUDA) == HOST


def test_without_nvidias_directory_in_its_path_an_image_needs_cdi_or_the_doctors_advice(host):
    assert host.start("vllm-0.10", host.reply_of("cdi")).run(LIBCUDA) == HOST
    direct, advised = host.reply_of("direct"), {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}
    assert host.start("vllm-0.10", direct).run(LIBCUDA) == OLDER
    assert host.start("vllm-0.10", direct, env=advised).run(LIBCUDA) == HOST


@pytest.mark.parametrize("image", ["newer", "newer-cached"])
def test_under_cdi_a_newer_compat_libcuda_is_used(host, image):
    assert host.start(image, host.reply_of("cdi")).run(LIBCUDA) == NEWER


def test_under_the_direct_reply_a_newer_one_takes_the_setting_or_the_pods_own_path(host):
    own_path = {"LD_LIBRARY_PATH": "/usr/local/cuda/compat"}
    assert host.start("newer-cached", host.reply_of("direct")).run(LIBCUDA) == HOST
    assert host.start("newer", host.reply_of("direct"), env=own_path).run(LIBCUDA) == NEWER
    reply = host.reply_of("direct", prefer_host_driver=False)
    assert host.start("newer-cached", reply).run(LIBCUDA) == NEWER
    assert host.start("cuda", reply).run(DRIVER_CHECK) == "no driver"


def test_a_read_only_volume_at_nvidias_directory_needs_cdi_or_the_setting(host, tmp_path):
    volume = {"container_path": "/usr/local/nvidia", "host_path": str(tmp_path), "read_only": True}

    with pytest.raises(grpc.RpcError, match="read-only file system"):
        host.start("python", host.reply_of("direct"), mounts=[volume])
    for reply in (host.reply_of("direct", prefer_host_driver=False), host.reply_of("cdi")):
        assert host.start("python", reply, mounts=[volume]).run(LIBCUDA) == HOST


def test_a_geforce_card_gets_no_forward_compatibility_though_its_neighbour_does(host):
    host.fit(with_gpu(host.profile, 0, identity={"name": "NVIDIA GeForce RTX 4090"}))
    try:
        assert host.start("newer-cached", host.reply_of("cdi")).run(LIBCUDA) == HOST
        assert host.start("newer-cached", host.reply(1)).run(LIBCUDA) == NEWER
    finally:
        host.fit(host.profile)


@pytest.mark.parametrize("kind", ["cdi", "direct"])
def test_a_member_of_the_nodes_group_may_open_them_after_starting_as_root(host, kind):
    node = host.host.root.path("/dev/nvidiactl")
    os.chown(node, 0, 44)
    node.chmod(0o660)
    try:
        container = host.start("python", host.reply_of(kind), user=0)
    finally:
        os.chown(node, 0, 0)
        node.chmod(0o666)

    def opening(groups):
        become = f"os.setgroups({groups}); os.setgid(1000); os.setuid(1000)"
        return container.run(
            f"/usr/bin/python3.11 -c 'import os; {become}; open(\"/dev/nvidiactl\")'"
        )

    # No driver has the simulated node's number, so this is as far as an allowed open gets.
    assert "No such device" in opening([44])
    assert "Permission denied" in opening([])


@pytest.mark.parametrize("kind", ["cdi", "direct"])
def test_a_container_starts_just_after_the_persistence_daemon_has_stopped(host, kind):
    path = host.host.root.path(SOCKET)
    path.parent.mkdir(exist_ok=True)
    client = f"import socket; print(socket.socket(socket.AF_UNIX).connect_ex('{SOCKET}'))"
    with socket.create_server(str(path), family=socket.AF_UNIX):
        path.chmod(0o777)
        reply = host.reply_of(kind)
        assert host.start("python", reply).run(f'/usr/bin/python3.11 -c "{client}"') == "0"
    path.unlink()

    assert host.start("python", reply).run(LIBCUDA) == HOST
