"""Families for `ranking`. The error is the relative error of the centred scores."""

import numpy as np
from scipy.special import expit

import altmin
from altmin.metrics import relative_error
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def compute_centered_error(estimate, truth):
    return relative_error(estimate - estimate.mean(), truth - truth.mean())


def draw_scores(rng):
    return rng.normal(0, rng.uniform(0.8, 1.5), gen.draw_size(rng, 20, 40))


def draw_pairs(rng, item_count, pair_count, probabilities=None):
    """Draw (pairs, 2) item indices, and drop the pairs of an item with itself."""
    pairs = rng.choice(item_count, (pair_count, 2), p=probabilities)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def draw_results(rng, scores, pairs):
    """Order each pair as (winner, loser) under the Bradley-Terry model."""
    first_wins = rng.random(len(pairs)) < expit(scores[pairs[:, 0]] - scores[pairs[:, 1]])
    return np.where(first_wins[:, None], pairs, pairs[:, ::-1])


def build_problem(scores, results):
    solve = bind_solver(altmin.ranking, *results.T)
    return Problem(solve, scores[np.unique(results)], compute_centered_error)


@register_family
def make_ladder(rng):
    """Matchmaking: each player meets only the next one or two in order of skill."""
    scores = np.sort(draw_scores(rng))
    first = rng.integers(0, len(scores) - 1, len(scores) * gen.draw_size(rng, 20, 200))
    second = np.minimum(first + rng.integers(1, 3, len(first)), len(scores) - 1)
    return build_problem(scores, draw_results(rng, scores, np.column_stack([first, second])))


@register_family
def make_separate_leagues(rng):
    """Two leagues of different strength, with few matches between them."""
    scores = draw_scores(rng)
    leagues = np.arange(len(scores)) % 2
    scores += rng.uniform(1, 3) * leagues
    pairs = draw_pairs(rng, len(scores), len(scores) * gen.draw_size(rng, 100, 300))
    is_played = leagues[pairs[:, 0]] == leagues[pairs[:, 1]]
    is_played[: gen.draw_size(rng, 4, 30)] = True
    return build_problem(scores, draw_results(rng, scores, pairs[is_played]))


@register_family
def make_popular_items(rng):
    """A public leaderboard, where exposure follows Zipf's law."""
    scores = draw_scores(rng)
    exposure = np.arange(1, len(scores) + 1) ** -rng.uniform(0.7, 1.5)
    pairs = draw_pairs(rng, len(scores), gen.draw_size(rng, 2000, 8000), exposure / exposure.sum())
    return build_problem(scores, draw_results(rng, scores, pairs))


@register_family
def make_duplicated_votes(rng):
    """Each vote is logged 5 to 20 times in a row, so the rows are not independent."""
    scores = draw_scores(rng)
    pairs = draw_pairs(rng, len(scores), len(scores) * gen.draw_size(rng, 10, 30))
    results = draw_results(rng, scores, pairs)
    return build_problem(scores, np.repeat(results, gen.draw_size(rng, 5, 20), axis=0))


@register_family
def make_races(rng):
    """Plackett-Luce finishing orders, each expanded into all of its dependent pairs."""
    scores = draw_scores(rng)
    performances = rng.gumbel(scores, size=(gen.draw_size(rng, 5, 40), len(scores)))
    orders = np.argsort(-performances, axis=1)
    position_pairs = np.column_stack(np.triu_indices(len(scores), 1))
    return build_problem(scores, orders[:, position_pairs].reshape(-1, 2))


@register_family
def make_tiny_round_robin(rng):
    """Four to seven teams that meet once or twice."""
    scores = rng.normal(0, 1.5, gen.draw_size(rng, 4, 7))
    pairs = np.column_stack(np.triu_indices(len(scores), 1)).repeat(gen.draw_size(rng, 1, 2), 0)
    return build_problem(scores, draw_results(rng, scores, pairs))


@register_family
def make_league_seasons(rng):
    """Several seasons of home and away matches, with a home advantage and Rao-Kupper ties."""
    scores = draw_scores(rng)
    fixtures = np.argwhere(~np.eye(len(scores), dtype=bool))
    pairs = np.tile(fixtures, (gen.draw_size(rng, 3, 8), 1))
    margins = rng.logistic(scores[pairs[:, 0]] - scores[pairs[:, 1]] + rng.uniform(0.2, 0.6))
    results = np.where(margins[:, None] > 0, pairs, pairs[:, ::-1])
    is_tie = np.abs(margins) < rng.uniform(0.3, 0.7)
    solve = bind_solver(altmin.ranking, *results.T, ties=is_tie, home=margins > 0)
    return Problem(solve, scores, compute_centered_error)


@register_family
def make_small_races(rng):
    """Heats of 6 to 12 entrants, each expanded into all of its dependent pairs."""
    scores = draw_scores(rng)
    heat_size = gen.draw_size(rng, 6, 12)
    heats = np.argsort(rng.random((gen.draw_size(rng, 40, 120), len(scores))))[:, :heat_size]
    orders = np.take_along_axis(heats, np.argsort(-rng.gumbel(scores[heats])), axis=1)
    position_pairs = np.column_stack(np.triu_indices(heat_size, 1))
    return build_problem(scores, orders[:, position_pairs].reshape(-1, 2))


@register_family
def make_shuffled_duplicates(rng):
    """Each vote is logged 5 to 20 times, in random order."""
    scores = draw_scores(rng)
    pairs = draw_pairs(rng, len(scores), len(scores) * gen.draw_size(rng, 20, 40))
    results = np.repeat(draw_results(rng, scores, pairs), gen.draw_size(rng, 5, 20), axis=0)
    return build_problem(scores, rng.permutation(results))


@register_family
def make_matchup_effects(rng):
    """Each pair has a persistent advantage of its own, so the results are not transitive."""
    scores = draw_scores(rng)
    effects = np.triu(rng.normal(0, rng.uniform(0.5, 1.2), (len(scores),) * 2), 1)
    pairs = draw_pairs(rng, len(scores), len(scores) * 6).repeat(gen.draw_size(rng, 20, 100), 0)
    first, second = pairs.T
    margins = rng.logistic(scores[first] - scores[second] + (effects - effects.T)[first, second])
    return build_problem(scores, np.where(margins[:, None] > 0, pairs, pairs[:, ::-1]))


@register_family
def make_careless_votes(rng):
    """Crowd votes, of which 10% to 30% are coin flips."""
    scores = 1.5 * draw_scores(rng)
    pairs = draw_pairs(rng, len(scores), len(scores) * gen.draw_size(rng, 100, 400))
    is_careless = rng.random((len(pairs), 1)) < rng.uniform(0.1, 0.3)
    return build_problem(scores, np.where(is_careless, pairs, draw_results(rng, scores, pairs)))


@register_family
def make_disconnected_divisions(rng):
    """Two or three divisions by skill, with no match between them."""
    scores = np.sort(draw_scores(rng))
    divisions = np.arange(len(scores)) * gen.draw_size(rng, 2, 3) // len(scores)
    pairs = draw_pairs(rng, len(scores), len(scores) * gen.draw_size(rng, 100, 400))
    pairs = pairs[divisions[pairs[:, 0]] == divisions[pairs[:, 1]]]
    return build_problem(scores, draw_results(rng, scores, pairs))
