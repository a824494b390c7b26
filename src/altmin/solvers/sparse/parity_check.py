"""The parity-check operator of a tall matrix, and least squares without the outliers."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from altmin.core.arrays import Array, abs_squared, get_float_info
from altmin.operators import Operator
from altmin.solvers.sparse.error_model import compute_selection_bias
from altmin.solvers.sparse.noise_model import compute_variance_inflation, fit_noise_model

# The minimum inflation of the noise level when the outliers are close to it, because such
# outliers imply others that were not detected.
MIN_NOISE_INFLATION = 1.7


class InlierFit(NamedTuple):
    """Least squares on the measurements outside `is_outlier`, with one row for each signal."""

    x: Array
    is_outlier: Array
    noise_gain: Array
    """The expected squared error of x for unit noise variance."""
    noise_std: Array
    residual_dof: Array


class ParityCheck(Operator):
    """F, whose rows are an orthonormal basis of the complement of the range of a tall `matrix`."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        column_norms = np.hypot.reduce(np.abs(matrix), axis=0)
        column_norms[column_norms == 0] = 1
        U, s, Vh = np.linalg.svd(matrix / column_norms, full_matrices=False)
        self.rank = rank = int((s > s[0] * get_float_info(matrix.dtype).eps ** 0.8).sum())
        super().__init__(len(matrix), len(matrix) - rank, matrix.dtype)
        self.range_basis = U[:, :rank]
        # Maps coordinates in `range_basis` to x.
        self.solution_map = Vh[:rank].conj() / s[:rank, None] / column_norms
        # The block reflector I − W @ W.H maps the range to the first coordinates (Schreiber and
        # Parlett).
        left, cosines, right = np.linalg.svd(self.range_basis[:rank])
        W = self.range_basis @ right.conj().T
        W[:rank] += left
        self.reflector = W / np.sqrt(1 + cosines)

    def _forward(self, x: Array) -> Array:
        return x[:, self.rank :] - (x @ self.reflector.conj()) @ self.reflector[self.rank :].T

    def _adjoint(self, y: Array) -> Array:
        padded = np.pad(y, ((0, 0), (self.rank, 0)))
        return padded - (y @ self.reflector[self.rank :].conj()) @ self.reflector.T

    def solve_least_squares(self, y: Array) -> Array:
        return (y @ self.range_basis.conj()) @ self.solution_map

    def solve_without_outliers(self, y: Array, is_outlier: Array) -> InlierFit:
        is_inlier = ~is_outlier
        y = y * is_inlier
        noise_gain = np.empty(len(y))
        coordinates = y @ self.range_basis.conj()
        for index, mask in enumerate(is_inlier):
            rows = self.range_basis[mask]
            inverse_gram = scipy.linalg.pinvh(rows.conj().T @ rows).T
            coordinates[index] = coordinates[index] @ inverse_gram
            noise_gain[index] = np.vdot(self.solution_map, inverse_gram @ self.solution_map).real
        residual_dof = np.count_nonzero(is_inlier, axis=1) - self.rank
        residual = (y - coordinates @ self.range_basis.T) * is_inlier
        noise_std = compute_safe_norms(residual) / np.sqrt(np.maximum(residual_dof, 1))
        return InlierFit(
            coordinates @ self.solution_map, is_outlier, noise_gain, noise_std, residual_dof
        )


def fit_inliers(
    parity_check: ParityCheck, y: Array, is_candidate: Array, is_exact: Array, syndrome_norms: Array
) -> InlierFit:
    """Fit without the candidate outliers. Inexact signals exclude only the significant ones."""
    fit = parity_check.solve_without_outliers(y, is_candidate)
    if is_exact.all():
        return fit
    is_outlier = is_candidate.copy()
    for index in np.flatnonzero(~is_exact):
        residual = y[index] - parity_check.matrix @ fit.x[index]
        is_outlier[index] = _select_significant_outliers(
            residual, is_candidate[index], parity_check.rank, syndrome_norms[index]
        )
    return parity_check.solve_without_outliers(y, is_outlier)


