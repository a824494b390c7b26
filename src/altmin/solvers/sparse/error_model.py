"""Estimates of the noise variance, the squared error and the risk of a sparse fit."""

from dataclasses import replace

import numpy as np
from scipy.special import gammaln

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.thresholding import hard_threshold
from altmin.solvers.sparse.dictionary import compute_squared_norms
from altmin.solvers.sparse.problem import SparseFit, SparseProblem
from altmin.solvers.sparse.vamp import VampIterate

# The number of Gaussian probes that estimate the noise gain of a least-squares fit.
PROBE_COUNT = 4
# The weight of an extrapolated tail in the error. The tail is equally likely to be noise.
TAIL_PROBABILITY = 0.5
# A fit is exact only if some support fits pure noise as well with a smaller log probability
# than this. exp(-14) is about one in a million.
MAX_LOG_P_VALUE = -14.0


def compute_log_binomial(n: int | Array, k: Array) -> Array:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def compute_selection_bias(n: int, support_sizes: Array, residual_dof: Array) -> Array:
    """Return the factor by which the best support of each size reduces the energy of pure noise."""
    return np.exp(np.minimum(2 * compute_log_binomial(n, support_sizes) / residual_dof, 200))


def is_exact_fit(problem: SparseProblem, support_sizes: Array, residual_norms: Array) -> Array:
    """Mask the fits whose residual is rounding error, with a p-value that excludes chance."""
    m, n = problem.A.shape
    # Union bound: C(n, k) supports, each of which fits with probability ‖r‖ ** (m − k).
    log_residual = np.log(np.maximum(residual_norms, problem.A.eps))
    log_p_value = compute_log_binomial(n, support_sizes) + (m - support_sizes) * log_residual
    return (
        (residual_norms <= problem.precision)
        & (support_sizes < m)
        & (log_p_value < MAX_LOG_P_VALUE)
    )


def summarize_least_squares(problem: SparseProblem, x: Array, residual_norms: Array) -> SparseFit:
    """Build the fit for least squares on a support that was selected from the same data."""
    m, n = problem.A.shape
    support = x != 0
    support_sizes = np.count_nonzero(support, axis=1)
    residual_norms = residual_norms.astype(float)
    residual_dof = np.maximum(m - support_sizes, 1)
    bias = np.sqrt(compute_selection_bias(n, support_sizes, residual_dof))
    noise_variance = np.maximum(residual_norms, problem.A.eps) ** 2 / residual_dof * bias
    risk = np.where(support_sizes < m, noise_variance * bias * m * m / residual_dof, np.inf)
    is_exact = is_exact_fit(problem, support_sizes, residual_norms)
    risk[is_exact] = noise_variance[is_exact] = 0
    return SparseFit(
        x, support, residual_norms, noise_variance, np.where(is_exact, 0, np.inf), risk
    )


def fill_missing_errors(problem: SparseProblem, fit: SparseFit) -> SparseFit:
    """Set each unknown `squared_error` to ``noise_variance * E‖pinv(A_S) @ z‖²``, z ~ N(0, I)."""
    rows = np.flatnonzero(np.isinf(fit.squared_error) & np.isfinite(fit.noise_variance))
    if not len(rows):
        return fit
    A = problem.A
    probes = draw_gaussian(np.random.default_rng(problem.seed), (PROBE_COUNT, A.shape[0]), A.dtype)
    noise_gain = np.zeros(len(rows))
    for rhs in A.adjoint(probes):
        response = A.solve_normal_equations(fit.support[rows], np.tile(rhs, (len(rows), 1)))
        noise_gain += problem.compute_signal_energy(abs_squared(response)) / PROBE_COUNT
    squared_error = fit.squared_error.copy()
    squared_error[rows] = noise_gain * fit.noise_variance[rows]
    return replace(fit, squared_error=squared_error)


