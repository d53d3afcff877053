"""What the vendors' doctor checks have in common."""

from collections.abc import Iterator, Sequence

from gpunode.model import Problem, ProblemId, Severity, problem_ids
from gpunode.util.root import Root
from gpunode.util.text import listed

# For each reason that a module cannot run the GPUs, its id if it applies to the next kernel.
_REBOOT_IDS = {
    problem_ids.DRIVER_MODULE_MISSING: problem_ids.REBOOT_MODULE_MISSING,
    problem_ids.DRIVER_HEADERS_MISSING: problem_ids.REBOOT_HEADERS_MISSING,
    problem_ids.DRIVER_DKMS_UNBUILT: problem_ids.REBOOT_DKMS_UNBUILT,
    problem_ids.DRIVER_FIRMWARE_MISSING: problem_ids.REBOOT_FIRMWARE_MISSING,
    problem_ids.DRIVER_MODULE_FOREIGN: problem_ids.REBOOT_MODULE_FOREIGN,
    problem_ids.DRIVER_MODULE_DISABLED: problem_ids.REBOOT_MODULE_DISABLED,
    problem_ids.DRIVER_UNSIGNED: problem_ids.REBOOT_UNSIGNED,
    problem_ids.DRIVER_KEY_NOT_ENROLLED: problem_ids.REBOOT_KEY_NOT_ENROLLED,
    problem_ids.DRIVER_WRONG_FLAVOUR: problem_ids.REBOOT_WRONG_FLAVOUR,
    problem_ids.DRIVER_BRANCH_TOO_NEW: problem_ids.REBOOT_BRANCH_TOO_NEW,
    problem_ids.DRIVER_BRANCH_TOO_OLD: problem_ids.REBOOT_BRANCH_TOO_OLD,
}


def module_fault(problem_id: ProblemId, seen: str, fix: str) -> Problem:
    """Returns a fault that keeps a kernel module from running the GPUs."""
    why = "A GPU can run nothing without its kernel module."
    return Problem(problem_id, Severity.FAULT, seen, fix, why=why)


def module_disabled(module: str, file: str) -> Problem:
    """Returns the fault for a module that a rule in this file forbids loading."""
    seen = f"the {module} module is disabled in {file}"
    return module_fault(problem_ids.DRIVER_MODULE_DISABLED, seen, f"Remove that rule from {file}.")


def reboot_warning(problem_id: ProblemId, seen: str, fix: str) -> Problem:
    """Returns a warning that the GPUs would not work after the next boot."""
    why = "The node would come back from its next reboot without working GPUs."
    return Problem(problem_id, Severity.WARNING, seen, fix, why=why)


def at_next_boot(fault: Problem) -> Problem:
    """Returns the `reboot.*` warning for a module fault that was found in the next kernel."""
    return reboot_warning(_REBOOT_IDS[fault.id], fault.seen, fault.fix)


def examine_access(
    root: Root, nodes: Sequence[str], kind: str, group_problem_id: ProblemId, root_only_fix: str
) -> Iterator[Problem]:
    """Yields a problem unless every user may open the device nodes.

    A container's nodes get the same group and mode as the host's. If a group may open them, the
    problem is a note with `group_problem_id`, whose message calls them "the `kind` nodes".
    """
    why = "Otherwise a pod that does not run as root cannot open its GPU."
    stats = {node: root.path(node).stat() for node in nodes}
    private = {node: status for node, status in stats.items() if status.st_mode & 0o006 != 0o006}
    root_only = [
        node
        for node, status in private.items()
        if status.st_mode & 0o060 != 0o060 or not status.st_gid
    ]
    if root_only:
        seen = f"only root may open {listed(root_only, 3)}"
        yield Problem(problem_ids.DEVICES_ROOT_ONLY, Severity.WARNING, seen, root_only_fix, why=why)
    elif groups := sorted({status.st_gid for status in private.values()}):
        seen = f"the {kind} nodes belong to the group {listed(map(str, groups))}"
        fix = f"Give such pods `securityContext.supplementalGroups: {groups}`."
        yield Problem(group_problem_id, Severity.NOTE, seen, fix, why=why)
