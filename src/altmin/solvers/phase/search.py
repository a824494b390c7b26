"""The search on one block of signals, which ends at an exact fit or when attempts agree."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from altmin.core.arrays import Array
from altmin.solvers.phase.local_optimization import LINEAR_REGIME_RMS, Candidate, Optimization
from altmin.solvers.phase.magnitudes import TINY
from altmin.solvers.phase.problem import PhaseProblem
from altmin.solvers.phase.residual_effects import MIN_CORRELATION, measure_row_correlation

type Attempt = Callable[[PhaseProblem], Optimization]

# With at least MIN_CONCLUSIVE_DOF residual degrees of freedom and a well-mixing operator,
# spurious minima have a held-out residual far above MAX_CONCLUSIVE_RMS.
MAX_CONCLUSIVE_RMS = 0.1
MIN_CONCLUSIVE_DOF = 60
# Residuals with a higher kurtosis may come from a localised error and not from noise.
MAX_NOISE_KURTOSIS = 6.0
# The number of agreeing attempts that confirms a candidate, and the count for a conclusive one.
MIN_VOTES = 2
CONCLUSIVE_VOTES = 3
# Divides the log-likelihood ratio of two minima. Each fits the phases of its small measurements to
# the noise, which makes the difference of their losses vary more than a χ² statistic does.
LIKELIHOOD_TEMPERATURE = 3.0


class BlockSearch:
    """The best candidate so far for each signal of `problem`, and the evidence for it."""

    def __init__(self, problem: PhaseProblem) -> None:
        self.problem = problem
        data = problem.data
        self.x = np.zeros((len(data), problem.operator.shape[1]), problem.operator.dtype)
        self.residual_rms = data.compute_row_rms(data.y)
        self.holdout_rms = np.where(self.residual_rms > 0, np.inf, 0)
        self.votes = np.where(self.residual_rms > 0, 0, CONCLUSIVE_VOTES)
        """The number of attempts that reached `x`."""
        self.agreement_distance = np.zeros(len(data))
        """The relative distance between the attempts that agreed."""
        self.has_alternative = np.zeros(len(data), bool)
        """Whether two different signals reproduced the measurements."""
        self.alternative_distance = np.zeros(len(data))
        """The largest relative distance to another minimum, times the root of its probability."""
        self.reported = Candidate(self.x.copy(), self.residual_rms.copy())
        """The iterate that the driver sees."""

    def run_attempts(
        self, attempts: Iterable[Attempt], is_noiseless: bool = False
    ) -> Iterator[Candidate]:
        """Yield the best candidates, until all rows are confirmed or `attempts` is exhausted."""
        minima = []
        for attempt in attempts:
            required_votes = self._count_required_votes(is_noiseless)
            rows = np.flatnonzero((self.votes < required_votes) & ~self.has_alternative)
            if not len(rows):
                break
            subproblem = self.problem[rows]
            candidate = yield from self.report_progress(rows, attempt(subproblem))
            self._record_attempt(rows, subproblem, candidate)
            minima.append((rows, Candidate(candidate.x, candidate.residual_rms)))
        if len(minima) > 1 and not (self.problem.is_fourier or self.problem.sparsity):
            self._weigh_minima(minima)

    def report_progress(self, rows: Array, optimization: Optimization) -> Optimization:
        """Run `optimization` on `rows`, yielding the best candidate of every row of the block."""
        while True:
            try:
                candidate = next(optimization)
            except StopIteration as stop:
                return stop.value
            x = self.reported.x.copy()
            residual_rms = self.reported.residual_rms.copy()
            # A first attempt is always reported; a later one only once it halves the residual.
            is_better = candidate.residual_rms < self.residual_rms[rows] / 2
            is_better |= self.votes[rows] == 0
            x[rows[is_better]] = candidate.x[is_better]
            residual_rms[rows[is_better]] = candidate.residual_rms[is_better]
            self.reported = Candidate(x, residual_rms)
            yield self.reported

    def _weigh_minima(self, minima: list[tuple[Array, Candidate]]) -> None:
        """Set `alternative_distance` from each attempt's rows and final candidate."""
        problem = self.problem
        parameter_count = problem.operator.count_parameters(self.x.shape[1])
        residual_dof = np.maximum(problem.data.valid_counts - parameter_count, 1)
        for rows, candidate in minima:
            variance_ratio = (candidate.residual_rms / (self.residual_rms[rows] + TINY)) ** 2
            excess = residual_dof[rows] * np.maximum(variance_ratio - 1, 0)
            likelihood_ratio = np.exp(-excess / (2 * LIKELIHOOD_TEMPERATURE))
            distance = problem.compute_distances(candidate.x, self.x[rows])
            distance *= np.sqrt(likelihood_ratio / (1 + likelihood_ratio))
            self.alternative_distance[rows] = np.fmax(self.alternative_distance[rows], distance)
        self.alternative_distance *= self.residual_rms > problem.precision

    def _count_required_votes(self, is_noiseless: bool) -> Array:
        if self.problem.is_fourier:
            # No number of votes confirms an inexact fit to noiseless data.
            is_inexact = self.residual_rms > LINEAR_REGIME_RMS / 100
            return np.where(is_noiseless & is_inexact, np.inf, MIN_VOTES)
        # Require an extra vote where two attempts could reach the same spurious minimum.
        A = self.problem.operator
        is_undersampled = self.problem.data.valid_counts < 1.7 * A.count_parameters(A.shape[1])
        has_high_residual = self.holdout_rms > 2 * MAX_CONCLUSIVE_RMS
        return MIN_VOTES + ((is_undersampled & has_high_residual) | A.is_local)

    def _record_attempt(self, rows: Array, subproblem: PhaseProblem, candidate: Candidate) -> None:
        new_rms = subproblem.estimate_holdout_residual(candidate.residual_rms, candidate.x)
        old_rms = self.holdout_rms[rows]
        is_better = ~(new_rms >= old_rms) & np.isfinite(new_rms)
        agrees = np.zeros(len(rows), bool)
        if self.votes[rows].any():
            distance = self._compute_distances(candidate, self.x[rows])
            agrees = self._is_same_minimum(distance, new_rms, old_rms) & (self.votes[rows] > 0)
            self.agreement_distance[rows] = np.where(
                agrees, distance, self.agreement_distance[rows] * ~is_better
            )
            larger_rms = np.maximum(candidate.residual_rms, self.residual_rms[rows])
            self.has_alternative[rows] = (larger_rms <= subproblem.precision) & (distance > 0.01)
        votes = np.where(agrees, self.votes[rows] + 1, np.where(is_better, 1, self.votes[rows]))
        is_conclusive = is_better & _is_conclusive(subproblem, candidate, new_rms)
        self.votes[rows] = np.where(is_conclusive, CONCLUSIVE_VOTES, votes)
        improved_rows = rows[is_better]
        self.x[improved_rows] = candidate.x[is_better]
        self.residual_rms[improved_rows] = candidate.residual_rms[is_better]
        self.holdout_rms[improved_rows] = new_rms[is_better]
        self.reported = Candidate(self.x.copy(), self.residual_rms.copy())

    def _compute_distances(self, candidate: Candidate, best_x: Array) -> Array:
        if self.problem.is_fourier:
            return self.problem.compute_distances(candidate.x, best_x)
        return self.problem.compute_distances(candidate.z, self.problem.operator.forward(best_x))

    def _is_same_minimum(self, distance: Array, new_rms: Array, old_rms: Array) -> Array:
        lower = np.minimum(new_rms, old_rms)
        upper = np.maximum(new_rms, old_rms)
        if self.problem.is_fourier:
            # The problem is ill-conditioned: the error grows as the square root of the residual.
            is_similar = upper < 1.5 * lower + LINEAR_REGIME_RMS / 100
            return is_similar & (distance < np.minimum(3 * np.sqrt(lower) + 1e-7, 0.25))
        return (distance < np.minimum(lower, 0.3)) & (upper < 1.3 * lower)


