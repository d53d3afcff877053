"""Finds the key that was probably meant, when a file has one that its format does not."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# The paths of the keys of one or more formats, with the likeliest format first.
Keys = tuple[tuple[str, ...], ...]
# So many sections have these that one of them, far away, says nothing about what was meant.
COMMON_NAMES = {"args", "config", "default", "enabled", "env", "name", "resources", "version"}


def paths_of(schema: Mapping[str, Any], parent: str = "") -> Iterator[str]:
    """Every key of a schema, written like `pools[].replicas`."""
    for name, child in schema.get("properties", {}).items():
        yield join(parent, name)
        yield from paths_of(child, join(parent, name))
    if isinstance(schema.get("additionalProperties"), Mapping):
        yield from paths_of(schema["additionalProperties"], join(parent, "NAME"))
    if "items" in schema:
        yield from paths_of(schema["items"], f"{parent}[]")


def join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def intended_key(typed: str, parent: str, section: Mapping[str, Any], known: Keys) -> str | None:
    """The whole path of the key that `typed` is a near miss of, or None.

    It is looked for in the schema of its own section, and at other depths among the `known` keys.
    """
    beside = list(section["properties"])
    real = [*section.get("unused", ()), *section.get("unneeded", ()), *beside]
    if name := {_letters(name): name for name in real}.get(_letters(typed)):
        return join(parent, name)
    elsewhere = _by_ending(known, re.sub(r"\[[0-9]+\]", "[]", parent))
    with_section = parent.rpartition(".")[2] + typed
    if path := elsewhere.get(_letters(typed)) or elsewhere.get(_letters(with_section)):
        return path
    if name := {_stem(name): name for name in beside}.get(_stem(typed)):
        return join(parent, name)
    if not parent:
        beside += [path for paths in known for path in paths if "." not in path]
    # A chart names a new component after an old one, as in `draDriver`.
    has_components = not parent and "unused" in section
    similar = [
        name for name in beside if not (has_components and _letters(typed).endswith(_letters(name)))
    ]
    if name := misspelt(typed, (*real, *beside)) or resembling(typed, similar):
        return join(parent, name)
    ending = misspelt(typed, (ending for ending in elsewhere if len(ending) >= 6))
    return elsewhere[ending] if ending else None


def similar_path(key: str, paths: Iterable[str]) -> str | None:
    """The path that is most like the key's whole path.

    The sections that they share count too, so a deep key may differ more than one at the top.
    """
    # A ClusterPolicy's keys are judged as the same keys in Helm values are.
    spellings = {path.removeprefix("spec."): path for path in paths}
    close = difflib.get_close_matches(key.removeprefix("spec.")[:80], spellings, 1, 0.85)
    return spellings[close[0]] if close else None


def misspelt(typed: str, names: Iterable[str]) -> str | None:
    """The name that differs only in case, punctuation and one letter, or two if it is long.

    A plural name is also compared in the singular.
    """
    letters = _letters(typed)
    close = []
    for name, other in ((each, form) for each in names for form in _forms(each)):
        allowed = 2 if len(other) >= 8 else 1
        # The first two tests are cheap, and rule out nearly every name.
        if (
            abs(len(letters) - len(other)) <= allowed
            and len(set(letters) ^ set(other)) <= 2 * allowed
            and (distance := _edit_distance(letters, other)) <= allowed
        ):
            close.append((distance, name))
    return min(close)[1] if close else None


def resembling(typed: str, names: Iterable[str], cutoff: float = 0.8) -> str | None:
    """The name that is most like it, as `replicas` is for `replicaCount` or `numReplicas`."""
    letters, spellings = _letters(typed), {_letters(name): name for name in names}
    close = difflib.get_close_matches(letters, spellings, 1, cutoff)
    stems = [each for each in spellings if len(each) >= 6 and each.removesuffix("s") in letters]
    close = close or difflib.get_close_matches(letters, stems, 1, 0.7)
    return spellings[close[0]] if close else None


@functools.lru_cache(maxsize=64)
def _by_ending(known: Keys, parent: str) -> dict[str, str]:
    """Paths by the letters of their last keys, so that `node_name` finds `node.name`.

    Of one format's paths that end alike, the one that is nearest to `parent` is kept.
    """
    here = parent.split(".") if parent else []

    def distance(path: str) -> tuple[int, int]:
        sections = path.split(".")[:-1]
        shared = max(n for n in range(len(here) + 1) if here[:n] == sections[:n])
        return len(here) - shared, len(sections) - shared

    endings: dict[str, str] = {}
    for path in (path for paths in known for path in sorted(paths, key=distance)):
        keys = path.split(".")
        is_too_far = keys[-1] in COMMON_NAMES and sum(distance(path)) > 1
        for start in range(len(keys) - is_too_far):
            endings.setdefault(_letters("".join(keys[start:])), path)
    return endings


def _edit_distance(one: str, other: str) -> int:
    """How many letters must be added, dropped, changed or swapped with their neighbour."""
    rows = [list(range(len(other) + 1))]
    for i, letter in enumerate(one, 1):
        row = [i]
        for j, wanted in enumerate(other, 1):
            cost = min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != wanted))
            if i > 1 and j > 1 and (letter, one[i - 2]) == (other[j - 2], wanted):
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]


@functools.lru_cache(maxsize=2048)
def _forms(name: str) -> tuple[str, str]:
    """A name's letters, and those of its singular. `mps` and `gds` are not plurals."""
    letters = _letters(name)
    return letters, re.sub(r"(?<=...)s$", "", re.sub(r"ies$", "y", letters))


def _stem(name: str) -> str:
    """A name's letters without their ending, which makes `shared` and `sharing` the same."""
    return re.sub(r"(?<=....)(ing|ed|es|e|s)$", "", _letters(name))


@functools.lru_cache(maxsize=2048)
def _letters(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "", key[:80].lower())
