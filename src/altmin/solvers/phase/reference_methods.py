"""Reference algorithms for ``y = |A x|``, where the entries of A and y have unit mean square."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.driver import State
from altmin.core.magnitude_model import apply_phases
from altmin.core.spectral_weights import truncate_measurements
from altmin.core.stall import StallCounter
from altmin.core.thresholding import hard_threshold
from altmin.linalg.lanczos import compute_top_eigenpairs
from altmin.solvers.phase.magnitudes import TINY
from altmin.solvers.phase.problem import OneSignal


def altmin_phase(problem: OneSignal) -> Iterator[State[Array, None]]:
    """AltMinPhase (Netrapalli, Jain and Sanghavi, 2013): alternate phases and least squares."""
    return _run_alternating_minimization(problem, None)


def wirtinger_flow(
    problem: OneSignal, *, step: float = 0.2, ramp: float = 330
) -> Iterator[State[Array, None]]:
    """Gradient descent on the intensities (Candès, Li and Soltanolkotabi, 2015).

    The step size at iteration t is ``min(1 − exp(−t / ramp), step)``.
    """
    m = problem.shape[0]
    x = _compute_spectral_start(problem, problem.intensities)
    squared_norm = abs_squared(x).sum()
    for t in count(1):
        z = problem.forward(x)
        yield State(x, np.abs(z) - problem.y, stoppable=t > ramp)
        step_size = min(1 - math.exp(-t / ramp), step) / squared_norm
        x = x - step_size / m * problem.adjoint((abs_squared(z) - problem.intensities) * z)


def truncated_wirtinger_flow(
    problem: OneSignal, *, step: float = 0.2
) -> Iterator[State[Array, None]]:
    """Gradient descent on the Poisson likelihood, with truncation (Chen and Candès, 2015)."""
    m = problem.shape[0]
    x = _compute_spectral_start(problem, truncate_measurements(problem.y, 1) ** 2)
    while True:
        z = problem.forward(x)
        yield State(x, np.abs(z) - problem.y)
        residual = abs_squared(z) - problem.intensities
        ratio = np.abs(z) / np.linalg.norm(x)
        is_inlier = (
            (ratio >= 0.3)
            & (ratio <= 5)
            & (np.abs(residual) <= 5 * np.abs(residual).mean() * ratio)
        )
        x = x - 2 * step / m * problem.adjoint(is_inlier * residual * z / (abs_squared(z) + TINY))


def reshaped_wirtinger_flow(
    problem: OneSignal, *, step: float | None = None
) -> Iterator[State[Array, None]]:
    """Gradient descent on the magnitudes (Zhang and Liang, 2016).

    The default `step` is 0.8 for real signals and 1.2 for complex ones.
    """
    y = problem.y
    m = problem.shape[0]
    step = step or (1.2 if problem.dtype.kind == "c" else 0.8)
    x = _compute_spectral_start(problem, y * ((y > 1) & (y < 5)))
    while True:
        z = problem.forward(x)
        yield State(x, np.abs(z) - y)
        x = x - step / m * problem.adjoint(z - apply_phases(z, y))


def sparse_altmin_phase(problem: OneSignal) -> Iterator[State[Array, None]]:
    """SparseAltMinPhase (Netrapalli, Jain and Sanghavi, 2013): AltMinPhase on a fixed support."""
    return _run_alternating_minimization(
        problem, _select_largest(problem.y @ np.abs(problem.matrix()), problem.sparsity)
    )


def copram(problem: OneSignal, *, inner_steps: int = 10) -> Iterator[State[Array, None]]:
    """CoPRAM (Jagatap and Hegde, 2017): alternate phases and `inner_steps` of CoSaMP."""
    y = problem.y
    s = problem.sparsity
    x = _compute_spectral_start(
        problem, y * y, _select_largest(y * y @ abs_squared(problem.matrix()), s)
    )
    while True:
        z = problem.forward(x)
        yield State(x, np.abs(z) - y)
        target = apply_phases(z, y)
        stall = StallCounter(0.99)
        for _ in range(inner_steps):
            residual = target - problem.forward(x)
            stall.update(float(np.linalg.norm(residual)))
            if stall.count:
                break
            merged_support = (x != 0) | _select_largest(np.abs(problem.adjoint(residual)), 2 * s)
            x = hard_threshold(problem.least_squares(target, x, merged_support), s)


def hybrid_input_output(
    problem: OneSignal, *, beta: float = 0.9, cycle: tuple[int, int] = (180, 20)
) -> Iterator[State[Array, None]]:
    """Hybrid input-output with feedback `beta` (Fienup, 1982), from a random image.

    It alternates ``cycle[0]`` HIO iterations with ``cycle[1]`` of error reduction. The input is
    stored as its transform z, which includes the pixels outside the support.
    """
    x = problem.start
    if x is None:
        x = draw_gaussian(problem.rng, problem.shape[1:], problem.dtype) / problem.shape[1] ** 0.5
        x = np.abs(x) if problem.nonnegative else x
    z = problem.forward(x)
    feedback_input = x
    for t in count():
        projection = apply_phases(z, problem.y)
        output = problem.least_squares(projection, x)
        is_feasible = output > 0 if problem.nonnegative else True
        x = output * is_feasible
        yield State(x, problem.residual(x), stoppable=False)
        if t % sum(cycle) >= cycle[0]:
            z = problem.forward(x)
            feedback_input = x
            continue
        feedback_input = feedback_input - beta * output
        change = (output - feedback_input) * is_feasible
        z = z - beta * projection + problem.forward(change)
        feedback_input = feedback_input + change


def _run_alternating_minimization(
    problem: OneSignal, support: Array | None
) -> Iterator[State[Array, None]]:
    x = _compute_spectral_start(problem, problem.y**2, support)
    while True:
        z = problem.forward(x)
        yield State(x, np.abs(z) - problem.y)
        x = problem.least_squares(apply_phases(z, problem.y), x, support)


def _select_largest(scores: Array, count: int) -> Array:
    return hard_threshold(scores, count) != 0


def _compute_spectral_start(
    problem: OneSignal, weights: Array, support: Array | None = None
) -> Array:
    """Return the user's start, or the leading eigenvector of ``Aᴴ diag(weights) A``."""
    if problem.start is not None and problem.start.any():
        return problem.start
    mask = True if support is None else support

    def apply_spectral_matrix(V: Array) -> Array:
        return (problem.adjoint(weights * problem.forward(V[:, 0] * mask)) * mask)[:, None]

    guess = draw_gaussian(problem.rng, problem.shape[1:], problem.dtype) * mask
    return (
        compute_top_eigenpairs(apply_spectral_matrix, guess[:, None], max_iter=50, tol=1e-6)[1][
            :, 0
        ]
        * mask
    )
