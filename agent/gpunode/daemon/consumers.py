"""The consumers of the snapshot. A new one is a function like these, listed in CONSUMERS."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpunode.daemon import systemd
from gpunode.daemon.checkups import Checkups
from gpunode.daemon.control import views
from gpunode.daemon.control.client import CONTROL_SOCKET
from gpunode.daemon.control.diff_command import DiffCommand, NodeFacts
from gpunode.daemon.control.server import ControlCommand, ControlServer
from gpunode.daemon.logs import log_events, log_problems
from gpunode.daemon.machine import Machine
from gpunode.daemon.pipeline import Pipeline, Tasks
from gpunode.daemon.reloading import Reloader
from gpunode.deviceplugin.conflicts import ConflictWatch
from gpunode.deviceplugin.handover import Handover
from gpunode.deviceplugin.hold.controller import HoldController
from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.exporter.server import Exporter
from gpunode.kubelet.allocations import AllocationTracker
from gpunode.node.event_recorder import EventRecorder
from gpunode.node.features_file import sync_features_file
from gpunode.node.mps_volumes import warn_of_hidden_shm
from gpunode.node.publisher import NodePublisher
from gpunode.node.watcher import NodeWatcher, remember_pod_ranges
from gpunode.util.clock import Clock
from gpunode.util.status_store import StatusStore

# gRPC takes as long to import as a worker takes to start. A task that imports it first waits this
# long, so that the sources launch their workers and the two overlap.
GRPC_IMPORT_DELAY = 0.005


@dataclass(frozen=True)
class ConsumerContext:
    """What a consumer is built from."""

    machine: Machine
    reloader: Reloader
    pipeline: Pipeline
    allocations: AllocationTracker
    handover: Handover
    statuses: StatusStore
    clock: Clock


def device_plugin(context: ConsumerContext) -> Tasks:
    """Advertises the resources to kubelet, holds it while it starts, and answers its calls."""
    root, statuses, clock = context.machine.root, context.statuses, context.clock
    pipeline, handover, cdi = context.pipeline, context.handover, context.pipeline.builder.cdi
    sockets = {vendor.name: vendor.devices.plugin_sockets for vendor in context.machine.vendors}
    conflicts = ConflictWatch(root, sockets, statuses, clock)
    recorder = AllocateRecorder(statuses, clock, context.allocations, pipeline.allocate_failed)

    async def serve() -> None:
        conflicts.refresh()  # The first snapshot must leave another plugin's files alone.
        await asyncio.sleep(GRPC_IMPORT_DELAY)
        from gpunode.deviceplugin.manager import serve_plugins

        await serve_plugins(
            root, pipeline.snapshots, recorder, cdi, conflicts, handover, statuses, clock
        )

    hold = HoldController(root, context.reloader.configs, context.allocations, statuses, clock)
    return {
        "device plugin": serve,
        "admission hold": hold.run,
        "handover deadline": handover.close_when_late,
    }


def node(context: ConsumerContext) -> Tasks:
    """Keeps the Node's labels, condition and Events up to date."""
    root, statuses, clock = context.machine.root, context.statuses, context.clock
    configs = context.reloader.configs
    watcher = NodeWatcher(root, configs, statuses, clock)
    return {
        "node publisher": NodePublisher(root, configs, watcher.observed, statuses, clock).run,
        "node watcher": watcher.run,
        "pod range file": partial(remember_pod_ranges, root, statuses),
        "label file": partial(sync_features_file, root, statuses, clock),
        "event recorder": EventRecorder(root, configs, statuses, clock).run,
        "MPS volume check": partial(warn_of_hidden_shm, root, configs, statuses, clock),
    }


def exporter(context: ConsumerContext) -> Tasks:
    """Serves /metrics, with the results of the doctor's unattended runs."""
    root, statuses, clock = context.machine.root, context.statuses, context.clock
    configs = context.reloader.configs
    return {
        "exporter": Exporter(root, context.machine.vendor_metrics, configs, statuses, clock).run,
        "checkup": Checkups(root, systemd.is_confined(), configs, statuses, clock).run,
    }


def control(context: ConsumerContext) -> Tasks:
    """Answers the `gpunode` command on the control sockets."""
    machine, statuses, clock = context.machine, context.statuses, context.clock
    reloader = context.reloader
    diff = DiffCommand(machine, reloader.configs, context.allocations, statuses, clock)

    async def status() -> object:
        return views.describe_status(statuses.value)

    async def labels() -> object:
        return dict(sorted(statuses.value.snapshot.labels.items()))

    commands = {
        "diff": ControlCommand(diff.preview, request_type=NodeFacts),
        "status": ControlCommand(status, is_read_only=True),
        "labels": ControlCommand(labels, is_read_only=True),
        "reload": ControlCommand(reloader.reload),
        # This changes nothing, but its errors quote a file that other users may not read.
        "preview-reload": ControlCommand(reloader.preview),
        **context.pipeline.health_commands.commands,
    }
    return {"control socket": ControlServer(machine.root.path(CONTROL_SOCKET), commands, clock).run}


def log(context: ConsumerContext) -> Tasks:
    """Logs each new problem and history event."""
    return {
        "problem log": partial(log_problems, context.statuses),
        "event log": partial(log_events, context.statuses),
    }


# The tasks start in this order. The device plugin is first, since returning pods wait for it.
CONSUMERS: tuple[Callable[[ConsumerContext], Tasks], ...] = (
    device_plugin,
    node,
    exporter,
    control,
    log,
)
