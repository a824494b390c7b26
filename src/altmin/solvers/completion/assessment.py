"""The verdict on a completion, and its error estimate.

An exact fit is assessed by identifiability, and any other by a hold-out test. The error estimate is
the posterior variance, inflated where held-out errors or joint changes of both factors exceed it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.assessment import Assessment, BaselineCheck
from altmin.core.holdout import beats_baseline, compute_holdout_size, select_random, split_folds
from altmin.core.lowrank import LowRank
from altmin.core.residuals import measure_neighbor_correlation
from altmin.core.result import Verdict, get_working_precision
from altmin.sampling.compressed_rows import sum_rows
from altmin.sampling.entries import SampledMatrix, find_undetermined, label_components
from altmin.solvers.completion.extrapolation import (
    estimate_bootstrap_variance,
    estimate_clipping_variance,
    measure_extrapolation_excess,
)
from altmin.solvers.completion.fitting import POOR_CONNECTIVITY, CompletionFit, Refit
from altmin.solvers.completion.joint_error import estimate_joint_variance
from altmin.solvers.completion.posterior import (
    DesignMatrix,
    FactorPosterior,
    Posterior,
    compute_cell_moments,
    compute_entry_variances,
)
from altmin.solvers.completion.priors import ModelStructure, predict_empty_slots
from altmin.solvers.completion.problem import MAX_SMALL_ENTRIES, CompletionScaling

# The number of held-out entries: the target for a small matrix, and the cap.
TARGET_HOLDOUT_SIZE = 200
MAX_HOLDOUT_SIZE = 50_000
# A smaller hold-out set gives the baseline test too little power, so all are held out in turn.
MIN_SINGLE_FOLD_SIZE = 12
FOLD_COUNT = 8
# The verdict is "unreliable" if more than this fraction of the cells is undetermined.
MAX_UNDETERMINED_FRACTION = 0.25
# If the column means predict most entries to this relative error, matching them is sufficient.
CONSTANT_COLUMN_ERROR = 0.3
# Clipping puts at least this many entries, and this fraction of them, at an extreme value. Rounding
# does not give it this multiple of the count of the next value.
MIN_CLIPPED_COUNT = 5
MIN_CLIPPED_FRACTION = 0.01
MIN_CLIPPED_RATIO = 4
# From this lag-1 correlation of the residuals, components below this multiple of the residual
# variance may be noise. AR(1) noise with a correlation of 0.9 gives components up to about 2.
MIN_RESIDUAL_CORRELATION = 0.1
MAX_NOISE_COMPONENT_SNR = 3
# Above this fraction of the estimate's energy, such components are the model and not its tail.
MAX_ABSORBED_FRACTION = 0.05
# A smaller inflation of the variance is within the sampling error of `estimate_joint_variance`.
MIN_JOINT_INFLATION = 1.2
# `Connectivity.participation` is under 0.06 for MovieLens and FilmTrust, and over 0.4 for bands.
MIN_PARTICIPATION = 0.2
# The reason names the cause of an inflation of the variance from this factor on.
MIN_REPORTED_INFLATION = 2
# A finite bound on the inflation keeps single-precision covariances finite.
MAX_INFLATION = 1e20


@dataclass(frozen=True, eq=False)
class Holdout:
    """Held-out entries, with the predictions of a refit without them. The result uses them all."""

    rows: Array
    cols: Array
    values: Array
    predicted: Array
    std: Array
    """The predictive standard deviation of a new observation."""
    baseline: Array
    """The baseline prediction: the column mean, shrunk towards the global mean."""

    @classmethod
    def from_refit(cls, entries: SampledMatrix, refit: Refit) -> Self | None:
        """Hold out 5% of `entries`, or up to 20% of a small matrix, and predict them by `refit`.

        A tiny matrix is cross-validated instead. Return None for fewer than five entries.
        Otherwise, the values of `entries` may be released.
        """
        size = compute_holdout_size(
            len(entries), divisor=20, target_size=TARGET_HOLDOUT_SIZE, max_size=MAX_HOLDOUT_SIZE
        )
        if not size:
            return None
        if size < MIN_SINGLE_FOLD_SIZE:
            folds = split_folds(len(entries), -(-len(entries) // FOLD_COUNT), entries.rng)
        else:
            folds = [select_random(len(entries), size, entries.rng)]
        fields = []
        for fold in folds:
            rows, cols, values = entries.get_entries(np.sort(fold).astype(np.int32))
            training = entries.drop_entries(rows, cols)
            if fold is folds[-1]:
                entries.release_values()
            posterior = refit(training)
            estimate = posterior.estimate
            variances = compute_entry_variances(estimate, posterior.covariances, rows, cols)
            std = np.sqrt(variances + posterior.noise_variance[cols])
            baseline = _estimate_column_means(training)[cols]
            fields.append((rows, cols, values, estimate.at(rows, cols), std, baseline))
        return cls(*map(np.concatenate, zip(*fields, strict=True)))

    @property
    def rmse(self) -> float:
        return compute_rms(self.values - self.predicted)

    @property
    def baseline_rmse(self) -> float:
        return compute_rms(self.values - self.baseline)

    @property
    def beats_baseline(self) -> bool:
        """Whether the squared errors are significantly lower than those of `baseline`."""
        return beats_baseline(
            abs_squared(self.values - self.predicted), abs_squared(self.values - self.baseline)
        )

    @property
    def has_constant_columns(self) -> bool:
        """Whether `baseline` is accurate in itself, and the predictions are about as good."""
        errors = abs(self.values - self.baseline)
        # Counting entries stops one column with a large mean, such as a year, from deciding this.
        is_accurate = np.mean(errors < CONSTANT_COLUMN_ERROR * abs(self.baseline)) >= 0.75
        return bool(is_accurate and self.rmse < 1.25 * self.baseline_rmse)

    @property
    def overdispersion(self) -> float:
        """The mean of ``error² / std²`` if it exceeds 1 by two standard errors, and otherwise 1."""
        ratios = abs_squared(self.values - self.predicted) / (self.std**2 + 1e-300)
        standard_error = float(ratios.std(ddof=1)) / len(ratios) ** 0.5
        return float(ratios.mean()) if ratios.mean() - 2 * standard_error > 1 else 1

    def compute_noise_fraction(self, posterior: Posterior) -> float:
        """Return the mean fraction of the predictive variance that is noise under `posterior`."""
        return np.mean(posterior.noise_variance[self.cols] / (self.std**2 + 1e-300))

    def to_user_units(self, scaling: CompletionScaling) -> Self:
        """Convert to the user's positions and units."""
        scales = scaling.scales[self.cols]
        return type(self)(
            *scaling.to_positions(self.rows, self.cols),
            values=self.values * scales,
            predicted=self.predicted * scales,
            std=self.std * scales,
            baseline=self.baseline * scales,
        )


