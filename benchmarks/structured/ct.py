"""Families for `imaging.ct`. Sinograms are (detectors, views)."""

import numpy as np
from scipy import ndimage

from altmin import imaging
from altmin.operators import Radon
from altmin.synthetic.scans import phantom
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_scan(rng, angular_range=180):
    """Return a textured slice, the angles in degrees, and line integrals with a maximum of 3."""
    size = 8 * gen.draw_size(rng, 4, 6)
    image = phantom((size, size)) * (1 + 0.15 * gen.draw_smooth(rng, (size, size), 1.5))
    image = ndimage.gaussian_filter(image, 0.6)
    image *= np.hypot(*(np.indices(image.shape) - size // 2)) < size // 2 - 1
    angles = np.linspace(0, angular_range, gen.draw_size(rng, 24, 48), endpoint=False)
    sinogram = Radon(size, angles) @ image
    scale = 3 / sinogram.max()
    return scale * image, angles, scale * sinogram


def draw_inclusions(rng, size):
    """Draw an off-centre elliptical sample with sharp circular inclusions."""
    y, x = np.indices((size, size)) / size - 0.5
    image = 1.0 * (np.hypot(y / rng.uniform(0.25, 0.4), (x - 0.03) / rng.uniform(0.25, 0.4)) < 1)
    for row, column in rng.uniform(-0.17, 0.17, (5, 2)):
        image[np.hypot(y - row, x - column) < rng.uniform(0.04, 0.1)] = rng.uniform(0, 2)
    return image


def build_problem(truth, angles, sinogram, **keywords):
    return Problem(bind_solver(imaging.ct, sinogram, angles, **keywords), truth)


@register_family
def make_low_dose(rng):
    """The logarithm of Poisson counts, with 200 to 20,000 incident photons per ray."""
    truth, angles, sinogram = draw_scan(rng)
    flux = gen.draw_log_uniform(rng, 200, 20_000)
    counts = np.maximum(rng.poisson(flux * np.exp(-sinogram)), 0.5)
    return build_problem(truth, angles, np.log(flux / counts))


@register_family
def make_limited_angle(rng):
    """Electron tomography: tilts that span only 80° to 150°."""
    truth, angles, sinogram = draw_scan(rng, angular_range=rng.uniform(80, 150))
    return build_problem(truth, angles, gen.add_noise(rng, sinogram, 0.003, 0.03))


@register_family
def make_detector_gains(rng):
    """Uncorrected gains of the detector cells, which cause ring artefacts."""
    truth, angles, sinogram = draw_scan(rng)
    log_gains = rng.normal(0, gen.draw_log_uniform(rng, 0.02, 0.15), (len(sinogram), 1))
    return build_problem(truth, angles, gen.add_noise(rng, sinogram, 0.003, 0.02) + log_gains)


@register_family
def make_stage_jitter(rng):
    """An unstable stage shifts each view by a fraction of a cell."""
    truth, angles, sinogram = draw_scan(rng)
    shifts = rng.normal(0, rng.uniform(0.2, 0.8), len(angles))
    views = [ndimage.shift(view, shift) for view, shift in zip(sinogram.T, shifts, strict=True)]
    return build_problem(truth, angles, gen.add_noise(rng, np.column_stack(views), 0.003, 0.02))


@register_family
def make_blank_views(rng):
    """One to three dropped frames are stored as zeros."""
    truth, angles, sinogram = draw_scan(rng)
    sinogram = gen.add_noise(rng, sinogram, 0.003, 0.02)
    sinogram[:, rng.choice(len(angles), gen.draw_size(rng, 1, 3), replace=False)] = 0
    return build_problem(truth, angles, sinogram)


@register_family
def make_empty_slice(rng):
    """A volume whose first slice lies outside the object, and contains only noise."""
    image, angles, sinogram = draw_scan(rng)
    sinograms = gen.add_noise(rng, np.stack([0 * sinogram, sinogram]), 0.005, 0.03)
    return build_problem(np.stack([0 * image, image]), angles, sinograms)


@register_family
def make_sharp_edges(rng):
    """Edges at the pixel scale, which the projector attenuates, in 20 to 90 nearly clean views."""
    size = 8 * gen.draw_size(rng, 4, 6)
    truth = phantom((size, size)) if rng.random() < 0.5 else draw_inclusions(rng, size)
    angles = np.linspace(0, 180, gen.draw_size(rng, 20, 90), endpoint=False)
    sinogram = gen.add_noise(rng, Radon(size, angles) @ truth, 1e-4, 0.02)
    return build_problem(truth, angles, sinogram)


@register_family
def make_inclusions_limited_angle(rng):
    """A piecewise-constant sample, whose missing wedge of 15° to 90° a prior partly fills."""
    truth = draw_inclusions(rng, 40)
    angles = np.linspace(0, rng.uniform(90, 165), 36, endpoint=False)
    return build_problem(truth, angles, gen.add_noise(rng, Radon(40, angles) @ truth, 0.001, 0.02))


@register_family
def make_beam_hardening(rng):
    """A source with two energies, whose mean attenuation is the truth."""
    truth, angles, sinogram = draw_scan(rng)
    contrast = rng.uniform(0.2, 0.6)
    hardened = sinogram - np.log(np.cosh(contrast * sinogram))
    return build_problem(truth, angles, gen.add_noise(rng, hardened, 0.003, 0.02))


@register_family
def make_scatter(rng):
    """Scatter adds 1% to 10% of the incident flux to every ray."""
    truth, angles, sinogram = draw_scan(rng)
    scatter = gen.draw_log_uniform(rng, 0.01, 0.1)
    measured = -np.log((np.exp(-sinogram) + scatter) / (1 + scatter))
    return build_problem(truth, angles, gen.add_noise(rng, measured, 0.003, 0.02))


@register_family
def make_flux_drift(rng):
    """The source dims during the scan, which adds a growing offset to the views."""
    truth, angles, sinogram = draw_scan(rng)
    offsets = np.linspace(rng.uniform(0, 0.15), rng.uniform(0.1, 0.3), len(angles))
    return build_problem(truth, angles, gen.add_noise(rng, sinogram, 0.003, 0.02) + offsets)


@register_family
def make_dead_cell(rng):
    """One detector cell reads zero in every view."""
    truth, angles, sinogram = draw_scan(rng)
    sinogram = gen.add_noise(rng, sinogram, 0.003, 0.02)
    sinogram[int(rng.uniform(0.25, 0.75) * len(sinogram))] = 0
    return build_problem(truth, angles, sinogram)


@register_family
def make_zingers(rng):
    """Stray photons corrupt 0.3% to 2% of the rays."""
    truth, angles, sinogram = draw_scan(rng)
    is_corrupted = rng.random(sinogram.shape) < gen.draw_log_uniform(rng, 0.003, 0.02)
    return build_problem(truth, angles, gen.add_noise(rng, sinogram, 0.003, 0.02) - is_corrupted)


@register_family
def make_scintillator_noise(rng):
    """Light spreads in the scintillator, so the noise of adjacent cells is correlated."""
    truth, angles, sinogram = draw_scan(rng)
    noise = gen.draw_smooth(rng, sinogram.shape, (rng.uniform(0.7, 2), 0))
    return build_problem(truth, angles, sinogram + gen.draw_log_uniform(rng, 0.02, 0.15) * noise)


@register_family
def make_angle_error(rng):
    """The stage turns by 3% to 10% less than the recorded angles."""
    truth, angles, sinogram = draw_scan(rng)
    recorded = angles * rng.uniform(1.03, 1.1)
    return build_problem(truth, recorded, gen.add_noise(rng, sinogram, 0.003, 0.02))


@register_family
def make_filtered_back_projection(rng):
    """The method "fbp", on 16 to 120 views."""
    truth, _, _ = draw_scan(rng)
    angles = np.linspace(0, 180, int(gen.draw_log_uniform(rng, 16, 120)), endpoint=False)
    sinogram = gen.add_noise(rng, Radon(len(truth), angles) @ truth, 0.001, 0.05)
    return build_problem(truth, angles, sinogram, method="fbp")


@register_family
def make_two_wedges(rng):
    """Supports block two opposite sides of the sample, which leaves two clusters of angles."""
    truth, _, _ = draw_scan(rng)
    cluster = np.linspace(0, rng.uniform(35, 70), 18)
    angles = np.concatenate([cluster, cluster + 90]) + rng.uniform(0, 90)
    sinogram = gen.add_noise(rng, Radon(len(truth), angles) @ truth, 0.003, 0.03)
    return build_problem(truth, angles, sinogram)
