"""The default method: a cascade of stages, each applied to the signals that are still unsolved.

It minimizes the risk, the expected squared residual norm on new measurements. A greedy pursuit
solves easy problems. VAMP handles noise, and sparsity beyond the ℓ1 phase transition. Expectation
propagation handles correlated columns. Basis pursuit and OMP run last, so that the default recovers
every signal that they recover. A stage's fit is accepted if its risk is below `max_risk_ratio`
times the current risk. Finally, `refine_coherent_fits` revisits inexact fits on correlated columns.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.stall import BatchStallCounter
from altmin.core.thresholding import hard_threshold
from altmin.solvers.sparse.coherent_columns import fit_distinct_spikes, refine_coherent_fits
from altmin.solvers.sparse.coherent_wavelets import is_coherent, run_band_weighted_l1
from altmin.solvers.sparse.convex_methods import EqualityConstraint, minimize_l1
from altmin.solvers.sparse.dictionary import DenseDictionary, compute_norms, compute_squared_norms
from altmin.solvers.sparse.error_model import (
    enforce_sparsity,
    fill_missing_errors,
    merge_fits,
    summarize_least_squares,
    summarize_posterior,
)
from altmin.solvers.sparse.prior import MixturePrior
from altmin.solvers.sparse.problem import SparseFit, SparseProblem, SparseState, Stage
from altmin.solvers.sparse.pursuit import (
    MAX_PURSUIT_ITERATIONS,
    fit_support,
    refine_to_double_precision,
    run_pursuit,
)
from altmin.solvers.sparse.reference_methods import iterate_omp
from altmin.solvers.sparse.vamp import (
    DiagonalVarianceEstimator,
    ScalarVarianceEstimator,
    VampIterate,
    iterate_vamp,
)

# VAMP has converged when the squared step is below this fraction of the posterior variance.
VAMP_TOL = 2e-3
# VAMP stops after more than this many iterations without a 3% decrease of the risk.
MAX_STALLED_ITERATIONS = 20
# The `overshoot` of VAMP, per unit of n / m − 1.
OVERSHOOT_SCALE = 0.4
# Limits on the perturbed replicas of each signal, and on the coefficients of all replicas.
MAX_REPLICAS = 16
MAX_REPLICA_ENTRIES = 1 << 15
# Single precision cannot resolve a smaller risk, so least squares completes the fit.
MIN_RISK = 1e-8
# A larger risk is as likely to be a failed recovery as noise.
FAILURE_RISK = 0.05
# The `max_risk_ratio` of a stage that does not model noise.
STRICT_RISK_RATIO = 0.01
# Multiply-adds per iteration of expectation propagation: up to the first limit it runs for all
# unsolved signals, and up to the second for those on which VAMP did not converge.
LOW_EP_COST = 1e8
MAX_EP_COST = 5e9
# From this value of m * n * signals, the pursuit runs in single precision.
MIN_SINGLE_PRECISION_ENTRIES = 1 << 18
# From this n, VAMP stops sooner, its converged fits are final, and no replicas run.
LARGE_SIGNAL_SIZE = 1 << 15


def run_cascade(problem: SparseProblem, searches_supports: bool = True) -> Iterator[SparseState]:
    """Yield the iterates of every stage, and then a state with the final `SparseFit`."""
    A = problem.A
    m, n = A.shape
    bands = problem.wavelet_bands
    is_dense = isinstance(A, DenseDictionary)
    fit = SparseFit.create_empty(problem)
    # A matrix-free pursuit needs one CG solve per iteration, so it suits only very sparse signals.
    if is_dense or problem.start is not None or (n > 12 * m and bands is None):
        fit = fit.replace_if_better(np.arange(len(problem.y)), _fit_by_pursuit(problem))
    converged, is_final = np.zeros((2, len(problem.y)), bool)
    if searches_supports:
        fit, is_final = fit_distinct_spikes(problem, fit)

    def run_stage(
        stage: Callable[[SparseProblem], Stage], rows: Array, max_risk_ratio: float
    ) -> Iterator[SparseState]:
        nonlocal fit
        if not len(rows := rows[~is_final[rows]]):
            return
        iterates = stage(problem.select_signals(rows))
        while True:
            try:
                stage_x, stage_norms = next(iterates)
            except StopIteration as stop:
                candidate, stage_converged = stop.value
                converged[rows] |= stage_converged
                fit = merge_fits(problem, fit, rows, candidate, max_risk_ratio)
                return
            x = fit.x.copy()
            x[rows] = stage_x
            residual_norms = fit.residual_norms.copy()
            residual_norms[rows] = stage_norms
            # A run that stops here returns the fit of the completed stages, if there is one.
            fallback = fit if np.isfinite(fit.squared_error).all() else None
            yield State(x, residual_norms, stoppable=False, loss=0.0, learned=fallback)

    def find_unresolved_rows() -> Array:
        has_failed = (fit.risk > FAILURE_RISK) & (n < LARGE_SIGNAL_SIZE)
        return np.flatnonzero((fit.risk > MIN_RISK) & (~converged | has_failed))

    inexact_rows = np.flatnonzero(fit.risk > 0)
    if len(inexact_rows) and bands is not None and m < n and is_coherent(A, bands):
        yield from run_stage(run_band_weighted_l1, inexact_rows, 1e3)
    else:
        yield from run_stage(partial(_run_vamp, conservative=False), inexact_rows, 10)
        unconverged_rows = np.flatnonzero(~converged & (fit.risk > MIN_RISK))
        yield from run_stage(partial(_run_vamp, conservative=True), unconverged_rows, 1.0)
        if is_dense and (cost := min(m, n) ** 2 * n) <= MAX_EP_COST:
            is_cheap = cost * problem.total_signal_count <= LOW_EP_COST
            for row in np.flatnonzero((fit.risk > MIN_RISK) & (is_cheap | ~converged)):
                # On an unrecoverable signal, expectation propagation underestimates its risk.
                has_failed = converged[row] and fit.risk[row] > FAILURE_RISK
                max_risk_ratio = STRICT_RISK_RATIO if has_failed else 0.9
                yield from run_stage(_run_expectation_propagation, np.array([row]), max_risk_ratio)
        if m < n < LARGE_SIGNAL_SIZE and not problem.noise_std:
            yield from run_stage(_run_replicas, find_unresolved_rows(), STRICT_RISK_RATIO)
        if m < n:
            yield from run_stage(_run_basis_pursuit, find_unresolved_rows(), STRICT_RISK_RATIO)
    if m < n and is_dense:
        yield from run_stage(_run_omp, find_unresolved_rows(), STRICT_RISK_RATIO)
    fit = fill_missing_errors(problem, fit)
    if searches_supports:
        fit = refine_coherent_fits(problem, fit, is_final)
    fit = enforce_sparsity(problem, fit)
    yield State(fit.x, fit.residual_norms, learned=fit, loss=0.0)


def _fit_by_pursuit(problem: SparseProblem) -> SparseFit:
    m, n = problem.A.shape
    x = problem.create_initial_estimate()
    max_iter = MAX_PURSUIT_ITERATIONS if isinstance(problem.A, DenseDictionary) else 3
    if (
        m * n * problem.total_signal_count < MIN_SINGLE_PRECISION_ENTRIES
        or problem.error_column_count
    ):
        return summarize_least_squares(problem, *run_pursuit(problem, x, max_iter))
    x, residual_norms = run_pursuit(problem.to_single_precision(), x, max_iter)
    x = x.astype(problem.y.dtype)
    residual_norms = residual_norms.astype(float)
    if (is_close := residual_norms < 1e-3).any() and not problem.A.is_single_precision:
        subproblem = problem.select_signals(is_close)
        x[is_close], residual_norms[is_close] = refine_to_double_precision(subproblem, x[is_close])
    return summarize_least_squares(problem, x, residual_norms)


def _start_vamp(
    problem: SparseProblem,
    *,
    component_count: int,
    damping: float,
    overshoot: float = 0.0,
    perturb: bool = False,
) -> Iterator[VampIterate]:
    # The ratio of gross errors to the signal can exceed the resolution of single precision.
    working_problem = problem if problem.error_column_count else problem.to_single_precision()
    estimator = ScalarVarianceEstimator(working_problem.A, problem.A, overshoot)
    prior = MixturePrior(problem, component_count)
    return iterate_vamp(working_problem, estimator, prior, damping, perturb)


def _run_vamp(problem: SparseProblem, conservative: bool) -> Stage:
    """Run VAMP. A `conservative` run takes shorter steps, and has fewer mixture components."""
    m, n = problem.A.shape
    needs_stability = conservative or problem.wavelet_bands is not None
    overshoot = float(np.clip(OVERSHOOT_SCALE * (n / m - 1), 0, np.inf if needs_stability else 1.2))
    iterates = _start_vamp(
        problem,
        component_count=2 if needs_stability else 3,
        damping=0.5 if conservative else 0.85,
        overshoot=overshoot,
    )
    # The tolerance shrinks with the step size, so that short steps do not imply convergence.
    tol = VAMP_TOL * min(2.2 / (1 + overshoot), 1) ** 2
    return _run_to_convergence(problem, iterates, max_iter=100, tol=tol)


def _run_replicas(problem: SparseProblem) -> Stage:
    """Run perturbed replicas of VAMP, to escape spurious fixed points near the phase transition."""
    m, n = problem.A.shape
    signal_count = len(problem.y)
    replica_count = int(
        np.clip(MAX_REPLICA_ENTRIES // (n * problem.total_signal_count), 1, MAX_REPLICAS)
    )
    replicas = problem.select_signals(np.repeat(np.arange(signal_count), replica_count))
    offsets = replica_count * np.arange(signal_count)
    x = problem.zeros()
    best_risk = np.full(signal_count, np.inf)
    iterates = _start_vamp(replicas, component_count=1, damping=0.7, perturb=True)
    for iterate in islice(iterates, min(100 + 25 * replica_count, 40 + 2 * m)):
        risks = np.nan_to_num(iterate.risk, nan=np.inf).reshape(signal_count, -1)
        best_rows = offsets + risks.argmin(1)
        is_better = iterate.risk[best_rows] < best_risk
        x = np.where(is_better[:, None], iterate.mean[best_rows], x)
        best_risk = np.where(is_better, iterate.risk[best_rows], best_risk)
        yield x, np.sqrt(best_risk)
        if (best_risk < 100 * MIN_RISK).all() or not iterate.risk.max() < 1e12:
            break
    return _refit_largest(problem, x), False


def _run_expectation_propagation(problem: SparseProblem) -> Stage:
    assert isinstance(problem.A, DenseDictionary)
    estimator = DiagonalVarianceEstimator(problem.A)
    iterates = iterate_vamp(problem, estimator, MixturePrior(problem, 2), damping=0.6)
    return _run_to_convergence(problem, iterates, max_iter=75, tol=VAMP_TOL)


def _run_to_convergence(
    problem: SparseProblem, iterates: Iterator[VampIterate], max_iter: int, tol: float
) -> Stage:
    """Consume `iterates` until every signal converges, stalls or diverges, and keep the best."""
    best = next(iterates)
    previous_mean = best.mean
    stall_counter = BatchStallCounter(0.97, best.risk)
    converged, finished = np.zeros((2, len(best.risk)), bool)
    min_risk = MIN_RISK if best.mean.real.dtype == np.float32 else MIN_RISK**2
    # The risk of a large signal has little variance, and wavelet contexts never stop changing.
    stops_early = problem.A.shape[1] >= LARGE_SIGNAL_SIZE or problem.wavelet_bands is not None
    max_stalled_iterations = MAX_STALLED_ITERATIONS
    if stops_early:
        tol *= 5
        max_stalled_iterations //= 3
    for iterate in islice(iterates, max_iter):
        is_stationary = compute_squared_norms(
            iterate.mean - previous_mean
        ) < tol * iterate.variance.sum(1)
        is_stationary &= (iterate.risk < 1.5 * best.risk) & (stall_counter.counts > 0)
        is_stationary |= iterate.risk < min_risk
        is_accepted = ~finished & (is_stationary | (iterate.risk < best.risk))
        if is_accepted.all():
            best = iterate
        elif is_accepted.any():
            pairs = zip(iterate, best, strict=True)
            best = VampIterate(*(np.where(is_accepted, new.T, old.T).T for new, old in pairs))
        stall_counter.update(iterate.risk)
        has_stalled = stall_counter.counts > max_stalled_iterations
        is_on_plateau = has_stalled & (iterate.risk < 1.1 * best.risk) & stops_early
        converged |= (is_stationary | is_on_plateau) & ~finished
        finished |= is_stationary | has_stalled | ~(iterate.risk < 1e4)
        previous_mean = iterate.mean
        yield best.mean, np.sqrt(best.risk)
        if finished.all():
            break
    return _refine_posterior(problem, best), converged


def _refine_posterior(problem: SparseProblem, iterate: VampIterate) -> SparseFit:
    """Return the fit of a posterior, or least squares on its support if that has far less risk."""
    m, n = problem.A.shape
    is_dense = isinstance(problem.A, DenseDictionary)
    fit = summarize_posterior(problem, iterate)
    is_cheap = is_dense and m**3 * problem.total_signal_count < 20 * LOW_EP_COST and m < n
    if len(rows := np.flatnonzero(is_cheap | (iterate.risk < 1e-5))):
        if is_cheap:
            scores = iterate.support_probability + 1e-6 * np.abs(iterate.pseudo_data)
        else:
            scores = 1.0 * fit.support
        candidate = _refit_largest(problem.select_signals(rows), scores[rows])
        fit = fit.replace_if_better(rows, candidate, STRICT_RISK_RATIO)
    # A small residual may come from a few small coefficients and not from noise.
    if is_dense and len(rows := np.flatnonzero((fit.risk > 0) & (fit.risk < 1e-3))):
        subproblem = problem.select_signals(rows)
        x, residual_norms = run_pursuit(subproblem, (fit.x * fit.support)[rows])
        candidate = summarize_least_squares(subproblem, x, residual_norms)
        fit = fit.replace_if_better(rows, candidate, STRICT_RISK_RATIO)
    return fit


def _run_basis_pursuit(problem: SparseProblem) -> Stage:
    weights = np.ones(problem.A.shape[1])
    if problem.known_support is not None:
        weights[problem.known_support] = 0.3
    x = problem.zeros()
    working_problem = problem.to_single_precision()
    states = minimize_l1(working_problem, weights, EqualityConstraint(working_problem), tol=1e-6)
    for state in islice(states, 20):
        x = state.estimate
        yield x, state.residual
    return _refit_largest(problem, x), False


def _run_omp(problem: SparseProblem) -> Stage:
    ((x, residual),) = deque(iterate_omp(problem, int(0.7 * problem.A.shape[0]) + 1), 1)
    yield x, compute_norms(residual)
    return _refit_largest(problem, x), False


def _refit_largest(problem: SparseProblem, scores: Array) -> SparseFit:
    """Solve least squares on the largest `scores`: almost m of them, or 0.7 m if matrix-free."""
    m, n = problem.A.shape
    support_size = m - max(m // 25, 2) if isinstance(problem.A, DenseDictionary) else int(0.7 * m)
    if m <= n:
        scores = hard_threshold(scores, max(support_size, 1))
    return summarize_least_squares(problem, *fit_support(problem, scores != 0))