def _estimate_column_means(entries: SampledMatrix) -> Array:
    """Return the column means of a one-way random-effects model."""
    cols = entries.cols
    sums = cols.map_blocks(sum_rows, ())
    counts = np.maximum(cols.counts, 1)
    global_mean = sums.sum() / len(entries)
    centred_sums = sums - cols.counts * global_mean
    between_squares = float((abs_squared(centred_sums) / counts).sum())
    within_squares = max(entries.norm**2 - float(abs_squared(sums) @ (1 / counts)), 0)
    within_variance = within_squares / max(len(entries) - len(cols), 1)
    between_variance = max(between_squares - len(cols) * within_variance, 0) / len(entries)
    denominators = counts * between_variance + within_variance + 1e-30
    return global_mean + centred_sums * between_variance / denominators


class Evidence(NamedTuple):
    undetermined: tuple[Array, Array]
    """Masks of the solved rows and columns that the entries do not determine."""
    holdout: Holdout | None = None


class SlotPosterior(NamedTuple):
    """The means and the calibrated covariances of all slots, including the empty ones."""

    scaling: CompletionScaling
    factors: LowRank
    covariances: tuple[Array, Array]


class CompletionDetails(NamedTuple):
    undetermined: tuple[Array, Array]
    holdout: Holdout | None
    slots: SlotPosterior


class Inflation(NamedTuple):
    """A factor on the posterior variances, and the clause that explains it."""

    factor: float
    cause: str


type CompletionAssessment = Assessment[CompletionDetails]


