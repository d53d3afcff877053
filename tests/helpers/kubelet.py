"""Kubelet's side of the device-plugin API, in grpcio, so that a second gRPC library tests ours."""

import base64
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc

from gpunode.kubelet.api import deviceplugin_pb2 as api
from gpunode.kubelet.api import podresources_pb2 as pod_api
from gpunode.util.files import write_atomically
from lab.support import LabError, wait_for


@dataclass
class PluginSession:
    """One registration of a plugin, and the ListAndWatch stream that followed it."""

    request: api.RegisterRequest
    channel: grpc.Channel
    options: api.DevicePluginOptions = None
    stream: object = None
    lists: list = field(default_factory=list)
    listed_at: float = None
    ended: bool = False

    def call(self, method, request, response_type):
        path = f"/v1beta1.DevicePlugin/{method}"
        rpc = self.channel.unary_unary(
            path, type(request).SerializeToString, response_type.FromString
        )
        return rpc(request, timeout=30)

    def allocate(self, *containers):
        request = api.AllocateRequest(
            container_requests=[{"device_ids": ids} for ids in containers]
        )
        return self.call("Allocate", request, api.AllocateResponse).container_responses

    def prefer(self, available, size, required=()):
        request = api.PreferredAllocationRequest()
        request.container_requests.add(
            available_device_ids=available, must_include_device_ids=required, allocation_size=size
        )
        response = self.call("GetPreferredAllocation", request, api.PreferredAllocationResponse)
        return list(response.container_responses[0].device_ids)

    @property
    def healthy(self):
        return [device.id for device in self.lists[-1] if device.health == "Healthy"]

    def watch(self):
        self.stream = self.channel.unary_stream(
            "/v1beta1.DevicePlugin/ListAndWatch",
            api.Empty.SerializeToString,
            api.ListAndWatchResponse.FromString,
        )(api.Empty())
        threading.Thread(target=self._receive, daemon=True).start()

    def _receive(self):
        try:
            for response in self.stream:
                self.listed_at = self.listed_at or time.perf_counter()
                self.lists.append(list(response.devices))
        except grpc.RpcError:
            pass
        self.ended = True


