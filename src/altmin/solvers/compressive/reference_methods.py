"""Reference methods that are specific to signals with separate operators."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.linalg.lanczos import compute_top_eigenpairs
from altmin.linalg.lbfgs import Point, iterate_lbfgs
from altmin.solvers.compressive.reference_problem import ColumnwiseProblem
from altmin.solvers.lowrank_methods.altmin import altmin


def altmin_lowrap(
    problem: ColumnwiseProblem, rank: int, *, fresh_samples: int | None = None
) -> Iterator[State[LowRank, None]]:
    """AltMinLowRaP (Nayer, Narayanamurthy and Vaswani, 2019): `altmin` on magnitudes.

    Each signal's coefficients come from a small phase retrieval, and the least squares for the
    basis takes its phases from the estimate. `fresh_samples` is as in `altmin`.
    """
    return altmin(problem, rank, fresh_samples=fresh_samples)


def sl_ecm(problem: ColumnwiseProblem, rank: int) -> Iterator[State[LowRank, None]]:
    """Subspace learning from extremely compressed measurements, in one step.

    The basis holds the top eigenvectors of the symmetrised cross-covariance of two halves of each
    signal's back-projected measurements (Krishnamurthy, Azizyan and Singh, 2014).
    """
    first, second = (problem.adjoint(half.signals.y) for half in problem.split(2))

    def apply_covariance(block: Array) -> Array:
        return first.T @ (second @ block.conj()).conj() + second.T @ (first @ block.conj()).conj()

    signal_count, signal_size = problem.shape
    initial_vectors = draw_gaussian(
        problem.rng, (signal_size, min(rank + 2, signal_size)), problem.dtype
    )
    basis = compute_top_eigenpairs(apply_covariance, initial_vectors, max_iter=20, tol=1e-4)[1][
        :, :rank
    ]
    estimate = LowRank(problem.best_left(LowRank(np.zeros((signal_count, rank)), basis)), basis)
    yield State(estimate, problem.residual(estimate))


def convex(
    problem: ColumnwiseProblem, rank: int, *, slack: float = 1.0
) -> Iterator[State[LowRank, None]]:
    """Least squares with ``‖U‖_F max ‖b[k]‖`` bounded (Srinivasa, Lee, Junge and Romberg, 2019).

    The bound is `slack` × √rank × the largest signal norm, estimated from the measurements. The
    feasible set is convex only for wide factors, so they are overparametrised (Burer and
    Monteiro, 2003), and each yielded estimate is truncated to `rank`.
    """
    signals = problem.signals
    signal_count, signal_size = problem.shape
    max_energy = (abs_squared(signals.y).sum(1) / np.maximum(signals.counts, 1)).max()
    bound = slack * (rank * max_energy) ** 0.5
    width = min(3 * rank + 4, signal_count, signal_size)

    def evaluate_objective(x: Array) -> Point[LowRank]:
        # A point on a sphere without its last coordinate ranges over the ball: the constraint set.
        norms = np.linalg.norm(x, axis=1, keepdims=True)
        norms[signal_count:] = np.linalg.norm(norms[signal_count:])
        normalized = x / norms
        estimate = LowRank(normalized[:signal_count, :-1], bound * normalized[signal_count:, :-1])
        residual = problem.residual(estimate)
        gradient = np.zeros_like(x)
        adjoint = problem.adjoint(residual)
        gradient[:signal_count, :-1] = adjoint @ estimate.right.conj()
        gradient[signal_count:, :-1] = bound * (adjoint.T @ estimate.left.conj())
        radial_part = np.vecdot(normalized, gradient).real[:, None]
        radial_part[signal_count:] = radial_part[signal_count:].sum()
        return Point(
            x,
            float(abs_squared(residual).sum()),
            (gradient - radial_part * normalized) / norms,
            estimate,
        )

    x = draw_gaussian(problem.rng, (signal_count + signal_size, width + 1), problem.dtype)
    x[:, :-1] *= 0.3
    x[signal_count:] *= (signal_count / signal_size) ** 0.5 / width**0.5
    initial_point = evaluate_objective(x)
    for point in chain(
        [initial_point],
        iterate_lbfgs(evaluate_objective, initial_point, lambda gradient: gradient * problem.step),
    ):
        estimate = point.extra.truncated(rank)
        yield State(
            estimate, problem.residual(estimate), loss=point.value + 1e-6 * initial_point.value
        )
