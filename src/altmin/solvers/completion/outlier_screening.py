"""Outlier detection for robust completion: alternate between fitting and flagging entries.

The score of an entry is its leave-one-out error divided by the standard deviation of that error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.core.outliers import MAX_SAMPLE_SIZE, OutlierCutoff
from altmin.core.result import get_working_precision
from altmin.sampling.compressed_rows import SparseRows, mark_entries
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.posterior import Posterior, compute_entry_variances, compute_kurtosis

# Limits on the rounds of fitting and flagging, and on the iterations of each fit.
MAX_ROUNDS = 30
MAX_ROUND_ITERATIONS = 60
# Before the first fit, entries beyond this many median absolute deviations are flagged.
EXTREME_DEVIATIONS = 12
# The outlier set has converged when a round changes less than this fraction of it.
OUTLIER_SET_TOLERANCE = 0.01
# The cap on an entry's leverage, which bounds the leave-one-out correction.
MAX_LEVERAGE = 0.9
# Trailing components above this kurtosis are dropped from the start of the next round.
MAX_KURTOSIS = 12
# A new outlier has at least this score, and this fraction of the maximum in its row and column.
MIN_OUTLIER_SCORE = 2.0
MIN_RELATIVE_SCORE = 0.4
# The score at which a rating has weight 1/2. An ordinal scale is too short to reject one outright.
HALF_WEIGHT_SCORE = 2.8


class FlaggedEntries(NamedTuple):
    """The flagged entries of a block of rows, in CSR order."""

    counts: Array
    indices: Array
    values: Array
    scores: Array


class RobustLocation(NamedTuple):
    median: Any
    median_deviation: float


@dataclass(frozen=True, eq=False)
class ScreeningResult:
    outliers: sp.csr_array
    """The observed values of the outliers."""
    posterior: Posterior
    """The fit of the last round."""

    def drop_outliers(self, entries: SampledMatrix) -> SampledMatrix:
        inliers = entries.drop_entries(*self.outliers.tocoo().coords)
        inliers.start = self.posterior.estimate
        return inliers

    def shrink_values(self, entries: SampledMatrix) -> SampledMatrix:
        """Move each value towards its leave-one-out prediction, more so for a higher score."""
        return entries.with_axes(
            rows.transform_blocks(_shrink_block, *_get_scoring_arguments(self.posterior, axis))
            for axis, rows in enumerate(entries.by_axis)
        )


def screen_outliers(
    entries: SampledMatrix,
    has_column_noise: bool,
    fit: Callable[[SampledMatrix, int | None], Posterior],
) -> ScreeningResult:
    """Alternate ``fit(inliers, rank)`` with scoring. Each round may reinstate a flagged entry.

    Redundant components would fit the remaining outliers. The rank is therefore fixed until the
    outlier set converges, and only then selected again.
    """
    rows, cols, values = _sample_entries(entries)
    outliers = find_extreme_values(entries, has_column_noise)
    start = entries.start
    noise_variance = np.inf
    rank = None
    for _ in range(MAX_ROUNDS):
        previous_outliers, previous_variance = outliers, noise_variance
        inliers = entries.drop_entries(*outliers.tocoo().coords)
        inliers.start = start
        posterior = fit(inliers, rank)
        noise_variance = np.median(posterior.noise_variance)

        _, scores = _score_entries(
            posterior.estimate,
            posterior.covariances,
            posterior.noise_variance[cols],
            rows,
            cols,
            values,
            is_excluded=_to_mask(outliers)[rows, cols],
        )
        cutoff = OutlierCutoff.from_residuals(scores, len(entries))
        min_score = max(cutoff.threshold, MIN_OUTLIER_SCORE)
        min_error = 100 * get_working_precision(entries.dtype) * inliers.norm / len(inliers) ** 0.5
        per_row, *shared = _get_scoring_arguments(posterior, 0)
        flagged = entries.rows.map_blocks(
            _flag_block, [outliers, *per_row], *shared, min_score, min_error
        )
        outliers = _keep_rows_nonempty(_select_dominant(flagged, entries.shape), entries)

        change_count = (_to_mask(outliers) != _to_mask(previous_outliers)).nnz
        has_converged = not change_count or (
            change_count < OUTLIER_SET_TOLERANCE * outliers.nnz
            and 0.9 < noise_variance / previous_variance < 1.1
        )
        if has_converged and (rank is None or noise_variance < min_error**2):
            break
        start = posterior.estimate if rank else _drop_localized_components(posterior.estimate)
        rank = None if has_converged else rank or start.rank
    return ScreeningResult(outliers, posterior)


def find_extreme_values(entries: SampledMatrix, per_column: bool) -> sp.csr_array:
    """Return the entries beyond `EXTREME_DEVIATIONS` from the column's or the global median."""
    location = None if per_column else _estimate_location(_sample_entries(entries)[2])
    flagged = entries.cols.map_blocks(_flag_extreme_block, (), location)
    cols = np.repeat(np.arange(entries.shape[1]), flagged.counts)
    extreme = sp.coo_array((flagged.values, (flagged.indices, cols)), entries.shape)
    return _keep_rows_nonempty(extreme, entries)