class Kubelet:
    """A kubelet that accepts registrations, and reports whatever pods a test gives it."""

    def __init__(self, root):
        self.directory = root / "var/lib/kubelet/device-plugins"
        self.socket = self.directory / "kubelet.sock"
        self.sessions = []
        self.refusal = None
        self.registration_delay = 0
        self.opens_streams = True
        self.pods = {}
        self._server = self._pod_server = None

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        for stale in self.directory.glob("*.sock"):
            stale.unlink(missing_ok=True)
        register = grpc.unary_unary_rpc_method_handler(
            self._register, api.RegisterRequest.FromString, api.Empty.SerializeToString
        )
        service = grpc.method_handlers_generic_handler(
            "v1beta1.Registration", {"Register": register}
        )
        self._server = grpc.server(ThreadPoolExecutor(2), [service])
        self._server.add_insecure_port(f"unix:{self.socket}")
        self._server.start()

    def stop(self):
        for server in filter(None, (self._server, self._pod_server)):
            server.stop(0).wait(30)
        self._server = self._pod_server = None
        for session in self.sessions:
            session.channel.close()

    def bind_only(self):
        """Returns kubelet's socket, bound but not listening."""
        self.directory.mkdir(parents=True, exist_ok=True)
        bound = socket.socket(socket.AF_UNIX)
        bound.bind(str(self.socket))
        return bound

    def connect(self, request):
        options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.insecure_channel(f"unix:{self.directory / request.endpoint}", options)
        return PluginSession(request, channel)

    def watching(self, after=None, timeout=30):
        """Waits for a session other than `after` that has an open stream and a device list."""

        def current():
            latest = self.sessions[-1] if self.sessions else after
            return latest is not after and latest.lists and not latest.ended and latest

        return wait_for("an open ListAndWatch", current, timeout, interval=0.005)

    def session_of(self, name):
        """Returns the open session of the resource with this short name, if there is one."""
        live = (
            session for session in reversed(self.sessions) if session.lists and not session.ended
        )
        return next(
            (session for session in live if session.request.resource_name.endswith(f"/{name}")),
            None,
        )

    def wait_for_healthy(self, counts):
        """Waits until exactly these resources are watched, with these counts of Healthy IDs."""

        def current():
            names = {session.request.resource_name.partition("/")[2] for session in self.sessions}
            return {
                name: len(latest.healthy) for name in names if (latest := self.session_of(name))
            }

        try:
            wait_for(counts, lambda: current() == counts)
        except LabError as error:
            raise LabError(f"{error}; there are {current()}") from None

    def run_pod(self, name, resource="", device_ids=(), container="main"):
        """Adds a container to the pod-resources API, and starts that API if it is not running."""
        namespace, _, short = name.partition("/")
        pod = self.pods.get(name) or pod_api.PodResources(namespace=namespace, name=short)
        pod.containers.add(name=container).devices.add(
            resource_name=resource, device_ids=device_ids
        )
        self.pods[name] = pod
        self.serve_pods()

    def serve_pods(self):
        self._pod_server = self._pod_server or self._serve_pods()

    def checkpoint_pod(self, response=None, uid="uid-1", **device_ids):
        """Writes a checkpoint in which one pod has these device IDs, by short resource name."""
        pod = {"PodUID": uid}
        pod |= (
            {"AllocResp": base64.b64encode(response.SerializeToString()).decode()}
            if response
            else {}
        )
        entries = [
            pod | {"ResourceName": f"nvidia.com/{name}", "DeviceIDs": {"-1": ids}}
            for name, ids in device_ids.items()
        ]
        self.write_checkpoint(entries)

    def checkpoint_pods(self, device_ids_by_uid):
        """Writes a checkpoint in which each pod has its device IDs of nvidia.com/gpu."""
        self.write_checkpoint(
            [
                {"PodUID": uid, "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ids}}
                for uid, ids in device_ids_by_uid.items()
            ]
        )

    def write_checkpoint(self, entries):
        text = json.dumps({"Data": {"PodDeviceEntries": entries or None}})
        write_atomically(self.directory / "kubelet_internal_checkpoint", text)

    def _serve_pods(self):
        (directory := self.directory.with_name("pod-resources")).mkdir(parents=True, exist_ok=True)
        listing = grpc.unary_unary_rpc_method_handler(
            lambda *_: pod_api.ListPodResourcesResponse(pod_resources=[*self.pods.values()]),
            response_serializer=pod_api.ListPodResourcesResponse.SerializeToString,
        )
        allocatable = grpc.unary_unary_rpc_method_handler(
            self._allocatable,
            response_serializer=pod_api.AllocatableResourcesResponse.SerializeToString,
        )
        calls = {"List": listing, "GetAllocatableResources": allocatable}
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", calls)
        server = grpc.server(ThreadPoolExecutor(2), [service])
        server.add_insecure_port(f"unix:{directory}/kubelet.sock")
        server.start()
        return server

    def _allocatable(self, *_call):
        live = {
            session.request.resource_name: session
            for session in self.sessions
            if session.lists and not session.ended
        }
        devices = [
            {"resource_name": name, "device_ids": session.healthy} for name, session in live.items()
        ]
        return pod_api.AllocatableResourcesResponse(devices=devices)

    def _register(self, request, context):
        if self.refusal:
            context.abort(grpc.StatusCode.UNKNOWN, self.refusal)
        time.sleep(self.registration_delay)
        session = self.connect(request)
        session.options = session.call(
            "GetDevicePluginOptions", api.Empty(), api.DevicePluginOptions
        )
        if self.opens_streams:
            session.watch()
        self.sessions.append(session)
        return api.Empty()
