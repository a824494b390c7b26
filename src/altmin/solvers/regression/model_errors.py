"""Corrections to the posterior error of the coefficients, where the data violates the model.

Each test reads the residual of a finished fit. Errors are squared norms of each output's
coefficients, in internal units, as in `RegressionPosterior.variance`.
"""

import math
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.nonlinearity import NONLINEARITY_REMEDY, estimate_gain_error, has_curved_trend
from altmin.core.residuals import (
    MIN_Z_SCORE,
    measure_neighbor_correlation,
    measure_variance_heterogeneity,
)
from altmin.solvers.regression.fitting import RegressionFit

# The tests of dependence read this many leading samples, and this many outputs.
MAX_TESTED_SAMPLES = 1000
MAX_TESTED_OUTPUTS = 20
# Effects below these sizes change the error by under a quarter.
MIN_CORRELATION = 0.2
MIN_VARIANCE_HETEROGENEITY = 1.0
# The jackknife solves a system of the design's width for each of its blocks.
JACKKNIFE_BLOCK_COUNT = 10
MAX_JACKKNIFE_WIDTH = 1000
# Noise in the features puts the residual in the row space of W. Its variance along the strong
# components must exceed that for independent outputs by this factor.
MIN_ALIGNED_VARIANCE_RATIO = 1.5
# A principal component of X is determined if the data supplies this fraction of its precision.
MIN_DETERMINED_FRACTION = 0.9
# The coefficients decay if their mean square in the weakest third of the determined components is
# under this fraction of that in all. Chance gives that about once in 50, at the minimum count.
MAX_DECAY_RATIO = 0.15
MIN_DETERMINED_COUNT = 8


class ModelError(NamedTuple):
    """The squared error of each output's coefficients, and a clause on its cause."""

    squared_errors: Array
    remedy: str


def find_model_errors(regression_fit: RegressionFit) -> list[ModelError]:
    """Return the error from each assumption that the residual of `regression_fit` contradicts."""
    if not regression_fit.estimate.rank:
        return []
    tests = (
        _estimate_intercept_error,
        _estimate_dependence_error,
        _estimate_nonlinearity_error,
        _estimate_attenuation_error,
    )
    return [error for test in tests if (error := test(regression_fit)) is not None]


def compute_decay_factor(regression_fit: RegressionFit) -> float:
    """Return the factor on the posterior variance if W decays along the components of X, or 1.

    The prior gives undetermined components the mean size of all. Smooth coefficients of smooth
    features are much smaller there, as the weakest determined components show.
    """
    design = regression_fit.design
    estimate = regression_fit.estimate
    if not (design.is_orthogonal and estimate.rank):
        return 1.0
    determination = design.energy / (design.energy + _compute_typical_ridge(regression_fit))
    order = np.argsort(determination)
    determined = order[determination[order] > MIN_DETERMINED_FRACTION]
    if len(determined) < MIN_DETERMINED_COUNT or len(determined) == design.width:
        return 1.0
    squares = abs_squared(estimate.left @ np.linalg.qr(estimate.right, "r").T).sum(1)[determined]
    ratio = squares[: math.ceil(len(squares) / 3)].mean() / (squares.mean() or np.inf)
    if not 0 < ratio < MAX_DECAY_RATIO:
        return 1.0
    # Of the variance 1 − d of a component, d (1 − d) is from noise, and (1 − d)² from the prior.
    # The directions that the samples do not span show no trend, and keep their variance.
    variances = 1 - determination
    total = variances.sum() + design.feature_count - design.width
    return float(1 - (1 - ratio) * (variances @ variances) / total)


def _compute_typical_ridge(regression_fit: RegressionFit) -> float:
    """Return the noise variance over the mean square of the coefficients."""
    noise_variance = abs_squared(regression_fit.residual_matrix).mean()
    mean_square = regression_fit.estimate.norm() ** 2 / math.prod(regression_fit.estimate.shape)
    ridge = noise_variance / (mean_square or np.inf)
    return float(max(ridge, 1e-12 * regression_fit.design.energy.max()))


def _compute_output_norms(regression_fit: RegressionFit, feature_weights: Array) -> Array:
    """Return each output's squared norm of ``feature_weights[:, None] * W``."""
    estimate = regression_fit.estimate
    triangle = np.linalg.qr(feature_weights[:, None] * estimate.left, "r")
    return abs_squared(estimate.right @ triangle.T).sum(1)


def _estimate_intercept_error(regression_fit: RegressionFit) -> ModelError | None:
    """Test for a constant term in the outputs, which features with a nonzero mean absorb."""
    design = regression_fit.design
    if regression_fit.options.intercept or not design.is_orthogonal:
        return None
    ones = np.ones((design.sample_count, 1))
    sums = design.adjoint(ones)
    unexplained = ones - design.forward(sums / design.energy[:, None])
    energies = abs_squared(unexplained[:, 0]) @ regression_fit.measurements.mask
    if energies.max() < 1e-6:
        return None
    residual = regression_fit.residual_matrix
    offsets = unexplained[:, 0].conj() @ residual / np.maximum(energies, 1e-6)
    noise = abs_squared(residual).sum(0) / np.maximum(regression_fit.problem.observed_counts, 1)
    chi_square = float((abs_squared(offsets) * energies / np.maximum(noise, 1e-30)).sum())
    # Fisher's normal approximation to a chi-square distribution.
    if math.sqrt(2 * chi_square) - math.sqrt(2 * len(offsets) - 1) < MIN_Z_SCORE:
        return None
    absorbed = sums[:, 0] / (design.energy + _compute_typical_ridge(regression_fit))
    return ModelError(
        abs_squared(offsets) * abs_squared(absorbed).sum(),
        "the residual has a constant term, so pass intercept=True",
    )