def _sample_entries(entries: SampledMatrix) -> tuple[Array, Array, Array]:
    return entries.get_entries(np.arange(0, len(entries), 1 + len(entries) // MAX_SAMPLE_SIZE))


def _drop_localized_components(estimate: LowRank) -> LowRank:
    """Drop the trailing components that are concentrated in a few rows or columns."""
    U, s, V = estimate.svd()
    kurtosis = np.maximum(compute_kurtosis(U), compute_kurtosis(V))
    rank = 1 + int(np.flatnonzero(kurtosis < MAX_KURTOSIS).max(initial=0))
    return LowRank(U[:, :rank] * s[:rank] ** 0.5, V[:, :rank] * s[:rank] ** 0.5)


def _get_scoring_arguments(
    posterior: Posterior, axis: int
) -> tuple[list[Array], Array, Array, Array]:
    """Return the arrays for `_score_block`: a list of the per-row ones, then the shared ones."""
    factor, other_factor = posterior.factors[axis], posterior.factors[1 - axis]
    noise = np.ones(len(posterior.factors[0].mean)), posterior.noise_variance
    per_row = [factor.mean, factor.covariance, noise[axis]]
    return per_row, other_factor.mean, other_factor.covariance, noise[1 - axis]


def _score_entries(
    estimate: LowRank,
    covariances: tuple[Array, Array],
    noise_variance: Array,
    rows: Array,
    cols: Array,
    values: Array,
    is_excluded: Array | bool,
) -> tuple[Array, Array]:
    """Return the leave-one-out errors and the scores. `is_excluded` marks entries not in the fit.

    A fitted entry with leverage h has the leave-one-out error ``residual / (1 - h)``.
    """
    leverage = compute_entry_variances(estimate, covariances, rows, cols) / noise_variance
    complement = np.where(is_excluded, 1, 1 - np.minimum(leverage, MAX_LEVERAGE))
    errors = (values - estimate.at(rows, cols)) / complement
    error_variances = noise_variance * np.where(is_excluded, 1 + leverage, 1 / complement)
    return errors, errors / np.sqrt(error_variances)


def _score_block(
    block: SparseRows, is_excluded: Array | bool, *arguments: Array
) -> tuple[Array, Array]:
    left, left_covariance, row_noise, right, right_covariance, col_noise = arguments
    rows = np.repeat(np.arange(len(block), dtype=np.int32), block.counts)
    cols = block.indices
    return _score_entries(
        LowRank(left, right),
        (left_covariance, right_covariance),
        row_noise[rows] * col_noise[cols],
        rows,
        cols,
        block.values,
        is_excluded,
    )


def _flag_block(block: SparseRows, outliers: sp.csr_array, *arguments: Any) -> FlaggedEntries:
    """Flag the entries above both thresholds. Those already in `outliers` get a score of zero."""
    *scoring_arguments, min_score, min_error = arguments
    is_excluded = mark_entries(block, outliers)
    errors, scores = _score_block(block, is_excluded, *scoring_arguments)
    mask = (abs(scores) > min_score) & (abs(errors) > min_error)
    return _collect_flagged(block, mask, abs(scores) * ~is_excluded)


def _shrink_block(block: SparseRows, *arguments: Array) -> SparseRows:
    errors, scores = _score_block(block, False, *arguments)
    weights = 1 / (1 + abs_squared(scores / HALF_WEIGHT_SCORE) ** 2)
    return block.with_values((block.values - (1 - weights) * errors).astype(block.dtype))


def _flag_extreme_block(block: SparseRows, location: RobustLocation | None) -> FlaggedEntries:
    """Flag extreme values. If `location` is None, it is estimated for each row."""
    masks = []
    for values in [block.values] if location else np.split(block.values, block.indptr[1:-1]):
        median, deviation = location or _estimate_location(values)
        masks.append(abs(values - median) > EXTREME_DEVIATIONS * deviation)
    mask = np.concatenate(masks)
    return _collect_flagged(block, mask, mask)


def _estimate_location(values: Array) -> RobustLocation:
    """Return the median (zero for complex `values`), and the median nonzero deviation from it."""
    median = np.median(values) if np.isrealobj(values) else 0
    deviations = abs(values - median)
    if not deviations.any():
        return RobustLocation(median, 0.0)
    return RobustLocation(median, float(np.median(deviations[deviations > 0])))


def _collect_flagged(block: SparseRows, mask: Array, scores: Array) -> FlaggedEntries:
    counts = block.sum_rows(mask.astype(np.int32))
    return FlaggedEntries(counts, block.indices[mask], block.values[mask], scores[mask])


def _select_dominant(flagged: FlaggedEntries, shape: tuple[int, ...]) -> sp.coo_array:
    """Apply `MIN_RELATIVE_SCORE`, because an outlier inflates the scores in its row and column."""
    rows = np.repeat(np.arange(shape[0]), flagged.counts)
    cols = flagged.indices
    mask = np.ones(len(flagged.scores), bool)
    for indices, size in zip((rows, cols), shape, strict=True):
        max_scores = np.zeros(size)
        np.maximum.at(max_scores, indices, flagged.scores)
        mask &= (flagged.scores == 0) | (flagged.scores >= MIN_RELATIVE_SCORE * max_scores[indices])
    return sp.coo_array((flagged.values[mask], (rows[mask], cols[mask])), shape)


def _to_mask(matrix: sp.csr_array) -> sp.csr_array:
    return sp.csr_array((np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape)


def _keep_rows_nonempty(outliers: sp.coo_array, entries: SampledMatrix) -> sp.csr_array:
    """Return `outliers`, except in a row or column of `entries` that would have no entry left."""
    empties_row, empties_col = (
        (np.bincount(indices, minlength=len(rows)) == rows.counts)[indices]
        for indices, rows in zip(outliers.coords, entries.by_axis, strict=True)
    )
    mask = ~(empties_row | empties_col)
    coords = outliers.row[mask], outliers.col[mask]
    return sp.csr_array((outliers.data[mask], coords), outliers.shape)
