"""The agent's real pipeline in the test's process, with a manual clock and fake GPUs.

Everything after NVML's report and the kernel's messages is the product's own code.
"""

import asyncio
import errno
import shutil
import threading
import time
import uuid
from dataclasses import dataclass, field, replace

from gpunode.config.settings import Config, HealthConfig, RuleOverride
from gpunode.daemon.machine import Machine
from gpunode.daemon.pipeline import Pipeline
from gpunode.daemon.supervisor import supervise
from gpunode.health.store import LedgerStore
from gpunode.host.boot import BOOT_ID
from gpunode.host.kmsg import Batch, KernelMessage
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.kubelet.pod_resources import PodResourcesClient
from gpunode.model import HardwareEvent, InjectionSpec, PciDevice, Snapshot, Status
from gpunode.util.root import Root
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import cancel, first_of
from gpunode.util.watchable import Watchable
from gpunode.vendors.nvidia.devices import NvidiaDevices
from gpunode.vendors.nvidia.inventory import KernelView, build_inventory
from gpunode.vendors.nvidia.nvml.report import (
    Failure,
    GpuReport,
    Identity,
    MigDevice,
    NvmlReport,
    Structure,
    Telemetry,
)
from gpunode.vendors.nvidia.source import NvidiaSource
from gpunode.vendors.nvidia.vendor import Nvidia
from helpers.clock import ManualClock, settle, soon

POLL = 5
LOST, RESET_REQUIRED, UNKNOWN = Failure(15, "GPU is lost"), Failure(16, "reset"), Failure(999, "?")
HEALTHY_TELEMETRY = Telemetry(
    memory_total_bytes=1 << 30,
    gpu_utilization_percent=90,
    uncorrected_ecc_errors=0,
    remap_pending=False,
    remap_failed=False,
    clock_event_reasons=0,
    nvlinks_up=18,
    pcie_width=16,
    pcie_generation=5,
)


@dataclass
class Card:
    """A fake NVIDIA GPU, which a test changes in place."""

    slot: int
    uuid: str = field(default_factory=lambda: f"GPU-{uuid.uuid4()}")
    telemetry: Telemetry = HEALTHY_TELEMETRY
    failure: Failure | None = None
    listed: bool = True
    driver: str = "nvidia"
    mig_mode: bool | None = None
    mig_devices: tuple = ()
    name: str | None = "X"
    device_id: int = 1
    class_code: int = 0x030200
    reports_address: bool = True

    @property
    def address(self):
        return f"0000:{self.slot + 1:02x}:00.0"

    @property
    def bridge(self):
        return f"0000:00:{self.slot // 2 + 1:02x}.0"

    @property
    def serial(self):
        return self.uuid[-12:]

    def reads(self, **values):
        """Changes the telemetry that the next poll reads."""
        self.telemetry = replace(self.telemetry, **values)

    def set_mig_layout(self, sizes):
        """Sets the MIG layout from each instance's size by its number. None turns MIG off."""
        self.mig_mode = sizes is not None
        self.mig_devices = tuple(
            MigDevice(f"MIG-{self.uuid[4:]}-{instance}", index, instance, size, size, 128 * size)
            for index, (instance, size) in enumerate((sizes or {}).items())
        )

    @property
    def identity(self):
        address = self.address if self.reports_address else None
        return Identity(self.uuid, address, self.name, self.serial, self.slot)


class ThreadAwareClock(ManualClock):
    """A manual clock that waits for threads, so that no deadline depends on the host's speed."""

    def __init__(self):
        super().__init__()
        self._seen = set(threading.enumerate())
        # Two callers at once would each see the other as a task that can run.
        self._one_caller = asyncio.Lock()

    async def advance(self, seconds):
        await super().advance(seconds)
        await self.settle()

    async def settle(self):
        """Returns once no thread is at work and no task can run."""
        deadline = time.monotonic() + 60
        async with self._one_caller:
            while time.monotonic() < deadline:
                await settle()
                working = set(threading.enumerate()) - self._seen
                # A quick thread is never seen here. Only the loop's queue shows its callback.
                if not working and not asyncio.get_running_loop()._ready:
                    return
                for thread in working:
                    thread.join(30)
        raise TimeoutError("the agent was still at work after 60 s")


