"""Non-negative factorisation under the Kullback-Leibler loss, the likelihood of Poisson counts.

With ``M = W.T @ H``, the objective is ``Σ X log(X / M) − X + M`` over the observed entries. The
multiplicative update (Lee and Seung, 2001) never increases it:

    H = H * (W @ (X / M)) / (W @ observed_mask)

The default method starts from a weighted least-squares fit, and extrapolates the logarithms of
the factors with the restart rule of `iterate_extrapolated_hals`. A state's `loss` is the objective.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, iter_slices
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.solvers.nmf import kernels
from altmin.solvers.nmf.hals import MIN_ENTRY, initialize_factors, iterate_merged_hals
from altmin.solvers.nmf.problem import NMFProblem
from altmin.solvers.pca.noise_model import scale_matrix

# A dense matrix with a smaller fraction of non-zeros is faster in sparse form.
MAX_SPARSE_DENSITY = 0.15
# With fewer non-zeros, the compiled kernel does not repay its loading time.
MIN_COMPILED_ENTRIES = 50_000
# The size of a dense tile, whose ratios stay in cache.
TILE_ENTRIES = 1 << 15
# The least-squares iterations before merging, and after it, in the default start.
WARM_START_STEPS = 3
# Zero is a fixed point of the updates, so a start gets this fraction of each component's mean.
START_OFFSET = 0.02
# The lower bound on each entry. Its square is a normal number in single precision.
MIN_FACTOR_ENTRY = 1.5 * MIN_ENTRY
# The initial and the largest momentum, and the largest factor by which it may change an entry.
INITIAL_MOMENTUM = 0.5
MAX_MOMENTUM = 0.95
MAX_EXTRAPOLATION_RATIO = 4.0
# The default method ends when GAIN_WINDOW iterations gain under MIN_GAIN of the noise that it fits.
GAIN_WINDOW = 3
MIN_GAIN = 0.008
# A smaller relative gain is within the rounding error of single precision.
ROUNDING_GAIN = 3e-6
# The number of updates without momentum that follow.
FINAL_STEPS = 3
# The iterations use single precision down to this divergence, relative to the sum of the matrix.
MIN_SINGLE_PRECISION_LOSS = 3e-3
# The number of updates in `compute_divergence_scores`.
SCORE_STEPS = 200


class Divergence:
    """The passes over the matrix of an `NMFProblem` that the multiplicative updates need."""

    def __init__(self, problem: NMFProblem) -> None:
        self.problem = problem
        X = problem.values
        self.total = float(X.sum(dtype=float))
        self.is_sparse = sp.issparse(X) or np.count_nonzero(X) < MAX_SPARSE_DENSITY * X.size
        self.kernels: Any = kernels
        if self.is_sparse:
            X = sp.csr_array(X)
            self.orientations = [X, sp.csr_array(X.T)]
            if X.nnz >= MIN_COMPILED_ENTRIES:
                from altmin.solvers.nmf import kernels_numba

                self.kernels = kernels_numba
        else:
            self.orientations = [np.ascontiguousarray(X), np.ascontiguousarray(X.T)]

    def update_factor(self, axis: int, factor: Array, fixed_factor: Array) -> tuple[Array, float]:
        """Update W (`axis` 0) or H. For W, also return the divergence before the update."""
        self.problem.calls.add()
        run_pass = self._run_sparse_pass if self.is_sparse else self._run_dense_pass
        numerators, log_term = run_pass(self.orientations[axis], factor, fixed_factor, not axis)
        mask = self.problem.observed_mask
        if mask is None:
            denominators = fixed_factor.sum(1, keepdims=True)
        else:
            denominators = np.maximum(fixed_factor @ (mask if axis else mask.T), MIN_ENTRY)
        divergence = log_term - self.total + float((factor * denominators).sum(dtype=float))
        return np.maximum(factor * numerators / denominators, MIN_FACTOR_ENTRY), divergence

    def _run_dense_pass(
        self, X: Array, factor: Array, fixed_factor: Array, needs_loss: bool
    ) -> tuple[Array, float]:
        numerators = np.empty(factor.shape[::-1], X.dtype)
        log_term = 0.0
        for rows in iter_slices(len(X), max(TILE_ENTRIES // X.shape[1], 16)):
            ratios = factor[:, rows].T @ fixed_factor
            np.divide(X[rows], ratios, out=ratios)
            np.matmul(ratios, fixed_factor.T, out=numerators[rows])
            if needs_loss:
                log_term += _sum_weighted_logs(X[rows], ratios)
        return numerators.T, log_term

    def _run_sparse_pass(
        self, X: Any, factor: Array, fixed_factor: Array, needs_loss: bool
    ) -> tuple[Array, float]:
        left, right = np.ascontiguousarray(factor.T), np.ascontiguousarray(fixed_factor.T)
        ratios = np.empty_like(X.data)
        numerators = np.empty_like(left)
        self.kernels.accumulate_ratios(X.indptr, X.indices, X.data, left, right, ratios, numerators)
        return numerators.T, _sum_weighted_logs(X.data, ratios) if needs_loss else 0.0


def iterate_multiplicative_updates(
    problem: NMFProblem, rank: int, *, stops_early: bool = True
) -> Iterator[State[LowRank, None]]:
    """Run multiplicative updates with momentum, which restarts when the divergence rises.

    With `stops_early`, end once the progress is negligible beside the statistical error.
    """
    working = problem.astype(np.float32)
    divergence = Divergence(working)
    W, H = previous_W, previous_H = _initialize_positive_factors(working, rank)
    # Fitting noise lowers the divergence by about the fraction parameter_count / entry_count.
    min_gain = MIN_GAIN * min(rank * sum(problem.shape) / problem.entry_count, 1)
    momentum = 0.0
    losses = [np.inf]
    while True:
        new_H = divergence.update_factor(1, H, W)[0]
        H = _extrapolate_logarithm(new_H, previous_H, momentum)
        new_W, loss = divergence.update_factor(0, W, H)
        state = _build_state(working, new_W, H, loss)
        yield replace(state, estimate=state.estimate.astype(problem.dtype))
        losses.append(loss)
        if loss > losses[-2]:
            momentum = 0.0
        elif stops_early and _has_converged(losses, min_gain):
            break
        else:
            momentum = min(max(momentum + (1 - momentum) / 4, INITIAL_MOMENTUM), MAX_MOMENTUM)
        W = _extrapolate_logarithm(new_W, previous_W, momentum)
        previous_W, previous_H = new_W, new_H
        if working is not problem and loss < MIN_SINGLE_PRECISION_LOSS * divergence.total:
            working = problem
            divergence = Divergence(problem)
            W, H = W.astype(problem.dtype), H.astype(problem.dtype)
    # Plain updates remove the overshoot of the last extrapolation.
    for state in islice(_iterate_updates(divergence, new_W, new_H), FINAL_STEPS):
        yield replace(state, estimate=state.estimate.astype(problem.dtype))


def multiplicative_divergence(problem: NMFProblem, rank: int) -> Iterator[State[LowRank, None]]:
    """Multiplicative updates for the Kullback-Leibler loss (Lee and Seung, 2001)."""
    W, H = map(_offset_factor, initialize_factors(problem, rank))
    return _iterate_updates(Divergence(problem), W, H)


def _iterate_updates(divergence: Divergence, W: Array, H: Array) -> Iterator[State[LowRank, None]]:
    while True:
        H = divergence.update_factor(1, H, W)[0]
        W, loss = divergence.update_factor(0, W, H)
        yield _build_state(divergence.problem, W, H, loss)


def compute_divergence_scores(problem: NMFProblem, components: Array) -> Array:
    """Return the scores of each row, in the user's units, for fixed `components`."""
    divergence = Divergence(problem)
    H = np.maximum(components, MIN_FACTOR_ENTRY).astype(problem.dtype)
    W = np.ones((len(H), problem.shape[0]), problem.dtype)
    for _ in range(SCORE_STEPS):
        W = divergence.update_factor(0, W, H)[0]
    # A component that is entirely zero has no score.
    is_nonzero = (W > MIN_FACTOR_ENTRY) & components.any(1)[:, None]
    return (W * is_nonzero).T * problem.unit


