"""Which of the free GPUs a container should get."""

from collections.abc import Sequence

from gpunode.model import Gpu


def prefer(
    gpus: Sequence[Gpu], available: Sequence[str], required: Sequence[str], size: int
) -> list[str]:
    """Span as few NUMA nodes as possible, and leave the larger free groups for later pods.

    Any request has an answer, if only a short one, which kubelet then fills up itself.
    """
    chosen = list(dict.fromkeys(required))
    candidates = set(available) - set(chosen)
    groups: dict[int | None, list[str]] = {}
    for gpu in gpus:
        if gpu.healthy and gpu.id in candidates:
            groups.setdefault(gpu.numa_node, []).append(gpu.id)
    occupied = {gpu.numa_node for gpu in gpus if gpu.id in chosen}

    while groups and (needed := size - len(chosen)) > 0:
        nodes = [node for node in groups if node in occupied] or list(groups)
        if sufficient := [node for node in nodes if len(groups[node]) >= needed]:
            best = min(sufficient, key=lambda node: len(groups[node]))
        else:
            best = max(nodes, key=lambda node: len(groups[node]))
        chosen += groups.pop(best)[:needed]
    return chosen
