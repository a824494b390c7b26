"""Alternating gradient descent and minimisation (Nayer and Vaswani, 2023)."""

from collections.abc import Iterator

import numpy as np

from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.linalg.orthogonalization import orthonormalize
from altmin.solvers.lowrank_methods.protocol import (
    SensingProblem,
    cycle_subproblems,
    get_initial_estimate,
)


def altgdmin(
    problem: SensingProblem, rank: int, *, step: float = 0.5, fresh_samples: int | None = None
) -> Iterator[State[LowRank, None]]:
    """Alternate least squares for the coefficients B with a gradient step for the basis U.

    For ``X = B @ U.T``, the update of U is ``QR(U − step / ‖B‖₂² × gradient)``. `fresh_samples`
    is as in `altmin`.
    """
    subproblems = cycle_subproblems(problem, fresh_samples)
    B, s, U = get_initial_estimate(next(subproblems), rank).svd()
    B = B * s
    while True:
        B = next(subproblems).best_left(LowRank(B, U))
        estimate = LowRank(B, U)
        subproblem = next(subproblems)
        residual = problem.residual(estimate)
        yield State(estimate, residual)
        gradient = subproblem.adjoint(
            residual if subproblem is problem else subproblem.residual(estimate)
        )
        U = orthonormalize(
            U - step * subproblem.step / np.linalg.norm(B, 2) ** 2 * (gradient.T @ B.conj())
        )
