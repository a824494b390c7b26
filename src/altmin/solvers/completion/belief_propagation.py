"""Gaussian belief propagation for matrix completion, with incremental rank selection.

The objective is the posterior of U and V under ``y[i, j] = U[i] @ V[j] + noise`` and the priors of
`altmin.solvers.completion.priors`. A sweep updates all rows of U and then all rows of V, like
alternating least squares, but each message is the leave-one-out (cavity) estimate. With v[e] the
message of the column of entry e, the update of a row with prior mean m and precision P is::

    w[e] = 1 / (noise variance + variance of the prediction of y[e])
    C    = inv(P + Σ w[e] conj(v[e]) v[e]ᵀ)
    u    = C @ (P @ m + Σ w[e] conj(v[e]) y[e])

The message to entry e is u without the term e. Each sweep therefore also yields the leave-one-out
error of every entry, which estimates the noise variance and selects the rank. The rank grows in
stages, because a fit that starts at the full rank loses the weak components.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, NamedTuple, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.driver import State
from altmin.core.records import NOT_STORED, Key, register_record
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.posterior import NoiseScales, Posterior, PosteriorState
from altmin.solvers.completion.priors import (
    NEW_COMPONENT_FRACTION,
    ModelStructure,
    initialize_components,
    widen_column_prior,
)

# One sweep reduces the noise variance to no less than this fraction. A faster decay converges to
# a poor local optimum.
MIN_NOISE_DECAY = 0.3
MIN_NOISE_VARIANCE = 1e-30
# A component is pruned unless it adds this much to twice the leave-one-out log-likelihood.
MIN_LIKELIHOOD_GAIN = 4
# A component that fits only noise can gain up to this multiple of sqrt(rows + columns).
NOISE_GAIN_FACTOR = 3
# Strict pruning drops such components if all others gain at least this many times more.
MIN_GAIN_RATIO = 20
# A sweep that raises the loss by more than the tolerance adds one increment of damping.
LOSS_INCREASE_TOLERANCE = 0.01
DAMPING_INCREMENT = 0.2
MAX_DAMPING = 0.4

# The largest rank that is selected automatically.
MAX_RANK = 256
MAX_STAGE_SWEEPS = 400
# The number of sweeps between two prunings within a stage.
PRUNING_INTERVAL = 8
# Reductions of the loss, which is a log variance: 0.002 is 0.1% of the prediction error. These are
# the smallest significant reduction, and the convergence tolerance of an intermediate stage.
MIN_LOSS_REDUCTION = 0.002
STAGE_TOLERANCE = 0.03
# With at most this many entries, the largest identifiable rank is also tried in a single stage,
# and accepted if it reduces the loss by this much.
MAX_TINY_ENTRIES = 1000
MIN_FULL_RANK_REDUCTION = 0.5
# Memory grows as rank², so that stage adds at most this many components that the entries cannot
# identify.
MAX_UNIDENTIFIABLE_COMPONENTS = 8


@register_record("component_statistics")
class ComponentStatistics(NamedTuple):
    mean_square: Annotated[float, Key("mean_square")]
    loss_reduction: Annotated[float, Key("loss_reduction")]


ZERO_STATISTICS = ComponentStatistics(0, 0)


@register_record("propagation_sweep")
@dataclass(frozen=True, eq=False)
class SweepResult:
    """The leave-one-out prediction of each entry in one sweep."""

    errors: Annotated[Array, Key("prediction_errors")]
    variances: Annotated[Array, Key("prediction_variances")]
    """The variances of the predictions, without the noise."""
    noise_variance: Annotated[Array, Key("noise_variance")]
    row_messages: Annotated[Array, Key("row_messages")]
    """In row-major order, unlike the other arrays."""

    @cached_property
    def squared_errors(self) -> Array:
        return abs_squared(self.errors)

    @cached_property
    def weights(self) -> Array:
        return 1 / (self.noise_variance + self.variances)

    @cached_property
    def loss(self) -> float:
        """Twice the mean negative log-likelihood, at the optimal common scale of the variances."""
        scale = self.weights @ self.squared_errors / len(self.errors)
        return float(np.log(scale + 1e-300) - np.log(self.weights).mean())

    @property
    def model_variance_fraction(self) -> float:
        """The fraction of the error variance that is not noise. It nears 1 at oversampling 1."""
        return float(self.weights @ self.variances) / len(self.errors)


@register_record("propagation_state")
@dataclass(frozen=True, eq=False)
class PropagationState:
    """The state between two sweeps. Per-entry arrays are in column-major order."""

    entries: Annotated[SampledMatrix, NOT_STORED]
    structure: Annotated[ModelStructure, NOT_STORED]
    posterior: Annotated[Posterior, Key("posterior")]
    messages: Annotated[Array, Key("column_messages")]
    """For each entry, the row of V that is estimated without that entry."""
    message_variances: Annotated[Array, Key("message_variances")]
    """The variance that the uncertainty of the message adds to the entry's prediction."""
    sweep_result: Annotated[SweepResult | None, Key("last_sweep")] = None
    weakest: Annotated[ComponentStatistics, Key("weakest_component")] = ZERO_STATISTICS
    """The weakest component after the last pruning."""
    damping: Annotated[float, Key("damping")] = 0.0
    """The weight of the previous messages. It suppresses oscillation on short cycles."""
    noise_scales: Annotated[Array | None, NOT_STORED] = None
    """If the noise is uneven, each entry's variance as a multiple of its column's."""

    @classmethod
    def from_posterior(
        cls, entries: SampledMatrix, structure: ModelStructure, posterior: Posterior
    ) -> Self:
        dtype = np.result_type(entries.dtype, float)
        left, right = (factor.to_full_covariance(dtype) for factor in posterior.factors)
        variances = right.compute_trace_products(left.second_moment)
        cols = entries.cols.entry_rows
        scales = None
        if posterior.noise_scales is not None:
            scales = posterior.noise_scales.get_values(entries.cols.indices, cols)
            structure = replace(structure, has_column_noise=posterior.has_column_noise)
        posterior = Posterior((left, right), posterior.noise_variance)
        messages = right.mean[cols]
        return cls(entries, structure, posterior, messages, variances[cols], noise_scales=scales)

    @property
    def last_sweep(self) -> SweepResult:
        assert self.sweep_result
        return self.sweep_result

    @property
    def typical_noise_variance(self) -> float:
        scale = 1.0 if self.noise_scales is None else float(np.median(self.noise_scales))
        return scale * self.posterior.median_noise_variance

    def to_driver_state(self) -> PosteriorState:
        posterior = self.posterior
        if self.noise_scales is not None:
            cols = self.entries.cols
            scales = NoiseScales.from_entries(cols.indices, cols.entry_rows, self.noise_scales)
            posterior = replace(posterior, noise_scales=scales)
        estimate = posterior.estimate
        return State(
            estimate,
            self.entries.residual(estimate),
            stoppable=False,
            loss=self.last_sweep.loss,
            learned=posterior,
        )

    def run_sweep(self) -> Self:
        """Update both factors, their priors and the noise variance once."""
        factors = list(self.posterior.factors)
        column_noise = self.posterior.noise_variance
        messages, message_variances = self.messages, self.message_variances
        for axis, rows in enumerate(self.entries.by_axis):
            factor, other_factor = factors[axis], factors[1 - axis]
            sources = self.entries.transpose_indices[axis]
            # The term trace(C_i D_j) of the prediction variance, approximated as separable.
            row_terms = factor.compute_trace_products(other_factor.mean_covariance)
            col_terms = other_factor.compute_trace_products(factor.mean_covariance)
            row_terms = row_terms / (row_terms.mean() or 1)
            cross_variances = np.repeat(row_terms, rows.counts) * col_terms.take(rows.indices)
            variances = message_variances.take(sources) + cross_variances
            noise = (
                np.repeat(column_noise, rows.counts) if axis else column_noise.take(rows.indices)
            )
            if self.noise_scales is not None:
                noise = noise * (self.noise_scales if axis else self.noise_scales.take(sources))
            incoming = messages
            prior = factor.prior
            solution = rows.solve_regression(
                incoming, 1 / (noise + variances), prior.mean, prior.precision, factor.mean, sources
            )
            regression = self.structure.regressions[axis]
            factors[axis] = regression.fit_prior(solution.mean, solution.covariance, prior)
            messages, message_variances = solution.messages, solution.variances
        if self.structure.has_column_noise:
            factors[1] = widen_column_prior(factors[0], factors[1], column_noise)
        sweep_result = SweepResult(solution.errors, variances + message_variances, noise, incoming)
        posterior = Posterior((factors[0], factors[1]), self._update_noise_variance(sweep_result))
        damping = self.damping
        if damping:
            messages[:, : posterior.rank] *= 1 - damping
            messages[:, : posterior.rank] += damping * self.messages[:, : posterior.rank]
        if self.sweep_result and sweep_result.loss > self.last_sweep.loss + LOSS_INCREASE_TOLERANCE:
            damping = min(damping + DAMPING_INCREMENT, MAX_DAMPING)
        return replace(
            self,
            posterior=posterior,
            messages=messages,
            message_variances=message_variances,
            sweep_result=sweep_result,
            damping=damping,
        )

    def _update_noise_variance(self, sweep: SweepResult) -> Array:
        """Return the noise variance after one Fisher scoring step on the leave-one-out loss."""
        cols = self.entries.cols
        scales = 1.0 if self.noise_scales is None else self.noise_scales
        weights = scales * abs_squared(sweep.weights / sweep.weights.max())
        weight_sums = cols.sum_rows(scales * weights)
        noise_variance = self.structure.estimate_noise_variance(
            cols.sum_rows(weights * (sweep.squared_errors - sweep.variances)),
            weight_sums,
            cols.counts,
        )
        error_variance = self.structure.estimate_noise_variance(
            cols.sum_rows(weights * sweep.squared_errors), weight_sums, cols.counts
        )
        floor = MIN_NOISE_DECAY * np.minimum(self.posterior.noise_variance, error_variance)
        return np.maximum(noise_variance, floor) + MIN_NOISE_VARIANCE

    def add_components(self, count: int, min_noise_fraction: float = 0.1) -> Self:
        """Append `count` components along the leading directions of the standardised errors."""
        rows, cols = self.entries.by_axis
        errors = self.last_sweep.errors * np.sqrt(self.last_sweep.weights)
        error_matrix = self.entries.with_axes(
            [rows.with_values(errors[self.entries.transpose_indices[0]]), cols.with_values(errors)]
        )
        expected_fraction = 3 * count * self.weakest.loss_reduction
        fraction = float(np.clip(expected_fraction, min_noise_fraction, NEW_COMPONENT_FRACTION))
        mean_square = fraction * self.typical_noise_variance
        new = initialize_components(error_matrix, self.structure, count, mean_square)
        messages = np.hstack(
            [self.messages[:, : self.posterior.rank], new[1].mean[cols.entry_rows]]
        )
        posterior = self.posterior.append_components(new, fraction)
        return replace(self, posterior=posterior, messages=messages, sweep_result=None)

    def prune_components(self, strict: bool = False) -> Self:
        """Rotate to the principal axes, and drop components below `MIN_LIKELIHOOD_GAIN`.

        With `strict`, also drop those whose gain noise could explain, if `MIN_GAIN_RATIO` separates
        them from the others.
        """
        left_transform, right_transform, mean_squares = self.posterior.compute_principal_axes()
        rank = self.posterior.rank
        sweep = self.last_sweep
        messages = self.messages[:, :rank] @ right_transform
        to_column_order = self.entries.transpose_indices[1]
        terms = (sweep.row_messages[:, :rank] @ left_transform).take(to_column_order, 0)
        terms *= messages
        # Dropping the term t of a prediction with error e adds w (|t|² + 2 Re(conj(e) t)).
        gains = (
            sweep.weights @ abs_squared(terms)
            + 2 * ((sweep.weights * sweep.errors.conj()) @ terms).real
        )
        is_active = gains > MIN_LIKELIHOOD_GAIN
        if strict:
            is_strong = gains > NOISE_GAIN_FACTOR * sum(self.entries.shape) ** 0.5
            max_weak_gain = gains[~is_strong].max(initial=0)
            if is_strong.any() and gains[is_strong].min() > MIN_GAIN_RATIO * max_weak_gain:
                is_active = is_strong
        is_active[0] = True  # A LowRank needs at least one column.
        return replace(
            self,
            posterior=self.posterior.apply_transforms(
                left_transform[:, is_active], right_transform[:, is_active]
            ),
            messages=messages if is_active.all() else messages[:, is_active],
            weakest=ComponentStatistics(
                mean_squares[is_active][-1], gains[is_active][-1] / len(self.entries)
            ),
        )


