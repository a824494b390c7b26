"""A dense matrix with outliers and missing entries, stored as row blocks for mapped passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from altmin.backends.block_store import MAX_BLOCK_ENTRIES, BlockStore
from altmin.backends.devices import DeviceArray
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, get_float_info
from altmin.core.lowrank import LowRank
from altmin.core.outliers import OutlierCutoff
from altmin.solvers.robust_pca import kernels, row_block

# The number of row blocks, unless the size limit of a block requires more.
MAX_BLOCKS = 8
# The expected number of observed entries in `RobustPCAProblem.sample`.
SAMPLE_SIZE = 8000
# With fewer entries, the reference kernel finishes before the compiled one has loaded.
MIN_COMPILED_ENTRIES = 500_000


class ResidualScales(NamedTuple):
    """The residual at (i, j) is measured in units of ``rows[i] * cols[j]``."""

    rows: Array
    cols: Array

    def to_internal_units(self, estimate: LowRank) -> LowRank:
        return LowRank(estimate.left / self.rows[:, None], estimate.right / self.cols[:, None])

    def to_user_units(self, scaled: LowRank) -> LowRank:
        return LowRank(scaled.left * self.rows[:, None], scaled.right * self.cols[:, None])


@dataclass(eq=False)
class RobustPCAProblem:
    """The matrix that robust PCA methods decompose."""

    blocks: BlockStore
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    may_have_missing: bool
    rng: np.random.Generator
    start: LowRank | None = None
    transposed: bool = False
    """Whether its rows are the user's columns."""
    call_count: int = 0
    on_device: bool = False

    @classmethod
    def from_matrix(
        cls,
        matrix: Any,
        may_have_missing: bool,
        pool: ThreadExecutor,
        rng: np.random.Generator,
        start: LowRank | None = None,
        transposed: bool = False,
    ) -> Self:
        """Split a floating-point NumPy, Dask or device `matrix` into blocks. NaN is missing."""
        n, q = matrix.shape
        tile_height = row_block.get_tile_height(q)
        height = tile_height * -(-n // (tile_height * max(MAX_BLOCKS, n * q // MAX_BLOCK_ENTRIES)))
        build_block = partial(row_block.RowBlock.from_rows, may_have_missing)
        row_slices = [slice(row, min(row + height, n)) for row in range(0, n, height)]
        blocks = BlockStore.from_arrays(pool, build_block, [matrix], row_slices)
        on_device = isinstance(matrix, DeviceArray)
        return cls(
            blocks,
            (n, q),
            matrix.dtype,
            may_have_missing,
            rng,
            start,
            transposed,
            on_device=on_device,
        )

    @property
    def pool(self) -> ThreadExecutor:
        return self.blocks.executor

    @property
    def has_missing(self) -> bool:
        return self.entry_count < self.shape[0] * self.shape[1]

    @cached_property
    def values(self) -> Array:
        """The whole matrix in this process, with zeros at missing entries."""
        return np.concatenate(list(map(np.asarray, self.blocks.map_blocks(attrgetter("values")))))

    @cached_property
    def observed_mask(self) -> Array | None:
        """The mask of observed `values`, or None if no entry is missing."""
        if not self.has_missing:
            return None
        return np.concatenate(self.blocks.map_blocks(row_block.RowBlock.get_observed_mask))

    @cached_property
    def observed_counts(self) -> tuple[Array, Array]:
        """The number of observed entries in each row, and in each column."""
        if not self.may_have_missing:
            return np.full(self.shape[0], self.shape[1]), np.full(self.shape[1], self.shape[0])
        rows, cols = zip(*self.blocks.map_blocks(row_block.count_observed), strict=True)
        return np.concatenate(rows), np.sum(cols, 0)

    @cached_property
    def entry_count(self) -> int:
        return int(self.observed_counts[0].sum())

    @cached_property
    def sample(self) -> tuple[Array, Array, Array]:
        """The row indices, column indices and values of about `SAMPLE_SIZE` observed entries."""
        size = self.shape[0] * self.shape[1]
        draw_count = SAMPLE_SIZE * size // self.entry_count
        flat_indices = (
            np.arange(size)
            if draw_count >= size
            else np.sort(self.rng.integers(size, size=draw_count))
        )
        rows, cols = np.divmod(flat_indices, self.shape[1])
        values = np.concatenate(
            self.blocks.map_blocks(row_block.select_entries, [range(self.shape[0])], rows, cols)
        )
        is_observed = ~np.isnan(values)
        return rows[is_observed], cols[is_observed], values[is_observed]

    def subsample_entries(self, axis: int, step: int) -> Array:
        """Return every `step`-th entry of each row (`axis` 0) or column, as rows with NaN."""
        steps = (step, 1) if axis else (1, step)
        subsample = np.concatenate(
            self.blocks.map_blocks(row_block.subsample_entries, [range(self.shape[0])], steps)
        )
        return subsample.T if axis else subsample

    @cached_property
    def typical_magnitude(self) -> float:
        """The median magnitude of the non-zero sampled entries, which is robust to outliers."""
        magnitudes = np.abs(self.sample[2])
        return float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else self._max_abs

    @cached_property
    def _max_abs(self) -> float:
        return max(self.blocks.map_blocks(row_block.compute_max_abs))

    @property
    def norm(self) -> float:
        return self.typical_magnitude * self.entry_count**0.5

    def clip_extreme_values(self) -> sp.csr_array:
        """Clip the entries whose squared residuals would overflow, and return the excess."""
        limit = min(
            kernels.MAX_SCALED_RESIDUAL * self.typical_magnitude,
            float(get_float_info(self.dtype).max),
        )
        if self._max_abs <= limit:
            return sp.csr_array(self.shape, dtype=self.dtype)
        excess = sp.vstack(
            self.blocks.map_blocks(row_block.compute_clipped_excess, (), limit), "csr"
        )
        self.blocks = self.blocks.transform_blocks(row_block.clip_values, limit)
        rows, cols, values = self.sample
        self.sample = (
            rows,
            cols,
            row_block.clip_values(row_block.RowBlock(values, None), limit).values,
        )
        return excess

    def mask_values(self, masked_values: Array) -> Self:
        """Return a problem in which the entries that equal one of `masked_values` are missing."""
        if not len(masked_values):
            return self
        blocks = self.blocks.transform_blocks(row_block.mask_values, masked_values)
        return replace(self, blocks=blocks, may_have_missing=True)

    def estimate_cutoff(self, estimate: LowRank, scales: ResidualScales) -> OutlierCutoff:
        """Estimate the noise and the outlier threshold of `estimate`, in units of `scales`."""
        sampled_cutoff = OutlierCutoff.from_residuals(
            self.compute_sampled_residual(estimate, scales), self.entry_count
        )
        parameter_count = estimate.rank * (sum(self.shape) - estimate.rank)
        return sampled_cutoff.correct_for_fit(parameter_count, self.entry_count)

    def compute_sampled_residual(self, estimate: LowRank, scales: ResidualScales) -> Array:
        rows, cols, values = self.sample
        residual = values - estimate.at(rows, cols)
        return residual / scales.rows[rows] / scales.cols[cols]

    def map_residual(
        self, function: Callable[..., Any], scaled: LowRank, scales: ResidualScales, *shared: Any
    ) -> tuple[Any, Any]:
        """Map ``function(residual, observed_mask, U, scales, *shared)`` over tiles of rows.

        `residual` is in units of `scales`; `U` and the row scales are sliced to the tile.
        `function` returns per-row arrays, which are concatenated, and values, which are summed.
        """
        V = np.asfortranarray(scaled.right)
        return self._run_pass(
            row_block.map_tiles, scaled.left, scales, V, scales.cols, function, *shared
        )

    def _run_pass(
        self, function: Callable[..., Any], U: Array, scales: ResidualScales, *shared: Any
    ) -> Any:
        self.call_count += 1
        return row_block.combine_results(
            self.blocks.map_blocks(function, [U, scales.rows], *shared)
        )

    def sweep_rows(
        self,
        scaled: LowRank,
        scales: ResidualScales,
        probe: Array,
        use_exact_step: bool,
        cutoff: float,
    ) -> tuple[kernels.RowUpdate, kernels.ColumnSums]:
        """Run `kernels.sweep_rows` on all rows. The energy weights are the column variances."""
        single_dtype = np.complex64 if self.dtype.kind == "c" else np.float32
        V, probe = (np.asfortranarray(factor, single_dtype) for factor in (scaled.right, probe))
        relative_variances = (scales.cols / scales.cols.max()) ** 2
        energy_weights = np.array(
            [np.ones_like(relative_variances), relative_variances], np.float32
        ).T
        is_large = self.shape[0] * self.shape[1] >= MIN_COMPILED_ENTRIES and not self.on_device
        if is_large and single_dtype is np.float32 and not use_exact_step:
            U, *rows = map(np.ascontiguousarray, (scaled.left, scaled.right.T, V.T, probe.T))
            kernel_arguments = 1 / scales.cols, *rows, energy_weights[:, 1], cutoff
            row_update, column_sums = self._run_pass(
                row_block.sweep_block_compiled, U, scales, *kernel_arguments
            )
        else:
            outer_products = kernels.compute_outer_products(V) if use_exact_step else None
            shared = kernels.SweepInputs(V, probe, energy_weights, outer_products, float(cutoff))
            row_update, column_sums = self.map_residual(
                row_block.sweep_tile, scaled, scales, *shared
            )
        return kernels.RowUpdate(*row_update), kernels.ColumnSums(*column_sums)
