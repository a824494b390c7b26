"""Selection of the default algorithm, and the main fit, pilot fits and refits of a completion."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from altmin.core.context import Method, SolveContext, needs_rank
from altmin.core.driver import RunOutcome, State
from altmin.core.lowrank import LowRank
from altmin.core.residuals import measure_heavy_tails
from altmin.core.result import get_working_precision
from altmin.metrics import relative_error
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.belief_propagation import (
    STAGE_TOLERANCE,
    PropagationState,
    RankSearchState,
    find_identifiable_rank,
    iterate_belief_propagation,
    iterate_sweeps,
)
from altmin.solvers.completion.factor_analysis import (
    EM_TOLERANCE,
    is_noiseless,
    iterate_factor_analysis,
)
from altmin.solvers.completion.noise_model import iterate_reweighting
from altmin.solvers.completion.normal_equations import MAX_DENSE_COST, estimate_dense_cost
from altmin.solvers.completion.outlier_screening import MAX_ROUND_ITERATIONS, screen_outliers
from altmin.solvers.completion.posterior import Posterior, PosteriorState
from altmin.solvers.completion.priors import (
    MAX_TABLE_CELLS,
    MAX_TABLE_COLUMNS,
    ModelStructure,
    approximate_posterior,
    initialize_posterior,
)
from altmin.solvers.completion.problem import MAX_SMALL_ENTRIES, CompletionScaling
from altmin.solvers.completion.smooth_tables import (
    fit_smooth_table,
    switch_to_smooth_fit,
)
from altmin.solvers.completion.stationary_increments import (
    fit_stationary_increments,
    is_random_walk,
)
from altmin.solvers.completion.variable_projection import search_minima, variable_projection
from altmin.solvers.completion.variational_bayes import (
    RankStage,
    iterate_variational_bayes,
    run_sweep,
)
from altmin.solvers.lowrank_methods.protocol import run_restartable

# Belief propagation stores a message for each entry, and is never used for more entries than this.
MAX_PROPAGATION_ENTRIES = 12_000_000
# Entries per row or column, ``entries / (rows + columns)``. Below the first value, only belief
# propagation finds every component. Above the second, variational Bayes is as accurate.
LOW_DEGREE = 12
HIGH_DEGREE = 60
# A noise variance below this fraction of the initial one indicates exact data, which single
# precision cannot fit.
NOISELESS_FRACTION = 1e-8
# The variational sweeps, and CG steps per sweep, that remove the influence of held-out entries.
REFIT_SWEEPS = 4
REFIT_CG_STEPS = 2
# Above this `Connectivity.singular_value`, as for bands, a structured pattern has local minima.
POOR_CONNECTIVITY = 0.6
# The EM steps of factor analysis converge slowly if the observed fraction of the cells is lower.
MIN_DENSITY = 0.6
# The limit on the E-step's sum over rows of (missing values)³, about 0.1 s.
MAX_IMPUTATION_COST = 3e8
# Belief propagation may have stalled if more than this fraction of its error variance is not noise.
STALLED_VARIANCE_FRACTION = 0.6
# The `measure_heavy_tails` size from which the noise model is learned. Noise levels that vary by
# row or column with a coefficient of variation c in the variance give a size of c².
MIN_EXCESS_KURTOSIS = 0.5

type Refit = Callable[[SampledMatrix], Posterior]


def iterate_default_method(
    entries: SampledMatrix,
    structure: ModelStructure,
    rank: int | None,
    restore_resume_state: Callable[[], RankStage | RankSearchState | None] = lambda: None,
) -> Iterator[PosteriorState]:
    """Run factor analysis, variational Bayes and belief propagation, each where it applies.

    `restore_resume_state` returns the `State.resume` of a checkpoint, or None.
    """
    if structure.uses_factor_analysis:
        table_posterior = yield from iterate_factor_analysis(entries.gather())
        if not is_noiseless(table_posterior):
            return
    posterior = initialize_posterior(entries, structure)
    if not entries.norm:
        yield State(posterior.estimate, 0, learned=posterior)
        return
    noise_floor = NOISELESS_FRACTION * posterior.median_noise_variance
    if entries.start is not None:
        start = entries.start.truncated(rank or _limit_start_rank(entries, entries.start.rank))
        posterior = approximate_posterior(entries, structure, start)
    resume_state = restore_resume_state()
    if isinstance(resume_state, RankSearchState):
        yield from _iterate_local_methods(entries.gather(), structure, resume_state, rank)
        return

    degree = len(entries) / sum(entries.shape)
    is_large = len(entries) > MAX_SMALL_ENTRIES or (entries.rows.compiled and degree > HIGH_DEGREE)
    if is_large and entries.dtype.kind != "c":
        # A stage with a noise floor runs in single precision, and one without in full precision.
        stage = resume_state
        if stage is None or stage.noise_floor:
            single_entries = entries.astype(np.float32)
            single_fit = yield from iterate_variational_bayes(
                single_entries,
                structure,
                stage or RankStage.from_posterior(single_entries, posterior, rank, noise_floor),
                rank,
            )
            if single_fit.median_noise_variance < noise_floor:
                stage = RankStage.from_posterior(entries, single_fit, rank, noise_floor=0)
            elif entries.is_ordinal or (single_fit.rank > 1 and degree > LOW_DEGREE):
                return
        if stage and not stage.noise_floor:
            posterior = yield from iterate_variational_bayes(entries, structure, stage, rank)
        if len(entries) > MAX_PROPAGATION_ENTRIES:
            return
    yield from _iterate_local_methods(entries.gather(), structure, posterior, rank)


def _limit_start_rank(entries: SampledMatrix, rank: int) -> int:
    """Return `rank`, or a lower one for a start of full rank, which could interpolate `entries`."""
    if rank < min(entries.shape):
        return rank
    return max(find_identifiable_rank(entries, rank) // 2, 1)


def _iterate_local_methods(
    entries: SampledMatrix,
    structure: ModelStructure,
    start: Posterior | RankSearchState,
    rank: int | None,
) -> Iterator[PosteriorState]:
    """Run `_iterate_low_rank_methods`, or factor analysis once they show a smooth table."""
    states = _iterate_low_rank_methods(entries, structure, start, rank)
    is_unconstrained = not rank and _can_search(entries, structure)
    allows_column_noise = structure.has_column_noise or structure.learns_noise_model
    is_table = allows_column_noise and not structure.connectivity.is_structured
    if is_unconstrained and is_table and _can_fit_smooth_table(entries):
        return switch_to_smooth_fit(states, entries)
    return states


def _iterate_low_rank_methods(
    entries: SampledMatrix,
    structure: ModelStructure,
    start: Posterior | RankSearchState,
    rank: int | None,
) -> Iterator[PosteriorState]:
    """Run belief propagation, and again from a second-order fit or with a learned noise model.

    A second-order search replaces the first run if it is exact. The user's start disables it.
    """
    connectivity = structure.connectivity
    can_search = _can_search(entries, structure)
    candidate = None
    if can_search and connectivity.is_structured:
        restarts = connectivity.singular_value > POOR_CONNECTIVITY
        candidate = search_minima(entries, rank, restarts)
    if not (candidate and candidate.is_exact):
        initial: PropagationState | RankSearchState
        if isinstance(start, RankSearchState):
            initial = replace(start, best=replace(start.best, entries=entries, structure=structure))
        else:
            initial = PropagationState.from_posterior(entries, structure, start)
        best = yield from iterate_belief_propagation(initial, rank)
        is_stalled = best.last_sweep.model_variance_fraction > STALLED_VARIANCE_FRACTION
        if can_search and is_stalled and not connectivity.is_structured:
            candidate = search_minima(entries, rank, restarts=True)
    if candidate:
        estimate = candidate.estimate.truncated()
        posterior = approximate_posterior(entries, structure, estimate)
        if candidate.is_exact:
            yield State(estimate, entries.residual(estimate), learned=posterior, is_best=True)
            return
        state = PropagationState.from_posterior(entries, structure, posterior)
        state = yield from _drop_resume_states(iterate_belief_propagation(state, rank))
        if state.last_sweep.loss < best.last_sweep.loss:
            best = state
    is_reweighted = structure.learns_noise_model and _has_uneven_noise(best)
    if is_reweighted:
        best = yield from _drop_resume_states(iterate_reweighting(best))
    if candidate or is_reweighted:
        yield replace(best.to_driver_state(), is_best=True)


def _can_fit_smooth_table(entries: SampledMatrix) -> bool:
    """Return whether `entries` are real, dense, and small enough for `fit_smooth_table`."""
    row_count, col_count = entries.shape
    return bool(
        entries.dtype.kind != "c"
        and len(entries) >= MIN_DENSITY * row_count * col_count
        and col_count <= MAX_TABLE_COLUMNS
        and row_count * col_count <= MAX_TABLE_CELLS
        and ((float(col_count) - entries.rows.counts) ** 3).sum() <= MAX_IMPUTATION_COST
    )


def _can_search(entries: SampledMatrix, structure: ModelStructure) -> bool:
    """Return whether a fit that ignores the user's start and features may replace the first one."""
    return entries.start is None and not structure.has_user_features


