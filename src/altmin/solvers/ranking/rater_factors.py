"""Per-judge scores: a shared score, plus a low-rank term, plus an independent deviation.

Judge j scores item i as ``s[i] + U[j] @ V[i] + e[j, i]``, with normal priors on every term. Each
iteration has two steps:

1. Expectation propagation (Minka, 2001) approximates the likelihood of the comparisons by one
   Gaussian pseudo-observation per cell (j, i).
2. A variational factor model of the pseudo-observations returns a cavity prior for each cell.

All variances are learned. Components are added in stages, and unsupported ones are pruned.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.solvers.ranking.newton import compute_log_loss, iterate_newton
from altmin.solvers.ranking.problem import (
    HOME_PRECISION,
    RankingParameters,
    RankingProblem,
    RaterComparisons,
    compute_moderation,
    compute_reverse_probability,
)

# The change of the cell means, in standard errors, at which the iteration has converged.
DEFAULT_TOL = 2e-3
MAX_STEPS = 400
# The fraction of each expectation propagation update that is applied.
DAMPING = 0.7
# A stage adds this many components, or doubles the rank if that is more, up to `MAX_RANK`.
MIN_RANK_INCREMENT = 4
MAX_RANK = 24


@dataclass(frozen=True, eq=False)
class RaterPosterior:
    """The posterior of the per-judge model. Cell arrays follow `RaterComparisons.cells`."""

    parameters: RankingParameters
    variances: Array
    """The posterior variances of the shared scores."""
    U: Array
    V: Array
    factor_variances: Array
    """The posterior variances of `U`."""
    deviations: Array
    cell_variances: Array
    deviation_variance: float
    log_losses: Array
    """The log-loss of each row under its cavity (leave-one-out) distribution."""


class RaterFactorModel:
    """A factor model of pseudo-observations y, given as precisions P and shifts ``P * y``."""

    def __init__(self, cells: sp.csr_array, scores: Array, prior_std: float) -> None:
        self.cells = cells
        (judges, items) = cells.shape
        self.judge_indices = np.repeat(np.arange(judges), np.diff(cells.indptr))
        self.item_indices = cells.indices
        self.s = scores
        self.s_variance = np.zeros(items)
        self.precision = prior_std**-2
        self.U = np.zeros((judges, 0))
        self.U_cov = np.zeros((judges, 0, 0))
        self.V = np.zeros((items, 0))
        self.V_cov = np.zeros((items, 0, 0))
        self.component_variances = np.zeros(0)
        self.deviation_variance = 0.5
        self.low_rank_part = self.deviations = self.weighted_residual = np.zeros(cells.nnz)

    @property
    def rank(self) -> int:
        return self.U.shape[1]

    def update(
        self, P: Array, shifts: Array, is_prior_fixed: bool, prune: bool
    ) -> tuple[Array, Array]:
        """Update all factors once, and return each cell's cavity mean and variance."""
        weights = P / (1 + P * self.deviation_variance)
        weighted = shifts / (1 + P * self.deviation_variance)
        items = len(self.s)
        information = np.bincount(self.item_indices, weights, items)
        self.s_variance = 1 / (information + self.precision)
        s = (
            np.bincount(self.item_indices, weighted - weights * self.low_rank_part, items)
            * self.s_variance
        )
        self.s = s - s.mean()
        model_variances = self.s_variance[self.item_indices]
        if self.rank:
            model_variances += self._update_factors(
                weights, weighted - weights * self.s[self.item_indices], prune
            )
        mean = self.s[self.item_indices] + self.low_rank_part
        self.weighted_residual = weighted - weights * mean
        leverage_complement = np.maximum(1 - weights * model_variances, 0.05)
        self.deviations = self.deviation_variance * self.weighted_residual
        self.deviation_variance = (self.deviations @ self.deviations + 0.5) / (
            self.deviation_variance * weights @ leverage_complement + 1
        )
        if not is_prior_fixed:
            self.precision = float((information @ self.s_variance + 1) / (self.s @ self.s + 1))
        return (
            mean - model_variances * self.weighted_residual / leverage_complement,
            self.deviation_variance + model_variances / leverage_complement,
        )

    def add_components(self, count: int, rng: np.random.Generator) -> None:
        """Append the `count` leading singular vectors of the weighted residual."""
        U, _, V = compute_truncated_svd(
            self._build_matrix(self.weighted_residual), count, rng, tol=0.02
        )
        size = self.deviation_variance / (2 * count)
        V = V * math.sqrt(len(V) * size)
        self.U = np.hstack([self.U, 0 * U])
        self.V = np.hstack([self.V, V])
        self.V_cov = np.pad(self.V_cov, ((0, 0), (0, count), (0, count)))
        self.component_variances = np.append(self.component_variances, [size] * count)

    def _update_factors(self, weights: Array, targets: Array, prune: bool) -> Array:
        """Update U and then V, and return the variance of ``U[j] @ V[i]`` in each cell."""
        W = self._build_matrix(weights)
        T = self._build_matrix(targets)
        U, U_cov = _solve_factor(W, T, self.V, self.V_cov, np.ones(self.rank))
        # Move the mean of U into the shared scores.
        centre = U.mean(axis=0)
        U -= centre
        self.s = self.s + (mean_shift := self.V @ centre)
        T = self._build_matrix(targets - weights * mean_shift[self.item_indices])
        V, V_cov = _solve_factor(W.T, T.T, U, U_cov, 1 / self.component_variances)
        V -= V.mean(axis=0)
        # Apply the rotation and scaling that maximise the variational bound, which alternation
        # alone approaches slowly.
        root = np.linalg.cholesky(U.T @ U / len(U) + U_cov.mean(axis=0))
        component_variances, rotation = np.linalg.eigh(
            root.T @ (V.T @ V / len(V) + V_cov.mean(axis=0)) @ root
        )
        forward = root @ rotation
        backward = np.linalg.solve(root.T, rotation)
        signal_fractions = np.mean((V @ forward) ** 2, axis=0) / component_variances
        active = np.flatnonzero(
            (signal_fractions > 0.05) & (component_variances > 1e-4) | (not prune)
        )[::-1]
        forward = forward[:, active]
        backward = backward[:, active]
        self.component_variances = component_variances[active].clip(1e-8)
        self.U = U @ backward
        self.U_cov = backward.T @ U_cov @ backward
        self.V = V @ forward
        self.V_cov = forward.T @ V_cov @ forward
        self.low_rank_part = np.zeros(len(weights))
        model_variances = np.zeros(len(weights))
        for k in range(self.rank):
            u = self.U[:, k][self.judge_indices]
            v = self.V[:, k][self.item_indices]
            self.low_rank_part += u * v
            model_variances += (
                self.U_cov[:, k, k][self.judge_indices] * v**2
                + self.V_cov[:, k, k][self.item_indices] * u**2
            )
        return model_variances

    def _build_matrix(self, values: Array) -> sp.csr_array:
        return sp.csr_array((values, self.item_indices, self.cells.indptr), shape=self.cells.shape)