def assess_completion(
    fit: CompletionFit,
    structure: ModelStructure,
    scaling: CompletionScaling,
    designs: Sequence[DesignMatrix | None],
    user_rank: int | None,
) -> CompletionAssessment:
    """Assess `fit`, and estimate its error over all cells. This releases its values."""
    posterior = fit.posterior
    is_reproduced = _is_reproduced(fit, scaling)
    inflations = [Inflation(1.0, "")]
    absorbed_error = 0.0
    if not is_reproduced and len(fit.entries) <= MAX_SMALL_ENTRIES:
        inflations += _measure_inflations(fit, structure, scaling)
        absorbed_error = _estimate_absorbed_noise(fit, scaling)
        if _is_symmetric(fit.entries, scaling):
            factor = 2 * max(inflations).factor
            inflations.append(Inflation(factor, "each value occurs twice, by symmetry"))
    assessment = _check_fit(fit, scaling, user_rank, structure.has_user_features, is_reproduced)
    undetermined, holdout = assessment.details
    if holdout and posterior.noise_scales is None:
        # Attribute all excess held-out variance to the estimate, and none to the noise.
        model_fraction = max(1 - holdout.compute_noise_fraction(posterior), 0.01)
        factor = 1 + (holdout.overdispersion - 1) / model_fraction
        inflations.append(
            Inflation(
                factor, "held-out errors exceed their predicted size, so the noise may be uneven"
            )
        )
    inflation = max(inflations)
    slots = _extend_factors(
        fit, scaling, undetermined, min(inflation.factor, MAX_INFLATION), designs
    )

    reason = assessment.reason
    remedy = "observe more entries, above all in weak_rows and weak_cols"
    if np.ptp(scaling.scales[:-1]):
        remedy = "the other columns predict those with the largest values poorly"
    error_estimate = _estimate_relative_error(slots)
    if absorbed_error > error_estimate:
        cause = "adjacent residuals are correlated, so the weak components may be noise"
        inflation = Inflation(1 + (absorbed_error / error_estimate) ** 2, cause)
    if not fit.run.converged:
        remedy = "the fit was stopped early, so allow more iterations"
    elif inflation.factor >= MIN_REPORTED_INFLATION:
        remedy = inflation.cause
        if assessment.best_verdict is Verdict.APPROXIMATE:
            reason = f"{reason.rpartition(';')[0]}; the estimated error is higher because {remedy}."
    counts = fit.entries.cols.counts
    weighted_stds = np.sqrt(posterior.noise_variance * counts / counts.mean())
    return replace(
        assessment,
        reason=reason,
        error_estimate=math.hypot(error_estimate, absorbed_error),
        noise_level=compute_rms(weighted_stds * scaling.scales[:-1]),
        remedy=remedy,
    ).attach_details(CompletionDetails(undetermined, holdout, slots))


def _is_reproduced(fit: CompletionFit, scaling: CompletionScaling) -> bool:
    """Return whether the factors, in the result's dtype, reproduce the entries in user units."""
    entries = fit.entries
    precision = get_working_precision(entries.dtype)
    if fit.run.state.residual > precision:
        return False
    estimate = fit.posterior.estimate.astype(entries.dtype)
    weights = (scaling.scales[:-1] / scaling.scales.max()) ** 2
    squared_errors = entries.compute_column_squared_errors(estimate)
    squares = entries.compute_column_squared_errors(estimate * 0)
    # The factor 2 allows for the rounding of the factors.
    return bool(weights @ squared_errors <= (2 * precision) ** 2 * (weights @ squares))


def _measure_inflations(
    fit: CompletionFit, structure: ModelStructure, scaling: CompletionScaling
) -> Iterator[Inflation]:
    """Yield the inflations for clipping and structured patterns, which a hold-out test misses."""
    entries = fit.entries
    posterior = fit.posterior
    scales = scaling.scales[:-1] / scaling.scales.max()
    cell_weights = np.ones(entries.shape[0]), scales**2
    _, variance = compute_cell_moments(posterior.estimate, posterior.covariances, cell_weights)
    variance = variance * np.mean(scales**2) or 1
    if fit.solve and (is_clipped := _find_clipped_entries(entries, scales)).any():
        added = estimate_clipping_variance(entries, posterior, fit.solve, scales, is_clipped)
        cause = (
            f"{is_clipped.sum():,} entries equal an extreme value, so if they are clipped, "
            "mark them as missing"
        )
        yield Inflation(1 + added / variance, cause)

    is_poorly_connected = structure.connectivity.singular_value > POOR_CONNECTIVITY
    # Ratings are structured by popularity, which their prior already models. A few peripheral
    # users can raise the singular value, but contribute little to the error over all cells.
    is_divided = is_poorly_connected and structure.connectivity.participation > MIN_PARTICIPATION
    is_modelled = structure.has_pattern_features and entries.is_ordinal and not is_divided
    if is_modelled or not structure.connectivity.is_structured:
        return
    factor = 1.0
    if not posterior.is_random_walk:
        factor = estimate_joint_variance(entries, posterior, scales) / variance
    if factor > MIN_JOINT_INFLATION:
        cause = "groups of rows and columns are only weakly linked, so add entries between them"
        yield Inflation(factor, cause)
    if fit.refit:
        excess = measure_extrapolation_excess(entries, posterior, fit.refit) - 1
        cause = "the low-rank model predicts whole missing regions worse than scattered entries"
        yield Inflation(1 + excess * (1 - 1 / entries.step), cause)
    if fit.solve and is_poorly_connected and not (fit.is_searched or posterior.is_random_walk):
        factor = estimate_bootstrap_variance(entries, posterior, fit.solve, scales) / variance
        cause = (
            "the method ends in local minima on this weakly connected pattern, so try "
            "method='variable_projection' with a rank"
        )
        yield Inflation(factor, cause)


