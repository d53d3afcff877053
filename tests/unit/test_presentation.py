"""Text from the host stays text, in metrics and on the terminal."""

from prometheus_client.parser import text_string_to_metric_families

from gpunode.cli.status_view import print_status
from gpunode.daemon.summary import describe_status
from gpunode.exporter.exposition import render
from gpunode.hardware.nvidia.metrics import samples
from gpunode.hardware.nvidia.report import Identity, Telemetry
from gpunode.model import Gpu, Inventory, Snapshot, Status

ODD = '[bold]A"\\\n\x1b[2J:smile:'


def status_with(telemetry):
    gauges = samples(0, Identity("GPU-a", "0000:ab:00.0", ODD), telemetry, "550.1")
    gpu = Gpu("GPU-a", 0, "0000:ab:00.0", ODD, samples=gauges)
    return Status(Snapshot((Inventory("nvidia", "nvidia.com/gpu", gpus=(gpu,)),)), node_name="n1")


def scrape(status):
    families = text_string_to_metric_families(render(status).decode())
    return {sample.name: sample for family in families for sample in family.samples}


def test_series_have_dcgm_exporters_units_and_labels():
    series = scrape(status_with(Telemetry(power_milliwatts=71500, memory_used_bytes=(3 << 20) - 1)))

    assert series["DCGM_FI_DEV_FB_USED"].value == 2
    assert series["DCGM_FI_DEV_POWER_USAGE"].value == 71.5
    assert series["DCGM_FI_DEV_POWER_USAGE"].labels == {
        "gpu": "0",
        "UUID": "GPU-a",
        "pci_bus_id": "00000000:AB:00.0",
        "device": "nvidia0",
        "modelName": ODD,
        "Hostname": "n1",
        "DCGM_FI_DRIVER_VERSION": "550.1",
    }
    assert series["gpunode_simulated"].value == 0


def test_zero_is_a_reading_and_unsupported_is_no_series():
    series = scrape(status_with(Telemetry(gpu_utilization_percent=0)))
    assert [name for name in series if name.startswith("DCGM")] == ["DCGM_FI_DEV_GPU_UTIL"]


def test_the_table_shows_no_markup_emoji_or_escape_sequence(capsys):
    print_status(describe_status(status_with(Telemetry())))
    assert '[bold]A"\\??[2J:smile:  0000:ab:00.0' in capsys.readouterr().out