def _solve_factor(
    W: sp.csr_array, T: sp.csr_array, other: Array, other_cov: Array, prior: Array
) -> tuple[Array, Array]:
    """Return the posterior means and covariances of one factor, given the other's."""
    rank = other.shape[1]
    moments = (other[:, :, None] * other[:, None] + other_cov).reshape(len(other), -1)
    covariances = np.linalg.inv((W @ moments).reshape(-1, rank, rank) + np.diag(prior))
    return np.einsum("nij,nj->ni", covariances, T @ other), covariances


class SiteApproximations:
    """The Gaussian site (precision and shift) of each row on each of its two cells."""

    def __init__(self, by_rater: RaterComparisons, parameters: RankingParameters) -> None:
        self.wins = wins = by_rater.wins
        self.cell_pairs = np.stack([wins.winners, wins.losers])
        self.holdout_weights = wins.counts.clip(max=1)
        self.precisions = np.zeros(self.cell_pairs.shape)
        self.shifts = np.zeros(self.cell_pairs.shape)
        self.P: Array = np.zeros(wins.size)
        self.total_shifts: Array = np.zeros(wins.size)
        self.home = parameters.home
        self.margin = parameters.margin
        self.scale = 1.0
        self.log_odds = np.zeros(len(wins.counts))

    def update(self, means: Array, variances: Array, damping: float) -> None:
        """Move the sites by the fraction `damping` toward their update under the given prior."""
        wins = self.wins
        v = 1 / (
            (1 / variances + self.P).take(self.cell_pairs) - self.holdout_weights * self.precisions
        )
        m = v * (
            (means / variances + self.total_shifts).take(self.cell_pairs)
            - self.holdout_weights * self.shifts
        )
        venues = np.zeros(1) if wins.venues is None else wins.venues
        scale = compute_moderation(v[0] + v[1])
        self.log_odds = scale * (m[0] - m[1] + self.home * venues - self.margin)
        reverse_probabilities = compute_reverse_probability(self.log_odds)
        gradients = scale * reverse_probabilities
        curvatures = scale * gradients * (1 - reverse_probabilities)
        gain = damping / (1 - curvatures * v)
        m *= curvatures
        m[0] += gradients
        m[1] -= gradients
        self.precisions = (1 - damping) * self.precisions + gain * curvatures
        self.shifts = (1 - damping) * self.shifts + gain * m
        self.P, self.total_shifts = (
            np.bincount(self.cell_pairs.ravel(), (site_values * wins.counts).ravel(), wins.size)
            for site_values in (self.precisions, self.shifts)
        )
        if wins.venues is not None:
            step = (HOME_PRECISION * self.home - (wins.counts * gradients) @ venues) / (
                HOME_PRECISION + (wins.counts * curvatures) @ venues**2
            )
            self.home -= damping * float(np.clip(step, -1, 1))
        if wins.ties:
            # Moderation scales the margin as it scales the log-odds, for ties and wins alike.
            self.scale = k = float(np.average(scale, weights=wins.counts))
            _, gradient, hessian_diagonal = wins.compute_global_terms(self.home, k * self.margin)
            step = (k * gradient[1] + wins.counts @ gradients) / (
                k * k * hessian_diagonal[1] + wins.counts @ curvatures
            )
            self.margin -= damping * float(np.clip(step, -1, self.margin / 2))