def _is_conclusive(problem: PhaseProblem, candidate: Candidate, holdout_rms: Array) -> Array:
    """Return a mask of the rows of `candidate` that need no confirming attempt."""
    A = problem.operator
    data = problem.data
    is_exact = candidate.residual_rms <= problem.precision
    if problem.is_fourier:
        return np.zeros(len(is_exact), bool)
    if is_exact.all() or A.is_local or A.row_balancing:
        return is_exact
    residual_dof = data.valid_counts - A.count_parameters(np.count_nonzero(candidate.x, axis=1))
    residual = (np.abs(candidate.z) - data.y) / np.maximum(candidate.residual_rms, TINY)[:, None]
    if data.intensities is not None:
        # The square root amplifies the noise of small intensities.
        residual *= data.y > 0.4
    fourth_moment = data.compute_row_rms(residual**2) ** 2
    is_noise_like = fourth_moment < MAX_NOISE_KURTOSIS * data.compute_row_rms(residual) ** 4
    is_noise_like &= not measure_row_correlation(data, residual).exceeds(MIN_CORRELATION)
    is_oversampled = (residual_dof >= MIN_CONCLUSIVE_DOF) & (residual_dof >= data.valid_counts / 5)
    is_accurate = (holdout_rms < MAX_CONCLUSIVE_RMS) & candidate.converged
    return is_exact | (is_noise_like & is_oversampled & is_accurate)
