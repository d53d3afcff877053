"""CI may skip a long lab test only if it has passed with the paths that it covers as they are."""

import pytest

from lab.selection import ANY_PLAYBOOK, COVERED_PATHS, RECORD, TESTS, Selection
from lab.support import PROJECT, LabError

TEST = "test_x.py::test_x"
TASKS = "roles/x/tasks/main.yml"


@pytest.fixture
def project(tmp_path):
    for name in (f"{TESTS}/test_x.py", TASKS, RECORD, *(f"{path}/file" for path in ANY_PLAYBOOK)):
        write(tmp_path / name, "{}")
    return tmp_path


def write(path, text="changed"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def selection(project):
    return Selection(project, {TEST: ["roles/x"]})


def test_a_test_runs_until_it_has_passed_and_again_after_a_failure(project):
    assert not selection(project).is_unchanged(TEST)
    selection(project).record(TEST, has_passed=True)
    assert selection(project).is_unchanged(TEST)
    selection(project).record(TEST, has_passed=False)
    assert not selection(project).is_unchanged(TEST)


def test_a_test_that_is_not_listed_always_runs(project):
    selection(project).record("test_x.py::test_other", has_passed=True)
    assert not selection(project).is_unchanged("test_x.py::test_other")


@pytest.mark.parametrize(
    ("path", "is_covered"),
    [
        (TASKS, True),
        ("roles/x/tasks/new.yml", True),
        ("plugins/file", True),
        (f"{TESTS}/test_x.py", True),
        ("roles/y/tasks/main.yml", False),
        ("plugins/__pycache__/file.pyc", False),
    ],
)
def test_only_a_change_to_a_covered_path_makes_it_run_again(project, path, is_covered):
    selection(project).record(TEST, has_passed=True)
    write(project / path)
    assert selection(project).is_unchanged(TEST) is not is_covered


def test_an_edit_during_the_run_is_not_recorded_as_tested(project):
    running = selection(project)
    write(project / TASKS)
    running.record(TEST, has_passed=True)
    assert not selection(project).is_unchanged(TEST)


def test_a_path_that_has_moved_is_an_error(project):
    (project / "roles/x").rename(project / "roles/y")
    with pytest.raises(LabError, match="roles/x does not exist"):
        selection(project)


def test_every_listed_test_and_path_exists():
    Selection()  # This raises for a path that does not exist.
    for test in COVERED_PATHS:
        file, name = test.split("::")
        assert f"def {name}(" in (PROJECT / TESTS / file).read_text()
