"""The observed entries of a matrix: their values, their pattern, and what they determine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike
from scipy.sparse.csgraph import connected_components

from altmin.backends.devices import Device
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, compute_rms, draw_gaussian, iter_slices
from altmin.core.driver import CallCounter
from altmin.core.lowrank import LowRank
from altmin.linalg.conjugate_gradient import iterate_cg
from altmin.linalg.orthogonalization import orthonormalize
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.sampling.compressed_rows import (
    SparseRows,
    compute_covariances,
    compute_rms_and_count,
    drop_entries,
    multiply_pattern,
    multiply_predictions,
    select_entries,
    sum_squared_errors,
)

# The spectral start zeroes factor rows whose norm exceeds this multiple of the RMS norm, like the
# clipping step in the convergence proofs.
MAX_RELATIVE_ROW_NORM = 4.0
# The largest number of distinct values in ordinal data.
MAX_ORDINAL_LEVELS = 101
# The number of quantile bins of the entry counts in `approximate_variance_sums`.
COUNT_BINS = 8
# The CG iteration limit of the uniqueness test, and the relative error below which a perturbation
# counts as recovered. A single undetermined direction leaves a much larger error.
MAX_UNIQUENESS_STEPS = 5000
UNIQUENESS_TOLERANCE = 1e-7
# Power iterations for the second singular value of the pattern. They give it to about 5%.
CONNECTIVITY_ITERATIONS = 10
# A pattern is structured if that value exceeds this multiple of a uniform pattern's, plus a margin
# for nearly full matrices.
MAX_UNIFORM_RATIO = 1.2
UNIFORM_MARGIN = 0.03


class Connectivity(NamedTuple):
    """The second singular value of the degree-normalised pattern: 1 if disconnected."""

    singular_value: float
    uniform_value: float
    """The approximate value for a uniformly random pattern of the same density."""
    participation: float = 1.0
    """The participation ratio of the singular vector: roughly, the fraction of entries it moves."""

    @property
    def is_structured(self) -> bool:
        return self.singular_value > MAX_UNIFORM_RATIO * self.uniform_value + UNIFORM_MARGIN


class EntryPairs(NamedTuple):
    """The pairs of entries that share a row, with columns j <= k, ordered by row."""

    first: Array
    second: Array
    positions: Array
    """``j * columns + k``."""
    indptr: Array


class SampledMatrix:
    """Observed entries, stored both by row and by column.

    This is the problem that completion methods receive; see `solvers.lowrank_methods.protocol`.
    `by_axis` holds two `SparseRows`, or two `DistributedRows`, which have no per-entry arrays until
    `gather` is called.
    """

    lipschitz = 1.0

    def __init__(
        self,
        by_axis: Sequence[Any],
        pool: ThreadExecutor,
        rng: np.random.Generator,
        start: LowRank | None = None,
    ) -> None:
        self.by_axis = tuple(by_axis)
        self.pool = pool
        self.rng = rng
        self.start = start
        self.rows: SparseRows = by_axis[0]
        self.cols: SparseRows = by_axis[1]
        self.shape = len(self.rows), len(self.cols)
        self.dtype = self.rows.dtype
        self.step = self.shape[0] * self.shape[1] / max(len(self), 1)

    @classmethod
    def from_csr(
        cls,
        matrix: sp.csr_array,
        pool: ThreadExecutor,
        rng: np.random.Generator,
        device: Device | None = None,
    ) -> Self:
        call_counter = CallCounter()
        by_axis = [
            SparseRows(csr, pool, call_counter, device=device) for csr in (matrix, matrix.T.tocsr())
        ]
        return cls(by_axis, pool, rng)

    def with_axes(self, by_axis: Iterable[Any]) -> Self:
        return type(self)(tuple(by_axis), self.pool, self.rng, self.start)

    def gather(self) -> Self:
        """Return the same problem, with its entries in this process."""
        if isinstance(self.rows, SparseRows):
            return self
        return self.with_axes(rows.gather() for rows in self.by_axis)

    def to_tall(self) -> Self:
        """Return this problem, or if it is wide, its transpose without a start."""
        if self.shape[0] >= self.shape[1]:
            return self
        return type(self)(self.by_axis[::-1], self.pool, self.rng)

    def __len__(self) -> int:
        return int(self.rows.indptr[-1])

    @property
    def matrix(self) -> sp.csr_array:
        return self.rows.matrix

    @cached_property
    def norm(self) -> float:
        rms, counts = self.rows.map_blocks(compute_rms_and_count, ()).T
        return float(np.hypot.reduce(rms * np.sqrt(counts), initial=0))

    @cached_property
    def is_ordinal(self) -> bool:
        """Whether a sample of the values is real and has few distinct levels, as ratings do."""
        sample = self.get_entries(np.arange(0, len(self), 1 + len(self) // 5000))[2]
        max_levels = min(MAX_ORDINAL_LEVELS, len(sample) / 5)
        return np.isrealobj(sample) and len(np.unique(sample)) <= max_levels

    @property
    def call_count(self) -> int:
        return self.rows.call_counter.count

    @cached_property
    def transpose_indices(self) -> tuple[Array, Array]:
        """For each axis, the index of each of its entries in the storage of the other axis."""
        indices = np.arange(len(self), dtype=np.int32)
        by_col = self.rows.build_csr(indices).T.tocsr().data
        by_row = np.empty_like(indices)
        by_row[by_col] = indices
        return by_row, by_col

    @cached_property
    def entry_pairs(self) -> EntryPairs:
        rows = self.rows
        indices = np.arange(len(self))
        counts = rows.indptr[1:][rows.entry_rows] - indices
        offsets = np.r_[0, np.cumsum(counts)]
        first = np.repeat(indices, counts)
        second = first + np.arange(len(first)) - offsets[first]
        positions = rows.indices[first] * self.shape[1] + rows.indices[second]
        return EntryPairs(first, second, positions, offsets[rows.indptr].astype(positions.dtype))

    def approximate_variance_sums(
        self, axis: int, variances: Array, weights: Array
    ) -> tuple[Array, Array]:
        """Return two factors of ``pattern @ (weights[:, None] * variances)`` for `axis`.

        `variances` belongs to the other axis, and an empty `weights` means ones. A variance depends
        mostly on the entry count, so its mean over a bin of similar counts replaces it. That saves
        one lookup per entry.
        """
        averaging, bin_counts = self._count_bins[axis]
        if len(weights):
            averaging = averaging * weights.astype(averaging.dtype)
        return bin_counts, averaging @ variances

    @cached_property
    def _count_bins(self) -> list[tuple[sp.csr_array, Array]]:
        """For each axis: the matrix that averages within each bin, and each row's count by bin."""
        by_axis = []
        for rows, cols in (self.by_axis, self.by_axis[::-1]):
            edges = np.quantile(cols.counts, np.arange(1, COUNT_BINS) / COUNT_BINS)
            bins = np.searchsorted(edges, cols.counts)
            indicators = np.eye(COUNT_BINS, dtype=self.dtype)[bins]
            bin_totals = np.bincount(bins, cols.counts)[bins]
            weights = (cols.counts / np.maximum(bin_totals, 1)).astype(self.dtype)
            averaging = sp.csr_array(
                (weights, (bins, np.arange(len(cols)))), (COUNT_BINS, len(cols))
            )
            by_axis.append((averaging, rows.map_blocks(multiply_pattern, (), indicators)))
        return by_axis

    def get_entries(self, indices: Array) -> tuple[Array, Array, Array]:
        """Return the rows, columns and values of the entries at the sorted CSR `indices`."""
        rows = np.searchsorted(self.rows.indptr, indices.astype(np.int32), "right") - 1
        cols, values = self.rows.map_blocks(select_entries, [self.rows.indptr[:-1]], indices)
        return rows, cols, values

    def astype(self, dtype: DTypeLike) -> Self:
        if dtype == self.dtype:
            return self
        return self.with_axes(
            rows.transform_blocks(SparseRows.astype, (), dtype) for rows in self.by_axis
        )

    def compute_column_squared_errors(self, estimate: LowRank) -> Array:
        """Return each column's sum of squared residuals."""
        return self.cols.map_blocks(sum_squared_errors, [estimate.right], estimate.left)

    def count_parameters(self, rank: int) -> int:
        """Return the degrees of freedom of a matrix of `rank` on this pattern.

        That is ``max(Σ min(count, r) - r²)`` over r <= `rank`, summed over all rows and columns.
        """
        counts = np.concatenate([rows.counts for rows in self.by_axis])
        at_least_r = len(counts) - np.cumsum(np.bincount(counts, minlength=rank)[:rank])
        return int((np.cumsum(at_least_r) - np.arange(1, rank + 1) ** 2).max(initial=0))

    def drop_entries(self, rows: Array, cols: Array) -> Self:
        """Return the problem without the entries at (`rows`, `cols`)."""
        if not len(rows):
            return self.with_axes(self.by_axis)
        dropped = sp.csr_array((np.ones(len(rows), bool), (rows, cols)), self.shape)
        pairs = zip(self.by_axis, (dropped, dropped.T.tocsr()), strict=True)
        return self.with_axes(
            axis_rows.transform_blocks(drop_entries, [mask]) for axis_rows, mask in pairs
        )

    def release_values(self) -> None:
        """Free everything but the counts and the row pattern, to limit the peak memory."""
        for rows in self.by_axis:
            if isinstance(rows, SparseRows):
                del rows.matrix, rows.values
        if isinstance(self.cols, SparseRows):
            del self.cols.indices

    def split(self, count: int) -> list[Self]:
        """Partition the entries at random into `count` problems."""
        folds = self.rng.permutation(len(self)) % count
        return [
            self.drop_entries(*self.get_entries(np.flatnonzero(folds != fold))[:2])
            for fold in range(count)
        ]

    def residual(self, estimate: LowRank) -> Array:
        return self.rows.predict(estimate.left, estimate.right) - self.rows.values

    def adjoint(self, values: Array) -> sp.csr_array:
        return self.rows.build_csr(values)

    def spectral_start(self, rank: int) -> LowRank:
        U, s, V = compute_truncated_svd(self.matrix, rank, self.rng)
        leverage = abs_squared(V).sum(1, keepdims=True)
        is_coherent = leverage > MAX_RELATIVE_ROW_NORM**2 * leverage.mean()
        clipped = orthonormalize(np.where(is_coherent, 0, V))
        return LowRank(U * (s * self.step) @ (V.T @ clipped.conj()), clipped)

    def best_left(self, estimate: LowRank) -> Array:
        return self._solve_least_squares(self.rows, estimate)

    def best_right(self, estimate: LowRank) -> Array:
        return self._solve_least_squares(self.cols, estimate.T)

    def _solve_least_squares(self, rows: SparseRows, estimate: LowRank) -> Array:
        """Solve for the left factor. An underdetermined row stays nearest to its current value."""
        left, right = estimate.left, estimate.right
        ridge = 1e-10 * (compute_rms(right) ** 2 or 1) * np.eye(estimate.rank)
        return rows.solve_regression(right, np.ones(len(self)), left, ridge, left).mean