@register_record("rank_growth_state")
@dataclass(frozen=True, eq=False)
class RankSearchState:
    """The resume state between two stages."""

    best: Annotated[PropagationState, Key("best_state")]
    failure_count: Annotated[int, Key("failure_count")]


def iterate_belief_propagation(
    start: PropagationState | RankSearchState, rank: int | None
) -> Generator[PosteriorState, None, PropagationState]:
    """Add components in stages, up to `rank`, while they reduce the leave-one-out loss."""
    if isinstance(start, RankSearchState):
        best = start.best
        failure_count = start.failure_count
    else:
        best = yield from run_stage(start)
        failure_count = 0
    entries = best.entries
    max_rank = rank or min(*entries.shape, MAX_RANK)
    while (current_rank := best.posterior.rank) < max_rank:
        # Noise that exceeds the weakest component may contain many more: double the rank.
        is_noisy = best.typical_noise_variance > best.weakest.mean_square
        new_count = min(current_rank if is_noisy else 1, max_rank - current_rank)
        candidate = yield from run_stage(best.add_components(new_count))
        reduction = best.last_sweep.loss - candidate.last_sweep.loss
        if reduction > 0:
            best = candidate
        tail_reduction = candidate.weakest.loss_reduction * candidate.posterior.rank
        if (
            (current_rank > 2 and tail_reduction < 5 * MIN_LOSS_REDUCTION)
            or candidate.posterior.rank <= current_rank
            or reduction < max(MIN_LOSS_REDUCTION, 4 / len(entries))
        ):
            failure_count += 1
            # Near oversampling 1, detecting a weak component can take several attempts.
            should_retry = (
                best.last_sweep.model_variance_fraction > 0.3
                and best.weakest.loss_reduction > 10 * MIN_LOSS_REDUCTION
            )
            if failure_count > (2 if should_retry else 0):
                break
        yield replace(best.to_driver_state(), resume=RankSearchState(best, failure_count))

    # With very few entries, no single component may be significant although all together fit.
    is_tiny = len(entries) <= MAX_TINY_ENTRIES
    if is_tiny and not rank:
        max_rank = find_identifiable_rank(entries, max_rank)
    if (rank or is_tiny) and best.posterior.rank < max_rank:
        new_count = max_rank - best.posterior.rank
        if max_rank * (sum(entries.shape) - max_rank) > len(entries):
            new_count = min(new_count, MAX_UNIDENTIFIABLE_COMPONENTS)
        candidate = yield from run_stage(best.add_components(new_count, NEW_COMPONENT_FRACTION))
        min_reduction = 0 if rank else MIN_FULL_RANK_REDUCTION
        if candidate.last_sweep.loss < best.last_sweep.loss - min_reduction:
            best = candidate

    best = yield from iterate_sweeps(best, MIN_LOSS_REDUCTION)
    if not rank:
        pruned = best.prune_components(strict=True)
        if pruned.posterior.rank < best.posterior.rank:
            best = yield from iterate_sweeps(pruned, MIN_LOSS_REDUCTION)
    return best


