"""Picks a group of GPUs that talk well, and leaves good groups behind.

GPUs are numbers into a table of scores. The best group belongs to the best division of all the
free ones into groups of its size; then it has the best score; then the fewest ties to the rest.
"""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import combinations
from operator import add

Scores = Sequence[Sequence[int]]
Group = tuple[int, ...]
# Beyond this the divisions are too many to weigh, and groups are grown from each GPU instead.
MAX_EXACT = 8


def best_group(scores: Scores, required: Sequence[int], size: int) -> Group:
    """`size` is more than those required, and fewer than there are."""
    return remembered_group(tuple(map(tuple, scores)), tuple(required), size)


@lru_cache(maxsize=256)  # A host meets the same few questions again and again.
def remembered_group(scores: Scores, required: Group, size: int) -> Group:
    everyone = tuple(range(len(scores)))
    others = _without(everyone, required)
    ties = [sum(row) for row in scores]

    @cache
    def score(group: Group) -> int:
        return sum(scores[one][other] for one, other in combinations(group, 2))

    @cache
    def best_division(free: Group) -> int:
        if len(free) <= size:
            return score(free)
        return max(score(g) + best_division(_without(free, g)) for g in _with_first(free, size))

    def own_merit(group: Group) -> tuple[int, int]:
        return score(group), -sum(ties[each] for each in group)

    def merit(group: Group) -> tuple[int, ...]:
        return score(group) + best_division(_without(everyone, group)), *own_merit(group)

    if len(scores) > MAX_EXACT:
        return max((_grown(scores, (*required, each), size) for each in others), key=own_merit)
    rests = combinations(others, size - len(required))
    return max((tuple(sorted((*required, *rest))) for rest in rests), key=merit)


def _without(group: Group, taken: Sequence[int]) -> Group:
    return tuple(each for each in group if each not in taken)


def _with_first(free: Group, size: int) -> Iterator[Group]:
    """The first GPU is in a full group, or in the one short group."""
    for length in {size, len(free) % size or size}:
        yield from ((free[0], *rest) for rest in combinations(free[1:], length - 1))


def _grown(scores: Scores, seed: Group, size: int) -> Group:
    """Add the GPU that gains the most, until there are enough."""
    group, left = list(seed), [each for each in range(len(scores)) if each not in seed]
    gains = [sum(column) for column in zip(*(scores[each] for each in seed), strict=True)]
    while len(group) < size:
        group.append(best := max(left, key=gains.__getitem__))
        left.remove(best)
        gains = list(map(add, gains, scores[best]))
    return tuple(sorted(group))
