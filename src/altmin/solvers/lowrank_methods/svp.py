"""Singular value projection (Jain, Meka and Dhillon, 2010)."""

from collections.abc import Iterator

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.linalg.projections import compute_top_components
from altmin.solvers.lowrank_methods.protocol import SensingProblem, is_psd


def svp(
    problem: SensingProblem, rank: int, *, step: float = 0.75
) -> Iterator[State[LowRank, None]]:
    """Minimise ``‖A(X) − y‖²`` by projected gradient descent on matrices of rank `rank`.

    `step` is the paper's 1 / (1 + δ). With too few measurements for that δ, a step can increase
    the residual norm, and is then repeated with 0.7 times the step size.
    """
    estimate = problem.start or LowRank.zeros(problem.shape, problem.dtype)
    estimate = estimate.truncated(rank)
    residual = problem.residual(estimate)
    step_size = step * problem.step
    while True:
        candidate = take_projected_step(problem, estimate, residual, rank, step_size)
        candidate_residual = problem.residual(candidate)
        if (
            np.linalg.norm(candidate_residual) > np.linalg.norm(residual)
            and step_size * problem.lipschitz > 1
        ):
            step_size *= 0.7
        else:
            estimate = candidate
            residual = candidate_residual
            yield State(estimate, residual)


def take_projected_step(
    problem: SensingProblem, estimate: LowRank, residual: Array, rank: int, step_size: float
) -> LowRank:
    """Return the best rank-`rank` approximation of ``estimate − step_size * gradient``."""
    descent_step = problem.adjoint(-step_size * residual)
    U, s, V = compute_top_components(
        descent_step, rank, problem.rng, psd=is_psd(problem), plus=estimate, guess=estimate.right
    )
    return LowRank(U * s, V)
