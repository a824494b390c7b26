"""Tests of the Bradley-Terry model's assumptions, and the errors that their failure causes."""

import math
from copy import copy
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array
from altmin.solvers.ranking.newton import QuadraticModel
from altmin.solvers.ranking.problem import (
    WinCounts,
    compute_reverse_probability,
)

# Above this row count, each test reads a subset of the rows.
MAX_TESTED_ROWS = 20_000
# A dispersion must be this many standard errors from 1.
MIN_DISPERSION_Z_SCORE = 4.0
# Pairs from complete finishing orders have a dispersion of 1/3. A much lower one means that the
# results are not random at all, as for expected counts.
MIN_ORDER_DISPERSION = 0.15
# With fewer comparisons per pair, overfitting also lowers the dispersion.
MIN_ORDER_REPEATS = 3
# The grids of the fit of ``lapse_rate / 2 + (1 − lapse_rate) * expit(gain * log_odds)``.
LAPSE_RATES = np.array([0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4])
LAPSE_GAINS = np.geomspace(0.9, 3, 25)
# The fit is to binned log-odds, which changes no probability by more than 3 points.
LOG_ODDS_BIN_WIDTH = 0.25
MAX_LOG_ODDS = 12.0
# The log-likelihood gain that a lapse rate needs: a one-sided test at about 1%.
MIN_LAPSE_GAIN = 2.7
# The graph is poorly connected if the variances exceed 1 / diagonal by this factor.
MIN_BOTTLENECK_RATIO = 1.5
# The precision of the alternative prior, relative to the learned one.
WEAK_PRIOR_FRACTION = 0.1


class ModelError(NamedTuple):
    """A squared error in the scores, summed over the items, and a clause on its cause."""

    squared_error: float
    remedy: str


class Dependence(NamedTuple):
    """The number of comparisons that are worth one independent one, and a clause on the cause."""

    design_effect: float = 1.0
    remedy: str = ""


def estimate_dependence(wins: WinCounts, log_odds: Array) -> Dependence:
    """Compare the variance of each pair's total result with the binomial variance.

    Copies and matchup effects raise it. Pairs from one finishing order lower it: the variance that
    their cycles lack is in the scores, since the total over all pairs is fixed.
    """
    item_limit = min(int(np.searchsorted(wins.indptr, MAX_TESTED_ROWS)), wins.size)
    rows = np.flatnonzero(wins.losers[: wins.indptr[item_limit]] < item_limit)
    if not len(rows):
        return Dependence()
    winners = wins.winners[rows]
    losers = wins.losers[rows]
    counts = wins.counts[rows]
    keys = np.minimum(winners, losers) * np.int64(wins.size) + np.maximum(winners, losers)
    pairs = np.unique(keys, return_inverse=True)[1]
    reverse_probabilities = compute_reverse_probability(log_odds[rows])
    gradients = counts * reverse_probabilities
    residuals = np.bincount(pairs, np.where(winners < losers, gradients, -gradients))
    variances = np.bincount(pairs, gradients * (1 - reverse_probabilities))
    if not variances @ variances:
        return Dependence()
    # Pairs with more variance weigh more, which lowers the effective number of pairs.
    tested_count = variances.sum() ** 2 / (variances @ variances)
    pair_count = len(variances) * len(wins.counts) / len(rows)
    dof_fraction = 1 - (wins.size - 1) / pair_count
    if dof_fraction <= 0:
        return Dependence()
    dispersion = float(residuals @ residuals / variances.sum() / dof_fraction)
    # The cube root of a chi-square variable is nearly normal (Wilson and Hilferty, 1931).
    z_score = (dispersion ** (1 / 3) - 1) * math.sqrt(4.5 * tested_count * dof_fraction)
    description = f"the results of a pair have {dispersion:.2g} times the binomial variance"
    if z_score > MIN_DISPERSION_Z_SCORE:
        return Dependence(
            dispersion, f"{description}, as for duplicate rows or matchup effects, so add pairs"
        )
    is_repeated = counts.sum() >= MIN_ORDER_REPEATS * len(variances) and not (counts % 1).any()
    if z_score < -MIN_DISPERSION_Z_SCORE and dispersion > MIN_ORDER_DISPERSION and is_repeated:
        return Dependence(
            1 + (1 - dispersion) * dof_fraction / (1 - dof_fraction),
            f"{description}, as for pairs from the same finishing order, so add contests",
        )
    return Dependence()


def estimate_lapse_error(wins: WinCounts, log_odds: Array, scores: Array) -> ModelError:
    """Test for results that are coin flips, which shrink the scores towards zero."""
    if wins.ties:
        return ModelError(0.0, "")
    rows = slice(None, None, math.ceil(len(log_odds) / MAX_TESTED_ROWS))
    log_odds = log_odds[rows].clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
    bins = np.rint((log_odds + MAX_LOG_ODDS) / LOG_ODDS_BIN_WIDTH).astype(int)
    counts = np.bincount(bins, wins.counts[rows])
    is_used = counts > 0
    centers = np.bincount(bins, wins.counts[rows] * log_odds)[is_used] / counts[is_used]
    probabilities = compute_reverse_probability(-np.outer(LAPSE_GAINS, centers))
    rates = LAPSE_RATES[:, None, None]
    likelihoods = np.log(rates / 2 + (1 - rates) * probabilities) @ counts[is_used]
    if likelihoods.max() - likelihoods[0].max() < MIN_LAPSE_GAIN:
        return ModelError(0.0, "")
    rate_index, gain_index = np.unravel_index(likelihoods.argmax(), likelihoods.shape)
    return ModelError(
        float((LAPSE_GAINS[gain_index] - 1) ** 2 * (scores @ scores)),
        f"about {LAPSE_RATES[rate_index]:.0%} of the results look like coin flips, which shrinks "
        "the scores, so remove careless votes",
    )


def estimate_offset_error(components: Array, prior_std: float) -> ModelError:
    """Return the error if each component's level is as uncertain as one item's score.

    The prior averages over a component's items, but items are often separated by their strength.
    """
    sizes = np.bincount(components)
    return ModelError(
        float(sizes @ (1 - sizes / len(components))) * prior_std**2,
        "comparisons between components would help",
    )


def estimate_bottleneck_error(
    model: QuadraticModel, scores: Array, scaled_variances: Array, scale: float
) -> ModelError:
    """Return how far a weaker prior moves the scores, if the graph is poorly connected.

    The prior is learned mostly from differences between opponents, so it can be too narrow for
    the differences between groups that rarely meet.
    """
    if scaled_variances.sum() < MIN_BOTTLENECK_RATIO * (1 / model.diagonal).sum():
        return ModelError(0.0, "")
    weak_model = copy(model)
    weak_model.precision = WEAK_PRIOR_FRACTION * model.precision
    rhs = np.append((model.precision - weak_model.precision) * scores, [0, 0])
    shift = weak_model.solve(rhs, 0.01)[:-2]
    return ModelError(
        max(float(shift @ shift - scaled_variances.sum() / scale), 0.0),
        "some groups of items rarely meet, so comparisons between them would help",
    )
