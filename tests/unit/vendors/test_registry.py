"""What must agree with the list of vendors."""

import json

from gpunode.vendors.registry import VENDORS
from lab.support import PROJECT


def test_a_pool_can_select_every_vendor():
    schema = json.loads((PROJECT / "agent/gpunode/config/schema.json").read_text())

    choices = schema["properties"]["pools"]["items"]["properties"]["vendor"]["enum"]

    assert choices == [vendor.name for vendor in VENDORS]
