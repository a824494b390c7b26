"""Refits under other measurement models, for residuals that contradict the declared one.

The alternatives are clipped or dead pixels, magnitudes in place of intensities or the reverse, a
complex signal, and an offset. One is applied if it decreases the held-out residual decisively,
and leaves residuals that pass the tests of `residual_effects`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from altmin.core.arrays import Array, compute_rms
from altmin.core.assessment import describe_doubtful_exponent
from altmin.core.residuals import MIN_Z_SCORE
from altmin.solvers.phase import reasons
from altmin.solvers.phase.fit import PhaseFit
from altmin.solvers.phase.magnitudes import TINY, MagnitudeData
from altmin.solvers.phase.noise import apply_noise_model, compute_variance_losses
from altmin.solvers.phase.offset import compute_offset_step
from altmin.solvers.phase.residual_effects import MIN_CORRELATION, measure_blur
from altmin.solvers.phase.validation import PhaseInputs

type Refit = Callable[[PhaseInputs, Array | None], PhaseFit]
"""Runs the search on the inputs, optionally from unknowns in the user's units."""

# Limits on the ratio of an alternative's held-out residual to that of the declared model. Below
# the first it is applied if its residuals pass the tests, and below the second in any case.
MAX_RESIDUAL_RATIO = 0.8
DECISIVE_RESIDUAL_RATIO = 0.1
# The limit for a change of `squared`, which rescales the signal by an arbitrary factor. A gradual
# saturation resembles a square root, with ratios above this.
MAX_EXPONENT_RATIO = 0.5
# Measurements per real parameter. With fewer, any model fits and the search is slow to fail.
MIN_OVERSAMPLING = 1.3
# A wrong exponent or a complex signal leaves a held-out residual RMS of 0.25 to 0.5 behind a
# well-mixing operator. Its trend is significant from about this many measurements.
MIN_SUSPECT_RMS = 0.2
MIN_TREND_SAMPLE_COUNT = 400
# With fewer measurements no alternative is significant.
MIN_SAMPLE_COUNT = 30
# This z-score only gates a refit, and 1% of the problems with a correct model reach it.
MIN_INTERCEPT_Z_SCORE = 2.5
# The energy of A on a constant signal, relative to that on a random one. It is 1 for zero-mean
# patterns, and n / 2 for patterns of zeros and ones.
MIN_CONSTANT_GAIN = 3.0
# Gauss-Newton reaches working precision in about five steps on noise-free data.
MAX_OFFSET_STEPS = 8
# The Fourier magnitudes of a real signal are equal in pairs.
MIN_TIE_COUNT = 3
# A larger fraction of equal values indicates low photon counts, not faulty pixels.
MAX_TIE_FRACTION = 0.4


@dataclass(frozen=True, eq=False)
class Correction:
    """A fit, and the changes of the declared model under which it was computed."""

    fit: PhaseFit
    descriptions: tuple[str, ...] = ()
    offsets: Array | float = 0.0
    """A column: the value that was subtracted from each signal's y."""
    offset_errors: Array | float = 0.0
    """The relative error of each signal that the uncertainty of its offset causes."""
    failure_reason: str = ""
    """Set if another model fits better but could not be confirmed."""


def correct_model(fit: PhaseFit, refit: Refit) -> Correction:
    """Return the best confirmed correction of `fit`, or `fit` itself with no `descriptions`."""
    current = Correction(fit)
    is_testable = fit.search.problem.data.valid_counts.sum() >= MIN_SAMPLE_COUNT
    if not (fit.is_noisy and is_testable and _is_oversampled(fit)):
        return current
    current = _exclude_faulty_pixels(current, refit)
    best = current
    best_ratio = MAX_RESIDUAL_RATIO
    for candidate in _generate_alternatives(current, refit):
        ratio = _compute_residual_ratio(candidate, current)
        changes_exponent = candidate.fit.inputs.squared != fit.inputs.squared
        is_confirmed = not candidate.fit.effects.is_significant and (
            ratio < MAX_EXPONENT_RATIO or not changes_exponent
        )
        if ratio < best_ratio and (is_confirmed or ratio < DECISIVE_RESIDUAL_RATIO):
            best = candidate
            best_ratio = ratio * MAX_RESIDUAL_RATIO
            is_decisive = changes_exponent or ratio < DECISIVE_RESIDUAL_RATIO
            if is_decisive and not best.fit.effects.justifies_refit:
                break
        elif ratio < best_ratio and changes_exponent:
            reason = describe_doubtful_exponent(fit.inputs.squared, ratio)
            best = replace(current, failure_reason=reason)
            best_ratio = ratio
    return best


