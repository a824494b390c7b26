"""Assessment of a reduced-rank regression."""

from collections.abc import Callable

import numpy as np

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.assessment import Assessment, BaselineCheck
from altmin.core.result import Verdict, get_working_precision
from altmin.solvers.regression.fitting import RegressionFit
from altmin.solvers.regression.holdout import HoldoutLosses
from altmin.solvers.regression.model_errors import (
    ModelError,
    compute_decay_factor,
    find_model_errors,
)

# Above this many measurements per parameter, the training residual predicts the test error.
AMPLE_OVERSAMPLING = 5
# The reason names a model error that exceeds this fraction of the posterior variance.
MIN_CAUSE_FRACTION = 0.25


def assess_fit(
    regression_fit: RegressionFit, run_cross_validation: Callable[[], HoldoutLosses | None]
) -> Assessment[None]:
    """Assess `regression_fit` from its residual, or else by cross-validation.

    `run_cross_validation` may blend `regression_fit` with ridge regression, in place.
    """
    design = regression_fit.design
    run = regression_fit.run
    rank = regression_fit.estimate.rank
    measurement_count = int(regression_fit.problem.observed_counts.sum())
    is_exact_fit = regression_fit.relative_residual <= get_working_precision(
        regression_fit.options.dtype
    )
    model_errors = [] if is_exact_fit else find_model_errors(regression_fit)
    target_rank = regression_fit.options.rank or max(rank, 1)
    intercept_count = regression_fit.output_count * regression_fit.options.intercept
    parameter_count = (
        target_rank * (design.feature_count + regression_fit.output_count - target_rank)
        + intercept_count
    )
    min_sample_count = design.feature_count + regression_fit.options.intercept
    remedy = "more samples would help"
    if not run.converged:
        remedy = "the fit stopped before converging, so increase max_iter"
    elif measurement_count <= parameter_count or design.sample_count < min_sample_count:
        remedy = (
            f"{measurement_count:,} measurements in {design.sample_count:,} samples are too few "
            f"to determine rank {target_rank}, which needs over {parameter_count:,} in "
            f"at least {min_sample_count:,} samples"
        )
    elif _estimate_truncation_error(regression_fit).any():
        remedy = "the residual contains signal, so a higher rank would help"
    elif model_errors:
        largest = max(model_errors, key=lambda model_error: model_error.squared_errors.sum())
        if (
            largest.squared_errors.sum()
            > MIN_CAUSE_FRACTION * regression_fit.posterior.variance.sum()
        ):
            remedy = largest.remedy
    is_well_sampled = (
        measurement_count > AMPLE_OVERSAMPLING * parameter_count
        and design.sample_count > AMPLE_OVERSAMPLING * min_sample_count
    )
    error_bound = np.inf
    if (
        is_exact_fit
        and measurement_count > parameter_count
        and design.sample_count >= min_sample_count
    ):
        error_bound, remedy = _bound_exact_fit_error(regression_fit)
        if not remedy:
            reason = (
                f"Coefficients of rank {rank} reproduce all {measurement_count:,} measurements, "
                f"and are unique, with {measurement_count - parameter_count:,} residual "
                "degrees of freedom."
            )
            return Assessment(Verdict.EXACT, reason, error_bound)
    if rank and is_well_sampled and not is_exact_fit:
        inflation = (measurement_count + parameter_count) / (measurement_count - parameter_count)
        explained_fraction = 1 - inflation * abs_squared(
            regression_fit.residual_matrix
        ).sum() / _compute_total_variation(regression_fit)
        if explained_fraction > 0.2:
            description = (
                f"Rank {rank} should explain {explained_fraction:.1%} of the variance of "
                "new samples"
            )
            return _build_approximate_assessment(
                description, remedy, _estimate_error(regression_fit, model_errors)
            )
    needs_holdout = rank or (regression_fit.may_blend and not is_well_sampled)
    holdout_losses = run_cross_validation() if needs_holdout and not run.interrupted else None
    error = _estimate_error(regression_fit, model_errors)
    if is_exact_fit and error is not None and error < 1e-4:
        # The posterior variance is local, and ignores other coefficients that fit equally well.
        error = error_bound if error_bound < np.inf else None
    if not regression_fit.estimate.rank:
        reason = f"The features explain no more of the outputs than chance would: {remedy}."
        return Assessment(Verdict.UNRELIABLE, reason, error)
    if holdout_losses is None:
        return Assessment(Verdict.UNRELIABLE, f"No samples could be held out: {remedy}.", error)
    description = (
        f"Rank {regression_fit.estimate.rank} explains {max(holdout_losses.relative_gain, 0):.1%} "
        f"of the variance of {len(holdout_losses.losses):,} held-out samples"
    )
    baseline = BaselineCheck(
        holdout_losses.has_significant_gain(),
        f"{description}, which is no significant gain: {remedy}.",
    )
    return _build_approximate_assessment(description, remedy, error, baseline)


def _build_approximate_assessment(
    description: str, remedy: str, error: float | None, baseline: BaselineCheck | None = None
) -> Assessment[None]:
    """Build an assessment whose reason describes the predictions, even if `error` is too large."""
    return Assessment(
        Verdict.APPROXIMATE,
        f"{description}; {remedy}.",
        error,
        baseline=baseline,
        remedy=f"the coefficients are uncertain, although r{description[1:]}; {remedy}",
    )


