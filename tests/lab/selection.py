"""Decides which of the lab's longest tests CI runs, from the paths that have changed.

Each of these tests runs a playbook for several minutes, and together they would bring CI close to
its time limit. When one passes, a digest of the paths that it covers is written to `passed.json`.
CI runs it again once those paths have another digest.
"""

import hashlib
import json

from lab.support import PROJECT, LabError

RECORD = "tests/lab/passed.json"
TESTS = "tests/molecule/default/tests"

ANY_PLAYBOOK = ["playbooks", "plugins", "roles/gpunode_common", "packaging/payload"]
ANY_ROLLOUT = [
    *("roles/gpunode_fleet", "roles/gpunode_verify"),
    *("agent/gpunode/fleet", "agent/gpunode/k8s", "agent/gpunode/cli/fleet.py"),
]
THE_PACKAGE = ["roles/gpunode_agent", "packaging/debian"]
# Each test also covers its own file and ANY_PLAYBOOK.
COVERED_PATHS = {
    "test_driver.py::test_an_upgrade_drains_reboots_keeps_the_mig_devices_and_uncordons": [
        *ANY_ROLLOUT,
        *("roles/gpunode_upgrade", "roles/gpunode_driver", "agent/gpunode/cli/driver.py"),
        *("agent/gpunode/vendors/nvidia/install", "agent/gpunode/vendors/nvidia/mig"),
        "agent/gpunode/host",
    ],
    "test_getting_started.py::test_the_getting_started_page_leads_to_a_running_gpu_pod": [
        *("docs/getting-started.md", "Makefile", "ansible.cfg", "requirements/deploy.txt"),
    ],
    "test_install_and_reset.py::"
    "test_reset_leaves_the_files_and_the_node_as_they_were_and_the_pod_running": [
        *THE_PACKAGE,
        *("roles/gpunode_kernel", "roles/gpunode_runtime", "roles/gpunode_verify"),
        *("agent/gpunode/host", "agent/gpunode/runtime", "agent/gpunode/node"),
    ],
    "test_migration.py::test_a_migration_and_a_rollback_harm_the_pods_of_neither_plugin": [
        *ANY_ROLLOUT,
        *THE_PACKAGE,
        *("roles/gpunode_migrate", "roles/gpunode_driver", "agent/gpunode/cli/migration.py"),
        *("agent/gpunode/migration", "agent/gpunode/vendors/operators"),
    ],
    "test_rollouts.py::test_an_upgrade_of_the_agent_keeps_its_faults": [*ANY_ROLLOUT, *THE_PACKAGE],
    "test_rollouts.py::test_a_mig_change_spares_the_pods_of_the_other_gpus": [
        *ANY_ROLLOUT,
        *("roles/gpunode_mig", "roles/gpunode_driver", "agent/gpunode/cli/mig.py"),
        "agent/gpunode/vendors/nvidia/mig",
    ],
}


class Selection:
    """The tests' digests as they are now, and those with which they last passed."""

    def __init__(self, project=PROJECT, covered_paths=COVERED_PATHS):
        self._record = project / RECORD
        # These are taken before any test runs, so that a later edit is not recorded as tested.
        self._digests = {
            test: _digest(project, [f"{TESTS}/{test.partition('::')[0]}", *ANY_PLAYBOOK, *paths])
            for test, paths in covered_paths.items()
        }

    def is_unchanged(self, test):
        """Whether this is one of the long tests, and has passed with its paths as they are."""
        return test in self._digests and self._passed().get(test) == self._digests[test]

    def record(self, test, has_passed):
        """Records a long test's result. After a failure, CI runs the test whatever has changed."""
        if test in self._digests:
            passed = self._passed() | {test: self._digests[test] if has_passed else None}
            known = {name: passed[name] for name in self._digests if passed.get(name)}
            self._record.write_text(json.dumps(known, indent=2) + "\n")

    def _passed(self):
        return json.loads(self._record.read_text()) if self._record.exists() else {}


def _digest(project, paths):
    digest = hashlib.sha256()
    for file in sorted({file for path in paths for file in _files(project / path)}):
        digest.update(f"{file.relative_to(project)}\0".encode())
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _files(path):
    if not path.exists():
        raise LabError(f"{path} does not exist; update tests/lab/selection.py")
    found = [path] if path.is_file() else path.rglob("*")
    return [file for file in found if file.is_file() and "__pycache__" not in file.parts]
