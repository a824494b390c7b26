"""The restricted isometry and orthogonality constants (Candès and Tao, 2005)."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.thresholding import find_largest_indices, hard_threshold
from altmin.core.validation import check_count
from altmin.diagnostics.coherence import (
    MAX_BOUND_COST,
    MAX_SEARCH_COST,
    Bounds,
    compute_largest_inner_products,
    iter_subsets,
    validate_matrix,
)

# The number of truncated power iterations in the search for a lower bound.
POWER_ITERATIONS = 15
# The largest total sparsity that is accepted.
MAX_SPARSITY = 3000


@dataclass(frozen=True)
class Condition:
    """A sufficient condition for recovery: `quantity` is below `limit`."""

    quantity: Bounds
    limit: float

    @property
    def holds(self) -> bool | None:
        """Whether the condition holds, or None if the bounds are inconclusive."""
        if self.quantity.upper < self.limit:
            return True
        return False if self.quantity.lower >= self.limit else None

    def __str__(self) -> str:
        status = {True: "holds", False: "fails", None: "undecided"}[self.holds]
        return f"{status}: {self.quantity}, against a limit of {self.limit:.4g}"


@dataclass(frozen=True)
class RecoveryConditions:
    noiseless: Condition
    """δ(S) + θ(S, 2S) < 1, for basis pursuit to recover every S-sparse signal."""
    noisy: Condition
    """δ(2S) < √2 − 1, for basis pursuit denoising to have an error proportional to the noise."""


def restricted_isometry(A: Any, sparsity: int, *, normalise: bool = False) -> Bounds:
    """Bound the smallest δ with ``(1 − δ) ‖x‖² ≤ ‖A x‖² ≤ (1 + δ) ‖x‖²`` for all sparse x.

    Parameters
    ----------
    A
        An array, a sparse array or an operator, of at most 2²⁶ entries.
    sparsity
        The number of non-zeros of x.
    normalise
        Scale the columns to unit norm first. The result depends on the scale of `A`.

    Returns
    -------
    Bounds
        Exact if enumeration is feasible. Otherwise the lower bound comes from truncated power
        iteration, and the upper bound from Gershgorin's theorem or the spectrum.
    """
    matrix = _validate_arguments(A, normalise, sparsity)
    n = matrix.shape[1]

    def compute_distortions(supports: Array) -> Array:
        columns = matrix.T[supports]
        return np.abs(np.linalg.eigvalsh(columns.conj() @ columns.mT) - 1).max(1)

    if math.comb(n, sparsity) * _estimate_cost(matrix, sparsity) <= MAX_SEARCH_COST:
        constant, columns = max(
            _select_worst(compute_distortions(supports), supports)
            for supports in iter_subsets(n, sparsity)
        )
        return Bounds(constant, constant, columns)
    squared_norms = np.linalg.norm(matrix, axis=0) ** 2
    min_eigenvalue, max_eigenvalue = _bound_eigenvalues(matrix)
    upper = max(max_eigenvalue - 1, 1 - min_eigenvalue)
    shift = min(max_eigenvalue, squared_norms.max() * (1 + sparsity / len(matrix)) * 2)
    top_vectors = bottom_vectors = _draw_initial_vectors(matrix, sparsity)
    for _ in range(POWER_ITERATIONS):
        top_vectors = _threshold_and_normalize(
            _apply_gram(matrix, top_vectors) - squared_norms.min() / 2 * top_vectors, sparsity
        )
        bottom_vectors = _threshold_and_normalize(
            shift * bottom_vectors - _apply_gram(matrix, bottom_vectors), sparsity
        )
    scores = np.vstack([np.abs(top_vectors), np.abs(bottom_vectors), np.abs(squared_norms - 1)])
    supports = np.sort(find_largest_indices(scores, sparsity))
    if matrix.size * n <= MAX_BOUND_COST:
        gershgorin_bounds = np.abs(squared_norms - 1) + compute_largest_inner_products(
            matrix, sparsity
        )[:, :-1].sum(1)
        upper = min(upper, float(gershgorin_bounds.max()))
    lower, columns = _select_worst(compute_distortions(supports), supports)
    return Bounds(lower, max(lower, upper), columns)


def restricted_orthogonality(A: Any, first: int, second: int, *, normalise: bool = False) -> Bounds:
    """Bound the smallest θ with ``|⟨A u, A v⟩| ≤ θ ‖u‖ ‖v‖`` for u and v on disjoint supports.

    Parameters
    ----------
    A
        An array, a sparse array or an operator, of at most 2²⁶ entries.
    first, second
        The sparsities of u and v.
    normalise
        Scale the columns to unit norm first. The result depends on the scale of `A`.

    Returns
    -------
    Bounds
        As for `restricted_isometry`.
    """
    matrix = _validate_arguments(A, normalise, first, second)
    n = matrix.shape[1]
    size = first + second

    def compute_cross_norms(supports: Array) -> Array:
        columns = matrix.T[supports]
        return np.linalg.svdvals(columns[:, :first].conj() @ columns[:, first:].mT)[:, 0]

    if (
        math.comb(n, size) * math.comb(size, first) * _estimate_cost(matrix, size)
        <= 2 * MAX_SEARCH_COST
    ):
        first_subsets = combinations(range(size), first)
        splits = np.array(
            [[*subset, *(j for j in range(size) if j not in subset)] for subset in first_subsets]
        )
        ordered = (supports[:, split] for supports in iter_subsets(n, size) for split in splits)
        constant, columns = max(
            _select_worst(compute_cross_norms(supports), supports) for supports in ordered
        )
        return Bounds(constant, constant, columns)
    u = _draw_initial_vectors(matrix, first)
    for _ in range(POWER_ITERATIONS):
        v = _threshold_and_normalize(_apply_gram(matrix, u) * (u == 0), second)
        u = _threshold_and_normalize(_apply_gram(matrix, v) * (v == 0), first)
    first_supports = find_largest_indices(np.abs(u), first)
    scores = np.abs(v)
    np.put_along_axis(scores, first_supports, -1, axis=1)
    supports = np.hstack([first_supports, find_largest_indices(scores, second)])
    lower, columns = _select_worst(compute_cross_norms(supports), supports)
    min_eigenvalue, max_eigenvalue = _bound_eigenvalues(matrix)
    upper = (max_eigenvalue - min_eigenvalue) / 2
    if matrix.size * n <= MAX_BOUND_COST:
        row_energies = (compute_largest_inner_products(matrix, max(first, second)) ** 2).sum(1)
        upper = min(upper, float(np.sort(row_energies)[-min(first, second) :].sum()) ** 0.5)
    return Bounds(lower, max(lower, upper), columns)


def recovery_conditions(A: Any, sparsity: int, *, normalise: bool = False) -> RecoveryConditions:
    """Test whether ℓ1 minimization is guaranteed to recover every signal of this sparsity.

    Parameters
    ----------
    A
        An array, a sparse array or an operator, of at most 2²⁶ entries.
    sparsity
        The number of non-zeros of the signal.
    normalise
        Scale the columns to unit norm first. The result depends on the scale of `A`.

    Returns
    -------
    RecoveryConditions
        The `noiseless` and `noisy` conditions. Both are only sufficient: typical signals are
        recovered at much larger sparsities.
    """
    matrix = _validate_arguments(A, normalise, sparsity)
    remaining_count = matrix.shape[1] - sparsity
    delta = restricted_isometry(matrix, sparsity)
    theta = Bounds(0, 0)
    if remaining_count:
        theta = restricted_orthogonality(matrix, sparsity, min(2 * sparsity, remaining_count))
    return RecoveryConditions(
        Condition(Bounds(delta.lower + theta.lower, delta.upper + theta.upper), 1.0),
        Condition(
            restricted_isometry(matrix, sparsity + min(sparsity, remaining_count)), 2**0.5 - 1
        ),
    )


def _validate_arguments(A: Any, normalise: bool, *sparsities: int) -> Array:
    matrix, _ = validate_matrix(A, normalise)
    for sparsity in sparsities:
        check_count("The sparsity", sparsity or 0)
    if (total := sum(sparsities)) > matrix.shape[1]:
        raise InputError(
            f"A has {matrix.shape[1]:,} columns, fewer than the total sparsity {total:,}."
        )
    if total > MAX_SPARSITY:
        raise InputError(f"Diagnostics support sets of at most {MAX_SPARSITY:,} columns.")
    return matrix


def _estimate_cost(matrix: Array, size: int) -> int:
    return 200 + size * (len(matrix) + 10 * size)


def _select_worst(values: Array, supports: Array) -> tuple[float, tuple[int, ...]]:
    return float(values.max()), tuple(supports[values.argmax()].tolist())


def _bound_eigenvalues(matrix: Array) -> tuple[float, float]:
    """Return bounds on the eigenvalues of the Gram matrix."""
    m, n = matrix.shape
    if matrix.size * min(m, n) > MAX_BOUND_COST / 5:
        return 0.0, float(np.linalg.norm(matrix)) ** 2
    values = np.linalg.eigvalsh(matrix @ matrix.conj().T if m < n else matrix.conj().T @ matrix)
    return 0.0 if m < n else float(values[0]), float(values[-1])


def _draw_initial_vectors(matrix: Array, sparsity: int) -> Array:
    cost = POWER_ITERATIONS * matrix.size + sparsity**2 * (len(matrix) + 10 * sparsity)
    count = int(np.clip(5 * MAX_SEARCH_COST // cost, 1, 64))
    noise = draw_gaussian(np.random.default_rng(0), (count, matrix.shape[1]), matrix.dtype)
    return _threshold_and_normalize(noise, sparsity)


def _apply_gram(matrix: Array, x: Array) -> Array:
    return ((x @ matrix.T).conj() @ matrix).conj()


def _threshold_and_normalize(x: Array, sparsity: int) -> Array:
    x = hard_threshold(x, sparsity)
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)
