"""Reading mig-parted's layout files, and the stored layout in mig.json."""

import os
import textwrap
from pathlib import Path

import pytest
import yaml

from gpunode.config.compat.mig_parted import read_layout
from gpunode.util.errors import GpunodeError
from gpunode.util.root import Root
from gpunode.vendors.nvidia.mig import store
from gpunode.vendors.nvidia.mig.placement import resolve_layout
from gpunode.vendors.nvidia.mig.state import GpuInstance, GpuLayout, MigGpu

A100, H100, DISPLAY = 0x20B010DE, 0x233010DE, 0x1FB010DE
FILE = """\
version: v1
mig-configs:
  small:
    - {devices: all, mig-enabled: true, mig-devices: {1g.10gb: 7}}
    - {devices: all, device-filter: "0x20B010DE", mig-enabled: true, mig-devices: {1g.10gb: 4}}
    - {devices: [2], mig-enabled: false}
"""


def gpus(*models):
    return [
        MigGpu(
            index, address=str(index), pci_id=model, is_enabled=None if model == DISPLAY else False
        )
        for index, model in enumerate(models)
    ]


def read(root, text, name=None):
    (root / "layouts.yaml").write_text(text)
    return read_layout(root / "layouts.yaml", name)


@pytest.mark.parametrize(
    "text",
    [FILE, "kind: ConfigMap\ndata:\n  config.yaml: |\n" + textwrap.indent(FILE, "    ")],
    ids=["bare", "ConfigMap"],
)
def test_the_last_entry_that_selects_a_gpu_applies(root, text):
    targets = resolve_layout(read(root, text), gpus(A100, H100, H100, DISPLAY))

    assert [*map(str, targets.values())] == ["4 x 1g.10gb", "7 x 1g.10gb", "MIG off"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("mig-enabled: false", "mig-enable: false", ":6: .*did you mean"),
        ("1g.10gb: 7", "1g10gb: 7", "'1g10gb' is not a MIG profile"),
        ("true, mig-devices: {1g.10gb: 7", "false, mig-devices: {1g.10gb: 7", "is false"),
        ("[2]", "[9]", "names GPU 9"),
        ("[2], mig-enabled: false", "[1], mig-enabled: true", "GPU 1, which does not support MIG"),
        ("small", "smaller", "no layout 'small'; there are smaller"),
        ("version: v1", "", "version: missing"),
    ],
)
def test_a_mistake_in_a_layout_is_explained(root, old, new, cause):
    with pytest.raises(GpunodeError, match=cause):
        resolve_layout(read(root, FILE.replace(old, new), "small"), gpus(H100, DISPLAY, H100))


@pytest.mark.parametrize("name", ["default", "dgx-station", "example"])
def test_mig_parteds_own_files_are_read(name):
    if "GPUNODE_SAMPLES" not in os.environ:
        pytest.skip("GPUNODE_SAMPLES is not set")
    path = Path(os.environ["GPUNODE_SAMPLES"], f"other/mig-parted-{name}.yaml")
    layouts = yaml.safe_load(path.read_text())["mig-configs"]

    for layout in [*layouts][::4]:
        expected = [entry.get("mig-devices") or {} for entry in layouts[layout]]
        assert [entry.devices for entry in read_layout(path, layout)] == expected


def test_a_stored_layout_of_format_1_is_loaded(root):
    (root / "var/lib/gpunode").mkdir(parents=True)
    (root / store.FILE[1:]).write_text("""{"format": 1, "gpus": {
        "0000:07:00.0": {"is_enabled": true, "devices": {"1c.2g.10gb": 2},
                         "instances": [{"shape": "2g.10gb", "start": 4, "computes": [1, 1]}]},
        "0000:0f:00.0": {"is_enabled": false, "devices": {}, "instances": null}}}""")

    assert store.load(Root(root)) == {
        "0000:07:00.0": GpuLayout(True, {"1c.2g.10gb": 2}, (GpuInstance("2g.10gb", 4, (1, 1)),)),
        "0000:0f:00.0": GpuLayout(False),
    }
