"""Cheap tests for correlated columns, which decide whether a costly analysis runs."""

from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.holdout import select_evenly_spaced
from altmin.solvers.sparse.problem import SparseProblem

# The number of columns of each signal, those with the largest coefficients, that are tested.
SCREENED_COLUMN_COUNT = 8
# From this correlation one column can replace another. Gaussian columns stay below it from m = 50.
MIN_COHERENCE = 0.6
# Columns are structured if their largest correlation is this multiple of the expected maximum of
# Gaussian correlations with the same root mean square.
MIN_PEAK_RATIO = 1.4
# They are also structured if this fraction of the pairs is orthogonal, as in a sparse matrix.
MIN_ORTHOGONAL_FRACTION = 0.3
# Or if the mean squared correlation is this multiple of the Gaussian 1 / m, as for shared factors.
MIN_MEAN_SQUARE_RATIO = 3
# A smaller correlation is negligible, whatever the others are.
MIN_STRUCTURED_COHERENCE = 0.02
# A support is clustered if the mean squared correlation within it is this multiple of that with
# all columns, by this many standard errors. In benchmarks/structured, signals with a gap give
# ratios from 1.5 and z-scores from 5, and random supports give z-scores up to 3.
MIN_CLUSTER_RATIO = 1.3
MIN_CLUSTER_Z_SCORE = 3.5


class Coherence(NamedTuple):
    """The correlations of each signal's largest columns with the other columns."""

    maximum: Array
    is_structured: Array
    """Coherent, or with correlations that a dense random matrix does not have."""
    is_clustered: Array
    """The columns of the support are more correlated with each other than with the rest."""


def measure_coherence(problem: SparseProblem, x: Array, support: Array) -> Coherence:
    """Test the columns of the largest entries in each row of `x`."""
    A = problem.A.get_lowest_precision()
    n = problem.coefficient_count
    count = min(SCREENED_COLUMN_COUNT, n)
    indices = np.argpartition(-np.abs(x[:, :n]), count - 1, axis=1)[:, :count]
    squares = abs_squared(A.adjoint(A.get_columns(indices.ravel())))[:, :n]
    squares[np.arange(indices.size), indices.ravel()] = 0
    is_active = np.take_along_axis(support, indices, 1)
    squares = squares.reshape(len(x), count, n) * is_active[..., None]

    active_counts = np.maximum(is_active.sum(1), 1)
    pair_counts = active_counts * max(n - 1, 1)
    mean = squares.sum((1, 2)) / pair_counts
    maximum = np.sqrt(squares.max((1, 2)))
    expected_maximum = np.sqrt(2 * np.log(pair_counts + 1) * mean)
    has_peak = maximum > MIN_PEAK_RATIO * expected_maximum
    orthogonal_counts = np.count_nonzero((squares < A.eps) & is_active[..., None], axis=(1, 2))
    is_structured = has_peak | (orthogonal_counts > MIN_ORTHOGONAL_FRACTION * pair_counts)
    is_structured |= mean * A.shape[0] > MIN_MEAN_SQUARE_RATIO
    is_structured &= maximum > MIN_STRUCTURED_COHERENCE
    is_coherent = maximum > MIN_COHERENCE

    support = support[:, :n]
    support_pair_counts = active_counts * np.maximum(support.sum(1) - 1, 1)
    support_mean = (squares.sum(1) * support).sum(1) / support_pair_counts
    variance = np.maximum((squares**2).sum((1, 2)) / pair_counts - mean**2, 0)
    standard_error = np.sqrt(variance * (1 - support.mean(1)) / support_pair_counts)
    is_clustered = (maximum > MIN_STRUCTURED_COHERENCE) & (
        support_mean
        > np.maximum(MIN_CLUSTER_RATIO * mean, mean + MIN_CLUSTER_Z_SCORE * standard_error)
    )
    return Coherence(maximum, is_coherent | is_structured, is_clustered)


def sample_coherence(problem: SparseProblem) -> Coherence:
    """Test evenly spaced columns, which represent the matrix before any support is known."""
    n = problem.coefficient_count
    is_sampled = np.zeros((1, n), bool)
    is_sampled[0, select_evenly_spaced(n, SCREENED_COLUMN_COUNT, offset=0.5)] = True
    return measure_coherence(problem, 1.0 * is_sampled, is_sampled)


def has_contiguous_support(problem: SparseProblem, support: Array) -> Array:
    """Mask the signals that have more pairs of adjacent non-zeros than a random support has."""
    masks = support[:, : problem.coefficient_count]
    counts = masks.sum(1)
    grids = masks.reshape(len(masks), *problem.coefficient_shape)
    pair_counts = sum(
        (grids & np.roll(grids, 1, axis)).reshape(len(masks), -1).sum(1)
        for axis in range(1, grids.ndim)
        if grids.shape[axis] > 1
    )
    axis_count = np.count_nonzero(np.array(grids.shape[1:]) > 1)
    expected_counts = axis_count * counts * (counts - 1) / masks.shape[1]
    standard_errors = np.sqrt(expected_counts + 0.25) * (1 - masks.mean(1))
    return pair_counts > expected_counts + MIN_CLUSTER_Z_SCORE * standard_errors
