"""Trace-norm minimisation (Recht, Fazel and Parrilo, 2010; Candès and Recht, 2009)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.linalg.projections import compute_top_components
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.solvers.lowrank_methods.protocol import SensingProblem, is_psd

# The final penalty weight under equality constraints. It affects the speed, not the solution.
BREGMAN_WEIGHT = 0.02


def trace_norm(
    problem: SensingProblem, rank: int | None = None, *, weight: float | None = None
) -> Iterator[State[LowRank, None]]:
    """Minimise the trace norm ‖X‖_* subject to ``A(X) = y``, with rank at most `rank`.

    For noisy data, `weight` selects the objective ``‖A(X) − y‖² / 2 + λ ‖X‖_*``, where λ is
    `weight` times the smallest penalty whose solution is zero. The solver is accelerated
    proximal gradient with continuation (Toh and Yun, 2010). Bregman iterations, which add the
    residual back, enforce the equality (Ma, Goldfarb and Chen, 2011).
    """
    zero = LowRank.zeros(problem.shape, problem.dtype)
    penalty = compute_truncated_svd(problem.adjoint(problem.residual(zero)), 1, problem.rng)[1][0]
    final_penalty = penalty * (weight or BREGMAN_WEIGHT)
    step_size = 1 / problem.lipschitz
    estimate = extrapolated = problem.start or zero
    residual = extrapolated_residual = problem.residual(estimate)
    bregman_offset = np.zeros_like(residual)
    momentum_count = 0
    max_step_norm = 0.0
    while True:
        penalty = max(0.8 * penalty, final_penalty)
        descent_step = problem.adjoint(-step_size * (extrapolated_residual + bregman_offset))
        new_estimate = _threshold_singular_values(
            descent_step, extrapolated, estimate, step_size * penalty, rank, problem
        )
        new_residual = problem.residual(new_estimate)
        step_norm = (new_estimate - extrapolated).norm()
        update_norm = (new_estimate - estimate).norm()
        # Restart the momentum if the extrapolation and the step form an obtuse angle.
        has_overshot = (extrapolated - estimate).norm() ** 2 > step_norm**2 + update_norm**2
        momentum_count = 0 if has_overshot else momentum_count + 1
        max_step_norm = max(max_step_norm, step_norm)
        has_converged = (
            penalty == final_penalty and step_norm <= (1e-9 if weight else 0.1) * max_step_norm
        )
        if has_converged and not weight:
            bregman_offset = bregman_offset + new_residual
            momentum_count = 0
            max_step_norm = 0.0
        momentum = momentum_count / (momentum_count + 3)
        extrapolated = new_estimate * (1 + momentum) - estimate * momentum
        extrapolated_residual = (1 + momentum) * new_residual - momentum * residual
        estimate = new_estimate
        residual = new_residual
        yield State(estimate, residual, stoppable=False)
        if has_converged and weight:
            return


def _threshold_singular_values(
    descent_step: Any,
    extrapolated: LowRank,
    previous: LowRank,
    threshold: float,
    rank: int | None,
    problem: SensingProblem,
) -> LowRank:
    """Soft-threshold the singular values of ``extrapolated + descent_step`` by `threshold`."""
    count = min(previous.rank + 5, rank or min(extrapolated.shape))
    U, s, V = compute_top_components(
        descent_step,
        count,
        problem.rng,
        psd=is_psd(problem),
        plus=extrapolated,
        guess=previous.right,
        tol=1e-2,
    )
    new_rank = max(int((s > threshold).sum()), 1)
    return LowRank(U[:, :new_rank] * np.maximum(s[:new_rank] - threshold, 0), V[:, :new_rank])
