"""Ranked item lists from a fitted model, by index."""

from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.recommend.item_index import ItemIndex, find_most_popular
from altmin.sampling.entries import SparsityPattern
from altmin.solvers.completion.model import CompletionModel
from altmin.solvers.completion.posterior import compute_trace_products

# The limit on lists times list length in one call, which bounds its memory.
MAX_LIST_CELLS = 1_000_000_000


class Recommendations(tuple[Array, Array]):
    """Item ids and their descending scores, with one row per requested id.

    A row with too few items is padded with None and NaN.
    """

    known: Array
    """False where the requested id has no entries in the model."""

    def __new__(cls, pair: tuple[Array, Array], known: Any = None) -> Self:
        instance = super().__new__(cls, pair)
        instance.known = known
        return instance

    @property
    def items(self) -> Array:
        return self[0]

    @property
    def scores(self) -> Array:
        return self[1]


def check_list_length(n: object) -> None:
    if isinstance(n, bool) or not isinstance(n, Integral) or int(n) < 1:
        raise InputError(f"n must be a positive integer, not {n!r}.")


class ListRanker:
    """Ranks a model's items. Index -1 is an unknown id in the input, and padding in the output."""

    def __init__(self, model: CompletionModel, thread_count: int | None) -> None:
        if model.factors.dtype.kind == "c":
            raise InputError("The values are complex, so there is no best item to recommend.")
        self.model = model
        self.thread_count = thread_count

    def has_entries(self, axis: int, indices: Array) -> Array:
        scaling = self.model.frame
        return (indices >= 0) & (scaling.slots[axis][indices] < scaling.solved_shape[axis])

    def rank_items(self, users: Array, n: int, seen: SparsityPattern) -> tuple[Array, Array]:
        """Return each user's top `n` items outside `seen`, and their scores.

        A user without entries or features gets the most popular items, scored by their fraction of
        users.
        """
        model = self.model
        factor_rows = self._get_factor_rows(0, users)
        is_cold_start = factor_rows == model.factors.shape[0] - 1
        item_indices, scores = self._search_index(
            self._score_index, model.factors.left[factor_rows], n, seen
        )
        np.clip(scores, *model.bounds, out=scores)
        if is_cold_start.any():
            popular = find_most_popular(
                model.col_counts, n, seen.take_rows(np.flatnonzero(is_cold_start))
            )
            user_fractions = np.r_[model.col_counts / model.frame.solved_shape[0], np.nan]
            item_indices[is_cold_start] = popular
            scores[is_cold_start] = user_fractions[popular]
        return item_indices, scores

    def rank_similar_items(self, items: Array, n: int) -> tuple[Array, Array]:
        """Return the `n` most similar items. An item without entries or features has none."""
        index = self._similarity_index
        size = len(self.model.col_counts)
        is_cold_start = self._get_factor_rows(1, np.arange(size)) == self.model.factors.shape[1] - 1
        indexed_items = np.flatnonzero(~is_cold_start)
        query_rows = np.where(
            (items < 0) | is_cold_start[items], -1, np.searchsorted(indexed_items, items)
        )
        self_pattern = SparsityPattern(np.arange(len(query_rows) + 1), query_rows.clip(0))
        item_indices, scores = self._search_index(index, index.items[query_rows], n, self_pattern)
        item_indices[query_rows < 0] = -1
        scores[query_rows < 0] = np.nan
        return np.r_[indexed_items, -1][item_indices], scores

    def lookup_item_ids(self, item_indices: Array) -> Array:
        ids = self.model.ids(1)
        return (
            ids[item_indices]
            if item_indices.min(initial=0) >= 0
            else np.array([*ids, None], object)[item_indices]
        )

    def _get_factor_rows(self, axis: int, indices: Array) -> Array:
        last = self.model.factors.shape[axis] - 1
        return np.where(indices < 0, last, self.model.frame.slots[axis][indices])

    def _search_index(
        self, index: ItemIndex, queries: Array, n: int, excluded: SparsityPattern
    ) -> tuple[Array, Array]:
        check_list_length(n)
        if max(len(queries), 1) * int(n) > MAX_LIST_CELLS:
            raise InputError(
                f"{len(queries):,} lists of {n:,} items exceed the limit of {MAX_LIST_CELLS:,} "
                "in total: request fewer at a time."
            )
        with ThreadExecutor(self.thread_count) as pool:
            return index.search_top(queries, int(n), excluded, pool)

    @cached_property
    def _score_index(self) -> ItemIndex:
        return ItemIndex(self.model.estimate.right)

    @cached_property
    def _similarity_index(self) -> ItemIndex:
        """Vectors whose inner products are the correlations of two items' scores over users.

        Each item's posterior variance is added to its score variance, which shrinks the
        correlations of rare items.
        """
        model = self.model
        count = self.model.frame.solved_shape[0]
        left = model.factors.left[:count].astype(float)
        right = model.factors.right
        user_covariance = (centred := left - left.mean(0)).T @ centred / count
        values, axes = np.linalg.eigh(user_covariance)
        vectors = right @ (axes * values.clip(0) ** 0.5)
        variances = (
            np.vecdot(vectors, vectors)
            + compute_trace_products(model.covariances[1], user_covariance)
            + 1e-30
        )
        factor_rows = model.frame.col_slots
        vectors = (vectors / variances[:, None] ** 0.5)[factor_rows[factor_rows < len(right) - 1]]
        return ItemIndex(vectors.astype(right.dtype))
