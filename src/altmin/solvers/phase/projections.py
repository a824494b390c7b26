"""Hybrid projection-reflection (Bauschke, Combettes and Luke, 2003).

With M the projection onto the measured magnitudes and S that onto the feasible predictions::

    z ← z − β M z + S((1 + β) M z − z)

It escapes local minima of structured problems in which L-BFGS and message passing stall.
"""

from collections.abc import Callable

import numpy as np

from altmin.core.arrays import Array
from altmin.solvers.phase.local_optimization import Candidate, Optimization, StopCondition
from altmin.solvers.phase.magnitudes import TINY, MagnitudeData
from altmin.solvers.phase.preconditioning import PreconditionedOperator

# The feedback parameter β.
FEEDBACK = 0.7
# The number of iterates that are averaged into one candidate.
AVERAGING_WINDOW = 25


def run_projection_reflection(
    B: PreconditionedOperator,
    data: MagnitudeData,
    c: Array,
    max_iter: int,
    should_stop: StopCondition,
    project: Callable[[Array], Array] = lambda c: c,
) -> Optimization:
    """Iterate from the search coordinates `c`, on which `project` imposes the constraints.

    With noise the iterates do not converge, so each row's candidate is its best window average.
    """
    data = data.to_single_precision()
    z = B.forward(c)
    best = Candidate(B.to_signal_coordinates(c), np.full(len(c), np.inf))
    window_sum = np.zeros_like(z)
    for iteration in range(1, max_iter + 1):
        ratio = data.y / (np.abs(z) + TINY)
        if data.valid_mask is not None:
            ratio[~data.valid_mask] = 1
        projection = z * ratio
        window_sum += projection
        z -= FEEDBACK * projection
        projection -= z
        c = project(B.solve_least_squares(projection, c))
        z += B.forward(c)
        if iteration % AVERAGING_WINDOW == 0:
            mean = project(B.solve_least_squares(window_sum / AVERAGING_WINDOW, c))
            window_sum = np.zeros_like(z)
            residual_rms = data.compute_residual_rms(B.forward(mean))
            is_better = (residual_rms < best.residual_rms)[:, None]
            x = np.where(is_better, B.to_signal_coordinates(mean), best.x)
            best = Candidate(x, np.minimum(residual_rms, best.residual_rms))
            yield best
            if should_stop(best, np.zeros(len(c), bool)):
                break
    return best
