"""What an Arrow schema says about its values, which Python's numbers lose: class names, and float32's precision."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

Restore = Callable[[Any], Any]


class ClassNumber(int):
    """A value of a `datasets.ClassLabel` column. It is an index into `names`, or -1 for no label."""

    names: tuple[str, ...]


class Float32(float):
    """The shortest decimal that gives a float32 value: 0.1, and not 0.10000000149011612."""


def restorer(schema: Any) -> Restore:
    """A function that gives a row of this `pyarrow.Schema` its `ClassNumber`s and `Float32`s."""
    import pyarrow

    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features")
    return _restorer(pyarrow.struct(schema), features) or (lambda row: row)


def _restorer(arrow_type: Any, feature: Any) -> Restore | None:
    """`feature` is the JSON that datasets writes for the type. None means that the values can stay as they are."""
    from pyarrow import types

    if isinstance(feature, list) and feature:  # Older releases of datasets wrote a list's feature so.
        feature = {"feature": feature[0]}
    feature = feature if isinstance(feature, dict) else {}
    if types.is_float32(arrow_type):
        return _shortened
    if types.is_integer(arrow_type) and feature.get("_type") == "ClassLabel" and feature.get("names"):
        return functools.partial(_named, tuple(map(str, feature["names"])))
    if types.is_struct(arrow_type):
        found = {field.name: _restorer(field.type, feature.get(field.name)) for field in arrow_type}
        by_name = {name: restore for name, restore in found.items() if restore}
        return functools.partial(_in_dict, by_name) if by_name else None
    is_list = types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type)
    # A list of floats is an embedding or a signal. It is long, and is never written as text.
    if is_list and not types.is_floating(arrow_type.value_type):
        restore = _restorer(arrow_type.value_type, feature.get("feature"))
        return restore and functools.partial(_in_list, restore)
    return None


def _shortened(value: Any) -> Any:
    return Float32(str(np.float32(value))) if type(value) is float else value


def _named(names: tuple[str, ...], value: Any) -> Any:
    if type(value) is not int:
        return value
    number = ClassNumber(value)
    number.names = names
    return number


def _in_dict(by_name: dict[str, Restore], value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return value | {name: restore(value[name]) for name, restore in by_name.items() if name in value}


def _in_list(restore: Restore, value: Any) -> Any:
    return list(map(restore, value)) if isinstance(value, list) else value
