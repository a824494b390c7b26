"""The search for a simpler decomposition than the one that a method returned.

Outliers with structure, such as shadows, highlights, occlusions and runs, are nearly low-rank, so
rank selection can take them for components. This module fits rank 1, 2, ... to a submatrix, and
accepts the first fit that leaves about as little noise with fewer parameters and outliers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.core.outliers import OutlierCutoff
from altmin.core.result import get_working_precision
from altmin.solvers.robust_pca.fixed_rank import (
    DenseMatrix,
    append_component,
    find_outlier_sign,
    fit_fixed_rank,
    regress_rows,
)
from altmin.solvers.robust_pca.outlier_split import OutlierSplit
from altmin.solvers.robust_pca.problem import ResidualScales, RobustPCAProblem
from altmin.solvers.robust_pca.sparse_components import (
    count_sparse_directions,
    drop_sparsest_component,
    measure_density,
)

# The search is limited to a submatrix of this shape, and to this rank.
MAX_SUBMATRIX_SHAPE = 200, 120
MAX_ALTERNATIVE_RANK = 12
# The optimal hard threshold on the singular values of a square matrix, as a multiple of the largest
# one of noise: 4 / √3 over 2.
MIN_SIGNAL_TO_EDGE = 1.15
# The other constants were chosen on the families of benchmarks/structured/robust_pca.py.
# Absorbed outliers mostly have a `measure_density` below 0.01, and Gaussian factors about 0.3.
# Noise raises that of a weak component.
MAX_SPARSE_DENSITY = 0.08
# A row or column with this many times the median noise may be in a local minimum.
MAX_NOISE_RATIO = 4.0
# A component belongs to the signal if it multiplies the noise by less than this.
MIN_NOISE_DECAY = 0.91
# An alternative may have this many times the noise, of which the extra components fit a part.
MAX_NOISE_INCREASE = 2.0
# It must have at most this fraction of the parameters and outliers, or more with less noise.
MAX_COST_RATIO = 0.93
# This fraction of the squared difference between the two fits must be at its outliers.
MIN_OUTLIER_ENERGY = 0.6
# A block is distinct from the noise if its median entry is this many times the outlier threshold.
MIN_BLOCK_CONTRAST = 2.0
# The fit without such a block may have this many times the noise.
MAX_BLOCK_NOISE_INCREASE = 1.07
# Outside the block, its components may have this many times the energy that a fit of noise has.
MAX_BLOCK_LEAKAGE = 3.0
# In otherwise continuous data, a value that occurs this often is a limit, a fill value or the
# reading of a stuck sensor.
MIN_FILL_COUNT = 8
# An outlier at such a value counts as this fraction of another: only its index is free.
FILL_VALUE_COST = 0.5


class Alternative(NamedTuple):
    """A simpler estimate of the whole matrix."""

    estimate: LowRank
    fill_values: Array
    """The values that its fit treated as missing."""
    is_coarse: bool
    """Whether it is less accurate than a fit of the whole matrix."""


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A fit of the submatrix, and its classification of the entries."""

    estimate: LowRank
    noise: float
    threshold: float
    outlier_mask: Array
    complexity: float
    """The number of free parameters and outliers."""

    @classmethod
    def from_estimate(cls, matrix: DenseMatrix, training: DenseMatrix, estimate: LowRank) -> Self:
        residual = matrix.compute_residual(estimate)
        observed = residual[matrix.observed_mask]
        parameter_count = estimate.rank * (sum(estimate.shape) - estimate.rank)
        cutoff = OutlierCutoff.from_residuals(observed).correct_for_fit(
            parameter_count, len(observed)
        )
        noise = max(cutoff.noise, matrix.min_scale)
        threshold = max(cutoff.threshold, 10 * matrix.min_scale)
        outlier_mask = np.abs(residual) > threshold
        outlier_costs = np.where(training.observed_mask, 1, FILL_VALUE_COST)
        complexity = parameter_count + float(outlier_costs[outlier_mask].sum())
        return cls(estimate, noise, threshold, outlier_mask, complexity)


