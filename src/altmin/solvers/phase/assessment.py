"""The assessment of each recovered signal, and of the batch."""

import numpy as np
from numpy.typing import ArrayLike

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.assessment import (
    Assessment,
    decide_verdict,
    describe_excess_error,
    exceeds_error_limit,
    summarize_batch,
)
from altmin.core.result import Verdict
from altmin.solvers.phase import reasons, uniqueness
from altmin.solvers.phase.convolution_ambiguity import may_be_convolution
from altmin.solvers.phase.magnitudes import TINY, compute_squared_row_norms
from altmin.solvers.phase.multistart import MultiStartSearch
from altmin.solvers.phase.noise import apply_noise_model
from altmin.solvers.phase.problem import PhaseProblem
from altmin.solvers.phase.residual_effects import (
    BIAS_PER_TREND,
    ResidualEffects,
    measure_residual_effects,
    measure_row_correlation,
)
from altmin.solvers.phase.search import MIN_VOTES, BlockSearch
from altmin.solvers.phase.sparse_attempts import compute_detection_threshold

# A noisy estimate is unreliable if its held-out residual exceeds this fraction of the residual
# of the baseline, which predicts the mean magnitude.
MAX_BASELINE_RATIO = 0.85
# The largest error of an exact estimate, as a multiple of the working precision.
MAX_EXACT_ERROR_RATIO = 100
# Limits the factor by which correlated residuals raise an error estimate to 4.4.
MAX_CORRELATION = 0.9


def assess_signals(
    search: MultiStartSearch, x: Array | None, is_stopped: bool, model_errors: Array
) -> list[Assessment[str]]:
    """Assess each signal.

    Parameters
    ----------
    search
        The default method's search, whose estimates are the reference for those in `x`.
    x
        The estimates, one per row, or None to assess those of `search`.
    is_stopped
        Whether the run was interrupted or did not converge.
    model_errors
        The relative error of each signal from estimated parameters of the measurement model.

    Returns
    -------
    list of Assessment
        `details` names the noise model. `noise_level` refers to the magnitudes or intensities,
        whichever were measured, in internal units. An unknown error is NaN.
    """
    estimates = [block.x for block in search.blocks]
    boundaries = np.cumsum([len(rows) for rows in estimates])[:-1]
    if x is not None:
        estimates = np.split(x, boundaries)
    assessments = search.problem.operator.executor.map(
        lambda arguments: _assess_block(*arguments, is_stopped),
        list(zip(search.blocks, estimates, np.split(model_errors, boundaries), strict=True)),
    )
    return [assessment for block in assessments for assessment in block]


def assess_batch(
    assessments: list[Assessment[str]], weights: Array, noise_levels: Array
) -> Assessment[Array]:
    """Combine `assessments`, with errors weighted by `weights`. `details` holds the verdicts."""
    errors = np.array([assessment.error_estimate for assessment in assessments])
    error = compute_rms(errors * weights) / (compute_rms(weights) or 1)
    decisions = [decide_verdict(assessment) for assessment in assessments]
    order = list(Verdict)
    severities = [
        (order.index(decision.verdict), signal_error)
        for decision, signal_error in zip(decisions, np.nan_to_num(errors), strict=True)
    ]
    worst_index = severities.index(max(severities))
    verdicts = np.array([decision.verdict.value for decision in decisions])
    verdict, reason = summarize_batch(verdicts, worst_index, decisions[worst_index].reason)
    error_estimate = error if np.isfinite(errors).all() else None
    return Assessment(verdict, reason, error_estimate, compute_rms(noise_levels), details=verdicts)


def _assess_block(
    search: BlockSearch, x: Array, model_errors: Array, is_stopped: bool
) -> list[Assessment[str]]:
    problem = search.problem
    is_reproduced = search.residual_rms <= problem.precision
    reference = search.x
    distances = np.zeros(len(x))
    if x is not search.x:
        residual_rms = problem.data.compute_residual_rms(problem.operator.forward(x))
        is_reproduced = residual_rms <= problem.precision
        uses_search = (~is_reproduced | problem.is_fourier) & (search.votes > 0)
        reference = np.where(uses_search[:, None], search.x, x)
        distances = problem.compute_distances(x, reference)
    checks = _BlockChecks(problem, reference)
    checks.check_measurement_counts()
    checks.check_search(search, is_stopped)
    other_errors = np.hypot(model_errors, search.alternative_distance * checks.is_noisy)
    errors = checks.estimate_errors(search.agreement_distance, other_errors)
    checks.check_uniqueness()
    distance_reason = reasons.STOPPED if is_stopped else reasons.LOCAL_MINIMUM
    checks.reject_rows(exceeds_error_limit(distances), distance_reason)
    errors = np.hypot(errors, distances)
    noise_levels, noise_models = checks.estimate_noise()

    assessments = []
    for row, error in enumerate(errors):
        verdict, reason = checks.decide_row(row, error, is_reproduced[row])
        error_estimate = np.nan if verdict == Verdict.UNRELIABLE else error
        assessments.append(
            Assessment(
                verdict, reason, error_estimate, noise_levels[row], details=noise_models[row]
            )
        )
    return assessments


