"""A block of rows of a dense matrix, and the functions that threads or a cluster map over blocks.

Each function takes the block, then the arguments that are sliced by row, then the shared ones.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from array_api_compat import array_namespace

from altmin.backends.devices import DeviceArray, to_host
from altmin.core.arrays import Array, iter_slices
from altmin.io.storage.checkpoint import compute_fingerprint
from altmin.solvers.robust_pca import kernels as kernels

# A tile and its temporaries fit in a core's cache.
TILE_ENTRIES = 1 << 16
# The minimum tile height, for very wide matrices.
MIN_TILE_ROWS = 16


@dataclass(frozen=True, eq=False)
class RowBlock:
    values: Any
    """Zero at missing entries. A `DeviceArray` if the matrix is on a device."""
    observed_mask: Array | None
    """None if no entry is missing."""

    @classmethod
    def from_rows(cls, may_have_missing: bool, rows: Array) -> Self:
        if isinstance(rows, DeviceArray):
            if not may_have_missing:
                return cls(rows, None)
            observed_mask = ~rows.xp.isnan(rows.array)
            return cls(
                rows.wrap_array(rows.xp.where(observed_mask, rows.array, 0)), to_host(observed_mask)
            )
        rows = np.ascontiguousarray(rows)
        if may_have_missing and not (observed_mask := ~np.isnan(rows)).all():
            return cls(np.where(observed_mask, rows, 0), observed_mask)
        return cls(rows, None)

    def get_observed_mask(self) -> Array:
        return (
            np.ones(self.values.shape, bool) if self.observed_mask is None else self.observed_mask
        )

    @cached_property
    def device_mask(self) -> Any:
        return self.values.device.put(self.observed_mask)


def get_tile_height(width: int) -> int:
    return max(TILE_ENTRIES // width, MIN_TILE_ROWS)


def count_observed(block: RowBlock) -> tuple[Array, Array]:
    mask = block.get_observed_mask()
    return np.count_nonzero(mask, 1), np.count_nonzero(mask, 0)


def compute_checksum(block: RowBlock) -> str:
    return compute_fingerprint((np.asarray(block.values), block.observed_mask))


def select_entries(block: RowBlock, block_rows: range, rows: Array, cols: Array) -> Array:
    """Return the entries at (`rows`, `cols`) within `block_rows`. `rows` must be sorted."""
    in_block = slice(*np.searchsorted(rows, [block_rows.start, block_rows.stop]))
    return _select_with_nan(block, (rows[in_block] - block_rows.start, cols[in_block]))


def subsample_entries(block: RowBlock, block_rows: range, steps: tuple[int, int]) -> Array:
    """Return the block's part of ``matrix[::steps[0], ::steps[1]]``, with NaN where missing."""
    row_start = -block_rows.start % steps[0]
    return _select_with_nan(block, (slice(row_start, None, steps[0]), slice(None, None, steps[1])))


def _select_with_nan(block: RowBlock, key: Any) -> Array:
    values = np.asarray(block.values[key])
    return (
        values
        if block.observed_mask is None
        else np.where(block.observed_mask[key], values, np.nan)
    )


def compute_max_abs(block: RowBlock) -> float:
    """Return the largest absolute real or imaginary part."""
    if isinstance(block.values, DeviceArray):
        xp, array = block.values.xp, block.values.array
        device_parts = (
            (xp.real(array), xp.imag(array)) if block.values.dtype.kind == "c" else (array,)
        )
        return max(float(xp.max(xp.abs(part))) for part in device_parts)
    parts = block.values.view(block.values.real.dtype)
    return max(float(parts.max()), -float(parts.min()))


def clip_values(block: RowBlock, limit: float) -> RowBlock:
    values = np.asarray(block.values)
    with np.errstate(invalid="ignore"):
        values = np.where(np.abs(values) > limit, np.sign(values) * limit, values)
    return _replace_values(block, values, block.observed_mask)


