"""Conversion between the user's ids and integer indices."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from altmin.core.arrays import Array
from altmin.core.errors import InputError


def create_text_ids(labels: Sequence[str]) -> Array:
    """Return `labels` as a NumPy string array, which cannot represent a trailing NUL."""
    for label in labels:
        if label.endswith("\0"):
            raise InputError(f"The id {label[-60:]!r} ends in a NUL character. Remove the NUL.")
    return np.array(labels, dtype=str)


def encode_ids(keys: Array, name: object) -> tuple[Array, Array]:
    """Return the sorted distinct ids among `keys`, and the index of each key among them."""
    if keys.dtype == object:
        key_list = keys.tolist()
        distinct = list(set(key_list))
        are_integers = all(isinstance(key, Integral) and abs(int(key)) < 2**63 for key in distinct)
        labels = (
            np.array(distinct) if are_integers else create_text_ids([str(key) for key in distinct])
        )
        ids, indices = np.unique(labels, return_inverse=True)
        lookup = dict(zip(distinct, indices.tolist(), strict=True))
        return ids, np.fromiter(map(lookup.__getitem__, key_list), np.int32, len(key_list))
    if keys.dtype.kind == "f" and np.isnan(keys).any():
        raise InputError(f"Column {name!r} has NaN among its ids.")
    if keys.dtype.kind in "iu" and len(keys) and 0 <= keys.min() <= keys.max() < 4 * len(keys):
        # Counting is several times faster than sorting.
        is_used = np.zeros(int(keys.max()) + 1, bool)
        is_used[keys] = True
        return np.flatnonzero(is_used).astype(keys.dtype), (np.cumsum(is_used, dtype=np.int32) - 1)[
            keys
        ]
    return np.unique(keys, return_inverse=True)


def locate_ids(ids: Array, requested: ArrayLike) -> Array:
    """Return the index in `ids` of each id in `requested`, or -1 where it is absent.

    Ids of different dtypes are compared as text, so "7" matches 7 and "007" does not.
    """
    keys = np.asarray(requested)
    distinct, indices = encode_ids(keys.reshape(-1), "ids")
    kinds = {ids.dtype.kind, distinct.dtype.kind}
    if not (len(kinds) == 1 or kinds <= set("iuf")):
        ids, distinct = _format_ids(ids), _format_ids(distinct)
    order = np.argsort(ids, kind="stable")
    candidates = order[np.searchsorted(ids, distinct, sorter=order).clip(max=len(ids) - 1)]
    return np.where(ids[candidates] == distinct, candidates, -1)[indices].reshape(keys.shape)


def _format_ids(ids: Array) -> Array:
    """Convert `ids` to text, writing whole floats as integers."""
    if ids.dtype.kind == "M":
        return np.datetime_as_string(ids, unit="auto")
    if ids.dtype.kind == "f" and (np.abs(ids) < 2**53).all() and (ids == np.round(ids)).all():
        ids = ids.astype(np.int64)
    return ids.astype(str)