def iterate_rater_model(
    problem: RankingProblem, rank: int | None = None, *, tol: float = DEFAULT_TOL
) -> Iterator[State[Array, RaterPosterior]]:
    """Yield the shared scores. The residual is the change of the cells in standard errors."""
    assert problem.by_rater is not None
    shared_state = deque(iterate_newton(problem, tol=0.05), maxlen=1).pop()
    cells = problem.by_rater.cells
    sites = SiteApproximations(problem.by_rater, shared_state.learned)
    factors = RaterFactorModel(
        cells, shared_state.estimate, problem.prior_std or shared_state.learned.prior_std
    )
    means = factors.s[factors.item_indices]
    variances = np.full(cells.nnz, factors.deviation_variance)
    max_rank = min(MAX_RANK if rank is None else rank, min(cells.shape) - 1)
    added_rank = 0
    stage_steps = 0
    previous_means = means
    for _ in range(MAX_STEPS):
        sites.update(means, variances, DAMPING)
        means, variances = factors.update(
            sites.P,
            sites.total_shifts,
            problem.prior_std is not None,
            rank is None and stage_steps > 3,
        )
        problem.call_counter.add()
        precisions = 1 / variances + sites.P
        posterior_means = (means / variances + sites.total_shifts) / precisions
        change = math.sqrt(np.mean((posterior_means - previous_means) ** 2 * precisions))
        previous_means = posterior_means
        stage_steps += 1
        can_grow = factors.rank == added_rank < max_rank
        k = sites.scale
        parameters = RankingParameters(factors.precision / k, k * sites.home, k * sites.margin, k)
        posterior = RaterPosterior(
            parameters=parameters,
            variances=factors.s_variance + (factors.V**2).sum(axis=1) / cells.shape[0],
            U=factors.U,
            V=factors.V,
            factor_variances=np.einsum("nii->ni", factors.U_cov),
            deviations=factors.deviations,
            cell_variances=1 / precisions,
            deviation_variance=factors.deviation_variance,
            log_losses=compute_log_loss(sites.log_odds),
        )
        yield State(
            factors.s, max(change, 1e-300), stoppable=False, is_best=True, learned=posterior
        )
        if can_grow and stage_steps > 5 and (change < 0.02 or stage_steps > 30):
            count = (
                max_rank
                if rank is not None
                else min(max(MIN_RANK_INCREMENT, added_rank), max_rank - added_rank)
            )
            factors.add_components(count, problem.rng)
            added_rank = added_rank + count
            stage_steps = 0
        elif change <= tol and stage_steps > 5:
            return