def _estimate_dependence_error(regression_fit: RegressionFit) -> ModelError | None:
    """Test for noise that is shared between samples, or that differs in variance among them."""
    design = regression_fit.design
    if not design.is_orthogonal or design.width > MAX_JACKKNIFE_WIDTH:
        return None
    if design.sample_count < 2 * JACKKNIFE_BLOCK_COUNT:
        return None
    residual = regression_fit.residual_matrix[:, :MAX_TESTED_OUTPUTS]
    given_order = np.arange(design.sample_count)
    grouped_order = _group_equal_samples(regression_fit)
    for order, cause in (
        (given_order, "consecutive samples"),
        (grouped_order, "samples with equal features"),
    ):
        correlation = measure_neighbor_correlation(residual[order[:MAX_TESTED_SAMPLES]], axis=0)
        if correlation.exceeds(MIN_CORRELATION):
            return ModelError(
                _estimate_excess_variance(regression_fit, order),
                f"the residuals of {cause} have correlation {correlation.size:.2f}, so more "
                "independent samples would help",
            )
    residual = residual[:MAX_TESTED_SAMPLES]
    heterogeneity = measure_variance_heterogeneity(residual, np.indices(residual.shape)[0])
    if not heterogeneity.exceeds(MIN_VARIANCE_HETEROGENEITY):
        return None
    return ModelError(
        _estimate_excess_variance(regression_fit, given_order),
        "the noise level differs among samples, so divide each row of X and Y by its noise level",
    )


def _group_equal_samples(regression_fit: RegressionFit) -> Array:
    """Return the order that puts each sample next to the first one with equal features."""
    design = regression_fit.design
    probe = np.random.default_rng(0).standard_normal((design.width, 1))
    # Single precision discards the rounding differences between equal rows.
    keys = design.forward(probe)[:, 0].real.astype(np.float32)
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(first_indices[groups], kind="stable")


def _estimate_excess_variance(regression_fit: RegressionFit, order: Array) -> Array:
    """Return the block jackknife's variance of a ridge fit, minus that for independent noise.

    Each block is a contiguous part of `order`.
    """
    design = regression_fit.design
    curvature = design.energy + _compute_typical_ridge(regression_fit)
    Z = design.forward(np.diag(curvature**-0.5))
    residual = regression_fit.residual_matrix
    residual = residual - Z @ (Z.conj().T @ residual)
    variance = np.zeros(regression_fit.output_count)
    for rows in np.array_split(order, JACKKNIFE_BLOCK_COUNT):
        block = Z[rows].conj().T
        change = np.linalg.solve(np.eye(design.width) - block @ Z[rows], block @ residual[rows])
        variance += (1 / curvature) @ abs_squared(change)
    variance *= 1 - 1 / JACKKNIFE_BLOCK_COUNT
    variance -= abs_squared(residual).mean(0) * (design.energy / curvature**2).sum()
    # Only the noise in the tangent space of the estimate's rank enters the estimate.
    rank = regression_fit.estimate.rank
    shape = regression_fit.estimate.shape
    tangent_fraction = rank * (sum(shape) - rank) / math.prod(shape)
    observed_fraction = regression_fit.measurements.mask.mean()
    return np.maximum(variance, 0) * tangent_fraction / observed_fraction**2


def _estimate_nonlinearity_error(regression_fit: RegressionFit) -> ModelError | None:
    """Test for outputs that are a nonlinear function of the fitted values."""
    residual = regression_fit.residual_matrix
    if np.iscomplexobj(residual):
        return None
    mask = regression_fit.measurements.mask
    fitted = regression_fit.measurements.values - residual
    if not has_curved_trend(residual[mask], fitted[mask]):
        return None
    gain_errors = np.array(
        [
            estimate_gain_error(residual[is_observed, output], fitted[is_observed, output])
            for output, is_observed in enumerate(mask.T)
        ]
    )
    norms = _compute_output_norms(regression_fit, np.ones(regression_fit.design.width))
    return ModelError(gain_errors**2 * norms, NONLINEARITY_REMEDY)


def _estimate_attenuation_error(regression_fit: RegressionFit) -> ModelError | None:
    """Test for noise E in the features, which adds E W to the residual and shrinks W."""
    design = regression_fit.design
    residual = regression_fit.residual_matrix
    _, singular_values, V = regression_fit.estimate.svd()
    aligned = abs_squared(residual @ V.conj()).sum(0)
    expected = abs_squared(residual).sum(0) @ abs_squared(V)
    # A variance from n samples has a relative standard error of sqrt(2 / n).
    min_ratio = max(
        MIN_ALIGNED_VARIANCE_RATIO, 1 + MIN_Z_SCORE * math.sqrt(2 / design.sample_count)
    )
    is_strong = singular_values > singular_values[0] / 3
    if not aligned[is_strong].sum() > min_ratio * expected[is_strong].sum():
        return None
    noise_energy = (aligned - expected)[is_strong].sum() / (singular_values[is_strong] ** 2).sum()
    attenuation = noise_energy / np.maximum(design.energy, noise_energy)
    return ModelError(
        _compute_output_norms(regression_fit, attenuation),
        "the residual lies in the row space of the coefficients, as when the features are noisy, "
        "which shrinks the coefficients",
    )
