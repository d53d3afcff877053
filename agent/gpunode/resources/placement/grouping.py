"""Chooses a group of well-connected whole GPUs, and leaves good groups for later pods.

A GPU is an index into a table of scores. The best group is one that belongs to the best division of
all free GPUs into groups of its size. Ties go to the group with the best score of its own, and then
to the one that is least connected to the other GPUs.
"""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations
from operator import add

Scores = Sequence[Sequence[int]]
Group = tuple[int, ...]
# With more GPUs there are too many divisions to compare, so a group is grown from each GPU instead.
MAX_EXACT = 8


def best_group(scores: Scores, required: Sequence[int], size: int) -> Group:
    """Returns the best group of `size` GPUs that includes the required ones.

    `size` must be more than the number of required GPUs, and less than the number of all GPUs.
    """
    return cached_best_group(tuple(map(tuple, scores)), tuple(required), size)


@lru_cache(maxsize=256)  # A host gets the same few requests again and again.
def cached_best_group(scores: Scores, required: Group, size: int) -> Group:
    all_gpus = tuple(range(len(scores)))
    others = _without(all_gpus, required)
    total_scores = [sum(row) for row in scores]

    @cache
    def score(group: Group) -> int:
        return sum(scores[first][second] for first, second in combinations(group, 2))

    @cache
    def best_division(free: Group) -> int:
        if len(free) <= size:
            return score(free)
        return max(
            score(group) + best_division(_without(free, group)) for group in _with_first(free, size)
        )

    def own_rank(group: Group) -> tuple[int, int]:
        return score(group), -sum(total_scores[gpu] for gpu in group)

    def rank(group: Group) -> tuple[int, ...]:
        return score(group) + best_division(_without(all_gpus, group)), *own_rank(group)

    if len(scores) > MAX_EXACT:
        return max((_grown(scores, (*required, gpu), size) for gpu in others), key=own_rank)
    rests = combinations(others, size - len(required))
    return max((tuple(sorted((*required, *rest))) for rest in rests), key=rank)


def _without(group: Group, taken: Sequence[int]) -> Group:
    return tuple(gpu for gpu in group if gpu not in taken)


def _with_first(free: Group, size: int) -> Iterator[Group]:
    """Yields each group that the first free GPU can be in: a full one, or the one short group."""
    for length in {size, len(free) % size or size}:
        yield from ((free[0], *rest) for rest in combinations(free[1:], length - 1))


def _grown(scores: Scores, seed: Group, size: int) -> Group:
    """Returns the seed, grown to `size` by repeatedly adding the GPU that adds the most score."""
    group, left = list(seed), [gpu for gpu in range(len(scores)) if gpu not in seed]
    gains = [sum(column) for column in zip(*(scores[gpu] for gpu in seed), strict=True)]
    while len(group) < size:
        group.append(best := max(left, key=gains.__getitem__))
        left.remove(best)
        gains = list(map(add, gains, scores[best]))
    return tuple(sorted(group))
