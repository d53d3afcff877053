"""The series about GPUs and resources, which change only with the snapshot or the allocations."""

from collections import Counter
from collections.abc import Iterator

from gpunode.exporter import catalogue as metrics
from gpunode.exporter.catalogue import sample
from gpunode.model import DriverState, Gpu, Inventory, Samples, ScrapeContext, Status


def gpu_series(status: Status, inventory: Inventory, scrape: ScrapeContext) -> Iterator[Samples]:
    """Yields the series about one vendor's driver and GPUs."""
    vendor, driver = inventory.vendor, inventory.driver
    yield sample(metrics.DRIVER_READY, is_ready := driver.state is DriverState.READY, vendor)
    if is_ready or driver.version:
        yield sample(metrics.DRIVER_INFO, 1, vendor, driver.version or "")
    yield from _gpu_counts(status, inventory, scrape)
    for gpu in inventory.gpus:
        identity = vendor, str(gpu.index), gpu.id
        names = (name or "" for name in (gpu.product, gpu.serial, gpu.pci_address))
        yield sample(metrics.GPU_INFO, 1, *identity, *names)
        yield from _health(gpu, identity)
        yield from _readings(gpu, identity)
        yield from _allocations(gpu, identity, scrape)


def resource_series(status: Status) -> Iterator[Samples]:
    """Yields the number of advertised, Healthy and allocated devices of each resource."""
    allocated: dict[str, set[str]] = {}
    for allocation in status.allocations or ():
        allocated.setdefault(allocation.resource, set()).update(allocation.device_ids)
    for name, resource in status.snapshot.resources.items():
        yield sample(metrics.DEVICES, resource.total, name)
        yield sample(metrics.HEALTHY_DEVICES, resource.healthy_count, name)
        if status.allocations is not None:
            yield sample(metrics.ALLOCATED_DEVICES, len(allocated.get(name, ())), name)


def _gpu_counts(status: Status, inventory: Inventory, scrape: ScrapeContext) -> Iterator[Samples]:
    """Yields how many GPUs are listed, on the bus, healthy, allocatable and allocated."""
    vendor, gpus = inventory.vendor, inventory.gpus
    advertised = {
        device.gpu_id
        for name, resource in status.snapshot.resources.items()
        if name in status.connected_resources
        for device in resource.devices
        if not device.fault
    }
    # A sandbox may hide the PCI bus. In that case the GPUs that have readings are counted.
    on_bus = len(inventory.host_pci_devices) or sum(bool(gpu.meters) for gpu in gpus)
    yield sample(metrics.PRESENT, len(gpus), vendor)
    yield sample(metrics.ON_BUS, on_bus, vendor)
    yield sample(metrics.HEALTHY, inventory.healthy_count, vendor)
    yield sample(metrics.ALLOCATABLE, sum(gpu.id in advertised for gpu in gpus), vendor)
    if status.allocations is not None:
        allocated = sum(bool(scrape.allocations_on(gpu)) for gpu in gpus)
        yield sample(metrics.ALLOCATED, allocated, vendor)


def _health(gpu: Gpu, identity: tuple[str, ...]) -> Iterator[Samples]:
    yield sample(metrics.GPU_HEALTHY, gpu.healthy, *identity)
    state = ["healthy", "", "none", ""]
    if gpu.verdicts:
        worst = gpu.verdicts[0]
        name = "warning" if gpu.healthy else "withdrawn"
        state = [name, worst.problem.id, worst.action.value, worst.blame.value]
    yield sample(metrics.GPU_HEALTH, 1, *identity, *state)
    for problem_id, verdict in {verdict.problem.id: verdict for verdict in gpu.verdicts}.items():
        labels = verdict.blame.value, verdict.action.value, verdict.withdrawal.value
        yield sample(metrics.VERDICT, 1, *identity, problem_id, *labels)
    for code, count in gpu.event_counts.items():
        yield sample(metrics.EVENTS, count, *identity, code)


def _readings(gpu: Gpu, identity: tuple[str, ...]) -> Iterator[Samples]:
    readings, percent = gpu.readings, gpu.readings.utilization_percent
    yield sample(metrics.UTILIZATION, None if percent is None else percent / 100, *identity)
    yield sample(metrics.MEMORY_USED, readings.memory_used_bytes, *identity)
    yield sample(metrics.MEMORY_SIZE, gpu.memory_bytes, *identity)
    yield sample(metrics.POWER, readings.power_watts, *identity)
    yield sample(metrics.TEMPERATURE, readings.temperature_celsius, *identity)


def _allocations(gpu: Gpu, identity: tuple[str, ...], scrape: ScrapeContext) -> Iterator[Samples]:
    indexes = {partition.id: str(partition.index) for partition in gpu.topology.slices}
    counts: Counter[tuple[str, str, str, str]] = Counter()
    for allocation in scrape.allocations_on(gpu):
        index = indexes.get(allocation.hardware_id, "")
        key = index, allocation.resource, allocation.pod, allocation.container
        counts[key] += len(allocation.device_ids)
    for (index, resource, pod, container), count in counts.items():
        namespace, _, name = pod.partition("/")
        yield sample(
            metrics.ALLOCATION, count, *identity, index, resource, namespace, name, container
        )
