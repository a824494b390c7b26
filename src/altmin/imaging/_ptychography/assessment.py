"""The assessment of a ptychographic reconstruction, from its held-out images."""

import math

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.assessment import Assessment, BaselineCheck
from altmin.core.holdout import beats_baseline
from altmin.core.residuals import Effect
from altmin.core.result import Verdict
from altmin.imaging._ptychography.fit import PtychographyFit
from altmin.imaging._ptychography.joint_recovery import MAX_WEIGHT_RATIO, HoldoutEvaluation
from altmin.imaging._ptychography.model import PtychographyModel
from altmin.imaging._ptychography.problem import PtychographyProblem
from altmin.imaging._ptychography.raster import measure_pupil_roughness

# The error energy in a window, divided by the loss of its image. An amplitude reveals at most
# half of the error, and less for smooth phases.
ERROR_TO_LOSS_RATIO = 4
# The correlation of adjacent residuals under a pure model error, and its limit under white noise.
MODEL_ERROR_CORRELATION = 0.55
MAX_NOISE_CORRELATION = 0.07
# The simulated error under photon noise, divided by that for a known pupil and known gains.
NOISE_ERROR_FACTOR = 1.5
# A rough pupil is compensated by the spectrum. This ratio is from simulated raster patterns.
ERROR_PER_ROUGHNESS = 0.5
# The fit absorbs most of a model error. In simulations, the relative error is 1.2 (motion) to 4
# (stray light, mirrored LEDs) times the relative residual that remains.
BIAS_PER_RESIDUAL = 2.2


def assess_reconstruction(fit: PtychographyFit, holdout: HoldoutEvaluation) -> Assessment[None]:
    """Assess `fit`. `holdout` is from a fit that excludes the held-out images."""
    problem = fit.problem
    model = fit.model
    losses = fit.losses
    pixel_count = problem.amplitudes[0].size
    noise_level = fit.scaling.scale * (float(np.median(losses)) / pixel_count) ** 0.5
    is_held_out = problem.is_held_out & (problem.energies > 0)
    if is_held_out.sum() < 2:
        reason = "There are too few images for a held-out set of at least 2. Use more LEDs."
        return Assessment(Verdict.UNRELIABLE, reason, noise_level=noise_level)
    # Credit the improvement of the training loss since the held-out evaluation, beyond a factor 2.
    improvement = float(np.median(losses[~is_held_out] / (holdout.losses[~is_held_out] + 1e-30)))
    credit = min(improvement * 2, 1)
    holdout_losses = holdout.losses * credit
    correlation = fit.correlation
    holdout_error = _estimate_error(problem, model, losses, holdout_losses, is_held_out)
    noise_error = NOISE_ERROR_FACTOR * _propagate_noise(problem, model, losses)
    bias = _estimate_bias(problem, losses, correlation)
    raster_error = ERROR_PER_ROUGHNESS * measure_pupil_roughness(model.pupil)
    gains = model.central_gains
    scale_error = float(gains.std() / abs(gains.mean())) / len(gains) ** 0.5
    # The first three estimates overlap, since noise raises each of them.
    error = math.hypot(max(holdout_error, noise_error, raster_error), bias, scale_error)
    baseline = _check_baseline(problem, holdout.model, np.flatnonzero(is_held_out), credit)
    reason = f"The residuals and held-out images indicate an error of about {100 * error:.2g}%"
    zero_frames = np.flatnonzero(np.bincount(problem.frames, problem.energies) == 0)
    if len(zero_frames):
        reason += f", excluding {len(zero_frames):,} all-zero frames, from index {zero_frames[0]}"
    remedy = "use more LEDs, or longer exposures"
    if fit.has_model_error:
        remedy = (
            f"adjacent residuals have a correlation of {correlation.size:.2f}, which noise does "
            "not explain, so check the optics, the dark level, saturation and motion"
        )
        reason += f"; {remedy}"
    return Assessment(
        Verdict.APPROXIMATE, f"{reason}.", error, noise_level, baseline=baseline, remedy=remedy
    )


