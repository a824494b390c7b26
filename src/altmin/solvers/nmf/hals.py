"""Non-negative factorisation by hierarchical alternating least squares (HALS).

The objective is ``‖X − W.T @ H‖²`` over the observed entries, with W, H ≥ 0 and one component in
each row of W and H. With ``G = W @ W.T`` and ``B = W @ X``, a sweep sets each row of H in turn to

    H[k] = max(0, (B[k] − Σ_{l≠k} G[k, l] H[l]) / G[k, k])

and likewise for W (Cichocki and Phan, 2009). The default method adds extrapolation (Ang and
Gillis, 2019), and starts from extra components that it merges in pairs (Guo and Holy, 2024).
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from altmin.core.arrays import Array, get_float_info
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.solvers.nmf.problem import NMFProblem, apply_gram

# The number of iterations at the overcomplete rank, and after each round of merging.
OVERCOMPLETE_STEPS = 12
STEPS_AFTER_MERGE = 2
# The number of iterations that factorise a start with signed factors or another rank.
START_STEPS = 50
# The extra components are merged in at most this many rounds.
MAX_MERGE_ROUNDS = 8
# The lower bound on each entry. A component that became exactly zero could not recover.
MIN_ENTRY = 1e-16
# Below this relative residual, each update is a Newton step followed by SWEEPS_AFTER_NEWTON sweeps.
NEWTON_RESIDUAL_THRESHOLD = 0.1
SWEEPS_AFTER_NEWTON = 3


def iterate_merged_hals(
    problem: NMFProblem,
    rank: int,
    *,
    steps: int = OVERCOMPLETE_STEPS,
    merge_rounds: int = MAX_MERGE_ROUNDS,
) -> Iterator[State[LowRank, None]]:
    """Run extrapolated HALS with 1.5 × `rank` components, merge down to `rank`, and continue.

    This avoids most poor local minima (after Guo and Holy, 2024).
    """
    if problem.start is not None:
        return iterate_extrapolated_hals(problem, *initialize_factors(problem, rank))
    extra_rank = max(min(-(-rank // 2), min(problem.shape) - rank), 0)
    W, H = _initialize_from_svd(problem, rank + extra_rank)
    while len(W) > rank:
        *_, last_state = islice(iterate_extrapolated_hals(problem, W, H), steps)
        W, H = last_state.estimate.left.T, last_state.estimate.right.T
        steps = STEPS_AFTER_MERGE
        for _ in range(min(-(-extra_rank // merge_rounds), len(W) - rank)):
            W, H = _merge_closest_pair(W, H)
    return iterate_extrapolated_hals(problem, W, H)


def iterate_extrapolated_hals(
    problem: NMFProblem, W: Array, H: Array
) -> Iterator[State[LowRank, None]]:
    """Run HALS with momentum β, which grows while the residual falls (Ang and Gillis, 2019)."""
    best = W, H = np.ascontiguousarray(W), np.ascontiguousarray(H)
    extrapolated = best
    beta = 0.5
    max_beta = 1.0
    best_residual = np.inf
    while True:
        # Near the solution the components are nearly parallel, and sweeps alone converge slowly.
        update_factor = (
            _take_newton_step
            if best_residual < NEWTON_RESIDUAL_THRESHOLD * problem.norm
            else sweep_components
        )
        new_H = update_factor(extrapolated[1], *problem.build_normal_equations(1, extrapolated[0]))
        extrapolated_H = new_H if extrapolated is best else _extrapolate_factor(new_H, H, beta)
        equations = problem.build_normal_equations(0, extrapolated_H)
        new_W = update_factor(extrapolated[0], *equations)
        residual_norm = problem.compute_residual_norm(new_W, extrapolated_H, *equations)
        if residual_norm > best_residual and extrapolated is not best:
            # Reject the step, and restart without momentum.
            extrapolated = best
            max_beta = beta
            beta /= 1.5
        else:
            best = new_W, extrapolated_H
            extrapolated = _extrapolate_factor(new_W, W, beta), extrapolated_H
            best_residual = residual_norm
            beta = min(1.05 * beta, max_beta)
            max_beta = min(1.01 * max_beta, 1.0)
            W, H = new_W, new_H
        yield State(LowRank(best[0].T, best[1].T), best_residual)


def hals(problem: NMFProblem, rank: int) -> Iterator[State[LowRank, None]]:
    """Hierarchical alternating least squares (Cichocki and Phan, 2009)."""
    W, H = initialize_factors(problem, rank)
    while True:
        H = sweep_components(H, *problem.build_normal_equations(1, W))
        equations = problem.build_normal_equations(0, H)
        W = sweep_components(W, *equations)
        yield State(LowRank(W.T, H.T), problem.compute_residual_norm(W, H, *equations))


def multiplicative(problem: NMFProblem, rank: int) -> Iterator[State[LowRank, None]]:
    """Multiplicative updates for the squared error (Lee and Seung, 2001)."""

    def update_factor(factor: Array, rhs: Array, gram: Array) -> Array:
        return np.maximum(factor * rhs / (apply_gram(gram, factor) + MIN_ENTRY), MIN_ENTRY)

    # A zero entry is a fixed point of these updates, so start from strictly positive factors.
    W, H = (factor + 0.1 * factor.mean() for factor in initialize_factors(problem, rank))
    while True:
        H = update_factor(H, *problem.build_normal_equations(1, W))
        equations = problem.build_normal_equations(0, H)
        W = update_factor(W, *equations)
        yield State(LowRank(W.T, H.T), problem.compute_residual_norm(W, H, *equations))


def sweep_components(factor: Array, rhs: Array, gram: Array) -> Array:
    """Return `factor` after one sweep of non-negative coordinate descent over its rows."""
    indices = np.arange(len(factor))
    diagonal = np.maximum(gram[indices, indices], MIN_ENTRY)
    coupling = gram / diagonal[:, None]
    factor = factor.copy()
    coupling[indices, indices] = 0
    uncoupled = rhs / (diagonal[:, None] if gram.ndim == 2 else diagonal)
    for row, solution, weights in zip(factor, uncoupled, coupling, strict=True):
        solution -= (
            weights.dot(factor) if gram.ndim == 2 else np.einsum("ln,ln->n", weights, factor)
        )
        np.maximum(solution, MIN_ENTRY, out=row)
    return factor


def _take_newton_step(factor: Array, rhs: Array, gram: Array) -> Array:
    """Take a projected Newton step with an exact line search in each column, and then sweep."""
    grams = np.moveaxis(gram, -1, 0) if gram.ndim == 3 else gram
    ridge = 100 * get_float_info(gram.dtype).eps * np.diagonal(grams, 0, -1, -2) + MIN_ENTRY
    grams = grams + ridge[..., None] * np.eye(len(factor), dtype=gram.dtype)
    descent_direction = rhs - apply_gram(gram, factor)
    if gram.ndim == 3:
        step = np.linalg.solve(grams, descent_direction.T[..., None])[..., 0].T
    else:
        step = np.linalg.inv(grams) @ descent_direction
    step = np.maximum(step, MIN_ENTRY - factor)
    step_lengths = np.einsum("kn,kn->n", step, descent_direction) / (
        np.einsum("kn,kn->n", step, apply_gram(gram, step)) + MIN_ENTRY**2
    )
    factor = factor + step * step_lengths.clip(0, 1)
    for _ in range(SWEEPS_AFTER_NEWTON):
        factor = sweep_components(factor, rhs, gram)
    return factor


def _extrapolate_factor(new: Array, old: Array, beta: float) -> Array:
    extrapolated = new - old
    extrapolated *= beta
    extrapolated += new
    return np.maximum(extrapolated, MIN_ENTRY, out=extrapolated)


def initialize_factors(problem: NMFProblem, rank: int) -> tuple[Array, Array]:
    """Return W and H from `problem.start`, or else from the SVD of the matrix."""
    start = problem.start
    if start is None:
        return _initialize_from_svd(problem, rank)
    if start.rank != rank or min(start.left.min(), start.right.min()) < 0:
        # The factors of a dense start are signed, so factorise its non-negative part.
        target = np.maximum(start.to_dense(), MIN_ENTRY)
        start_problem = NMFProblem(target, problem.pool, problem.rng)
        *_, state = islice(iterate_merged_hals(start_problem, rank), START_STEPS)
        start = state.estimate * start_problem.unit
    return np.maximum(start.left.T, MIN_ENTRY), np.maximum(start.right.T, MIN_ENTRY)


def _initialize_from_svd(problem: NMFProblem, rank: int) -> tuple[Array, Array]:
    """Return the larger non-negative part of each singular pair (NNDSVD).

    After Boutsidis and Gallopoulos (2008). Missing entries are first filled with column means.
    """
    X = problem.values
    observed_mask = problem.observed_mask
    if observed_mask is not None:
        X = X + (1 - observed_mask) * (X.sum(0) / np.maximum(observed_mask.sum(0), 1))
    U, s, V = compute_truncated_svd(X, rank, problem.rng, tol=0.3)
    signed_parts = [(np.maximum(sign * U.T, 0), np.maximum(sign * V.T, 0)) for sign in (1, -1)]
    positive_norms, negative_norms = (
        np.linalg.norm(u, axis=1) * np.linalg.norm(v, axis=1) for u, v in signed_parts
    )
    W, H = (
        np.where((positive_norms >= negative_norms)[:, None], a, b)
        for a, b in zip(*signed_parts, strict=True)
    )
    root = np.sqrt(np.maximum(s, 1e-3 * s[0]))[:, None]
    return np.maximum(W * root, MIN_ENTRY), np.maximum(H * root, MIN_ENTRY)


def _merge_closest_pair(W: Array, H: Array) -> tuple[Array, Array]:
    """Replace the two components whose sum is closest to rank one by its rank-one approximation."""
    left_gram, right_gram = ((factor @ factor.T).astype(float) for factor in (W, H))
    energies = np.diag(left_gram) * np.diag(right_gram)
    half_trace = (energies[:, None] + energies) / 2 + left_gram * right_gram
    determinants = [
        np.outer(np.diag(gram), np.diag(gram)) - gram**2 for gram in (left_gram, right_gram)
    ]
    # The second squared singular value of each pair's sum.
    costs = half_trace - np.sqrt(np.maximum(half_trace**2 - determinants[0] * determinants[1], 0))
    np.fill_diagonal(costs, np.inf)
    pair = list(np.unravel_index(costs.argmin(), costs.shape))
    w, h = W[pair].astype(float), H[pair].astype(float)
    merged_h = np.sqrt(np.diag(left_gram)[pair]) @ h
    for _ in range(3):
        merged_h /= np.linalg.norm(merged_h)
        merged_w = (h @ merged_h) @ w
        merged_h = (w @ merged_w) @ h / (merged_w @ merged_w)
    is_kept = np.ones(len(W), bool)
    is_kept[pair] = False
    balance = (np.linalg.norm(merged_w) / np.linalg.norm(merged_h)) ** 0.5
    new_w = np.maximum(merged_w / balance, MIN_ENTRY)
    new_h = np.maximum(merged_h * balance, MIN_ENTRY)
    return np.vstack([W[is_kept], new_w], dtype=W.dtype), np.vstack(
        [H[is_kept], new_h], dtype=W.dtype
    )
