"""Families for `sparse_recovery`. With a `basis`, the error is that of the signal."""

import numpy as np
from scipy.fft import idct

import altmin
from altmin.operators import Hadamard
from altmin.synthetic.scans import phantom
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_spikes(rng, size, count, min_separation=1):
    """Draw `count` signed spikes at least `min_separation` samples apart."""
    slack = size - (count - 1) * min_separation
    indices = np.sort(rng.integers(0, slack, count)) + min_separation * np.arange(count)
    signal = np.zeros(size)
    signal[indices] = rng.choice([-1, 1], count) * rng.uniform(0.5, 1.5, count)
    return signal


def build_problem(truth, operator, values, **keywords):
    return Problem(bind_solver(altmin.sparse_recovery, operator, values, **keywords), truth)


@register_family
def make_ricker_deconvolution(rng):
    """A seismic trace: separated reflectors convolved with a Ricker wavelet."""
    size = gen.draw_size(rng, 80, 120)
    truth = draw_spikes(rng, size, gen.draw_size(rng, 4, 6), min_separation=12)
    lags = (np.arange(size)[:, None] - np.arange(size)) / rng.uniform(2, 4)
    matrix = (1 - lags**2) * np.exp(-(lags**2) / 2)
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth, 0.003, 0.05))


@register_family
def make_overlapping_peaks(rng):
    """Non-negative emitters under a Gaussian blur, on a grid twice as fine as the detector."""
    size = gen.draw_size(rng, 80, 120)
    truth = np.abs(draw_spikes(rng, size, gen.draw_size(rng, 5, 8), min_separation=2))
    matrix = gen.make_blur_matrix(size, rng.uniform(2, 4))[::2]
    values = gen.add_photon_noise(rng, matrix @ truth, 1e2, 1e5)
    return build_problem(truth, matrix, values, nonnegative=True)


@register_family
def make_steering_grid(rng):
    """Directions of arrival at a linear array, on a grid oversampled 2 to 5 times."""
    sensor_count = gen.draw_size(rng, 16, 24)
    oversampling = gen.draw_size(rng, 2, 5)
    size = oversampling * sensor_count
    matrix = np.exp(2j * np.pi * np.outer(np.arange(sensor_count), np.arange(size)) / size)
    truth = draw_spikes(rng, size, 4, oversampling) * np.exp(2j * np.pi * rng.random(size))
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth))


@register_family
def make_spikes_and_steps(rng):
    """Noise-free glitches and level shifts. A pulse of two samples has two equally sparse forms."""
    size = gen.draw_size(rng, 40, 64)
    matrix = np.hstack([np.eye(size), np.tri(size)])
    truth = np.concatenate([draw_spikes(rng, size, 2), draw_spikes(rng, size, 2, 5)])
    pulse_start = size + gen.draw_size(rng, 5, size - 10)
    # A glitch inside the pulse would give the signal a sparser form than the truth.
    truth[pulse_start - size : pulse_start - size + 4] = 0
    truth[[pulse_start, pulse_start + gen.draw_size(rng, 2, 4)]] += [1, -1]
    return build_problem(truth, matrix, matrix @ truth)


@register_family
def make_linked_markers(rng):
    """Genetic association: 0/1 markers that are strongly correlated with their neighbours."""
    shape = gen.draw_size(rng, 50, 70), gen.draw_size(rng, 100, 140)
    markers = gen.draw_autoregressive(rng, shape, rng.uniform(0.9, 0.99), axis=1) > 0
    matrix = markers - markers.mean(axis=0)
    truth = draw_spikes(rng, shape[1], gen.draw_size(rng, 5, 7))
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth, 0.03, 0.3))


@register_family
def make_pooled_tests(rng):
    """Pooled assays: sparse 0/1 pools, loads over two decades, and multiplicative noise."""
    shape = gen.draw_size(rng, 36, 48), gen.draw_size(rng, 80, 120)
    matrix = rng.permuted(np.indices(shape)[0] < 5, axis=0).astype(float)
    truth = np.abs(draw_spikes(rng, shape[1], gen.draw_size(rng, 4, 7)))
    truth *= gen.draw_log_uniform(rng, 1, 100, shape[1])
    values = (matrix @ truth) * rng.lognormal(0, rng.uniform(0.03, 0.2), shape[0])
    return build_problem(truth, matrix, values, nonnegative=True)


