"""Read a recommender's input: ratings, or events that may repeat and may have no count."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, get_working_dtype
from altmin.core.columns import EVENTS
from altmin.core.errors import InputError
from altmin.core.frames import collect_frame, is_frame, select_columns, select_dask_columns
from altmin.core.ids import locate_ids
from altmin.sampling.entries import SparsityPattern
from altmin.sampling.validation import (
    CoordinateEntries,
    as_coordinate_entries,
    as_dask_collection,
    build_csr,
)

COUNT_COLUMN = "__count"


def collect_table(table: Any) -> Any:
    """Return `table` as an eager Narwhals data frame in this process."""
    collection = as_dask_collection(table)
    return collect_frame(table if collection is None else collection.compute())


def read_entries(table: Any, columns: Sequence[Any] | None, implicit: bool) -> CoordinateEntries:
    """Return the rows of a table in their original order, or the entries of a matrix."""
    if (collection := as_dask_collection(table)) is not None:
        table = collection.compute()
    if not (implicit and is_frame(table)):
        return as_coordinate_entries(table, columns)
    import narwhals as nw

    frame = collect_table(table)
    names = select_columns(frame, columns, EVENTS)
    if len(names) == 2:
        frame = frame.with_columns(nw.lit(1, nw.Float32).alias(COUNT_COLUMN))
        names = [*names, COUNT_COLUMN]
    return as_coordinate_entries(frame, names)


def read_seen_entries(table: Any, columns: Sequence[Any] | None) -> CoordinateEntries:
    """Read the pairs of user and item in `table`, and ignore any value column."""
    if is_frame(table) or isinstance(table, str | os.PathLike):
        table = collect_table(table)
        columns = select_columns(table, columns, EVENTS)[:2]
    return read_entries(table, columns, implicit=True)


def build_matrix(observed: CoordinateEntries, implicit: bool) -> sp.csr_array:
    """Build the CSR matrix. Ratings must be unique; counts are summed, with NaN as 1."""
    if not implicit:
        return build_csr(observed)
    if np.iscomplexobj(observed.values):
        raise InputError("Counts must be real numbers.")
    counts = observed.values.astype(get_working_dtype(observed.values.dtype))
    counts[np.isnan(counts)] = 1
    if len(invalid := np.flatnonzero((counts < 0) | np.isinf(counts))):
        raise InputError(
            f"The count at {observed.format_position(invalid[0])} is {counts[invalid[0]]:g}. "
            "Counts must be finite and not negative: for ratings, use explicit feedback."
        )
    indices = (
        axis_indices.astype(np.int32, copy=False) for axis_indices in (observed.rows, observed.cols)
    )
    matrix = sp.csr_array((counts, tuple(indices)), shape=observed.shape)
    matrix.eliminate_zeros()
    return matrix


def aggregate_dask_events(
    collection: Any, columns: Sequence[Any] | None, compute: Callable[[Any], Any]
) -> Any:
    """Lazily sum the counts of each pair. A pair without events is NaN or has no row."""
    if not is_frame(collection):
        return np.where(collection == 0, np.nan, collection)
    user, item, *count = select_dask_columns(collection, columns, EVENTS, compute)
    events = collection[[user, item]].assign(**{COUNT_COLUMN: collection[count[0]] if count else 1})
    events = events.fillna({COUNT_COLUMN: 1}).astype({COUNT_COLUMN: "float32"})
    groups = events.groupby([user, item], dropna=False, observed=True)
    sums = groups.sum(split_out=collection.npartitions).reset_index()
    sums.columns = ["row", "column", "value"]
    return sums[sums["value"] != 0]


def get_ids(observed: CoordinateEntries, axis: int) -> Array:
    ids = (observed.row_ids, observed.col_ids)[axis]
    return np.arange(observed.shape[axis]) if ids is None else ids


def build_seen_pattern(
    observed: CoordinateEntries, implicit: bool, users: Array, items: Array
) -> SparsityPattern:
    """Return, for each of `users`, the indices in `items` that `observed` pairs it with."""
    if not len(observed.rows):
        return SparsityPattern.from_counts(np.zeros(len(users), int), observed.cols, len(items))
    cols = locate_ids(items, get_ids(observed, 1))[observed.cols]
    mask = (cols >= 0) & ((observed.values != 0) if implicit else ~np.isnan(observed.values))
    pattern = SparsityPattern.from_indices(
        observed.rows[mask], cols[mask], (observed.shape[0], len(items))
    )
    return pattern.take_rows(locate_ids(get_ids(observed, 0), users))


def select_entries(observed: CoordinateEntries, mask: Array) -> CoordinateEntries:
    selected = {name: getattr(observed, name)[mask] for name in ("rows", "cols", "values")}
    return replace(observed, **selected)
