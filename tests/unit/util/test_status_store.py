"""Each section of the status has exactly one writer."""

import re
from dataclasses import fields

import pytest

from gpunode.model import Snapshot, Status
from gpunode.util.status_store import Section, StatusStore
from lab.support import PROJECT

SECTIONS = [
    name
    for name, value in vars(StatusStore(Status(Snapshot()))).items()
    if isinstance(value, Section)
]


def test_every_field_of_the_status_is_a_section_or_is_keyed_by_its_writer():
    assert {field.name for field in fields(Status)} - {*SECTIONS} == {"sources", "problems_by_task"}


@pytest.mark.parametrize("section", SECTIONS)
def test_one_module_writes_each_section(section):
    # Any use but a read of `.value` may be a write.
    write = re.compile(rf"statuses\.{section}\b(?!\.value)")
    sources = (PROJECT / "agent/gpunode").rglob("*.py")
    writers = [path for path in sources if write.search(path.read_text())]
    assert len(writers) == 1, writers
