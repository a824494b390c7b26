"""Local minimisation of ``‖|A x| − y‖²``, or of the deviance of intensities.

A spectral initialisation is followed by L-BFGS in single precision, and then by Gauss-Newton
steps ``x ← x − argmin ‖J d − r‖`` whose residuals r are in the signal's precision. B and c are
those of `PreconditionedOperator`.
"""

from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.spectral_weights import compute_spectral_weights
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.linalg.lbfgs import Point, iterate_lbfgs
from altmin.operators.base import Mask
from altmin.solvers.phase.magnitudes import (
    TINY,
    MagnitudeData,
    compute_squared_row_norms,
    to_single_precision,
)
from altmin.solvers.phase.measurement_operator import MeasurementOperator
from altmin.solvers.phase.preconditioning import PreconditionedOperator
from altmin.solvers.phase.problem import PhaseProblem

# The residual RMS below which the problem is nearly linear, and Gauss-Newton replaces L-BFGS.
LINEAR_REGIME_RMS = 1e-4
# L-BFGS stops if STALL_WINDOW iterations decrease the loss by a fraction below STALL_TOL.
STALL_WINDOW = 5
STALL_TOL = 2e-5
# The weight of ``‖min(c, 0)‖²`` in the loss of a non-negative signal.
NEGATIVITY_PENALTY = 5


class Candidate(NamedTuple):
    """Estimates `x`, one per row, with the RMS of their residuals."""

    x: Array
    residual_rms: Array
    z: Array = np.zeros(0)
    """The predictions ``A x``. Only final candidates have them."""
    converged: bool = False
    """Whether `x` is a local minimum, not the iterate at which `max_iter` was reached."""


type Optimization = Generator[Candidate, None, Candidate]
"""Yields intermediate candidates, and returns the final one."""

type StopCondition = Callable[[Candidate, Array], bool]
"""Takes a candidate and the mask of its converged rows."""


def compute_spectral_start(
    B: PreconditionedOperator, data: MagnitudeData, rng: np.random.Generator, iteration_count: int
) -> Array:
    """Approximate each row's leading eigenvector of ``Bᴴ diag(weights) B``.

    Each row has its own Lanczos recurrence. A small `iteration_count` gives a random combination
    of the leading eigenvectors.
    """
    m, n = B.shape
    weights = compute_spectral_weights(
        to_single_precision(data.y), to_single_precision(data.valid_counts)
    )
    weights = data.apply_mask(to_single_precision(weights))
    vector = draw_gaussian(rng, (len(data), n), B.dtype)
    size = min(iteration_count, n)
    basis = []
    tridiagonal = np.zeros((len(data), size, size), np.float32)
    for k in range(size):
        norms = np.sqrt(compute_squared_row_norms(vector))[:, None]
        basis.append(vector * (1 / np.where(norms > 1e-6, norms, np.inf)))
        vector = B.apply_fused(basis[k], lambda z, columns: (z * weights[:, columns], None))[0]
        tridiagonal[:, k, k] = np.vecdot(basis[k], vector).real - (norms[:, 0] <= 1e-6)
        vector -= tridiagonal[:, k, k, None] * basis[k]
        if k:
            tridiagonal[:, k, k - 1] = norms[:, 0]
            vector -= norms * basis[k - 1]
    coefficients = np.linalg.eigh(tridiagonal)[1][:, :, -1]
    c = sum(coefficients[:, k, None] * basis[k] for k in range(size))
    scales = np.sqrt(m / np.maximum(compute_squared_row_norms(c), TINY))
    return c * to_single_precision(scales)[:, None]


def run_lbfgs(
    B: PreconditionedOperator,
    data: MagnitudeData,
    c: Array,
    max_iter: int,
    nonnegative: bool = False,
) -> Optimization:
    """Minimise the loss from `c`, until it stalls or the residual is below `LINEAR_REGIME_RMS`."""
    valid_counts = data.valid_counts
    data = data.to_single_precision()

    def evaluate_objective(c: Array) -> Point[Array]:
        gradient, block_losses = B.apply_fused(c, data.compute_loss)
        loss: float
        loss, squared_norms = map(sum, zip(*block_losses, strict=True))
        if nonnegative:
            negative_part = np.minimum(c, 0)
            penalty = float(compute_squared_row_norms(negative_part).sum())
            loss = loss + NEGATIVITY_PENALTY * penalty
            gradient = gradient + NEGATIVITY_PENALTY * negative_part
        return Point(c, loss, gradient, np.sqrt(squared_norms / valid_counts))

    point = evaluate_objective(c)
    losses = deque([point.value], STALL_WINDOW + 1)
    points = islice(iterate_lbfgs(evaluate_objective, point, memory=5), max_iter)
    iteration = 0
    for iteration, point in enumerate(points, 1):  # noqa: B007
        yield Candidate(B.to_signal_coordinates(point.x), point.extra)
        losses.append(point.value)
        is_stalled = len(losses) > STALL_WINDOW and losses[0] - losses[-1] < STALL_TOL * losses[-1]
        if is_stalled or point.extra.max() < LINEAR_REGIME_RMS:
            break
    return Candidate(B.to_signal_coordinates(point.x), point.extra, converged=iteration < max_iter)


