"""Tests of the local conditioning and the global uniqueness of a solution."""

import math
from itertools import islice

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian, get_float_info
from altmin.linalg.conjugate_gradient import iterate_cg
from altmin.metrics import phase_error, relative_error
from altmin.solvers.phase.local_optimization import Jacobian
from altmin.solvers.phase.magnitudes import (
    TINY,
    MagnitudeData,
    compute_squared_row_norms,
    to_single_precision,
)
from altmin.solvers.phase.measurement_operator import MeasurementOperator
from altmin.solvers.phase.preconditioning import PreconditionedOperator

# The rigidity test runs if m n² is at most MAX_RIGIDITY_FLOPS, or if the operator is local and n
# is at most MAX_RIGIDITY_COLUMNS.
MAX_RIGIDITY_FLOPS = 4_000_000
MAX_RIGIDITY_COLUMNS = 1024
# The absolute tolerance of the probe solves. A null direction of J leaves a residual near one.
PROBE_TOL = 0.003
# CG iteration limits of the first probe solve, and of the retry with the whitened operator.
PROBE_MAX_ITER = 150
RETRY_MAX_ITER = 2000


def estimate_noise_amplification(
    A: MeasurementOperator, x: Array, u: Array, probe_count: int
) -> Array:
    """Return the error norm that unit noise causes in each row, or infinity if J is singular.

    That is ``√trace((JᵀJ)⁻¹)`` for ``J dx = Re(conj(u) A dx)``, estimated from `probe_count`
    random vectors (Hutchinson, 1989).
    """
    factors = _estimate_root_trace(A.preconditioned, x, u, probe_count, PROBE_MAX_ITER)
    rows = np.flatnonzero(np.isinf(factors))
    if rows.size:
        factors[rows] = _estimate_root_trace(
            A.whitened, x[rows], u[rows], probe_count, RETRY_MAX_ITER
        )
    return factors


def _estimate_root_trace(
    B: PreconditionedOperator, x: Array, u: Array, probe_count: int, max_iter: int
) -> Array:
    if np.count_nonzero(B.scales) < x.shape[1]:
        return np.full(len(x), np.inf)
    rows = np.repeat(np.arange(len(x)), probe_count)
    J = Jacobian(B, u[rows])
    probes = draw_gaussian(np.random.default_rng(0), (len(rows), x.shape[1]), B.dtype)
    probes = probes * (1 if B.is_real else 2**0.5)
    # Project out the direction i x: a change of the global phase is not an error.
    gauge = B.to_search_coordinates(x[rows]) * (0 if B.is_real else 1j)
    gauge /= np.sqrt(compute_squared_row_norms(gauge) + TINY)[:, None]
    probes -= gauge * np.vecdot(gauge, probes).real[:, None]
    c = np.zeros_like(probes)
    probe_norm = float(np.linalg.norm(probes))
    for c, relative_residual in islice(iterate_cg(J.apply_gram, probes), max_iter):  # noqa: B007
        if relative_residual * probe_norm < PROBE_TOL or relative_residual > 1e4:
            break
    tol = max(10 * PROBE_TOL, 3e-5 * probe_norm)
    is_unsolved = ~(compute_squared_row_norms(J.apply_gram(c) - probes) < tol**2)
    if len(x) > 1 and is_unsolved.mean() > 0.5 and max_iter > PROBE_MAX_ITER:
        # The rows share CG's step sizes, so one singular row can stall the others: bisect.
        halves = np.array_split(np.arange(len(x)), 2)
        return np.concatenate(
            [_estimate_root_trace(B, x[half], u[half], probe_count, max_iter) for half in halves]
        )
    weighted_probes = probes * (B.scales.min() / B.scales) ** 2
    traces = np.where(is_unsolved, np.inf, np.vecdot(weighted_probes, c).real)
    return np.sqrt(np.abs(traces.reshape(len(x), probe_count).mean(1))) / B.scales.min()


