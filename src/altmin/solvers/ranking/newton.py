"""The default ranking method: Newton's method with an empirical Bayes prior.

With z = s[winner] − s[loser] + home * venue − margin for each row, it minimises::

    Σ counts * log(1 + exp(−z)) + precision * ‖s‖² / 2 + global terms in (home, margin)

Each step solves ``H step = −gradient`` by preconditioned conjugate gradients, backtracks if the
step is long, and updates `precision` by the evidence fixed point (MacKay, 1992).

With few comparisons per item, the posterior mode is closer to zero than the posterior mean, and
would overestimate `precision`. The likelihood is therefore averaged over the typical uncertainty of
z. That equals finding the mode of the scores multiplied by `RankingParameters.scale`, so the
functions here use scaled scores.
"""

import math
from collections.abc import Iterator

import numpy as np
import scipy

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.solvers.ranking.problem import (
    RankingParameters,
    RankingProblem,
    WinCounts,
    compute_moderation,
    compute_reverse_probability,
)

# The step size, in standard errors, at which the iteration has converged.
DEFAULT_TOL = 2e-3
# Limits on the Newton steps, and on the CG iterations within each.
MAX_STEPS = 200
MAX_CG_STEPS = 500
# Variances are exact up to this item count, and are sampled above it.
MAX_DENSE_ITEMS = 1500
# This many posterior samples give each standard deviation to about 15%.
VARIANCE_SAMPLE_COUNT = 16


class QuadraticModel:
    """The gradient and Hessian of the objective in (scores, home, margin) at one point.

    The Hessian is ``[[D − C − Cᵀ, Bᵀ], [B, G]]``, where D is `diagonal`, C is `couplings`, B is
    `cross_hessian` and G is `global_hessian`.
    """

    def __init__(self, wins: WinCounts, scores: Array, parameters: RankingParameters) -> None:
        self.wins = wins
        self.precision = parameters.precision
        curvatures = compute_reverse_probability(
            wins.compute_log_odds(scores, parameters.home, parameters.margin)
        )
        gradients = wins.counts * curvatures
        np.subtract(1, curvatures, out=curvatures)
        curvatures *= gradients
        self.couplings = wins.build_matrix(curvatures)
        self.couplings_transposed = self.couplings.T
        won, lost = wins.sum_by_item(curvatures)
        self.information = won + lost
        self.score_rhs = np.subtract(*wins.sum_by_item(gradients))
        _, self.global_gradient, diagonal = wins.compute_global_terms(
            parameters.home, parameters.margin
        )
        self.cross_hessian = np.zeros((2, wins.size))
        self.global_hessian = np.diag(diagonal)
        if wins.venues is not None:
            venue_curvatures = curvatures * wins.venues
            self.global_gradient[0] -= gradients @ wins.venues
            self.cross_hessian[0] = np.subtract(*wins.sum_by_item(venue_curvatures))
            self.global_hessian[0, 0] += venue_curvatures @ wins.venues
            mixed_derivative = -venue_curvatures.sum() * bool(wins.ties)
            self.global_hessian[0, 1] = self.global_hessian[1, 0] = mixed_derivative
        if wins.ties:
            self.global_gradient[1] += gradients.sum()
            self.cross_hessian[1] = lost - won
            self.global_hessian[1, 1] += won.sum()

    @property
    def diagonal(self) -> Array:
        return self.information + self.precision

    def apply_couplings(self, x: Array) -> Array:
        """Return ``(C + Cᵀ) x``."""
        return self.couplings @ x + self.couplings_transposed @ x

    def solve(self, rhs: Array, tol: float) -> Array:
        """Solve ``H x = rhs`` to relative tolerance `tol`. ``rhs[:-2]`` must sum to zero."""
        diagonal = self.diagonal
        preconditioner = np.concatenate([diagonal, self.global_hessian.diagonal()])
        # Only the prior constrains the mean score, so H is ill-conditioned in that direction. A
        # rank-one penalty on the mean corrects that without changing the solution.
        mean_penalty = diagonal.mean()

        def apply_hessian(x: Array) -> Array:
            scores = x[:-2]
            global_part = x[-2:]
            product = (
                diagonal * scores - self.apply_couplings(scores) + mean_penalty * scores.mean()
            )
            return np.append(
                product + global_part @ self.cross_hessian,
                self.cross_hessian @ scores + self.global_hessian @ global_part,
            )

        return solve_cg(
            apply_hessian,
            rhs,
            tol=tol,
            max_iter=MAX_CG_STEPS,
            precondition=lambda r: r / preconditioner,
        )

    def count_effective_parameters(self) -> float:
        """Estimate ``Σ (1 − precision * variance)``: the number of well-determined scores."""
        size = self.wins.size
        won, lost = self.wins.sum_over_opponents(self.couplings.data**2, 1 / self.diagonal)
        marginal_precisions = np.maximum(self.diagonal - won - lost, self.precision)
        return float((1 - self.precision / marginal_precisions).sum() * (size - 1) / size)

    def compute_scale(self) -> float:
        """Solve ``κ = compute_moderation(v / κ)`` for the typical variance v of z under H."""
        effective_count = (self.information / self.diagonal).sum() * (1 - 1 / self.wins.size)
        half_variance = np.pi / 8 * effective_count / (self.information.sum() + self.precision)
        return max(math.hypot(1, half_variance) - float(half_variance), 0.5)

    def compute_variances(self, problem: RankingProblem) -> Array:
        """Return the posterior variance of each centred score."""
        if self.wins.size <= MAX_DENSE_ITEMS:
            return self._compute_exact_variances()
        return self._sample_variances(problem)

    def _compute_exact_variances(self) -> Array:
        """Return the diagonal of the inverse of the Schur complement ``D − C − Cᵀ − Bᵀ G⁻¹ B``."""
        size = self.wins.size
        diagonal = self.diagonal
        whitened_cross = np.linalg.solve(
            np.linalg.cholesky(self.global_hessian), self.cross_hessian
        )
        couplings = self.couplings.toarray()
        mean_penalty = diagonal.mean()
        hessian = mean_penalty / size - couplings
        hessian -= couplings.T
        hessian.flat[:: size + 1] += diagonal
        hessian = scipy.linalg.blas.dsyrk(
            -1, whitened_cross.T, 1, hessian.T, lower=1, overwrite_c=1
        )
        factor = scipy.linalg.cholesky(hessian, True, overwrite_a=True, check_finite=False)
        inverse = scipy.linalg.lapack.dtrtri(factor, lower=1, overwrite_c=1)[0]
        mean_variance = 1 / (size * (mean_penalty + self.precision))
        return np.einsum("ij,ij->j", inverse, inverse) - mean_variance

    def _sample_variances(self, problem: RankingProblem) -> Array:
        """Estimate the variances from posterior samples (Sidén and others, 2018).

        Only the off-diagonal contribution is sampled (Rao-Blackwellisation).
        """
        size = self.wins.size
        diagonal = self.diagonal
        roots = np.sqrt(self.couplings.data)

        def sample_variance(rng: np.random.Generator) -> Array:
            signs = 2 * rng.integers(2, size=len(roots), dtype=np.int8) - 1
            noise = np.subtract(*self.wins.sum_by_item(roots * signs))
            noise += math.sqrt(self.precision) * rng.standard_normal(size)
            sample = self.solve(np.append(noise - noise.mean(), [0, 0]), 0.02)[:-2]
            return (self.apply_couplings(sample) / diagonal) ** 2

        samples = problem.pool.map(sample_variance, problem.rng.spawn(VARIANCE_SAMPLE_COUNT))
        return 1 / diagonal + np.mean(samples, axis=0)