class BareDevices(NvidiaDevices):
    """NVIDIA's devices, without the need for driver files."""

    def injection_spec(self, inventory, config):
        return InjectionSpec("nvidia", "example.com")


class FakeSource(NvidiaSource):
    """NVIDIA's source, with reports made from the rig's cards. `context` is set while it runs."""

    def __init__(self, rig):
        super().__init__(rig.root, ())
        self.rig = rig
        self.context = None

    def pci_gpus(self):
        return tuple(
            PciDevice(
                card.address,
                0x10DE,
                card.device_id,
                card.class_code,
                driver=card.driver,
                bridges=(card.bridge,),
            )
            for card in self.rig.cards
        )

    async def observe(self, context):
        self.context = context
        try:
            while True:
                requests = context.poll_requests.value
                yield self.inventory()
                pause = context.clock.sleep(context.poll_interval())
                await first_of(pause, context.poll_requests.changed_from(requests))
        finally:
            self.context = None

    def inventory(self):
        rig = self.rig
        if rig.bug:
            raise RuntimeError("a bug")
        cards = [card for card in rig.cards if card.listed and card.driver == "nvidia"]
        gpus = tuple(
            GpuReport(
                index,
                card.identity,
                card.telemetry,
                card.failure,
                structure=Structure(mig_mode=card.mig_mode, mig_devices=card.mig_devices),
            )
            for index, card in enumerate(cards)
        )
        nodes = {"/dev/nvidiactl", "/dev/nvidia-uvm", *(f"/dev/nvidia{n}" for n in range(64))}
        view = KernelView(self.pci_gpus(), True, "570.1", frozenset(nodes), frozenset())
        report = NvmlReport(failure=UNKNOWN) if rig.nvml_fails else NvmlReport("570.1", gpus=gpus)
        return build_inventory(replace(view, **rig.view), report)


class FakeKernelLog:
    """A kernel log that the test appends to."""

    def __init__(self):
        self.messages = Watchable(())

    async def follow(self, _clock):
        position = 0
        while True:
            messages = self.messages.value
            yield Batch(list(messages[position:]), is_last=True, has_gap=False)
            position = len(messages)
            await self.messages.changed_from(messages)


class FillableStore(LedgerStore):
    """A ledger store whose disk is full while `rig.disk_is_full` is set."""

    def __init__(self, rig):
        super().__init__(rig.root)
        self.rig = rig

    def write(self, text):
        if self.rig.disk_is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        super().write(text)