def has_alternative_solutions(A: MeasurementOperator, data: MagnitudeData, z: Array) -> Array:
    """Return a mask of the rows for which A permits a distant signal with equal magnitudes."""
    m, n = A.shape
    can_test_rigidity = A.can_materialize and (
        m * n * n <= MAX_RIGIDITY_FLOPS or (n <= MAX_RIGIDITY_COLUMNS and A.is_local)
    )
    if not can_test_rigidity:
        return np.full(len(z), A.is_local and _is_disconnected(A))
    # Signals with the same pattern of zero and missing measurements share one test.
    is_zero = np.abs(z) < get_float_info(A.dtype).eps ** 0.75
    patterns = is_zero
    if data.valid_mask is not None and A.is_local:
        patterns = is_zero + 2 * ~data.valid_mask
    _, first_rows, groups = np.unique([hash(row.tobytes()) for row in patterns], True, True)
    matrix = A.unscaled.to_dense().astype(np.result_type(A.unscaled.dtype, float))
    is_valid = np.ones(z.shape, bool) if data.valid_mask is None else data.valid_mask
    is_ambiguous = [
        not _is_globally_rigid(A, matrix[is_valid[k]], np.where(is_zero[k], 0, z[k])[is_valid[k]])
        for k in first_rows
    ]
    return np.array(is_ambiguous)[groups]


def _is_globally_rigid(operator: MeasurementOperator, A: Array, z: Array) -> bool:
    """Run the stress test of global rigidity (Connelly, 2005; Singer and Cucuringu, 2010).

    Weights w in the left null space of the Jacobian of ``|A x|²`` give a stress matrix
    ``Aᴴ diag(w) A`` whose null space contains every solution. So x is unique if it spans it.
    """
    is_real = operator.has_real_input
    norms = np.linalg.norm(A, axis=1)
    A = A[norms > 0] / norms[norms > 0, None]
    z = z[norms > 0] / norms[norms > 0]
    J = np.sign(z).conj()[:, None] * A
    J = J.real if is_real else np.hstack([J.real, J.imag])
    eps = get_float_info(operator.dtype).eps
    moduli = np.abs(z) / (np.abs(z).max(initial=0) or 1)
    stacked = np.vstack([A.real, A.imag]) if is_real and A.dtype.kind == "c" else A
    Q = np.linalg.solve(np.transpose(np.linalg.qr(stacked, "r")), A.T).T
    weights = np.random.default_rng(0).standard_normal((len(A), 2))
    weights -= J @ np.linalg.lstsq(J, weights, rcond=eps**0.7)[0]
    stresses = [(Q.conj().T * (w / np.where(moduli > 0, moduli, 1))) @ Q for w in weights.T]
    stress = np.vstack(stresses).real if is_real else np.vstack(stresses)
    singular_values = np.linalg.svd(stress, compute_uv=False)
    nullity = (singular_values < eps**0.5 * max(singular_values[0], 1)).sum()
    return bool(nullity <= 1 + operator.has_conjugate_ambiguity)


def _is_disconnected(A: MeasurementOperator) -> bool:
    """Return whether the bipartite graph of entries and measurements is disconnected."""
    B = A.equilibrated
    n = A.shape[1]
    rng = np.random.default_rng(0)
    is_reached = np.arange(n) == 0
    reached_count = 0
    while reached_count < (reached_count := is_reached.sum()) < n:
        z = B.forward(to_single_precision(is_reached * rng.uniform(1, 2, (1, n))))
        is_adjacent = np.abs(z) > 1e-6 * np.abs(z).max()
        response = np.abs(B.adjoint(is_adjacent * draw_gaussian(rng, z.shape, z.dtype)))[0]
        is_reached |= response > 1e-6 * response.max()
    return not is_reached.all()


