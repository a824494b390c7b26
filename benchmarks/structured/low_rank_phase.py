"""Families for `low_rank_phase_retrieval`. Each signal is aligned by its own phase."""

import numpy as np

import altmin
from altmin.metrics import summed_phase_distance
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def compute_phaseless_error(estimate, truth):
    return summed_phase_distance(estimate, truth) / np.linalg.norm(truth)


def draw_signals(rng):
    return gen.draw_low_rank(rng, (gen.draw_size(rng, 20, 30), gen.draw_size(rng, 12, 16)), rank=2)


def draw_stack(rng, truth):
    return rng.normal(size=(len(truth), gen.draw_size(rng, 20, 30), truth.shape[1]))


def build_problem(truth, stack, magnitudes):
    solve = bind_solver(altmin.low_rank_phase_retrieval, stack, np.abs(magnitudes))
    return Problem(solve, truth, compute_phaseless_error)


@register_family
def make_coded_diffraction_counts(rng):
    """Two phase masks for each frame of a complex series, with photon noise."""
    frame_count, size = draw_signals(rng).shape
    truth = gen.draw_complex(rng, (frame_count, 2)) @ gen.draw_complex(rng, (2, size))
    masks = np.exp(2j * np.pi * rng.random((frame_count, 2, 1, size)))
    stack = (np.fft.fft(np.eye(size), norm="ortho") * masks).reshape(frame_count, -1, size)
    intensities = gen.add_photon_noise(rng, np.abs(np.matvec(stack, truth)) ** 2, 10, 1000)
    return build_problem(truth, stack, np.sqrt(intensities))


@register_family
def make_saturated_camera(rng):
    """A camera that clips the brightest pixels."""
    truth = draw_signals(rng)
    stack = draw_stack(rng, truth)
    magnitudes = gen.add_noise(rng, np.abs(np.matvec(stack, truth)), 0.003, 0.03)
    return build_problem(truth, stack, gen.clip_largest(rng, magnitudes))


@register_family
def make_photobleaching(rng):
    """Frames that fade by a factor of 10 to 100, under constant read noise."""
    truth = draw_signals(rng)
    truth *= np.geomspace(1, gen.draw_log_uniform(rng, 0.01, 0.1), len(truth))[:, None]
    stack = draw_stack(rng, truth)
    return build_problem(truth, stack, gen.add_noise(rng, np.abs(np.matvec(stack, truth))))


@register_family
def make_unmasked_transform(rng):
    """Magnitudes of random rows of one orthogonal transform, whose signs are not identifiable."""
    truth = draw_signals(rng)
    size = truth.shape[1]
    transform = np.linalg.qr(rng.normal(size=(size, size))).Q
    stack = np.array([rng.permutation(transform)[: size - 2] for _ in truth])
    magnitudes = gen.add_noise(rng, np.abs(np.matvec(stack, truth)), 0.003, 0.03)
    return build_problem(truth, stack, magnitudes)


@register_family
def make_intensities_as_magnitudes(rng):
    """Squared magnitudes that are passed as magnitudes."""
    truth = draw_signals(rng)
    stack = draw_stack(rng, truth)
    return build_problem(
        truth, stack, gen.add_noise(rng, np.matvec(stack, truth) ** 2, 0.003, 0.03)
    )


@register_family
def make_dark_level(rng):
    """A constant background that adds to every intensity."""
    truth = draw_signals(rng)
    stack = draw_stack(rng, truth)
    intensities = np.matvec(stack, truth) ** 2
    intensities += rng.uniform(0.05, 0.5) * intensities.mean()
    return build_problem(truth, stack, gen.add_noise(rng, np.sqrt(intensities), 0.003, 0.03))


@register_family
def make_complex_signals_real_patterns(rng):
    """Complex signals behind real patterns, which the solver takes for real signals."""
    shape = draw_signals(rng).shape
    truth = gen.draw_complex(rng, (shape[0], 2)) @ gen.draw_complex(rng, (2, shape[1]))
    stack = draw_stack(rng, truth)
    return build_problem(truth, stack, gen.add_noise(rng, np.abs(np.matvec(stack, truth))))


@register_family
def make_shared_matrix(rng):
    """One matrix for all frames, with one to two rows for each entry."""
    truth = draw_signals(rng)
    matrix = rng.normal(size=(int(rng.uniform(1.1, 2) * truth.shape[1]), truth.shape[1]))
    stack = np.tile(matrix, (len(truth), 1, 1))
    return build_problem(truth, stack, gen.add_noise(rng, np.abs(np.matvec(stack, truth))))


@register_family
def make_hot_pixels(rng):
    """A camera in which 1% to 5% of the magnitudes are spuriously large."""
    truth = draw_signals(rng)
    stack = draw_stack(rng, truth)
    magnitudes = gen.add_noise(rng, np.abs(np.matvec(stack, truth)), 0.003, 0.03)
    magnitudes[rng.random(magnitudes.shape) < rng.uniform(0.01, 0.05)] = magnitudes.max()
    return build_problem(truth, stack, magnitudes)
