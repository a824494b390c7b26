"""Estimation of the scales and correlations of a `NoiseModel` from the residuals of a fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.solvers.pca import noise_model
from altmin.solvers.pca.noise_model import NoiseModel

# A row is refitted if this many residuals exceed the clip limit by this multiple of it, up to this
# rank. Fewer could not be part of a block.
MIN_REWEIGHTED_COUNT = 3
MIN_REWEIGHTED_EXCESS = 2.0
MAX_REWEIGHTED_RANK = 30
# The limit on the mean square of a row or column over its median square, which is 2.2 for Gaussian
# noise. Clipping alone breaks down when a fraction CLIP_LIMIT⁻² of the entries are outliers.
MAX_MEAN_TO_MEDIAN_RATIO = 6.0
# Shrinkage moves a log-variance by at most this many standard errors.
MAX_SHRINKAGE_SHIFT = 2.5
# The lowest ratio of noise variance to total variance, relative to the median ratio on its axis.
# Duplicate columns have no residual, and would otherwise get infinite weights.
MIN_RELATIVE_NOISE_FRACTION = 1e-3
# Keeps the AR(1) filter invertible.
MAX_CORRELATION = 0.98


class Residuals:
    """The matrix ``X − estimate``. If X is sparse, it is neither formed nor clipped."""

    def __init__(self, X: Any, estimate: LowRank, has_robust_scales: bool) -> None:
        self.has_robust_scales = has_robust_scales
        self.X = X
        self.estimate = estimate
        if sp.issparse(X):
            fitted = estimate.at(*X.tocoo().coords)
            excess = abs_squared(X.data - fitted) - abs_squared(fitted)
            self._excess_squares = sp.csr_array((excess, X.indices, X.indptr), X.shape)
        else:
            self._values = X - estimate.to_dense()
            self._squares = abs_squared(self._values)

    def build_pseudo_observations(self, model: NoiseModel) -> Any:
        """Return the estimate plus the clipped residuals."""
        if sp.issparse(self.X):
            return self.X
        excess = self._values - model.clip_residuals(self._values)
        # Clipping alone moves a row by `clip_limit` deviations per iteration, which is slow if its
        # clipped entries are signal. Reweighted least squares moves it there at once.
        limits = model.clip_limit * np.outer(model.row_scales, model.column_scales)
        rows = np.flatnonzero(
            (np.abs(excess) > MIN_REWEIGHTED_EXCESS * limits).sum(1) >= MIN_REWEIGHTED_COUNT
        )
        if rows.size and 0 < self.estimate.rank <= MAX_REWEIGHTED_RANK:
            residuals = self._values[rows] / model.column_scales
            limits = limits[rows] / model.column_scales
            basis = np.linalg.qr(self.estimate.right / model.column_scales[:, None])[0]
            residuals = _refit_rows(residuals, basis, limits)
            excess_fractions = 1 - noise_model.compute_robust_weights(np.abs(residuals) / limits)
            excess[rows] = (excess[rows] != 0) * residuals * excess_fractions * model.column_scales
        return self.X - excess

    def compute_norm(self) -> float:
        """Return the Frobenius norm, without clipping."""
        if not sp.issparse(self.X):
            return float(self._squares.sum()) ** 0.5
        return max(self.estimate.norm() ** 2 + float(self._excess_squares.sum()), 0.0) ** 0.5

    def compute_distance(self, other: "Residuals") -> float:
        """Return the Frobenius distance between the estimates of `self` and `other`."""
        if sp.issparse(self.X):
            return (self.estimate - other.estimate).norm()
        return float(np.linalg.norm(self._values - other._values))

    def sum_squares(self, model: NoiseModel, axis: int) -> Array:
        """Sum the clipped squares of each row (`axis` 0) or column, over the other's variances."""
        variances = model.row_scales**2, model.column_scales**2
        weights = 1 / variances[1 - axis]
        if not sp.issparse(self.X):
            squares = (self._squares.T if axis else self._squares) * weights
            if not self.has_robust_scales:
                return squares.sum(1)
            np.minimum(squares, model.clip_limit**2 * variances[axis][:, None], out=squares)
            sums = squares.sum(1)
            middle = len(weights) // 2
            squares.partition(middle, 1)
            max_sums = MAX_MEAN_TO_MEDIAN_RATIO * len(weights) * squares[:, middle]
            return np.where(max_sums > 0, np.minimum(sums, max_sums), sums)
        estimate = self.estimate.T if axis else self.estimate
        gram = (estimate.right.T * weights) @ estimate.right.conj()
        fitted_sums = np.vecdot(estimate.left, estimate.left @ gram).real
        return fitted_sums + (self._excess_squares.T if axis else self._excess_squares) @ weights

    def estimate_correlations(self, model: NoiseModel) -> tuple[float, float]:
        """Return the lag-1 correlations between rows and between columns."""
        if sp.issparse(self.X):
            return 0.0, 0.0
        sample = self.extract_standardized_sample(model)
        correlations = []
        for axis, size in enumerate(self.X.shape):
            correlation = noise_model.estimate_correlation(sample, axis, self.estimate.rank)
            # Removing the mean biases a lag-1 correlation by about −(1 + 3ρ) / size.
            bias = (1 + 3 * correlation) / size if correlation else 0.0
            correlations.append(min(correlation + bias, MAX_CORRELATION))
        return correlations[0], correlations[1]

    def extract_standardized_sample(self, model: NoiseModel) -> Array:
        """Return a submatrix of dense residuals, divided by their scales and clipped."""
        rows, cols = map(noise_model.select_sample_indices, self.X.shape)
        scales = np.outer(model.row_scales[rows], model.column_scales[cols])
        sample = self._values[np.ix_(rows, cols)] / scales
        return np.asarray(sample / np.maximum(np.abs(sample) / model.clip_limit, 1))


