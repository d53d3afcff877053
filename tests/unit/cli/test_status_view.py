"""Text from the host is never interpreted, in the metrics or on the terminal."""

from hypothesis import example, given
from hypothesis import strategies as st

from gpunode.cli.status_view import print_status
from gpunode.daemon.control.views import describe_status
from gpunode.model import Allocation, Gpu, Inventory, Snapshot, Status
from helpers.metrics import scrape

SPECIAL_CHARACTERS = '[bold]A"\\\n\x1b[2J:smile:'


def status_with(text):
    gpu = Gpu("GPU-a", 0, "0000:ab:00.0", text, meters={"temperature_celsius": 40})
    inventory = Inventory("nvidia", "nvidia.com/gpu", gpus=(gpu,))
    allocation = Allocation("nvidia.com/gpu", ("GPU-a",), f"default/{text}", container=text)
    return Status(Snapshot((inventory,)), allocations=(allocation,))


@given(st.text(st.sampled_from('a"\\\n{}=, #n0.é'), min_size=1))
@example(SPECIAL_CHARACTERS)
def test_any_name_survives_as_a_metric_label(text):
    labels = scrape(status_with(text)).one("DCGM_FI_DEV_GPU_TEMP").labels

    assert (labels["modelName"], labels["pod"], labels["container"]) == (text, text, text)


def test_only_the_undecodable_bytes_of_a_name_are_replaced():
    assert scrape(status_with("A\udcffB")).one("gpunode_gpu_info").labels["product"] == "A?B"


def test_the_table_shows_no_markup_emoji_or_escape_sequence(capsys):
    print_status(describe_status(status_with(SPECIAL_CHARACTERS)))

    shown = capsys.readouterr().out
    assert '[bold]A"\\??[2J:smile:  0000:ab:00.0' in shown
    assert 'default/[bold]A"\\??[2J:smile:' in shown
