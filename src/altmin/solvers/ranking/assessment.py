"""Assess scores by their leave-one-out log-loss, against a baseline of equal scores."""

import math
from typing import NamedTuple

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.assessment import Assessment, BaselineCheck
from altmin.core.holdout import beats_baseline
from altmin.core.result import Verdict
from altmin.solvers.ranking.model_errors import Dependence, ModelError
from altmin.solvers.ranking.newton import compute_log_loss, iterate_newton
from altmin.solvers.ranking.problem import (
    RankingParameters,
    RankingProblem,
    WinCounts,
    compute_moderation,
    compute_reverse_probability,
)

# The reason names a model error that exceeds this fraction of the posterior variance.
MIN_CAUSE_FRACTION = 0.25
# Above this row count, the log-loss is measured on evenly spaced rows.
MAX_EVALUATED_ROWS = 100_000


class LogLosses(NamedTuple):
    """The log-loss of the model and of equal scores, on rows with these `counts`."""

    model_losses: Array
    baseline_losses: Array
    counts: Array

    @property
    def model(self) -> float:
        """The model's mean log-loss per comparison."""
        return float(np.average(self.model_losses, weights=self.counts))

    @property
    def baseline(self) -> float:
        """The mean log-loss per comparison of equal scores."""
        return float(np.average(self.baseline_losses, weights=self.counts))


def compute_leave_one_out_losses(
    wins: WinCounts, scores: Array, variances: Array, parameters: RankingParameters
) -> LogLosses:
    """Approximate leave-one-out losses by one Newton step per row (Rad and Maleki, 2020)."""
    rows = slice(None, None, math.ceil(len(wins.counts) / MAX_EVALUATED_ROWS))
    winners = wins.winners[rows]
    losers = wins.losers[rows]
    counts = wins.counts[rows]
    offset = -parameters.margin + (
        0 if wins.venues is None else parameters.home * wins.venues[rows]
    )
    log_odds = scores[winners] - scores[losers] + offset
    # Centred scores are negatively correlated, which adds the factor n / (n − 1).
    log_odds_variances = (variances[winners] + variances[losers]) * wins.size / (wins.size - 1)
    reverse_probabilities = compute_reverse_probability(log_odds)
    gradients = reverse_probabilities * counts.clip(max=1)
    log_odds_variances /= np.maximum(
        1 - gradients * (1 - reverse_probabilities) * log_odds_variances, 0.1
    )
    log_odds = (
        (log_odds - log_odds_variances * gradients - offset)
        * compute_moderation(log_odds_variances / parameters.scale)
        / parameters.scale
    )
    log_odds += offset
    return pair_with_baseline(wins, rows, compute_log_loss(log_odds), parameters)


def pair_with_baseline(
    wins: WinCounts, rows: slice, log_losses: Array, parameters: RankingParameters
) -> LogLosses:
    """Pair the `log_losses` of `rows` with those of equal scores, with fitted home and margin."""
    counts = wins.counts[rows] * (wins.counts.sum() / wins.counts[rows].sum())
    if wins.venues is None and not wins.ties:
        return LogLosses(log_losses, np.full(len(counts), math.log(2)), counts)
    venues = np.ones(len(wins.counts), int) if wins.venues is None else wins.venues.astype(int) + 1
    by_venue = np.bincount(venues, wins.counts, 3)
    equal_scores = WinCounts(
        np.array([0, 3]), np.zeros(3, int), np.arange(-1.0, 2), by_venue, wins.ties
    )
    *_, final_state = iterate_newton(
        RankingProblem(equal_scores, None, ThreadExecutor(1), np.random.default_rng(0))
    )
    baseline_losses = compute_log_loss(
        equal_scores.compute_log_odds(
            np.zeros(1), final_state.learned.home, final_state.learned.margin
        )
    )

    def include_tie_term(row_losses: Array, margin: float) -> Array:
        """Spread the ties' term evenly over the rows, and convert to a loss per comparison."""
        tie_term = wins.ties and wins.ties * (2 * margin + math.log(-math.expm1(-2 * margin)))
        return (row_losses * by_venue.sum() - tie_term) / (by_venue.sum() - wins.ties)

    return LogLosses(
        include_tie_term(log_losses, parameters.margin),
        include_tie_term(baseline_losses[venues[rows]], final_state.learned.margin),
        counts * (1 - wins.ties / by_venue.sum()),
    )


def assess_ranking(
    scores: Array,
    variances: Array,
    losses: LogLosses,
    components: Array,
    dependence: Dependence,
    model_errors: list[ModelError],
) -> Assessment[None]:
    """Build the assessment of `scores`, whose `variances` already allow for `dependence`."""
    squared_error = variances.sum() + sum(error.squared_error for error in model_errors)
    error = math.sqrt(squared_error / (scores @ scores + squared_error))
    causes = [dependence.remedy] if dependence.remedy else []
    causes += [
        model_error.remedy
        for model_error in model_errors
        if model_error.squared_error > MIN_CAUSE_FRACTION * variances.sum()
    ]
    component_note = ""
    if (component_count := int(components.max()) + 1) > 1:
        component_note = (
            f"; the items form {component_count:,} connected components (the largest has "
            f"{np.sum(components == 0):,} of {len(components):,}), so compare scores only "
            "within a component"
        )
    comparison = f"log-loss {losses.model:.3f} against {losses.baseline:.3f}"
    notes = component_note + "".join(f"; {cause}" for cause in causes)
    baseline = BaselineCheck(
        beats_baseline(losses.model_losses, losses.baseline_losses, counts=losses.counts),
        "The scores predict held-out comparisons hardly better than equal scores do "
        f"({comparison}): the items have similar strengths, or more comparisons are needed{notes}.",
    )
    summary = f"scores predict held-out comparisons better than equal scores do ({comparison})"
    return Assessment(
        Verdict.APPROXIMATE,
        f"The {summary}{notes}.",
        error,
        noise_level=math.pi / math.sqrt(3),  # That of the logistic distribution.
        baseline=baseline,
        remedy=f"the {summary}, but need more comparisons per item{notes}",
    )