def _append_random_walk_fit(
    states: Iterator[PosteriorState], entries: SampledMatrix, structure: ModelStructure
) -> Iterator[PosteriorState]:
    """Yield `states`, and then the better model for random walks with whole regions missing."""
    for state in states:
        yield state
    if structure.connectivity.is_structured and is_random_walk(entries, state.learned):
        yield fit_stationary_increments(entries, state.learned)


def _has_uneven_noise(state: PropagationState) -> bool:
    sweep = state.last_sweep
    return measure_heavy_tails(sweep.errors * np.sqrt(sweep.weights)).exceeds(MIN_EXCESS_KURTOSIS)


def _drop_resume_states[Returned](
    states: Generator[PosteriorState, None, Returned],
) -> Generator[PosteriorState, None, Returned]:
    """Yield `states` without `resume`, so that a checkpoint continues from before them."""
    while True:
        try:
            state = next(states)
        except StopIteration as stop:
            return stop.value
        yield replace(state, resume=None)


def refit_default_method(
    entries: SampledMatrix, structure: ModelStructure, posterior: Posterior
) -> Posterior:
    """Continue the algorithm that produced `posterior` on a subset of its entries."""
    if posterior.is_random_walk:
        return fit_stationary_increments(entries, posterior).learned
    if posterior.factors[0].is_diagonal:
        entries = entries.astype(posterior.estimate.dtype)
        for _ in range(REFIT_SWEEPS):
            posterior, _ = run_sweep(entries, structure, posterior, cg_steps=REFIT_CG_STEPS)
        return posterior
    entries = entries.gather()
    if posterior.is_smooth_table:
        return fit_smooth_table(entries, posterior, 10 * EM_TOLERANCE).learned
    if structure.uses_factor_analysis and not is_noiseless(posterior):
        states = iterate_factor_analysis(entries, posterior, 10 * EM_TOLERANCE)
        return deque(states, maxlen=1)[0].learned
    sweeps = iterate_sweeps(
        PropagationState.from_posterior(entries, structure, posterior), STAGE_TOLERANCE
    )
    return deque(sweeps, maxlen=1)[0].learned


