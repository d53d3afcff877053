"""Common GPU images find the driver under real containerd and runc, as user 1000 and read-only."""

import os
import socket

import grpc
import pytest

from helpers.containers import container_host
from helpers.hosts import with_gpu
from helpers.tools import need, need_root
from lab.cuda_images import DRIVER_CHECK, HOST, LIBCUDA, NEWER, OLDER, RECIPES, TRITON

pytestmark = [pytest.mark.slow, pytest.mark.tooling, pytest.mark.timeout(900, func_only=False)]

HOST_LIBCUDA = "/usr/lib/x86_64-linux-gnu/libcuda.so"
SOCKET = "/run/nvidia-persistenced/socket"


@pytest.fixture(scope="module", params=[("1.1", "1.7"), ("1.4", "2")], ids="-".join)
def host(request):
    need_root()
    need("busybox", "micromamba")
    with container_host(RECIPES, *request.param) as host:
        yield host


@pytest.fixture(params=["cdi", "direct"])
def response(request, host):
    return host.response_via(request.param)


def test_the_containers_are_unprivileged_and_read_only(host, response):
    container = host.start("python", response)
    assert container.run("/bin/busybox id -u") == "1000"
    assert container.run("/bin/busybox grep ' / ' /proc/mounts").split()[3].startswith("ro,")


def test_triton_finds_libcuda_in_an_image_without_cuda(host, response):
    container = host.start("python", response)
    assert container.run(TRITON) == HOST_LIBCUDA
    assert container.run(LIBCUDA) == HOST


def test_under_cdi_triton_also_finds_it_in_the_ld_cache(host):
    script = f"unset TRITON_LIBCUDA_PATH; {TRITON}"
    assert host.start("python", host.response_via("cdi")).run(script) == HOST_LIBCUDA
    assert "libcuda.so cannot found" in host.start("python", host.response_via("direct")).run(
        script
    )


def test_a_pod_may_name_another_directory_for_triton(host, response):
    container = host.start("python", response, env={"TRITON_LIBCUDA_PATH": "/own"})
    assert container.run("echo $TRITON_LIBCUDA_PATH") == "/own"


def test_the_entry_point_of_nvidias_images_detects_the_driver(host, response):
    assert (
        host.start("cuda", response).run(f"{DRIVER_CHECK}; {LIBCUDA}") == f"driver detected\n{HOST}"
    )


@pytest.mark.parametrize("image", ["vllm", "vllm-conf"])
def test_the_hosts_libcuda_replaces_an_older_compat_one_in_the_cache(host, response, image):
    assert host.start(image, response).run(LIBCUDA) == HOST


def test_an_image_without_nvidias_library_path_needs_cdi_or_that_path_set_by_the_pod(host):
    assert host.start("vllm-0.10", host.response_via("cdi")).run(LIBCUDA) == HOST
    direct, advised = host.response_via("direct"), {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}
    assert host.start("vllm-0.10", direct).run(LIBCUDA) == OLDER
    assert host.start("vllm-0.10", direct, env=advised).run(LIBCUDA) == HOST


@pytest.mark.parametrize("image", ["newer", "newer-cached"])
def test_under_cdi_a_newer_compat_libcuda_is_used(host, image):
    assert host.start(image, host.response_via("cdi")).run(LIBCUDA) == NEWER


def test_without_cdi_a_newer_compat_needs_prefer_host_driver_off_or_the_pods_path(host):
    own_path = {"LD_LIBRARY_PATH": "/usr/local/cuda/compat"}
    assert host.start("newer-cached", host.response_via("direct")).run(LIBCUDA) == HOST
    assert host.start("newer", host.response_via("direct"), env=own_path).run(LIBCUDA) == NEWER
    response = host.response_via("direct", prefer_host_driver=False)
    assert host.start("newer-cached", response).run(LIBCUDA) == NEWER
    assert host.start("cuda", response).run(DRIVER_CHECK) == "no driver"


def test_a_read_only_volume_at_nvidias_directory_needs_cdi_or_prefer_host_driver_off(
    host, tmp_path
):
    volume = {"container_path": "/usr/local/nvidia", "host_path": str(tmp_path), "read_only": True}

    with pytest.raises(grpc.RpcError, match="read-only file system"):
        host.start("python", host.response_via("direct"), mounts=[volume])
    for response in (
        host.response_via("direct", prefer_host_driver=False),
        host.response_via("cdi"),
    ):
        assert host.start("python", response, mounts=[volume]).run(LIBCUDA) == HOST


def test_a_geforce_card_gets_no_forward_compatibility_though_its_neighbour_does(host):
    host.install(with_gpu(host.profile, 0, identity={"name": "NVIDIA GeForce RTX 4090"}))
    try:
        assert host.start("newer-cached", host.response_via("cdi")).run(LIBCUDA) == HOST
        assert host.start("newer-cached", host.response_for(1)).run(LIBCUDA) == NEWER
    finally:
        host.install(host.profile)


@pytest.mark.parametrize("kind", ["cdi", "direct"])
def test_a_member_of_the_device_nodes_group_can_open_them_after_dropping_root(host, kind):
    node = host.host.root.path("/dev/nvidiactl")
    os.chown(node, 0, 44)
    node.chmod(0o660)
    try:
        container = host.start("python", host.response_via(kind), user=0)
    finally:
        os.chown(node, 0, 0)
        node.chmod(0o666)

    def open_as_member_of(groups):
        become = f"os.setgroups({groups}); os.setgid(1000); os.setuid(1000)"
        return container.run(
            f"/usr/bin/python3.11 -c 'import os; {become}; open(\"/dev/nvidiactl\")'"
        )

    # No driver has the simulated node's number, so an open that is permitted fails like this.
    assert "No such device" in open_as_member_of([44])
    assert "Permission denied" in open_as_member_of([])


@pytest.mark.parametrize("kind", ["cdi", "direct"])
def test_a_container_starts_just_after_the_persistence_daemon_has_stopped(host, kind):
    path = host.host.root.path(SOCKET)
    path.parent.mkdir(exist_ok=True)
    client = f"import socket; print(socket.socket(socket.AF_UNIX).connect_ex('{SOCKET}'))"
    with socket.create_server(str(path), family=socket.AF_UNIX):
        path.chmod(0o777)
        response = host.response_via(kind)
        assert host.start("python", response).run(f'/usr/bin/python3.11 -c "{client}"') == "0"
    path.unlink()

    assert host.start("python", response).run(LIBCUDA) == HOST
