"""Band-weighted ℓ1 for measurements that are coherent with wavelets, such as pixel samples.

VAMP assumes that every measurement depends weakly on every coefficient. With coherent measurements
it gives a wrong estimate with a small variance, so this stage minimizes ``Σ w[band(i)] |x[i]|``
subject to the measurements, where ``w = mean_square ** -0.2`` comes from an unweighted first pass.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.thresholding import hard_threshold
from altmin.solvers.sparse.convex_methods import BallConstraint, minimize_l1
from altmin.solvers.sparse.dictionary import DenseDictionary, Dictionary, compute_squared_norms
from altmin.solvers.sparse.error_model import summarize_least_squares
from altmin.solvers.sparse.problem import SparseFit, SparseProblem, Stage
from altmin.solvers.sparse.pursuit import fit_support

# A column with a larger kurtosis is coherent. A Gaussian column has a kurtosis of 3.
MAX_KURTOSIS = 8
# The fraction of the measurements that is held out to estimate the error.
HOLDOUT_FRACTION = 1 / 8
# The limit on the outer iterations of `minimize_l1`.
MAX_ITERATIONS = 40
# The solve stops when the squared step is below this fraction of the m / 4-term tail energy.
STEP_TOL = 0.1


def is_coherent(A: Dictionary, bands: Array) -> bool:
    """Test whether the coarsest or the finest detail band affects only a few measurements."""
    rng = np.random.default_rng(0)
    bands = bands.ravel()
    for band in min(1, bands.max()), bands.max():
        indices = np.flatnonzero((bands == band) & ~A.is_zero_column[: len(bands)])
        if not len(indices):
            return True
        squares = abs_squared(A.to_single_precision().get_columns(rng.choice(indices, 3)))
        if np.median((squares**2).mean(1) / (squares.mean(1) ** 2 + 1e-30)) > MAX_KURTOSIS:
            return True
    return False


class _MaskedBallConstraint(BallConstraint):
    """The noise constraint on the measurements where `mask` is true."""

    def __init__(self, problem: SparseProblem, mask: Array) -> None:
        super().__init__(problem, (problem.noise_std or 0) * mask.sum() ** 0.5 / problem.y_norms)
        self.mask = mask

    def apply_dual_prox(self, z: Array, step_size: Array) -> Array:
        return super().apply_dual_prox(z * self.mask, step_size)


def run_band_weighted_l1(problem: SparseProblem) -> Stage:
    working_problem = problem.to_single_precision()
    m = problem.A.shape[0]
    all_measurements = np.ones(m, bool)
    # Weights refer to the user's units, because normalization inflates weakly measured columns.
    scales = problem.A.scales / problem.A.scales.max()
    x = next(_iterate_l1(working_problem, 1 / scales, all_measurements))
    mean_squares = _average_bands(problem, abs_squared(x / scales))
    weights = (mean_squares + 1e-6 * mean_squares.max())[problem.group_labels] ** -0.2 / scales
    for new_x in islice(_iterate_l1(working_problem, weights, all_measurements), MAX_ITERATIONS):
        squared_step = compute_squared_norms(new_x - x)
        x = new_x
        residual_norms = working_problem.compute_residual_norms(x)
        yield x, residual_norms
        if (squared_step < np.maximum(STEP_TOL * _compute_tail_energy(x, m // 4), 1e-9)).all():
            break

    squared_error = _estimate_squared_error(problem, working_problem, x, weights, scales)
    noise_variance = ((problem.noise_std or 0) / problem.y_norms) ** 2
    signal_energy = problem.compute_signal_energy(abs_squared(x))
    risk = np.maximum(squared_error / np.maximum(signal_energy, 1e-30), 1e-7)
    fit = SparseFit(
        x.astype(problem.y.dtype),
        x != 0,
        residual_norms.astype(float),
        noise_variance,
        squared_error,
        risk,
    )
    is_sparse = _compute_tail_energy(x, m // 2) < 1e-6
    if len(rows := np.flatnonzero(is_sparse | isinstance(problem.A, DenseDictionary))):
        subproblem = problem.select_signals(rows)
        support = hard_threshold(x[rows], int(0.7 * m)) != 0
        candidate = summarize_least_squares(subproblem, *fit_support(subproblem, support))
        fit = fit.replace_if_better(rows, candidate, 1e-3)
    return fit, True


def _estimate_squared_error(
    problem: SparseProblem, working_problem: SparseProblem, x: Array, weights: Array, scales: Array
) -> Array:
    A = working_problem.A
    m, n = A.shape
    rng = np.random.default_rng(problem.seed)
    probes = draw_gaussian(rng, (2, m), A.dtype)
    band_gains = _average_bands(problem, abs_squared(A.adjoint(probes) * scales))
    if not band_gains[-1] > 0.3 * band_gains[: len(band_gains) // 2 + 1].mean():
        # With low-pass measurements, the error is about the tail beyond the m / 16 largest terms.
        return _compute_tail_energy(x / scales, m // 16 + 1)
    # All bands have similar gains, so held-out measurements represent the unmeasured directions.
    is_training = rng.random(m) > HOLDOUT_FRACTION
    is_training[np.abs(problem.y).argmax(1)] = True
    is_training[rng.integers(m)] = False
    (refit_x,) = deque(islice(_iterate_l1(working_problem, weights, is_training), 2), 1)
    holdout_energy = compute_squared_norms(working_problem.residual(refit_x)[:, ~is_training])
    unmeasured_energy = holdout_energy / (~is_training).mean() * max(1 - m / n, 0.1)
    return unmeasured_energy * (scales**2).mean() ** -1


def _iterate_l1(problem: SparseProblem, weights: Array, mask: Array) -> Iterator[Array]:
    states = minimize_l1(problem, weights, _MaskedBallConstraint(problem, mask))
    return (state.estimate for state in states)


def _average_bands(problem: SparseProblem, squares: Array) -> Array:
    return np.bincount(problem.group_labels, squares.mean(0)) / np.bincount(problem.group_labels)


def _compute_tail_energy(x: Array, term_count: int) -> Array:
    """Return the squared error of the best approximation of `x` with `term_count` terms."""
    return compute_squared_norms(x - hard_threshold(x, term_count))