@dataclass(frozen=True, eq=False)
class SparsityPattern:
    """Entry positions without values. Row i has the columns ``cols[indptr[i]:indptr[i + 1]]``."""

    indptr: Array
    cols: Array

    @classmethod
    def from_counts(cls, counts: Array, cols: Array, width: int) -> Self:
        """Build from the entry count of each row. `cols` gets the smallest dtype for `width`."""
        return cls(
            np.r_[0, np.cumsum(counts, dtype=np.int64)],
            cols.astype(get_index_dtype(width), copy=False),
        )

    @classmethod
    def from_indices(cls, rows: Array, cols: Array, shape: tuple[int, int]) -> Self:
        """Build from the positions (`rows`, `cols`), which may contain duplicates."""
        matrix = sp.csr_array((np.ones(len(rows), bool), (rows, cols)), shape)
        return cls.from_counts(np.diff(matrix.indptr), matrix.indices, shape[1])

    @property
    def counts(self) -> Array:
        return np.diff(self.indptr)

    @property
    def rows(self) -> Array:
        """The row index of each entry."""
        return np.repeat(np.arange(len(self.indptr) - 1), self.counts)

    def take_rows(self, rows: Array) -> "SparsityPattern":
        """Return the pattern of `rows`. An index of -1 gives an empty row."""
        indptr, entry_indices = index_row_entries(self.indptr, rows)
        return SparsityPattern(indptr, self.cols[entry_indices])

    def slice_rows(self, rows: slice) -> "SparsityPattern":
        indptr = self.indptr[rows.start : rows.stop + 1]
        return SparsityPattern(indptr - indptr[0], self.cols[indptr[0] : indptr[-1]])

    def contains(self, rows: Array, cols: Array) -> Array:
        """Return whether each broadcast (`rows`, `cols`) is an entry. A column of -1 is not."""
        entry_keys = np.sort(np.r_[(self.rows << 32) + self.cols, 1 << 62])
        keys = (rows.astype(np.int64) << 32) + cols
        return entry_keys[np.searchsorted(entry_keys, keys)] == keys

    def concatenate_rows(self, other: "SparsityPattern") -> "SparsityPattern":
        """Return the pattern in which each row is followed by the same row of `other`."""
        cols = np.insert(self.cols, np.repeat(self.indptr[1:], other.counts), other.cols)
        return SparsityPattern(self.indptr + other.indptr, cols)

    def is_valid_for_shape(self, shape: tuple[int, int]) -> bool:
        """Return whether the arrays, as read from a file, describe a matrix of `shape`."""
        indptr, cols = self.indptr, self.cols
        return bool(
            indptr.shape == (shape[0] + 1,)
            and cols.ndim == 1
            and indptr.dtype.kind + cols.dtype.kind == "iu"
            and (indptr[0], indptr[-1]) == (0, len(cols))
            and self.counts.min() >= 0
            and cols.max(initial=0) < shape[1]
        )


