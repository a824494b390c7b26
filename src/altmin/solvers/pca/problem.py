"""A dense, sparse or implicit matrix minus its mean row. The difference is never formed."""

from collections.abc import Callable
from functools import cached_property, reduce
from operator import iadd
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, compute_rms, draw_gaussian, iter_slices
from altmin.core.lowrank import LowRank
from altmin.operators.base import Operator

# The size of a tile, which is centred and multiplied while it is in cache, and its minimum height.
TILE_ENTRIES = 1 << 17
MIN_TILE_ROWS = 64
# Threads share up to MAX_BLOCKS row blocks, of at least BLOCK_ENTRIES entries each.
MAX_BLOCKS = 4
BLOCK_ENTRIES = 1 << 17
# The size of a tile in `compute_gram`.
GRAM_TILE_ENTRIES = 1 << 20
# The number of Gaussian vectors in `estimate_remaining_energy`.
PROBE_COUNT = 12


class PCAProblem:
    """The matrix that PCA methods decompose: ``M = (X − mean) / unit``, transposed if X is wide.

    M is therefore tall, and its right singular vectors are the shorter ones.
    """

    norm = 1.0

    def __init__(
        self,
        X: Any,
        center: bool,
        pool: ThreadExecutor,
        rng: np.random.Generator,
        start: LowRank | None,
    ) -> None:
        self.pool = pool
        self.rng = rng
        self.dtype = X.dtype
        self.call_count = 0
        self.is_dense = isinstance(X, np.ndarray)
        self.transposed = X.shape[0] < X.shape[1]
        self.shape: tuple[int, int] = max(X.shape), min(X.shape)
        self.start = start.T if start is not None and self.transposed else start
        self.center = center
        # The degrees of freedom of each column, after centring.
        self.row_dof = X.shape[0] - center
        self.X = X
        ones = np.ones((X.shape[0], 1), X.dtype)
        self.mean = _compute_column_means(X, pool) if center else np.zeros(X.shape[1], X.dtype)
        offset = LowRank(ones, self.mean[:, None])
        self._offset = offset.T if self.transposed else offset
        self._tall = X.T if self.transposed and not isinstance(X, Operator) else X
        self.unit = self._estimate_rms() or 1.0
        self._energy = 0.0
        # Tiles hold `_tile_scale * M`, which saves a division, unless squares could overflow.
        self._tile_scale = self.unit if 1e-9 < self.unit < 1e9 else 1.0

    def apply_normal(self, V: Array) -> tuple[Array, Array]:
        """Return ``M @ V`` and ``M' @ M @ V``, in one pass."""
        self.call_count += 1
        if not self.is_dense:
            return self._apply_implicit_normal(V / self.unit)
        V = np.asfortranarray(V)

        def process_tile(tile: Array) -> Any:
            image = tile @ V
            return (image, 0.0 if self._energy else _compute_energy(tile)), image.conj().T @ tile

        height = max(TILE_ENTRIES // len(V), MIN_TILE_ROWS)
        parts, normal_product = self._map_tiles(process_tile, height, self.dtype)
        images, energies = zip(*parts, strict=True)
        self._energy = self._energy or sum(energies) / self._tile_scale**2
        return np.vstack(images) / self._tile_scale, normal_product.conj().T / self._tile_scale**2

    def compute_gram(self, dtype: Any) -> Array:
        """Return ``M' @ M`` for a dense M, computed in `dtype` and returned in double precision."""
        self.call_count += 1
        height = max(GRAM_TILE_ENTRIES // self.shape[1], 3 * self.shape[1])
        gram = self._map_tiles(lambda tile: (None, tile.conj().T @ tile), height, dtype)[1]
        return np.divide(gram, self._tile_scale**2, dtype=np.result_type(dtype, float))

    @cached_property
    def energy(self) -> float | None:
        """The squared Frobenius norm of M; None for an operator. Valid after `apply_normal`."""
        if isinstance(self.X, Operator):
            return None
        if self.is_dense:
            return self._energy
        means = self.mean / self.unit
        columns = self.X.indices
        zero_counts = self.X.shape[0] - np.bincount(columns, minlength=len(means))
        return _compute_energy(self.X.data / self.unit - means[columns]) + float(
            zero_counts @ abs_squared(means)
        )

    def estimate_remaining_energy(self, V: Array) -> float:
        """Estimate the energy outside the orthonormal `V` by probing, free of cancellation."""
        probes = draw_gaussian(self.rng, (len(V), PROBE_COUNT), self.dtype)
        for _ in range(2):
            probes -= V @ (V.conj().T @ probes)
        return _compute_energy(self.apply_normal(probes)[0]) / PROBE_COUNT

    def _map_tiles(
        self, function: Callable[[Array], Any], height: int, dtype: Any
    ) -> tuple[list[Any], Any]:
        """Map `function` over tiles of ``_tile_scale * M``; list output 0, and sum output 1."""

        def process_block(block: slice) -> tuple[list[Any], Any]:
            tile_results = []
            total = None
            for row_start in range(block.start, min(block.stop, self.shape[0]), height):
                tile_result, part = function(
                    self._build_tile(slice(row_start, min(row_start + height, block.stop)), dtype)
                )
                tile_results.append(tile_result)
                total = part if total is None else iadd(total, part)
            return tile_results, total

        block_results, totals = zip(*self.pool.map(process_block, self._blocks), strict=True)
        return [
            tile_result for tile_results in block_results for tile_result in tile_results
        ], reduce(iadd, totals)

    def _build_tile(self, rows: slice, dtype: Any) -> Array:
        tile = self._tall[rows]
        shift = self.mean[rows, None] if self.transposed else self.mean
        if self._tile_scale != self.unit:
            return ((tile - shift) / self.unit).astype(dtype, copy=False)
        if self.center:
            return np.subtract(tile, shift, out=np.empty_like(tile, dtype), casting="same_kind")
        return tile.astype(dtype, copy=False)

    def _apply_implicit_normal(self, V: Array) -> tuple[Array, Array]:
        if isinstance(self.X, Operator):
            image = self._apply_operator(V, adjoint=False)
            image -= self._offset @ V
            normal_product = self._apply_operator(image, adjoint=True)
        else:
            shift = self._offset.right.T @ V

            def process_block(row_block: tuple[slice, Any]) -> tuple[Array, Array]:
                image = row_block[1] @ V - self._offset.left[row_block[0]] @ shift
                return image, (row_block[1].T @ image.conj()).conj()

            images, normal_products = zip(
                *self.pool.map(process_block, self._sparse_blocks), strict=True
            )
            image, normal_product = np.vstack(images), np.sum(normal_products, 0)
        return image, (normal_product - (self._offset.T @ image.conj()).conj()) / self.unit

    def _apply_operator(self, block: Array, adjoint: bool) -> Array:
        """Apply the tall operator, or its adjoint, to the columns of `block`."""
        apply = self.X.adjoint if adjoint != self.transposed else self.X.forward
        input_shape = self.X.out_shape if adjoint != self.transposed else self.X.in_shape
        rows = (block.conj() if self.transposed else block).T
        image = apply(rows.reshape(-1, *input_shape)).reshape(len(rows), -1).T
        return np.array(image.conj() if self.transposed else image, self.dtype)

    @cached_property
    def _blocks(self) -> list[slice]:
        size = self.X.size if self.is_dense else 8 * self.X.nnz
        count = min(max(size // BLOCK_ENTRIES, 1), MAX_BLOCKS)
        return list(iter_slices(self.shape[0], -(-self.shape[0] // count)))

    @cached_property
    def _sparse_blocks(self) -> list[tuple[slice, Any]]:
        tall = sp.csr_array(self._tall)
        return [(rows, tall[rows]) for rows in self._blocks]

    def _estimate_rms(self) -> float:
        if isinstance(self.X, Operator):
            return compute_rms(
                self._apply_operator(draw_gaussian(self.rng, (self.shape[1], 1), self.dtype), False)
            )
        sample = self.X[:: 1 + self.X.shape[0] // 16] if self.is_dense else self.X.data
        return compute_rms(sample) or (compute_rms(self.X) if self.is_dense else 0.0)


def _compute_energy(values: Array) -> float:
    flat = values.ravel("K")
    return sum(float(np.vdot(flat[p], flat[p]).real) for p in iter_slices(flat.size, 1 << 16))


def _compute_column_means(X: Any, pool: ThreadExecutor) -> Array:
    count = X.shape[0]
    double_dtype = np.result_type(X.dtype, float)
    if isinstance(X, Operator):
        total = X.adjoint(np.ones(X.out_shape, X.dtype)).conj().reshape(-1)
    elif sp.issparse(X):
        total = np.ones(count, double_dtype) @ X
    else:
        blocks = list(iter_slices(count, max(-(-count // MAX_BLOCKS), BLOCK_ENTRIES // X.shape[1])))
        total = np.sum(pool.map(lambda rows: X[rows].sum(0, double_dtype), blocks), 0)
    return np.asarray(total / count, X.dtype)