class _BlockChecks:
    """The checks on the estimates `x`, which record each row's first failure."""

    def __init__(self, problem: PhaseProblem, x: Array) -> None:
        A = problem.operator
        data = problem.data
        self.problem = problem
        self.x = x
        self.z = A.forward(x)
        self.residual_rms = data.compute_residual_rms(self.z)
        self.is_noisy = self.residual_rms > problem.precision
        self.is_empty = bool(problem.sparsity) and not x.any()
        """Whether `x` is a sparse estimate with no non-zeros."""
        self.support = np.ones(x.shape[1], bool)
        self.restricted_operator = A
        if (problem.sparsity or problem.is_fourier) and x.any():
            self.support = x[0] != 0
            self.restricted_operator = A.restrict_support(self.support)
        self.entry_count = (self.restricted_operator if problem.sparsity else A).shape[1]
        self.parameter_count = int(A.count_parameters(0 if self.is_empty else self.entry_count))
        self.residual_dof = A.count_distinct_measurements(data) - self.parameter_count
        leverage = A.count_parameters(self.support.sum()) / data.valid_counts
        self.noise_fraction = np.sqrt(np.maximum(1 - leverage, 1e-3))
        """The expected residual RMS, divided by the standard deviation of the noise."""
        self.weighted_data = apply_noise_model(problem, self.z) if self.is_noisy.any() else data
        self.residual, self.u = self.weighted_data.linearize(self.z)
        self.effects = ResidualEffects()
        if self.is_noisy.any():
            rows = np.flatnonzero(self.is_noisy)
            self.effects = measure_residual_effects(data[rows], self.z[rows], self.residual[rows])
        self.remedy = reasons.NOISE_REMEDY
        if self.effects.is_significant:
            self.remedy = reasons.describe_model_error(self.effects, problem)
        self.failure_reasons = np.full(len(x), "", object)

    def reject_rows(self, mask: ArrayLike, reason: str | list[str]) -> None:
        """Record `reason` for the rows in `mask` that have passed all earlier checks."""
        is_new_failure = (self.failure_reasons == "") & np.asarray(mask)
        self.failure_reasons = np.where(is_new_failure, reason, self.failure_reasons)

    def check_measurement_counts(self) -> None:
        problem = self.problem
        descriptions = [
            reasons.describe_underdetermined(count, self.parameter_count, problem)
            for count in self.residual_dof + self.parameter_count
        ]
        self.reject_rows(self.residual_dof <= 0, descriptions)
        if problem.fourier_support is not None and not problem.sparsity:
            self.reject_rows(problem.fourier_support.squeeze().ndim < 2, reasons.ONE_DIMENSIONAL)

    def check_search(self, search: BlockSearch, is_stopped: bool) -> None:
        problem = self.problem
        data = problem.data
        holdout_rms = problem.estimate_holdout_residual(self.residual_rms, self.x)
        mean = data.y.sum(1, keepdims=True) / data.valid_counts[:, None]
        baseline_rms = data.compute_row_rms(data.y - mean)
        fails_baseline = self.is_noisy & (holdout_rms > MAX_BASELINE_RATIO * baseline_rms)
        is_unconfirmed = (search.votes < MIN_VOTES) & (self.is_noisy | problem.is_fourier)
        self.reject_rows((fails_baseline | is_unconfirmed) & is_stopped, reasons.STOPPED)
        descriptions = [reasons.describe_failed_search(rms, problem) for rms in self.residual_rms]
        self.reject_rows(fails_baseline | (is_unconfirmed & self.is_noisy), descriptions)
        self.reject_rows(search.has_alternative, reasons.NOT_UNIQUE)
        self.reject_rows(is_unconfirmed, reasons.UNCONFIRMED)

    def estimate_errors(self, agreement_distance: Array, other_errors: Array) -> Array:
        """Propagate the noise, add the bias and `other_errors`, and apply the error limit."""
        rows = np.flatnonzero(self.failure_reasons == "")
        if not len(rows) or self.is_empty:
            return np.zeros(len(self.x))
        x = self.x[rows][:, self.support]
        probe_count = int(np.clip(400 // x.shape[1], 1, 24)) if self.is_noisy.any() else 1
        noise_std = (
            self.weighted_data.compute_row_rms(self.residual) / self.noise_fraction + TINY**2
        )
        error_norms = noise_std[rows] * uniqueness.estimate_noise_amplification(
            self.restricted_operator, x, self.u[rows], probe_count
        )
        if self.problem.sparsity:
            error_norms = np.hypot(error_norms, self._estimate_undetected_norm(x[0]))
        errors = np.full(len(self.x), np.nan)
        errors[rows] = error_norms / np.maximum(np.sqrt(compute_squared_row_norms(x)), TINY)
        if self.problem.is_fourier:
            # An image that equals its twin is identifiable although its Jacobian is singular.
            errors = np.maximum(np.where(np.isinf(errors), 0, errors), agreement_distance / 2**0.5)
        self.reject_rows(np.isinf(errors), reasons.UNDETERMINED)
        errors = np.hypot(np.hypot(errors, other_errors), self._estimate_bias(errors, noise_std))
        descriptions = [describe_excess_error(error, self.remedy) for error in errors]
        self.reject_rows(exceeds_error_limit(errors), descriptions)
        return errors

    def _estimate_bias(self, noise_errors: Array, noise_std: Array) -> Array:
        """Estimate the relative error from a model error, which more measurements do not reduce."""
        effects = self.effects
        trend_rms = noise_std * effects.trend.size**0.5 * effects.has_trend
        bias = BIAS_PER_TREND * trend_rms
        if effects.has_correlation:
            # With AR(1) noise and regressors, the variance grows by (1 + ρ) / (1 − ρ), where ρ is
            # the product of their correlations. Independent rows of A average the noise out.
            data = self.problem.data
            modulus = np.abs(self.z)
            row_correlation = measure_row_correlation(data, modulus - modulus.mean(1)[:, None]).size
            product = np.clip(effects.correlation.size * row_correlation, 0, MAX_CORRELATION)
            excess_errors = (
                np.nan_to_num(noise_errors, posinf=0) * (2 * product / (1 - product)) ** 0.5
            )
            bias = np.maximum(bias, excess_errors)
        return bias

    def _estimate_undetected_norm(self, nonzeros: Array) -> float:
        """Estimate the norm of the entries below the detection threshold from those just above."""
        z_score = compute_detection_threshold(len(self.support))
        threshold = 2 * z_score * self.residual_rms[0] / self.noise_fraction[0] ** 2
        is_marginal = np.abs(nonzeros) * self.restricted_operator.equilibrated.scales < threshold
        norm = np.linalg.norm(nonzeros[is_marginal]) * min(2 * is_marginal.mean(), 1) ** 0.5
        return min(norm, self.residual_rms[0])

    def check_uniqueness(self) -> None:
        problem = self.problem
        A = problem.operator
        restricted = self.restricted_operator
        x = self.x
        rows = np.flatnonzero(self.failure_reasons == "")
        if not len(rows) or problem.is_fourier or self.is_empty:
            return
        is_ambiguous = np.zeros(len(x), bool)
        is_ambiguous[rows] = uniqueness.has_alternative_solutions(
            restricted, problem.data[rows], self.z[rows]
        )
        if problem.sparsity and x.size > 1:
            valid_mask = None if problem.data.valid_mask is None else problem.data.valid_mask[0]
            is_ambiguous |= uniqueness.has_dependent_column(A, restricted, self.support, valid_mask)
            is_ambiguous |= uniqueness.has_shift_ambiguity(A, x[0])
        else:
            largest_row = rows[compute_squared_row_norms(x[rows]).argmax()]
            if x[largest_row].any():
                is_ambiguous |= uniqueness.has_twin_solution(A, x[largest_row], self.z[largest_row])
        self.reject_rows(is_ambiguous, reasons.NOT_UNIQUE)
        self.reject_rows(
            uniqueness.may_be_spurious(A, self.residual_rms, self.residual_dof, self.entry_count),
            reasons.SPURIOUS,
        )

    def estimate_noise(self) -> tuple[Array, Array]:
        """Return each row's noise level and the name of its noise model."""
        data = self.weighted_data
        models = np.full(len(self.x), "gaussian", object)
        if data.intensities is None:
            return self.residual_rms / self.noise_fraction, models
        if data.variance_offset is not None:
            offsets = data.variance_offset[:, 0]
            models[offsets < 5] = "mixed"
            models[offsets <= np.maximum(0.02, 1.5 * self.residual_rms**2)] = "poisson"
        intensity_rms = data.compute_row_rms(abs_squared(self.z) - data.intensities)
        return intensity_rms / self.noise_fraction, models

    def decide_row(self, row: int, error: float, is_reproduced: bool) -> tuple[Verdict, str]:
        """Return the verdict and the reason of `row`, after all checks have run."""
        problem = self.problem
        if self.failure_reasons[row]:
            return Verdict.UNRELIABLE, self.failure_reasons[row]
        if self.is_noisy[row] and self.effects.is_significant:
            reason = reasons.MODEL_ERROR.format(self.residual_rms[row], error, self.remedy)
            return Verdict.APPROXIMATE, reason
        if self.is_noisy[row]:
            return Verdict.APPROXIMATE, reasons.NOISY.format(self.residual_rms[row], error)
        if not (is_reproduced and error <= MAX_EXACT_ERROR_RATIO * problem.precision):
            return Verdict.APPROXIMATE, reasons.NEAR_SOLUTION.format(error)
        if (support := problem.fourier_support) is not None:
            if support.all() and support.size >= self.z.shape[1]:
                return Verdict.APPROXIMATE, reasons.NO_SUPPORT
            if self.x[row].any() and may_be_convolution(problem.embed_in_image(self.x[row])):
                return Verdict.UNRELIABLE, reasons.CONVOLUTION
        return Verdict.EXACT, reasons.EXACT.format(self.residual_dof[row])
