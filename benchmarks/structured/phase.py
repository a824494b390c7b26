"""Families for `phase_retrieval`. The error allows for each model's documented ambiguities."""

from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter

import altmin
from altmin.metrics import phase_error
from altmin.operators import CodedDiffraction, Fourier, FromFunctions, octanary_masks
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_scattering_medium(rng):
    """Return a complex signal, and a transmission matrix with 6 to 10 rows per column."""
    size = gen.draw_size(rng, 20, 36)
    return gen.draw_complex(rng, size), gen.draw_complex(
        rng, (size * gen.draw_size(rng, 6, 10), size)
    )


def build_problem(truth, operator, values, metric=phase_error, **keywords):
    return Problem(bind_solver(altmin.phase_retrieval, operator, values, **keywords), truth, metric)


@register_family
def make_fresnel_distances(rng):
    """In-line holography of a smooth phase object at four distances, with photon noise."""
    size = gen.draw_size(rng, 28, 40)
    truth = np.exp(1j * rng.uniform(0.3, 1) * gen.draw_smooth(rng, size, 2))
    distances = rng.uniform(3, 10) * np.arange(4)[:, None, None]
    transfer = np.exp(-1j * np.pi * distances * np.fft.fftfreq(size)[:, None] ** 2)
    matrix = np.fft.ifft(transfer * np.fft.fft(np.eye(size), axis=0), axis=1).reshape(-1, size)
    intensities = gen.add_photon_noise(rng, np.abs(matrix @ truth) ** 2, 1e3, 1e6)
    return build_problem(truth, matrix, intensities, squared=True)


@register_family
def make_spectrogram(rng):
    """Short-time Fourier magnitudes of a pulse pair, whose gap decouples their phases."""
    size = 4 * gen.draw_size(rng, 7, 9)
    envelope = np.abs(np.sin(2 * np.pi * np.arange(size) / size)) ** rng.uniform(0, 6)
    truth = envelope * gen.draw_complex(rng, size)
    frame = np.zeros((12, size), complex)
    frame[:, :8] = np.fft.fft(np.diag(np.hanning(10)[1:-1]), 12, axis=0)
    matrix = np.vstack([np.roll(frame, shift, axis=1) for shift in range(0, size, 2)])
    magnitudes = np.abs(gen.add_noise(rng, matrix @ truth, 0.003, 0.05))
    return build_problem(truth, matrix, magnitudes)


@register_family
def make_low_photon_counts(rng):
    """Coded diffraction with 2 to 50 photons per pixel."""
    shape = gen.draw_size(rng, 6, 10), gen.draw_size(rng, 6, 10)
    operator = CodedDiffraction(octanary_masks((6, *shape), rng))
    truth = np.sqrt(gen.draw_log_uniform(rng, 2, 50)) * gen.draw_complex(rng, shape)
    counts = rng.poisson(np.abs(operator @ truth) ** 2)
    return build_problem(truth, operator, counts, noise="poisson")


@register_family
def make_beamstop(rng):
    """Noise-free diffraction of an isolated object in a loose support, behind a beamstop."""
    side = gen.draw_size(rng, 5, 7)
    truth = np.pad(rng.uniform(0.2, 1, (side, side)), side)
    support = np.pad(np.ones((side + 2, side + 2), bool), side - 1)
    operator = Fourier(truth.shape)
    magnitudes = np.abs(operator @ truth)
    center = len(truth) // 2
    radius = gen.draw_size(rng, 0, 1)
    magnitudes[center - radius : center + radius + 1, center - radius : center + radius + 1] = (
        np.nan
    )
    metric = partial(phase_error, fourier=True)
    return build_problem(truth, operator, magnitudes, metric, support=support, nonnegative=True)


@register_family
def make_complex_signal_real_patterns(rng):
    """A complex field behind a micromirror's 0/1 patterns, without `real=False`."""
    truth, matrix = draw_scattering_medium(rng)
    patterns = rng.integers(0, 2, matrix.shape).astype(float)
    magnitudes = np.abs(gen.add_noise(rng, patterns @ truth, 0.001, 0.03))
    return build_problem(truth, patterns, magnitudes, partial(phase_error, conjugate=True))


