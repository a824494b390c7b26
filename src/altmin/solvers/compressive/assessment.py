"""The verdict and error estimate of recovered signals."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.assessment import Assessment, BaselineCheck
from altmin.core.driver import RunOutcome
from altmin.core.lowrank import LowRank
from altmin.core.nonlinearity import NONLINEARITY_REMEDY
from altmin.core.result import Verdict, get_working_precision
from altmin.solvers.compressive.annealed_lbfgs import refine_estimate
from altmin.solvers.compressive.model_errors import (
    compute_intensity_residual,
    estimate_isolated_errors,
    estimate_nonlinearity_error,
    estimate_replanting_error,
    find_alternative_solutions,
    has_complex_magnitudes,
)
from altmin.solvers.compressive.problem import SignalMeasurements
from altmin.solvers.compressive.refitting import (
    compute_refit_statistics,
    compute_squared_distance,
    supports_higher_rank,
)
from altmin.solvers.compressive.scaling import SignalScaling
from altmin.solvers.compressive.uniqueness import (
    count_duplicate_measurements,
    estimate_free_fraction,
    find_undetermined_signals,
    has_conjugate_ambiguity,
    has_disconnected_entries,
    has_single_operator,
)

# An estimate is unreliable if a larger fraction of its signals or basis directions is undetermined.
MAX_UNDETERMINED_FRACTION = 0.25
# A fit replaces the estimate if its squared residual is lower by this factor.
MIN_IMPROVEMENT_RATIO = 2.0
# Spurious minima differ in squared residual by up to this factor, so such a fit is as plausible.
MAX_RESIDUAL_RATIO = 4.0

_DISCONNECTED_REASON = (
    "The magnitudes do not couple all entries (or frequencies) of a signal, so groups of them have "
    "independent phases: measure with masks or matrices that mix them."
)
_CONJUGATE_REASON = (
    "Real matrices give complex signals and their conjugates the same magnitudes: pass real=True "
    "if the signals are real, or measure with complex matrices."
)


class CompressiveDetails(NamedTuple):
    """By-products of the assessment. `CompressiveResult` documents the first three."""

    undetermined: Array
    weak_signals: Array
    signal_residuals: Array
    improved_estimate: LowRank | None = None
    """A better fit that the holdout refit found. If present, the assessment applies to it."""


def assess_estimate(
    scaling: SignalScaling,
    estimate: LowRank,
    run: RunOutcome[LowRank, Any],
    requested_rank: int | None,
    is_optimum: bool,
    rng: np.random.Generator,
) -> Assessment[CompressiveDetails]:
    """Assess `estimate`, which is in internal units.

    `is_optimum` is true if the default method converged. Otherwise the residual may contain
    optimisation error as well as noise.
    """
    signals = scaling.signals
    all_signals = replace(signals, gains=scaling.gains)  # Includes the zero signals.
    left, singular_values, basis = estimate.svd()
    rank = estimate.rank
    precision = get_working_precision(signals.passes.dtype)

    # Compute the residuals and the noise level.
    W = all_signals.project(basis)
    z = (W @ (left * singular_values)[..., None])[..., 0]
    squared_norms = abs_squared(signals.apply_measurement_model(z) - signals.y).sum(1)
    signal_residuals = np.sqrt(squared_norms / np.maximum(signals.counts, 1))
    relative_residual = float(squared_norms.sum() / signals.counts.sum()) ** 0.5
    is_exact = relative_residual <= precision
    residual_dof = signals.count_residual_dof(rank)
    inflation = signals.equation_counts.sum() / max(residual_dof, 1)
    relative_noise = float(squared_norms @ signals.energy / signals.counts.sum() * inflation) ** 0.5
    noise_level = relative_noise * float(scaling.measurement_rms.max())

    # White coefficients give a well-conditioned problem with the same free directions.
    white_coefficients = left * len(left) ** 0.5
    is_undetermined = find_undetermined_signals(all_signals, W, white_coefficients, rng)
    isolated_errors = estimate_isolated_errors(
        signals, left, singular_values, relative_residual**2 * inflation
    )
    is_weak = is_undetermined | (signal_residuals**2 * inflation > 0.5) | (isolated_errors > 0)
    details = CompressiveDetails(
        np.flatnonzero(is_undetermined), np.flatnonzero(is_weak), signal_residuals
    )

    def build_assessment(
        verdict: Verdict, reason: str, error: float | None = None
    ) -> Assessment[CompressiveDetails]:
        return Assessment(verdict, reason, error, noise_level, details=details)

    # Test identifiability.
    if run.interrupted and not is_exact:
        return build_assessment(
            Verdict.UNRELIABLE, "The fit was interrupted before it could be tested."
        )
    if signals.counts.max() < signals.signal_size and has_single_operator(signals, rng):
        return build_assessment(Verdict.UNRELIABLE, _format_single_operator_reason(signals))
    if is_exact:
        duplicate_count = count_duplicate_measurements(signals, rng)
        residual_dof -= duplicate_count * signals.equation_counts.sum() / signals.counts.sum()
    if residual_dof <= 0:
        reason = _format_underdetermined_reason(signals, rank, requested_rank)
        return build_assessment(Verdict.UNRELIABLE, reason)
    if signals.phaseless and has_disconnected_entries(signals, rng):
        return build_assessment(Verdict.UNRELIABLE, _DISCONNECTED_REASON)
    if signals.phaseless and has_conjugate_ambiguity(signals, rng):
        return build_assessment(Verdict.UNRELIABLE, _CONJUGATE_REASON)
    free_fraction, amplification = estimate_free_fraction(
        signals, basis, W * (signals.gains > 0)[..., None], white_coefficients, is_exact, rng
    )
    ambiguity = _format_ambiguity(free_fraction, is_undetermined)
    if max(free_fraction, is_undetermined.mean()) > MAX_UNDETERMINED_FRACTION:
        return build_assessment(Verdict.UNRELIABLE, f"The solution is not unique: {ambiguity}.")
    # A signal without measurements has no scale, so it gets the mean energy.
    energies = (scaling.scales / scaling.scales.max()) ** 2
    energies[all_signals.counts == 0] = energies.mean()
    undetermined_energy = free_fraction + float(energies[is_undetermined].sum() / energies.sum())

    if is_exact:
        summary = f"Signals of rank {rank} reproduce all {all_signals.counts.sum():,} measurements"
        if ambiguity:
            reason = f"{summary}, but {ambiguity}."
            return build_assessment(Verdict.APPROXIMATE, reason, undetermined_energy**0.5)
        qualifier = " up to each one's phase" if signals.phaseless else ""
        reason = (
            f"{summary} with {residual_dof:,.0f} residual degrees of freedom, and are unique"
            f"{qualifier}."
        )
        return build_assessment(Verdict.EXACT, reason, relative_residual * max(amplification, 1))

    if (
        residual := compute_intensity_residual(signals, estimate, relative_residual, rng)
    ) is not None:
        reason = (
            f"The measurements look like intensities: |A x|² fits them with relative residual "
            f"{residual:.2g}, against {relative_residual:.2g} for |A x|, so pass their square root."
        )
        return build_assessment(Verdict.UNRELIABLE, reason)

    # Estimate the error by refitting.
    optimum = estimate if is_optimum else refine_estimate(signals, estimate, rng)
    statistics = compute_refit_statistics(scaling, optimum, rng)
    if statistics is None:
        reason = (
            "The residual is nonzero, and too few degrees of freedom remain for a holdout test."
        )
        return build_assessment(Verdict.UNRELIABLE, reason)

    def compute_loss(candidate: LowRank) -> float:
        return float(abs_squared(signals.compute_residual(candidate)).sum())

    alternatives = find_alternative_solutions(signals, rank, rng)
    if statistics.improved_estimate:
        optimum = refine_estimate(
            signals, statistics.improved_estimate, rng, prune=requested_rank is None
        )
    if is_optimum and (alternatives or statistics.improved_estimate):
        best = min([optimum, *alternatives], key=compute_loss)
        if MIN_IMPROVEMENT_RATIO * compute_loss(best) < squared_norms.sum():
            best = best.truncated(tol=precision)
            assessment = assess_estimate(scaling, best, run, requested_rank, is_optimum, rng)
            improved = assessment.details.improved_estimate or best
            return assessment.attach_details(
                assessment.details._replace(improved_estimate=improved)
            )
    alternative_error = max(
        (
            compute_squared_distance(scaling, optimum, alternative)
            for alternative in alternatives
            if compute_loss(alternative) < MAX_RESIDUAL_RATIO * compute_loss(optimum)
        ),
        default=0.0,
    )
    gain_error = estimate_nonlinearity_error(signals, signals.apply_measurement_model(z))
    isolated_error = float(isolated_errors @ energies / energies.sum())
    is_rank_too_low = requested_rank is not None and supports_higher_rank(signals, optimum, rng)
    squared_distance = compute_squared_distance(scaling, optimum, estimate)
    is_complex = has_complex_magnitudes(signals, relative_residual)
    has_model_error = is_rank_too_low or is_complex or statistics.is_heteroscedastic
    if free_fraction:
        noise_std = relative_residual * inflation**0.5
        replanting_error = estimate_replanting_error(scaling, optimum, noise_std, rng)
        undetermined_energy += max(
            replanting_error - free_fraction - statistics.bootstrap_squared_error, 0
        )
    model_error = max(statistics.noise_fraction * has_model_error, gain_error**2)
    squared_error = max(
        statistics.bootstrap_squared_error + model_error,
        statistics.excess_squared_error,
        alternative_error,
        isolated_error,
    )
    error = (squared_error + squared_distance + undetermined_energy) ** 0.5

    holdout_error = (statistics.holdout_error**2 + squared_distance) ** 0.5
    summary = (
        f"Rank {rank} predicts {statistics.holdout_size:,} held-out measurements with relative "
        f"error {holdout_error:.2g}, against {statistics.baseline_error:.2g} for the baseline"
    )
    remedy = "more measurements per signal would reduce the error"
    if not run.converged:
        remedy = "the fit was stopped early, so allow more iterations"
    elif squared_distance > statistics.bootstrap_squared_error:
        remedy = "this method does not reach the optimum, which the default method does"
    elif is_rank_too_low:
        remedy = "the residual contains further components, so raise the rank or pass rank=None"
    elif ambiguity:
        remedy = ambiguity
    elif is_complex:
        remedy = "the magnitudes are rarely near zero, as for complex signals or a background"
    elif alternative_error > 4 * statistics.bootstrap_squared_error:
        remedy = "a distant solution fits about as well, so vary the matrices more"
    elif isolated_error > statistics.bootstrap_squared_error:
        remedy = "some of `weak_signals` lie outside the others' subspace, so measure those fully"
    elif gain_error**2 > statistics.bootstrap_squared_error / 4:
        remedy = NONLINEARITY_REMEDY
    elif statistics.is_heteroscedastic:
        remedy = f"the signals deviate from this subspace, and {remedy}"
    failure_reason = f"{summary}, which is an insufficient improvement: {remedy}."
    return replace(
        build_assessment(Verdict.APPROXIMATE, f"{summary}; {remedy}.", error),
        baseline=BaselineCheck(statistics.beats_baseline, failure_reason),
        remedy=remedy,
    )


def assess_zero_measurements(scaling: SignalScaling) -> Assessment[CompressiveDetails]:
    """Assess the zero estimate, for a problem whose measurements are all zero."""
    signals = replace(scaling.signals, gains=scaling.gains)
    unmeasured = np.flatnonzero(signals.counts == 0)
    summary = "Every measurement is zero, so the signals are estimated as zero"
    if len(unmeasured):
        verdict = Verdict.UNRELIABLE
        reason = f"{summary}, but {len(unmeasured):,} of them have no measurements."
    elif signals.count_residual_dof(1) <= 0:
        verdict = Verdict.UNRELIABLE
        reason = _format_underdetermined_reason(signals, 1, None)
    else:
        verdict = Verdict.EXACT
        reason = f"{summary}, which is the unique solution of rank 0."
    details = CompressiveDetails(unmeasured, unmeasured, np.zeros(len(signals.y)))
    return Assessment(verdict, reason, 0.0, 0.0, details=details)


def _format_single_operator_reason(signals: SignalMeasurements) -> str:
    return (
        f"All signals share one A, which has {signals.counts.max():,} rows for "
        f"{signals.signal_size:,} entries, so its null space is never measured: use a different "
        "matrix for each signal."
    )


def _format_underdetermined_reason(
    signals: SignalMeasurements, rank: int, requested_rank: int | None
) -> str:
    remedy = "lower the rank, or take more" if requested_rank and rank > 1 else "take more"
    return (
        f"The problem is underdetermined: rank {rank} leaves no residual degrees of freedom in "
        f"{signals.counts.sum():,} measurements, so {remedy} measurements per signal."
    )


def _format_ambiguity(free_fraction: float, is_undetermined: Array) -> str:
    """Describe the larger cause of non-uniqueness, or return "" if there is none."""
    if free_fraction > is_undetermined.mean():
        return (
            f"the measurements leave about {free_fraction:.2g} of the subspace's directions free, "
            "so vary the matrices more, or add signals"
        )
    if is_undetermined.any():
        return (
            f"the signals in `undetermined` ({is_undetermined.sum():,}) have too few measurements"
        )
    return ""
