"""Train-test splits, and the metrics of a recommender on held-out rows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from altmin.core.arrays import Array, Seed, compute_rms
from altmin.core.errors import InputError
from altmin.core.frames import is_frame
from altmin.core.ids import locate_ids
from altmin.recommend import tables
from altmin.recommend.item_index import compute_ndcg, find_hits, find_most_popular
from altmin.recommend.lists import ListRanker
from altmin.sampling.entries import SparsityPattern
from altmin.sampling.validation import CoordinateEntries


@dataclass(frozen=True)
class Evaluation:
    """Metrics of lists of length `n`, averaged over users with a relevant item, and baselines."""

    n: int
    ndcg: float
    precision: float
    recall: float
    popular_ndcg: float
    """The NDCG of the most popular items that each user has not seen."""
    users: int
    unknown_users: int
    """The number of `users` who had no training entries."""
    rmse: float | None = None
    """The RMSE of the predicted ratings, or None for implicit feedback."""
    mae: float | None = None
    baseline_rmse: float | None = None
    """The RMSE of predicting the mean test rating."""


def split_table(
    table: Any,
    columns: Sequence[Any] | None,
    implicit: bool,
    by: Any,
    test_fraction: float,
    rng: Seed,
) -> tuple[CoordinateEntries, CoordinateEntries]:
    """Return the training and test entries: split by the time column `by`, or at random."""
    if not (isinstance(test_fraction, Real) and 0 < test_fraction < 1):
        raise InputError(f"share must be between 0 and 1, not {test_fraction!r}.")
    if by is None:
        observed = tables.read_entries(table, columns, implicit)
        matrix = tables.build_matrix(observed, implicit).tocoo()
        observed = replace(observed, rows=matrix.row, cols=matrix.col, values=matrix.data)
        test_count = round(test_fraction * matrix.nnz)
        is_test = np.random.default_rng(rng).permutation(matrix.nnz) < test_count
    else:
        frame, times = _read_times(table, by)
        observed = tables.read_entries(
            frame if by in (columns or ()) else frame.drop(by), columns, implicit
        )
        split_index = min(round((1 - test_fraction) * len(times)), len(times) - 1)
        is_test = (
            times >= np.partition(times, split_index)[split_index]
            if len(times)
            else np.zeros(0, bool)
        )
    if is_test.all() or not is_test.any():
        cause = "too few rows" if by is None else f"too few different times in {by!r}"
        raise InputError(f"The table has {cause} to hold out {test_fraction:.0%} of it.")
    train = tables.select_entries(observed, ~is_test)
    if by is not None:
        train = _drop_unused_items(train)
    return train, tables.select_entries(observed, is_test)


def _read_times(table: Any, by: Any) -> tuple[Any, Array]:
    import narwhals as nw

    if not (is_frame(table) or isinstance(table, str | os.PathLike)):
        raise InputError("by= names a column of times in a data frame, and the input is not one.")
    frame = tables.collect_table(table)
    if by not in frame.columns:
        raise InputError(f"The frame has no column {by!r} of times. It has {frame.columns}.")
    column = frame.get_column(by)
    if column.null_count():
        raise InputError(f"Column {by!r} has no time in {column.null_count():,} of its rows.")
    if column.dtype == nw.Datetime:
        return frame, column.dt.timestamp("us").to_numpy()
    try:
        times = column.to_numpy()
        return frame, times if column.dtype.is_numeric() else times.astype("datetime64[us]")
    except ValueError as error:
        raise InputError(
            f"Column {by!r} must hold numbers, times, or text such as 2024-12-31: {error}."
        ) from None


def _drop_unused_items(observed: CoordinateEntries) -> CoordinateEntries:
    """Drop items without training entries, so that a time split does not leak future items."""
    used, cols = np.unique(observed.cols, return_inverse=True)
    ids = np.asarray(observed.col_ids)[used]
    return replace(observed, cols=cols, col_ids=ids, shape=(observed.shape[0], len(used)))


def compute_evaluation(
    ranker: ListRanker, test: CoordinateEntries, n: int, seen: SparsityPattern
) -> Evaluation:
    """Evaluate lists of length `n` on `test`. `seen` has one row per test user.

    An item is relevant if the user has not seen it and, for ratings, its rating is at least the
    mean test rating.
    """
    model = ranker.model
    implicit = ranker.model.weighting is not None
    matrix = tables.build_matrix(test, implicit).tocoo()
    errors = {}
    users = tables.get_ids(test, 0)
    items = tables.get_ids(test, 1)
    rows = locate_ids(model.ids(0), users)
    cols = locate_ids(model.ids(1), items)
    # Items unknown to the model count as relevant, although no list can contain them.
    cols = np.where(cols < 0, model.frame.shape[1] + np.arange(len(cols)), cols)[matrix.col]
    relevant = ~seen.contains(matrix.row, cols)
    if not implicit and matrix.nnz:
        residuals = model.predict(users[matrix.row], items[matrix.col]).value - matrix.data
        errors = {"rmse": compute_rms(residuals), "mae": float(np.abs(residuals).mean())}
        errors["baseline_rmse"] = float(matrix.data.std())
        relevant &= matrix.data >= min(matrix.data.mean(), matrix.data.max())
    if not relevant.any():
        raise InputError("The test has no relevant pair that is new to the model.")
    test_users = np.unique(matrix.row[relevant])
    shape = len(users), model.frame.shape[1] + len(items)
    relevant_items = SparsityPattern.from_indices(
        matrix.row[relevant], cols[relevant], shape
    ).take_rows(test_users)
    seen = seen.take_rows(test_users)
    hits = find_hits(ranker.rank_items(rows[test_users], n, seen)[0], relevant_items)
    counts = relevant_items.counts
    popular_hits = find_hits(find_most_popular(model.col_counts, n, seen), relevant_items)
    ndcg = float(compute_ndcg(hits, counts).mean())
    precision = float(hits.mean(1).mean())
    recall = float((hits.sum(1) / counts).mean())
    popular_ndcg = float(compute_ndcg(popular_hits, counts).mean())
    unknown_count = int((~ranker.has_entries(0, rows[test_users])).sum())
    return Evaluation(
        n, ndcg, precision, recall, popular_ndcg, len(test_users), unknown_count, **errors
    )