def _is_oversampled(fit: PhaseFit, parameter_factor: int = 1) -> bool:
    problem = fit.search.problem
    parameter_counts = problem.operator.count_parameters(np.count_nonzero(fit.x, axis=1))
    required_counts = MIN_OVERSAMPLING * parameter_factor * parameter_counts
    return bool(np.median(problem.data.valid_counts - required_counts) >= MIN_Z_SCORE)


def _generate_alternatives(current: Correction, refit: Refit) -> Iterator[Correction]:
    """Refit with the other exponent, an offset and a complex signal, where signs justify it."""
    fit = current.fit
    inputs = fit.inputs

    def change_model(changed_inputs: PhaseInputs, description: str) -> Iterator[Correction]:
        candidate = Correction(refit(changed_inputs, None), (*current.descriptions, description))
        yield candidate
        if _compute_residual_ratio(candidate, current) < MAX_RESIDUAL_RATIO:
            yield from _subtract_offset(candidate, refit)

    is_suspect = fit.is_noisy and (fit.effects.justifies_refit or _has_intercept(fit))
    if is_suspect and inputs.estimates_noise_model and not (inputs.y < 0).any():
        description = reasons.AS_MAGNITUDES if inputs.squared else reasons.AS_INTENSITIES
        yield from change_model(replace(inputs, squared=not inputs.squared), description)
    yield from _subtract_offset(current, refit)
    # Behind non-negative patterns, an imaginary part leaves small residuals with no trend.
    if (
        inputs.may_be_complex
        and fit.is_noisy
        and _is_oversampled(fit, parameter_factor=2)
        and (is_suspect or _has_biased_patterns(fit) or fit.search.problem.operator.is_local)
    ):
        complex_inputs = replace(inputs, dtype=np.result_type(inputs.dtype, 1j))
        yield from change_model(complex_inputs, reasons.AS_COMPLEX)


def _has_biased_patterns(fit: PhaseFit) -> bool:
    """Return whether the entries of A have a mean that is comparable with their RMS of one."""
    A = fit.search.problem.operator
    return compute_rms(A.constant_magnitudes) ** 2 > MIN_CONSTANT_GAIN * A.shape[1]


def _has_intercept(fit: PhaseFit) -> bool:
    """Test large residuals that are too few to show a trend, for an intercept against the fit.

    Every alternative model causes one, and this test has one degree of freedom.
    """
    holdout_rms = np.concatenate([block.holdout_rms for block in fit.search.blocks])
    sample_count = fit.search.problem.data.valid_counts.sum()
    if not (sample_count < MIN_TREND_SAMPLE_COUNT and np.median(holdout_rms) > MIN_SUSPECT_RMS):
        return False
    fraction = compute_offset_step(fit).explained_fraction.mean()
    return bool(fraction * sample_count > MIN_INTERCEPT_Z_SCORE**2)