def mask_values(block: RowBlock, masked_values: Array) -> RowBlock:
    """Return `block` with the entries that equal one of `masked_values` missing."""
    values = np.asarray(block.values)
    observed_mask = block.get_observed_mask() & ~np.isin(values, masked_values)
    return _replace_values(block, np.where(observed_mask, values, 0), observed_mask)


def _replace_values(block: RowBlock, values: Array, observed_mask: Array | None) -> RowBlock:
    if isinstance(block.values, DeviceArray):
        return RowBlock(block.values.wrap_array(block.values.device.put(values)), observed_mask)
    return RowBlock(values, observed_mask)


def compute_clipped_excess(block: RowBlock, limit: float) -> sp.csr_array:
    return sp.csr_array(np.asarray(block.values) - np.asarray(clip_values(block, limit).values))


def map_tiles(
    block: RowBlock,
    U: Array,
    row_scales: Array,
    V: Array,
    col_scales: Array,
    function: Callable[..., Any],
    *shared: Any,
) -> Any:
    """Map `function` over the tiles of `block`; see `RobustPCAProblem.map_residual`."""

    def process_tile(rows: slice) -> Any:
        Z = kernels.compute_scaled_residual(
            block.values[rows], row_scales[rows], col_scales, U[rows], V
        )
        observed_mask = None if block.observed_mask is None else block.observed_mask[rows]
        return function(Z, observed_mask, U[rows], (row_scales[rows], col_scales), *shared)

    def process_on_device(X: DeviceArray) -> Any:
        left, right = X.device.put((U, V), X.dtype)
        scales = X.device.put((row_scales, col_scales), np.finfo(X.dtype).dtype)
        Z = kernels.compute_scaled_residual(X.array, scales[0], scales[1], left, right)
        return X.device.run(function, Z, block.device_mask, left, scales, *shared)

    # The square of an extreme outlier may overflow to infinity, which gives it zero weight.
    with np.errstate(over="ignore"):
        if isinstance(block.values, DeviceArray):
            return process_on_device(block.values)
        return combine_results(map(process_tile, iter_slices(len(U), get_tile_height(len(V)))))


def sweep_tile(Z: Array, observed_mask: Array | None, U: Array, _: Any, *shared: Any) -> Any:
    xp = np if isinstance(Z, np.ndarray) else array_namespace(Z)
    return kernels.sweep_rows(xp, Z, observed_mask, U, kernels.SweepInputs(*shared))


def sweep_block_compiled(block: RowBlock, U: Array, row_scales: Array, *shared: Any) -> Any:
    """Run the Numba kernel. `shared` is its arguments from `col_inverse` to `cutoff`, without U."""
    from altmin.solvers.robust_pca.kernels_numba import sweep_rows

    n, rank = U.shape
    q = block.values.shape[1]
    single = np.float32
    col_inverses, Vt, basis, probe, *options = shared
    observed_mask = np.empty((0, q), bool) if block.observed_mask is None else block.observed_mask
    width = rank + len(probe)
    row_arrays = (
        np.empty((n, width), block.values.dtype),
        *(np.empty(s, single) for s in ((n, rank), n, (n, 2))),
    )
    sums = np.zeros((width + 2, q), single)
    arguments = block.values, observed_mask, row_scales, col_inverses, U, Vt, basis, probe, *options
    sweep_rows(*arguments, get_tile_height(q), *row_arrays, sums[2:], sums[:2])
    return row_arrays, (sums[2:], sums[0], sums[1], 0)


def combine_results(parts: Iterable[Any]) -> tuple[list[Array], list[Any]]:
    """Concatenate the per-row arrays of `parts`, and sum their other values."""
    row_results = []
    sums = None
    for row_arrays, partial_sums in parts:
        row_results.append(row_arrays)
        sums = (
            partial_sums
            if sums is None
            else [a + b for a, b in zip(sums, partial_sums, strict=True)]
        )
    return [np.concatenate(arrays) for arrays in zip(*row_results, strict=True)], sums or []