def summarize_posterior(problem: SparseProblem, iterate: VampIterate) -> SparseFit:
    """Build the fit for a posterior. Unless the signal is dense, x is zero outside the support."""
    m, n = problem.A.shape
    support = iterate.support_probability > 0.5
    mean = iterate.mean.astype(problem.y.dtype)
    variance = iterate.variance.astype(float)
    tail_energy = estimate_tail_energy(iterate.pseudo_data, support, problem.coefficient_count)
    tail_energy = np.minimum(tail_energy, m * iterate.noise_variance)
    has_tail = tail_energy > 0.5 * m * iterate.noise_variance
    is_dense = (np.count_nonzero(support, axis=1) > m / 2) | has_tail
    x = np.where(support | is_dense[:, None], mean, 0)
    residual_norms = problem.compute_residual_norms(x).astype(float)
    variance += abs_squared(mean - x) + TAIL_PROBABILITY * tail_energy[:, None] / n
    # Rescaling a small-norm column would inflate its variance, so cap that at the mean square of x.
    relative_energy = (problem.A.scales / np.median(problem.A.scales)) ** 2
    max_variance = (compute_squared_norms(mean) + variance.sum(1))[:, None] / n * relative_energy
    variance = np.where(
        support | (relative_energy > 0.5), variance, np.minimum(variance, max_variance)
    )
    squared_error = problem.compute_signal_energy(variance)
    return SparseFit(
        x, support, residual_norms, iterate.noise_variance, squared_error, iterate.risk
    )


def merge_fits(
    problem: SparseProblem, fit: SparseFit, rows: Array, candidate: SparseFit, max_risk_ratio: float
) -> SparseFit:
    """Apply `replace_if_better`. Fits of similar risk have a squared error ≥ ``‖x₁ − x₂‖² / 2``."""
    previous = fit.select_signals(rows)
    merged = fit.replace_if_better(rows, candidate, max_risk_ratio)
    is_comparable = (
        np.isfinite(previous.squared_error + candidate.squared_error)
        & (previous.risk < 2 * candidate.risk)
        & (candidate.risk < 2 * previous.risk)
    )
    squared_distance = problem.compute_signal_energy(abs_squared(previous.x - candidate.x))
    squared_error = merged.squared_error.copy()
    squared_error[rows] = np.maximum(squared_error[rows], is_comparable * squared_distance / 2)
    return replace(merged, squared_error=squared_error)


def enforce_sparsity(problem: SparseProblem, fit: SparseFit) -> SparseFit:
    """Refit signals with more than `problem.sparsity` non-zeros on their largest coefficients."""
    if problem.sparsity is None:
        return fit
    A = problem.A
    n = problem.coefficient_count
    exceeds_limit = np.count_nonzero(fit.x[:, :n], axis=1) > problem.sparsity
    support = fit.support.copy()
    support[:, :n] = hard_threshold(fit.x[:, :n], problem.sparsity) != 0
    refit_x = problem.clip_negatives(A.solve_normal_equations(support, A.adjoint(problem.y)))
    x = np.where(exceeds_limit[:, None], refit_x, fit.x)
    residual_norms = problem.compute_residual_norms(x).astype(float)
    squared_error = fit.squared_error + problem.compute_signal_energy(abs_squared(x - fit.x))
    risk = fit.risk + exceeds_limit * residual_norms**2
    truncated = SparseFit(x, x != 0, residual_norms, fit.noise_variance, squared_error, risk)
    # If the removed coefficients fitted only noise, the error of the larger fit no longer applies.
    rows = np.flatnonzero(
        exceeds_limit & (residual_norms**2 <= 2 * A.shape[0] * fit.noise_variance)
    )
    subproblem = problem.select_signals(rows)
    refit = summarize_least_squares(subproblem, x[rows], residual_norms[rows])
    return truncated.replace_if_better(rows, fill_missing_errors(subproblem, refit), np.inf)


def estimate_tail_energy(pseudo_data: Array, support: Array, n: int) -> Array:
    """Extrapolate the sorted support as a power law, and return the energy beyond the support.

    The measurements cannot distinguish that tail from noise, but only the tail counts as error.
    """
    squares = np.sort(abs_squared(pseudo_data[:, :n]), axis=1)[:, ::-1].astype(float) + 1e-300
    support_sizes = np.count_nonzero(support[:, :n], axis=1)
    rows = np.arange(len(pseudo_data))
    last_index = np.maximum(support_sizes - 1, 0)
    reference_index = 2 * last_index // 3
    smallest = squares[rows, last_index]
    log_index_ratio = np.log((last_index + 1.01) / (reference_index + 1))
    exponent = np.log(squares[rows, reference_index] / smallest) / log_index_ratio
    tail_energy = support_sizes * smallest / np.maximum(exponent - 1, 0.3)
    # A sharp drop after the support contradicts a power law.
    is_separated = (
        smallest > 2.5 * squares[rows, np.minimum(last_index + 1 + last_index // 8, n - 1)]
    )
    return np.where((support_sizes < 8) | is_separated, 0, tail_energy * (1 - support_sizes / n))
