"""Tests of the declared model against other LED axes, the other exponent, and a background."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from altmin.core.arrays import Array, compute_rms
from altmin.core.assessment import describe_doubtful_exponent
from altmin.imaging._ptychography.fit import PtychographyFit
from altmin.imaging._ptychography.joint_recovery import INNER_RADIUS, score_calibration
from altmin.imaging._ptychography.scaling import build_problem, build_scaling
from altmin.imaging._ptychography.validation import (
    AXIS_TRANSFORMS,
    DARK_FIELD_RADIUS,
    PtychographyInputs,
)

type Refit = Callable[[PtychographyInputs], PtychographyFit]

# Other axes, or the other exponent, must reduce the residual to this fraction. In simulations the
# right choice gives 0.1 to 0.5, and a wrong one 0.9 or more.
MAX_RESIDUAL_RATIO = 0.6
# Up to this fraction, the other exponent is refitted, and makes the declared one unreliable.
MAX_DOUBTFUL_RATIO = 0.8
# The field of a dark-field image has zeros. This quantile of its intensity is up to 0.05 times the
# mean without a background, and 0.18 to 0.25 times the mean in the measured blood smears.
BACKGROUND_QUANTILE = 0.05
MIN_BACKGROUND_FRACTION = 0.3
# A background must reduce the residual to this fraction. Repeated fits differ by about 0.02.
MAX_BACKGROUND_RATIO = 0.97
# The refits of the background, which end when it changes by a smaller fraction than the tolerance.
MAX_BACKGROUND_STEPS = 3
BACKGROUND_TOL = 0.02


@dataclass(frozen=True, eq=False)
class Correction:
    """A fit, and the changes of the declared model under which it was computed."""

    fit: PtychographyFit
    descriptions: tuple[str, ...] = ()
    failure_reason: str = ""
    """Set if another model fits better but cannot be applied."""


def correct_model(fit: PtychographyFit, refit: Refit) -> Correction:
    """Return the confirmed corrections of `fit`, or `fit` itself with no `descriptions`."""
    if not fit.has_model_error:
        return _subtract_background(Correction(fit), refit)
    score = _score_inputs(fit.inputs, fit)
    if reason := _check_led_axes(fit, score):
        return Correction(fit, failure_reason=reason)
    subtracted = _subtract_background(Correction(fit), refit)
    if not subtracted.fit.has_model_error:
        return subtracted
    converted = _correct_exponent(fit, score, refit)
    if converted.descriptions:
        return _subtract_background(converted, refit)
    # A background lowers the contrast as a square root does, so it explains a doubtful exponent.
    return subtracted if subtracted.descriptions else converted


def _score_inputs(
    inputs: PtychographyInputs, fit: PtychographyFit, transform: Array | None = None
) -> float:
    """Score a brief fit to the inner images of `inputs`, with `transform` on the LEDs' axes."""
    if transform is not None:
        leds_mm = inputs.optics.leds_mm @ transform
        inputs = replace(inputs, optics=replace(inputs.optics, leds_mm=leds_mm))
    is_inner = fit.problem.illumination_radii <= INNER_RADIUS
    inputs = replace(
        inputs,
        amplitudes=inputs.amplitudes[is_inner],
        frames=inputs.frames[is_inner],
        leds=inputs.leds[is_inner],
        start=None,
    )
    problem = build_problem(inputs, build_scaling(inputs), fit.problem.executor, fit.problem.rng)[0]
    return score_calibration(problem)


def _check_led_axes(fit: PtychographyFit, score: float) -> str:
    """Return a reason if other axes fit better. Their two signs give conjugate samples."""
    for description, transform in AXIS_TRANSFORMS.items():
        other_score = _score_inputs(fit.inputs, fit, np.array(transform))
        if other_score < MAX_RESIDUAL_RATIO * score:
            return (
                f"A trial fit with {description} in the LED array has a relative residual of "
                f"{other_score:.2g}, against {score:.2g} as given. Change the order or the signs "
                "of leds_mm; x runs along an image's rows, and y down them."
            )
    return ""


