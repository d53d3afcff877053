"""Chooses partitions from as few GPUs as possible.

A GPU is an index into a table of scores. Among the choices with the fewest GPUs, the best has the
most pairs of partitions on one GPU. Ties go to the best-connected GPUs, and then to the choice that
leaves the fewest free partitions on those GPUs.
"""

from collections.abc import Sequence
from itertools import combinations

from gpunode.resources.placement.grouping import Scores


def pack(scores: Scores, free: Sequence[int], required: Sequence[int], needed: int) -> list[int]:
    """Returns how many partitions to take from each GPU, in order to get `needed` more.

    By GPU, `free` counts the free partitions, and `required` those that the container has already.
    """

    def rank(taken: list[int]) -> tuple[int, ...]:
        sizes = {gpu: size for gpu, count in enumerate(taken) if (size := count + required[gpu])}
        together = sum(size * size for size in sizes.values())
        apart = sum(scores[a][b] * sizes[a] * sizes[b] for a, b in combinations(sizes, 2))
        return -len(sizes), together, apart, -sum(free[gpu] - taken[gpu] for gpu in sizes)

    required_gpus = [gpu for gpu, count in enumerate(required) if count]
    seeds = ([*required_gpus, gpu] for gpu, count in enumerate(free) if count)
    return max((_filled(scores, free, seed, needed) for seed in seeds), key=rank, default=[*free])


def _filled(scores: Scores, free: Sequence[int], seed: Sequence[int], needed: int) -> list[int]:
    """Takes partitions from the seed's GPUs first, and then from the best GPU that is left."""
    taken, gains = [0] * len(free), [0] * len(free)
    queue = list(dict.fromkeys(seed))
    left = [gpu for gpu, count in enumerate(free) if count]
    while needed and left:
        gpu = queue.pop(0) if queue else _best(left, free, gains, needed)
        taken[gpu] = min(free[gpu], needed)
        needed -= taken[gpu]
        left = [candidate for candidate in left if candidate != gpu]
        gains = [gain + score for gain, score in zip(gains, scores[gpu], strict=True)]
    return taken


def _best(left: Sequence[int], free: Sequence[int], gains: Sequence[int], needed: int) -> int:
    return max(left, key=lambda gpu: (min(free[gpu], needed), gains[gpu], -free[gpu]))