def _has_converged(losses: list[float], min_gain: float) -> bool:
    """Return whether the relative gain is below `min_gain`, and no longer falls quickly."""
    if len(losses) <= 2 * GAIN_WINDOW + 1:
        return False
    gain = losses[-1 - GAIN_WINDOW] - losses[-1]
    previous_gain = losses[-1 - 2 * GAIN_WINDOW] - losses[-1 - GAIN_WINDOW]
    # While the gain halves in each window, the optimum is only a few iterations away.
    is_slow = gain > previous_gain / 2 or gain < ROUNDING_GAIN * losses[-1]
    return is_slow and 0 <= gain < min_gain * losses[-1]


def _build_state(problem: NMFProblem, W: Array, H: Array, loss: float) -> State[LowRank, None]:
    residual_norm = problem.compute_residual_norm(W, H, *problem.build_normal_equations(0, H))
    return State(LowRank(W.T, H.T), residual_norm, loss=max(loss, 0.0))


def _initialize_positive_factors(problem: NMFProblem, rank: int) -> tuple[Array, Array]:
    """Return `start`, or a least-squares fit weighted by the Poisson variances of rank one."""
    if problem.start is not None:
        W, H = initialize_factors(problem, rank)
        return _offset_factor(W), _offset_factor(H)
    X = problem.values
    row_scales, column_scales = (
        np.sqrt(np.where(sums > 0, sums / (sums.mean() or 1), 1)) for sums in (X.sum(1), X.sum(0))
    )
    scaled = scale_matrix(X, 1 / row_scales, 1 / column_scales)
    if problem.observed_mask is not None:
        scaled[problem.observed_mask == 0] = np.nan
    weighted = NMFProblem(scaled, problem.pool, problem.rng)
    *_, state = islice(
        iterate_merged_hals(weighted, rank, steps=WARM_START_STEPS, merge_rounds=1),
        WARM_START_STEPS,
    )
    problem.calls.add(weighted.call_count)
    W = state.estimate.left.T * row_scales * weighted.unit
    return _offset_factor(W), _offset_factor(state.estimate.right.T * column_scales)


def _offset_factor(factor: Array) -> Array:
    return factor + START_OFFSET * factor.mean(1, keepdims=True)


def _extrapolate_logarithm(new: Array, old: Array, momentum: float) -> Array:
    """Return ``new * (new / old) ** momentum``, with the ratio bounded."""
    ratios = np.clip(new / old, 1 / MAX_EXTRAPOLATION_RATIO, MAX_EXTRAPOLATION_RATIO)
    # Single precision suffices for a step, and its logarithm is several times faster.
    steps = np.exp(momentum * np.log(ratios, dtype=np.float32))
    return np.maximum(new * steps, MIN_FACTOR_ENTRY)


def _sum_weighted_logs(values: Array, ratios: Array) -> float:
    """Return ``Σ values * log(ratios)``, with 0 log 0 = 0. This overwrites `ratios`."""
    ratios += MIN_ENTRY**2
    return float(np.vdot(values, np.log(ratios, out=ratios)))