def _select_significant_outliers(
    residual: Array, is_candidate: Array, rank: int, syndrome_norm: float
) -> Array:
    """Mask the largest candidates, in the number that minimizes the bias-corrected noise variance.

    `syndrome_norm` is the residual norm with no measurement excluded.
    """
    m = len(residual)
    squares = abs_squared(residual / (syndrome_norm or 1))
    order = np.argsort(-squares * is_candidate)[: is_candidate.sum()]
    outlier_counts = np.arange(len(order) + 1)
    residual_dof = np.maximum(m - rank - outlier_counts, 1)
    increments = squares[order] * residual_dof[1:] / (residual_dof[1:] + rank)
    residual_energy = squares[~is_candidate].sum() + np.append(np.cumsum(increments[::-1])[::-1], 0)
    # The first outlier needs a likelihood ratio of about 20.
    residual_energy[0] = np.exp(-6 / residual_dof[0])
    scores = (
        residual_energy / residual_dof * compute_selection_bias(m, outlier_counts, residual_dof)
    )
    return np.isin(np.arange(m), order[: np.argmin(scores)])


def correct_noise_gain(
    parity_check: ParityCheck, y: Array, fit: InlierFit, is_noisy: Array
) -> InlierFit:
    """Raise `noise_gain` where the inliers' residuals show correlated or uneven noise."""
    noise_gain = fit.noise_gain.copy()
    for index in np.flatnonzero(is_noisy & (fit.residual_dof > 0)):
        is_inlier = ~fit.is_outlier[index]
        rows = parity_check.range_basis[is_inlier]
        fitted = parity_check.matrix[is_inlier] @ fit.x[index]
        residual = y[index, is_inlier] - fitted
        if model := fit_noise_model(rows.T, fitted, residual):
            sensitivity = parity_check.solution_map.T @ np.linalg.pinv(rows)
            noise_gain[index] *= compute_variance_inflation(model, rows.T, sensitivity, residual)
    return fit._replace(noise_gain=noise_gain)


def estimate_relative_errors(
    parity_check: ParityCheck,
    fit: InlierFit,
    is_exact: Array,
    syndrome_norms: Array,
    uncorrected_norms: Array,
    alternative_errors: Array,
) -> Array:
    """Estimate the relative error of `fit.x`.

    `uncorrected_norms` is the expected norm of the undetected gross errors, which act as noise.
    `alternative_errors` is the expected distance to the fit of another probable set of outliers.
    """
    m, n = parity_check.matrix.shape
    untrimmed_std = syndrome_norms / max(m - parity_check.rank, 1) ** 0.5
    inflation = _compute_noise_inflation(fit, untrimmed_std)
    inflated_std = np.fmax(fit.noise_std * inflation, uncorrected_norms / m**0.5)
    noise_std = np.where(is_exact | ~fit.is_outlier.any(1), fit.noise_std, inflated_std)
    error_norms = np.hypot(noise_std * np.sqrt(fit.noise_gain), alternative_errors)
    # ‖x‖² = ‖truth‖² + ‖error‖². The null space of A adds a fraction 1 − rank / n of the energy.
    fraction = np.minimum(error_norms / np.maximum(compute_safe_norms(fit.x), 1e-300), 0.5**0.5)
    return np.hypot(fraction / np.sqrt(1 - fraction**2), (1 - parity_check.rank / n) ** 0.5)


def _compute_noise_inflation(fit: InlierFit, untrimmed_std: Array) -> Array:
    """Return the factor by which excluding the largest residuals has biased `fit.noise_std`.

    It is the full selection bias if chance explains the decrease, and 1 for distinct outliers.
    """
    m = fit.is_outlier.shape[1]
    bias = np.sqrt(
        compute_selection_bias(m, fit.is_outlier.sum(1), np.maximum(fit.residual_dof, 1))
    )
    exponent = np.minimum(
        2 * fit.noise_std * bias / np.where(untrimmed_std > 0, untrimmed_std, 1), 1
    )
    return np.maximum(bias, MIN_NOISE_INFLATION) ** exponent


def compute_safe_norms(rows: Array) -> Array:
    """Return the ℓ2 norm of each row, without overflow or underflow."""
    return np.hypot.reduce(np.abs(rows), axis=1)
