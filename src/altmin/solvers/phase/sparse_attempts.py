"""Attempts for one sparse signal: VAMP from the highest-scoring entries, then support pursuit."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from altmin.core.arrays import Array
from altmin.core.magnitude_model import apply_phases
from altmin.core.spectral_weights import compute_spectral_weights
from altmin.core.thresholding import hard_threshold
from altmin.solvers.phase.dense_attempts import MIN_LOCAL_OVERSAMPLING, generate_dense_attempts
from altmin.solvers.phase.local_optimization import (
    Candidate,
    Optimization,
    compute_spectral_start,
    map_candidates,
    minimize_on_nonzeros,
)
from altmin.solvers.phase.magnitudes import TINY, to_single_precision
from altmin.solvers.phase.problem import PhaseProblem
from altmin.solvers.phase.search import Attempt
from altmin.solvers.phase.vamp import SparsePrior, run_vamp

# The number of starts in each attempt, and the limit on the entries of their batch.
START_COUNTS = (4, 8, 8, 8, 8, 8, 8, 8)
MAX_BATCH_ENTRIES = 1 << 18
# The fraction of the signal's energy that a start assigns to its one non-zero.
START_ENERGY_FRACTION = 0.15


def generate_sparse_attempts(problem: PhaseProblem) -> Iterator[Attempt]:
    """Yield VAMP attempts, interleaved with dense ones if the oversampling allows them."""
    A = problem.operator
    if problem.start is not None:
        yield partial(_refine_support, problem.start)
    oversampling = problem.data.valid_counts[0] / A.count_parameters(A.shape[1])
    dense_attempts = generate_dense_attempts(problem) if oversampling > 1.1 else iter(())
    if oversampling >= MIN_LOCAL_OVERSAMPLING[A.has_complex_output]:
        yield partial(_threshold_dense_attempt, next(dense_attempts))
    order = np.argsort(-_score_entries(problem.balance_measurements()[0]))
    offset = 0
    for start_count in START_COUNTS:
        count = min(start_count, max(MAX_BATCH_ENTRIES // max(A.shape), 1))
        yield partial(_run_sparse_vamp, order.take(range(offset, offset + count), mode="wrap"))
        offset += count
        if attempt := next(dense_attempts, None):
            yield partial(_threshold_dense_attempt, attempt)


def compute_detection_threshold(size: int) -> float:
    """Return a z-score that the maximum of `size` standard normal values seldom exceeds."""
    return float(2 * np.log(size) + 2) ** 0.5


def _score_entries(problem: PhaseProblem) -> Array:
    """Return a score that grows with each ``|x[j]|``: the diagonal of the spectral matrix."""
    A = problem.operator
    data = problem.data
    if not A.can_materialize:
        return np.abs(compute_spectral_start(A.equilibrated, data, problem.rng, 12)[0])
    weights = compute_spectral_weights(data.y, data.valid_counts)
    weights = data.apply_mask(weights - data.apply_mask(weights).sum() / data.valid_counts)[0]
    return A.compute_column_energies(weights) / np.maximum(A.equilibrated.scales**2, TINY)


def _get_max_sparsity(problem: PhaseProblem) -> int:
    if isinstance(problem.sparsity, int):
        return problem.sparsity
    limit = problem.data.valid_counts[0] / (2 if problem.operator.has_real_input else 4)
    return int(np.clip(limit, 1, problem.operator.shape[1]))


def _run_sparse_vamp(start_indices: Array, problem: PhaseProblem) -> Optimization:
    """Run VAMP from one 1-sparse start per index, and refine the support of the best."""
    balanced, scale = problem.balance_measurements()
    B = balanced.operator.whitened
    m, n = balanced.operator.shape
    x = np.zeros((len(start_indices), n), B.dtype)
    x[np.arange(len(x)), start_indices] = START_ENERGY_FRACTION**0.5
    variance = np.full((len(x), 1), 1 - START_ENERGY_FRACTION, np.float32)
    max_sparsity = min(_get_max_sparsity(problem), n / 2)
    prior = SparsePrior(B, x, variance / n, min(max(m / 30, 2), max_sparsity), max_sparsity)
    data = balanced.data[np.zeros(len(x), int)]
    mean = B.forward(prior.mean_coordinates)

    def select_best(candidate: Candidate) -> Candidate:
        # Improbable entries also reduce the residual, so starts are ranked without them.
        probability = prior.support_probability
        pruned = prior.x * (probability >= np.minimum(probability.max(1, keepdims=True), 0.5))
        row = data.compute_residual_rms(B.forward(B.to_search_coordinates(pruned))).argmin()
        return Candidate(pruned[[row]] * scale, candidate.residual_rms[[row]])

    def should_stop(candidate: Candidate, is_converged: Array) -> bool:
        return bool(is_converged.all() or candidate.residual_rms.min() < 0.01)

    optimization = run_vamp(B, data, prior, mean, variance, 160, should_stop)
    best = yield from map_candidates(optimization, select_best)
    return (yield from _refine_support(best.x, problem))


def _threshold_dense_attempt(attempt: Attempt, problem: PhaseProblem) -> Optimization:
    """Run a dense `attempt`, drop its insignificant entries, and refine the support."""
    dense = yield from attempt(problem)
    if dense.residual_rms[0] <= problem.precision:
        return (yield from _refine_support(dense.x, problem, dense.x.size))
    noise_std = problem.estimate_holdout_residual(dense.residual_rms, dense.x)
    x = dense.x * _is_significant(problem, dense.x, noise_std)
    return (yield from _refine_support(x, problem))


def _is_significant(problem: PhaseProblem, x: Array, noise_std: Array) -> Array:
    """Return a mask of the entries above the detection threshold. It includes the largest."""
    threshold = np.maximum(
        compute_detection_threshold(x.size) * noise_std,
        problem.precision * problem.operator.shape[0] ** 0.5 / 2,
    )
    amplitudes = np.abs(x) * problem.operator.equilibrated.scales
    return amplitudes >= min(threshold[0], amplitudes.max())


def _refine_support(
    x: Array, problem: PhaseProblem, max_sparsity: int | None = None
) -> Optimization:
    """Alternate a fit on the support of `x` with a greedy update of that support."""
    A = problem.operator
    B = A.equilibrated
    data = problem.data
    if not max_sparsity or isinstance(problem.sparsity, int):
        max_sparsity = _get_max_sparsity(problem)
    scales = np.maximum(B.scales, TINY)
    current = yield from minimize_on_nonzeros(problem, hard_threshold(x, max_sparsity))
    for _ in range(6):
        residual = data.apply_mask(apply_phases(current.z, data.y) - current.z)
        sparsity = np.count_nonzero(current.x)
        dof_fraction = max(1 - A.count_parameters(sparsity) / data.valid_counts[0], 0.1)
        step = B.to_signal_coordinates(B.adjoint(to_single_precision(residual))) / dof_fraction
        # Add few entries at a time: a missing entry inflates those that correlate with it.
        x = current.x + hard_threshold(np.where(current.x == 0, step, 0), 1 + int(sparsity) // 4)
        is_significant = _is_significant(problem, x, current.residual_rms / dof_fraction)
        x = hard_threshold(x * is_significant * scales, max_sparsity) / scales
        if np.array_equal(x == 0, current.x == 0):
            break
        candidate = yield from minimize_on_nonzeros(problem, x)
        if current.residual_rms[0] <= problem.precision < candidate.residual_rms[0]:
            break
        current = candidate
    return current
