"""Alternating least squares, plain and stagewise (Jain, Netrapalli and Sanghavi, 2013)."""

from collections.abc import Iterator

import numpy as np

from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.stall import StallCounter
from altmin.linalg.projections import project_onto_psd
from altmin.solvers.lowrank_methods.protocol import (
    SensingProblem,
    cycle_subproblems,
    get_initial_estimate,
    is_psd,
)
from altmin.solvers.lowrank_methods.svp import take_projected_step


def altmin(
    problem: SensingProblem, rank: int, *, fresh_samples: int | None = None
) -> Iterator[State[LowRank, None]]:
    """Minimise ``‖A(L @ R.T) − y‖²`` over L and R alternately, from a spectral start.

    `fresh_samples` splits the measurements into that many disjoint subsets, as the proofs do:
    one for the start and one for each half-step, reused cyclically.
    """
    subproblems = cycle_subproblems(problem, fresh_samples)
    estimate = get_initial_estimate(next(subproblems), rank)
    while True:
        estimate = _update_factors(estimate, next(subproblems), next(subproblems))
        yield State(estimate, problem.residual(estimate))


def stagewise_altmin(
    problem: SensingProblem, rank: int, *, stage_steps: int = 30
) -> Iterator[State[LowRank, None]]:
    """Increase the rank by one with a projected gradient step, run `altmin`, and repeat.

    Every stage but the last ends after `stage_steps` iterations, or when one decreases the
    residual norm by less than 1%.
    """
    estimate = problem.start or LowRank.zeros(problem.shape, problem.dtype)
    residual = problem.residual(estimate)
    for stage_rank in range(min(estimate.rank + 1, rank), rank + 1):
        estimate = take_projected_step(problem, estimate, residual, stage_rank, problem.step)
        stall = StallCounter(0.99, float(np.linalg.norm(residual)))
        step_count = 0
        while stage_rank == rank or (not stall.count and step_count < stage_steps):
            estimate = _update_factors(estimate, problem, problem)
            residual = problem.residual(estimate)
            stall.update(float(np.linalg.norm(residual)))
            step_count += 1
            yield State(estimate, residual, stoppable=stage_rank == rank)


def _update_factors(
    estimate: LowRank, left_problem: SensingProblem, right_problem: SensingProblem
) -> LowRank:
    """Solve for the left factor and then the right, each with the other orthonormalised."""
    right, R = np.linalg.qr(estimate.right)
    left, R = np.linalg.qr(left_problem.best_left(LowRank(estimate.left @ R.T, right)))
    fitted = LowRank(left, right_problem.best_right(LowRank(left, right @ R.T)))
    return project_onto_psd(fitted, fitted.rank) if is_psd(left_problem) else fitted