def _estimate_absorbed_noise(fit: CompletionFit, scaling: CompletionScaling) -> float:
    """Return the relative norm of the weak components if adjacent residuals are correlated, or 0.

    Noise that drifts along a row or a column has a low-rank part, which a fit takes for signal.
    """
    entries = fit.entries
    posterior = fit.posterior
    estimate = posterior.estimate
    if entries.is_ordinal or posterior.is_random_walk:
        return 0.0
    left, right, mean_squares = posterior.compute_principal_axes()
    is_weak = mean_squares < MAX_NOISE_COMPONENT_SNR * posterior.noise_variance.mean()
    if not is_weak.any():
        return 0.0
    for rows, oriented in zip(entries.by_axis, (estimate, estimate.T), strict=True):
        # `rows.predict` would load Numba, which takes longer than the whole fit of a table.
        residuals = rows.values - oriented.at(rows.entry_rows, rows.indices)
        separated = np.insert(residuals, 1 + np.flatnonzero(np.diff(rows.indices) != 1), np.nan)
        if measure_neighbor_correlation(separated).exceeds(MIN_RESIDUAL_CORRELATION):
            scaled_right = estimate.right * (scaling.scales[:-1, None] / scaling.scales.max())
            weak = LowRank(estimate.left @ left[:, is_weak], scaled_right @ right[:, is_weak])
            relative_norm = weak.norm() / LowRank(estimate.left, scaled_right).norm()
            return relative_norm if relative_norm**2 < MAX_ABSORBED_FRACTION else 0.0
    return 0.0


def _is_symmetric(entries: SampledMatrix, scaling: CompletionScaling) -> bool:
    rows, cols = entries.by_axis
    if not (
        np.array_equal(rows.indptr, cols.indptr) and np.array_equal(rows.indices, cols.indices)
    ):
        return False
    scales = scaling.scales
    return np.allclose(
        rows.values * scales[rows.indices], cols.values * scales[cols.entry_rows], atol=0
    )


def _find_clipped_entries(entries: SampledMatrix, scales: Array) -> Array:
    """Return a mask of the entries that accumulate at a nonzero minimum or maximum."""
    is_clipped = np.zeros(len(entries), bool)
    if entries.dtype.kind == "c":
        return is_clipped
    values = entries.rows.values * scales[entries.rows.indices]
    tolerance = 10 * np.finfo(entries.dtype).eps
    for signed in values, -values:
        limit = signed.max()
        is_extreme = signed >= limit - tolerance * abs(limit)
        count = is_extreme.sum()
        if limit and max(MIN_CLIPPED_COUNT, MIN_CLIPPED_FRACTION * len(values)) <= count < len(
            values
        ):
            next_count = np.isclose(signed, signed[~is_extreme].max(), tolerance, 0).sum()
            if count > MIN_CLIPPED_RATIO * next_count and not entries.is_ordinal:
                is_clipped |= is_extreme
    return is_clipped


