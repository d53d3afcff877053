"""The doctor's check of who may open a GPU's device nodes in a container."""

from collections.abc import Iterator, Sequence

from gpunode.model import Problem, ProblemId, Severity, Stage, problem_ids
from gpunode.util.root import Root
from gpunode.util.text import listed

WHY = "Otherwise a pod that does not run as root cannot open its GPU."


def examine_access(
    root: Root, nodes: Sequence[str], kind: str, group_id: str, root_only_fix: str
) -> Iterator[Problem]:
    """Yields a finding unless every user may open the nodes, whose group and mode a pod inherits.

    `kind` names the nodes in the finding `group_id`, which says what group a pod needs.
    """
    stats = {node: root.path(node).stat() for node in nodes}
    private = {node: status for node, status in stats.items() if status.st_mode & 0o006 != 0o006}
    closed = [
        node
        for node, status in private.items()
        if status.st_mode & 0o060 != 0o060 or not status.st_gid
    ]
    if closed:
        seen = f"only root may open {listed(closed, 3)}"
        yield Problem(problem_ids.DEVICES_ROOT_ONLY, Severity.WARNING, seen, root_only_fix, why=WHY)
    elif groups := sorted({status.st_gid for status in private.values()}):
        seen = f"the {kind} nodes belong to the group {listed(map(str, groups))}"
        fix = f"Give such pods `securityContext.supplementalGroups: {groups}`."
        yield Problem(
            ProblemId(group_id), Severity.NOTE, seen, fix, why=WHY, found_at=Stage.DEVICES
        )
