"""The greedy methods and the minimum-energy solution, as published."""

from collections.abc import Iterator

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.thresholding import hard_threshold
from altmin.solvers.sparse.dictionary import compute_norms, compute_squared_norms
from altmin.solvers.sparse.problem import SparseProblem, SparseState


def get_noise_std(problem: SparseProblem) -> Array:
    """Return the user's `noise` for each signal, or else the default method's estimate of it."""
    if problem.noise_std is not None:
        return np.full(len(problem.y), problem.noise_std)
    return np.sqrt(problem.get_default_fit().noise_variance) * problem.y_norms


def matching_pursuit(problem: SparseProblem) -> Iterator[SparseState]:
    """Update the coefficient most correlated with the residual (Mallat and Zhang, 1993).

    It stops when the residual norm reaches the norm of the noise.
    """
    x = problem.create_initial_estimate()
    rows = np.arange(len(problem.y))
    target_norms = np.maximum(_compute_noise_norm(problem), problem.tol)
    residual = problem.residual(x)
    while True:
        correlations = problem.A.adjoint(residual)
        columns = np.abs(correlations).argmax(1)
        is_active = compute_squared_norms(residual) > target_norms**2
        x = x.copy()
        x[rows, columns] += correlations[rows, columns] * is_active
        residual = problem.residual(x)
        residual_norms = compute_norms(residual)
        yield State(x, residual_norms)
        if (residual_norms <= target_norms).all():
            return


def omp(problem: SparseProblem) -> Iterator[SparseState]:
    """Orthogonal matching pursuit (Pati, Rezaiifar and Krishnaprasad, 1993).

    It selects `sparsity` columns, or by default stops when the residual reaches the noise level.
    """
    target_norms = _compute_noise_norm(problem) if problem.sparsity is None else 0.0
    for x, residual in iterate_omp(problem, problem.sparsity or min(problem.A.shape), target_norms):
        yield State(x, compute_norms(residual), stoppable=False, loss=0.0)


def iterate_omp(
    problem: SparseProblem,
    max_iter: int,
    target_norms: Array | float = 0.0,
    excluded: Array | bool = False,
) -> Iterator[tuple[Array, Array]]:
    """Yield each estimate with its residual. No signal selects a column in its mask `excluded`.

    The orthonormal rows ``Q = R @ selected_columns`` are updated by Gram-Schmidt, applied twice.
    """
    A = problem.A
    residual = problem.y
    rows = np.arange(len(problem.y))
    rounding_norms = problem.precision * (0.5 if A.is_single_precision else 0.001)
    target_energy = np.maximum(target_norms, rounding_norms) ** 2
    Q = np.zeros((len(rows), 0, A.shape[0]), A.dtype)
    R = np.zeros((len(rows), 0, 0), A.dtype)
    x = problem.zeros()
    indices = np.zeros((len(rows), max_iter), np.intp)
    for k in range(max_iter):
        if k == Q.shape[1]:
            padding = min(k + 16, max_iter - k)
            Q = np.pad(Q, ((0, 0), (0, padding), (0, 0)))
            R = np.pad(R, ((0, 0), (0, padding), (0, padding)))
        indices[:, k] = np.where(excluded, -1, np.abs(A.adjoint(residual))).argmax(1)
        column = A.get_columns(indices[:, k])
        R[:, k, k] = 1
        for _ in range(2):
            projection = (Q[:, :k] @ column.conj()[..., None]).conj().mT
            column = column - (projection @ Q[:, :k])[:, 0]
            R[:, k, :k] -= (projection @ R[:, :k, :k])[:, 0]
        norms = compute_norms(column)
        is_active = (norms > A.eps**0.6) & (compute_squared_norms(residual) > target_energy)
        scale = (is_active / np.where(is_active, norms, 1))[:, None]
        Q[:, k] = column * scale
        R[:, k] = R[:, k] * scale
        coefficient = np.vecdot(Q[:, k], residual)[:, None]
        x = x.copy()
        np.add.at(x, (rows[:, None], indices[:, : k + 1]), coefficient * R[:, k, : k + 1])
        residual = residual - coefficient * Q[:, k]
        yield x, residual
        if not (is_active & (compute_squared_norms(residual) > target_energy)).any():
            return


def iht(problem: SparseProblem) -> Iterator[SparseState]:
    """Iterative hard thresholding, with the normalized step size (Blumensath and Davies, 2010)."""
    A = problem.A
    x = problem.create_initial_estimate()
    if problem.sparsity:
        sparsities = np.full(len(x), problem.sparsity)
    else:
        sparsities = np.maximum(np.count_nonzero(problem.get_default_fit().support, axis=1), 1)

    def project_onto_sparse(values: Array) -> Array:
        values = problem.clip_negatives(values)
        for sparsity in np.unique(sparsities):
            values[sparsities == sparsity] = hard_threshold(
                values[sparsities == sparsity], sparsity
            )
        return values

    def compute_step_size(direction: Array) -> Array:
        curvature = np.maximum(compute_squared_norms(A.forward(direction)), 1e-37)
        return compute_squared_norms(direction) / curvature

    residual = problem.residual(x)
    while True:
        correlations = A.adjoint(residual)
        support = (x if x.any() else project_onto_sparse(correlations.copy())) != 0
        step_size = compute_step_size(correlations * support)
        for _ in range(30):
            new_x = project_onto_sparse(x + step_size[:, None] * correlations)
            support_changed = ((new_x != 0) != support).any(1)
            is_too_long = support_changed & (step_size > 0.99 * compute_step_size(new_x - x))
            if not is_too_long.any():
                break
            step_size[is_too_long] /= 2
        x = new_x
        residual = problem.residual(x)
        yield State(x, compute_norms(residual))


def minimum_energy(problem: SparseProblem) -> Iterator[SparseState]:
    """The least-squares solution of minimum ℓ2 norm, by conjugate gradients. It is not sparse."""
    A = problem.A
    x = problem.zeros()
    residual = problem.y
    # The preconditioner undoes the column scaling, so the norm is that of the user's units.
    preconditioner = ((A.scales / A.scales.max()) ** 2).astype(A.inverse_scales.dtype)
    direction = problem.zeros()
    previous_gamma = np.ones(len(x), x.real.dtype)
    initial_gamma = None
    while True:
        correlations = A.adjoint(residual)
        gamma = np.vecdot(correlations, preconditioner * correlations).real
        if initial_gamma is None:
            initial_gamma = gamma
        is_active = gamma > initial_gamma * max(0.1 * problem.tol, A.eps) ** 2
        beta = (gamma / (previous_gamma + 1e-37))[:, None]
        direction = is_active[:, None] * (preconditioner * correlations + beta * direction)
        image = A.forward(direction)
        step_size = (gamma / np.where(is_active, compute_squared_norms(image), np.inf))[:, None]
        x = x + step_size * direction
        residual = residual - step_size * image
        previous_gamma = gamma
        yield State(x, compute_norms(residual), stoppable=False, loss=0.0)
        if not is_active.any():
            return


def _compute_noise_norm(problem: SparseProblem) -> Array:
    return get_noise_std(problem) / problem.y_norms * problem.A.shape[0] ** 0.5
