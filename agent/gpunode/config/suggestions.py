"""Suggests the key that a user meant, for the "did you mean" in an error about an unknown key."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# The key paths of one or more formats, with the most likely format first.
Keys = tuple[tuple[str, ...], ...]
# So many sections have these keys that a match in a distant section is no useful suggestion.
COMMON_NAMES = {"args", "config", "default", "enabled", "env", "name", "resources", "version"}


def key_paths(schema: Mapping[str, Any], parent: str = "") -> Iterator[str]:
    """Yields the path of every key in a schema, such as `pools[].replicas`."""
    for name, child in schema.get("properties", {}).items():
        yield join_key(parent, name)
        yield from key_paths(child, join_key(parent, name))
    if isinstance(schema.get("additionalProperties"), Mapping):
        yield from key_paths(schema["additionalProperties"], join_key(parent, "NAME"))
    if "items" in schema:
        yield from key_paths(schema["items"], f"{parent}[]")


def join_key(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def find_near_miss(typed: str, parent: str, section: Mapping[str, Any], known: Keys) -> str | None:
    """Returns the full path of the key that `typed` is a near miss of, or None.

    The key is looked for in `section`, which is the schema of `parent`, and at other depths among
    the `known` keys.
    """
    siblings = list(section["properties"])
    valid = [*section.get("unused", ()), *section.get("unneeded", ()), *siblings]
    if name := {_normalise(name): name for name in valid}.get(_normalise(typed)):
        return join_key(parent, name)
    paths_by_ending = _paths_by_ending(known, re.sub(r"\[[0-9]+\]", "[]", parent))
    with_section = parent.rpartition(".")[2] + typed
    if path := paths_by_ending.get(_normalise(typed)) or paths_by_ending.get(
        _normalise(with_section)
    ):
        return path
    if name := {_stem(name): name for name in siblings}.get(_stem(typed)):
        return join_key(parent, name)
    if not parent:
        siblings += [path for paths in known for path in paths if "." not in path]
    # A chart may name a new component after an existing one, as in `draDriver`. That is no typo.
    has_components = not parent and "unused" in section
    similar = [
        name
        for name in siblings
        if not (has_components and _normalise(typed).endswith(_normalise(name)))
    ]
    if name := find_misspelling(typed, (*valid, *siblings)) or find_similar_name(typed, similar):
        return join_key(parent, name)
    ending = find_misspelling(typed, (ending for ending in paths_by_ending if len(ending) >= 6))
    return paths_by_ending[ending] if ending else None


def find_similar_path(key: str, paths: Iterable[str]) -> str | None:
    """Returns the path that is most similar to the key's full path, or None.

    Shared sections count towards the similarity, so a deeply nested key may differ more than a
    top-level key.
    """
    # A ClusterPolicy's keys are compared without `spec.`, so that they match as in Helm values.
    spellings = {path.removeprefix("spec."): path for path in paths}
    matches = difflib.get_close_matches(key.removeprefix("spec.")[:80], spellings, 1, 0.85)
    return spellings[matches[0]] if matches else None


def find_misspelling(typed: str, names: Iterable[str]) -> str | None:
    """Returns the name that `typed` is a misspelling of, or None.

    The two may differ in case, punctuation and one letter, or two letters if the name is long. A
    plural name is also compared in the singular.
    """
    normalised = _normalise(typed)
    matches = []
    for name, form in (
        (candidate, form) for candidate in names for form in _plural_and_singular(candidate)
    ):
        allowed = 2 if len(form) >= 8 else 1
        # The first two conditions are cheap, and they rule out nearly every name.
        if (
            abs(len(normalised) - len(form)) <= allowed
            and len(set(normalised) ^ set(form)) <= 2 * allowed
            and (distance := _edit_distance(normalised, form)) <= allowed
        ):
            matches.append((distance, name))
    return min(matches)[1] if matches else None


def find_similar_name(typed: str, names: Iterable[str], cutoff: float = 0.8) -> str | None:
    """Returns the most similar name, such as `replicas` for `replicaCount`, or None."""
    normalised, spellings = _normalise(typed), {_normalise(name): name for name in names}
    matches = difflib.get_close_matches(normalised, spellings, 1, cutoff)
    stems = [
        spelling
        for spelling in spellings
        if len(spelling) >= 6 and spelling.removesuffix("s") in normalised
    ]
    matches = matches or difflib.get_close_matches(normalised, stems, 1, 0.7)
    return spellings[matches[0]] if matches else None


@functools.lru_cache(maxsize=64)
def _paths_by_ending(known: Keys, parent: str) -> dict[str, str]:
    """Indexes paths by their normalised last keys, so that `node_name` finds `node.name`.

    If several paths of one format end alike, the one nearest to `parent` is kept.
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
            endings.setdefault(_normalise("".join(keys[start:])), path)
    return endings


def _edit_distance(typed: str, name: str) -> int:
    """Returns how many letters must be added, dropped, changed or swapped with a neighbour."""
    rows = [list(range(len(name) + 1))]
    for i, letter in enumerate(typed, 1):
        row = [i]
        for j, wanted in enumerate(name, 1):
            cost = min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != wanted))
            if i > 1 and j > 1 and (letter, typed[i - 2]) == (name[j - 2], wanted):
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]


@functools.lru_cache(maxsize=2048)
def _plural_and_singular(name: str) -> tuple[str, str]:
    """Returns a normalised name and its singular. `mps` and `gds` are too short to be plurals."""
    normalised = _normalise(name)
    return normalised, re.sub(r"(?<=...)s$", "", re.sub(r"ies$", "y", normalised))


def _stem(name: str) -> str:
    """Returns a normalised name without its ending, so that `shared` equals `sharing`."""
    return re.sub(r"(?<=....)(ing|ed|es|e|s)$", "", _normalise(name))


@functools.lru_cache(maxsize=2048)
def _normalise(key: str) -> str:
    """Returns a key in lower case and without punctuation."""
    return re.sub(r"[^a-z0-9]", "", key[:80].lower())
