"""Decides which GPUs may be advertised, from this observation and the verdict before it."""

from dataclasses import replace

from gpunode.model import DriverState, Gpu, Inventory, Problem, Readings, Severity


def judge(previous: Inventory, observed: Inventory) -> Inventory:
    """A GPU that was seen before and is not now stays listed, as faulty, with no readings."""
    ids = {gpu.id for gpu in observed.gpus}
    slots = {gpu.pci_address for gpu in observed.gpus if gpu.pci_address}
    sizes = {gpu.id: gpu.memory_bytes for gpu in previous.gpus}

    seen = [
        replace(gpu, memory_bytes=gpu.memory_bytes or sizes.get(gpu.id)) for gpu in observed.gpus
    ]
    # Another GPU in the same slot has replaced the old one, which is then not missing.
    vanished = [
        replace(gpu, readings=Readings(), samples=(), fault=_why_unseen(gpu, observed))
        for gpu in previous.gpus
        if gpu.id not in ids and gpu.pci_address not in slots
    ]
    gpus = tuple(sorted(seen + vanished, key=lambda gpu: gpu.index))
    if observed.driver.state is DriverState.READY:
        return replace(observed, gpus=gpus)
    # The last known versions stay, so that labels do not flap with a passing failure.
    return replace(
        observed, gpus=gpus, driver=replace(previous.driver, state=observed.driver.state)
    )


def blinded(previous: Inventory, problem: Problem) -> Inventory:
    """The observation of a source that has stopped: what is not watched is not advertised."""
    driver = replace(previous.driver, state=DriverState.FAILED)
    return replace(previous, driver=driver, gpus=(), problems=(problem,))


def _why_unseen(gpu: Gpu, observed: Inventory) -> Problem:
    if observed.driver.state is DriverState.STARTING:
        seen = "the GPUs are withdrawn until the driver has started again"
        return Problem("gpu.unwatched", Severity.FAULT, seen, "Wait: they return by themselves.")
    if observed.driver.state is not DriverState.READY:
        for problem in observed.problems:
            if problem.severity is Severity.FAULT:
                return problem
    seen = f"the driver no longer shows GPU {gpu.index} ({gpu.pci_address or gpu.id})"
    fix = "Read `journalctl -k`. If it was removed on purpose, run `systemctl restart gpunode`."
    return Problem("gpu.missing", Severity.FAULT, seen, fix)
