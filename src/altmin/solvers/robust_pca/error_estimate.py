"""The relative error of a robust fit: from noise, and from rows that the inliers leave open."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import bdtrc, gammaln

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.residuals import measure_neighbor_correlation
from altmin.solvers.robust_pca.outlier_split import OutlierSplit
from altmin.solvers.robust_pca.problem import SAMPLE_SIZE, RobustPCAProblem

# The expected squared error of a row that is fitted to chance inliers, as a fraction of its own
# energy plus that of a mean row. Chosen on the planted problems of benchmarks/calibration.py.
WEAK_ROW_ERROR = 0.5
# A row holds no signal if its noise is over MIN_FAILED_NOISE_RATIO times the median row's, and its
# fit has under MAX_FAILED_SIGNAL_RATIO times the energy that a fit of noise would have.
MIN_FAILED_NOISE_RATIO = 4.0
MAX_FAILED_SIGNAL_RATIO = 5.0
# The truth's RMS is assumed to be at most this multiple of the RMS of the inliers.
MAX_UNOBSERVED_RMS_RATIO = 1.5
# The range of the correlation between adjacent residuals that increases the estimate.
MIN_CORRELATION = 0.1
MAX_CORRELATION = 0.8


class ResidualCorrelation(NamedTuple):
    """The lag-1 correlation of the inliers' residuals, or 0 if it is insignificant."""

    size: float

    @property
    def error_factor(self) -> float:
        """The factor by which AR(1) noise increases the error of a smooth component."""
        size = min(self.size, MAX_CORRELATION)
        return ((1 + size) / (1 - size)) ** 0.5


def measure_residual_correlation(
    problem: RobustPCAProblem, split: OutlierSplit
) -> ResidualCorrelation:
    """Measure the correlation along each axis, on about `SAMPLE_SIZE` entries; take the larger."""
    step = -(-problem.shape[0] * problem.shape[1] // SAMPLE_SIZE)
    size = 0.0
    for axis, estimate in enumerate((split.estimate, split.estimate.T)):
        residual = problem.subsample_entries(axis, step) - estimate.left @ estimate.right[::step].T
        residual /= np.outer(split.scales[axis], split.scales[1 - axis][::step])
        residual[np.abs(residual) > split.cutoff] = np.nan
        effect = measure_neighbor_correlation(residual, 0)
        if effect.exceeds(MIN_CORRELATION):
            size = max(size, effect.size)
    return ResidualCorrelation(size)


def compute_noise_variances(
    split: OutlierSplit, bases: tuple[Array, Array], inflations: list[Array] | None = None
) -> list[Array]:
    """Return the first-order squared error that noise causes in each row, and in each column.

    `bases` holds the orthonormal factors in units of `split.scales`. `inflations` holds the mean
    inverse eigenvalue of each Gram matrix; by default the inliers count as placed at random.
    """
    scales = [axis_scales / compute_rms(axis_scales) for axis_scales in split.scales]
    rank = split.estimate.rank
    dof_fraction = 1 - rank / sum(split.estimate.shape)
    variances = []
    for axis, basis in enumerate(bases[::-1]):
        counts = split.inlier_counts[axis]
        inflation = len(basis) / np.maximum(counts - rank * (1 - counts / len(basis)), 1)
        if inflations:
            inflation = np.maximum(inflation, inflations[axis])
        weighted_leverage = float(abs_squared(basis).sum(1) @ scales[1 - axis] ** 2)
        noise = split.noise_level / split.estimate.norm() * scales[axis]
        variances.append(noise**2 * inflation * weighted_leverage * dof_fraction)
    return variances


def compute_failure_probabilities(split: OutlierSplit, variances: list[Array]) -> list[Array]:
    """Return the probability that each row's fit, and each column's, is unrelated to its truth."""
    probabilities = []
    for axis, energy in enumerate(_compute_relative_energies(split)):
        scales = split.scales[axis]
        is_failed = (scales > MIN_FAILED_NOISE_RATIO * np.median(scales)) & (
            energy < MAX_FAILED_SIGNAL_RATIO * variances[axis] * split.excess_factors[axis] ** 2
        )
        probability = is_failed.astype(float)
        if len(rows := np.flatnonzero(split.weak_masks[axis] & ~is_failed)):
            probability[rows] = _compute_chance_probabilities(split, axis, rows)
        probabilities.append(probability)
    return probabilities


def combine_errors(
    split: OutlierSplit, variances: list[Array], probabilities: list[Array]
) -> float:
    """Return the error relative to the truth. No row adds more than an unrelated fit would."""
    total = 0.0
    for axis, energy in enumerate(_compute_relative_energies(split)):
        unrelated_error = energy + energy.mean()
        row_errors = variances[axis] + probabilities[axis] * WEAK_ROW_ERROR * unrelated_error
        total += float(np.minimum(row_errors, unrelated_error).sum())
    # The estimate's energy is that of the truth plus that of the error.
    return (total / max(1 - total, 0.1)) ** 0.5


def account_for_extrapolation(
    problem: RobustPCAProblem, split: OutlierSplit, error: float
) -> float:
    """Increase `error` if the estimate is much larger at other entries than at the inliers."""
    is_inlier = (
        np.abs(problem.compute_sampled_residual(split.estimate, split.scales)) <= split.cutoff
    )
    observed_rms = compute_rms(problem.sample[2] * is_inlier) / (is_inlier.mean() or 1) ** 0.5
    overall_rms = split.estimate.norm() / (problem.shape[0] * problem.shape[1]) ** 0.5
    excess = max(overall_rms / (MAX_UNOBSERVED_RMS_RATIO * observed_rms or overall_rms), 1.0)
    # The estimate's norm inflates the denominator, and past a margin its excess is itself error.
    return max(error * excess, excess - MAX_UNOBSERVED_RMS_RATIO)


def _compute_relative_energies(split: OutlierSplit) -> list[Array]:
    """Return the fraction of the estimate's energy in each row, and in each column."""
    U, s, V = split.estimate.svd()
    return [abs_squared(basis * (s / np.hypot.reduce(s))).sum(1) for basis in (U, V)]


def _compute_chance_probabilities(split: OutlierSplit, axis: int, rows: Array) -> Array:
    """Bound the probability that a wrong fit of each of `rows` has as many inliers as its own.

    Any `rank` entries determine a fit. Each other entry is then an inlier with a probability of
    about the cutoff over twice the median residual of the row's outliers.
    """
    rank = split.estimate.rank
    outliers = sp.csr_array(split.outliers.T if axis else split.outliers)[rows]
    magnitudes = np.abs(outliers.data) / split.scales[1 - axis][outliers.indices]
    medians = np.array(
        [
            np.median(part) if len(part) else 0
            for part in np.split(magnitudes, outliers.indptr[1:-1])
        ]
    )
    cutoffs = split.cutoff * split.scales[axis][rows]
    match_probability = cutoffs / np.maximum(2 * medians, cutoffs)
    extra_matches = split.inlier_counts[axis][rows] - rank
    trial_counts = np.maximum(extra_matches + split.outlier_counts[axis][rows], 1)
    tail = bdtrc(np.maximum(extra_matches - 1, -1), trial_counts, match_probability)
    log_subset_counts = gammaln(trial_counts + rank + 1) - gammaln(trial_counts + 1)
    return np.exp(np.minimum(np.log(tail + 1e-300) + log_subset_counts - gammaln(rank + 1), 0))
