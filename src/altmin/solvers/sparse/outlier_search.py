"""A search over sets of outliers, for matrices whose rows are similar or of uneven leverage.

Least squares can absorb a run of errors in a smooth basis, or a cluster of leverage points, and
leave its largest residuals on the correct measurements. Each start is therefore refined by
concentration steps (Rousseeuw and Van Driessen, 2006): fit the inliers, and select them again. The
sets are compared by their marginal likelihood, for Gaussian noise and broader Gaussian errors.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaln

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.residuals import measure_neighbor_correlation
from altmin.solvers.sparse.parity_check import ParityCheck

# The multiply-adds of one concentration step for all starts, and the limits on their number.
MAX_STEP_WORK = 2e8
MIN_START_COUNT = 8
MAX_START_COUNT = 96
MAX_CONCENTRATION_STEPS = 12
# The lengths of the runs that starts exclude, as fractions of the measurements.
RUN_FRACTIONS = (0.12, 0.25, 0.4)
# Adjacent rows are similar from this correlation. Independent rows have about none.
MIN_ROW_CORRELATION = 0.3
# Leverages are uneven if they vary this many times more than those of a Gaussian matrix.
MIN_LEVERAGE_STD_RATIO = 1.5
# A set replaces that of the sparse recovery if its log likelihood is higher by this much.
MIN_SCORE_GAIN = 3.0
# Sets are weighted by their likelihood to this power, because the error model is approximate.
LIKELIHOOD_EXPONENT = 0.5
# A set with a smaller weight does not count towards the error.
MIN_WEIGHT = 0.1
# With fewer degrees of freedom, a fit can halve the standard deviation of random errors by chance.
MIN_STUCK_TEST_DOF = 12


class OutlierSelection(NamedTuple):
    """The outcome of the search for one signal."""

    is_outlier: Array
    alternative_error: float
    """The root-mean-square distance in x to the fits of other probable sets."""


def has_structured_rows(parity_check: ParityCheck) -> bool:
    """Test whether adjacent rows are similar, leverages uneven, or most entries zero."""
    basis = parity_check.range_basis
    m, rank = basis.shape
    gaussian_std = np.sqrt(2 * rank * (m - rank) / m**3)
    return bool(
        abs_squared(basis).sum(1).std() > MIN_LEVERAGE_STD_RATIO * gaussian_std
        or measure_neighbor_correlation(basis, axis=0).exceeds(MIN_ROW_CORRELATION)
        or np.count_nonzero(parity_check.matrix) < parity_check.matrix.size / 2
    )


def has_stuck_inliers(parity_check: ParityCheck, y: Array, is_outlier: Array) -> bool:
    """Test whether the inliers of one signal all have one value, while the outliers fit the model.

    Sensors that are stuck at zero agree exactly with x = 0, however few they are.
    """
    inliers = y[~is_outlier]
    if is_outlier.sum() < parity_check.rank + MIN_STUCK_TEST_DOF:
        return False
    if not len(inliers) or (inliers != inliers[0]).any():
        return False
    fit = parity_check.solve_without_outliers(y[None], ~is_outlier[None])
    outliers = y[is_outlier]
    is_varied = (outliers != outliers[0]).any()
    return bool(is_varied and fit.noise_std[0] < 0.5 * compute_rms(outliers - outliers.mean()))


def search_outliers(
    parity_check: ParityCheck, y: Array, is_outlier: Array, rng: np.random.Generator
) -> OutlierSelection:
    """Improve the mask `is_outlier` of one signal `y`, unless the matrix is too large."""
    basis = parity_check.range_basis.astype(np.result_type(y.dtype, float))
    m, rank = basis.shape
    start_count = min(int(MAX_STEP_WORK / (m * (rank + 8) ** 2)), MAX_START_COUNT)
    scale = float(np.abs(y).max())
    if start_count < MIN_START_COUNT or m - rank < 4 or not scale:
        return OutlierSelection(is_outlier, 0.0)
    y = y.astype(basis.dtype) / scale
    min_variance = (30 * float(np.finfo(parity_check.dtype).eps)) ** 2
    masks = np.vstack([is_outlier, _draw_starts(basis, start_count - 1, rng)])
    masks = _concentrate(basis, y, masks, min_variance)
    masks = np.vstack([is_outlier, masks[(masks != is_outlier).any(1)]])
    fit = _fit_masks(basis, y, masks)
    scores = _score_masks(fit, masks, min_variance)
    best = int(scores.argmax()) if scores.max() > scores[0] + MIN_SCORE_GAIN else 0
    weights = np.exp(LIKELIHOOD_EXPONENT * (scores - scores.max()))
    weights *= weights >= MIN_WEIGHT
    weights /= weights.sum()
    solution_scale = float(np.abs(parity_check.solution_map).max())
    differences = (fit.coordinates - fit.coordinates[best]) @ (
        parity_check.solution_map / solution_scale
    )
    distance = float(np.sqrt(weights @ abs_squared(differences).sum(1)))
    return OutlierSelection(masks[best], distance * scale * solution_scale)


def _draw_starts(basis: Array, count: int, rng: np.random.Generator) -> Array:
    """Exclude the rows of highest leverage, runs of rows, or all but a few random rows."""
    m, rank = basis.shape
    leverage_ranks = np.argsort(np.argsort(-abs_squared(basis).sum(1)))
    starts = [leverage_ranks < fraction * (m - rank) for fraction in (0, *RUN_FRACTIONS)]
    for fraction in RUN_FRACTIONS:
        length = int(fraction * (m - rank))
        offsets = np.arange(m) - np.linspace(0, m - length, count // 6).astype(int)[:, None]
        starts.extend((offsets >= 0) & (offsets < length))
    starts.extend(rng.permutation(m) > rank + 1 for _ in range(count - len(starts)))
    return np.array(starts)


class _MaskedFits(NamedTuple):
    """Least squares without the masked rows, for each mask."""

    coordinates: Array
    squared_residuals: Array
    prediction_gains: Array
    """The variance of each fitted value for unit noise variance."""
    log_determinants: Array


def _fit_masks(basis: Array, y: Array, masks: Array) -> _MaskedFits:
    adjoints = basis.conj().T * ~masks[:, None, :]
    # The ridge keeps a direction finite that only masked rows measure.
    grams = adjoints @ basis + 1e-12 * np.eye(basis.shape[1])
    responses = np.linalg.inv(grams) @ basis.conj().T
    coordinates = np.matvec(responses, y * ~masks)
    coordinates += np.matvec(responses, (y - coordinates @ basis.T) * ~masks)
    return _MaskedFits(
        coordinates,
        abs_squared(y - coordinates @ basis.T),
        np.einsum("ij,sji->si", basis, responses).real,
        np.linalg.slogdet(grams)[1],
    )


def _concentrate(basis: Array, y: Array, masks: Array, min_variance: float) -> Array:
    """Refine `masks` by least trimmed squares, then with a free inlier count. Drop duplicates."""
    m, rank = basis.shape
    min_inlier_count = (m + rank + 1) // 2
    half_dof = 1.0 if np.iscomplexobj(y) else 0.5
    for _ in range(3):
        squares = _fit_masks(basis, y, masks).squared_residuals
        masks = np.argsort(np.argsort(squares, axis=1), axis=1) >= min_inlier_count
    visited = []
    for _ in range(MAX_CONCENTRATION_STEPS):
        masks = np.unique(masks, axis=0)
        fit = _fit_masks(basis, y, masks)
        # The variance of each residual: 1 − leverage inside the fit, and 1 + leverage outside.
        variances = np.maximum(1 + np.where(masks, 1, -1) * fit.prediction_gains, 1e-6)
        order = np.argsort(fit.squared_residuals / variances, axis=1)
        squares = np.take_along_axis(fit.squared_residuals / variances, order, 1)
        # The inlier count that is most likely for these standardized residuals.
        counts = np.arange(min_inlier_count, m + 1)
        noise_variances = np.cumsum(squares, 1)[:, counts - 1] / counts + min_variance
        raw_squares = np.take_along_axis(fit.squared_residuals, order, 1)
        outlier_energies = np.pad(np.cumsum(raw_squares[:, ::-1], 1), ((0, 0), (1, 0)))
        error_variances = outlier_energies[:, m - counts] / np.maximum(m - counts, 1)
        scores = betaln(counts + 1, m - counts + 1) - half_dof * (
            counts * np.log(noise_variances)
            + (m - counts) * np.log(np.maximum(error_variances, noise_variances))
        )
        new_masks = np.argsort(order, axis=1) >= counts[scores.argmax(1), None]
        is_converged = (new_masks == masks).all(1)
        visited.append(masks[is_converged])
        masks = new_masks[~is_converged]
        if not len(masks):
            break
    return np.unique(np.vstack([*visited, masks]), axis=0)


def _score_masks(fit: _MaskedFits, masks: Array, min_variance: float) -> Array:
    """Return the log marginal likelihood of each mask, with independent or contiguous outliers."""
    m = masks.shape[1]
    half_dof = 1.0 if np.iscomplexobj(fit.coordinates) else 0.5
    counts = masks.sum(1)
    residual_dof = m - counts - fit.coordinates.shape[1]
    noise_variances = (fit.squared_residuals * ~masks).sum(1) / np.maximum(residual_dof, 1)
    noise_variances += min_variance
    error_variances = (fit.squared_residuals * masks).sum(1) / np.maximum(counts, 1)
    log_likelihoods = -half_dof * (
        residual_dof * np.log(noise_variances)
        + counts * np.log(np.maximum(error_variances, noise_variances))
        + fit.log_determinants
    )
    # A Markov chain, with uniform priors on its probabilities of starting and of ending a run.
    run_counts = np.count_nonzero(np.diff(masks.astype(int), prepend=0) > 0, axis=1)
    markov_log_priors = betaln(run_counts + 1, np.maximum(m - counts - run_counts, 0) + 1)
    markov_log_priors += betaln(run_counts + 1, counts - run_counts + 1)
    log_priors = np.logaddexp(betaln(counts + 1, m - counts + 1), markov_log_priors)
    return np.where(residual_dof > 0, log_likelihoods + log_priors, -1e300)
