"""The promises that must hold after every step, checked without the agent's own records."""

import functools


def check_promises(world):
    world.end_pods(world.is_untraceable)
    configured = functools.cache(lambda slot: world.configured(world.cards[slot]))
    for resource, device_id in world.kubelet.available():
        form = world.advertised_form(resource, device_id)
        card, faults = world.cards[form.slot], world.true_faults[form.slot]
        assert world.is_usable(card), f"{device_id} is Healthy, and its GPU is not usable"
        # A leaving ID stays Healthy for a pod that may return. Any other must be as configured.
        assert world.is_leaving(resource, device_id) or (resource, device_id) in configured(
            form.slot
        )
        assert form.hardware_id not in faults.faulty_partitions, (
            f"{device_id} has an uncleared fault"
        )
        assert not (faults.faulty_partitions and form.hardware_id == card.uuid), (
            f"{device_id} has a faulty partition"
        )
        for pod in world.kubelet.pods:
            assert not form.conflicts_with(world.forms[pod]), f"{form} is advertised beside {pod}"
            assert pod.key != (resource, device_id), f"{device_id} is free, and {pod} has it"
    for pod in filter(world.kubelet.is_alive, world.kubelet.pods):
        form = world.forms[pod]
        daemon = world.host.daemons.replicas.get(world.cards[form.slot].uuid)
        assert daemon == form.mps_replicas, f"the MPS daemon has changed under {pod}"
    if world.host.agent_runs:
        _check_that_waits_are_shown(world)


def check_that_running_pods_are_admitted_again(world):
    """A restarted kubelet finds the device of each running pod Healthy, whatever its state."""
    kubelet = world.kubelet
    if world.host.agent_runs and not world.host.has_conflict:
        for pod in filter(kubelet.is_in_checkpoint, filter(kubelet.is_alive, kubelet.pods)):
            assert pod.device_id in kubelet.healthy.get(pod.resource, ()), f"{pod} is failed"


def _check_that_waits_are_shown(world):
    shown = world.host.statuses.value.problems
    assert "agent.part_failed" not in world.host.problems, shown
    for resource in world.host.snapshot.resources.values():
        for device in resource.devices:
            assert not device.fault or (device.fault in shown and device.fault.fix), device.fault
