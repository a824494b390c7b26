"""A stagewise greedy pursuit for ``min ‖y − A @ x‖`` over sparse x.

Each iteration adds to the support S the columns with the largest ``|A.H @ (y − A @ x)|``, solves
least squares on S, and prunes the coefficients within `MIN_Z_SCORE` standard errors of zero.
"""

import numpy as np

from altmin.core.arrays import Array
from altmin.solvers.sparse.dictionary import Dictionary, compute_norms
from altmin.solvers.sparse.problem import SparseProblem

# The default iteration limit of `run_pursuit`.
MAX_PURSUIT_ITERATIONS = 40
# An iteration has stalled if the residual norm exceeds this fraction of its previous value.
STALL_RATIO = 0.9
# A coefficient is kept if it is this many standard errors from zero.
MIN_Z_SCORE = 2.8
# The support grows geometrically up to this fraction of m, and then by m / 16 columns.
MAX_SUPPORT_FRACTION = 0.6
# Up to this many signals get a second refinement step. One step gives about 11 digits.
MAX_TWICE_REFINED_SIGNALS = 16


def run_pursuit(
    problem: SparseProblem, x: Array, max_iter: int = MAX_PURSUIT_ITERATIONS
) -> tuple[Array, Array]:
    """Iterate from `x` until each signal fits or stalls twice. Return x and the residual norms."""
    A = problem.A
    m, n = A.shape
    x = x.astype(problem.y.dtype)
    residual = problem.residual(x) if x.any() else problem.y.copy()
    residual_norms = compute_norms(residual)
    target_norms = problem.precision * (0.5 if A.is_single_precision else 0.01)
    stall_counts = np.zeros(len(x), int)
    for _ in range(max_iter):
        active_rows = np.flatnonzero((residual_norms > target_norms) & (stall_counts < 2))
        if not len(active_rows):
            break
        rows: Array | slice = slice(None) if len(active_rows) == len(x) else active_rows
        subproblem = problem.select_signals(rows)
        correlations = A.adjoint(residual[rows])
        support = x[rows] != 0
        support_size = int(np.count_nonzero(support, axis=1).max())
        growth = max(
            m // 16, min(support_size // 3, int(MAX_SUPPORT_FRACTION * m) - support_size), 2
        )
        growth = m if m > n else min(growth, m - 1 - support_size)
        support |= _select_columns(subproblem, correlations, support, growth)
        x[rows] = _solve_and_prune(subproblem, x[rows], support, correlations, residual_norms[rows])
        residual[rows] = subproblem.residual(x[rows])
        new_norms = compute_norms(residual[rows])
        stall_counts[rows] += new_norms > STALL_RATIO * residual_norms[rows]
        residual_norms[rows] = new_norms
    # Remove coefficients at the level of rounding.
    threshold = np.clip(residual_norms, 0.02 * problem.precision, 0.2 * problem.precision)[:, None]
    if len(rows := np.flatnonzero(((np.abs(x) <= threshold) & (x != 0)).any(1))):
        x[rows] *= np.abs(x[rows]) > threshold[rows]
        residual_norms[rows] = problem.select_signals(rows).compute_residual_norms(x[rows])
    return x, residual_norms


def refine_to_double_precision(problem: SparseProblem, x: Array) -> tuple[Array, Array]:
    """Apply iterative refinement, with residuals in double precision and solves in single."""
    A = problem.A.to_single_precision()
    for _ in range(1 if len(x) > MAX_TWICE_REFINED_SIGNALS else 2):
        rhs = A.adjoint(problem.residual(x).astype(A.dtype))
        x = x + A.solve_normal_equations(x != 0, rhs)
    return run_pursuit(problem, x)


def fit_support(problem: SparseProblem, support: Array) -> tuple[Array, Array]:
    """Solve least squares on `support`, and continue the pursuit where the residual is small."""
    correlations = problem.A.adjoint(problem.y)
    x = _solve_and_prune(problem, problem.zeros(), support, correlations, compute_norms(problem.y))
    residual_norms = problem.compute_residual_norms(x)
    if (is_close := residual_norms < 0.03).any():
        x[is_close], residual_norms[is_close] = run_pursuit(
            problem.select_signals(is_close), x[is_close]
        )
    return x, residual_norms


def solve_least_squares(
    A: Dictionary, support: Array, y: Array, iteration_count: int
) -> tuple[Array, Array]:
    """Return the least-squares x on `support`, by iterative refinement, and ``A.H @ residual``."""
    correlations = np.broadcast_to(A.adjoint(y), support.shape)
    x = np.zeros(support.shape, A.dtype)
    for _ in range(iteration_count):
        x += A.solve_normal_equations(support, correlations)
        correlations = A.adjoint(y - A.forward(x))
    return x, correlations


def _solve_and_prune(
    problem: SparseProblem, x: Array, support: Array, correlations: Array, residual_norms: Array
) -> Array:
    """Return the least-squares fit on `support`, with insignificant coefficients set to zero."""
    A = problem.A
    update = A.solve_normal_equations(support, correlations)
    # ‖r − A @ update‖² = ‖r‖² − ⟨A.H @ r, update⟩, bounded below by its rounding error.
    residual_energy = np.maximum(
        residual_norms**2 - np.vecdot(correlations, update).real, 64 * A.eps * residual_norms**2
    )
    residual_dof = np.maximum(A.shape[0] - np.count_nonzero(support, axis=1), 1)
    threshold = np.maximum(MIN_Z_SCORE * np.sqrt(residual_energy / residual_dof), 4 * A.eps)
    x = np.add(update, x, out=update)
    x *= np.abs(x) > threshold[:, None].astype(A.inverse_scales.dtype)
    return problem.clip_negatives(x)


def _select_columns(
    problem: SparseProblem, correlations: Array, support: Array, count: int
) -> Array:
    """Return a mask of the `count` largest feasible `correlations` outside `support`."""
    scores = np.abs(problem.clip_negatives(correlations))
    scores[support] = 0
    index = max(scores.shape[1] - max(count, 0) - 1, 0)
    threshold = np.partition(scores, index, axis=1)[:, index, None] if index else 0
    return scores > threshold
