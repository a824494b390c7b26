"""The rows of a sampled matrix, stored in consecutive blocks on the workers of a cluster."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from altmin.backends.block_store import BlockStore
from altmin.backends.cluster import ClusterExecutor, RemoteValue
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.driver import CallCounter
from altmin.sampling.compressed_rows import ROW_COST, SparseRows

# The approximate maximum work of a block, in entries. Rows are solved independently, so the result
# does not depend on the blocks.
MAX_BLOCK_WORK = 12_000_000
# The approximate peak number of copies of each entry during a fit, over both axes.
PEAK_COPY_COUNT = 5


class DistributedRows:
    """The `map_blocks` and `transform_blocks` interface of `SparseRows`, for remote blocks."""

    compiled = True

    def __init__(
        self, cluster: ClusterExecutor, block_store: BlockStore, call_counter: CallCounter
    ) -> None:
        counts, dtypes = zip(
            *cluster.fetch_values(block_store.submit_blocks(_get_counts_and_dtype)), strict=True
        )
        self.cluster = cluster
        self.call_counter = call_counter
        self.dtype = dtypes[0]
        self.counts = np.concatenate(counts)
        self.indptr = np.r_[0, np.cumsum(self.counts)].astype(np.int32)
        self._block_store = block_store.with_row_counts(list(map(len, counts)))

    @classmethod
    def from_blocks(
        cls,
        cluster: ClusterExecutor,
        counts: Array,
        load_blocks: Callable[[list[slice]], list[RemoteValue]],
        call_counter: CallCounter,
    ) -> Self:
        """Distribute rows with these entry `counts`. `load_blocks` maps ranges to CSR blocks."""
        work = np.r_[0, np.cumsum(counts + ROW_COST)]
        thread_count = sum(cluster.client.nthreads().values()) or 1
        block_count = thread_count * max(-(-int(work[-1]) // (thread_count * MAX_BLOCK_WORK)), 2)
        edges = np.unique(np.searchsorted(work, np.linspace(0, work[-1], block_count + 1))).tolist()
        byte_count = 8 * int(counts.sum())
        cluster.check_memory(3 * byte_count // block_count, PEAK_COPY_COUNT * byte_count)
        ranges = [slice(*pair) for pair in pairwise(edges)]
        return cls(
            cluster,
            BlockStore.from_remotes(cluster, _build_rows, load_blocks(ranges), ranges),
            call_counter,
        )

    def __len__(self) -> int:
        return len(self.counts)

    def map_blocks(self, function: Callable[..., Any], per_row: Sequence[Any], *shared: Any) -> Any:
        self.call_counter.add()
        return self.cluster.concatenate_results(
            self._block_store.submit_blocks(function, per_row, *shared)
        )

    def transform_blocks(
        self, function: Callable[..., SparseRows], per_row: Sequence[Any], *shared: Any
    ) -> Self:
        block_store = self._block_store.replace_blocks(function, per_row, *shared)
        return type(self)(self.cluster, block_store, self.call_counter)

    def gather(self) -> SparseRows:
        """Fetch all rows into this process."""
        matrices = self.cluster.fetch_values(self._block_store.submit_blocks(_get_matrix))
        return SparseRows(sp.vstack(matrices, "csr"), self.cluster, self.call_counter)


def _build_rows(matrix: sp.csr_array) -> SparseRows:
    """Return single-threaded rows, because a worker already runs blocks in parallel."""
    return SparseRows(matrix, ThreadExecutor(1), CallCounter(), compiled=True)


def _get_counts_and_dtype(block: SparseRows) -> tuple[Array, Any]:
    return block.counts, block.dtype


def _get_matrix(block: SparseRows) -> sp.csr_array:
    return block.matrix
