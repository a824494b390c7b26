"""Principal component pursuit and alternating projections, as published."""

from collections.abc import Iterator

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.solvers.robust_pca.problem import RobustPCAProblem


def pcp(
    problem: RobustPCAProblem,
    rank: int | None = None,
    *,
    weight: float | None = None,
    growth: float | None = None,
) -> Iterator[State[LowRank, None]]:
    """Minimise ``‖L‖_* + weight ‖S‖_1`` where ``L + S = X`` (Candès, Li, Ma and Wright, 2011).

    By inexact augmented Lagrange multipliers (Lin, Chen and Ma, 2010), with multipliers Y and a
    penalty μ that is multiplied by `growth` at each step. S is unpenalised at missing entries,
    which require a smaller `growth`.
    """
    X = problem.values
    rng = problem.rng
    weight = weight or (problem.entry_count / min(problem.shape)) ** -0.5
    growth = growth or (1.4 if problem.observed_mask is None else 1.1)
    spectral_norm = float(compute_truncated_svd(X, 1, rng)[1][0])
    mu = 1.25 / spectral_norm
    Y = X / max(spectral_norm, float(np.abs(X).max()) / weight)
    max_mu = 1e7 / min(spectral_norm, problem.norm)
    estimate = problem.start or LowRank.zeros(problem.shape, problem.dtype)
    L = estimate.to_dense()
    while True:
        S = X - L + Y / mu
        S -= _zero_missing(problem, np.sign(S) * np.minimum(np.abs(S), weight / mu))
        estimate = _shrink_singular_values(X - S + Y / mu, 1 / mu, estimate, rng).truncated(rank)
        L = estimate.to_dense()
        residual = X - L - S
        Y += mu * residual
        problem.call_count += 1
        yield State(estimate, residual, stoppable=mu >= max_mu)
        mu = min(mu * growth, max_mu)


def altproj(
    problem: RobustPCAProblem, rank: int, *, beta: float | None = None
) -> Iterator[State[LowRank, None]]:
    """Alternate a rank-k projection and a hard threshold, for k from 1 to `rank`.

    After Netrapalli, Niranjan, Sanghavi, Anandkumar and Jain (2014). In step t of stage k, the
    outliers are the residuals above ``beta (σ[k+1] + σ[k] / 2^t)`` and the missing entries.
    """
    X = problem.values
    rng = problem.rng
    beta = beta or 2 * rank / (problem.shape[0] * problem.shape[1]) ** 0.5
    estimate = problem.start or LowRank.zeros(problem.shape, problem.dtype)
    L = estimate.to_dense()
    V = None
    threshold = beta * float(compute_truncated_svd(X, 1, rng)[1][0])
    for k in range(1, rank + 1):
        decay = 1.0
        while True:
            residual = _zero_missing(problem, X - L)
            residual *= np.abs(residual) <= threshold
            problem.call_count += 1
            yield State(estimate, residual, stoppable=k == rank and decay < 1e-3)
            U, s, V = compute_truncated_svd(L + residual, k + 1, rng, guess=V, tol=1e-2)
            estimate = LowRank(U[:, :k] * s[:k], V[:, :k])
            next_value = s[k:].sum()
            L = estimate.to_dense()
            threshold = beta * float(next_value + decay * s[k - 1])
            if k < rank and decay * s[k - 1] <= max(next_value, 1e-9 * s[0]):
                break
            decay /= 2


def _zero_missing(problem: RobustPCAProblem, matrix: Array) -> Array:
    return matrix if problem.observed_mask is None else matrix * problem.observed_mask


def _shrink_singular_values(
    matrix: Array, threshold: float, guess: LowRank, rng: np.random.Generator
) -> LowRank:
    """Soft-threshold the singular values of `matrix`. `guess` initialises the truncated SVD."""
    width = guess.rank + 5
    while width < min(matrix.shape) / 8:
        U, s, V = compute_truncated_svd(matrix, width, rng, guess=guess.right, tol=1e-2)
        if s[-1] < threshold:
            break
        width *= 2
    else:
        U, s, Vt = np.linalg.svd(matrix, full_matrices=False)
        V = Vt.T
    return LowRank(U[:, s > threshold] * (s[s > threshold] - threshold), V[:, s > threshold])