def _refit_rows(residuals: Array, basis: Array, limits: Array) -> Array:
    """Return `residuals` after a reweighted least-squares step for each row, within `basis`."""
    rank = basis.shape[1]
    weights = noise_model.compute_robust_weights(np.abs(residuals) / limits)
    grams = weights @ (basis.conj()[:, :, None] * basis[:, None]).reshape(len(basis), -1)
    rhs = (weights * residuals) @ basis.conj()
    steps = np.linalg.solve(grams.reshape(-1, rank, rank) + 1e-12 * np.eye(rank), rhs[..., None])
    return np.asarray(residuals - steps[..., 0] @ basis.T)


def update_scales(
    model: NoiseModel,
    residuals: Residuals,
    leverages: list[Array],
    leave_one_out_masks: Any = (False, False),
    total_model: NoiseModel | None = None,
) -> NoiseModel:
    """Estimate the column scales and then the row scales, each given the other."""
    for axis, name in (1, "column_scales"), (0, "row_scales"):
        residual_fractions = np.maximum(1 - leverages[axis], 1e-12)
        dof = max(float((1 - leverages[1 - axis]).sum()), 1.0)
        variances = residuals.sum_squares(model, axis) / (dof * residual_fractions)
        inflation = np.maximum(np.median(residual_fractions) / residual_fractions, 1)
        variances = np.where(leave_one_out_masks[axis], variances * inflation, variances)
        variances = np.maximum(variances, 1e-30)
        if total_model is not None:
            total_variances = getattr(total_model, name) ** 2
            noise_fraction = np.median(variances / total_variances)
            floors = MIN_RELATIVE_NOISE_FRACTION * noise_fraction * total_variances
            variances = np.maximum(variances, floors)
        squared_correlation = model.correlations[1 - axis] ** 2
        dof *= (1 - squared_correlation) / (1 + squared_correlation)
        changes: dict[str, Any] = {name: np.sqrt(_shrink_variances(variances, dof))}
        model = replace(model, **changes)
    row_rms = np.sqrt(np.mean(model.row_scales**2))
    return replace(
        model, row_scales=model.row_scales / row_rms, column_scales=model.column_scales * row_rms
    )


def _shrink_variances(variances: Array, dof: float) -> Array:
    """Shrink log-variances to their mean by empirical Bayes, with limited translation."""
    logs = np.log(variances)
    sampling_variance = 2 / max(dof - 1, 1)
    weight = sampling_variance / max(logs.var(), sampling_variance)
    max_shift = MAX_SHRINKAGE_SHIFT * sampling_variance**0.5
    shrunk = np.exp(logs - np.clip(weight * (logs - logs.mean()), -max_shift, max_shift))
    return shrunk * np.mean(variances / shrunk)