def iterate_newton(
    problem: RankingProblem, rank: int | None = None, *, tol: float = DEFAULT_TOL
) -> Iterator[State[Array, RankingParameters]]:
    """Yield the scores after each Newton step. The residual is the step in standard errors."""
    wins = problem.wins
    scores, parameters = _initialize_scores(problem)
    for _ in range(MAX_STEPS):
        model = QuadraticModel(wins, scores, parameters)
        problem.call_counter.add()
        rhs = np.append(model.score_rhs - parameters.precision * scores, -model.global_gradient)
        step = model.solve(rhs, 0.01)
        step_size = math.sqrt(max(float(step @ rhs), 0) / wins.size)
        scores, parameters = _search_line(wins, scores, parameters, step)
        scale = model.compute_scale()
        if problem.prior_std:
            precision = problem.prior_std**-2 / scale
        else:
            # Evidence fixed point (MacKay, 1992), regularised by one pseudo-score of size 1.
            precision = (
                scale * (model.count_effective_parameters() + 1) / float(scores @ scores + scale**2)
            )
        prior_shift = (precision - parameters.precision) * scores
        step_size = max(
            math.hypot(step_size, math.sqrt(np.mean(prior_shift**2 / model.diagonal))), 1e-300
        )
        parameters = RankingParameters(precision, parameters.home, parameters.margin, scale)
        yield State(scores / scale, step_size, stoppable=False, is_best=True, learned=parameters)
        if step_size <= tol:
            return


def _initialize_scores(problem: RankingProblem) -> tuple[Array, RankingParameters]:
    """Return `problem.start` or each item's smoothed win log-odds, with initial parameters."""
    wins = problem.wins
    won, lost = wins.sum_by_item(wins.counts)
    if (scores := problem.start) is None:
        # Averaging over opponents shrinks the empirical log-odds, so undo that moderation.
        scores = np.log((won + 1) / (lost + 1))
        scores /= compute_moderation(np.minimum(1.4 * scores.var(), 4))
    tie_fraction = wins.ties / (won.sum() - wins.ties + 1)
    precision = (problem.prior_std or 1.0) ** -2
    return scores - scores.mean(), RankingParameters(precision, margin=2 * math.atanh(tie_fraction))


def _search_line(
    wins: WinCounts, scores: Array, parameters: RankingParameters, step: Array
) -> tuple[Array, RankingParameters]:
    """Return the point after `step`, halved until it is short or decreases the objective."""

    def compute_objective(scores: Array, trial: RankingParameters) -> float:
        data_loss = wins.counts @ compute_log_loss(
            wins.compute_log_odds(scores, trial.home, trial.margin)
        )
        return (
            data_loss
            + trial.precision * (scores @ scores) / 2
            + wins.compute_global_terms(trial.home, trial.margin)[0]
        )

    max_log_odds_change = np.ptp(step[:-2]) + np.abs(step[-2:]).sum()
    step_length = min(1.0, 0.5 * parameters.margin / -step[-1]) if step[-1] < 0 else 1.0
    initial_loss = None
    while True:
        home, margin = (
            np.array([parameters.home, parameters.margin]) + step_length * step[-2:]
        ).tolist()
        point = (
            scores + step_length * step[:-2],
            RankingParameters(parameters.precision, home, margin),
        )
        # The curvature changes by at most a factor e per unit of log-odds, so a short step needs no
        # evaluation of the objective.
        if not step_length * max_log_odds_change > 1.5:
            return point
        if initial_loss is None:
            initial_loss = compute_objective(scores, parameters)
        if compute_objective(*point) < initial_loss:
            return point
        step_length /= 2


def compute_log_loss(log_odds: Array) -> Array:
    """Return ``−log(expit(log_odds))`` without overflow."""
    return np.log1p(np.exp(-np.abs(log_odds))) - np.minimum(log_odds, 0)
