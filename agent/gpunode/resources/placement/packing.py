"""Takes slices from as few GPUs as can be.

GPUs are numbers into a table of scores. Among the fewest, the best have the most pairs of slices on
one GPU, then talk best, and then leave the fewest slices stranded beside them.
"""

from collections.abc import Sequence
from itertools import combinations

from gpunode.resources.placement.grouping import Scores


def pack(scores: Scores, free: Sequence[int], held: Sequence[int], needed: int) -> list[int]:
    """How many to take from each GPU. `held` are those that the container has already."""

    def merit(taken: list[int]) -> tuple[int, ...]:
        sizes = {gpu: size for gpu, n in enumerate(taken) if (size := n + held[gpu])}
        together = sum(size * size for size in sizes.values())
        apart = sum(scores[a][b] * sizes[a] * sizes[b] for a, b in combinations(sizes, 2))
        return -len(sizes), together, apart, -sum(free[gpu] - taken[gpu] for gpu in sizes)

    own = [gpu for gpu, count in enumerate(held) if count]
    seeds = ([*own, gpu] for gpu, count in enumerate(free) if count)
    return max((_filled(scores, free, seed, needed) for seed in seeds), key=merit, default=[*free])


def _filled(scores: Scores, free: Sequence[int], seed: Sequence[int], needed: int) -> list[int]:
    """Empty the seed's GPUs, and then each time the one that brings the most."""
    taken, gains = [0] * len(free), [0] * len(free)
    queue = list(dict.fromkeys(seed))
    left = [gpu for gpu, count in enumerate(free) if count]
    while needed and left:
        gpu = queue.pop(0) if queue else _best(left, free, gains, needed)
        taken[gpu] = min(free[gpu], needed)
        needed -= taken[gpu]
        left = [each for each in left if each != gpu]
        gains = [gain + score for gain, score in zip(gains, scores[gpu], strict=True)]
    return taken


def _best(left: Sequence[int], free: Sequence[int], gains: Sequence[int], needed: int) -> int:
    return max(left, key=lambda gpu: (min(free[gpu], needed), gains[gpu], -free[gpu]))
