"""Assessment of a decomposition into a low-rank matrix and sparse outliers."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.assessment import Assessment
from altmin.core.lowrank import LowRank
from altmin.core.result import Verdict, get_working_precision
from altmin.solvers.matrix_validation import find_undetermined_rows_and_columns
from altmin.solvers.robust_pca.error_estimate import (
    account_for_extrapolation,
    combine_errors,
    compute_failure_probabilities,
    compute_noise_variances,
    measure_residual_correlation,
)
from altmin.solvers.robust_pca.irls import RobustRun
from altmin.solvers.robust_pca.kernels import compute_outer_products
from altmin.solvers.robust_pca.outlier_split import OutlierSplit
from altmin.solvers.robust_pca.problem import RobustPCAProblem
from altmin.solvers.robust_pca.row_block import RowBlock, combine_results
from altmin.solvers.robust_pca.uniqueness import find_ambiguous_rows

# A result is unreliable if a larger fraction of its rows, or of its columns, is weak.
MAX_WEAK_FRACTION = 0.25
# An orthonormal basis restricted to some of its rows counts as singular below this value.
MIN_GRAM_EIGENVALUE = 1e-4
# The minimum number of inliers per free parameter, for noisy data.
MIN_OVERSAMPLING = 1.5
# The number of Gaussian vectors in the sketch that measures the rank of the outlier matrix.
SKETCH_WIDTH = 8
# Above this rank, `find_undetermined_rows_and_columns` replaces the per-row Gram matrices.
MAX_GRAM_CHECK_RANK = 40

# Masks of the weak rows and the weak columns: those with too few inliers to be determined.
type WeakMasks = tuple[Array, Array]


def assess_split(
    problem: RobustPCAProblem, split: OutlierSplit, run: RobustRun
) -> Assessment[WeakMasks]:
    """Assess `split`, and return its weak rows and columns as the `details`."""
    rank = split.estimate.rank
    weak_masks = split.weak_masks
    if not rank:
        return Assessment(*_assess_zero_rank(problem, split), details=weak_masks)
    description = f"A matrix of rank {rank} and {split.outliers.nnz:,} outliers"
    if split.is_exact_fit:
        if max(mask.mean() for mask in weak_masks) <= 2 * MAX_WEAK_FRACTION:
            weak_masks = _exclude_unique_fits(problem, split)
        return _assess_exact_fit(problem, split, weak_masks, f"{description} reproduce every entry")
    if split.inlier_counts[0].sum() < MIN_OVERSAMPLING * rank * (sum(problem.shape) - rank):
        reason = (
            f"{description} fit the entries, but too few residual degrees of freedom remain to "
            "separate outliers from signal."
        )
        return Assessment(Verdict.UNRELIABLE, reason, details=weak_masks)
    U, _, V = split.scales.to_internal_units(split.estimate).svd()
    if len(U) > 10 * rank and abs_squared(U).sum(1).max() > 0.95:
        reason = (
            f"{description} fit the entries, but a component fits a single row or column, "
            "including its outliers."
        )
        return Assessment(Verdict.UNRELIABLE, reason, details=weak_masks)
    return _assess_noisy_fit(problem, split, (U, V), run, description)


def account_for_alternative(
    assessment: Assessment[WeakMasks], split: OutlierSplit, alternative: LowRank
) -> Assessment[WeakMasks]:
    """Raise the error estimate to the distance between `split` and another plausible fit."""
    estimate = split.estimate
    is_absorbing = alternative.rank < estimate.rank
    if assessment.best_verdict is Verdict.UNRELIABLE or (split.is_exact_fit and not is_absorbing):
        return assessment
    distance = (estimate - alternative).norm() / (alternative.norm() or estimate.norm())
    if distance <= (assessment.error_estimate or 0):
        return assessment
    remedy = (
        "some components are probably outliers, which method='auto' removes once it converges"
        if is_absorbing
        else "some outliers cannot be told from signal"
    )
    reason = (
        f"The estimate of rank {estimate.rank} has a relative error near {distance:.2g}, its "
        f"distance from another fit of rank {alternative.rank}: {remedy}."
    )
    return replace(
        assessment,
        best_verdict=Verdict.APPROXIMATE,
        reason=reason,
        error_estimate=distance,
        remedy=remedy,
    )


def _assess_noisy_fit(
    problem: RobustPCAProblem,
    split: OutlierSplit,
    bases: tuple[Array, Array],
    run: RobustRun,
    description: str,
) -> Assessment[WeakMasks]:
    """Estimate the error of a `split` that leaves noise, and name its main cause."""
    is_uneven = problem.has_missing or any(mask.any() for mask in split.weak_masks)
    inflations = None
    if is_uneven and split.estimate.rank <= MAX_GRAM_CHECK_RANK:
        inflations = _map_grams(problem, split, *bases, _compute_variance_inflations)
    variances = compute_noise_variances(split, bases, inflations)
    probabilities = compute_failure_probabilities(split, variances)
    correlation = measure_residual_correlation(problem, split)
    variances = [variance * correlation.error_factor**2 for variance in variances]
    inlier_error = combine_errors(split, variances, probabilities)
    error = account_for_extrapolation(problem, split, inlier_error) if is_uneven else inlier_error
    rows, cols = (probability > 0.5 for probability in probabilities)
    weak_masks = rows, cols
    description += f" leave noise of {split.noise_level:.3g}, and a relative error near {error:.2g}"
    if not run.converged:
        remedy = "increase max_iter"
    elif rows.any() or cols.any():
        remedy = f"{_describe_weak_masks(problem, weak_masks)}, so add data or decrease the rank"
    elif error > 2 * inlier_error:
        remedy = "the estimate is far larger where there are no inliers, so decrease the rank"
    elif correlation.size:
        remedy = (
            f"adjacent residuals have a correlation of {correlation.size:.2f}, so some components "
            "may be noise"
        )
    else:
        remedy = "more data would reduce it"
    reason = f"{description}; {remedy}."
    return Assessment(Verdict.APPROXIMATE, reason, error, remedy=remedy, details=weak_masks)


def _exclude_unique_fits(problem: RobustPCAProblem, split: OutlierSplit) -> WeakMasks:
    """Return the weak rows and columns, less those whose best fit is shown to be unique."""
    rows, cols = split.weak_masks
    row_counts, column_counts = split.inlier_counts
    outliers = split.outliers
    estimate = split.estimate
    if rows.any():
        rows = find_ambiguous_rows(outliers, estimate.right, row_counts, rows, problem.rng)
    if cols.any():
        cols = find_ambiguous_rows(
            outliers.T.tocsr(), estimate.left, column_counts, cols, problem.rng
        )
    return rows, cols


def _assess_zero_rank(problem: RobustPCAProblem, split: OutlierSplit) -> tuple[Verdict, str]:
    if not (problem.norm or problem.has_missing):
        return Verdict.EXACT, "Every entry is zero."
    if split.is_exact_fit:
        return Verdict.UNRELIABLE, (
            "Most entries are zero, so the others could be outliers or a sparse low-rank matrix; "
            "if the zeros are missing values, replace them with NaN."
        )
    return Verdict.UNRELIABLE, "No component exceeds the noise level: specify rank, or add data."


def _describe_weak_masks(problem: RobustPCAProblem, weak_masks: WeakMasks) -> str:
    user_masks = weak_masks[::-1] if problem.transposed else weak_masks
    row_count, column_count = (int(mask.sum()) for mask in user_masks)
    return f"{row_count:,} rows and {column_count:,} columns have too few inliers to be determined"


def _assess_exact_fit(
    problem: RobustPCAProblem, split: OutlierSplit, weak_masks: WeakMasks, description: str
) -> Assessment[WeakMasks]:
    """Assess whether a `split` that reproduces its inliers is identifiable."""
    U, s, V = split.scales.to_internal_units(split.estimate).svd()
    precision = get_working_precision(problem.dtype)
    sampled_magnitudes = np.abs(LowRank(U * s, V).at(*problem.sample[:2]))
    if np.mean(sampled_magnitudes <= 100 * precision * sampled_magnitudes.max()) >= 0.5:
        reason = f"{description}, but that matrix is mostly zero, so it could be outliers as well."
        return Assessment(Verdict.UNRELIABLE, reason, details=weak_masks)
    rows, cols = weak_masks
    if max(rows.mean(), cols.mean()) <= MAX_WEAK_FRACTION:
        undetermined_rows, undetermined_cols = _find_undetermined(problem, split, U, V)
        rows, cols = rows | undetermined_rows, cols | undetermined_cols
    if rows.any() or cols.any():
        is_usable = max(rows.mean(), cols.mean()) <= MAX_WEAK_FRACTION
        weak_description = _describe_weak_masks(problem, (rows, cols))
        reason = f"{description}, but {weak_description}: see weak_rows and weak_cols."
        error = combine_errors(split, compute_noise_variances(split, (U, V)), [rows, cols])
        verdict = Verdict.APPROXIMATE if is_usable else Verdict.UNRELIABLE
        return Assessment(verdict, reason, error, remedy=weak_description, details=(rows, cols))
    # A component supported on a few rows can absorb arbitrary outliers. With a larger support, it
    # can only absorb outliers of equal magnitude.
    if _has_repeated_magnitudes(split.outliers):
        max_support = max(problem.shape)
    else:
        max_support = 2 * len(s) * bool(split.outliers.nnz)
    if _has_localized_direction(U, max_support) or _has_localized_direction(V, max_support):
        reason = (
            f"{description}, but one component is supported on few rows or columns, and could "
            "consist of outliers."
        )
        error = float(s[-1] / np.hypot.reduce(s)) / 2
        return Assessment(Verdict.APPROXIMATE, reason, error, details=weak_masks)
    error = float(sum(map(np.sum, compute_noise_variances(split, (U, V))))) ** 0.5
    if _is_low_rank(split.outliers, problem.rng):
        reason = f"{description}, but the outliers form a low-rank block, which may be signal."
        return Assessment(Verdict.APPROXIMATE, reason, error, details=weak_masks)
    reason = f"{description}, and every row and column has enough inliers to determine it."
    return Assessment(Verdict.EXACT, reason, error, details=weak_masks)


def _find_undetermined(
    problem: RobustPCAProblem, split: OutlierSplit, U: Array, V: Array
) -> tuple[Array, Array]:
    """Return masks of the rows and columns of ``U @ V.T`` that the inliers do not determine."""
    leverages = [abs_squared(basis).sum(1) for basis in (U, V)]
    # A row of leverage 1 has its own component. A row of leverage 0 is fitted by zeros, and its
    # true values may be among its outliers.
    is_unconstrained = [
        (leverage > 1 - MIN_GRAM_EIGENVALUE)
        | ((leverage < get_working_precision(U.dtype) ** 2) & (outlier_counts > 0))
        for leverage, outlier_counts in zip(leverages, split.outlier_counts, strict=True)
    ]
    if problem.has_missing or U.shape[1] > MAX_GRAM_CHECK_RANK:
        inlier_mask = np.concatenate(
            problem.blocks.map_blocks(_compute_inlier_mask, [split.outliers])
        )
        undetermined = find_undetermined_rows_and_columns(
            inlier_mask, LowRank(U, V), problem.pool, problem.rng
        )
    else:
        undetermined = _map_grams(problem, split, U, V, _find_singular_grams)
    return is_unconstrained[0] | undetermined[0], is_unconstrained[1] | undetermined[1]


def _compute_inlier_mask(block: RowBlock, outliers: sp.csr_array) -> Array:
    inlier_mask = block.get_observed_mask().copy()
    inlier_mask[
        np.repeat(np.arange(len(inlier_mask)), np.diff(outliers.indptr)), outliers.indices
    ] = False
    return inlier_mask


def _map_grams(
    problem: RobustPCAProblem,
    split: OutlierSplit,
    U: Array,
    V: Array,
    function: Callable[[Array], Array],
) -> list[Array]:
    """Apply `function` to the flattened Gram matrices of the rows' inliers, and of the columns'."""
    U, V = (basis.astype(np.complex64 if np.iscomplexobj(U) else np.float32) for basis in (U, V))
    (rows,), (grams,) = combine_results(
        problem.blocks.map_blocks(_map_block_grams, [split.outliers, U], V, function)
    )
    return [rows, function(grams)]


def _map_block_grams(
    block: RowBlock, outliers: sp.csr_array, U: Array, V: Array, function: Callable[[Array], Array]
) -> tuple[list[Array], list[Array]]:
    """Return `function` of the rows' Gram matrices, and the columns' partial Gram sums."""
    weights = _compute_inlier_mask(block, outliers).astype(U.dtype)
    return [function(weights @ compute_outer_products(V))], [weights.T @ compute_outer_products(U)]


def _compute_variance_inflations(grams: Array) -> Array:
    """Return the mean inverse eigenvalue of each of the flattened `grams`."""
    rank = math.isqrt(grams.shape[1])
    ridge = MIN_GRAM_EIGENVALUE * np.eye(rank, dtype=grams.dtype)
    return np.linalg.trace(np.linalg.inv(grams.reshape(-1, rank, rank) + ridge)).real / rank


def _find_singular_grams(grams: Array) -> Array:
    """Return a mask of the flattened `grams` with an eigenvalue below `MIN_GRAM_EIGENVALUE`."""
    rank = math.isqrt(grams.shape[1])
    grams = grams.reshape(-1, rank, rank) - MIN_GRAM_EIGENVALUE * np.eye(rank, dtype=grams.dtype)
    try:
        np.linalg.cholesky(grams)
    except np.linalg.LinAlgError:
        return np.linalg.eigvalsh(grams)[:, 0] <= 0
    return np.zeros(len(grams), bool)


def _has_repeated_magnitudes(outliers: sp.csr_array) -> bool:
    """Return whether outlier magnitudes repeat, which can produce a low-rank block by chance."""
    magnitudes = np.sort(np.abs(outliers.data[:1000]))
    return bool((np.diff(magnitudes) <= 1e-6 * magnitudes[1:]).sum() > len(magnitudes) / 4)


def _has_localized_direction(basis: Array, max_support: int) -> bool:
    """Return whether a direction in `basis` vanishes outside the rows of highest leverage.

    Those are `max_support` rows, or a third of all rows if that is fewer.
    """
    remaining_rows = basis[
        np.argsort(-abs_squared(basis).sum(1))[min(max_support, len(basis) // 3) :]
    ]
    return bool(np.linalg.svd(remaining_rows, compute_uv=False)[-1] < MIN_GRAM_EIGENVALUE)


def _is_low_rank(outliers: sp.csr_array, rng: np.random.Generator) -> bool:
    """Return whether `outliers` has more non-zeros than its rank has degrees of freedom."""
    if not outliers.nnz:
        return False
    # Outlier magnitudes are arbitrary, so each row of the sketch is normalised separately.
    sketch = outliers @ draw_gaussian(rng, (outliers.shape[1], SKETCH_WIDTH), outliers.dtype)
    row_maxima = np.abs(sketch).max(1, keepdims=True)
    s = np.linalg.svd(
        sketch[row_maxima[:, 0] > 0] / row_maxima[row_maxima[:, 0] > 0], compute_uv=False
    )
    rank = int((s > 1e-5 * s[0]).sum())
    if rank == SKETCH_WIDTH:
        return False
    support_size = np.count_nonzero(row_maxima) + len(np.unique(outliers.indices))
    return outliers.nnz > rank * (support_size - rank)
