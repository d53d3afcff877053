"""`gpunode adopt` leaves its file as it was, whichever step fails after the write."""

from unittest.mock import Mock

import pytest

from gpunode.config.settings import ADOPTED_FILE
from gpunode.migration.adopted_file import write_adopted_file
from gpunode.util.errors import GpunodeError
from gpunode.util.files import read_exactly
from gpunode.util.root import Root

MISMATCH = {"fits": False, "adoption": {"nvidia": {"deviceIds": "index"}}, "obstacles": ["IDs"]}
STOPPED = GpunodeError("the agent does not answer")


@pytest.mark.parametrize("before", [None, "# An earlier adoption.\r\n"])
@pytest.mark.parametrize(
    ("previews", "reloads", "expected"),
    [
        ([MISMATCH], [STOPPED, GpunodeError("busy")], "(?s)does not answer.*again: busy"),
        ([MISMATCH, MISMATCH], [None, STOPPED], "(?s)prevent a match.*again: the agent does not"),
        ([MISMATCH, STOPPED], [None, None], "does not answer"),
        ([MISMATCH, KeyboardInterrupt("interrupted")], [None, None], "interrupted"),
        ([MISMATCH, MISMATCH], [None, None], "prevent a match"),
    ],
)
def test_a_failure_puts_the_file_back_and_reloads(tmp_path, before, previews, reloads, expected):
    root, reload = Root(tmp_path), Mock(side_effect=reloads)
    path = root.path(ADOPTED_FILE)
    path.parent.mkdir(parents=True)
    if before is not None:
        path.write_bytes(before.encode())

    with pytest.raises((GpunodeError, KeyboardInterrupt), match=expected):
        write_adopted_file(root, Mock(side_effect=previews), reload, dry_run=False)

    assert read_exactly(path) == before
    assert reload.call_count == 2
