"""A non-negative matrix, dense or sparse, and the normal equations of its two factors."""

from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, compute_rms, get_float_info, iter_slices
from altmin.core.driver import CallCounter
from altmin.core.lowrank import LowRank

# Threads share up to MAX_BLOCKS blocks of rows or columns, of at least BLOCK_ENTRIES entries each.
BLOCK_ENTRIES = 1 << 18
MAX_BLOCKS = 4


class NMFProblem:
    """The matrix that NMF methods factorise. Factors are transposed: one component per row."""

    def __init__(
        self, X: Any, pool: ThreadExecutor, rng: np.random.Generator, start: LowRank | None = None
    ) -> None:
        self.pool = pool
        self.rng = rng
        self.shape = X.shape
        self.dtype = X.dtype
        self.calls = CallCounter()
        self.observed_mask: Array | None = None
        if not sp.issparse(X) and (missing_mask := np.isnan(X)).any():
            X = np.where(missing_mask, 0, X)
            self.observed_mask = (~missing_mask).astype(X.dtype)
        self.entry_count = (
            X.shape[0] * X.shape[1] if self.observed_mask is None else int((~missing_mask).sum())
        )
        stored_values = X.data if sp.issparse(X) else X
        self.unit = compute_rms(stored_values) or 1.0
        self.values = X / self.unit
        self.norm = stored_values.size**0.5 if stored_values.any() else 0.0
        self.start: LowRank | None = None if start is None else start * (1 / self.unit)

    def astype(self, dtype: DTypeLike) -> Self:
        """Return the problem in another precision, which shares this one's call count."""
        if self.dtype == dtype:
            return self
        converted = copy(self)
        vars(converted).pop("_blocks", None)
        converted.dtype = np.dtype(dtype)
        converted.values = self.values.astype(dtype)
        converted.start = self.start and self.start.astype(dtype)
        if self.observed_mask is not None:
            converted.observed_mask = self.observed_mask.astype(dtype)
        return converted

    def add_pseudo_observations(self, prior_mean: Array, noise_level: float) -> None:
        """Observe `prior_mean` at the missing entries, with the weight ``(noise_level / unit)²``.

        This is a Gaussian prior as wide as the data. Without it, a component that fits noise can
        grow without bound in the missing entries. `observed_mask` then holds the weights.
        """
        assert self.observed_mask is not None
        weights = (1 - self.observed_mask) * min(noise_level / self.unit, 1.0) ** 2
        targets = np.maximum(prior_mean / self.unit, 0).astype(self.dtype)
        self.values = self.values + weights * targets
        self.observed_mask = self.observed_mask + weights
        self.norm = (self.norm**2 + float(np.vdot(weights, targets**2))) ** 0.5

    @property
    def call_count(self) -> int:
        return self.calls.count

    def build_normal_equations(self, axis: int, fixed_factor: Array) -> tuple[Array, Array]:
        """Return the right-hand sides and the Gram matrix for W (`axis` 0) or H (`axis` 1).

        With missing entries, each row or column has its own Gram matrix, along a last axis.
        """
        self.calls.add()
        if sp.issparse(self.values):
            columns = np.ascontiguousarray(fixed_factor.T)
            rhs_blocks = self.pool.map(lambda block: (block @ columns).T, self._blocks[axis])
        else:
            rhs_blocks = self.pool.map(lambda block: fixed_factor @ block.T, self._blocks[axis])
        rhs = np.hstack(rhs_blocks) if len(rhs_blocks) > 1 else np.ascontiguousarray(rhs_blocks[0])
        if self.observed_mask is None:
            return rhs, fixed_factor @ fixed_factor.T
        outer_products = (fixed_factor[:, None] * fixed_factor).reshape(-1, fixed_factor.shape[1])
        grams = outer_products @ (self.observed_mask if axis else self.observed_mask.T)
        return rhs, grams.reshape(len(fixed_factor), len(fixed_factor), -1)

    def compute_residual_norm(self, W: Array, H: Array, rhs: Array, gram: Array) -> float:
        """Return ``‖X − W.T @ H‖``, given the normal equations of `W`."""
        energy = self.norm**2 + float(np.vdot(apply_gram(gram, W) - 2 * rhs, W))
        if energy > 1e4 * float(get_float_info(self.dtype).eps) * self.norm**2:
            return energy**0.5
        # The expansion has cancelled to rounding level, so form the residual explicitly.
        energy = 0.0
        for rows in iter_slices(self.shape[0], max(BLOCK_ENTRIES // self.shape[1], 1)):
            fitted = W[:, rows].T @ H
            if self.observed_mask is None:
                residual = fitted - self.values[rows]
            else:
                weights = self.observed_mask[rows]
                residual = (weights * fitted - self.values[rows]) / np.sqrt(
                    weights + (weights == 0)
                )
            energy += float(np.vdot(residual, residual))
        return energy**0.5

    def compute_relative_residual(self, estimate: LowRank) -> float:
        """Return the residual norm of `estimate` over that of the matrix."""
        W, H = estimate.left.T, estimate.right.T
        residual_norm = self.compute_residual_norm(W, H, *self.build_normal_equations(0, H))
        return residual_norm / (self.norm or 1)

    @cached_property
    def _blocks(self) -> list[list[Any]]:
        """The row blocks of the matrix, and those of its transpose."""
        X = self.values
        orientations = (X, sp.csr_array(X.T) if sp.issparse(X) else X.T)
        block_count = min(
            max(X.size * (8 if sp.issparse(X) else 1) // BLOCK_ENTRIES, 1), MAX_BLOCKS
        )
        return [
            [S[rows] for rows in iter_slices(S.shape[0], -(-S.shape[0] // block_count))]
            for S in orientations
        ]


def apply_gram(gram: Array, factor: Array) -> Array:
    """Multiply each column of `factor` by its Gram matrix."""
    return gram @ factor if gram.ndim == 2 else np.einsum("kln,ln->kn", gram, factor)
