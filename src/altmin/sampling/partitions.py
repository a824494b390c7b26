"""Validation and loading of a Dask collection of entries on a cluster's workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.backends.cluster import ClusterExecutor, RemoteValue
from altmin.core.arrays import Array
from altmin.core.columns import ENTRIES
from altmin.core.frames import select_dask_columns
from altmin.core.ids import encode_ids
from altmin.sampling.validation import (
    CoordinateEntries,
    as_coordinate_entries,
    build_csr,
    check_not_empty,
    check_shape,
)


@dataclass(frozen=True, eq=False)
class PartitionedMatrix:
    """A matrix stored as a sum of sparse matrices of the same shape, one for each partition."""

    cluster: ClusterExecutor
    partitions: list[RemoteValue]
    counts: tuple[Array, Array]
    """The number of entries in each row and in each column."""
    ids: tuple[Array | None, Array | None]
    remote_ids: RemoteValue

    @classmethod
    def load(
        cls, collection: Any, columns: Sequence[Any] | None, cluster: ClusterExecutor
    ) -> "PartitionedMatrix":
        if hasattr(collection, "columns"):
            columns = select_dask_columns(collection, columns, ENTRIES, cluster.compute_array)
            delayed = collection[columns].to_delayed()
            offsets = [(0, 0)] * len(delayed)
        else:
            check_shape(collection.shape, 0)
            delayed = list(collection.to_delayed().ravel())
            offsets = list(product(*(np.cumsum([0, *sizes[:-1]]) for sizes in collection.chunks)))
        chunks = cluster.submit_collections(delayed)
        coordinates = [
            cluster.submit_task(as_coordinate_entries, chunk, columns) for chunk in chunks
        ]
        ids = cluster.submit_task(
            _merge_ids, [cluster.submit_task(_get_ids, chunk) for chunk in coordinates]
        )
        (merged_ids,) = cluster.fetch_values([ids])
        shape = collection.shape if merged_ids[0] is None else tuple(map(len, merged_ids))
        partitions = [
            cluster.submit_task(_to_global_csr, chunk, offset, shape, ids)
            for chunk, offset in zip(coordinates, offsets, strict=True)
        ]
        del chunks, coordinates
        local_counts = [cluster.submit_task(_count_entries, partition) for partition in partitions]
        (counts,) = cluster.fetch_values([cluster.submit_task(_sum_counts, local_counts)])
        del local_counts
        check_shape(shape, int(counts[0].sum()))
        check_not_empty(shape, int(counts[0].sum()))
        return cls(cluster, partitions, counts, merged_ids, ids)

    def build_csr_blocks(self, axis: int, blocks: Sequence[slice]) -> list[RemoteValue]:
        """Return a CSR matrix for each block of rows (`axis` 0) or of transposed columns."""
        submit = self.cluster.submit_task
        partitions = self.partitions
        if axis:
            partitions = [submit(_transpose_csr, partition) for partition in partitions]
        return [
            submit(
                _assemble_block,
                [submit(_slice_rows, partition, block) for partition in partitions],
                block,
                axis,
                self.remote_ids,
                round_robin=True,
            )
            for block in blocks
        ]


def _get_ids(partition: CoordinateEntries) -> tuple[Array | None, Array | None]:
    return partition.row_ids, partition.col_ids


def _merge_ids(ids_by_partition: list[tuple[Any, Any]]) -> tuple[Array | None, Array | None]:
    if ids_by_partition[0][0] is None:
        return None, None
    nonempty = [ids for ids in ids_by_partition if len(ids[0])] or ids_by_partition
    row_ids, col_ids = (
        encode_ids(np.concatenate(axis_ids), "ids")[0] for axis_ids in zip(*nonempty, strict=True)
    )
    return row_ids, col_ids


def _to_global_csr(
    entries: CoordinateEntries, offsets: tuple[int, int], shape: tuple[int, int], ids: Any
) -> sp.csr_array:
    """Return a partition as a matrix of the global `shape`, positioned by `offsets` or `ids`."""
    positions = []
    for axis, indices in enumerate((entries.rows, entries.cols)):
        local_ids = _get_ids(entries)[axis]
        if local_ids is None:
            positions.append(indices + offsets[axis])
        else:
            to_global = np.searchsorted(ids[axis], local_ids.astype(ids[axis].dtype))
            positions.append(to_global.astype(np.int32)[indices])
    return build_csr(CoordinateEntries(positions[0], positions[1], entries.values, shape, *ids))


def _count_entries(partition: sp.csr_array) -> tuple[Array, Array]:
    return np.diff(partition.indptr), np.bincount(partition.indices, minlength=partition.shape[1])


def _sum_counts(counts: list[tuple[Array, Array]]) -> tuple[Any, ...]:
    return tuple(np.sum(axis_counts, axis=0) for axis_counts in zip(*counts, strict=True))


def _transpose_csr(partition: sp.csr_array) -> sp.csr_array:
    return partition.T.tocsr()


def _slice_rows(partition: sp.csr_array, block: slice) -> sp.csr_array:
    return partition[block]


def _assemble_block(chunks: list[sp.csr_array], block: slice, axis: int, ids: Any) -> sp.csr_array:
    coo_chunks = [chunk.tocoo(copy=False) for chunk in chunks]
    major, minor, values = (
        np.concatenate([getattr(coo, name) for coo in coo_chunks])
        for name in ("row", "col", "data")
    )
    matrix = sp.csr_array((values, (major, minor)), chunks[0].shape)
    if matrix.nnz < len(values):
        # Two partitions contain the same pair. `build_csr` raises the error that names it.
        rows, cols = (minor, major + block.start) if axis else (major + block.start, minor)
        build_csr(CoordinateEntries(rows, cols, values, (rows.max() + 1, cols.max() + 1), *ids))
    return matrix
