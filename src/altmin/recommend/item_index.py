"""Exact maximum inner product search over item vectors, and ranking metrics."""

from functools import cached_property

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, allocate_aligned, get_float_info, iter_slices
from altmin.sampling import preference_kernels as reference
from altmin.sampling.entries import SparsityPattern

# After this many (query, item) scores, compiling the kernel is faster than the reference.
MAX_REFERENCE_PAIRS = 3_000_000
# The most queries in one thread's task.
MAX_BLOCK_QUERIES = 1024


class ItemIndex:
    """Item vectors, searched by the NumPy reference or, for many queries, by the kernel."""

    def __init__(self, items: Array, compiled: bool = False) -> None:
        self.items = items
        self._reference_budget = 0 if compiled else MAX_REFERENCE_PAIRS

    def search_top(
        self, queries: Array, count: int, excluded: SparsityPattern, pool: ThreadExecutor
    ) -> tuple[Array, Array]:
        """Return the indices and descending scores of each query's top `count` items.

        Items in the query's row of `excluded` are skipped. Short lists are padded with -1 and NaN.
        """
        self._reference_budget -= len(queries) * len(self.items)
        search = self._search_reference if self._reference_budget >= 0 else self._tiled_index.search
        shape = (len(queries), count)
        result_count = min(count, len(self.items))
        indices = np.full(shape, -1, np.int32)
        scores = np.full(shape, np.nan, self.items.dtype)

        def search_block(block: slice) -> None:
            block_queries = np.ascontiguousarray(queries[block], self.items.dtype)
            block_indices, values = search(block_queries, result_count, excluded.slice_rows(block))
            is_valid = values > get_float_info(values.dtype).min
            indices[block, :result_count] = np.where(is_valid, block_indices, -1)
            scores[block, :result_count] = np.where(is_valid, values, np.nan)

        block_size = min(max(len(queries) // 8, 64), MAX_BLOCK_QUERIES)
        pool.map(search_block, [*iter_slices(len(queries), block_size)])
        return indices, scores

    def _search_reference(
        self, queries: Array, count: int, excluded: SparsityPattern
    ) -> tuple[Array, Array]:
        mask = np.zeros((len(queries), len(self.items)), bool)
        mask[excluded.rows, excluded.cols] = True
        return reference.select_top_items(queries, self.items, mask, count)

    @cached_property
    def _tiled_index(self) -> "_TiledIndex":
        return _TiledIndex(self.items)


class _TiledIndex:
    """Items in tiles by descending norm, so that Cauchy-Schwarz can end a search early."""

    def __init__(self, items: Array) -> None:
        from altmin.sampling.preference_kernels_numba import TILE_SIZE, select_top_items

        self.kernel = select_top_items
        norms = np.linalg.norm(items, axis=1)
        self.order = np.argsort(-norms, kind="stable").astype(np.int32)
        self.inverse_order = np.argsort(self.order).astype(np.int32)
        # The margin covers rounding in the norms and the products.
        self.max_tile_norms = norms[self.order[::TILE_SIZE]] * 1.001
        padded = np.pad(items[self.order], ((0, -len(items) % TILE_SIZE), (0, 0)))
        transposed = padded.reshape(len(self.max_tile_norms), TILE_SIZE, -1).transpose(0, 2, 1)
        self.tiles = allocate_aligned(padded.size // TILE_SIZE, TILE_SIZE, items.dtype)
        self.tiles.reshape(transposed.shape)[:] = transposed

    def search(self, queries: Array, count: int, excluded: SparsityPattern) -> tuple[Array, Array]:
        dtype = queries.dtype
        shape = (len(queries), count)
        indices = np.zeros(shape, np.int32)
        scores = np.full(shape, get_float_info(dtype).min, dtype)
        query_arguments = (
            queries,
            np.linalg.norm(queries, axis=1),
            excluded.indptr,
            self.inverse_order[excluded.cols],
        )
        buffers = (
            np.zeros(len(self.order), np.int64),
            allocate_aligned(1, self.tiles.shape[1], dtype),
        )
        self.kernel(*query_arguments, self.tiles, self.max_tile_norms, *buffers, indices, scores)
        order = np.argsort(-scores, axis=1)
        sorted_indices = np.take_along_axis(indices, order, 1)
        return self.order[sorted_indices], np.take_along_axis(scores, order, 1)


def find_most_popular(popularity: Array, count: int, excluded: SparsityPattern) -> Array:
    """Return the `count` most popular items outside each row of `excluded`, padded with -1."""
    order = np.argsort(-popularity, kind="stable")
    rows = excluded.rows
    popularity_ranks = np.argsort(order)[excluded.cols]
    keys = np.unique(rows * len(order) + popularity_ranks)
    rows = keys // len(order)
    row_offsets = np.arange(len(excluded.counts))[:, None] * len(order)
    starts = np.searchsorted(keys, row_offsets)
    # The k-th allowed item has popularity rank k plus the count of excluded items before it.
    allowed_before = keys - np.arange(len(keys)) + starts[rows, 0]
    list_ranks = np.arange(count)
    skipped = np.searchsorted(
        allowed_before, row_offsets + list_ranks.clip(max=len(order) - 1), "right"
    )
    return np.r_[order, -1][(list_ranks + skipped - starts).clip(max=len(order))]


def find_hits(indices: Array, relevant_items: SparsityPattern) -> Array:
    """Return whether each of `indices` is in the same row of `relevant_items`."""
    return relevant_items.contains(np.arange(len(indices))[:, None], indices)


def compute_ndcg(hits: Array, relevant_counts: Array) -> Array:
    """Return each list's normalised discounted cumulative gain, for binary relevance."""
    gains = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    return hits @ gains / np.cumsum(gains)[relevant_counts.clip(1, len(gains)) - 1]
