"""Mean-field variational Bayes with diagonal covariances, for large noisy real matrices.

The objective is the variational lower bound for ``y[i, j] = U[i] @ V[j] + noise`` under the priors
of `altmin.solvers.completion.priors`. With v[e] and d[e] the mean and the variances of the column
of entry e, w[e] its inverse noise variance, and a prior of mean m and precision P, a row solves::

    H = P + Σ w[e] (v[e] v[e]ᵀ + diag(d[e]))
    H @ u = P @ m + Σ w[e] v[e] y[e]

by preconditioned CG, and has the variances ``1 / diag(H)``. No per-entry array is stored, so time
and memory are those of alternating least squares. The rank is selected in stages: append
components, iterate to convergence, and prune those that have shrunk to zero.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.driver import State
from altmin.core.records import Key, register_record
from altmin.sampling.compressed_rows import SparseRows
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.posterior import (
    FactorPosterior,
    Posterior,
    PosteriorState,
    compute_kurtosis,
)
from altmin.solvers.completion.priors import (
    NEW_COMPONENT_FRACTION,
    ModelStructure,
    initialize_components,
)

# The rank of the first stage, and the largest rank that is selected automatically.
INITIAL_RANK = 16
MAX_RANK = 128
MAX_STAGE_SWEEPS = 200

# The next four constants are mean squares, relative to the noise variance.
# A stage ends when one sweep changes the predictions by less than this.
CONVERGENCE_TOLERANCE = 2e-4
# Another stage follows only if the weakest component exceeds this.
GROWTH_THRESHOLD = 5e-3
# At the end of a stage, the weakest components are pruned up to this sum.
PRUNE_THRESHOLD = 2e-4
# While the noise variance decreases quickly, each component below this is pruned.
EARLY_PRUNE_THRESHOLD = 0.1

# The number of entries on which changes and mean squares are measured.
SAMPLE_SIZE = 20_000
# The ratio of consecutive mean squares that counts as a spectral gap.
MIN_SPECTRAL_GAP = 15
# At this interval of sweeps, if the noise variance exceeds `SLOW_DECAY_RATIO` times its previous
# value, components with a kurtosis above `MAX_KURTOSIS` in both factors are pruned.
LOCALIZATION_CHECK_INTERVAL = 20
SLOW_DECAY_RATIO = 0.85
MAX_KURTOSIS = 9


@register_record("variational_rank_stage")
@dataclass(frozen=True, eq=False)
class RankStage:
    """The resume state between two sweeps of one rank-selection stage."""

    posterior: Annotated[Posterior, Key("posterior")]
    noise_floor: Annotated[float, Key("noise_floor")]
    """The fit ends when the noise variance is below this."""
    initial_rank: Annotated[int, Key("initial_rank")]
    initial_noise_variance: Annotated[float, Key("initial_noise_variance")]
    previous_rank: Annotated[int, Key("previous_rank")] = 0
    """The rank at the end of the previous stage."""
    sweep_count: Annotated[int, Key("sweep_count")] = 0
    is_finished: Annotated[bool, Key("is_finished")] = False

    @classmethod
    def from_posterior(
        cls, entries: SampledMatrix, posterior: Posterior, rank: int | None, noise_floor: float
    ) -> Self:
        """Return the first stage. Without `rank`, a rank-1 `posterior` grows to `INITIAL_RANK`."""
        if not rank:
            rank = posterior.rank if posterior.rank > 1 else min(INITIAL_RANK, *entries.shape)
        posterior = _add_random_components(entries, posterior, rank)
        return cls(posterior, noise_floor, rank, posterior.median_noise_variance)


def iterate_variational_bayes(
    entries: SampledMatrix, structure: ModelStructure, stage: RankStage, rank: int | None
) -> Generator[PosteriorState, None, Posterior]:
    """Run stages, starting with `stage`, until the rank stops growing."""
    sample = entries.get_entries(np.linspace(0, len(entries) - 1, SAMPLE_SIZE).astype(np.int32))[:2]
    rounding_variance = (3 * np.finfo(entries.dtype).eps * entries.norm) ** 2 / len(entries)
    previous_predictions = stage.posterior.estimate.at(*sample)
    while not stage.is_finished:
        # Near an exact fit, the rows with the fewest entries need more than one CG step.
        cg_steps = 1 if stage.noise_floor else 3
        posterior, squared_residual = run_sweep(
            entries, structure, stage.posterior, rounding_variance, cg_steps
        )
        previous_variance = stage.posterior.median_noise_variance
        noise_variance = posterior.median_noise_variance
        if noise_variance < min(stage.initial_noise_variance / 20, 0.8 * previous_variance):
            posterior = _prune_redundant_components(posterior, noise_variance)
        stage = replace(stage, posterior=posterior, sweep_count=stage.sweep_count + 1)
        is_check_due = not rank and stage.sweep_count % LOCALIZATION_CHECK_INTERVAL == 0
        if is_check_due and noise_variance > SLOW_DECAY_RATIO * previous_variance:
            stage = _prune_localized_components(stage, noise_variance)
        posterior = stage.posterior
        predictions = posterior.estimate.at(*sample)
        change = np.mean((predictions - previous_predictions) ** 2)
        if (
            change < CONVERGENCE_TOLERANCE * noise_variance
            or stage.sweep_count == MAX_STAGE_SWEEPS
            or noise_variance < max(stage.noise_floor, 2 * rounding_variance)
        ):
            posterior, stage = _finish_stage(entries, structure, stage, sample, rank)
            predictions = stage.posterior.estimate.at(*sample)
        yield State(
            posterior.estimate,
            squared_residual**0.5,
            stoppable=False,
            loss=np.log(noise_variance),
            learned=posterior,
            resume=stage,
        )
        previous_predictions = predictions
    return stage.posterior


def run_sweep(
    entries: SampledMatrix,
    structure: ModelStructure,
    posterior: Posterior,
    min_noise_variance: float = 0.0,
    cg_steps: int = 1,
) -> tuple[Posterior, float]:
    """Update both factors once. Return the posterior and its sum of squared residuals.

    From a warm start, one preconditioned CG step per row makes as much progress as an exact solve.
    """
    factors = list(posterior.factors)
    noise_variance = posterior.noise_variance
    # An empty array stands for unit weights, which saves the kernel one lookup per entry.
    unit_weights = noise_variance[:0]
    if structure.has_column_noise:
        left_weights = np.ones(entries.shape[0], entries.dtype), 1 / noise_variance
    else:
        left_weights = np.full(entries.shape[0], 1 / noise_variance[0], entries.dtype), unit_weights
    right_weights = 1 / noise_variance, unit_weights
    for axis, (row_weights, col_weights) in enumerate([left_weights, right_weights]):
        factor, other_factor = factors[axis], factors[1 - axis]
        prior = factor.prior
        bin_counts, bin_variances = entries.approximate_variance_sums(
            axis, other_factor.covariance, col_weights
        )
        per_row = factor.mean, prior.design, bin_counts, row_weights
        shared = other_factor.mean, col_weights, prior.coefficients, bin_variances, prior.precision
        solution = entries.by_axis[axis].map_blocks(SparseRows.solve_cg, per_row, *shared, cg_steps)
        regression = structure.regressions[axis]
        factors[axis] = regression.fit_prior(solution.mean, solution.variance, prior)
    counts = entries.cols.counts
    expected_squares = (solution.squared_residual + solution.variance_term) * noise_variance
    new_variance = structure.estimate_noise_variance(expected_squares, counts, counts)
    posterior = Posterior((factors[0], factors[1]), new_variance + min_noise_variance)
    return posterior, float(solution.squared_residual @ noise_variance)


def _prune_redundant_components(posterior: Posterior, noise_variance: float) -> Posterior:
    """Drop components whose mean square is below ``EARLY_PRUNE_THRESHOLD * noise_variance``.

    The noise variance can decrease faster than a redundant component, which then stops shrinking.
    """
    left, right, mean_squares = posterior.compute_principal_axes()
    is_active = mean_squares >= min(EARLY_PRUNE_THRESHOLD * noise_variance, mean_squares[0])
    if is_active.sum() == posterior.rank:
        return posterior
    return posterior.apply_transforms(left[:, is_active], right[:, is_active])


def _prune_localized_components(stage: RankStage, noise_variance: float) -> RankStage:
    """Drop trailing components that are concentrated in a few rows and a few columns.

    They overfit single entries and would recur in every stage, so the rank stops growing.
    """
    posterior = stage.posterior
    left, right, mean_squares = posterior.compute_principal_axes()
    kurtoses = [
        compute_kurtosis(factor.mean @ transform.astype(factor.mean.dtype))
        for factor, transform in zip(posterior.factors, (left, right), strict=True)
    ]
    rank = 1 + int(np.flatnonzero(np.minimum(*kurtoses) < MAX_KURTOSIS).max(initial=0))
    if mean_squares[rank:].sum() < noise_variance:
        return stage
    pruned = posterior.apply_transforms(left[:, :rank], right[:, :rank])
    return replace(stage, posterior=pruned, previous_rank=MAX_RANK)


def _finish_stage(
    entries: SampledMatrix,
    structure: ModelStructure,
    stage: RankStage,
    sample: Sequence[Array],
    rank: int | None,
) -> tuple[Posterior, RankStage]:
    """Return the pruned posterior of `stage`, and the next stage."""
    posterior = stage.posterior
    max_rank = rank or min(*entries.shape, MAX_RANK)
    noise_variance = posterior.median_noise_variance
    left, right, _ = posterior.compute_principal_axes()
    u, v = (factor.mean[indices] for factor, indices in zip(posterior.factors, sample, strict=True))
    snr = np.mean(((u @ left) * (v @ right)) ** 2, axis=0) / noise_variance
    active_count = _count_active_components(snr, entries)
    posterior = posterior.apply_transforms(left[:, :active_count], right[:, :active_count])
    if (
        not stage.previous_rank < active_count < max_rank
        or snr[active_count - 1] < GROWTH_THRESHOLD
        or noise_variance < stage.noise_floor
    ):
        return posterior, replace(stage, posterior=posterior, is_finished=True)

    # A weak component shrinks to zero, irreversibly, while the errors of the others inflate the
    # noise variance. The next stage therefore initialises new components from the residuals.
    if active_count == stage.initial_rank:
        next_rank = min(2 * active_count, max_rank)
    else:
        next_rank = min(max(stage.initial_rank, active_count + 2), max_rank)
    mean_square = NEW_COMPONENT_FRACTION * noise_variance
    new = initialize_components(
        entries, structure, next_rank - active_count, mean_square, posterior
    )
    return posterior, RankStage(
        posterior.append_components(new, NEW_COMPONENT_FRACTION),
        stage.noise_floor,
        initial_rank=next_rank,
        initial_noise_variance=(1 - NEW_COMPONENT_FRACTION) * noise_variance,
        previous_rank=active_count,
    )


def _count_active_components(snr: Array, entries: SampledMatrix) -> int:
    """Return the rank to keep. `snr` holds the descending mean squares over the noise variance."""
    # After a spectral gap, components far below the level that noise would produce still decay.
    noise_snr = 0.2 * sum(entries.shape) / len(entries)
    is_decaying = (snr[1:] < noise_snr) & (snr[1:] < snr[:-1] / MIN_SPECTRAL_GAP)
    significant_count = int((np.cumsum(snr[::-1]) > PRUNE_THRESHOLD).sum())
    return max(min(significant_count, 1 + int(np.argmax(np.r_[is_decaying, True]))), 1)


def _add_random_components(entries: SampledMatrix, posterior: Posterior, rank: int) -> Posterior:
    """Extend `posterior` to `rank`, with diagonal covariances in the dtype of `entries`."""
    count = rank - posterior.rank
    dtype = entries.dtype
    variance = (NEW_COMPONENT_FRACTION * posterior.median_noise_variance / max(count, 1)) ** 0.5
    # A sweep updates U first, so only V needs a random start.
    directions = (
        np.zeros((entries.shape[0], count), dtype),
        draw_gaussian(entries.rng, (entries.shape[1], count), dtype),
    )
    new_left, new_right = (
        FactorPosterior.from_mean(0.5 * variance**0.5 * direction, variance)
        for direction in directions
    )
    left, right = (factor.to_diagonal_covariance(dtype) for factor in posterior.factors)
    return Posterior((left, right), posterior.noise_variance).append_components(
        (new_left, new_right), NEW_COMPONENT_FRACTION * bool(count)
    )
