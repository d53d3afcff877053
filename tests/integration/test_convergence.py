"""Whatever happens, kubelet has an open ListAndWatch stream again within two seconds."""

import random
import shutil
from pathlib import Path

import pytest

from helpers.tools import skip_unless_ci
from lab.support import run, wait_for

DEADLINE = 2


def with_no(what):
    """Returns a command prefix under which no inotify instances or watches are available.

    A user namespace has inotify limits of its own, so the machine's are left alone.
    """
    wrapper = ["unshare", "--user", "--map-root-user", "sh", "-c"]
    wrapper += [f'echo 0 >/proc/sys/user/max_inotify_{what} && exec "$@"', "sh"]
    if run(*wrapper, "true", check=False).returncode:
        skip_unless_ci("needs user namespaces")
    return wrapper


@pytest.fixture(params=["inotify", "polling"])
def running(request, agent):
    return agent.start(wrapper=with_no("instances") if request.param == "polling" else ())


@pytest.fixture
def session(running, kubelet):
    kubelet.start()
    return kubelet.watching()


def test_the_agent_waits_for_a_late_kubelet_and_never_creates_its_directory(running, kubelet, root):
    assert "No such file" in running.wait_for_problem("kubelet.absent")["seen"]
    assert not (root / "var/lib/kubelet").exists()

    (root / "elsewhere").mkdir()
    (root / "var/lib").mkdir(parents=True, exist_ok=True)
    (root / "var/lib/kubelet").symlink_to(root / "elsewhere")
    kubelet.start()

    assert len(kubelet.watching(timeout=DEADLINE).healthy) == 8


def test_a_kubelet_that_is_bound_but_not_listening(running, kubelet):
    with kubelet.bind_only() as bound:
        running.wait_for(
            "a refusal", lambda status: "Connection refused" in str(status["problems"])
        )

        bound.listen()
        bound.settimeout(DEADLINE)

        assert bound.accept()[0].close() is None


def test_a_kubelet_that_never_answers_and_is_replaced(running, kubelet):
    with kubelet.bind_only() as bound:
        bound.listen()
        wait_for("our socket", lambda: list(kubelet.directory.glob("gpunode-*.sock")))
        assert running.status()["state"] != "ok"
        kubelet.start()

        assert kubelet.watching(timeout=DEADLINE)


def test_the_agent_registers_again_after_kubelet_restarts(session, kubelet):
    kubelet.stop()
    kubelet.start()
    assert kubelet.watching(session, DEADLINE).healthy == session.healthy


def test_the_agent_registers_again_after_its_socket_is_deleted(session, kubelet):
    (kubelet.directory / session.request.endpoint).unlink()

    assert kubelet.watching(session, DEADLINE).allocate(session.healthy)
    assert session.ended


def test_the_agent_registers_again_after_the_stream_is_dropped(session, kubelet):
    session.stream.cancel()
    assert kubelet.watching(session, DEADLINE).healthy == session.healthy


def test_the_agent_registers_again_after_kubelets_directory_is_recreated(
    running, session, kubelet, root
):
    kubelet.stop()
    shutil.rmtree(root / "var/lib/kubelet", ignore_errors=True)
    running.wait_for_problem("kubelet.absent")
    kubelet.start()
    assert kubelet.watching(session, DEADLINE).healthy == session.healthy


def test_a_refused_registration_is_shown_and_tried_again(agent, kubelet):
    kubelet.refusal = "device plugin already connected"
    kubelet.start()
    assert kubelet.refusal in agent.start().wait_for_problem("kubelet.registration_failed")["seen"]

    kubelet.refusal = None
    assert kubelet.watching(timeout=DEADLINE)


def test_an_accepted_registration_with_no_stream_does_not_count(agent, kubelet):
    kubelet.opens_streams = False
    kubelet.start()
    problem = agent.start().wait_for_problem("kubelet.registration_failed")
    assert "did not ask for the devices" in problem["seen"]

    kubelet.opens_streams = True
    assert kubelet.watching()


def test_another_clients_stream_neither_disturbs_nor_stands_in_for_kubelets(agent, kubelet):
    kubelet.start()
    agent.start()
    session = kubelet.watching()
    clients = [kubelet.connect(session.request) for _ in range(2)]
    for client in clients:
        client.watch()
    wait_for("their lists", lambda: all(client.lists for client in clients))

    clients[0].channel.close()
    assert session.allocate(session.healthy)
    assert agent.wait_until_ok()
    assert kubelet.sessions == [session]

    session.stream.cancel()
    assert kubelet.watching(session, DEADLINE)
    clients[1].channel.close()


@pytest.mark.parametrize("what", ["instances", "watches"])
def test_the_limit_that_ran_out_is_named(agent, kubelet, what):
    kubelet.start()
    problem = agent.start(wrapper=with_no(what)).wait_for_problem(f"limits.inotify_{what}")
    assert f"fs.inotify.max_user_{what}" in problem["seen"]
    assert kubelet.watching()


def test_disruptions_in_quick_succession_converge_and_leak_nothing(agent, kubelet):
    def descriptors():
        return len(list(Path(f"/proc/{agent.process.pid}/fd").iterdir()))

    def restart():
        kubelet.stop()
        kubelet.start()

    def delete_socket():
        Path(kubelet.directory, session.request.endpoint).unlink(missing_ok=True)

    kubelet.start()
    agent.start()
    session = kubelet.watching()
    before = descriptors()
    disruptions = [restart, delete_socket, lambda: kubelet.sessions[-1].stream.cancel()]
    generator = random.Random(1)
    for _ in range(40):
        for disrupt in generator.choices(disruptions, k=generator.randint(1, 3)):
            disrupt()
        session = kubelet.watching(session)

    agent.wait_until_ok()
    kubelet.stop()
    assert wait_for("the descriptors to be closed", lambda: descriptors() <= before)