def is_suspect(problem: RobustPCAProblem, split: OutlierSplit, units: ResidualScales) -> bool:
    """Return whether `split` has a sparse component, a poorly fitted row, or fill values."""
    if not split.estimate.rank:
        return False
    if any(mask.any() for mask in split.weak_masks):
        return True
    if not split.is_exact_fit:
        if len(_find_fill_values(problem.sample[2])):
            return True
        factors = (scales / unit for scales, unit in zip(split.scales, units, strict=True))
        if any(factor.max() > MAX_NOISE_RATIO * np.median(factor) for factor in factors):
            return True
    return measure_density(units.to_internal_units(split.estimate)) < MAX_SPARSE_DENSITY


def find_alternative(
    problem: RobustPCAProblem, estimate: LowRank, units: ResidualScales, is_rank_given: bool
) -> Alternative | None:
    """Return a simpler decomposition of at most the rank of `estimate`, or None.

    Entries are measured in `units`. If `is_rank_given`, an exactly low-rank block is signal.
    """
    row_step, column_step = (
        -(-size // limit) for size, limit in zip(problem.shape, MAX_SUBMATRIX_SHAPE, strict=True)
    )
    row_strip = problem.subsample_entries(1, row_step).T
    values = row_strip[:, ::column_step]
    if np.isnan(values).all():
        return None
    fill_values = _find_fill_values(values[~np.isnan(values)])
    sub_units = ResidualScales(units.rows[::row_step], units.cols[::column_step])
    min_scale = get_working_precision(problem.dtype) * problem.typical_magnitude

    def build_training_matrix(entries: Array, rows: Array, cols: Array) -> DenseMatrix:
        masked = np.where(np.isin(entries, fill_values), np.nan, entries)
        return DenseMatrix.from_values(masked, ResidualScales(rows, cols), min_scale)

    matrix = DenseMatrix.from_values(values, sub_units, min_scale)
    sub_estimate = LowRank(estimate.left[::row_step], estimate.right[::column_step])
    training = build_training_matrix(values, *sub_units)
    reference = _Candidate.from_estimate(
        matrix, training, sub_units.to_internal_units(sub_estimate)
    )
    for candidate in _iterate_candidates(matrix, training, estimate.rank, problem.rng):
        if _is_simpler(matrix, candidate, reference, is_rank_given):
            break
    else:
        return None
    # The accepted fit may itself hold a component of outliers.
    while candidate.estimate.rank > 1 and measure_density(candidate.estimate) < MAX_SPARSE_DENSITY:
        start = drop_sparsest_component(candidate.estimate)
        reduced = _fit_candidate(matrix, training, start, problem.rng)
        is_as_accurate = candidate.noise > MIN_NOISE_DECAY * reduced.noise
        if not (is_as_accurate and _is_simpler(matrix, reduced, candidate, is_rank_given)):
            break
        candidate = reduced
    fit = candidate.estimate
    # Below the signal's rank, the skew of the residual is that of the signal, so only the accepted
    # fit can show the sign of the outliers.
    if outlier_sign := find_outlier_sign(training, fit):
        fit = fit_fixed_rank(training, fit, problem.rng, outlier_sign)
    left, right = fit.left, fit.right
    if column_step > 1:
        strip = build_training_matrix(row_strip, sub_units.rows, units.cols)
        right = regress_rows(strip.T, fit.left, problem.rng, outlier_sign)
    if row_step > 1:
        column_strip = problem.subsample_entries(0, column_step)
        strip = build_training_matrix(column_strip, units.rows, sub_units.cols)
        left = regress_rows(strip, fit.right, problem.rng, outlier_sign)
    extended = units.to_user_units(LowRank(left, right)).truncated().astype(problem.dtype)
    return Alternative(extended, fill_values, is_coarse=row_step * column_step > 1)


def drop_noise_components(split: OutlierSplit) -> Alternative | None:
    """Return the estimate without its components at the noise level, if it has several.

    Components that fitted outliers early in a run can end up fitting noise.
    """
    scaled = split.scales.to_internal_units(split.estimate)
    inlier_fraction = max(split.inlier_counts[0].sum(), 1) / np.prod(scaled.shape)
    noise_edge = split.noise * np.sqrt(scaled.shape).sum() / inlier_fraction**0.5
    rank = int((scaled.singular_values() > MIN_SIGNAL_TO_EDGE * noise_edge).sum())
    if split.is_exact_fit or not 0 < rank < scaled.rank - 1:
        return None
    truncated = split.scales.to_user_units(scaled.truncated(rank))
    return Alternative(truncated, np.empty(0), is_coarse=True)


def _find_fill_values(values: Array) -> Array:
    """Return the frequent `values`, or none unless the others are mostly distinct."""
    distinct, counts = np.unique(values, return_counts=True)
    is_frequent = counts >= MIN_FILL_COUNT
    is_continuous = 2 * len(distinct) > max(counts[~is_frequent].sum(), counts.sum() / 2)
    return distinct[is_frequent & is_continuous]


def _fit_candidate(
    matrix: DenseMatrix, training: DenseMatrix, start: LowRank, rng: np.random.Generator
) -> _Candidate:
    return _Candidate.from_estimate(matrix, training, fit_fixed_rank(training, start, rng))


def _iterate_candidates(
    matrix: DenseMatrix, training: DenseMatrix, max_rank: int, rng: np.random.Generator
) -> Iterator[_Candidate]:
    """Yield, by increasing rank, the fits whose noise one more component would not decrease.

    They are fitted to `training`, and evaluated on `matrix`.
    """
    fit_mask = training.observed_mask

    fit_candidate = partial(_fit_candidate, matrix, training, rng=rng)

    def iterate_path() -> Iterator[_Candidate]:
        estimate = LowRank.zeros(fit_mask.shape, matrix.values.dtype)
        # With over half as many parameters as entries, a robust fit can zero the median residual.
        rank_limit = int(fit_mask.sum()) // (2 * sum(fit_mask.shape))
        for _ in range(min(max_rank, MAX_ALTERNATIVE_RANK, rank_limit) + 1):
            candidate = fit_candidate(append_component(training, estimate))
            estimate = candidate.estimate
            yield candidate

    # Any component can zero the residual of a noisy column, which matters if there are few.
    min_decay = MIN_NOISE_DECAY * (1 - 2 / max(min(fit_mask.shape), 8))
    for lower, higher in pairwise(iterate_path()):
        if not higher.estimate.norm():
            return
        if higher.noise > min_decay * lower.noise:
            yield lower
        # Strong outliers can enter the path before a weak component of the signal.
        reduced = fit_candidate(drop_sparsest_component(higher.estimate))
        if higher.noise > min_decay * reduced.noise:
            yield reduced


def _is_simpler(
    matrix: DenseMatrix, candidate: _Candidate, reference: _Candidate, is_rank_given: bool
) -> bool:
    """Return whether `candidate` explains `matrix` better than `reference`."""
    if candidate.noise > MAX_NOISE_INCREASE * reference.noise:
        return False
    if candidate.noise < reference.noise / MAX_NOISE_INCREASE:
        return True
    squares = abs_squared((reference.estimate - candidate.estimate).to_dense())
    is_inlier = matrix.observed_mask & ~candidate.outlier_mask
    inlier_energy = float(squares[is_inlier].sum())
    if inlier_energy >= (1 - MIN_OUTLIER_ENERGY) * squares.sum():
        return False
    noise_gain = max(reference.noise / candidate.noise, 1) ** 0.5
    if candidate.complexity < MAX_COST_RATIO * noise_gain * reference.complexity:
        return True
    # An offset on a block has fewer parameters as a component than as outliers. It is outliers if
    # it spans at most half of each axis and vanishes elsewhere, unless other components are sparse
    # too, as for clusters.
    block_mask = candidate.outlier_mask & ~reference.outlier_mask
    block_squares = squares[block_mask]
    counts = block_mask.sum(0), block_mask.sum(1)
    dropped_count = reference.estimate.rank - candidate.estimate.rank
    return bool(
        not is_rank_given
        and dropped_count > 0
        and candidate.noise < MAX_BLOCK_NOISE_INCREASE * reference.noise
        and len(block_squares)
        and all(np.mean(count > count.max() / 4) <= 0.5 for count in counts)
        and np.median(block_squares) > (MIN_BLOCK_CONTRAST * candidate.threshold) ** 2
        and inlier_energy
        < MAX_BLOCK_LEAKAGE * dropped_count * sum(squares.shape) * candidate.noise**2
        and count_sparse_directions(reference.estimate) <= dropped_count
    )
