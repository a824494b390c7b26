"""Preconditioned L-BFGS on real and complex arrays (Nocedal, 1980).

Minimise a smooth real function f, with gradient g. Each iteration is

    x₊ = x − t H g

where t is found by backtracking from 1 until the Armijo condition holds. H approximates the
inverse Hessian: it is γ M, for a preconditioner M, with one BFGS update for each recent pair
``s = x₊ − x`` and ``y = g₊ − g``. The scale is ``γ = ⟨s, y⟩ / ⟨y, M y⟩`` for the latest pair.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array
from altmin.linalg.protocols import LinearMap, apply_identity

# The fraction of the decrease that the gradient predicts which a step must achieve.
ARMIJO_FRACTION = 1e-4
MAX_BACKTRACKS = 8

# Each item is (s, y, ⟨s, y⟩), the oldest first.
type CurvaturePairs = deque[tuple[Array, Array, float]]


class Point[Extra](NamedTuple):
    """An evaluation of the objective at `x`."""

    x: Array
    value: float
    gradient: Array
    """Half the gradient over real and imaginary parts: ``A.H (A x − y)`` for ``‖A x − y‖²``."""
    extra: Extra
    """Any other result of the evaluation that the caller needs, such as the residual."""


def iterate_lbfgs[Extra](
    objective: Callable[[Array], Point[Extra]],
    start: Point[Extra],
    precondition: LinearMap = apply_identity,
    memory: int | CurvaturePairs = 12,
) -> Iterator[Point[Extra]]:
    """Yield points of decreasing value, until no step decreases it.

    Parameters
    ----------
    objective
        Evaluates f. An iteration usually calls it once.
    start
        The evaluation at the initial x. It is not yielded.
    precondition
        Multiplies by M, which approximates the inverse of half the Hessian. Its scale affects only
        the first step.
    memory
        The number of curvature pairs to keep. A bounded deque is used and updated in place, which
        carries the pairs over to a similar objective.

    Yields
    ------
    Point
        Each accepted point. Rejected trials are not yielded, so they do not affect an objective
        that warm-starts from the last yielded point.
    """
    pairs: CurvaturePairs = deque(maxlen=memory) if isinstance(memory, int) else memory
    scale = 1.0
    if pairs:
        _, gradient_change, curvature = pairs[-1]
        scale = curvature / _compute_inner_product(gradient_change, precondition(gradient_change))
    point = start
    while True:
        direction = _compute_direction(point.gradient, pairs, precondition, scale)
        next_point = _search_line(objective, point, direction)
        if next_point is None:
            if not pairs:
                return
            pairs.clear()
            continue
        step = next_point.x - point.x
        gradient_change = next_point.gradient - point.gradient
        curvature = _compute_inner_product(step, gradient_change)
        squared_norm = _compute_inner_product(gradient_change, precondition(gradient_change))
        if curvature > 0 and squared_norm > 0:
            pairs.append((step, gradient_change, curvature))
            scale = curvature / squared_norm
        else:
            # The objective is concave along this step, so the next step can be longer.
            scale *= 2
        point = next_point
        yield point


def _compute_inner_product(first: Array, second: Array) -> float:
    return float(np.vdot(first, second).real)


def _compute_direction(
    gradient: Array, pairs: CurvaturePairs, precondition: LinearMap, scale: float
) -> Array:
    """Return ``−H g``, by the two-loop recursion."""
    direction = -gradient
    alphas = []
    for step, gradient_change, curvature in reversed(pairs):
        alphas.append(_compute_inner_product(step, direction) / curvature)
        direction -= alphas[-1] * gradient_change
    direction = scale * precondition(direction)
    for (step, gradient_change, curvature), alpha in zip(pairs, reversed(alphas), strict=True):
        beta = _compute_inner_product(gradient_change, direction) / curvature
        direction += (alpha - beta) * step
    return direction


def _search_line[Extra](
    objective: Callable[[Array], Point[Extra]], point: Point[Extra], direction: Array
) -> Point[Extra] | None:
    """Return the first trial that satisfies the Armijo condition, or None."""
    derivative = 2 * _compute_inner_product(point.gradient, direction)
    step_size = 1.0
    for _ in range(MAX_BACKTRACKS):
        if not -derivative * step_size > np.finfo(direction.dtype).eps * abs(point.value):
            break
        trial = objective(point.x + step_size * direction)
        increase = trial.value - point.value
        if increase <= ARMIJO_FRACTION * step_size * derivative:
            return trial
        # Move to the minimum of the interpolating parabola. A non-finite value gives 0.05.
        factor = -0.5 * derivative * step_size / (increase - derivative * step_size)
        step_size *= min(0.5, max(0.05, factor))
    return None
