"""Damped variable projection: second-order steps for patterns on which alternation stalls.

The longer factor U is eliminated by a regression for each row. The shorter factor V is orthonormal,
and takes Levenberg-Marquardt steps with Kaufman's approximation of the Jacobian. The named method
minimises the squared residual. On noisy entries that minimum can be at infinity, so the default
method continues with a Gaussian prior on the rows of U, which it estimates after each step. With
the prior from the first step, over half of the runs on a band would end in local minima.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.result import get_working_precision
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.normal_equations import (
    MAX_DENSE_COST,
    ReducedSystem,
    estimate_dense_cost,
    multiply_blocks,
)

# The initial damping as a fraction of the loss, its factor of change, and the limit on increases.
INITIAL_DAMPING = 1e-4
DAMPING_FACTOR = 10
MAX_DAMPING_INCREASES = 20
# The ridge that keeps a row with fewer entries than the rank solvable, for an orthonormal V.
MIN_RIDGE = 1e-24
# A step that reduces the loss by less than this fraction ends the named method, or a search run.
CONVERGENCE_TOLERANCE = 1e-9
SEARCH_TOLERANCE = 1e-3
MAX_SEARCH_STEPS = 100
# The starts at one rank end when two reach the same score, to this tolerance.
MAX_STARTS = 6
SCORE_TOLERANCE = 0.01
# A higher rank must reduce the score by this much. Belief propagation adds weaker components.
MIN_SCORE_REDUCTION = 0.2
MAX_FAILED_RANKS = 2
# In the nanoseconds of `estimate_dense_cost`: the overhead of a step, and the limit for each start.
STEP_OVERHEAD = 2e6
MAX_COST_PER_START = 7e8


class Projection(NamedTuple):
    """The optimal left factor for one right factor."""

    left: Array
    right: Array
    covariance: Array
    """For each row of `left`, in units of the noise variance."""
    bases: Array
    """See `ReducedSystem.bases`."""
    errors: Array
    loss: float


def variable_projection(problem: SampledMatrix, rank: int) -> Iterator[State[LowRank, None]]:
    """Minimise the squared residual by damped variable projection, from a random start."""
    entries = problem.to_tall()
    start = problem.start
    right = np.zeros((entries.shape[1], 0))
    if start is not None:
        right = (start if entries is problem else start.T).truncated(rank).right
    for projection in _iterate_steps(entries, _extend_basis(entries, right, rank, problem.rng)):
        estimate = LowRank(projection.left, projection.right)
        yield State(estimate if entries is problem else estimate.T, projection.errors)


def _extend_basis(
    entries: SampledMatrix, right: Array, rank: int, rng: np.random.Generator
) -> Array:
    """Return an orthonormal basis of `right` and random columns, of `rank` columns in all."""
    dtype = np.result_type(entries.dtype, float)
    new_columns = draw_gaussian(rng, (len(right), rank - right.shape[1]), dtype)
    return np.linalg.qr(np.hstack([right, new_columns]))[0]


def _project(entries: SampledMatrix, right: Array, precision: Array) -> Projection:
    """Regress each row on `right`, under a zero-mean prior of `precision`.

    The iterates pass through bases that are nearly singular on some rows. QR resolves those, where
    the normal equations of `SparseRows.solve_regression` would lead to spurious minima.
    """
    rows = entries.rows
    rows.call_counter.add()
    rank = len(precision)
    variances, axes = np.linalg.eigh(precision)
    prior_root = np.sqrt(variances.clip(MIN_RIDGE))[:, None] * axes.conj().T
    left = np.empty((len(rows), rank), right.dtype)
    inverse_roots = np.empty((len(rows), rank, rank), right.dtype)
    bases = np.empty((len(entries), rank), right.dtype)
    for batch, indices, mask in rows.batches:
        B = right.take(rows.indices[indices], 0) * mask[..., None]
        prior_rows = np.broadcast_to(prior_root, (len(batch), rank, rank))
        Q, R = np.linalg.qr(np.concatenate([B, prior_rows], axis=1))
        Q = Q[:, :-rank]
        inverse_roots[batch] = np.linalg.inv(R)
        coordinates = ((rows.values[indices] * mask)[:, None] @ Q.conj())[:, 0]
        left[batch] = multiply_blocks(inverse_roots[batch], coordinates)
        bases[indices[mask]] = Q[mask]
    errors = rows.values - rows.predict(left, right)
    loss = np.vdot(errors, errors).real + np.vdot(left, left @ precision.T).real
    covariance = inverse_roots @ inverse_roots.conj().mT
    return Projection(left, right, covariance, bases, errors, float(loss))


def _iterate_steps(
    entries: SampledMatrix,
    right: Array,
    tol: float = CONVERGENCE_TOLERANCE,
    learns_prior: bool = False,
) -> Iterator[Projection]:
    """Yield the start and each step, until a step reduces the loss by under the fraction `tol`."""
    row_count = entries.shape[0]
    identity = np.eye(right.shape[1])
    residual_dof = max(len(entries) - entries.count_parameters(len(identity)), 1)
    weights = np.ones(len(entries))
    precision = 0 * identity
    noise_variance = 0.0
    current = _project(entries, right, precision)
    damping = INITIAL_DAMPING * current.loss / len(right)
    rounding_loss = (10 * np.finfo(entries.dtype).eps * entries.norm) ** 2
    yield current
    while current.loss > rounding_loss:
        if learns_prior:
            noise_variance = abs_squared(current.errors).sum() / residual_dof
            precision = _estimate_precision(entries, current, noise_variance)
            current = _project(entries, current.right, precision)
        right = current.right
        system = ReducedSystem(entries, weights, current.left, right, current.bases)
        gradient = system.apply_right_adjoint(current.errors)
        gradient = gradient - right @ (right.conj().T @ gradient)
        # Orthonormalising V after a step enlarges U, which the prior penalises with this curvature.
        curvature = row_count * noise_variance
        for _ in range(MAX_DAMPING_INCREASES):
            try:
                step = system.factorize((damping + curvature) * identity)(gradient)
            except np.linalg.LinAlgError:
                damping *= DAMPING_FACTOR
                continue
            # The polar factor is the nearest orthonormal basis, so the prior stays aligned with it.
            P, _, Qh = np.linalg.svd(right + step, full_matrices=False)
            trial = _project(entries, P @ Qh, precision)
            if trial.loss < current.loss:
                break
            damping *= DAMPING_FACTOR
        else:
            return
        yield trial
        if trial.loss > (1 - tol) * current.loss:
            return
        current = trial
        damping /= DAMPING_FACTOR


def _estimate_precision(
    entries: SampledMatrix, projection: Projection, noise_variance: float
) -> Array:
    """Return the prior precision of a row of U in units of the noise precision, by one EM step."""
    left = projection.left
    moment = left.T @ left.conj() / len(left) + noise_variance * projection.covariance.mean(0)
    # The rows have the mean square of the entries. A poor basis gives a far larger U.
    max_variance = entries.shape[1] * entries.norm**2 / len(entries)
    variances, axes = np.linalg.eigh(moment)
    variances = variances.clip(1e-14 * max_variance, max_variance)
    return noise_variance * (axes / variances) @ axes.conj().T


class Candidate(NamedTuple):
    estimate: LowRank
    score: float
    """The logarithm of the generalised cross-validation error, or -inf for an exact fit."""

    @property
    def is_exact(self) -> bool:
        return self.score == -math.inf


@dataclass(eq=False)
class _Search:
    """Runs from several starts on tall `entries`, within a limit on their total cost."""

    entries: SampledMatrix
    max_starts: int
    cost: float = 0.0
    # A fixed seed lets a resumed fit repeat the search.
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def can_fit(self, rank: int) -> bool:
        entries = self.entries
        return (
            entries.count_parameters(rank) < len(entries)
            and estimate_dense_cost(entries, rank) <= MAX_DENSE_COST
            and self.cost < self.max_starts * MAX_COST_PER_START
        )

    def fit_rank(self, rank: int, right: Array, start_count: int) -> Candidate:
        """Return the best run from `right`, extended to `rank`, and from random starts."""
        best = self._run_start(rank, right)
        for _ in range(start_count - 1):
            if best.is_exact or not self.can_fit(rank):
                break
            candidate = self._run_start(rank, right[:, :0])
            is_repeated = abs(candidate.score - best.score) < SCORE_TOLERANCE
            best = candidate if candidate.score < best.score else best
            if is_repeated:
                break
        return best

    def reduce_rank(self, exact: Candidate) -> Candidate:
        """Return an exact fit of the lowest rank. A redundant component can bypass local minima."""
        while (rank := exact.estimate.rank - 1) and self.can_fit(rank):
            candidate = self._run_start(rank, exact.estimate.truncated(rank).right)
            if not candidate.is_exact:
                break
            exact = candidate
        return exact

    def _run_start(self, rank: int, right: Array) -> Candidate:
        entries = self.entries
        basis = _extend_basis(entries, right, rank, self.rng)
        for learns_prior in False, True:
            steps = _iterate_steps(entries, basis, SEARCH_TOLERANCE, learns_prior)
            for last in islice(steps, MAX_SEARCH_STEPS):
                self.cost += STEP_OVERHEAD + estimate_dense_cost(entries, rank)
                basis = last.right
            estimate = LowRank(last.left, last.right)
            residual = float(np.linalg.norm(last.errors)) / entries.norm
            if residual <= get_working_precision(entries.dtype):
                return Candidate(estimate, -math.inf)
        residual_dof = len(entries) - entries.count_parameters(rank)
        return Candidate(estimate, 2 * math.log(residual / residual_dof))


def search_minima(entries: SampledMatrix, rank: int | None, restarts: bool) -> Candidate | None:
    """Fit increasing ranks up to `rank`, each from the previous one, and return the best fit.

    With `restarts`, random starts are tried too. Return None if the problem is too large.
    """
    tall = entries.to_tall()
    search = _Search(tall, MAX_STARTS if restarts else 1)
    best = None
    right = np.zeros((tall.shape[1], 0))
    for trial_rank in range(1, (rank or tall.shape[1]) + 1):
        if not search.can_fit(trial_rank):
            break
        start_count = search.max_starts if rank in (None, trial_rank) and trial_rank > 1 else 1
        candidate = search.fit_rank(trial_rank, right, start_count)
        right = candidate.estimate.right
        if candidate.is_exact:
            best = search.reduce_rank(candidate)
            break
        if best is None or candidate.score < best.score - MIN_SCORE_REDUCTION:
            best = candidate
        elif trial_rank >= best.estimate.rank + MAX_FAILED_RANKS and not rank:
            break
    if best is None or tall is entries:
        return best
    return best._replace(estimate=best.estimate.T)