def _check_baseline(
    problem: PtychographyProblem, model: PtychographyModel, images: Array, loss_factor: float
) -> BaselineCheck:
    """Compare the losses of the held-out `images`, times `loss_factor`, with uniform images'.

    The items are rows of pixels, since as few as two images are held out.
    """
    measured = problem.amplitudes[images]
    residuals = problem.predict_amplitudes(model, images) - measured
    losses = loss_factor * (residuals**2).sum(2, float).ravel()
    deviations = measured - measured.mean((1, 2), keepdims=True)
    # The floor lets an exact prediction of a uniform image pass.
    baseline_losses = (deviations**2 + 1e-9 * measured**2).sum(2, float).ravel()
    return BaselineCheck(
        beats_baseline(losses, baseline_losses),
        f"The loss on {len(images):,} held-out images is "
        f"{losses.sum() / baseline_losses.sum():.0%} of that of uniform images, which is not "
        "significantly lower. Check the LED geometry, the focus and `squared`, or use more LEDs.",
    )


def _estimate_bias(problem: PtychographyProblem, losses: Array, correlation: Effect) -> float:
    """Estimate the relative error from the part of the residuals that is not white noise."""
    if not correlation.exceeds(MAX_NOISE_CORRELATION):
        return 0.0
    systematic_fraction = min(correlation.size / MODEL_ERROR_CORRELATION, 1)
    return BIAS_PER_RESIDUAL * float(systematic_fraction * losses.sum()) ** 0.5 / problem.norm


def _propagate_noise(
    problem: PtychographyProblem, model: PtychographyModel, losses: Array
) -> float:
    """Propagate each image's residual variance through the weak-object transfer function.

    A bright-field image measures one real combination of the frequencies k and −k, so their
    Hessian is a 2 × 2 block. It is nearly singular for the low frequencies of the phase, which
    held-out images do not test either.
    """
    variances = np.maximum(losses, np.median(losses) / MAX_WEIGHT_RATIO**2) + 1e-30
    weights = (problem.energies > 0) * problem.amplitudes[0].size / (2 * variances)
    led_weights = np.bincount(problem.leds, weights, len(model.gains)) * model.gains**2
    # Each component of a series has its own unknowns, which all frames share.
    led_weights /= len(model.basis)
    spectrum = model.spectra[0]
    center = spectrum.shape[0] // 2, spectrum.shape[1] // 2
    diagonal, counts = np.zeros((2, *spectrum.shape))
    coupling = np.zeros(spectrum.shape, complex)
    transmittance = abs_squared(model.pupil)
    is_passband = transmittance > np.median(transmittance[problem.support]) / 4
    for led in np.flatnonzero(led_weights).tolist():
        window = model.windows[led]
        diagonal[window] += led_weights[led] * transmittance
        counts[window] += is_passband
        if all(axis.start <= index < axis.stop for axis, index in zip(window, center, strict=True)):
            pupil = np.zeros_like(spectrum)
            pupil[window] = model.pupil
            power = abs_squared(pupil * spectrum)
            unscattered_fraction = power[center] / (power.sum() + 1e-30)
            pupil *= np.exp(-1j * np.angle(pupil[center]))
            coupling += led_weights[led] * unscattered_fraction * pupil * pupil[::-1, ::-1]
    mirrored = diagonal[::-1, ::-1]
    precisions = diagonal - abs_squared(coupling) / np.where(mirrored > 0, mirrored, np.inf)
    is_observed = counts > 0
    squared_error = (1 / np.maximum(precisions, 1e-4 * diagonal)[is_observed]).sum()
    return float(squared_error / (abs_squared(model.spectra).sum() / len(model.spectra))) ** 0.5


def _estimate_error(
    problem: PtychographyProblem,
    model: PtychographyModel,
    losses: Array,
    holdout_losses: Array,
    is_held_out: Array,
) -> float:
    """Interpolate the excess held-out loss over the LED angles, and sum it over the spectrum."""
    energies = problem.energies + problem.energy_floor
    # A training loss above the median counts as error, not as noise.
    excess_losses = np.maximum(holdout_losses - np.minimum(losses, np.median(losses)), 0)
    relative_excess = excess_losses[is_held_out] / energies[is_held_out]
    radii = problem.illumination_radii
    order = radii[is_held_out].argsort()
    interpolated = np.interp(radii, radii[is_held_out][order], relative_excess[order])
    window_errors = ERROR_TO_LOSS_RATIO * interpolated * energies
    # Each frequency takes the harmonic mean of the errors of the windows that cover it.
    precisions, counts = np.zeros((2, *model.basis.shape[1:]))
    for led, error in zip(problem.leds.tolist(), window_errors.tolist(), strict=True):
        precisions[model.windows[led]] += problem.support / (error + 1e-30)
        counts[model.windows[led]] += problem.support
    squared_error = (counts[counts > 0] / precisions[counts > 0]).sum() / problem.support.sum()
    return float(squared_error / (abs_squared(model.spectra).sum() / len(model.spectra))) ** 0.5
