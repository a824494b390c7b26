"""The error in directions that A barely measures, for a signal that is only compressible.

Held-out measurements and sparse posteriors assume that the support is the truth. If it is a
truncation of many small coefficients, their neighbours are as likely to be non-zero. The error is
then that under a Gaussian prior whose variances are smoothed over those neighbours.
"""

import numpy as np
from scipy.ndimage import convolve1d

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.solvers.sparse.dictionary import DenseDictionary, Dictionary
from altmin.solvers.sparse.problem import SparseProblem

# The number of the largest coefficients whose variance is smoothed.
MAX_SMOOTHED_COLUMNS = 64
# A neighbour's squared correlation is above this multiple of the median, which 1% of Gaussian
# correlations are, or above the second value.
MIN_NEIGHBOR_RATIO = 15
MIN_NEIGHBOR_SQUARE = 0.3
# The number of draws from the posterior, for an array and for an operator.
DENSE_DRAW_COUNT = 16
MATRIX_FREE_DRAW_COUNT = 2
# The iteration limit of the matrix-free solve.
MAX_CG_ITERATIONS = 100
# The smallest noise, relative to y, that the solves resolve.
MIN_NOISE_NORM = 1e-3


def smooth_over_neighbors(A: Dictionary, x: Array, is_smoothed: Array) -> Array:
    """Return ``|x|²``, with each entry in `is_smoothed` divided among its correlated columns."""
    variances = abs_squared(x).astype(float)
    indices = np.argsort(-variances * is_smoothed)[: min(is_smoothed.sum(), MAX_SMOOTHED_COLUMNS)]
    squares = abs_squared(A.adjoint(A.get_columns(indices))).astype(float)
    thresholds = MIN_NEIGHBOR_RATIO * np.median(squares, axis=1, keepdims=True)
    squares *= squares > np.minimum(thresholds, MIN_NEIGHBOR_SQUARE)
    smoothed = variances[indices] / np.maximum(squares.sum(1), A.eps) @ squares
    variances[indices] = 0
    return variances + smoothed


def smooth_over_indices(problem: SparseProblem, variances: Array) -> Array:
    """Average `variances` with those of adjacent coefficients, in the user's units."""
    n = problem.coefficient_count
    gains = (problem.A.scales[:n] / problem.A.scales.max()) ** 2
    grid = (variances[:n] / gains).reshape(problem.coefficient_shape)
    for axis in range(grid.ndim):
        grid = convolve1d(grid, [0.25, 0.5, 0.25], axis)
    return np.append(grid.ravel() * gains, variances[n:])


def smooth_over_bands(problem: SparseProblem, x: Array) -> Array:
    """Return the mean of ``|x|²`` in each group of columns, weighted by how well A measures it."""
    gains = (problem.A.scales / problem.A.scales.max()) ** 2 * ~problem.A.is_zero_column
    labels = problem.group_labels
    means = np.bincount(labels, abs_squared(x)) / np.maximum(np.bincount(labels, gains), 1e-12)
    return means[labels] * (problem.A.scales / problem.A.scales.max()) ** 2


def estimate_gaussian_error(
    problem: SparseProblem, x: Array, variances: Array, noise_variance: float
) -> float:
    """Return the expected squared error of one signal's `x`, if the truth is N(0, `variances`).

    A draw from the prior, plus the linear estimate from what y has left after its noisy
    measurements, is a draw from the posterior.
    """
    A = problem.A
    m, n = A.shape
    rng = np.random.default_rng(problem.seed)
    dtype = np.result_type(A.dtype, float)
    noise_variance = max(noise_variance, MIN_NOISE_NORM**2 / m)
    draw_count = DENSE_DRAW_COUNT if isinstance(A, DenseDictionary) else MATRIX_FREE_DRAW_COUNT
    stds = np.sqrt(variances)
    draws = stds * draw_gaussian(rng, (draw_count, n), dtype)
    noise = noise_variance**0.5 * draw_gaussian(rng, (draw_count, m), dtype)
    residuals = problem.residual(draws) - noise
    if not isinstance(A, DenseDictionary):
        duals = solve_cg(
            lambda z: A.forward(variances * A.adjoint(z)) + noise_variance * z,
            residuals,
            tol=MIN_NOISE_NORM,
            max_iter=MAX_CG_ITERATIONS,
        )
        draws += variances * A.adjoint(duals)
    elif m <= n:
        scaled = A.to_dense(dtype) * stds
        covariance = scaled @ scaled.conj().T + noise_variance * np.eye(m)
        draws += stds * (np.linalg.solve(covariance, residuals.T).T @ scaled.conj())
    else:
        scaled = A.to_dense(dtype) * stds
        precision = scaled.conj().T @ scaled + noise_variance * np.eye(n)
        draws += stds * np.linalg.solve(precision, scaled.conj().T @ residuals.T).T
    return float(problem.compute_synthesis_energy(draws - x).mean())