def _compute_total_variation(regression_fit: RegressionFit) -> float:
    """Return the total sum of squares of the outputs about their means."""
    values = regression_fit.measurements.values
    totals = abs_squared(values.sum(0)) / np.maximum(regression_fit.problem.observed_counts, 1)
    return max(float(abs_squared(values).sum() - totals.sum()), 1e-300)


def _to_relative_error(regression_fit: RegressionFit, squared_errors: Array) -> float | None:
    """Convert each output's squared coefficient error to a relative error in the user's units."""
    estimate_norm = regression_fit.to_user_units(regression_fit.estimate).norm()
    error_norm = compute_rms(
        np.sqrt(squared_errors * len(squared_errors)) * regression_fit.output_scale
    ) * compute_rms(1 / regression_fit.design.scale)
    return error_norm / estimate_norm if estimate_norm else None


def _estimate_truncation_error(regression_fit: RegressionFit) -> Array:
    """Estimate the squared norm of each output's coefficients that a specified rank omits."""
    design = regression_fit.design
    counts = np.maximum(regression_fit.problem.observed_counts, 1)
    if (
        not regression_fit.estimate.rank
        or regression_fit.estimate.rank != regression_fit.options.rank
    ):
        return np.zeros(regression_fit.output_count)
    observed_fraction = counts / design.sample_count
    noise = abs_squared(regression_fit.residual_matrix).sum(0) / counts
    noise_energy = design.energy.sum() * observed_fraction * noise
    excess = abs_squared(design.adjoint(regression_fit.residual_matrix)).sum(0) - noise_energy
    if excess.sum() < 0.2 * noise_energy.sum():
        return np.zeros(regression_fit.output_count)
    return np.maximum(excess, 0) / (abs_squared(design.energy).mean() * observed_fraction**2)


def _compute_unpooled_variance(regression_fit: RegressionFit) -> Array:
    """Return the posterior variance at each output's own noise level, instead of the pooled one.

    The pooled noise variance is too high for the outputs of largest scale.
    """
    posterior = regression_fit.posterior
    counts = regression_fit.problem.observed_counts
    residual_dof = counts - posterior.dof
    if regression_fit.design.sample_count <= regression_fit.design.feature_count:
        return posterior.variance
    output_variances = abs_squared(regression_fit.residual_matrix).sum(0) / np.maximum(
        residual_dof, 1
    )
    return posterior.variance * np.where(
        residual_dof > 2, output_variances * posterior.precision, 1
    )


def _estimate_error(regression_fit: RegressionFit, model_errors: list[ModelError]) -> float | None:
    """Return the relative error from the posterior, the model and the unobserved outputs."""
    squared_errors = _compute_unpooled_variance(regression_fit) * compute_decay_factor(
        regression_fit
    )
    squared_errors = squared_errors + _estimate_truncation_error(regression_fit)
    squared_errors += sum(model_error.squared_errors for model_error in model_errors)
    if (error := _to_relative_error(regression_fit, squared_errors)) is None:
        return None
    # An unobserved output is assumed to have coefficients of typical size.
    unobserved_fraction = np.mean(regression_fit.problem.observed_counts == 0)
    error = np.hypot(error, np.sqrt(unobserved_fraction / (1 - unobserved_fraction)))
    # The error is orthogonal to the estimate, so ‖truth‖² = ‖estimate‖² (1 + error²).
    return float(error / np.hypot(1, error))


def _bound_exact_fit_error(regression_fit: RegressionFit) -> tuple[float, str]:
    """Return the error bound of a zero-residual fit, and why it is not exact ("" if it is)."""
    design = regression_fit.design
    counts = regression_fit.problem.observed_counts
    rank = regression_fit.estimate.rank
    if (design_rank := int((design.energy > 0).sum())) < design.feature_count:
        return np.inf, (
            f"the {design.feature_count:,} features span only {design_rank:,} directions, so drop "
            "the constant and duplicate ones to determine the coefficients"
        )
    if weak_count := int((counts < max(rank, 1) + regression_fit.options.intercept).sum()):
        return np.inf, f"observe more of the {weak_count:,} outputs that weak_outputs lists"
    amplification = 1.0
    if rank and not (design.is_orthogonal and regression_fit.problem.is_complete):
        amplification = regression_fit.measurements.estimate_amplification(regression_fit.estimate)
    elif not rank and not (design.is_orthogonal and regression_fit.problem.is_complete):
        amplification = 1.0 if counts.min() > design.feature_count else np.inf
    if amplification == np.inf:
        return np.inf, "other coefficients of that rank fit equally well, so add measurements"
    rounding = np.finfo(regression_fit.options.dtype).eps ** 2 * counts / 16
    residual = (abs_squared(regression_fit.residual_matrix).sum(0) + rounding) * amplification**2
    observed_fraction = counts.sum() / regression_fit.residual_matrix.size
    error_bound = (
        _to_relative_error(
            regression_fit, residual * np.mean(1 / design.energy) / observed_fraction
        )
        or 0.0
    )
    if error_bound > 300 * get_working_precision(regression_fit.options.dtype):
        return error_bound, "the features are too collinear to determine the coefficients precisely"
    return error_bound, ""
