"""The snapshot is plain data, with no callback in it."""

import pickle
from dataclasses import fields, is_dataclass


def values_in(value):
    yield value
    if is_dataclass(value):
        children = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, dict):
        children = value.values()
    else:
        children = value if isinstance(value, list | tuple | set | frozenset) else ()
    for child in children:
        yield from values_in(child)


def test_the_snapshot_is_plain_data(rig):
    snapshot = rig.snapshot
    assert snapshot.resources
    assert snapshot.injections["nvidia"].by_device
    assert not [value for value in values_in(snapshot) if callable(value)]
    assert pickle.loads(pickle.dumps(snapshot)) == snapshot
