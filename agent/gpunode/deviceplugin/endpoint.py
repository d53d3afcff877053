"""Keeps one resource registered with kubelet, which means that its ListAndWatch stream is open."""

import contextlib
import logging
import zlib
from collections.abc import AsyncIterator
from pathlib import Path

from grpclib import GRPCError
from grpclib.client import Channel

from gpunode.deviceplugin import responses
from gpunode.deviceplugin.handover import Handover
from gpunode.deviceplugin.metrics import AllocateRecorder
from gpunode.deviceplugin.server import PluginServer
from gpunode.deviceplugin.service import DevicePlugin
from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.kubelet.api.deviceplugin_grpc import RegistrationStub
from gpunode.kubelet.sockets import KUBELET_SOCKET, FileIdentity, identity, probe
from gpunode.model import Problem, Severity, Snapshot, Status, problem_ids
from gpunode.resources.injection.cdi_watch import CdiWatch
from gpunode.util.backoff import Backoff
from gpunode.util.clock import Clock
from gpunode.util.errors import describe
from gpunode.util.status_store import StatusStore
from gpunode.util.tasks import first_of
from gpunode.util.watchable import Watchable

log = logging.getLogger(__name__)

# The longest resource name in a socket's name, since a socket's whole path is limited to 107 bytes.
MAX_NAME_LENGTH = 36
MAX_RETRY = 0.5
# Kubelet creates its socket a moment before it listens, and no inotify event marks the listening.
FIRST_RETRY = 0.001
# Older kubelets drop a new connection if they notice the end of the old one after it is made.
SETTLE_TIME = 0.1
# Kubelet connects back to the plugin during Register, and allows itself 10 s for that.
REGISTER_DEADLINE = 12
# How long kubelet may take to open its stream after Register. It doubles after each timeout.
MIN_STREAM_DEADLINE = 1
MAX_STREAM_DEADLINE = 16
HANG_UP_DEADLINE = 0.5


def socket_name(resource: str) -> str:
    """Returns the name of a resource's socket. A long name is shortened and given a checksum."""
    name = resource.replace("/", "_")
    if len(name) > MAX_NAME_LENGTH:
        name = f"{name[: MAX_NAME_LENGTH - 9]}-{zlib.crc32(resource.encode()):08x}"
    return f"gpunode-{name}.sock"


