"""The rows of a CSR matrix with their kernels, and the passes that map over blocks of rows.

The columns of a matrix are handled as the rows of its transpose. In this package, `left` and
`right` are the factors of ``left @ right.T`` in that orientation.

A pass is a function for `SparseRows.map_blocks` or `SparseRows.transform_blocks`, so it also runs
on a cluster. Its arguments are the block, then the per-row arrays, then the shared values.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from altmin.backends.devices import Device
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import (
    Array,
    abs_squared,
    allocate_aligned,
    compute_rms,
    get_padded_width,
    iter_slices,
    pad_factor,
)
from altmin.core.driver import CallCounter
from altmin.sampling.kernels import PaddedRows

# Work is measured in entries. This is the fixed cost of one row.
ROW_COST = 20
# Up to this much work, the portable kernels finish sooner than Numba would compile.
MAX_PORTABLE_WORK = 45_000
# The minimum work of a block that a thread processes, and the maximum number of blocks.
MIN_BLOCK_WORK = 30_000
MAX_BLOCK_COUNT = 32
# The size of a padded batch. Its temporaries hold one factor row for each entry.
MAX_BATCH_ENTRIES = 1 << 22


class RegressionSolution(NamedTuple):
    """See `kernels.solve_regression`. `messages` may have zero columns beyond the rank."""

    mean: Array
    covariance: Array
    messages: Array
    errors: Array
    variances: Array


class CgSolution(NamedTuple):
    """See `kernels.solve_rows_cg`."""

    mean: Array
    variance: Array
    squared_residual: Array
    variance_term: Array


class SparseRows:
    """The rows of a CSR matrix. Per-entry arrays are in the order of its stored values."""

    def __init__(
        self,
        matrix: sp.csr_array,
        pool: ThreadExecutor,
        call_counter: CallCounter,
        compiled: bool = False,
        device: Device | None = None,
    ) -> None:
        self.matrix = matrix
        self.pool = pool
        self.call_counter = call_counter
        self.device = device
        self.values = matrix.data
        self.dtype = matrix.dtype
        self.indptr = np.require(matrix.indptr, np.int32, ["C", "W"])
        self.indices = np.require(matrix.indices, np.int32, ["C", "W"])
        self.counts = np.diff(self.indptr)
        self.compiled = compiled or matrix.nnz + ROW_COST * sum(matrix.shape) > MAX_PORTABLE_WORK

    def __len__(self) -> int:
        return len(self.counts)

    def __sizeof__(self) -> int:
        """Return the size in bytes, which Dask's scheduler uses to assign tasks."""
        return self.values.nbytes + self.indices.nbytes + 2 * self.indptr.nbytes

    @property
    def _uses_numba(self) -> bool:
        return self.compiled and not self.device

    @cached_property
    def entry_rows(self) -> Array:
        """The row index of each entry."""
        return np.repeat(np.arange(len(self)), self.counts)

    def build_csr(self, values: Array) -> sp.csr_array:
        return sp.csr_array((values, self.indices, self.indptr), shape=self.matrix.shape)

    def with_matrix(self, matrix: sp.csr_array) -> "SparseRows":
        return SparseRows(matrix, self.pool, self.call_counter, self.compiled, self.device)

    def with_values(self, values: Array) -> "SparseRows":
        return self.with_matrix(self.build_csr(values))

    def astype(self, dtype: DTypeLike) -> "SparseRows":
        return self.with_values(self.values.astype(dtype, copy=False))

    def map_blocks(self, function: Callable[..., Any], per_row: Sequence[Any], *shared: Any) -> Any:
        """Return ``function(self, *per_row, *shared)``, an array or a named tuple of arrays.

        `DistributedRows` calls `function` for each block of rows, and concatenates the results.
        """
        return function(self, *per_row, *shared)

    def transform_blocks(
        self, function: Callable[..., "SparseRows"], per_row: Sequence[Any], *shared: Any
    ) -> "SparseRows":
        """Like `map_blocks`, for a `function` that returns rows. On a cluster, they stay remote."""
        return function(self, *per_row, *shared)

    def gather(self) -> "SparseRows":
        return self

    def sum_rows(self, values: Array) -> Array:
        """Return each row's sum of the per-entry `values`."""
        sums = np.zeros(len(self), values.dtype)
        is_nonempty = self.counts > 0
        sums[is_nonempty] = np.add.reduceat(
            values, self.indptr[:-1][is_nonempty], dtype=values.dtype
        )
        return sums

    def predict(self, left: Array, right: Array) -> Array:
        """Return ``left @ right.T`` at the stored positions."""
        self.call_counter.add()
        if self.device:
            return self._padded_rows.predict(left, right)
        if not self.compiled:
            return np.einsum("er,er->e", left.take(self.entry_rows, 0), right.take(self.indices, 0))
        width = get_padded_width(left.shape[1])
        dtype = np.result_type(left, right)
        out = np.empty(len(self.indices), dtype)
        factors = (pad_factor(factor, width, dtype) for factor in (left, right))
        self._run_kernel("predict", width, self.indices, *factors, out)
        return out

    def matmul(self, values: Array | None, right: Array) -> Array:
        """Return ``build_csr(values) @ right``. If `values` is None, all values are 1."""
        self.call_counter.add()
        dtype = right.dtype
        if self.device:
            return self._padded_rows.matmul(values, right, len(self))
        if not self.compiled:
            if values is None:
                values = np.ones(len(self.indices), dtype)
            return self.build_csr(values) @ right
        width = get_padded_width(right.shape[1])
        values = np.empty(0, dtype) if values is None else np.require(values, dtype, ["C", "W"])
        out = allocate_aligned(len(self), width, dtype)
        self._run_kernel(
            "matmul", width, self.indices, values, pad_factor(right, width, dtype), out
        )
        return out[:, : right.shape[1]]

    def solve_regression(
        self,
        B: Array,
        weights: Array,
        prior_mean: Array,
        precision: Array,
        start: Array,
        sources: Array | None = None,
    ) -> RegressionSolution:
        """Regress each row's values on ``B[indices]`` in double precision, with a Gaussian prior.

        With `sources`, entry e is regressed on ``B[sources[e]]`` instead, and the leave-one-out
        fields of the solution are computed too. Otherwise they are empty.
        """
        self.call_counter.add()
        rank = len(precision)
        dtype = np.result_type(self.values, float)
        width = get_padded_width(rank) if self._uses_numba else rank
        message_count = 0 if sources is None else len(self.indices)
        out = RegressionSolution(
            allocate_aligned(len(self), width, dtype),
            np.empty((len(self), rank, rank), dtype),
            allocate_aligned(message_count, width, dtype),
            np.empty(message_count, dtype),
            np.empty(message_count),
        )
        B, prior_mean, precision, start = (
            pad_factor(array, width, dtype) for array in (B, prior_mean, precision, start)
        )
        if not self._uses_numba:
            self._padded_rows.solve_regression(
                B, weights, prior_mean, precision, start, sources, out
            )
            return out
        indices = self.indices if sources is None else sources
        inputs = indices, B, self.values.astype(dtype), weights, prior_mean, precision, start
        self._run_kernel("solve_regression", width, *inputs, _Workspace(rank + 1, dtype), *out)
        return out._replace(mean=out.mean[:, :rank])

    def solve_cg(
        self,
        start: Array,
        design: Any,
        bin_counts: Array,
        row_weights: Array,
        B: Array,
        col_weights: Array,
        coefficients: Array,
        bin_variances: Array,
        precision: Array,
        steps: int,
    ) -> CgSolution:
        """Run `steps` CG steps for each row from `start`, in the real dtype of the values.

        The prior means are ``design @ coefficients``. Each row's sum of the variances of `B` is
        ``bin_counts @ bin_variances``. An entry's weight is the product of its `row_weights` and
        `col_weights`; an empty `col_weights` means ones.
        """
        self.call_counter.add()
        rank = len(precision)
        width = get_padded_width(rank)
        dtype = self.dtype
        # A prior precision of 1e18 keeps the padding components at zero.
        precision = np.pad(precision, (0, width - rank)) + np.diag(np.arange(width) >= rank) * 1e18
        mean, variance = (allocate_aligned(len(self), width, dtype) for _ in range(2))
        out = CgSolution(mean, variance, *np.empty((2, len(self)), dtype))
        B, coefficients, bin_variances, precision = (
            pad_factor(array, width, dtype) for array in (B, coefficients, bin_variances, precision)
        )
        weights = row_weights.astype(dtype), col_weights.astype(dtype)

        def compute_row_inputs(rows: slice | Array) -> list[Array]:
            arrays = bin_counts[rows] @ bin_variances, design[rows] @ coefficients, start[rows]
            padded = (x if x.shape[1] == width else pad_factor(x, width, dtype) for x in arrays)
            return [np.require(array, dtype, ["C", "W"]) for array in padded]

        def solve_block(block: tuple[int, int]) -> None:
            rows = slice(*block)
            variance_sums, prior_mean, block_start = compute_row_inputs(rows)
            load_kernel("solve_rows_cg")(
                (0,) * width, self.indptr[rows.start :], self.indices,
                B, variance_sums, self.values, weights[0][rows], weights[1],
                prior_mean, precision, block_start, steps, allocate_aligned(3, width, dtype),
                *(array[rows] for array in out),
            )  # fmt: skip

        if self._uses_numba:
            self.pool.map(solve_block, self.blocks)
        else:
            self._padded_rows.solve_cg(B, weights, precision, compute_row_inputs, steps, out)
        return out._replace(mean=mean[:, :rank], variance=variance[:, :rank])

    def _run_kernel(self, name: str, width: int, *arguments: Any) -> None:
        kernel = load_kernel(name)

        def run_block(block: tuple[int, int]) -> None:
            block_arguments = (
                allocate_aligned(argument.row_count, width, argument.dtype)
                if isinstance(argument, _Workspace)
                else argument
                for argument in arguments
            )
            kernel(*block, (0,) * width, self.indptr, *block_arguments)

        self.pool.map(run_block, self.blocks)

    @cached_property
    def blocks(self) -> list[tuple[int, int]]:
        """Row ranges of equal work. Their number is a power of two, which balances the threads."""
        work = self.indptr + ROW_COST * np.arange(len(self) + 1)
        count = 1 << (max(int(work[-1]) // MIN_BLOCK_WORK, 1).bit_length() - 1)
        targets = np.linspace(0, work[-1], min(count, MAX_BLOCK_COUNT) + 1)
        return list(pairwise(np.searchsorted(work, targets).tolist()))

    @cached_property
    def batches(self) -> list[tuple[Array, Array, Array]]:
        """Batches of rows of similar length, as (rows, padded entry indices, non-padding mask)."""
        length_classes = np.frexp(np.maximum(self.counts, 8) - 1)[1]
        batches = []
        for length_class in np.unique(length_classes):
            members = np.flatnonzero(length_classes == length_class)
            offsets = np.arange(max(self.counts[members].max(), 1))
            for batch in iter_slices(len(members), max(MAX_BATCH_ENTRIES // len(offsets), 1)):
                rows = members[batch]
                mask = offsets < self.counts[rows, None]
                batches.append((rows, np.where(mask, self.indptr[rows, None] + offsets, 0), mask))
        return batches

    @cached_property
    def _padded_rows(self) -> PaddedRows:
        return PaddedRows(self.batches, self.indices, self.values, self.device)


class _Workspace(NamedTuple):
    """A placeholder for a scratch array that `_run_kernel` allocates for each block."""

    row_count: int
    dtype: DTypeLike


def load_kernel(name: str) -> Any:
    """Return the compiled kernel `name`. Numba is imported only on the first call."""
    from altmin.sampling import kernels_numba

    return getattr(kernels_numba, name)


class SelectedEntries(NamedTuple):
    cols: Array
    values: Array


class RowMoments(NamedTuple):
    means: Array
    variances: Array


def select_entries(block: SparseRows, row_offsets: Array, indices: Array) -> SelectedEntries:
    """Return the block's entries among the sorted global `indices`, given the global indptr."""
    offset = row_offsets[0]
    first, last = np.searchsorted(indices, [offset, offset + len(block.indices)])
    local_indices = indices[first:last] - offset
    return SelectedEntries(block.indices[local_indices], block.values[local_indices])


def compute_rms_and_count(block: SparseRows) -> Array:
    """Return the RMS and the number of the values, with shape (1, 2)."""
    return np.array([[compute_rms(block.values), len(block.values)]])


def compute_row_ranges(block: SparseRows) -> Array:
    """Return the minimum and the maximum of each row. No row may be empty."""
    starts = block.indptr[:-1]
    return np.stack([ufunc.reduceat(block.values, starts) for ufunc in (np.minimum, np.maximum)], 1)


def sum_rows(block: SparseRows) -> Array:
    return block.sum_rows(block.values)


def compute_moments(block: SparseRows) -> RowMoments:
    values = block.values.astype(np.result_type(block.dtype, float), copy=False)
    means = block.sum_rows(values) / block.counts
    squared_deviations = abs_squared(values - np.repeat(means, block.counts))
    return RowMoments(means, block.sum_rows(squared_deviations) / block.counts)


def compute_checksums(block: SparseRows) -> Array:
    """Return a 32-bit hash of the values and the column indices of each row."""
    words = block.values.view(np.uint32).reshape(len(block.values), block.dtype.itemsize // 4)
    hashes = block.indices.astype(np.uint32) * np.uint32(2_654_435_762) + np.uint32(1)
    for word in words.T:
        hashes *= (word ^ (word >> 15)) * np.uint32(2) + np.uint32(3)
    return block.sum_rows(hashes)


def multiply_values(block: SparseRows, right: Array) -> Array:
    """Return the product of the block and `right`."""
    return block.matmul(block.values, right)


def multiply_pattern(block: SparseRows, right: Array) -> Array:
    """Return the product of the block's 0/1 sparsity pattern and `right`."""
    return block.matmul(None, right)


def multiply_predictions(block: SparseRows, left: Array, right: Array, basis: Array) -> Array:
    """Return the product of ``left @ right.T``, restricted to the stored positions, and `basis`."""
    return block.matmul(block.predict(left, right), basis)


def sum_squared_errors(block: SparseRows, left: Array, right: Array) -> Array:
    """Return each row's sum of squared residuals of ``left @ right.T``."""
    return block.sum_rows(abs_squared(_compute_residuals(block, left, right)))


def compute_covariances(
    block: SparseRows, row_weights: Array, right: Array, col_weights: Array, precision: Array
) -> Array:
    """Return the posterior covariance of each row's weighted regression on `right`."""
    weights = np.repeat(row_weights, block.counts) * col_weights[block.indices]
    zeros = np.zeros((len(block), len(precision)))
    return block.solve_regression(right, weights, zeros, precision, zeros).covariance


def clip_residuals(block: SparseRows, left: Array, right: Array, scale: float) -> SparseRows:
    """Return the residuals of ``left @ right.T`` divided by `scale`, clipped to magnitude 1."""
    residuals = _compute_residuals(block, left, right) if left.size else block.values.copy()
    residuals /= scale
    if np.iscomplexobj(residuals):
        return block.with_values(residuals / np.maximum(np.abs(residuals), 1))
    return block.with_values(residuals.clip(-1, 1, out=residuals))


def divide_by_scales(block: SparseRows, row_scales: Array, col_scales: Array) -> SparseRows:
    """Divide each value by the scales of its row and its column."""
    scales = np.repeat(row_scales, block.counts) * col_scales[block.indices]
    return block.with_values((block.values / scales).astype(block.dtype, copy=False))


def drop_empty_rows(block: SparseRows, col_slots: Array, width: int, scale: float) -> SparseRows:
    """Drop the empty rows, move column j to ``col_slots[j]``, and divide by `scale`."""
    indices = block.indices if width == len(col_slots) else col_slots[block.indices]
    indptr = block.indptr[np.r_[True, block.counts > 0]]
    return block.with_matrix(
        sp.csr_array((block.values / scale, indices, indptr), (len(indptr) - 1, width))
    )


def mark_entries(block: SparseRows, subset: sp.csr_array) -> Array:
    """Return a per-entry mask of the positions in `subset`, by binary search within each row."""
    counts = np.diff(subset.indptr)
    low = np.repeat(block.indptr[:-1], counts)
    high = np.repeat(block.indptr[1:] - 1, counts)
    while (low < high).any():
        middle = low + (high - low) // 2
        is_below = block.indices[middle] < subset.indices
        low = np.where(is_below, middle + 1, low)
        high = np.where(is_below, high, middle)
    mask = np.zeros(len(block.indices), bool)
    mask[low] = True
    return mask


def drop_entries(block: SparseRows, dropped: sp.csr_array) -> SparseRows:
    mask = ~mark_entries(block, dropped)
    indptr = block.indptr - dropped.indptr.astype(np.int32)
    return block.with_matrix(
        sp.csr_array((block.values[mask], block.indices[mask], indptr), block.matrix.shape)
    )


def _compute_residuals(block: SparseRows, left: Array, right: Array) -> Array:
    dtype = np.result_type(block.dtype, left, right)
    predictions = block.predict(left, right).astype(dtype, copy=False)
    return np.subtract(block.values, predictions, out=predictions)