def get_index_dtype(size: int) -> np.dtype:
    """Return the smallest unsigned dtype that holds the indices below `size`."""
    return np.min_scalar_type(size - 1)


def index_row_entries(indptr: Array, rows: Array) -> tuple[Array, Array]:
    """Return the indptr of the submatrix of `rows`, and its entries' indices. Row -1 is empty."""
    counts = np.where(rows < 0, 0, indptr[rows + 1] - indptr[rows])
    new_indptr = np.r_[0, np.cumsum(counts, dtype=np.int64)]
    return new_indptr, np.arange(new_indptr[-1]) + np.repeat(indptr[rows] - new_indptr[:-1], counts)


def measure_connectivity(entries: SampledMatrix) -> Connectivity:
    """Measure how well the pattern of local `entries` mixes, by deflated power iteration."""
    row_counts, col_counts = (np.maximum(rows.counts, 1) for rows in entries.by_axis)
    by_row, by_col = (rows.build_csr(np.ones(len(entries))) for rows in entries.by_axis)
    # A fixed seed leaves the random stream of the fit unchanged.
    vector = np.random.default_rng(0).standard_normal(len(col_counts))
    norm = 0.0
    for _ in range(CONNECTIVITY_ITERATIONS):
        vector -= vector @ col_counts / len(entries)
        vector /= (vector**2 @ col_counts) ** 0.5 or 1
        vector = by_col @ (by_row @ vector / row_counts) / col_counts
        norm = float(vector**2 @ col_counts) ** 0.5 if len(vector) > 1 else 0.0
        if norm < 1e-8:  # A full pattern leaves only rounding errors.
            break
    missing_fraction = 1 - 1 / entries.step
    uniform_value = sum((missing_fraction * size / len(entries)) ** 0.5 for size in entries.shape)
    fourth_moment = float(vector**4 @ col_counts) * len(entries)
    participation = norm**4 / fourth_moment if fourth_moment else 1.0
    return Connectivity(norm**0.5, uniform_value, participation)


