"""The verdict and error estimate of a matrix fitted to linear measurements."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.assessment import Assessment, BaselineCheck
from altmin.core.driver import RunOutcome
from altmin.core.holdout import beats_baseline, compute_holdout_size, select_random
from altmin.core.lowrank import LowRank
from altmin.core.nonlinearity import NONLINEARITY_REMEDY
from altmin.core.result import Verdict, get_working_precision
from altmin.solvers.sensing.error_estimate import (
    estimate_nonlinearity_error,
    estimate_relative_error,
    estimate_unmeasured_error,
    find_residual_components,
    linearize_fit,
)
from altmin.solvers.sensing.gauss_newton import SensingFit
from altmin.solvers.sensing.problem import MatrixSensingProblem
from altmin.solvers.sensing.scaling import SensingScaling
from altmin.solvers.sensing.uniqueness import assess_rigidity

# The holdout has at most a fifth of the residual degrees of freedom, or this many measurements.
MIN_HOLDOUT_SIZE = 4
# The `target_size` of `compute_holdout_size`.
DEFAULT_HOLDOUT_SIZE = 200
# The ratio of measurements to parameters that reasons recommend, as docs/sensing.md does.
SAFE_OVERSAMPLING = 1.5

_EARLY_STOP_REMEDY = "the fit was stopped early, so allow more iterations"

type Refit = Callable[[MatrixSensingProblem], LowRank]


def assess_fit(
    problem: MatrixSensingProblem,
    fit: SensingFit,
    scaling: SensingScaling,
    run: RunOutcome[LowRank, Any],
    requested_rank: int | None,
    refit: Refit | None,
) -> Assessment[None]:
    """Assess `fit`. `refit` solves a subset of `problem`, and None disables the holdout test."""
    residual_norm = fit.residual_norm
    noise_std = residual_norm / (len(problem) * fit.ridge.dof_fraction) ** 0.5
    is_exact = fit.is_exact(problem)
    rank = max(fit.rank if is_exact else requested_rank or 1, 1)
    is_exact_at_full_rank = is_exact and fit.rank == min(problem.shape)
    assessment: Assessment[None]
    if problem.count_parameters(rank) >= problem.equation_count and not is_exact_at_full_rank:
        reason = _format_underdetermined_reason(problem, rank, requested_rank)
        assessment = Assessment(Verdict.UNRELIABLE, reason)
    elif not problem.norm:
        assessment = _assess_zero_measurements(problem)
    elif is_exact:
        assessment = _assess_exact_fit(problem, fit, scaling, residual_norm / problem.norm)
    elif not fit.rank:
        assessment = Assessment(Verdict.UNRELIABLE, "No low-rank matrix explains the measurements.")
    else:
        assessment = _assess_noisy_fit(problem, fit, scaling, run, noise_std, requested_rank, refit)
    if (scales := problem.weighting.scales) is not None:
        # Report the noise of the unweighted measurements.
        noise_std *= compute_rms(fit.residual / scales) / (compute_rms(fit.residual) or 1)
    return replace(assessment, noise_level=noise_std * scaling.scale)


def _assess_zero_measurements(problem: MatrixSensingProblem) -> Assessment[None]:
    summary = "Every measurement is zero, so the estimate is zero"
    if not problem.probe_measurements.any():
        return Assessment(Verdict.UNRELIABLE, f"{summary}, but A is zero too.")
    return Assessment(Verdict.EXACT, f"{summary}, which is the unique solution of rank 0.", 0.0)


def _compute_counting_limit(problem: MatrixSensingProblem, rank: int) -> int:
    """Return the number of measurements whose equations equal the parameters of `rank`."""
    return problem.count_parameters(rank) * len(problem) // problem.equation_count


def _format_underdetermined_reason(
    problem: MatrixSensingProblem, rank: int, requested_rank: int | None
) -> str:
    alternative = " Alternatively, decrease `rank`." if requested_rank and rank > 1 else ""
    return (
        f"The problem is underdetermined: {len(problem):,} measurements are too few, because "
        f"{_format_requirement(problem, rank)}.{alternative}"
    )


def _format_requirement(problem: MatrixSensingProblem, rank: int) -> str:
    limit = _compute_counting_limit(problem, rank)
    recommended = math.ceil(SAFE_OVERSAMPLING * limit)
    return f"rank {rank} needs over {limit:,}, and about {recommended:,} for reliable recovery"


def _assess_exact_fit(
    problem: MatrixSensingProblem,
    fit: SensingFit,
    scaling: SensingScaling,
    relative_residual: float,
) -> Assessment[None]:
    """Assess a fit that reproduces the measurements, by testing its uniqueness."""
    rigidity = assess_rigidity(problem, fit.svd, scaling)
    counting_limit = _compute_counting_limit(problem, fit.rank)
    summary = f"A matrix of rank {fit.rank} reproduces all {len(problem):,} measurements"
    if not rigidity.is_redundant:
        cause = (
            "some are duplicates" if rigidity.is_isolated else "they leave part of it undetermined"
        )
        remedy = (
            f"it needs over {counting_limit:,} independent measurements that cover every row and "
            "column"
        )
        if not problem.psd and _is_transpose_invariant(problem):
            remedy = "its transpose has the same measurements, so pass psd=True for a covariance"
        return Assessment(Verdict.UNRELIABLE, f"{summary}, but {cause}: {remedy}.")
    error = float(rigidity.amplification * max(relative_residual, np.finfo(problem.dtype).eps))
    if not rigidity.is_unique:
        reason = f"{summary}, but too few are redundant to exclude another solution: take more."
        return Assessment(Verdict.APPROXIMATE, reason, error)
    if error > 500 * get_working_precision(problem.dtype):
        reason = (
            f"{summary}, but they are ill-conditioned, so its relative error may be {error:.1g}."
        )
        return Assessment(Verdict.APPROXIMATE, reason, error)
    residual_dof = len(problem) - counting_limit
    reason = f"{summary} with {residual_dof:,} residual degrees of freedom, and is unique."
    return Assessment(Verdict.EXACT, reason, error)


def _is_transpose_invariant(problem: MatrixSensingProblem) -> bool:
    """Return whether X and its transpose have the same measurements, by a random probe."""
    if problem.shape[0] != problem.shape[1]:
        return False
    X = problem.draw_random_matrix()
    return compute_rms(problem.forward(X - X.T)) < 1e-4 * compute_rms(problem.probe_measurements)


def _assess_noisy_fit(
    problem: MatrixSensingProblem,
    fit: SensingFit,
    scaling: SensingScaling,
    run: RunOutcome[LowRank, Any],
    noise_std: float,
    requested_rank: int | None,
    refit: Refit | None,
) -> Assessment[None]:
    """Assess a fit with a nonzero residual, by comparing its predictions with the mean of y."""
    y = problem.weighted_y[problem.observed_mask]
    baseline_error = compute_rms(y - y.mean())
    prediction_error = noise_std / fit.ridge.dof_fraction**0.5
    # A fit can absorb a few outliers without generalising, so trim the largest 1% of deviations.
    trimmed_std = compute_rms(np.sort(np.abs(y - y.mean()))[: -1 - len(y) // 100])
    is_oversampled = 2 * problem.count_parameters(fit.rank) < problem.equation_count
    remedy = _format_remedy(problem, run, requested_rank)
    if is_oversampled and prediction_error < 0.6 * trimmed_std:
        # Overfitting cannot explain this residual at over two equations per parameter.
        is_significant = True
        claim = "is expected to predict new measurements"
    elif refit and (holdout := _compute_holdout_residuals(problem, fit.rank, refit)):
        residuals, baseline_residuals = holdout
        is_significant = beats_baseline(abs_squared(residuals), abs_squared(baseline_residuals))
        prediction_error = compute_rms(residuals)
        baseline_error = compute_rms(baseline_residuals)
        claim = f"predicts {len(residuals):,} held-out measurements"
    else:
        cause = "too few degrees of freedom remain for" if refit else "an interrupt prevented"
        reason = f"The residual is nonzero, and {cause} a holdout test: {remedy}."
        return Assessment(Verdict.UNRELIABLE, reason)
    summary = (
        f"Rank {fit.rank} {claim} with error {prediction_error * scaling.scale:.3g}, against "
        f"{baseline_error * scaling.scale:.3g} for their mean"
    )
    baseline = BaselineCheck(
        is_significant, f"{summary}, which is not a significant improvement: {remedy}."
    )
    if not baseline.passed:
        return Assessment(Verdict.APPROXIMATE, f"{summary}.", baseline=baseline)

    omitted = find_residual_components(problem, fit)
    model = linearize_fit(problem, fit)
    noise_error = estimate_relative_error(model, noise_std, scaling, omitted)
    unmeasured_error = estimate_unmeasured_error(model, fit, scaling, noise_error)
    gain_error = estimate_nonlinearity_error(problem, fit)
    error = math.hypot(max(noise_error, unmeasured_error), gain_error)
    if not run.converged:
        advice = _EARLY_STOP_REMEDY
    elif omitted.rank and fit.rank == requested_rank:
        advice = "a higher rank would reduce the error"
    elif unmeasured_error > max(noise_error, gain_error):
        advice = "A barely measures part of the matrix, so cover every row and column"
    elif gain_error > noise_error / 2:
        advice = NONLINEARITY_REMEDY
    else:
        advice = "more measurements would reduce the error"
    reason = f"{summary}; {advice}."
    return Assessment(Verdict.APPROXIMATE, reason, error, baseline=baseline, remedy=advice)


def _format_remedy(
    problem: MatrixSensingProblem, run: RunOutcome[LowRank, Any], requested_rank: int | None
) -> str:
    """Describe the likely cause of a failed baseline test."""
    if not run.converged:
        return _EARLY_STOP_REMEDY
    rank = requested_rank or min(problem.get_max_identifiable_rank() + 1, *problem.shape)
    if SAFE_OVERSAMPLING * _compute_counting_limit(problem, rank) < len(problem):
        return "the noise is too strong, or the rank is higher"
    return (
        f"the noise is too strong, or {len(problem):,} measurements are too few "
        f"({_format_requirement(problem, rank)})"
    )


def _compute_holdout_residuals(
    problem: MatrixSensingProblem, rank: int, refit: Refit
) -> tuple[Array, Array] | None:
    """Return the held-out residuals of a refit, and those of the training set's mean.

    Return None if the holdout would use all residual degrees of freedom.
    """
    residual_dof = len(problem) - _compute_counting_limit(problem, rank)
    holdout_size = compute_holdout_size(
        len(problem),
        divisor=20,
        target_size=DEFAULT_HOLDOUT_SIZE,
        min_divisor=1,
        max_size=max(residual_dof // 5, MIN_HOLDOUT_SIZE),
    )
    if residual_dof <= holdout_size:
        return None
    observed_indices = np.flatnonzero(problem.observed_mask)
    holdout_indices = select_random(observed_indices, holdout_size, problem.rng)
    training_mask = np.ones(len(problem.y), bool)
    training_mask[holdout_indices] = False
    training_problem = problem.select_measurements(training_mask)
    baseline_residuals = (
        problem.weighted_y[holdout_indices]
        - problem.weighted_y[training_problem.observed_mask].mean()
    )
    return problem.residual(refit(training_problem))[holdout_indices], baseline_residuals