def _subtract_offset(current: Correction, refit: Refit) -> Iterator[Correction]:
    """Yield a fit with an offset for each signal, unless the residuals show none, or a blur."""
    fit = current.fit
    if not fit.effects.justifies_refit:
        return
    inputs = fit.inputs
    step = compute_offset_step(fit)
    # The first step underestimates the gain, so half of the required one suffices.
    if step.explained_fraction.mean() < (1 - MAX_RESIDUAL_RATIO**2) / 2:
        return
    offsets = np.zeros((len(fit.x), 1))
    for _ in range(MAX_OFFSET_STEPS):
        # At most 90% of the mean is an offset, which keeps a signal to refit.
        offsets = np.minimum(offsets + step.change[:, None], 0.9 * _compute_row_means(inputs.y))
        y = inputs.y - offsets
        fit = refit(replace(inputs, y=y if inputs.squared else np.maximum(y, 0)), fit.unknowns)
        step = compute_offset_step(fit)
        if not fit.is_noisy or step.explained_fraction.mean() * y.shape[1] < 1:
            break
    data = apply_noise_model(fit.search.problem, fit.z)
    blur = measure_blur(data, fit.z, data.linearize(fit.z)[0])
    if not (fit.is_noisy and blur.exceeds(MIN_CORRELATION)):
        descriptions = *current.descriptions, reasons.OFFSET.format(np.median(offsets))
        yield Correction(fit, descriptions, offsets, step.signal_error)


def _exclude_faulty_pixels(current: Correction, refit: Refit) -> Correction:
    """Treat repeated values at the maximum, or at zero, as missing if that improves the fit."""
    y = current.fit.inputs.y
    modulus = np.abs(current.fit.z)
    is_saturated = _find_ties(y, np.nanmax(y))
    is_dead = _find_ties(y, 0)
    if is_dead.any() and np.median(modulus[is_dead]) < np.median(modulus) / 2:
        # These are small measurements that were rounded or clipped to zero.
        is_dead[:] = False
    for mask, template in (is_saturated, reasons.SATURATED), (is_dead, reasons.DEAD):
        if mask.any():
            inputs = replace(current.fit.inputs, y=np.where(mask, np.nan, current.fit.inputs.y))
            description = template.format(np.count_nonzero(mask))
            candidate = Correction(refit(inputs, None), (*current.descriptions, description))
            ratio = _compute_residual_ratio(candidate, current)
            if ratio < MAX_RESIDUAL_RATIO and _is_oversampled(candidate.fit):
                current = candidate
    return current


def _find_ties(y: Array, value: float) -> Array:
    """Return the mask of `value` in `y` if it is far more frequent than the nearest other value."""
    is_tied = y == value
    if not MIN_TIE_COUNT <= is_tied.sum() <= MAX_TIE_FRACTION * np.isfinite(y).sum():
        return np.zeros(y.shape, bool)
    others = y[~is_tied]
    nearest_count = np.count_nonzero(others == others[np.nanargmin(np.abs(others - value))])
    return is_tied & (is_tied.sum() > 2 * nearest_count)


def _compute_row_means(y: Array) -> Array:
    return np.nansum(y, 1, keepdims=True) / np.maximum(np.isfinite(y).sum(1, keepdims=True), 1)


def _compute_residual_ratio(candidate: Correction, current: Correction) -> float:
    """Return the ratio of the held-out residuals, or 1 if the decrease is not significant.

    Both are in the units of y, on the measurements that `candidate` uses.
    """
    is_valid = ~np.isnan(candidate.fit.inputs.y)
    scales = np.abs(_compute_row_means(current.fit.inputs.y))
    scales = np.where(scales > 0, scales, 1)
    data = MagnitudeData(np.where(is_valid, current.fit.inputs.y, 0) / scales, is_valid)

    def estimate_holdout_rms(correction: Correction) -> float:
        fit = correction.fit
        predicted = (fit.predict_measurements() + correction.offsets) / scales
        squared_residuals = data.apply_mask((predicted - data.y) ** 2)
        losses = compute_variance_losses(data, np.maximum(predicted, 0), squared_residuals)
        # The geometric mean of the noise's standard deviations, under the best variance model.
        rms = np.sqrt(np.exp(losses.min(0) / data.valid_counts) / data.valid_counts)
        return compute_rms(fit.search.problem.estimate_holdout_residual(rms, fit.x)) + TINY

    ratio = estimate_holdout_rms(candidate) / estimate_holdout_rms(current)
    log_likelihood_ratio = -is_valid.sum() * np.log(ratio)
    return ratio if 2 * log_likelihood_ratio > MIN_Z_SCORE**2 else 1.0