def has_dependent_column(
    A: MeasurementOperator,
    restricted: MeasurementOperator,
    support: Array,
    valid_mask: Array | None,
) -> bool:
    """Return whether a column outside `support` is in the span of the `restricted` columns."""
    if not restricted.can_materialize:
        return False
    rows = slice(None) if valid_mask is None else valid_mask
    dtype = np.result_type(restricted.unscaled.dtype, float)
    columns = restricted.unscaled.to_dense()[rows].astype(dtype)
    # Two random vectors in the orthogonal complement of that span.
    probes = np.zeros((2, A.shape[0]), dtype)
    noise = draw_gaussian(np.random.default_rng(0), (len(columns), 2), dtype)
    probes[:, rows] = (noise - columns @ np.linalg.lstsq(columns, noise)[0]).T
    energies = abs_squared(A.adjoint(probes)).sum(0)
    tol = 100 * get_float_info(A.dtype).eps ** 1.6 * A.equilibrated.scales**2
    return bool((~support & (energies < tol)).any())


def has_shift_ambiguity(A: MeasurementOperator, x: Array) -> bool:
    """Return whether a shift of the sparse `x` keeps its magnitudes (Fourier, Hadamard).

    It does if the modulation that maps one column of A to the next maps another to a column too.
    """
    B = A.equilibrated
    first, second = np.argsort(-np.abs(x))[:2]
    modulation = _find_modulation(B, first, (first + 1) % len(x))
    if modulation is None:
        return False
    shifted = modulation * _compute_column(B, second if x[second] else first)
    return bool(np.abs(B.adjoint(shifted)).max() > 0.999)


def has_twin_solution(A: MeasurementOperator, x: Array, z: Array) -> bool:
    """Return whether a reflection of `x` also fits, as for coded diffraction with one mask."""
    B = A.equilibrated
    first, last = np.flatnonzero(np.abs(x) >= 1e-6 * np.abs(x).max())[[0, -1]]
    modulation = _find_modulation(B, first, last, conjugate=True)
    if modulation is None:
        return False
    twin_z = modulation * to_single_precision(z[None]).conj()
    c = B.solve_least_squares(twin_z, np.zeros((1, len(x)), B.dtype))
    if not relative_error(B.forward(c), twin_z) < 1e-3:
        return False
    return phase_error(B.to_signal_coordinates(c)[0], x, conjugate=A.has_conjugate_ambiguity) > 0.01


def _compute_column(B: PreconditionedOperator, index: int) -> Array:
    return B.forward(np.eye(1, B.shape[1], index, B.dtype))


def _find_modulation(
    B: PreconditionedOperator, source_index: int, target_index: int, conjugate: bool = False
) -> Array | None:
    """Return the phases that map one column, or its conjugate, to another, or None."""
    source = _compute_column(B, source_index)
    target = _compute_column(B, target_index)
    if not relative_error(np.abs(source), np.abs(target)) < 1e-3:
        return None
    return np.sign(target) * np.sign(source if conjugate else source.conj())


def may_be_spurious(
    A: MeasurementOperator, residual_rms: Array, residual_dof: Array, sparsity: int
) -> Array:
    """Return a mask of the rows whose residual a wrong choice of phases and support could reach.

    This is a union bound in which each wrong choice leaves a random residual. It applies only
    while `residual_dof` is below about the number of parameters.
    """
    parameter_count = int(A.count_parameters(sparsity))
    n = A.shape[1]
    dof = np.maximum(residual_dof, 1)
    m = dof + parameter_count
    # There are 2^m sign patterns, or about exp(0.45 m) local minima over complex phases.
    log_count = m * (0.45 if A.has_complex_output else math.log(2))
    log_count += math.lgamma(n + 1) - math.lgamma(sparsity + 1) - math.lgamma(n - sparsity + 1)
    entropy = dof * np.log(m / dof) + parameter_count * np.log(m / parameter_count)
    log_probability = dof * np.log(np.maximum(residual_rms, 1e-15)) + entropy / 2
    return (dof < parameter_count + 5) & (log_count + log_probability > -10)