def _check_fit(
    fit: CompletionFit,
    scaling: CompletionScaling,
    user_rank: int | None,
    has_user_features: bool,
    is_reproduced: bool,
) -> Assessment[Evidence]:
    """Return the best verdict that the pattern and the hold-out test allow.

    Features can determine rows and columns that the entries do not. With `has_user_features`, a
    passed hold-out test therefore overrides the checks of the sparsity pattern.
    """
    entries = fit.entries
    rank = fit.posterior.rank
    row_labels, col_labels = label_components(entries)
    cell_counts = np.bincount(row_labels) * np.bincount(col_labels)
    cell_fractions = cell_counts / np.prod(entries.shape, dtype=float)
    largest_component = cell_fractions.argmax()
    disconnected = row_labels != largest_component, col_labels != largest_component

    is_overdetermined = entries.count_parameters(rank) < len(entries)
    exact_assessment = None
    if is_reproduced and is_overdetermined:
        exact_assessment = _assess_exact_fit(fit, scaling, disconnected)
    is_identified = exact_assessment and exact_assessment.best_verdict is not Verdict.UNRELIABLE
    holdout = None
    if fit.refit and (not is_reproduced or (has_user_features and not is_identified)):
        holdout = Holdout.from_refit(entries, fit.refit)
    if has_user_features and holdout and holdout.beats_baseline:
        empty_masks = np.zeros_like(disconnected[0]), np.zeros_like(disconnected[1])
        return _assess_holdout(fit, scaling, Evidence(empty_masks, holdout))

    details = Evidence(disconnected, holdout)
    is_fully_observed = len(entries) == scaling.shape[0] * scaling.shape[1]
    if is_reproduced and is_fully_observed:
        reason = "Every entry is observed, and reproduced."
        return Assessment(Verdict.EXACT, reason, details=Evidence(disconnected))
    if not (is_fully_observed or is_overdetermined) and (
        user_rank or is_reproduced or _is_interpolating(holdout, fit.posterior)
    ):
        reason = _format_underdetermined(entries, user_rank or rank, bool(user_rank))
        return Assessment(Verdict.UNRELIABLE, reason, details=details)
    if 1 - cell_fractions.max() > MAX_UNDETERMINED_FRACTION:
        reason = (
            f"The entries form {len(cell_fractions):,} disconnected components that share no row "
            "or column, so the values between them are undetermined: add entries that link them."
        )
        return Assessment(Verdict.UNRELIABLE, reason, details=details)
    return exact_assessment or _assess_holdout(fit, scaling, details)


def _is_interpolating(holdout: Holdout | None, posterior: Posterior) -> bool:
    """Return whether the held-out error is large, and noise explains under 30% of its variance."""
    if holdout is None or holdout.rmse < 0.5 * holdout.baseline_rmse:
        return False
    return bool(holdout.compute_noise_fraction(posterior) < 0.3)


def _format_underdetermined(entries: SampledMatrix, rank: int, is_user_rank: bool) -> str:
    remedy = "Decrease the rank, or leave it unset" if is_user_rank else "Observe more entries"
    return (
        f"Rank {rank} is too high for so few entries ({len(entries):,}): the model has "
        f"{rank * (sum(entries.shape) - rank):,} degrees of freedom, and fits any values. {remedy}."
    )


def _assess_exact_fit(
    fit: CompletionFit, scaling: CompletionScaling, disconnected: tuple[Array, Array]
) -> Assessment[Evidence]:
    """Assess a fit that reproduces its entries, by the local uniqueness of the solution."""
    entries = fit.entries
    rank = fit.posterior.rank
    cell_count = entries.shape[0] * entries.shape[1]
    row_mask, col_mask = disconnected
    if entries.norm and len(entries) < cell_count:
        free_rows, free_cols = find_undetermined(entries, fit.posterior.estimate)
        row_mask, col_mask = row_mask | free_rows, col_mask | free_cols
    if fit.outliers is not None:
        # A row or column with at most `rank` entries would also reproduce an outlier.
        row_mask = row_mask | (entries.rows.counts <= rank)
        col_mask = col_mask | (entries.cols.counts <= rank)
    details = Evidence((row_mask, col_mask))
    determined_shape = int((~row_mask).sum()), int((~col_mask).sum())

    finding = f"A matrix of rank {rank} reproduces every entry"
    if fit.outliers is not None and fit.outliers.nnz:
        finding += f" but {fit.outliers.nnz:,} outliers"
    if determined_shape == scaling.shape:
        residual_dof = len(entries) - entries.count_parameters(rank)
        reason = (
            f"{finding}, and is unique: the {len(entries):,} entries exceed its degrees of "
            f"freedom by {residual_dof:,}."
        )
        return Assessment(Verdict.EXACT, reason, details=details)
    cause = "have too few entries to be determined"
    if disconnected[0].any():
        cause = "are disconnected from the rest"
    reason = (
        f"{finding}, but {scaling.shape[0] - determined_shape[0]:,} of the rows and "
        f"{scaling.shape[1] - determined_shape[1]:,} of the columns {cause}: observe more "
        "entries in those that weak_rows and weak_cols list."
    )
    if determined_shape[0] * determined_shape[1] < (1 - MAX_UNDETERMINED_FRACTION) * cell_count:
        return Assessment(Verdict.UNRELIABLE, reason, details=details)
    return Assessment(Verdict.APPROXIMATE, reason, details=details)


