"""A grid posterior over the location and width of a phase transition."""

import math

import numpy as np

from altmin.core.arrays import Array

# The success rate that defines the threshold, and the largest acceptable ratio of count to it.
TARGET_RATE = 0.9
MAX_EXCESS_RATIO = 1.2
# The failure rate at any count, which limits the influence of one unexpected failure.
LAPSE_RATE = 0.003
# The candidate widths of the transition, in log m.
WIDTHS = np.geomspace(0.005, 0.2, 12)
# The spacing of candidate thresholds and the scale of their prior, both in log m.
GRID_STEP = 0.01
PRIOR_SCALE = 0.35


class ThresholdPosterior:
    """The posterior of t and w in ``rate(m) = expit(log(m / t) / w + logit(TARGET_RATE))``.

    The prior on log t is Student's t with 2 degrees of freedom, centred on ``log(guess)``. Its
    heavy tails let a few consecutive failures move the search far.
    """

    def __init__(self, lower_bound: int, guess: float, upper_bound: int) -> None:
        self.lower_bound = lower_bound
        self.upper_bound = upper_bound
        self._points = np.exp(
            np.arange(math.log(0.9 * lower_bound), math.log(2 * upper_bound), GRID_STEP)
        )
        standardized = np.log(self._points / guess) / PRIOR_SCALE
        self._log_weights = np.tile(-1.5 * np.log1p(standardized**2 / 2), (len(WIDTHS), 1))

    def record(self, measurements: int, success: bool) -> None:
        rate = self._compute_success_rate(measurements)
        self._log_weights += np.log(rate if success else 1 - rate)

    def compute_quantile(self, level: float) -> int:
        """Return the posterior quantile of the threshold at `level`, clipped to the bounds."""
        point = self._points[np.searchsorted(np.cumsum(self._compute_weights().sum(0)), level)]
        return min(max(math.ceil(point), self.lower_bound), self.upper_bound)

    def compute_infeasible_probability(self) -> float:
        """Return the posterior probability that the threshold exceeds `upper_bound`."""
        return float(self._compute_weights()[:, self._points > self.upper_bound].sum())

    def select_count(self) -> tuple[int, float]:
        """Return the best count, and the probability that it passes and is near the threshold.

        A count passes if at least 9 of 10 trials succeed, and is near if it is at most
        `MAX_EXCESS_RATIO` times the threshold. The objective is ``P(pass) + P(pass and near)``, so
        too few measurements are penalised more than too many.
        """
        weights = self._compute_weights()
        largest = min(MAX_EXCESS_RATIO * self.compute_quantile(0.9), self.upper_bound)
        counts = np.unique(
            np.geomspace(self.compute_quantile(0.3), largest, 40).round().astype(int)
        )
        # Rounding dominates for small counts, so allow one extra measurement.
        min_counts = np.ceil(self._points)
        allowed = np.maximum(
            MAX_EXCESS_RATIO * self._points, min_counts + (min_counts >= 1 / (MAX_EXCESS_RATIO - 1))
        )
        best = (-1.0, 0, 0.0)
        for count in counts.tolist():
            rate = self._compute_success_rate(count)
            passing = weights * rate**9 * (10 - 9 * rate)
            tight_probability = float(passing[:, count <= allowed].sum())
            best = max(best, (tight_probability + float(passing.sum()), count, tight_probability))
        return best[1:]

    def _compute_weights(self) -> Array:
        weights = np.exp(self._log_weights - self._log_weights.max())
        return weights / weights.sum()

    def _compute_success_rate(self, measurements: int) -> Array:
        logit = np.log(measurements / self._points) / WIDTHS[:, None] + math.log(
            TARGET_RATE / (1 - TARGET_RATE)
        )
        return np.maximum((1 - LAPSE_RATE) * (1 + np.tanh(logit / 2)) / 2, 1e-4)
