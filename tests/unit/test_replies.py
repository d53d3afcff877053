from google.protobuf.json_format import MessageToDict

from gpunode.hardware.nvidia import inventory, kernel
from gpunode.hardware.nvidia.report import GpuReport, Identity, Report
from gpunode.plugin.replies import allocation


def test_the_reply_is_the_one_that_nvidias_plugin_gave(recorded):
    recording = recorded("allocate-envvar-specs-true")
    uuids = sorted(device["ID"] for device in recording["list_and_watch"]["devices"])
    nodes = frozenset([*kernel.SHARED_NODES, *map(kernel.gpu_node, range(8))])
    report = Report(
        gpus=tuple(GpuReport(n, Identity(uuid, minor=n)) for n, uuid in enumerate(uuids))
    )
    ours = inventory.build_inventory(inventory.KernelView((), True, "", nodes, frozenset()), report)

    for call in recording["calls"][:3]:
        reply = MessageToDict(allocation(ours, call["request"]), preserving_proto_field_name=True)
        assert [reply] == call["response"]["container_responses"]
