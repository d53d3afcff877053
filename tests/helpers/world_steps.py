"""The steps of the model: everything that can happen to a GPU node.

Each step takes `pick`, which chooses one item of a list. Hypothesis or a seeded generator gives it.
"""

from dataclasses import dataclass

from gpunode.config.profile import build_profile
from gpunode.config.settings import Config
from gpunode.kubelet import saved_allocations
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.resources import readmission
from helpers.rig import LOST
from helpers.world import ADVERTISED_FILE, LAYOUTS, Form, TrueFaults, takes_pods
from helpers.world_promises import check_promises, check_that_running_pods_are_admitted_again

POOLS = [
    [],
    [{"replicas": 2}],
    [{"replicas": 3}],
    [{"resource": "renamed"}],
    [{"whole": True, "replicas": 2, "sharing": "mps"}],
    [{"whole": True, "replicas": 3, "sharing": "mps"}],
    [{"gpus": ["0"], "exclude": True}],
    [{"products": ["X"], "resource": "by-name"}],
]
OUTAGES_BEFORE_MANUAL_RELEASE = 3
STEPS = []


def step(weight=1, when=lambda _world: True):
    """Registers a step. `weight` is how often it is picked, and `when` says if it is possible."""

    def register(function):
        STEPS.append(Step(function, weight, when))
        return function

    return register


@dataclass(frozen=True)
class Step:
    """One thing that can happen, as `step` has registered it."""

    function: object
    weight: int
    is_possible: object

    def __repr__(self):
        return self.function.__name__


def agent_runs(world):
    return world.host.agent_runs


def take_step(world, pick):
    """Makes one thing happen, and checks the promises."""
    chosen = pick(
        [
            candidate
            for candidate in STEPS
            if candidate.is_possible(world)
            for _ in range(candidate.weight)
        ]
    )

    async def take():
        await chosen.function(world, pick)
        await world.host.settle()
        # The agent needs up to one interval, and the rest of a query to kubelet, to see that a pod
        # has ended before kubelet admitted it again.
        for _ in range(2):
            if world.has_free_readmission_id():
                await world.advance(readmission.CHECK_INTERVAL)
        check_promises(world)

    world.loop.run_until_complete(take())


# The hardware.


@step(3)
async def fatal_xid(world, pick):
    card = pick(world.cards)
    place = ""
    if card.mig_devices and world.is_watched(card) and (device := pick([*card.mig_devices, None])):
        world.true_faults[card.slot].faulty_partitions.add(device.uuid)
        place = f" GPU-I:{device.gpu_instance:02}"
    else:
        world.true_faults[card.slot].needs_reset = True
    await world.host.log_kernel_message(
        f"NVRM: Xid (PCI:{card.address[:-2]}{place}): 48, pid=7, name=a, b"
    )


@step()
async def lose_or_find_gpu(world, pick):
    card = pick(world.cards)
    card.failure = None if card.failure else LOST
    world.true_faults[card.slot].outages += bool(card.failure)
    await world.host.poll()


@step()
async def driver_outages(world, pick):
    for _ in range(pick([1, 4])):
        world.host.nvml_fails = True
        await world.host.poll()
        await world.host.settle()
        # The agent needs up to one interval, and the rest of a query to kubelet, to see that a pod
        # has ended before kubelet admitted it again.
        for _ in range(2):
            if world.has_free_readmission_id():
                await world.advance(readmission.CHECK_INTERVAL)
        check_promises(world)
        world.host.nvml_fails = False
        await world.wait_out_recovery_delays()


@step()
async def name_fails_or_returns(world, pick):
    card = pick(world.cards)
    card.name = None if card.name else "X"
    await world.host.poll()


# The operator.


@step(4)
async def change_pools(world, pick):
    values = {"pools": pick(POOLS), "mig_strategy": pick(["mixed", "mixed", "none"])}
    world.host.configs.set(Config(base_profile=build_profile(values)))


@step(3, when=lambda world: agent_runs(world) and world.idle_cards())
async def change_mig(world, pick):
    card, layout = pick(world.idle_cards()), pick(LAYOUTS)
    faults, before = world.true_faults[card.slot], card.mig_devices
    await world.host.ask("pause", reason="a MIG change", seconds=600)
    card.set_mig_layout(layout)
    if faults.faulty_partitions and card.mig_devices != before:
        faults.needs_reset = True
    await world.host.ask("resume")
    world.is_paused = False


@step(when=agent_runs)
async def quarantine(world, pick):
    card = pick(world.cards)
    world.true_faults[card.slot].is_quarantined = True
    await world.host.ask("quarantine", card)


@step(2, when=lambda world: any(map(world.is_watched, world.cards)))
async def reset_and_release(world, pick):
    card = pick([card for card in world.cards if world.is_watched(card)])
    await world.host.ask("release", card)
    world.true_faults[card.slot] = TrueFaults()


@step(when=agent_runs)
async def pause_or_resume(world, _pick):
    world.is_paused = not world.is_paused
    if world.is_paused:
        world.pause_ends = world.host.clock.now() + 3600
        await world.host.ask("pause", reason="work", seconds=3600)
    else:
        await world.host.ask("resume")


# Pods.


@step(8, when=lambda world: takes_pods(world) and world.kubelet.available())
async def admit_pod(world, pick):
    resource, device_id = pick(world.kubelet.available())
    form = world.advertised_form(resource, device_id)
    # It raises if a device that is listed Healthy and free is refused.
    response = await world.host.allocate(resource, device_id)
    pod = world.kubelet.add_pod(resource, device_id, response, world.pick_init_only(pick))
    world.forms[pod] = form
    world.allocated_by_agent |= set() if pod.is_init_only else {pod}