def label_components(entries: SampledMatrix) -> tuple[Array, Array]:
    """Return the connected component of each row and each column in the graph of the entries."""
    row_count = entries.shape[0]
    node_count = sum(entries.shape)
    # Two edges per node connect most of the graph, so few of the other edges join components.
    sources = np.tile(np.arange(node_count), 2)
    targets = [
        rows.map_blocks(_select_neighbors, (), use_middle) + offset
        for use_middle in (False, True)
        for rows, offset in zip(entries.by_axis, (row_count, 0), strict=True)
    ]
    labels = _label_graph(sources, np.concatenate(targets), node_count)
    if labels.any():
        edges = entries.rows.map_blocks(_find_cut_edges, [labels[:row_count]], labels[row_count:])
        labels = _label_graph(edges[:, 0], edges[:, 1], labels.max() + 1)[labels]
    return labels[:row_count], labels[row_count:]


def _select_neighbors(block: SparseRows, use_middle: bool) -> Array:
    """Return the column of each row's first or middle entry."""
    return block.indices[block.indptr[:-1] + use_middle * (block.counts // 2)]


def _find_cut_edges(block: SparseRows, row_labels: Array, col_labels: Array) -> Array:
    """Return (row label, column label) for each entry whose two labels differ."""
    edges = []
    for rows in iter_slices(len(block), 1 << 14):
        first, last = block.indptr[rows.start], block.indptr[min(rows.stop, len(block))]
        sources = np.repeat(row_labels[rows], block.counts[rows])
        targets = col_labels[block.indices[first:last]]
        is_cut = sources != targets
        edges.append(np.c_[sources[is_cut], targets[is_cut]])
    return np.vstack(edges)


def _label_graph(sources: Array, targets: Array, node_count: int) -> Array:
    graph = sp.coo_array(
        (np.ones(len(sources), bool), (sources, targets)), (node_count, node_count)
    )
    return connected_components(graph, directed=False)[1]


def find_undetermined(entries: SampledMatrix, estimate: LowRank) -> tuple[Array, Array]:
    """Return masks of the rows and columns that can change at fixed rank and observed values.

    With U and V the singular vectors of `estimate`, a random tangent vector ``dU @ V.T + U @ dV.T``
    is recovered from its observed entries by least squares. `estimate` is locally unique if and
    only if the recovery is exact.
    """
    U, _, V = estimate.astype(np.result_type(estimate.dtype, float)).svd()
    rows, cols = entries.by_axis
    row_count = len(U)
    inverse_grams = _invert_grams(rows, V), _invert_grams(cols, U)

    def to_tangent_factors(stacked: Array) -> tuple[Array, Array]:
        return np.hstack([stacked[:row_count], U]), np.hstack([V, stacked[row_count:]])

    def apply_normal_matrix(stacked: Array) -> Array:
        left, right = to_tangent_factors(stacked)
        by_row = rows.map_blocks(multiply_predictions, [left], right, V.conj())
        by_col = cols.map_blocks(multiply_predictions, [right], left, U.conj())
        return np.vstack([by_row, by_col])

    def precondition(rhs: Array) -> Array:
        pairs = zip(inverse_grams, (rhs[:row_count], rhs[row_count:]), strict=True)
        return np.vstack([np.einsum("nkl,nl->nk", inverse, block) for inverse, block in pairs])

    error = perturbation = draw_gaussian(entries.rng, (sum(entries.shape), U.shape[1]), U.dtype)
    max_error = UNIQUENESS_TOLERANCE * perturbation.size**0.5
    iterates = iterate_cg(apply_normal_matrix, apply_normal_matrix(perturbation), precondition)
    for solution, residual in islice(iterates, MAX_UNIQUENESS_STEPS):
        error = perturbation - solution
        if residual < 1e-13:
            break
        if (
            residual < UNIQUENESS_TOLERANCE
            and LowRank(*to_tangent_factors(error)).norm() < max_error
        ):
            break
    if LowRank(*to_tangent_factors(error)).norm() < max_error:
        return np.zeros(row_count, bool), np.zeros(len(V), bool)
    row_mask = _find_unrecovered_rows(error[:row_count], U)
    col_mask = _find_unrecovered_rows(error[row_count:], V)
    if not (row_mask.any() or col_mask.any()):
        return ~row_mask, ~col_mask
    return row_mask, col_mask


def _find_unrecovered_rows(error: Array, basis: Array) -> Array:
    """Return a mask of the rows of `error` that a change of basis, ``basis @ G``, cannot explain.

    Iteratively reweighted least squares fits G to the majority of the rows.
    """
    weights = np.ones((len(basis), 1))
    for _ in range(20):
        G = np.linalg.lstsq(basis * weights, error * weights)[0]
        residual_norms = np.sqrt(abs_squared(error - basis @ G).sum(1))
        weights = 1 / (residual_norms[:, None] + UNIQUENESS_TOLERANCE)
    return residual_norms > 100 * UNIQUENESS_TOLERANCE


def _invert_grams(rows: SparseRows, basis: Array) -> Array:
    """Return the regularised inverse Gram matrix of each row's observed rows of `basis`."""
    ridge = 1e-4 / len(basis) * np.eye(basis.shape[1])
    return rows.map_blocks(
        compute_covariances, [np.ones(len(rows))], basis, np.ones(len(basis)), ridge
    )