@register_family
def make_intensities_as_magnitudes(rng):
    """Camera intensities that are passed without `squared=True`."""
    truth, matrix = draw_scattering_medium(rng)
    intensities = gen.add_photon_noise(rng, np.abs(matrix @ truth) ** 2, 1e2, 1e5)
    return build_problem(truth, matrix, intensities)


@register_family
def make_dark_level(rng):
    """Intensities from which the camera's dark level was not subtracted."""
    truth, matrix = draw_scattering_medium(rng)
    intensities = np.abs(matrix @ truth) ** 2
    intensities += gen.draw_log_uniform(rng, 0.05, 0.6) * intensities.mean()
    values = gen.add_photon_noise(rng, intensities, 1e2, 1e4)
    return build_problem(truth, matrix, values, squared=True)


@register_family
def make_decorrelated_medium(rng):
    """A transmission matrix that has drifted since its calibration."""
    truth, matrix = draw_scattering_medium(rng)
    drifted_matrix = gen.add_noise(rng, matrix, 0.03, 0.4)
    return build_problem(truth, matrix, np.abs(drifted_matrix @ truth))


def make_fresnel_operator(side, distances):
    frequencies = np.fft.fftfreq(side)
    squares = frequencies[:, None] ** 2 + frequencies**2
    transfer = np.exp(-1j * np.pi * distances[:, None, None] * squares)
    return FromFunctions(
        lambda field: np.fft.ifft2(transfer * np.fft.fft2(field)),
        lambda planes: np.fft.ifft2(transfer.conj() * np.fft.fft2(planes)).sum(0),
        (side, side),
        transfer.shape,
        complex,
    )


@register_family
def make_wrong_fresnel_distances(rng):
    """Holograms of an absorbing phase object, at distances that are each wrong by up to 15%."""
    side = gen.draw_size(rng, 10, 14)
    truth = np.exp((0.1 + 1j * rng.uniform(0.2, 0.8)) * gen.draw_smooth(rng, (side, side), 1.2))
    distances = rng.uniform(2, 6) * np.array([0.5, 1, 2, 3.5])
    true_operator = make_fresnel_operator(side, distances * rng.uniform(0.85, 1.15, 4))
    intensities = gen.add_photon_noise(rng, np.abs(true_operator @ truth) ** 2, 1e3, 1e5)
    return build_problem(truth, make_fresnel_operator(side, distances), intensities, squared=True)