class Jacobian:
    """The derivative of the residuals, ``J c = Re(conj(u) B c)``, for each row."""

    def __init__(self, B: PreconditionedOperator, u: Array) -> None:
        self.B = B
        self.u = to_single_precision(u)
        self._conjugate_u = self.u.conj()

    def forward(self, c: Array) -> Array:
        return (self._conjugate_u * self.B.forward(c)).real

    def adjoint(self, values: Array) -> Array:
        return self.B.adjoint(self.u * to_single_precision(values))

    def apply_gram(self, c: Array) -> Array:
        """Return ``Jᵀ J c``."""
        return self.B.apply_fused(c, self._project_onto_phases)[0]

    def solve_least_squares(self, values: Array, tol: float, max_iter: int) -> Array:
        """Minimise ``‖J c − values‖`` by CG on the normal equations."""
        rms = np.sqrt(compute_squared_row_norms(values) / values.shape[1])
        scales = np.maximum(rms, TINY)[:, None]
        c = solve_cg(self.apply_gram, self.adjoint(values / scales), tol=tol, max_iter=max_iter)
        return c * to_single_precision(scales)

    def _project_onto_phases(self, z: Array, columns: slice) -> tuple[Array, None]:
        z *= self._conjugate_u[:, columns]
        if z.dtype.kind == "c":
            z.imag = 0
        z *= self.u[:, columns]
        return z, None


def refine_gauss_newton(
    A: MeasurementOperator,
    B: PreconditionedOperator,
    data: MagnitudeData,
    candidate: Candidate,
    tol: float,
    max_cg_iter: int,
) -> Candidate:
    """Refine the rows that are near the linear regime. Only the residuals use full precision."""
    x = candidate.x.astype(A.dtype)
    z = A.forward(x)
    residual_rms = data.compute_residual_rms(z)
    rows = np.flatnonzero((residual_rms < 30 * LINEAR_REGIME_RMS) & (residual_rms > tol))
    for iteration in range(20):
        if not len(rows):
            break
        has_all_rows = len(rows) == len(x)
        active_data = data if has_all_rows else data[rows]
        old_rms = residual_rms[rows]
        residual, u = active_data.linearize(z if has_all_rows else z[rows])
        resets_signs = iteration == 0 and not A.has_complex_output
        if resets_signs:
            # The sign of a measurement below the residual norm may be wrong: exclude it once.
            threshold = np.minimum(2 * old_rms * active_data.valid_counts**0.5, 0.02)
            is_reliable = active_data.y > threshold[:, None]
            residual = residual * is_reliable
            u = u * is_reliable
        cg_tol = min(max(old_rms.max(), 0.4 * tol / old_rms.max(), 1e-5), 0.1)
        step = Jacobian(B, u).solve_least_squares(residual, cg_tol, max_cg_iter)
        new_x = x[rows] - B.to_signal_coordinates(step)
        new_z = A.forward(new_x)
        new_rms = active_data.compute_residual_rms(new_z)
        is_accepted = (new_rms < old_rms) | resets_signs
        if has_all_rows and is_accepted.all():
            x, z, residual_rms = new_x, new_z, new_rms
        else:
            accepted_rows = rows[is_accepted]
            x[accepted_rows] = new_x[is_accepted]
            z[accepted_rows] = new_z[is_accepted]
            residual_rms[accepted_rows] = new_rms[is_accepted]
        rows = rows[((new_rms < old_rms / 2) | (iteration == 0)) & (new_rms > tol)]
    return Candidate(x, residual_rms, z, candidate.converged)


def minimize_locally(
    problem: PhaseProblem, B: PreconditionedOperator, c: Array, max_iter: int = 600
) -> Optimization:
    """Find the local minimum from the search coordinates `c`."""
    candidate = yield from run_lbfgs(B, problem.data, c, max_iter)
    return refine_gauss_newton(problem.operator, B, problem.data, candidate, problem.tol, max_iter)


def minimize_on_support(
    problem: PhaseProblem, x: Array, support: Array, max_iter: int = 600
) -> Optimization:
    """Find the local minimum from `x` among the feasible signals that are zero off `support`."""
    data = problem.data
    nonnegative = problem.nonnegative
    A = problem.operator if support.all() else problem.operator.restrict_support(support)
    B = A.equilibrated if nonnegative else A.preconditioned
    c = B.to_search_coordinates(-x[:, support] if nonnegative and x.sum() < 0 else x[:, support])
    optimization = run_lbfgs(B, data, c, max_iter, nonnegative)
    candidate = yield from map_candidates(optimization, partial(expand_support, support))
    candidate = candidate._replace(x=candidate.x[:, support])
    candidate = refine_gauss_newton(A, B, data, candidate, problem.tol, max_iter)
    if nonnegative and candidate.x.min() < 0:
        x = np.maximum(candidate.x, 0)
        z = A.forward(x)
        candidate = Candidate(x, data.compute_residual_rms(z), z, candidate.converged)
    return expand_support(support, candidate)


def minimize_on_nonzeros(problem: PhaseProblem, x: Array) -> Optimization:
    """Find the local minimum from `x`, keeping the zeros that are common to all its rows."""
    return minimize_on_support(problem, x, np.asarray(x.any(0) | ~x.any()))


def expand_support(support: Array, candidate: Candidate) -> Candidate:
    """Scatter the entries of `candidate.x` onto `support`, with zeros elsewhere."""
    return candidate._replace(x=Mask(support).adjoint(candidate.x))


def map_candidates(
    optimization: Optimization, convert: Callable[[Candidate], Candidate]
) -> Optimization:
    """Apply `convert` to each candidate that `optimization` yields or returns."""
    while True:
        try:
            candidate = next(optimization)
        except StopIteration as stop:
            return convert(stop.value)
        yield convert(candidate)
