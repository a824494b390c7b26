"""A search for another exact solution that is as sparse, where a set of columns replaces a set.

In a union of bases, two steps equal a run of spikes, and a comb of spikes equals a comb of
sinusoids (Donoho and Stark, 1989). No single column then lies in the span of the support. Such an
identity needs a structured matrix and coefficients in special ratios, so cheap tests of both
precede the search. Deciding uniqueness is NP-hard in general, so the search is not exhaustive.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.solvers.sparse.coherence import sample_coherence
from altmin.solvers.sparse.dictionary import Dictionary, compute_norms
from altmin.solvers.sparse.problem import SparseProblem
from altmin.solvers.sparse.pursuit import solve_least_squares
from altmin.solvers.sparse.reference_methods import iterate_omp

# Rounding ties a far smaller fraction of a random column's entries. Symmetry ties all of them.
MIN_TIED_FRACTION = 0.25
# The limits on the null vectors, and on the pursuits with excluded columns, for one signal.
MAX_NULL_VECTORS = 256
MAX_PURSUITS = 12
# A pursuit replaces at most this many columns, which is a comb in 4096 samples.
MAX_REPLACED_COLUMNS = 64


def may_have_identities(problem: SparseProblem) -> bool:
    """Test whether A has structured correlations, or a column whose magnitudes repeat."""
    A = problem.A
    magnitudes = np.abs(A.get_columns(np.array([problem.coefficient_count // 2])))
    has_repeats = _mask_ties(A, magnitudes, magnitudes >= 0).mean() >= MIN_TIED_FRACTION
    return bool(has_repeats or sample_coherence(problem).is_structured[0])


def find_sparsest_solutions(problem: SparseProblem, x: Array) -> tuple[Array, Array]:
    """Replace each exact fit by sparser ones while the search finds any.

    Returns those solutions, and their `find_alternative_solutions`.
    """
    x = x.copy()
    alternatives = x.copy()
    rows = np.arange(len(x))
    while len(rows):
        alternatives[rows] = find_alternative_solutions(problem.select_signals(rows), x[rows])
        sizes = np.count_nonzero(alternatives[rows], axis=1)
        rows = rows[sizes < np.count_nonzero(x[rows], axis=1)]
        x[rows] = alternatives[rows]
    return x, alternatives


def find_alternative_solutions(problem: SparseProblem, x: Array) -> Array:
    """Return the sparsest other solution found for each exact fit, or x if none is as sparse."""
    A = problem.A
    is_structured = sample_coherence(problem).is_structured[0]
    has_ties = _mask_ties(A, np.abs(x) * A.inverse_scales, x != 0).any(1)
    rows = np.flatnonzero(has_ties | is_structured)
    alternatives = x.copy()
    if not len(rows):
        return alternatives
    support = x[rows] != 0
    keys, is_in_span, first_correlations = _hash_projected_columns(problem, support)
    is_paired = _mask_ties(A, keys, keys > 0)
    # Random coefficients on dependent columns differ from the fit to their own measurements.
    probes = draw_gaussian(np.random.default_rng(problem.seed), x[:1].shape, A.dtype) * support
    fits = solve_least_squares(A, support, A.forward(probes), 2)[0]
    has_dependency = (is_paired | is_in_span | (np.abs(probes - fits) > A.eps**0.33)).any(1)
    for index in np.flatnonzero(has_ties[rows] | has_dependency):
        row = rows[index]
        subproblem = problem.select_signals(np.array([row]))
        combinations_in_span = _list_combinations_in_span(
            A, keys[index] * is_paired[index], is_in_span[index], first_correlations[index]
        )
        vectors = np.vstack([probes[index], combinations_in_span])
        candidates = list(_pivot_on_null_vectors(A, x[row], vectors))
        if has_ties[row]:
            candidates.extend(_pursue_without_columns(subproblem, x[row]))
        if candidates:
            alternatives[row] = _select_sparsest(subproblem, x[row], np.array(candidates))
    return alternatives


def _get_tolerance(A: Dictionary) -> float:
    return float(A.eps**0.55)


def _mask_ties(A: Dictionary, values: Array, is_included: Array) -> Array:
    """Mask the included non-negative `values` that equal another in their row, up to rounding."""
    values = np.where(is_included, values, np.nan)
    order = np.argsort(values, axis=1)
    ordered = np.take_along_axis(values, order, 1)
    equals_next = np.diff(ordered) <= _get_tolerance(A) * ordered[:, 1:]
    is_tied = np.zeros(values.shape, bool)
    is_tied[:, 1:] = equals_next
    is_tied[:, :-1] |= equals_next
    np.put_along_axis(is_tied, order, is_tied.copy(), 1)
    return is_tied


def _hash_projected_columns(problem: SparseProblem, support: Array) -> tuple[Array, Array, Array]:
    """Project the columns off the span of `support`, and correlate them with two random vectors.

    Returns the ratio of the two magnitudes, which parallel projections share, or 0 for a zero
    projection; a mask of the other columns in the span; and the first correlations.
    """
    A = problem.A
    probes = draw_gaussian(np.random.default_rng(problem.seed), (2, 1, A.shape[0]), A.dtype)
    first, second = (solve_least_squares(A, support, probe, 2)[1] for probe in probes)
    is_zero = np.abs(first) + np.abs(second) < 30 * A.eps**0.66
    is_other = ~support & ~A.is_zero_column
    keys = np.abs(first) / np.maximum(np.abs(second), A.eps) * (is_other & ~is_zero)
    return keys, is_zero & is_other, first


def _list_combinations_in_span(
    A: Dictionary, keys: Array, is_in_span: Array, correlations: Array
) -> Array:
    """Return coefficients of one or two other columns that combine to a vector in the span."""
    order = np.argsort(keys)[np.count_nonzero(keys == 0) :]
    boundaries = np.flatnonzero(np.diff(keys[order]) > _get_tolerance(A) * keys[order[1:]]) + 1
    groups = sorted(np.split(order, boundaries), key=len, reverse=True)
    pairs = (pair for group in groups for pair in combinations(group, 2))
    singles = np.flatnonzero(is_in_span)[:MAX_NULL_VECTORS]
    first, second = np.array(list(islice(pairs, MAX_NULL_VECTORS)), int).reshape(-1, 2).T
    vectors = np.zeros((len(singles) + len(first), len(keys)), A.dtype)
    vectors[np.arange(len(vectors)), np.append(singles, first)] = 1
    ratios = correlations[first] / correlations[second]
    vectors[np.arange(len(singles), len(vectors)), second] = -ratios.conj()
    return vectors


def _pivot_on_null_vectors(A: Dictionary, x: Array, vectors: Array) -> Iterator[Array]:
    """Complete each of `vectors` to a null vector, and add the multiple that zeroes most of x."""
    support = np.tile(x != 0, (len(vectors), 1))
    for null_vector in vectors - solve_least_squares(A, support, A.forward(vectors), 2)[0]:
        is_shared = (x != 0) & (np.abs(null_vector) > A.eps**0.33)
        if is_shared.any():
            steps = x[is_shared] / null_vector[is_shared]
            is_equal = np.abs(steps - steps[:, None]) <= _get_tolerance(A) * np.abs(steps)
            yield x - steps[is_equal.sum(1).argmax()] * null_vector


def _pursue_without_columns(problem: SparseProblem, x: Array) -> Array:
    """Express each set of coefficients of equal magnitude, and then all of x, by other columns."""
    A = problem.A
    support = x != 0
    magnitudes = np.abs(x) * A.inverse_scales
    differences = np.abs(magnitudes - magnitudes[support][:MAX_REPLACED_COLUMNS, None])
    tied_sets = np.unique(differences <= _get_tolerance(A) * magnitudes, axis=0) & support
    tied_sets = tied_sets[tied_sets.sum(1) > 1]
    single_columns = np.flatnonzero(support)[:MAX_PURSUITS, None] == np.arange(len(x))
    excluded = np.vstack([support, tied_sets, single_columns])[:MAX_PURSUITS]
    replaced = np.where(excluded.sum(1, keepdims=True) > 1, excluded, support)
    pursuit_problem = replace(
        problem.select_signals(np.zeros(len(excluded), int)), y=A.forward(x * replaced)
    )
    # A greedy pursuit may select a few wrong columns, whose coefficients end at zero.
    max_iter = min(min(int(support.sum()), MAX_REPLACED_COLUMNS) * 5 // 4 + 2, A.shape[0])
    ((replacements, _),) = deque(iterate_omp(pursuit_problem, max_iter, excluded=excluded), 1)
    return x * ~replaced + replacements


def _select_sparsest(problem: SparseProblem, x: Array, candidates: Array) -> Array:
    """Return the sparsest feasible candidate with another support, if it is as sparse as x."""
    tolerance = _get_tolerance(problem.A)
    candidates = problem.clip_negatives(candidates * (np.abs(candidates) > tolerance))
    sizes = np.count_nonzero(candidates, axis=1)
    is_valid = (
        (compute_norms(problem.residual(candidates)) <= np.maximum(tolerance, problem.precision))
        & ((candidates != 0) != (x != 0)).any(1)
        & (sizes <= np.count_nonzero(x))
    )
    return candidates[is_valid][sizes[is_valid].argmin()] if is_valid.any() else x