@register_family
def make_audio_gap(rng):
    """Damped off-grid tones with one contiguous gap, in the cosine basis."""
    size = gen.draw_size(rng, 96, 128)
    times = np.linspace(0, 1, size)
    phases = 2 * np.pi * (rng.uniform(3, 25, (3, 1)) * times + rng.random((3, 1)))
    truth = (np.exp(-rng.uniform(0, 2, (3, 1)) * times) * np.cos(phases)).sum(axis=0)
    matrix = np.eye(size)[~gen.draw_run_mask(rng, (size,), rng.uniform(0.05, 0.3))]
    values = gen.add_noise(rng, matrix @ truth, 0.003, 0.03)
    return build_problem(truth, matrix, values, basis="dct")


@register_family
def make_single_pixel_camera(rng):
    """Hadamard patterns of a piecewise constant scene, which is only compressible in cosines."""
    truth = phantom((16, 16)) + rng.uniform(0.3, 1) + 0.2 * gen.draw_smooth(rng, (16, 16), 2)
    operator = Hadamard(truth.shape, gen.draw_size(rng, 80, 160), rng=rng)
    values = gen.add_noise(rng, operator @ truth, 0.003, 0.03)
    return build_problem(truth, operator, values, basis="dct")


@register_family
def make_clipped_measurements(rng):
    """Random ±1 sums through a converter that saturates."""
    shape = gen.draw_size(rng, 50, 70), gen.draw_size(rng, 100, 140)
    matrix = rng.choice([-1.0, 1.0], shape)
    truth = draw_spikes(rng, shape[1], gen.draw_size(rng, 5, 8))
    values = gen.clip_largest(rng, gen.add_noise(rng, matrix @ truth, 0.003, 0.03))
    return build_problem(truth, matrix, values)


@register_family
def make_relaxation_spectrum(rng):
    """A few decay rates on a logarithmic grid: an inverse Laplace transform."""
    rates = np.geomspace(0.3, 100, gen.draw_size(rng, 20, 50))
    matrix = np.exp(-np.outer(np.geomspace(0.005, 5, gen.draw_size(rng, 50, 80)), rates))
    truth = np.abs(draw_spikes(rng, len(rates), gen.draw_size(rng, 2, 3), min_separation=4))
    values = gen.add_noise(rng, matrix @ truth, 1e-4, 0.03)
    return build_problem(truth, matrix, values, nonnegative=True)


@register_family
def make_calcium_trace(rng):
    """Spikes with an exponential decay, in autocorrelated noise."""
    size = gen.draw_size(rng, 80, 120)
    matrix = np.tril(rng.uniform(0.8, 0.95) ** np.subtract.outer(*2 * [np.arange(size)]))
    truth = np.abs(draw_spikes(rng, size, gen.draw_size(rng, 5, 9)))
    noise = gen.draw_autoregressive(rng, size, rng.uniform(0.3, 0.9))
    values = matrix @ truth + gen.draw_log_uniform(rng, 0.02, 0.2) * noise
    return build_problem(truth, matrix, values, nonnegative=True)


@register_family
def make_miscalibrated_blur(rng):
    """Separated spikes under a blur that is up to 10% wider than the model's."""
    size = gen.draw_size(rng, 80, 120)
    truth = draw_spikes(rng, size, gen.draw_size(rng, 4, 6), min_separation=8)
    width = rng.uniform(1.2, 2.5)
    values = gen.make_blur_matrix(size, width * rng.uniform(1.01, 1.1)) @ truth
    matrix = gen.make_blur_matrix(size, width)
    return build_problem(truth, matrix, gen.add_noise(rng, values, 0.003, 0.05))


@register_family
def make_extended_sources(rng):
    """Low frequencies of a few sources that each cover several samples."""
    size = gen.draw_size(rng, 80, 120)
    truth = gen.make_blur_matrix(size, rng.uniform(0.5, 2)) @ np.abs(draw_spikes(rng, size, 3, 10))
    frequencies = np.arange(gen.draw_size(rng, 12, 25))
    matrix = np.exp(-2j * np.pi * np.outer(frequencies, np.arange(size)) / size)
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth), real=True)


