"""Tests of whether an exact fit is the only matrix of its rank with these measurements."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, compute_rms, draw_gaussian
from altmin.linalg.conjugate_gradient import iterate_cg, solve_cg
from altmin.solvers.sensing.problem import MatrixSensingProblem, TangentOperator
from altmin.solvers.sensing.scaling import SensingScaling
from altmin.solvers.sensing.steps import SingularTriplets

# A probe with unit-variance entries is recovered once the norm of its error is below this value.
# That is also about the probability of missing an unmeasured direction.
PROBE_TOL = 1e-3
# Recovery within this many iterations implies redundancy: a square random system needs more.
FAST_PROBE_ITERATIONS = 60
# The iteration limit of the probe test.
MAX_PROBE_ITERATIONS = 4000
# For rank-one measurements of a matrix with more entries, fast recovery of the probe replaces the
# stress test, which would cost more than the fit.
MAX_STRESS_TEST_ENTRIES = 100 * 100


class Rigidity(NamedTuple):
    """The evidence that an exact fit is the only one of its rank."""

    is_isolated: bool
    """No nearby matrix of the same rank has the same measurements."""
    is_redundant: bool = False
    """There are more independent measurements than parameters."""
    is_unique: bool = False
    """No matrix of the same rank, near or distant, has the same measurements."""
    amplification: float = np.inf
    """The estimated ratio of the relative error to the relative residual."""


def assess_rigidity(
    problem: MatrixSensingProblem, svd: SingularTriplets, scaling: SensingScaling
) -> Rigidity:
    """Test the uniqueness of `svd`, an exact fit, first in single precision if available."""
    if problem.single_precision_blocks:
        tangent = TangentOperator(problem, svd.U, svd.V, single_precision=True)
        rigidity = _run_probe_test(tangent, svd, scaling, FAST_PROBE_ITERATIONS)
        if rigidity.is_unique:
            return rigidity
    max_iter = min(10 * problem.count_parameters(len(svd.s)) + 100, MAX_PROBE_ITERATIONS)
    return _run_probe_test(TangentOperator(problem, svd.U, svd.V), svd, scaling, max_iter)


def _run_probe_test(
    tangent: TangentOperator, svd: SingularTriplets, scaling: SensingScaling, max_iter: int
) -> Rigidity:
    """Test whether conjugate gradients recover a random perturbation from its measurements.

    If so, the fit is isolated, and the convergence gives an estimate of the smallest eigenvalue
    of the Gram operator.
    """
    problem = tangent.problem
    probe = _remove_gauge_component(tangent, draw_perturbation(problem, svd))
    rhs = tangent.apply_gram(probe)
    probe_norm = float(np.linalg.norm(probe))
    min_eigenvalue = gain = float(np.linalg.norm(rhs)) / probe_norm
    iterates = iterate_cg(tangent.apply_gram, rhs)
    for iteration, (x, relative_residual) in enumerate(islice(iterates, max_iter)):  # noqa: B007
        error_norm = float(np.linalg.norm(_remove_gauge_component(tangent, probe - x)))
        if error_norm < max(PROBE_TOL, 100 * tangent.eps * probe_norm):
            break
        min_eigenvalue = min(min_eigenvalue, gain * relative_residual * probe_norm / error_norm)
    else:
        return Rigidity(is_isolated=False)
    perturbation = tangent.to_matrix(probe)
    X = svd.matrix
    unit_conversion = (
        scaling.to_user_units(perturbation).norm()
        / perturbation.norm()
        * X.norm()
        / scaling.to_user_units(X).norm()
    )
    amplification = unit_conversion / min_eigenvalue**0.5
    is_oversampled = (
        iteration < FAST_PROBE_ITERATIONS
        and problem.equation_count > 1.2 * problem.count_parameters(len(svd.s))
    )
    if is_oversampled and problem.is_rank_one and np.prod(problem.shape) > MAX_STRESS_TEST_ENTRIES:
        is_redundant = is_unique = True
    else:
        is_redundant, is_unique = _run_stress_test(tangent, 2 * max_iter, min(min_eigenvalue, 1))
    return Rigidity(True, is_redundant, is_unique, amplification)


def _run_stress_test(
    tangent: TangentOperator, max_iter: int, min_eigenvalue: float
) -> tuple[bool, bool]:
    """Return whether some measurements are redundant, and whether they imply uniqueness.

    A stress is a linear combination of measurements in the left null space of the Jacobian. If
    the common kernel of the stresses' back-projections is exactly the estimate's row or column
    space, every solution has that space.
    """
    problem = tangent.problem
    rank = tangent.U.shape[1]
    eps = tangent.eps
    if rank == min(problem.shape):
        return True, True
    tol = max(eps**0.5 * min_eigenvalue**0.5, 10 * eps)
    stresses = []
    for _ in range(3):
        values = problem.forward(problem.draw_random_matrix())
        rhs = tangent.adjoint(values)
        solution = solve_cg(tangent.apply_gram, problem.step * rhs, tol=tol, max_iter=max_iter)
        stress = values - tangent.forward(solution)
        if compute_rms(stress) <= 30 * eps**0.5 * compute_rms(values):
            return False, False
        if compute_rms(tangent.adjoint(stress)) > 10 * tol * compute_rms(rhs):
            break
        stresses.append(problem.adjoint_dense(stress / compute_rms(stress)))
        if any(_has_kernel(M, rank, eps) for M in (np.vstack(stresses), np.hstack(stresses).T)):
            return True, True
    return True, False


def _has_kernel(M: Array, dimension: int, eps: float) -> bool:
    """Return whether a gap in the singular values of `M` separates a kernel of `dimension`."""
    rank = M.shape[1] - dimension
    if rank > len(M):
        return False
    s = np.linalg.svd(M, compute_uv=False)
    return bool(s[rank - 1] > max(10 * s[rank:].max(initial=0), eps**0.5 * s[0]))


def draw_perturbation(problem: MatrixSensingProblem, svd: SingularTriplets) -> Array:
    """Draw a standard normal D = [dU; dV], or dU if the factors are tied."""
    row_count = problem.shape[0] if problem.psd else sum(problem.shape)
    return draw_gaussian(problem.rng, (row_count, len(svd.s)), problem.dtype)


def _remove_gauge_component(tangent: TangentOperator, D: Array) -> Array:
    """Remove from `D` the component (U G, −V G.T), which does not change ``U @ V.T``."""
    U = tangent.U
    V = tangent.V
    dU, dV = tangent.split_factors(D)
    gauge = (U.conj().T @ dU - dV.T @ V.conj()) / 2
    return dU - U @ gauge if tangent.is_tied else np.vstack([dU - U @ gauge, dV + V @ gauge.T])
