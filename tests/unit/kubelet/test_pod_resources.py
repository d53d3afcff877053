"""The pod-resources client returns None if kubelet does not answer, and raises for our faults."""

import logging
import sys

import pytest

from gpunode.kubelet.pod_resources import PodResourcesClient
from gpunode.util.clock import Clock
from gpunode.util.root import Root

pytestmark = pytest.mark.parametrize(
    "ask", [PodResourcesClient.list_pods, PodResourcesClient.list_advertised]
)


async def test_without_kubelet_the_answer_is_none_and_the_cause_is_logged(ask, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "gpunode")

    assert await ask(PodResourcesClient(Root(tmp_path), Clock())) is None
    assert "pod-resources API gave no answer: " in caplog.text


@pytest.mark.parametrize("module", ["gpunode.kubelet.api.podresources_pb2", "grpclib.client"])
async def test_a_broken_install_is_not_blamed_on_kubelet(ask, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(ImportError, match=module):
        await ask(PodResourcesClient(Root(tmp_path), Clock()))