@register_family
def make_power_law_coefficients(rng):
    """A compressible signal, measured by a design with correlated columns."""
    shape = gen.draw_size(rng, 50, 70), gen.draw_size(rng, 100, 140)
    matrix = gen.draw_autoregressive(rng, shape, rng.uniform(0, 0.9), axis=1)
    magnitudes = np.arange(1, shape[1] + 1) ** -rng.uniform(0.8, 2)
    truth = rng.permutation(magnitudes) * rng.choice([-1, 1], shape[1])
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth, 0.003, 0.05))


@register_family
def make_off_grid_tones(rng):
    """Random samples of tones between the frequencies of a redundant Fourier dictionary."""
    size = gen.draw_size(rng, 64, 96)
    times = np.arange(size)
    atom_count = gen.draw_size(rng, 2, 4) * size
    atoms = np.exp(2j * np.pi * np.outer(times, np.arange(atom_count)) / atom_count)
    truth = np.exp(2j * np.pi * np.outer(times, rng.random(3))) @ gen.draw_complex(rng, 3)
    matrix = np.eye(size)[rng.random(size) < rng.uniform(0.4, 0.7)]
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth), basis=atoms)


@register_family
def make_sampled_piecewise_signal(rng):
    """Irregular samples, with one outage, of a smooth signal with steps, under wavelets."""
    size = 128
    truth = gen.draw_smooth(rng, size, 6) + np.cumsum(draw_spikes(rng, size, 3))
    is_sampled = rng.random(size) < rng.uniform(0.4, 0.8)
    matrix = np.eye(size)[is_sampled & ~gen.draw_run_mask(rng, (size,), rng.uniform(0, 0.15))]
    values = gen.add_noise(rng, matrix @ truth, 0.003, 0.05)
    return build_problem(truth, matrix, values, basis=str(rng.choice(["haar", "wavelet"])))


@register_family
def make_sampled_smooth_field(rng):
    """A smooth field, sampled outside one rectangle, in the cosine basis."""
    truth = gen.draw_smooth(rng, (24, 24), rng.uniform(1.5, 3))[:12, :12]
    is_sampled = rng.random(truth.shape) < rng.uniform(0.4, 0.8)
    is_sampled[: gen.draw_size(rng, 0, 7), : gen.draw_size(rng, 4, 12)] = False
    matrix = np.eye(truth.size)[is_sampled.ravel()]
    values = gen.add_noise(rng, matrix @ truth.ravel(), 0.003, 0.05)
    return build_problem(truth, matrix, values, basis="dct", shape=truth.shape)


@register_family
def make_peaks_on_baseline(rng):
    """Non-negative peaks on a smooth baseline that the dictionary does not model."""
    size = gen.draw_size(rng, 80, 120)
    truth = np.abs(draw_spikes(rng, size, gen.draw_size(rng, 4, 7), min_separation=5))
    matrix = gen.make_blur_matrix(size, rng.uniform(1, 2.5))
    baseline = gen.draw_log_uniform(rng, 0.01, 0.2) * (1 + 0.5 * gen.draw_smooth(rng, size, 15))
    values = gen.add_noise(rng, matrix @ truth, 0.01, 0.05) + baseline
    return build_problem(truth, matrix, values, nonnegative=True)


@register_family
def make_stationary_tones_with_gap(rng):
    """A few cosines of the basis, which determine the signal in a contiguous gap."""
    size = gen.draw_size(rng, 96, 128)
    truth = idct(draw_spikes(rng, size, gen.draw_size(rng, 4, 10)), norm="ortho")
    matrix = np.eye(size)[~gen.draw_run_mask(rng, (size,), rng.uniform(0.1, 0.5))]
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth), basis="dct")


@register_family
def make_correlated_features(rng):
    """Regression on features that share a few latent factors, with effects of varied size."""
    shape = gen.draw_size(rng, 50, 90), gen.draw_size(rng, 60, 140)
    matrix = gen.draw_low_rank(rng, shape) + rng.uniform(0.2, 0.8) * rng.normal(size=shape)
    truth = draw_spikes(rng, shape[1], gen.draw_size(rng, 5, 12)) * rng.normal(size=shape[1])
    return build_problem(truth, matrix, gen.add_noise(rng, matrix @ truth))
