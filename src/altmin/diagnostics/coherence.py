"""Mutual coherence and spark: the linear dependence between the columns of a matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

import numpy as np

from altmin.core.arrays import Array, get_float_info, iter_slices
from altmin.core.errors import InputError
from altmin.core.validation import check_count
from altmin.operators import as_operator

# The largest matrix that is converted to a dense array.
MAX_MATRIX_ENTRIES = 1 << 26
# Limits on the multiply-adds for the Gram matrix, within a bound and in `mutual_coherence`.
MAX_BOUND_COST = 5e10
MAX_COHERENCE_COST = 5e12
# The operation budget of a search, a few seconds. Unlike a timeout, it gives reproducible results.
MAX_SEARCH_COST = 3e8


@dataclass(frozen=True)
class Bounds:
    """A quantity that is known exactly, or only to lie from `lower` to `upper`."""

    lower: float
    upper: float
    columns: tuple[int, ...] = ()
    """The worst set of columns that was found."""

    @property
    def exact(self) -> bool:
        return self.lower == self.upper

    @property
    def value(self) -> float | None:
        """The quantity if it is known exactly, and otherwise None."""
        return self.lower if self.exact else None

    def __str__(self) -> str:
        if self.exact:
            return f"{self.lower:.4g} (exact)"
        return f"from {self.lower:.4g} to {self.upper:.4g} (bounds)"


def validate_matrix(A: Any, normalise: bool) -> tuple[Array, float]:
    """Return `A` in double precision, with unit-norm columns if `normalise`, and its own eps."""
    operator = as_operator(A)
    if (size := math.prod(operator.shape)) > MAX_MATRIX_ENTRIES:
        raise InputError(
            f"A has {size:,} entries; diagnostics support at most {MAX_MATRIX_ENTRIES:,}."
        )
    matrix = operator.to_dense()
    if not np.isfinite(matrix).all():
        raise InputError("A holds NaN or infinity.")
    eps = float(get_float_info(matrix.dtype).eps)
    matrix = matrix.astype(np.result_type(matrix, float))
    if normalise:
        column_norms = np.hypot.reduce(np.abs(matrix), axis=0)
        matrix /= np.where(column_norms > 0, column_norms, 1)
    return matrix, eps


def compute_largest_inner_products(matrix: Array, count: int) -> Array:
    """Return each column's `count` largest absolute inner products with others, descending."""
    n = matrix.shape[1]
    blocks = []
    for chunk in iter_slices(n, max((1 << 22) // n, 1)):
        inner_products = np.abs(matrix[:, chunk].conj().T @ matrix)
        np.fill_diagonal(inner_products[:, chunk], 0)
        inner_products.partition(n - count, axis=1)
        blocks.append(np.sort(inner_products[:, n - count :], axis=1)[:, ::-1])
    return np.concatenate(blocks)


def iter_subsets(n: int, size: int) -> Iterator[Array]:
    """Yield all subsets of ``range(n)`` with `size` elements, in batches."""
    remaining = combinations(range(n), size)
    while batch := list(islice(remaining, max((1 << 17) // size**2, 1))):
        yield np.array(batch)


def mutual_coherence(A: Any) -> float:
    """Compute the largest absolute cosine between two columns.

    Parameters
    ----------
    A
        An array, a sparse array or an operator, of at most 2²⁶ entries.

    Returns
    -------
    float
        A value from `welch_bound` to 1.
    """
    matrix, _ = validate_matrix(A, normalise=True)
    if matrix.size * matrix.shape[1] > MAX_COHERENCE_COST:
        raise InputError(f"A has too many columns, {matrix.shape[1]:,}, to compare all pairs.")
    return min(float(compute_largest_inner_products(matrix, 1).max()), 1.0)


def welch_bound(rows: int, columns: int) -> float:
    """Compute the minimum mutual coherence of any matrix of this shape (Welch, 1974).

    Parameters
    ----------
    rows, columns
        The shape of the matrix.

    Returns
    -------
    float
        ``√((columns − rows) / (rows (columns − 1)))``, or 0 if ``columns ≤ rows``.
    """
    check_count("rows", rows)
    check_count("columns", columns)
    return math.sqrt((columns - rows) / (rows * (columns - 1))) if columns > rows else 0.0


def spark(A: Any) -> Bounds:
    """Bound the smallest number of linearly dependent columns.

    A signal with fewer than spark / 2 non-zeros is the unique sparsest solution for its
    measurements.

    Parameters
    ----------
    A
        An array, a sparse array or an operator, of at most 2²⁶ entries.

    Returns
    -------
    Bounds
        Exact if enumeration is feasible, and infinite for independent columns. Otherwise the lower
        bound comes from Gershgorin's theorem, and the upper bound from a greedy search.
    """
    matrix, eps = validate_matrix(A, normalise=True)
    m, n = matrix.shape
    tol = 30 * eps * len(matrix) ** 0.5
    if len(zero_columns := np.flatnonzero(~matrix.any(0))):
        return Bounds(1, 1, (int(zero_columns[0]),))
    lower = 2
    upper = m + 1 if m < n else math.inf
    dependent_columns = tuple(range(m + 1)) if m < n else ()
    inner_products = None
    if matrix.size * n <= MAX_BOUND_COST:
        inner_products = compute_largest_inner_products(matrix, min(m, n))
        # Columns whose absolute inner products sum to less than 1 are independent (Gershgorin).
        lower += int((inner_products.cumsum(1).max(0) < 1 - tol).sum())
    if matrix.size * min(m, n) <= MAX_BOUND_COST / 50:
        rank = int((np.linalg.svd(matrix, compute_uv=False) > tol).sum())
        if rank == n:
            return Bounds(math.inf, math.inf)
        upper = rank + 1
        dependent_columns = tuple(range(rank + 1))
    candidates = np.arange(n) if inner_products is None else np.argsort(-inner_products[:, 0])
    for dependent in _find_dependencies_greedily(matrix, candidates, tol):
        if len(dependent) < upper:
            upper = len(dependent)
            dependent_columns = dependent
    budget = MAX_SEARCH_COST
    while lower < upper and (cost := math.comb(n, lower) * (400 + m * lower**2)) <= 3 * budget:
        budget -= cost / 3
        for subsets in iter_subsets(n, lower):
            min_singular_values = np.linalg.svd(matrix.T[subsets], compute_uv=False)[:, -1]
            if min_singular_values.min() <= tol:
                return Bounds(lower, lower, tuple(subsets[min_singular_values.argmin()].tolist()))
        lower += 1
    return Bounds(min(lower, upper), upper, dependent_columns)


def _find_dependencies_greedily(
    matrix: Array, candidates: Array, tol: float
) -> Iterator[tuple[int, ...]]:
    """Yield dependent sets, by OMP of each candidate on the other columns, within the budget."""
    step_budget = int(10 * MAX_SEARCH_COST / (matrix.size + 1e5))
    max_set_size = min(len(matrix), matrix.shape[1] - 1, 32)
    for candidate in candidates[: max(step_budget // max(max_set_size, 1) // 8, 1)].tolist():
        indices = [candidate]
        residual = matrix[:, candidate]
        for _ in range(max_set_size):
            scores = np.abs(residual.conj() @ matrix)
            scores[indices] = -1
            indices.append(int(scores.argmax()))
            others = matrix[:, indices[1:]]
            coefficients = np.linalg.lstsq(others, matrix[:, candidate])[0]
            residual = matrix[:, candidate] - others @ coefficients
            if np.linalg.norm(residual) <= tol:
                support = np.array(indices[1:])[np.abs(coefficients) > tol]
                yield tuple(sorted([candidate, *support.tolist()]))
                break