def find_identifiable_rank(entries: SampledMatrix, max_rank: int) -> int:
    """Return the largest rank, up to `max_rank`, that has an oversampling of at least 1.25."""
    rank = 0
    while rank < max_rank and 1.25 * entries.count_parameters(rank + 1) <= len(entries):
        rank += 1
    return rank


def run_stage(state: PropagationState) -> Generator[PosteriorState, None, PropagationState]:
    """Sweep to `STAGE_TOLERANCE`, and prune."""
    state = yield from iterate_sweeps(state, STAGE_TOLERANCE)
    return state.prune_components()


def iterate_sweeps(
    state: PropagationState, tol: float
) -> Generator[PosteriorState, None, PropagationState]:
    """Sweep until the recent loss reduction is below both `tol` and a tenth of the total."""
    best_losses: list[float] = []
    for sweep_index in range(MAX_STAGE_SWEEPS):
        # A redundant component slows convergence, and keeps the noise variance above zero.
        if sweep_index and sweep_index % PRUNING_INTERVAL == 0:
            state = state.prune_components()
        state = state.run_sweep()
        yield state.to_driver_state()
        best_losses.append(min([state.last_sweep.loss, *best_losses[-1:]]))
        window = 1 + round(24 * state.last_sweep.model_variance_fraction**2)
        if len(best_losses) > window + 1:
            total_reduction = best_losses[0] - best_losses[-1]
            threshold = np.clip(0.1 * total_reduction, MIN_LOSS_REDUCTION / 2, tol)
            if best_losses[-window - 1] - best_losses[-1] < threshold:
                break
    return state