def _correct_exponent(fit: PtychographyFit, score: float, refit: Refit) -> Correction:
    """Refit with the opposite value of `squared`, if a brief fit justifies it."""
    inputs = fit.inputs
    exponent = 2.0 if inputs.squared else 0.5
    changed = _replace_amplitudes(inputs, inputs.amplitudes**exponent, inputs.scale**exponent)
    changed = replace(changed, squared=not inputs.squared, start=None)
    # A power multiplies small relative residuals by its exponent.
    if not _score_inputs(changed, fit) / exponent < MAX_DOUBTFUL_RATIO * score:
        return Correction(fit)
    candidate = refit(changed)
    relative_scale = changed.scale / inputs.scale**exponent
    ratio = _compute_residual_ratio(
        fit, candidate, lambda a: (a * relative_scale) ** (1 / exponent)
    )
    if not ratio < MAX_DOUBTFUL_RATIO:
        return Correction(fit)
    if ratio >= MAX_RESIDUAL_RATIO:
        return Correction(fit, failure_reason=describe_doubtful_exponent(inputs.squared, ratio))
    quantity = "intensities" if changed.squared else "amplitudes"
    return Correction(
        candidate, (f"the images were fitted as {quantity} (squared={changed.squared})",)
    )


def _subtract_background(current: Correction, refit: Refit) -> Correction:
    """Subtract a uniform intensity that fills the zeros of the darkest images."""
    fit = current.fit
    problem = fit.problem
    is_dark = (problem.illumination_radii > DARK_FIELD_RADIUS) & (problem.energies > 0)
    if not is_dark.any():
        return current
    is_dark &= problem.energies <= np.median(problem.energies[is_dark])
    images = problem.sample_images(np.flatnonzero(is_dark))
    intensities = problem.amplitudes[images] ** 2
    floors = np.quantile(intensities, BACKGROUND_QUANTILE, axis=(1, 2))
    if np.median(floors / intensities.mean((1, 2))) < MIN_BACKGROUND_FRACTION:
        return current
    next_background = float(np.median(floors))
    for _ in range(MAX_BACKGROUND_STEPS):
        background = next_background
        amplitudes = np.sqrt(np.maximum(problem.amplitudes**2 - background, 0))
        if not amplitudes.any():
            return current
        candidate = refit(_replace_amplitudes(fit.inputs, amplitudes, fit.inputs.scale))
        predicted = candidate.problem.predict_amplitudes(candidate.model, images) ** 2
        next_background = _fit_intercept(predicted, intensities)
        if not abs(next_background - background) > BACKGROUND_TOL * background:
            break
    relative_scale = candidate.inputs.scale / fit.inputs.scale
    ratio = _compute_residual_ratio(
        fit, candidate, lambda a: np.sqrt((a * relative_scale) ** 2 + background)
    )
    if not ratio < MAX_BACKGROUND_RATIO:
        return current
    description = f"a background intensity of {background * fit.inputs.scale**2:.3g} was subtracted"
    return Correction(candidate, (*current.descriptions, description))


def _fit_intercept(predicted: Array, measured: Array) -> float:
    """Return the median over the images of the measured intensity where `predicted` is zero."""
    predicted_means, measured_means = predicted.mean((1, 2)), measured.mean((1, 2))
    deviations = predicted - predicted_means[:, None, None]
    slopes = (deviations * measured).sum((1, 2)) / ((deviations**2).sum((1, 2)) + 1e-30)
    return max(float(np.median(measured_means - slopes * predicted_means)), 0)


def _replace_amplitudes(
    inputs: PtychographyInputs, amplitudes: Array, scale: float
) -> PtychographyInputs:
    """Return `inputs` with `amplitudes`, which are in units of `scale`, normalised."""
    rms = compute_rms(amplitudes)
    return replace(inputs, amplitudes=amplitudes / rms, scale=scale * rms)


def _compute_residual_ratio(
    fit: PtychographyFit, candidate: PtychographyFit, convert: Callable[[Array], Array]
) -> float:
    """Divide the residual of `candidate` by that of `fit`, in the units that `convert` gives."""
    problem = fit.problem
    images = problem.sample_images(problem.all_images)
    predicted = convert(candidate.problem.predict_amplitudes(candidate.model, images))
    residual_norm = np.linalg.norm(predicted - problem.amplitudes[images])
    return float(residual_norm / (fit.losses[images].sum() ** 0.5 + 1e-30))
