"""Families for `compressive_pca`."""

import numpy as np

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_signals(rng):
    """Return (signals, size) signals, and the shape of a stack that measures them."""
    signal_count = gen.draw_size(rng, 35, 50)
    size = gen.draw_size(rng, 24, 32)
    truth = gen.draw_low_rank(rng, (signal_count, size), rank=2)
    return truth, (signal_count, gen.draw_size(rng, 10, 14), size)


def build_problem(truth, stack, values):
    return Problem(bind_solver(altmin.compressive_pca, stack, values), truth)


@register_family
def make_coded_spectrometer(rng):
    """Mixtures of smooth spectra behind 0/1 masks, with photon noise."""
    _, shape = draw_signals(rng)
    truth = rng.dirichlet(np.ones(3), shape[0]) @ gen.draw_spectra(rng, 3, shape[2])
    stack = rng.integers(0, 2, shape).astype(float)
    return build_problem(truth, stack, gen.add_photon_noise(rng, np.matvec(stack, truth), 1e3, 1e5))


@register_family
def make_cycled_masks(rng):
    """Hardware that cycles through only 2 to 5 stored matrices."""
    truth, shape = draw_signals(rng)
    matrices = rng.normal(size=(gen.draw_size(rng, 2, 5), *shape[1:]))
    stack = matrices[np.arange(len(truth)) % len(matrices)]
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth)))


@register_family
def make_defocused_patterns(rng):
    """Random patterns that are projected through a blur, which attenuates high frequencies."""
    truth, shape = draw_signals(rng)
    stack = rng.normal(size=shape) @ gen.make_blur_matrix(shape[2], rng.uniform(0.6, 2))
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03))


@register_family
def make_drifting_subspace(rng):
    """A spectral line that drifts over time, so the signals have no exact rank."""
    _, shape = draw_signals(rng)
    centers = np.linspace(0.3, rng.uniform(0.4, 0.8), shape[0])[:, None]
    truth = np.exp(-0.5 * ((np.linspace(0, 1, shape[2]) - centers) / 0.06) ** 2)
    stack = rng.normal(size=shape)
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03))


@register_family
def make_saturated_converter(rng):
    """An analogue-to-digital converter that clips the largest measurements."""
    truth, shape = draw_signals(rng)
    stack = rng.normal(size=shape)
    values = gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03)
    return build_problem(truth, stack, gen.clip_largest(rng, values))


@register_family
def make_channel_gains(rng):
    """Detector channels whose gains are miscalibrated by 5% to 30%."""
    truth, shape = draw_signals(rng)
    stack = rng.normal(size=shape)
    values = np.matvec(stack, truth) * rng.normal(1, rng.uniform(0.05, 0.3), shape[1])
    return build_problem(truth, stack, gen.add_noise(rng, values, 0.003, 0.03))


@register_family
def make_ambient_offset(rng):
    """0/1 masks, with a constant offset from ambient light."""
    truth, shape = draw_signals(rng)
    stack = rng.integers(0, 2, shape).astype(float)
    values = gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03)
    return build_problem(truth, stack, values + rng.uniform(0.1, 1) * values.std())


@register_family
def make_dead_pixels(rng):
    """A modulator with one to three dead pixels, which no pattern illuminates."""
    truth, shape = draw_signals(rng)
    stack = rng.normal(size=shape)
    stack[..., : gen.draw_size(rng, 1, 3)] = 0
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03))


@register_family
def make_shared_library(rng):
    """Each signal uses a subset of one library of patterns that nearly spans the space."""
    truth, shape = draw_signals(rng)
    library = rng.normal(size=(shape[2] + gen.draw_size(rng, -4, 4), shape[2]))
    stack = np.array([rng.permutation(library)[: shape[1]] for _ in truth])
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03))


@register_family
def make_jittered_matrix(rng):
    """One matrix for all signals, with a small known perturbation for each."""
    truth, shape = draw_signals(rng)
    jitter = gen.draw_log_uniform(rng, 0.003, 0.3) * rng.normal(size=shape)
    stack = rng.normal(size=shape[1:]) + jitter
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03))


@register_family
def make_impulsive_noise(rng):
    """Student's t noise, without `robust=True`."""
    truth, shape = draw_signals(rng)
    stack = rng.normal(size=shape)
    return build_problem(truth, stack, gen.add_heavy_tailed_noise(rng, np.matvec(stack, truth)))


@register_family
def make_uneven_noise(rng):
    """Signals whose noise levels differ by a factor of 100."""
    truth, shape = draw_signals(rng)
    stack = rng.normal(size=shape)
    values = np.matvec(stack, truth)
    noise = gen.draw_log_uniform(rng, 0.003, 0.3, (shape[0], 1)) * rng.normal(size=values.shape)
    return build_problem(truth, stack, values + values.std() * noise)


@register_family
def make_anomalous_signals(rng):
    """One to three signals that lie outside the shared subspace."""
    truth, shape = draw_signals(rng)
    count = gen.draw_size(rng, 1, 3)
    truth[:count] = rng.normal(size=(count, shape[2]))
    stack = rng.normal(size=shape)
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03))


@register_family
def make_blurred_spectra(rng):
    """Smooth spectra behind blurred patterns, which miss only frequencies that the spectra lack."""
    _, shape = draw_signals(rng)
    truth = rng.random((shape[0], 2)) @ gen.draw_spectra(rng, 2, shape[2])
    stack = rng.normal(size=shape) @ gen.make_blur_matrix(shape[2], rng.uniform(0.6, 1.2))
    return build_problem(truth, stack, gen.add_noise(rng, np.matvec(stack, truth), 0.003, 0.03))
