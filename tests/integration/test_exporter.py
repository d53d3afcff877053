import contextlib
import socket

from gpunode.sim.faults import CallFault


def test_a_lost_gpu_loses_its_readings_and_shows_as_unhealthy(agent):
    assert agent.start().http().text.count("\nDCGM_FI_DEV_GPU_TEMP{") == 8

    agent.inject(CallFault("GPU_IS_LOST", gpu=3))
    agent.wait_for_problem("gpu.unreadable")

    metrics = agent.http().text
    assert metrics.count("\nDCGM_FI_DEV_GPU_TEMP{") == 7
    assert 'gpunode_gpus_healthy{vendor="nvidia"} 7.0' in metrics
    assert 'gpunode_problem{id="gpu.unreadable",severity="fault"} 1.0' in metrics


def test_a_taken_port_costs_only_the_metrics_and_only_while_it_is_taken(agent, kubelet):
    kubelet.start()
    with socket.create_server(("127.0.0.1", 0)) as rival:
        address = f"127.0.0.1:{rival.getsockname()[1]}"
        agent.start(metrics={"listen": address})

        assert len(kubelet.watching().healthy) == 8
        assert f"{address}: Address already in use" in agent.cli("status").stdout

    assert agent.wait_until_ok()["metrics"]["address"] == address


def test_other_requests_get_their_proper_answers(agent):
    agent.start()
    assert agent.http(path="/metrics?x=1").headers["content-type"].startswith("text/plain; version")
    assert agent.http("HEAD").status_code == 200
    assert agent.http(path="/").status_code == 404
    assert agent.http("POST").status_code == 405


def test_idle_and_garbled_clients_do_not_keep_a_scrape_out(agent):
    url = agent.start().http().url
    with contextlib.ExitStack() as stack:
        for _ in range(90):
            last = stack.enter_context(socket.create_connection((url.host, url.port), timeout=30))
        last.sendall(b"\x16\x03\x01 not http\r\n\r\n")

        assert last.recv(100).startswith(b"HTTP/1.1 400")
        assert agent.http().status_code == 200
