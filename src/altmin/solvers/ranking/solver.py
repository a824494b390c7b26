"""The public function `ranking`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, Seed
from altmin.core.assessment import build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import RunOutcome, State
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.result import return_on_interrupt
from altmin.core.validation import get_estimate
from altmin.metrics import relative_error
from altmin.solvers.communities.problem import relabel_by_size
from altmin.solvers.pair_validation import validate_column, validate_numeric_column
from altmin.solvers.ranking.assessment import (
    LogLosses,
    assess_ranking,
    compute_leave_one_out_losses,
    pair_with_baseline,
)
from altmin.solvers.ranking.model_errors import (
    Dependence,
    ModelError,
    estimate_bottleneck_error,
    estimate_dependence,
    estimate_lapse_error,
    estimate_offset_error,
)
from altmin.solvers.ranking.newton import DEFAULT_TOL, QuadraticModel, iterate_newton
from altmin.solvers.ranking.problem import (
    RankingParameters,
    RankingProblem,
    WinCounts,
)
from altmin.solvers.ranking.rater_factors import MAX_RANK, RaterPosterior, iterate_rater_model
from altmin.solvers.ranking.reference_methods import rank_centrality, zermelo
from altmin.solvers.ranking.result import Judges, RankingResult
from altmin.solvers.ranking.validation import ValidatedComparisons, validate_comparisons

type LearnedParameters = RankingParameters | RaterPosterior | None

METHODS: dict[str, Method] = {"rank_centrality": rank_centrality, "zermelo": zermelo}
# `start` is clipped to this distance from its median, so that exp(score) and its ratios are finite.
MAX_START_SCORE = 30.0


class ScorePosterior(NamedTuple):
    """The uncertainty of the scores, and the evidence on the model."""

    parameters: RankingParameters
    variances: Array
    losses: LogLosses
    dependence: Dependence
    model_errors: list[ModelError]


@register_methods(METHODS)
@return_on_interrupt
def ranking(
    winners: Any,
    losers: Any,
    judges: Any = None,
    *,
    ties: Any = None,
    home: Any = None,
    weights: Any = None,
    rank: int | None = None,
    prior_std: float | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> RankingResult:
    """Score items from pairwise comparisons, with standard deviations.

    Parameters
    ----------
    winners, losers
        The ids of the two items in each comparison.
    judges
        The id of the judge of each comparison. Each judge then also gets individual scores.
    ties
        True where a comparison was a tie. The order of its two items is then ignored.
    home
        1 or True where the winner was at home, -1 or False where the loser was, and 0 on neutral
        ground.
    weights
        The number of comparisons that each row represents. It may be fractional.
    rank
        The rank of the per-judge term, from 0. By default it is selected from the data.
    prior_std
        The prior standard deviation of the scores. By default it is learned from the data.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md. `start` and `truth` hold a score for each
        item, and `tol` is the size of the last step, in standard errors.

    Returns
    -------
    RankingResult
        Each item's log-strength and standard deviation, with the verdict.

    Notes
    -----
    Item i beats item j with probability ``expit(s[i] − s[j] + home * venue − margin)`` (Bradley and
    Terry, 1952; Rao and Kupper, 1967), under a normal prior on s.
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback)
    is_reference_method = context.algorithm is not None

    # Validate. Scores are log-odds, so there is nothing to scale.
    _check_options(judges is not None, is_reference_method, rank, prior_std)
    comparisons = validate_comparisons(winners, losers, judges, ties, home, weights)
    item_count = len(comparisons.ids)
    initial_scores = _validate_start(start, item_count)
    context.set_truth(_validate_scores(truth, "truth", item_count))
    wins = comparisons.wins
    if is_reference_method and wins.ties:
        wins = _split_ties(winners, losers, ties, home, weights)

    # Solve.
    with context.open_executor() as pool:
        won, lost = comparisons.wins.sum_by_item(comparisons.wins.counts)
        problem = RankingProblem(
            wins, comparisons.by_rater, pool, context.rng, initial_scores, prior_std
        )
        run = _run_method(context, problem, rank, tol)
        scores = run.state.estimate - run.state.estimate.mean()
        parameters, variances, losses, dependence, model_errors = _evaluate_posterior(
            problem, scores, run.state.learned
        )

    # Assess.
    components = _label_components(wins)
    model_errors.append(estimate_offset_error(components, prior_std or parameters.prior_std))
    assessment = assess_ranking(scores, variances, losses, components, dependence, model_errors)

    # Build the result.
    return RankingResult(
        estimate=scores,
        ids=comparisons.ids,
        std=np.sqrt(variances),
        wins=(won - comparisons.ties).clip(0),
        losses=(lost - comparisons.ties).clip(0),
        ties=comparisons.ties,
        components=components,
        prior_std=prior_std or parameters.prior_std,
        home_advantage=None if wins.venues is None else parameters.home / parameters.scale,
        tie_margin=parameters.margin / parameters.scale if wins.ties else None,
        log_loss=losses.model,
        baseline_log_loss=losses.baseline,
        judges=_build_judges(comparisons, run.state.learned),
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def _run_method(
    context: SolveContext, problem: RankingProblem, rank: int | None, tol: float | None
) -> RunOutcome[Array, LearnedParameters]:
    """Run the selected method. The default methods apply `tol` themselves."""
    run_fit = partial(
        context.run_fit, problem=problem, dtype=float, label="Ranking", compute_error=relative_error
    )
    if context.algorithm:
        return run_fit(context.algorithm(problem, rank), tol=tol)
    tol = DEFAULT_TOL if tol is None else tol
    algorithm: Method = iterate_rater_model if problem.by_rater else iterate_newton
    run = run_fit(algorithm(problem, rank, tol=tol), tol=0)
    return replace(run, converged=run.converged and run.state.residual <= tol)


def _evaluate_posterior(
    problem: RankingProblem, scores: Array, learned: LearnedParameters
) -> ScorePosterior:
    """Compute the variances and leave-one-out losses of `scores`, and test the model."""
    if isinstance(learned, RaterPosterior):
        assert problem.by_rater is not None
        losses = pair_with_baseline(
            problem.by_rater.wins, slice(None), learned.log_losses, learned.parameters
        )
        return ScorePosterior(learned.parameters, learned.variances, losses, Dependence(), [])
    parameters = learned or RankingParameters((problem.prior_std or scores.std() or 1.0) ** -2)
    scaled_scores = parameters.scale * scores
    log_odds = problem.wins.compute_log_odds(scaled_scores, parameters.home, parameters.margin)
    dependence = estimate_dependence(problem.wins, log_odds)
    wins = problem.wins.divide_counts(dependence.design_effect)
    model = QuadraticModel(wins, scaled_scores, parameters)
    scaled_variances = model.compute_variances(problem)
    losses = compute_leave_one_out_losses(wins, scaled_scores, scaled_variances, parameters)
    model_errors = [
        estimate_lapse_error(wins, log_odds, scores),
        estimate_bottleneck_error(model, scores, scaled_variances, parameters.scale),
    ]
    variances = scaled_variances / parameters.scale
    return ScorePosterior(parameters, variances, losses, dependence, model_errors)


def _check_options(
    has_judges: bool, is_reference_method: bool, rank: object, prior_std: object
) -> None:
    if has_judges and is_reference_method:
        raise InputError("judges is supported only by the default method, method='auto'.")
    if rank is not None and not has_judges:
        raise InputError("rank applies to the per-judge scores, so it needs judges.")
    if rank is not None and not (isinstance(rank, Integral) and 0 <= int(rank) <= MAX_RANK):
        raise InputError(f"rank must be an integer from 0 to {MAX_RANK}, not {rank!r}.")
    if prior_std is not None and not (
        isinstance(prior_std, Real) and 1e-3 <= float(prior_std) <= 1e3
    ):
        raise InputError(f"prior_std must be from 0.001 to 1000, not {prior_std!r}.")


def _validate_start(start: Any, size: int) -> Array | None:
    """Return the clipped and centred `start`, or None, the default start, if it is constant."""
    if (scores := _validate_scores(start, "start", size)) is None or not np.ptp(scores):
        return None
    scores = (scores - np.median(scores)).clip(-MAX_START_SCORE, MAX_START_SCORE)
    return scores - scores.mean()


def _validate_scores(value: Any, name: str, size: int) -> Array | None:
    if value is None:
        return None
    scores = validate_column(get_estimate(value), name)
    if len(scores) != size:
        raise InputError(f"{name} has {len(scores):,} scores, but there are {size:,} items.")
    scores = validate_numeric_column(scores, name, size)
    return scores - scores.mean()


def _split_ties(winners: Any, losers: Any, ties: Any, home: Any, weights: Any) -> WinCounts:
    """Count each tie as half a win in each direction, for methods that do not model ties."""
    tie_weights = np.where(np.asarray(ties, bool), 0.5, 1.0) * np.asarray(
        1 if weights is None else weights
    )
    return replace(
        validate_comparisons(winners, losers, None, ties, home, tie_weights).wins, ties=0.0
    )


def _label_components(wins: WinCounts) -> Array:
    # Skip the graph search if every item is within two comparisons of item 0.
    reached = np.arange(wins.size) == 0
    for _ in range(2):
        reached = reached + sum(wins.sum_over_opponents(wins.counts, reached)) > 0
    if reached.all():
        return np.zeros(wins.size, int)
    win_matrix = wins.build_matrix(wins.counts)
    return relabel_by_size(sp.csgraph.connected_components(win_matrix, directed=False)[1])


def _build_judges(comparisons: ValidatedComparisons, posterior: LearnedParameters) -> Judges | None:
    ids = comparisons.judge_ids
    if ids is None or comparisons.by_rater is None:
        return None
    assert isinstance(posterior, RaterPosterior)
    cells = comparisons.by_rater.cells
    deviations, variances = (
        sp.csr_array((values, cells.indices, cells.indptr), shape=cells.shape)
        for values in (posterior.deviations, posterior.cell_variances)
    )
    deviation_std = math.sqrt(posterior.deviation_variance)
    return Judges(
        ids,
        LowRank(posterior.U, posterior.V),
        deviations,
        deviation_std,
        variances,
        posterior.factor_variances,
    )