def _assess_holdout(
    fit: CompletionFit, scaling: CompletionScaling, details: Evidence
) -> Assessment[Evidence]:
    holdout = details.holdout
    if holdout is None:
        cause = "the fit was interrupted" if fit.run.interrupted else "there are too few of them"
        reason = f"The entries are not reproduced, and no hold-out test was possible: {cause}."
        return Assessment(Verdict.UNRELIABLE, reason, details=details)
    # The test pools the columns in internal units, so the reason must not pool them in the user's.
    scale, unit = scaling.scales[0], ""
    if np.ptp(scaling.scales[:-1]):
        scale, unit = 1.0, " standard deviations of a column"
    finding = (
        f"Rank {fit.posterior.rank} predicts {len(holdout.values):,} held-out entries with error "
        f"{scale * holdout.rmse:.3g}{unit}, against {scale * holdout.baseline_rmse:.3g} for the "
        "column means"
    )
    advice = "more entries would lower it"
    cause = "there are too few entries, or they have no low-rank structure"
    if not fit.run.converged:
        advice = cause = "the fit was stopped early, so allow more iterations"
    elif fit.posterior.is_random_walk:
        advice = "the rows are random walks with no low rank, so their increments were modelled"
    elif fit.posterior.noise_scales is not None:
        advice = "the noise is uneven or heavy-tailed, so noisy entries were downweighted"
    is_passed = holdout.beats_baseline
    if not is_passed and holdout.has_constant_columns and fit.run.converged:
        is_passed = True
        advice = "the rows differ only by noise, which is small beside those means"
    baseline = BaselineCheck(
        is_passed, f"{finding}, which is not a significant improvement: {cause}."
    )
    return Assessment(
        Verdict.APPROXIMATE, f"{finding}; {advice}.", baseline=baseline, details=details
    )


def _extend_factors(
    fit: CompletionFit,
    scaling: CompletionScaling,
    undetermined: tuple[Array, Array],
    inflation: float,
    designs: Sequence[DesignMatrix | None],
) -> SlotPosterior:
    slot_scaling = scaling
    means, covariances = [], []
    for axis, factor in enumerate(fit.posterior.factors):
        if designs[axis] is not None:
            slot_scaling = slot_scaling.assign_empty_slots(axis)
        empty_means, prior_covariance = predict_empty_slots(
            fit.entries, scaling, axis, factor, designs[axis]
        )
        mean = np.vstack([factor.mean, empty_means], dtype=fit.entries.dtype)
        means.append(mean)
        covariances.append(
            _build_slot_covariances(
                factor, undetermined[axis], inflation, prior_covariance, len(mean)
            )
        )
    return SlotPosterior(slot_scaling, LowRank(*means), (covariances[0], covariances[1]))


def _build_slot_covariances(
    factor: FactorPosterior,
    is_undetermined: Array,
    inflation: float,
    prior_covariance: Array,
    slot_count: int,
) -> Array:
    """Return single-precision covariances, with the prior's for empty and undetermined slots."""
    dtype = np.complex64 if np.iscomplexobj(factor.mean) else np.float32
    solved_count = len(is_undetermined)
    covariances = np.empty((slot_count, *factor.covariance.shape[1:]), dtype)
    np.multiply(factor.covariance, inflation, out=covariances[:solved_count], casting="same_kind")
    uses_prior = np.pad(is_undetermined, (0, slot_count - solved_count), constant_values=True)
    covariances[uses_prior] = (
        prior_covariance.diagonal() if factor.is_diagonal else prior_covariance
    )
    return covariances


def _estimate_relative_error(slots: SlotPosterior) -> float:
    """Return ``sqrt(Σ variance / Σ (mean² + variance))`` over all cells, in user units."""
    scaling, factors, covariances = slots
    squared_scales = (scaling.scales / scaling.scales.max()) ** 2
    slot_weights = (
        np.bincount(scaling.row_slots, minlength=factors.shape[0]),
        squared_scales * np.bincount(scaling.col_slots, minlength=factors.shape[1]),
    )
    mean_square, variance = compute_cell_moments(factors, covariances, slot_weights)
    relative_error = (variance / (mean_square + variance)) ** 0.5 if mean_square else 0
    return max(relative_error, float(np.finfo(factors.dtype).eps))