class Endpoint:
    """Owns one resource's socket, and registers it with kubelet again whenever that is needed."""

    def __init__(
        self,
        resource: str,
        directory: Path,
        changes: Watchable[int],
        snapshots: Watchable[Snapshot],
        recorder: AllocateRecorder,
        cdi: CdiWatch,
        handover: Handover,
        statuses: StatusStore,
        clock: Clock,
    ) -> None:
        self._resource = resource
        self._kubelet = directory / KUBELET_SOCKET
        self._socket = directory / socket_name(resource)
        self._changes = changes
        self._snapshots = snapshots
        self._recorder = recorder
        self._cdi = cdi
        self._handover = handover
        self._statuses = statuses
        self._clock = clock
        self._stream_deadline = MIN_STREAM_DEADLINE

    async def run(self) -> None:
        try:
            while True:
                kubelet = await self._wait_until_registrable()
                pause = SETTLE_TIME
                try:
                    await self._serve(kubelet)
                except OSError as error:
                    self._report(self._registration_failed(error))
                    pause = MAX_RETRY
                await first_of(self._clock.sleep(pause), self._replaced({self._kubelet: kubelet}))
        finally:
            self._report(None)

    async def _wait_until_registrable(self) -> FileIdentity:
        """Waits until kubelet listens and we may register. Returns its socket identity."""
        while True:
            if self._must_wait(self._statuses.value):
                self._report(None)
                await self._statuses.until(lambda status: not self._must_wait(status))
            kubelet = await self._wait_for_kubelet()
            # The snapshot is rebuilt straight after this, before kubelet can ask for the list.
            await self._recorder.allocations.catch_up()
            if not self._must_wait(self._statuses.value):
                return kubelet

    def _must_wait(self, status: Status) -> bool:
        return status.is_on_standby(self._resource)

    async def _must_register_again(self) -> None:
        """Returns when shadow mode begins, or a conflicting plugin has come and gone.

        Our stream stays open while that plugin runs, since an older kubelet would drop the new
        plugin too if we closed it.
        """
        await self._statuses.until(self._must_wait)
        await self._statuses.until(lambda s: s.snapshot.is_shadow or not self._must_wait(s))

    async def _wait_for_kubelet(self) -> FileIdentity:
        backoff = Backoff(FIRST_RETRY, MAX_RETRY)
        while True:
            kubelet = identity(self._kubelet)
            try:
                probe(self._kubelet)
            except OSError as error:
                self._report(self._kubelet_absent(error))
            else:
                return kubelet
            delay = backoff.next_delay()
            await first_of(self._clock.sleep(delay), self._replaced({self._kubelet: kubelet}))
            if identity(self._kubelet) != kubelet:
                backoff.reset()

    async def _serve(self, kubelet: FileIdentity) -> None:
        """Registers, and returns once the registration has ended for any reason."""
        async with self._listening() as service:
            sockets = {self._kubelet: kubelet, self._socket: identity(self._socket)}
            await first_of(
                self._keep_stream(service), self._replaced(sockets), self._must_register_again()
            )

    @contextlib.asynccontextmanager
    async def _listening(self) -> AsyncIterator[DevicePlugin]:
        service = DevicePlugin(self._resource, self._snapshots, self._recorder, self._cdi)
        server = PluginServer(self._socket, service)
        try:
            await server.start(self._handover.take(self._socket))
            self._handover.servers.add(server)
            yield service
        finally:
            self._handover.servers.discard(server)
            server.hang_up()
            try:
                if server.is_watched:
                    closed = service.stream_closed.wait()
                    await first_of(closed, self._clock.sleep(HANG_UP_DEADLINE))
            finally:
                server.close()

    async def _keep_stream(self, service: DevicePlugin) -> None:
        """Registers, waits for kubelet to open its stream, and returns when that closes."""
        await self._clock.within(REGISTER_DEADLINE, self._register())
        try:
            await self._clock.within(self._stream_deadline, service.stream_opened.wait())
        except TimeoutError:
            # Allow longer next time, so that a kubelet which is only slow gets through.
            self._stream_deadline = min(2 * self._stream_deadline, MAX_STREAM_DEADLINE)
            raise TimeoutError("kubelet accepted it, but did not ask for the devices") from None
        self._stream_deadline = MIN_STREAM_DEADLINE

        log.info(
            "kubelet is watching %s", self._resource, extra={"GPUNODE_RESOURCE": self._resource}
        )
        self._report(None, connected=True)
        try:
            await service.stream_closed.wait()
        finally:
            self._report(self._reconnecting())

    async def _register(self) -> None:
        request = api.RegisterRequest(
            version="v1beta1",
            endpoint=self._socket.name,
            resource_name=self._resource,
            options=responses.OPTIONS,
        )
        try:
            async with Channel(path=str(self._kubelet)) as channel:
                await RegistrationStub(channel).Register(request)
        except GRPCError as error:
            raise ConnectionError(f"kubelet answered: {error.message}") from error
        except Exception as error:
            # If the peer dies during a call, grpclib raises many types, even AttributeError.
            raise ConnectionError(f"the call was interrupted: {describe(error)}") from error

    async def _replaced(self, files: dict[Path, FileIdentity]) -> None:
        """Returns once any of these files has been created, replaced or deleted."""
        await self._changes.until(
            lambda _count: any(identity(path) != known for path, known in files.items())
        )

    def _report(self, problem: Problem | None, connected: bool = False) -> None:
        others = self._statuses.value.connected_resources - {self._resource}
        self._statuses.connected_resources.set(others | {self._resource} if connected else others)
        self._statuses.set_problems(f"plugin {self._resource}", problem)

    def _kubelet_absent(self, error: OSError) -> Problem:
        seen = (
            f"{self._resource} is not registered, since kubelet does not answer at "
            f"{self._kubelet}: {describe(error)}"
        )
        fix = "Start kubelet, or join the node to a cluster; gpunode registers by itself."
        return Problem(problem_ids.KUBELET_ABSENT, Severity.WARNING, seen, fix)

    def _reconnecting(self) -> Problem:
        seen = f"kubelet is no longer watching {self._resource}"
        fix = "Wait: gpunode registers again by itself."
        return Problem(problem_ids.KUBELET_RECONNECTING, Severity.WARNING, seen, fix)

    def _registration_failed(self, error: OSError) -> Problem:
        seen = f"registering {self._resource} failed: {describe(error)}"
        fix = "Read kubelet's log. gpunode keeps trying."
        return Problem(problem_ids.KUBELET_REGISTRATION_FAILED, Severity.FAULT, seen, fix)
