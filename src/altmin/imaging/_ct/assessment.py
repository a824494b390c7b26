"""The verdict of a CT slice, from held-out views, the final residual and the angular coverage."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array, compute_rms, draw_gaussian
from altmin.core.assessment import Assessment
from altmin.core.result import Verdict
from altmin.imaging._ct.artefacts import extract_stripes, find_artefacts
from altmin.imaging._ct.problem import CTProblem
from altmin.imaging.artefacts import Artefact, assess_error

# A held-out view lies in the middle of a doubled angular gap, which inflates its error this much.
HOLDOUT_ERROR_INFLATION = 1.7
# The fraction of a view's noise amplitude that remains in a denoised image, as noise or as bias.
RETAINED_NOISE_FRACTION = 0.5
# The spectrum is averaged in this many bands. White noise has at most the power of the weakest.
BAND_COUNT = 5
# The rotations of the scan, in degrees, among which a simulation of its missing wedge chooses.
WEDGE_ROTATIONS = np.arange(15, 180, 15)


def assess_slice(
    problem: CTProblem,
    image: Array,
    holdout_residual: Array,
    refit: Callable[[CTProblem], Array],
    *,
    is_denoised: bool,
    is_truncated: bool,
) -> Assessment[None]:
    """Assess `image`, given the residual of the held-out views in a fit without them.

    `refit` applies the same method to another problem, and returns its image.
    """
    if not holdout_residual.size:
        return Assessment(
            Verdict.UNRELIABLE, "There are too few directions for a held-out test; add views."
        )
    if not problem.norm:
        reason = "The sinogram is all zeros, and so is the image."
        return Assessment(Verdict.APPROXIMATE, reason, 0.0)
    if is_truncated:
        return Assessment(
            Verdict.UNRELIABLE,
            "The projections are truncated: the object extends past the ends of the detector, so "
            "edges are located correctly but intensities are biased; use a wider detector, or "
            "subtract the background.",
        )
    residual = problem.forward(image) - problem.values
    image_energy = image.size * compute_rms(image) ** 2
    # Back-projection leaves stripes in the residual of any scan, at the rim of the disc.
    stripes = extract_stripes(residual) * is_denoised
    error_energy = _estimate_error_energy(
        problem, residual - stripes, holdout_residual - stripes, is_denoised
    )
    artefacts = find_artefacts(problem, residual, stripes)
    if wedge := problem.geometry.compute_missing_wedge():
        # A wider wedge holds more energy, and a prior recovers less of it. How much less depends on
        # the object, so a simulation replaces this allowance where it would dominate the error.
        wedge_energy = (wedge / 180) ** 2 * float(np.var(image)) * image.size * 0.5
        if wedge_energy > error_energy:
            noise_std = estimate_noise_std(problem, residual)
            wedge_energy = _simulate_wedge_energy(problem, image, noise_std, refit)
        cause = f"a missing wedge of about {wedge:.0f}°; widen the range of angles"
        artefacts.append(Artefact(wedge_energy, cause))
    remedy = "add views, reduce the noise, or try the default method"
    training = problem.measure_residual(residual)
    if is_denoised and training.energy > 2 * training.noise_energy + 0.01 * image_energy:
        remedy = "the views contradict each other, so check `angles`, `centre` and the geometry"
    return assess_error(error_energy, artefacts, image_energy, remedy)


def estimate_noise_std(problem: CTProblem, residual: Array) -> float:
    """Return the smaller of the estimates from `residual` and from the sinogram."""
    arrays = (array for array in (residual, problem.values) if array.size)
    return min(problem.measure_residual(array).noise_variance for array in arrays) ** 0.5


def _estimate_error_energy(
    problem: CTProblem, residual: Array, holdout_residual: Array, is_denoised: bool
) -> float:
    """Return the image's squared error: the residuals' excess over noise, plus retained noise."""
    frequencies = problem.frequencies[:, 0]
    bands = np.minimum(2 * BAND_COUNT * frequencies, BAND_COUNT - 1).astype(int)
    training, held_out = (
        np.bincount(bands, problem.compute_spectra(array).mean(1)) / np.bincount(bands)
        for array in (residual, holdout_residual)
    )
    noise = held_out.min()
    # The final residual is the larger if a corrupted view was not held out.
    power = (np.maximum(held_out, training) - noise)[bands] / HOLDOUT_ERROR_INFLATION**2
    # The projector interpolates linearly, so its amplitude response is sinc². Detail that the prior
    # removed is larger in the image than in the residual by the inverse of that.
    power += np.maximum(training - noise, 0)[bands] * (np.sinc(frequencies) ** -4 - 1)
    views_per_pixel = len(problem.geometry.angles) / problem.geometry.size
    if is_denoised:
        noise_gain = RETAINED_NOISE_FRACTION**2 * min(1, (0.5 / views_per_pixel) ** 0.5)
    else:
        # Without a prior, noise spreads over the image and does not appear in held-out views.
        noise_gain = 0.7 / views_per_pixel
    return float(problem.ramp_weights @ (power + noise_gain * noise))


def _simulate_wedge_energy(
    problem: CTProblem, image: Array, noise_std: float, refit: Callable[[CTProblem], Array]
) -> float:
    """Scan `image` again with rotated angles, reconstruct it, and return the squared error.

    `image` lacks edges in the directions that were missed, so the same angles would recover it too
    easily. The rotation moves the wedge onto directions that were measured.
    """
    angles = problem.geometry.angles
    differences = (angles - angles[:, None]).astype(np.float32)
    distances = [
        np.abs((differences + rotation + 90) % 180 - 90).min(0).mean()
        for rotation in WEDGE_ROTATIONS
    ]
    geometry = replace(problem.geometry, angles=angles + WEDGE_ROTATIONS[np.argmax(distances)])
    values = geometry.build_projector(problem.pool).forward(image)
    values += noise_std * draw_gaussian(problem.rng, values.shape, np.float32)
    error = refit(replace(problem, values=values, geometry=geometry, start=None)) - image
    return error.size * compute_rms(error) ** 2