@register_family
def make_scanning_probe(rng):
    """One-dimensional ptychography of a strong phase object, with a Gaussian probe."""
    size = 4 * gen.draw_size(rng, 8, 10)
    truth = np.exp((0.2 + 1.5j) * gen.draw_smooth(rng, size, 1))
    probe = np.exp(-0.5 * ((np.arange(size) - size // 2) / rng.uniform(2, 4)) ** 2)
    frames = [np.fft.fft(np.diag(np.roll(probe, shift)), axis=0) for shift in range(0, size, 4)]
    matrix = np.vstack(frames)
    intensities = gen.add_photon_noise(rng, np.abs(matrix @ truth) ** 2, 1e2, 1e4)
    return build_problem(truth, matrix, intensities, squared=True)


@register_family
def make_noisy_diffraction(rng):
    """Photon counts of the oversampled Fourier transform of an isolated object."""
    side = gen.draw_size(rng, 5, 7)
    truth = np.pad(rng.uniform(0.1, 1, (side, side)), side)
    support = np.pad(np.ones((side + 2, side + 2), bool), side - 1)
    operator = Fourier(truth.shape)
    intensities = gen.add_photon_noise(rng, np.abs(operator @ truth) ** 2, 30, 1e4)
    metric = partial(phase_error, fourier=True)
    keywords = {"support": support, "nonnegative": True, "squared": True}
    return build_problem(truth, operator, intensities, metric, **keywords)


@register_family
def make_magnitudes_as_intensities(rng):
    """Magnitudes that are passed with `squared=True`."""
    truth, matrix = draw_scattering_medium(rng)
    magnitudes = np.abs(gen.add_noise(rng, matrix @ truth, 0.003, 0.1))
    return build_problem(truth, matrix, magnitudes, squared=True)


@register_family
def make_saturated_camera(rng):
    """The brightest intensities are clipped."""
    truth, matrix = draw_scattering_medium(rng)
    intensities = gen.add_photon_noise(rng, np.abs(matrix @ truth) ** 2, 1e2, 1e4)
    return build_problem(truth, matrix, gen.clip_largest(rng, intensities), squared=True)


@register_family
def make_compressive_response(rng):
    """A detector that saturates gradually, under 30 measurements per entry."""
    truth = gen.draw_complex(rng, 16)
    matrix = gen.draw_complex(rng, (480, 16))
    intensities = np.abs(matrix @ truth) ** 2
    limit = rng.uniform(2, 8) * intensities.mean()
    values = gen.add_photon_noise(rng, limit * np.tanh(intensities / limit), 1e3, 1e5)
    return build_problem(truth, matrix, values, squared=True)


@register_family
def make_magnitude_offset(rng):
    """An envelope detector adds a constant to the magnitudes of a real signal."""
    truth = rng.normal(size=24)
    matrix = rng.normal(size=(gen.draw_size(rng, 150, 400), 24))
    magnitudes = np.abs(gen.add_noise(rng, matrix @ truth, 0.003, 0.05))
    return build_problem(truth, matrix, magnitudes + rng.uniform(0.05, 0.4) * magnitudes.mean())


@register_family
def make_weak_phase_real_patterns(rng):
    """A nearly real field behind ±1 patterns, without `real=False`."""
    truth = rng.uniform(0.5, 1, 24) * np.exp(1j * rng.uniform(0.1, 0.5) * rng.normal(size=24))
    patterns = rng.choice([-1.0, 1.0], (gen.draw_size(rng, 160, 300), 24))
    magnitudes = np.abs(gen.add_noise(rng, patterns @ truth, 0.001, 0.02))
    return build_problem(truth, patterns, magnitudes, partial(phase_error, conjugate=True))


@register_family
def make_dead_pixels(rng):
    """From 2% to 10% of the pixels read zero, and are not marked as missing."""
    truth, matrix = draw_scattering_medium(rng)
    intensities = gen.add_photon_noise(rng, np.abs(matrix @ truth) ** 2, 1e2, 1e4)
    intensities *= rng.random(len(matrix)) > rng.uniform(0.02, 0.1)
    return build_problem(truth, matrix, intensities, squared=True)


@register_family
def make_partial_coherence(rng):
    """Coded diffraction patterns that are blurred, and have unequal exposures."""
    shape = gen.draw_size(rng, 8, 12), gen.draw_size(rng, 8, 12)
    operator = CodedDiffraction(octanary_masks((6, *shape), rng))
    truth = gen.draw_complex(rng, shape)
    width = rng.uniform(0.3, 0.5)
    blurred = gaussian_filter(np.abs(operator @ truth) ** 2, (0, width, width), mode="wrap")
    intensities = gen.add_photon_noise(rng, blurred * rng.uniform(0.9, 1.1, (6, 1, 1)), 1e2, 1e4)
    return build_problem(truth, operator, intensities, squared=True)


@register_family
def make_small_misdeclared_problem(rng):
    """From 50 to 150 measurements of a complex signal, declared as magnitudes or as real."""
    size = gen.draw_size(rng, 8, 18)
    truth = gen.draw_complex(rng, size)
    matrix = gen.draw_complex(rng, (size * gen.draw_size(rng, 6, 8), size))
    is_real = rng.random() < 0.5
    matrix = matrix.real if is_real else matrix
    magnitudes = np.abs(gen.add_noise(rng, matrix @ truth, 0.003, 0.05))
    values = magnitudes if is_real else magnitudes**2
    return build_problem(truth, matrix, values, partial(phase_error, conjugate=is_real))