class Rig:
    """A host with fake GPUs and the agent's pipeline, which a test can restart and reboot."""

    def __init__(self, directory, count=4):
        self.root = Root(directory)
        self.clock = ThreadAwareClock()
        self.cards = [Card(slot) for slot in range(count)]
        self.nvml_fails = self.disk_is_full = self.bug = False
        # Fields of the KernelView to override.
        self.view = {}
        self.pod_resources = PodResourcesClient(self.root, self.clock)
        self.configs = Watchable(Config())
        # Each list that kubelet could have got from this run of the agent.
        self.lists = []
        self._tasks = []
        self._boot()

    async def start(self):
        self.statuses = self.new_statuses()
        self.driver, self.store = FakeSource(self), FillableStore(self)
        machine = Machine(self.root, (self.new_vendor(),), self.log, self.store)
        self.allocations = AllocationTracker(self.root, self.clock, self.pod_resources)
        self.pipeline = Pipeline(machine, self.configs, self.allocations, self.statuses, self.clock)
        self.lists = []
        snapshots = self.pipeline.snapshots
        publish = snapshots.set
        snapshots.set = lambda snapshot: (self._record_list(snapshot), publish(snapshot))
        self._tasks = [
            asyncio.create_task(supervise(name, task, self.statuses, self.clock))
            for name, task in self.pipeline.tasks().items()
        ]
        self._tasks.append(asyncio.create_task(self.allocations.run(self.statuses)))
        await self.clock.settle()
        return self

    def new_statuses(self):
        return StatusStore(Status(Snapshot()))

    def new_vendor(self):
        vendor = Nvidia(self.root)
        vendor.source, vendor.devices = self.driver, BareDevices(self.root)
        return vendor

    async def kill(self):
        """Stops the agent as kill -9 would, so that nothing more is saved."""
        await cancel(*self._tasks)
        await self.clock.settle()

    async def restart(self):
        await self.kill()
        await self.start()

    async def shut_down(self):
        await soon(self.pipeline.save())
        await self.kill()
        self._boot()

    async def reboot(self):
        await self.shut_down()
        await self.start()

    async def configure(self, *rules, **settings):
        overrides = tuple(RuleOverride(**rule) for rule in rules)
        self.configs.set(Config(health=HealthConfig(rules=overrides, **settings)))
        await self.clock.settle()

    async def poll(self, times=1):
        """Advances the clock by this many poll intervals."""
        for _ in range(times):
            await self.clock.advance(POLL)

    async def seconds_until_healthy(self, card, limit=600):
        """Advances the clock until the GPU is healthy. Returns the seconds that took, or None."""
        for seconds in range(limit):
            if self.gpu(card).healthy:
                return seconds
            await self.clock.advance(1)
        return None

    async def log_kernel_message(self, text):
        """Adds a message to the kernel's log."""
        messages = self.log.messages
        messages.set((*messages.value, KernelMessage(len(messages.value), self.clock.now(), text)))
        await self.clock.settle()

    async def xid(self, card, number, rest="pid=7, name=trainer, detail", channels=("log", "nvml")):
        if "nvml" in channels and self.driver.context:
            self.driver.context.report_events(
                [HardwareEvent(f"xid.{number}", card.address, "nvml")]
            )
        if "log" in channels:
            await self.log_kernel_message(f"NVRM: Xid (PCI:{card.address[:-2]}): {number}, {rest}")
        await self.clock.settle()

    async def ask(self, name, *cards, **arguments):
        """Runs a health command of the control socket, and returns its result."""
        command = self.pipeline.health_commands.commands[name]
        if name in ("quarantine", "release"):
            arguments = {"gpus": [card.uuid for card in cards], "reason": "test", **arguments}
        answer = asyncio.ensure_future(command.run(command.request_type(**arguments)))
        await self.clock.settle()
        if self.disk_is_full or name == "explain":  # These wait on the clock.
            await self.clock.advance(3)
        result = await soon(answer)
        await self.clock.settle()
        return result

    @property
    def snapshot(self):
        return self.statuses.value.snapshot

    @property
    def problems(self):
        return [problem.id for problem in self.statuses.value.problems]

    @property
    def withdrawn(self):
        """The id of each withdrawn GPU's most severe fault, by its slot."""
        unhealthy = (gpu for gpu in self.snapshot.gpus if gpu.fault)
        return {int(gpu.pci_address[5:7], 16) - 1: gpu.fault.id for gpu in unhealthy}

    @property
    def history(self):
        """The kind and code of each history event."""
        return [(event.kind.value, event.code) for event in self.snapshot.history]

    def gpu(self, card):
        return next(gpu for gpu in self.snapshot.gpus if gpu.id == card.uuid)

    def _record_list(self, snapshot):
        if snapshot.gpus:
            self.lists.append({gpu.id: gpu.healthy for gpu in snapshot.gpus})

    def _boot(self):
        shutil.rmtree(self.root.path("/run"), ignore_errors=True)
        self.log = FakeKernelLog()
        self.root.path(BOOT_ID).parent.mkdir(parents=True, exist_ok=True)
        self.root.path(BOOT_ID).write_text(str(uuid.uuid4()))
