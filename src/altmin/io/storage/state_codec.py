"""Convert a solver's state to a JSON tree with separate arrays, and back.

A node of the tree is a JSON scalar, or an object whose "type" is one of:

===============  ======================================================================
array, scalar    "name": the archive member that holds a NumPy array or scalar
external         "name": an object that the resuming process constructs itself
list, tuple      "items"
deque            "items" and "max_length"
dict             "items", an object
record           "tag" and "fields", as declared with `altmin.core.records`
===============  ======================================================================

Decoding constructs only registered records, so a file cannot name code to import or run.
"""

import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from altmin.core.records import build_record, get_stored_fields, get_tag


def encode_states(
    states: Mapping[str, Any], externals: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the JSON tree of each of `states`, and the arrays that the trees refer to by name."""
    arrays: dict[str, Any] = {}
    array_names: dict[int, str] = {}
    external_names = {id(value): name for name, value in externals.items()}

    def encode_items(items: Mapping[str, Any]) -> dict[str, Any]:
        return {key: encode_node(item) for key, item in items.items()}

    def encode_node(value: Any) -> Any:
        if id(value) in external_names:
            return {"type": "external", "name": external_names[id(value)]}
        if isinstance(value, np.ndarray | np.generic):
            name = array_names.setdefault(id(value), f"array_{len(arrays)}")
            arrays[name] = value
            return {"type": "array" if isinstance(value, np.ndarray) else "scalar", "name": name}
        if value is None or isinstance(value, int | float | str):
            return value
        if tag := get_tag(type(value)):
            return {"type": "record", "tag": tag, "fields": encode_items(get_stored_fields(value))}
        if isinstance(value, dict):
            return {"type": "dict", "items": encode_items(value)}
        if type(value) in (list, tuple, deque):
            items = [encode_node(item) for item in value]
            if isinstance(value, deque):
                return {"type": "deque", "items": items, "max_length": value.maxlen}
            return {"type": "list" if isinstance(value, list) else "tuple", "items": items}
        if _is_user_record(value):
            # A user's method resumes from its estimate, or by replay, and never reads this value.
            return None
        raise TypeError(f"A checkpoint cannot store a value of type {type(value).__name__}.")

    return encode_items(states), arrays


def decode_state(tree: Any, arrays: Mapping[str, Any], externals: Mapping[str, Any]) -> Any:
    """Return the state that `encode_states` converted to `tree` and `arrays`."""

    def decode_items(items: Mapping[str, Any]) -> dict[str, Any]:
        return {key: decode_node(item) for key, item in items.items()}

    def decode_node(node: Any) -> Any:
        match node:
            case None | int() | float() | str():
                return node
            case {"type": "external", "name": name}:
                return externals[name]
            case {"type": "array", "name": name}:
                return arrays[name]
            case {"type": "scalar", "name": name}:
                return arrays[name][()]
            case {"type": "record", "tag": tag, "fields": fields}:
                return build_record(tag, decode_items(fields))
            case {"type": "dict", "items": items}:
                return decode_items(items)
            case {"type": "deque", "items": items, "max_length": max_length}:
                return deque(map(decode_node, items), max_length)
            case {"type": "list", "items": items}:
                return list(map(decode_node, items))
            case {"type": "tuple", "items": items}:
                return tuple(map(decode_node, items))
        raise ValueError("unknown node type")

    return decode_node(tree)


def _is_user_record(value: Any) -> bool:
    is_record = dataclasses.is_dataclass(value) or isinstance(value, tuple)
    return is_record and not type(value).__module__.startswith("altmin.")