@step(4, when=lambda world: world.kubelet.pods)
async def end_pod(world, pick):
    world.end_pod(pick(world.kubelet.pods))


@step(3, when=lambda world: takes_pods(world) and world.idle_cards())
async def other_plugin_admits_pod(world, pick):
    """Another plugin advertises the GPUs, admits a pod, and may be stopped at once."""
    await world.host.set_conflict(True)
    await world.host.settle()
    card = pick(world.idle_cards())
    hardware_id = pick([card.uuid, *(device.uuid for device in card.mig_devices)])
    resource, suffix = pick(["nvidia.com/gpu", "nvidia.com/gpu.shared"]), pick(["", "::1"])
    response = api.ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": hardware_id})
    # No plugin could be sure of sharing a GPU with a daemon of ours on it.
    world.host.daemons.stop(card.uuid)
    pod = world.kubelet.add_pod(
        resource, hardware_id + suffix, response.SerializeToString(), world.pick_init_only(pick)
    )
    world.forms[pod] = Form(card.slot, hardware_id, resource, bool(suffix))
    await world.host.set_conflict(pick([False, False, True]))


@step(4, when=lambda world: world.host.has_conflict)
async def other_plugin_stops(world, _pick):
    await world.host.set_conflict(False)


# Restarts.


@step(3, when=agent_runs)
async def kill_agent(world, pick):
    await world.kill_agent()
    lost = pick(
        [None, None, ADVERTISED_FILE, saved_allocations.FILE, "/var/lib/gpunode/health.json"]
    )
    if lost:
        world.host.root.path(lost).unlink(missing_ok=True)
    if lost == saved_allocations.FILE:
        world.traceable.clear()
    if pick([True, False]):
        await world.host.start()


@step(12, when=lambda world: not agent_runs(world))
async def start_agent(world, _pick):
    await world.host.start()


@step(2)
async def restart_kubelet(world, pick):
    world.kubelet.stop()
    await world.host.disconnect()
    world.end_forgotten_pods(lambda pod: pod not in world.traceable)
    world.allocated_by_agent.clear()
    world.kubelet.start()
    if pick([True, False]):
        await world.host.settle()
        check_that_running_pods_are_admitted_again(world)
        world.kubelet.has_received_pods = True


@step(12, when=lambda world: not world.kubelet.has_received_pods)
async def kubelet_receives_pods(world, _pick):
    world.kubelet.has_received_pods = True


@step(2, when=agent_runs)
async def reboot(world, pick):
    """Checks the fourth promise: a returning pod finds its device, unless that is unusable."""
    world.kubelet.stop()
    await world.host.shut_down()
    world.restore_unwritten_offers()
    world.host.daemons.replicas.clear()
    world.host.has_conflict = world.is_paused = False
    world.end_forgotten_pods(lambda _pod: True)
    world.traceable, world.allocated_by_agent = set(), set()
    for card in world.cards:
        card.failure = None
        world.true_faults[card.slot] = TrueFaults(
            is_quarantined=world.true_faults[card.slot].is_quarantined
        )
    for pod in list(world.kubelet.pods):
        world.kubelet.kill(pod)
        if pick([False, False, True]):
            world.end_pod(pod)
    await world.host.start()
    world.kubelet.api_hangs = False
    world.kubelet.start()
    await world.host.settle()
    for pod in list(world.kubelet.pods):
        if world.true_faults[world.forms[pod].slot].is_quarantined:
            world.end_pod(pod)
        else:
            assert pod.device_id in world.kubelet.healthy.get(pod.resource, ()), pod
            world.kubelet.run(pod)
    world.kubelet.has_received_pods = True


# Files and sockets.


@step(2)
async def lose_checkpoint(world, pick):
    # Only the checkpoint has an init container's devices.
    world.end_pods(lambda pod: pod.is_init_only and pod not in world.traceable)
    world.kubelet.lose_checkpoint(is_damaged=pick([False, True]))


@step()
async def kubelets_disk_fills_or_empties(world, _pick):
    world.kubelet.disk_is_full = not world.kubelet.disk_is_full
    world.kubelet.write_checkpoint()


@step()
async def kubelets_api_hangs_or_answers(world, _pick):
    world.kubelet.api_hangs = not world.kubelet.api_hangs


@step()
async def advertised_file_becomes_unwritable_or_writable(world, _pick):
    stuck = world.host.root.read(ADVERTISED_FILE) or ""
    world.unwritable_offers = stuck if world.unwritable_offers is None else None


# Time.


@step(4)
async def wait(world, pick):
    await world.advance(pick([1, 11, 600, 50_000]))


@step(3, when=lambda world: agent_runs(world) and takes_pods(world))
async def reach_steady_state(world, _pick):
    """Checks the second and third promises: an idle, healthy GPU is advertised as configured."""
    world.kubelet.api_hangs = world.kubelet.disk_is_full = False
    world.kubelet.write_checkpoint()
    await world.host.set_conflict(False)
    await world.wait_out_recovery_delays()
    for card in world.idle_cards():
        faults = world.true_faults[card.slot]
        if (
            world.is_usable(card)
            and not faults.faulty_partitions
            and faults.outages <= OUTAGES_BEFORE_MANUAL_RELEASE
        ):
            assert world.configured(card) <= set(world.kubelet.available()), world.host.problems
