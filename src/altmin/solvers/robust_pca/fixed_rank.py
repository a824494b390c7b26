"""Robust fits of a small dense matrix at a fixed rank, which escape the local minima of IRLS.

All entries share one scale, so a row with many outliers cannot raise its own scale and fit them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.core.outliers import compute_cauchy_weights
from altmin.linalg.gram_systems import solve_gram_systems
from altmin.solvers.robust_pca.kernels import compute_outer_products
from altmin.solvers.robust_pca.problem import ResidualScales

# The Cauchy scale, as a multiple of the median absolute residual: 1.35 Gaussian deviations.
SCALE_TO_MEDIAN_RATIO = 2.0
# A fit runs rounds of SWEEPS_PER_ROUND sweeps, until one multiplies the scale by more than
# MIN_SCALE_DECAY and resamples no row.
SWEEPS_PER_ROUND = 4
MAX_ROUNDS = 8
MIN_SCALE_DECAY = 0.85
REGRESSION_ROUNDS = 5
# The number of random subsets from which a row is refitted. At rank 4 with 40% outliers, one of
# them is free of outliers with probability 0.996.
SUBSET_COUNT = 40
# Only the rows of lowest mean score are resampled: this fraction, up to this many, if it is below
# MAX_RESAMPLED_SCORE. Gaussian noise has a mean score of 0.75.
MAX_RESAMPLED_FRACTION = 0.3
MAX_RESAMPLED_ROWS = 500
MAX_RESAMPLED_SCORE = 0.5
# Outliers are one-sided if, among the residuals above MIN_OUTLIER_SCALES scales, one sign
# outnumbers the other by this fraction of them and by MIN_SIGN_COUNT.
MIN_OUTLIER_SCALES = 3.0
MIN_SIGN_IMBALANCE = 0.4
MIN_SIGN_COUNT = 30
# The ridge of each row's regression on an orthonormal basis.
RIDGE = 1e-10


@dataclass(eq=False)
class DenseMatrix:
    """A matrix in memory. `values` holds zeros where `observed_mask` is False."""

    values: Array
    observed_mask: Array
    min_scale: float
    """The rounding error of a typical entry."""

    @classmethod
    def from_values(cls, values: Array, units: ResidualScales, min_scale: float) -> Self:
        """Convert `values`, in which NaN is missing, to double precision in `units`."""
        scaled = np.nan_to_num(values) / np.outer(*units).astype(float)
        return cls(scaled, ~np.isnan(values), min_scale)

    @cached_property
    def T(self) -> "DenseMatrix":
        return DenseMatrix(self.values.T, self.observed_mask.T, self.min_scale)

    def compute_residual(self, estimate: LowRank) -> Array:
        return (self.values - estimate.to_dense()) * self.observed_mask

    def estimate_scale(self, residual: Array) -> float:
        magnitudes = np.abs(residual[self.observed_mask])
        middle = len(magnitudes) // 2
        median = float(np.partition(magnitudes, middle)[middle])
        return max(SCALE_TO_MEDIAN_RATIO * median, self.min_scale)


class _Loss(NamedTuple):
    """The Cauchy loss, with an absolute loss on the side that has no outliers, if there is one."""

    scale: float
    outlier_sign: int
    """1 or -1 if outliers have that sign, as highlights and shadows do, and otherwise 0."""

    @classmethod
    def from_estimate(cls, matrix: DenseMatrix, estimate: LowRank, outlier_sign: int) -> Self:
        return cls(matrix.estimate_scale(matrix.compute_residual(estimate)), outlier_sign)

    def compute_weights(self, residual: Array) -> Array:
        weights = compute_cauchy_weights(abs_squared(residual / self.scale))
        if not self.outlier_sign:
            return weights
        return np.where(residual.real * self.outlier_sign < 0, np.sqrt(weights), weights)

    def compute_scores(self, residual: Array) -> Array:
        """Return a smooth count: 1 for an inlier, 0 for an outlier, -1 for one of wrong sign."""
        scores = compute_cauchy_weights(abs_squared(residual / self.scale))
        return scores - (residual.real * self.outlier_sign < -MIN_OUTLIER_SCALES * self.scale)


def fit_fixed_rank(
    matrix: DenseMatrix, start: LowRank, rng: np.random.Generator, outlier_sign: int = 0
) -> LowRank:
    """Minimise `_Loss` from `start`, by alternating IRLS with random-subset restarts."""
    estimate = start
    loss = _Loss.from_estimate(matrix, estimate, outlier_sign)
    for _ in range(MAX_ROUNDS):
        previous_scale = loss.scale
        for _ in range(SWEEPS_PER_ROUND):
            estimate = _update_rows(matrix, estimate, loss)
            estimate = _update_rows(matrix.T, estimate.T, loss).T
            loss = _Loss.from_estimate(matrix, estimate, outlier_sign)
        estimate, row_count = _resample_rows(matrix, estimate, loss, rng)
        transposed, column_count = _resample_rows(matrix.T, estimate.T, loss, rng)
        estimate = transposed.T
        if loss.scale > MIN_SCALE_DECAY * previous_scale and not row_count + column_count:
            break
    return estimate


def find_outlier_sign(matrix: DenseMatrix, estimate: LowRank) -> int:
    """Return 1 or -1 if most large residuals of `estimate` have that sign, and otherwise 0."""
    residual = matrix.compute_residual(estimate)
    is_large = np.abs(residual) > MIN_OUTLIER_SCALES * matrix.estimate_scale(residual)
    imbalance = int(np.sign(residual.real[is_large]).sum())
    is_one_sided = abs(imbalance) > max(MIN_SIGN_IMBALANCE * is_large.sum(), MIN_SIGN_COUNT)
    return int(np.sign(imbalance)) if is_one_sided else 0


def regress_rows(
    matrix: DenseMatrix, basis: Array, rng: np.random.Generator, outlier_sign: int
) -> Array:
    """Return the left factor that minimises `_Loss` for the right factor `basis`."""
    V, R = np.linalg.qr(basis)
    estimate = LowRank(np.zeros((len(matrix.values), V.shape[1]), V.dtype), V)
    for round_index in range(REGRESSION_ROUNDS):
        for _ in range(SWEEPS_PER_ROUND):
            loss = _Loss.from_estimate(matrix, estimate, outlier_sign)
            estimate = _update_rows(matrix, estimate, loss)
        if 0 < round_index < REGRESSION_ROUNDS - 1:
            estimate = _resample_rows(matrix, estimate, loss, rng)[0]
    return estimate.left @ (estimate.right.T @ V.conj()) @ np.linalg.pinv(R.T)


def append_component(matrix: DenseMatrix, estimate: LowRank) -> LowRank:
    """Append the leading right singular vector of the clipped residual, with zero loadings."""
    residual = matrix.compute_residual(estimate)
    clipped = residual / np.maximum(np.abs(residual) / matrix.estimate_scale(residual), 1)
    direction = np.linalg.eigh(clipped.T @ clipped.conj())[1][:, -1:]
    return estimate + LowRank(np.zeros((len(residual), 1), residual.dtype), direction)


def _update_rows(matrix: DenseMatrix, estimate: LowRank, loss: _Loss) -> LowRank:
    """Take one exact weighted least-squares step in the left factor."""
    V, R = np.linalg.qr(estimate.right)
    residual = matrix.compute_residual(estimate)
    weights = loss.compute_weights(residual) * matrix.observed_mask
    grams = weights @ compute_outer_products(V)
    step = solve_gram_systems(grams, (weights * residual) @ V.conj(), RIDGE)
    return LowRank(estimate.left @ R.T + step, V)


def _resample_rows(
    matrix: DenseMatrix, estimate: LowRank, loss: _Loss, rng: np.random.Generator
) -> tuple[LowRank, int]:
    """Replace poorly fitted rows by better fits of random subsets; also return their number."""
    row_scores = (
        loss.compute_scores(matrix.compute_residual(estimate)) * matrix.observed_mask
    ).sum(1)
    counts = matrix.observed_mask.sum(1)
    rank = estimate.rank
    mean_scores = np.where(counts > 2 * rank, row_scores / np.maximum(counts, 1), 1)
    rows = np.argsort(mean_scores)[: int(MAX_RESAMPLED_FRACTION * len(counts)) + 1][
        :MAX_RESAMPLED_ROWS
    ]
    rows = rows[mean_scores[rows] < MAX_RESAMPLED_SCORE]
    if not len(rows):
        return estimate, 0
    V, R = np.linalg.qr(estimate.right)
    values = matrix.values[rows, None]
    mask = matrix.observed_mask[rows, None]
    positions = rng.integers(counts[rows, None, None], size=(len(rows), SUBSET_COUNT, rank))
    subsets = np.take_along_axis(np.argsort(~mask, stable=True), positions, 2)
    designs = V[subsets]
    rhs = np.vecmat(np.take_along_axis(values, subsets, 2), designs).conj()
    grams = (designs.mT.conj() @ designs).reshape(-1, rank * rank)
    fits = solve_gram_systems(grams, rhs.reshape(-1, rank), RIDGE).reshape(rhs.shape)
    scores = (loss.compute_scores(values - fits @ V.T) * mask).sum(2)
    is_improved = scores.max(1) > row_scores[rows] + rank
    left = estimate.left @ R.T
    left[rows[is_improved]] = fits[is_improved, scores.argmax(1)[is_improved]]
    return LowRank(left, V), int(is_improved.sum())
