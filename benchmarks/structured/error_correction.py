"""Families for `correct_errors`."""

import numpy as np

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def build_problem(truth, matrix, values):
    return Problem(bind_solver(altmin.correct_errors, matrix, values), truth)


@register_family
def make_burst_in_smooth_signal(rng):
    """A band-limited signal with one contiguous burst of constant offset."""
    sample_count = gen.draw_size(rng, 80, 140)
    truth = rng.normal(size=gen.draw_size(rng, 8, 16))
    matrix = np.cos(np.outer(np.linspace(0, np.pi, sample_count), np.arange(len(truth))))
    values = gen.add_noise(rng, matrix @ truth, 0.003, 0.03)
    is_outlier = gen.draw_run_mask(rng, values.shape, rng.uniform(0.05, 0.25))
    return build_problem(truth, matrix, values + rng.uniform(1, 3) * values.std() * is_outlier)


@register_family
def make_leverage_points(rng):
    """Regression in which a cluster of records has features in the wrong unit."""
    truth = rng.normal(size=gen.draw_size(rng, 5, 10))
    matrix = rng.normal(1, 1, (gen.draw_size(rng, 60, 120), len(truth)))
    values = gen.add_noise(rng, matrix @ truth)
    matrix[: int(rng.uniform(0.03, 0.2) * len(matrix))] *= 10
    return build_problem(truth, matrix, values)


@register_family
def make_levelling_network(rng):
    """Noise-free height differences on a sparse graph, some with gross errors."""
    node_count = gen.draw_size(rng, 15, 25)
    identity = np.eye(node_count)
    steps = range(1, gen.draw_size(rng, 2, 4) + 1)
    incidence = np.vstack([identity - np.roll(identity, step, axis=1) for step in steps])
    matrix = incidence[:, 1:]  # Node 0 is the datum.
    truth = rng.normal(size=node_count - 1)
    is_outlier = rng.random(len(matrix)) < rng.uniform(0.05, 0.2)
    return build_problem(truth, matrix, matrix @ truth + is_outlier * rng.normal(0, 5, len(matrix)))


@register_family
def make_stuck_sensors(rng):
    """Sensors of uneven precision, of which 15% to 45% report zero."""
    truth = rng.normal(size=gen.draw_size(rng, 8, 16))
    matrix = rng.normal(size=(gen.draw_size(rng, 70, 120), len(truth)))
    values = rng.normal(matrix @ truth, gen.draw_log_uniform(rng, 0.02, 0.5, len(matrix)))
    values[rng.random(len(values)) < rng.uniform(0.15, 0.45)] = 0
    return build_problem(truth, matrix, values)


@register_family
def make_drifting_calibration(rng):
    """A polynomial trend with isolated glitches, in autocorrelated noise."""
    sample_count = gen.draw_size(rng, 80, 160)
    truth = rng.normal(size=gen.draw_size(rng, 4, 8))
    matrix = np.polynomial.legendre.legvander(np.linspace(-1, 1, sample_count), len(truth) - 1)
    noise = gen.draw_autoregressive(rng, sample_count, rng.uniform(0.6, 0.95))
    values = matrix @ truth + gen.draw_log_uniform(rng, 0.02, 0.2) * noise
    is_outlier = rng.random(sample_count) < rng.uniform(0.03, 0.2)
    return build_problem(truth, matrix, values + is_outlier * rng.normal(0, 5, sample_count))


@register_family
def make_saturated_harmonics(rng):
    """A periodic signal whose peaks are clipped."""
    phases = np.outer(np.linspace(0, 2 * np.pi, gen.draw_size(rng, 80, 140)), np.arange(1, 5))
    matrix = np.hstack([np.cos(phases), np.sin(phases)])
    truth = rng.normal(size=matrix.shape[1])
    values = gen.clip_largest(rng, gen.add_noise(rng, matrix @ truth, 0.003, 0.03))
    return build_problem(truth, matrix, values)


@register_family
def make_second_population(rng):
    """Regression in which 15% to 40% of the records follow other coefficients."""
    truth = rng.normal(size=gen.draw_size(rng, 4, 10))
    matrix = rng.lognormal(0, 0.7, (gen.draw_size(rng, 70, 120), len(truth)))
    is_outlier = rng.random(len(matrix)) < rng.uniform(0.15, 0.4)
    values = matrix @ truth + is_outlier * (matrix @ rng.normal(size=len(truth)))
    return build_problem(truth, matrix, gen.add_noise(rng, values, 0.003, 0.05))


@register_family
def make_noisy_network(rng):
    """Noisy differences on a ring with a few chords, in which an error is hard to locate."""
    node_count = gen.draw_size(rng, 12, 20)
    identity = np.eye(node_count)
    chords = [identity - identity[rng.permutation(node_count)] for _ in range(2)]
    incidence = np.vstack([identity - np.roll(identity, 1, axis=1), *chords])
    matrix = incidence[incidence.any(axis=1), 1:]
    truth = rng.normal(size=node_count - 1)
    is_outlier = rng.random(len(matrix)) < rng.uniform(0.05, 0.15)
    values = gen.add_noise(rng, matrix @ truth, 0.003, 0.05)
    return build_problem(truth, matrix, values + is_outlier * rng.normal(0, 3, len(matrix)))