@dataclass(frozen=True, eq=False)
class CompletionFit:
    entries: SampledMatrix
    """The fitted entries, without the outliers."""
    run: RunOutcome
    posterior: Posterior
    refit: Refit | None
    """Repeats the fit on a subset of `entries`. None if a named method was interrupted."""
    outliers: sp.csr_array | None = None
    """The observed values that a robust fit excluded."""
    solve: Refit | None = None
    """Like `refit`, but from the method's start, and for any values."""
    is_searched: bool = False
    """Whether second-order steps, which rarely end in a local minimum, could reach the fit."""


@dataclass(frozen=True, eq=False)
class CompletionFitter:
    """Runs the method of `context` on entries in internal units."""

    structure: ModelStructure
    rank: int | None
    context: SolveContext
    scaling: CompletionScaling

    def fit(self, entries: SampledMatrix) -> CompletionFit:
        algorithm = self.context.algorithm
        options = self.context.options
        rank = self.rank
        run_fit = partial(
            self.context.run_fit,
            to_user_units=partial(self.scaling.expand_estimate, dtype=entries.dtype),
            compute_error=relative_error,
            label="Completing",
        )
        refit: Refit | None
        solve: Refit | None = None
        is_searched = False
        if algorithm is None or not entries.norm:
            restore = options.restore_resume_state
            states = iterate_default_method(entries, self.structure, rank, restore)
            if not rank and _can_search(entries, self.structure):
                states = _append_random_walk_fit(states, entries, self.structure)
            run = run_fit(states, entries, entries.dtype)
            posterior = run.state.learned
            refit = partial(refit_default_method, structure=self.structure, posterior=posterior)
            solve = self._solve_again
            is_searched = self.structure.connectivity.is_structured and (
                estimate_dense_cost(entries, posterior.rank) <= MAX_DENSE_COST
            )
        else:
            if rank is None and needs_rank(algorithm):
                rank = self._run_pilot("Choosing the rank", None, entries, None).rank
            states = run_restartable(algorithm, entries, rank, options)
            run = run_fit(states, entries, entries.dtype)
            posterior = approximate_posterior(entries, self.structure, run.state.estimate)
            refit = None
            if not run.interrupted:
                # Second-order steps forget a warm start, and from a random one their number varies.
                is_searched = algorithm is variable_projection
                start = run.state.estimate if is_searched else entries.start
                arguments = algorithm, rank, start, len(run.history)
                refit = solve = partial(self._refit_named_method, *arguments)
        posterior = self._minimize_rank(entries, run, posterior)
        return CompletionFit(entries, run, posterior, refit, solve=solve, is_searched=is_searched)

    def fit_robustly(self, entries: SampledMatrix, is_ordinal: bool) -> CompletionFit:
        """Fit the entries that are not outliers. Noisy ordinal values are also shrunk."""
        run_pilot = partial(self._run_pilot, "Finding outliers", MAX_ROUND_ITERATIONS)
        screening = screen_outliers(entries, self.structure.has_column_noise, run_pilot)
        inliers = screening.drop_outliers(entries)
        noise_variance = screening.posterior.noise_variance
        if not is_ordinal or noise_variance.mean() < get_working_precision(entries.dtype):
            return replace(self.fit(inliers), outliers=screening.outliers)

        # Shrunk values understate the noise of a new rating, so the earlier estimate is kept.
        fit = self.fit(screening.shrink_values(inliers))
        posterior = replace(fit.posterior, noise_variance=noise_variance)
        plain_refit = fit.refit

        def refit(subset: SampledMatrix) -> Posterior:
            assert plain_refit
            refitted = plain_refit(screening.shrink_values(subset))
            return replace(refitted, noise_variance=noise_variance)

        return CompletionFit(
            inliers, fit.run, posterior, refit if plain_refit else None, screening.outliers
        )

    def _run_pilot(
        self, label: str, max_iter: int | None, entries: SampledMatrix, rank: int | None
    ) -> Posterior:
        """Run the default method without recording it in the history."""
        states = iterate_default_method(entries, self.structure, self.rank or rank)
        run = self.context.run_pilot(states, entries, entries.dtype, label=label, max_iter=max_iter)
        entries.rows.call_counter.clear()
        return self._minimize_rank(entries, run, run.state.learned)

    def _solve_again(self, entries: SampledMatrix) -> Posterior:
        states = iterate_default_method(entries, self.structure, self.rank)
        return self.context.run_refit(states, entries, entries.dtype).state.learned

    def _refit_named_method(
        self,
        algorithm: Method,
        rank: int | None,
        start: LowRank | None,
        max_iter: int,
        entries: SampledMatrix,
    ) -> Posterior:
        entries.start = start
        states = algorithm(entries, rank)
        run = self.context.run_refit(states, entries, entries.dtype, max_iter=max_iter)
        return approximate_posterior(entries, self.structure, run.state.estimate)

    def _minimize_rank(
        self, entries: SampledMatrix, run: RunOutcome, posterior: Posterior
    ) -> Posterior:
        """If `run` reproduces `entries`, truncate `posterior` to the lowest rank that also does."""
        precision = get_working_precision(entries.dtype)
        if run.state.residual > precision or not entries.norm:
            return posterior
        max_residual = min(precision, 100 * run.state.residual + precision / 100)
        estimate = posterior.estimate
        left, right, _ = posterior.compute_principal_axes()
        while left.shape[1] > 1:
            truncated = LowRank(estimate.left @ left[:, :-1], estimate.right @ right[:, :-1])
            residual = entries.compute_column_squared_errors(truncated).sum() ** 0.5 / entries.norm
            if residual > max_residual:
                break
            left, right = left[:, :-1], right[:, :-1]
        estimate = posterior.apply_transforms(left, right).estimate
        return approximate_posterior(entries, self.structure, estimate)
