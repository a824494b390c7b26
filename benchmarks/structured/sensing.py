"""Families for `matrix_sensing`."""

from functools import reduce
from itertools import product

import numpy as np

import altmin
from altmin.operators import RankOne
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family

PAULI_MATRICES = np.array([np.eye(2), [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])


def draw_matrix(rng):
    """Return a matrix of rank 2, and a measurement count of 3 to 5 per parameter."""
    truth = gen.draw_low_rank(rng, (gen.draw_size(rng, 10, 15), gen.draw_size(rng, 10, 15)), 2)
    return truth, int(rng.uniform(3, 5) * 2 * (sum(truth.shape) - 2))


def build_problem(truth, operator, values, **keywords):
    return Problem(bind_solver(altmin.matrix_sensing, operator, values, **keywords), truth)


@register_family
def make_pauli_tomography(rng):
    """A slightly depolarised state of four qubits, from shot counts of Pauli observables."""
    state = gen.draw_complex(rng, 16)
    state /= np.linalg.norm(state)
    depolarization = rng.uniform(0, 0.1)
    truth = (1 - depolarization) * np.outer(state, state.conj()) + depolarization * np.eye(16) / 16
    strings = np.array([reduce(np.kron, factors) for factors in product(PAULI_MATRICES, repeat=4)])
    observables = rng.permutation(strings)[: gen.draw_size(rng, 70, 140)]
    probabilities = np.clip((1 + np.tensordot(observables, truth).real) / 2, 0, 1)
    shot_count = int(gen.draw_log_uniform(rng, 200, 5000))
    values = 2 * rng.binomial(shot_count, probabilities) / shot_count - 1
    return build_problem(truth, observables, values, psd=True)


@register_family
def make_covariance_sketch(rng):
    """Variances of projections, each from its own few samples: multiplicative chi-square noise."""
    size = gen.draw_size(rng, 12, 18)
    factor = rng.normal(size=(size, 2))
    sketches = rng.normal(size=(gen.draw_size(rng, 8, 12) * size, size))
    sample_count = gen.draw_size(rng, 10, 200)
    variances = ((sketches @ factor) ** 2).sum(axis=1)
    values = variances * rng.chisquare(sample_count, len(sketches)) / sample_count
    return build_problem(factor @ factor.T, RankOne(sketches), values, psd=True)


@register_family
def make_relaxometry(rng):
    """Two-dimensional NMR relaxometry: separable and nearly collinear exponential kernels."""
    size = gen.draw_size(rng, 10, 14)
    truth = gen.draw_spectra(rng, 2, size).T @ gen.draw_spectra(rng, 2, size)
    delays = gen.draw_log_uniform(rng, 0.003, 3, (2, gen.draw_size(rng, 150, 250), 1))
    left, right = np.exp(-delays * np.geomspace(1, 100, size))
    values = gen.add_noise(rng, ((left @ truth) * right).sum(axis=1), 1e-4, 1e-2)
    return build_problem(truth, RankOne(left, right), values)


@register_family
def make_ambient_offset(rng):
    """0/1 illumination patterns, with a constant offset from ambient light."""
    truth, count = draw_matrix(rng)
    patterns = rng.integers(0, 2, (count, *truth.shape)).astype(float)
    values = gen.add_noise(rng, np.tensordot(patterns, truth), 0.003, 0.03)
    return build_problem(truth, patterns, values + rng.uniform(0.3, 2) * values.std())


@register_family
def make_repeated_settings(rng):
    """Three replicates of each setting, which leaves the distinct ones near the counting limit."""
    truth, count = draw_matrix(rng)
    matrices = np.repeat(rng.normal(size=(count // 3, *truth.shape)), 3, axis=0)
    return build_problem(truth, matrices, gen.add_noise(rng, np.tensordot(matrices, truth)))


@register_family
def make_impulsive_noise(rng):
    """Channel estimation from beam pairs, under Student's t interference."""
    truth, count = draw_matrix(rng)
    left, right = (rng.choice([-1.0, 1.0], (count, size)) for size in truth.shape)
    values = gen.add_heavy_tailed_noise(rng, ((left @ truth) * right).sum(axis=1))
    return build_problem(truth, RankOne(left, right), values)


def draw_gaussian_design(rng):
    """Return a matrix, Gaussian measurement matrices, and their noise-free measurements."""
    truth, count = draw_matrix(rng)
    matrices = rng.normal(size=(count, *truth.shape))
    return truth, matrices, np.tensordot(matrices, truth)


@register_family
def make_defocused_patterns(rng):
    """Random patterns that are blurred along both axes, which attenuates high frequencies."""
    truth, matrices, _ = draw_gaussian_design(rng)
    left, right = (gen.make_blur_matrix(size, rng.uniform(0.6, 1.5)) for size in truth.shape)
    matrices = left @ matrices @ right
    values = gen.add_noise(rng, np.tensordot(matrices, truth), 0.003, 0.03)
    return build_problem(truth, matrices, values)


@register_family
def make_dead_rows(rng):
    """A modulator with one to three dead rows, which no pattern illuminates."""
    truth, matrices, _ = draw_gaussian_design(rng)
    matrices[:, : gen.draw_size(rng, 1, 3)] = 0
    values = gen.add_noise(rng, np.tensordot(matrices, truth), 0.003, 0.03)
    return build_problem(truth, matrices, values)


@register_family
def make_beam_codebook(rng):
    """Beam pairs whose transmit beams come from a codebook that is smaller than the array."""
    truth, count = draw_matrix(rng)
    codebook = rng.normal(size=(len(truth) - gen.draw_size(rng, 1, 3), len(truth)))
    left = rng.choice(codebook, 2 * count)
    right = rng.normal(size=(2 * count, truth.shape[1]))
    values = gen.add_noise(rng, ((left @ truth) * right).sum(axis=1), 0.003, 0.03)
    return build_problem(truth, RankOne(left, right), values)


@register_family
def make_banded_probes(rng):
    """Local probes, each of which combines a few entries near the diagonal."""
    truth, matrices, _ = draw_gaussian_design(rng)
    rows, columns = np.indices(truth.shape)
    matrices *= np.abs(rows / len(rows) - columns / rows.shape[1]) < rng.uniform(0.2, 0.4)
    return build_problem(truth, matrices, gen.add_noise(rng, np.tensordot(matrices, truth)))


@register_family
def make_saturated_detector(rng):
    """A detector that clips the largest measurements."""
    truth, matrices, values = draw_gaussian_design(rng)
    return build_problem(truth, matrices, gen.clip_largest(rng, gen.add_noise(rng, values)))


@register_family
def make_gain_drift(rng):
    """A gain that drifts around 1 over the acquisition."""
    truth, matrices, values = draw_gaussian_design(rng)
    gains = 1 + rng.uniform(0.05, 0.3) * gen.draw_smooth(rng, values.shape, 10)
    return build_problem(truth, matrices, gen.add_noise(rng, gains * values, 0.003, 0.03))


@register_family
def make_uneven_noise(rng):
    """Beam pairs whose noise level differs by a factor of 100 between measurements."""
    truth, count = draw_matrix(rng)
    left, right = (rng.normal(size=(count, size)) for size in truth.shape)
    values = ((left @ truth) * right).sum(axis=1)
    noise = gen.draw_log_uniform(rng, 0.003, 0.3, count) * rng.normal(size=count)
    return build_problem(truth, RankOne(left, right), values + values.std() * noise)


@register_family
def make_copied_records(rng):
    """Each record is stored 4 to 12 times, noise included."""
    truth, matrices, values = draw_gaussian_design(rng)
    indices = np.repeat(np.arange(len(values)), gen.draw_size(rng, 4, 12))
    return build_problem(truth, matrices[indices], gen.add_noise(rng, values)[indices])


@register_family
def make_few_settings(rng):
    """Many noisy replicates of settings that are too few, or barely enough."""
    truth, _ = draw_matrix(rng)
    count = int(rng.uniform(0.6, 1.3) * 2 * (sum(truth.shape) - 2))
    matrices = np.tile(rng.normal(size=(count, *truth.shape)), (6, 1, 1))
    return build_problem(truth, matrices, gen.add_noise(rng, np.tensordot(matrices, truth)))


@register_family
def make_decaying_spectrum(rng):
    """A matrix of full rank whose singular values decay as a power law, without noise."""
    truth, matrices, _ = draw_gaussian_design(rng)
    left, _, right = np.linalg.svd(rng.normal(size=truth.shape), full_matrices=False)
    truth = left * np.arange(1, len(right) + 1) ** -rng.uniform(1.2, 3) @ right
    return build_problem(truth, matrices, np.tensordot(matrices, truth))
