"""The verdict on a sparse estimate.

An underdetermined system always has a solution, so a small residual is not sufficient. An estimate
is exact if its support is too small to fit by chance, and no other column can replace one in it.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared, compute_rms, draw_gaussian
from altmin.core.assessment import (
    Assessment,
    describe_excess_error,
    exceeds_error_limit,
    summarize_batch,
)
from altmin.core.driver import State
from altmin.core.result import Verdict
from altmin.solvers.sparse.alternative_supports import (
    find_alternative_solutions,
    find_sparsest_solutions,
    may_have_identities,
)
from altmin.solvers.sparse.coherence import measure_coherence
from altmin.solvers.sparse.dictionary import DenseDictionary, Dictionary
from altmin.solvers.sparse.error_model import (
    fill_missing_errors,
    is_exact_fit,
    summarize_least_squares,
)
from altmin.solvers.sparse.noise_model import diagnose_residual
from altmin.solvers.sparse.problem import SparseFit, SparseProblem, SparseState
from altmin.solvers.sparse.pursuit import fit_support, solve_least_squares

# If a larger fraction of the columns is zero, part of the signal is probably unobserved.
MAX_ZERO_COLUMN_FRACTION = 0.1
# From this correlation between columns, the reason names it as the likely cause of a large error.
MIN_NAMED_COHERENCE = 0.9

# Maps perturbations of the coefficients, one per row, to a mask of those that change the signal.
type SignalChangeTest = Callable[[Array], Array]


class RecoveryStatus(IntEnum):
    """The outcome for one signal, from the best to the worst."""

    EXACT = 0
    NOISY = 1
    AMBIGUOUS = 2
    UNOBSERVED = 3
    NOT_SPARSE = 4
    UNFINISHED = 5


class RecoveredSignals(NamedTuple):
    """The final estimates and the evidence on them, with one row for each signal."""

    x: Array
    support: Array
    is_ambiguous: Array
    noise_variance: Array
    relative_errors: Array
    """NaN where the error is unknown."""
    statuses: Array


def assess_block(
    problem: SparseProblem,
    state: SparseState,
    compare_with_default: bool,
    changes_signal: SignalChangeTest | None,
) -> RecoveredSignals:
    """Estimate the error of each signal in a block, and test its support for uniqueness.

    Parameters
    ----------
    problem, state
        The block, and the final state of its method.
    compare_with_default
        Estimate the error of an inexact result by comparison with the default method.
    changes_signal
        For a redundant basis, in which different coefficients can give the same signal.
    """
    A = problem.A
    m = A.shape[0]
    if isinstance(state.learned, SparseFit):
        fit = state.learned
    else:
        estimate = np.asarray(state.estimate, problem.y.dtype).reshape(len(problem.y), -1)
        fit = _summarize_estimate(problem, estimate, compare_with_default)
    is_default = isinstance(state.learned, SparseFit)
    fit, differences = _compare_exact_fits(problem, fit, is_default, changes_signal)
    signal_energy = problem.compute_synthesis_energy(fit.x)
    squared_error = fit.squared_error.copy()
    fits_exactly = fit.risk == 0

    # The uniqueness test is slow without a matrix, so it then runs only for exact fits.
    is_ambiguous = np.zeros(fit.x.shape, bool)
    is_sparse = np.count_nonzero(fit.support, axis=1) < m / 2
    if len(rows := np.flatnonzero(fits_exactly | (is_sparse & isinstance(A, DenseDictionary)))):
        is_ambiguous[rows], noise_gain = _find_dependent_columns(
            problem, fit.support[rows], changes_signal
        )
        # Nearly dependent columns and large gross errors amplify rounding errors.
        rounding_error = np.maximum(fit.residual_norms[rows], A.eps) ** 2 / m * noise_gain
        squared_error[rows] = np.where(fits_exactly[rows], rounding_error, squared_error[rows])
    is_accurate = squared_error <= signal_energy * (1e-4 if A.is_single_precision else 1e-7) ** 2
    is_zero = signal_energy == 0
    statuses = np.where(
        fits_exactly & (is_accurate | is_zero), RecoveryStatus.EXACT, RecoveryStatus.NOISY
    )
    if (has_alternative := is_ambiguous.any(1)).any():
        ambiguous_squares = abs_squared(fit.x[has_alternative]) * is_ambiguous[has_alternative]
        squared_error[has_alternative] += problem.compute_signal_energy(ambiguous_squares)
        statuses[has_alternative] = RecoveryStatus.AMBIGUOUS
    if len(rows := np.flatnonzero(differences.any(1))):
        # Either solution is equally likely to be the truth.
        squared_error[rows] += problem.compute_synthesis_energy(differences[rows]) / 2
        is_ambiguous[rows] |= differences[rows] != 0
        statuses[rows] = RecoveryStatus.AMBIGUOUS

    zero_fraction = A.is_zero_column[: problem.coefficient_count].mean()
    if zero_fraction > MAX_ZERO_COLUMN_FRACTION and (
        changes_signal is None or changes_signal(A.is_zero_column[None] * 1.0)[0]
    ):
        squared_error += signal_energy * zero_fraction / max(1 - zero_fraction, 1e-9)
        statuses[statuses <= RecoveryStatus.NOISY] = RecoveryStatus.UNOBSERVED

    with np.errstate(divide="ignore", invalid="ignore"):
        # For a posterior mean, E‖truth‖² = ‖x‖² + squared_error.
        truth_energy = signal_energy + squared_error * ~fits_exactly
        relative_errors = np.where(squared_error == 0, 0, np.sqrt(squared_error / truth_energy))
    relative_errors[is_zero & ~fits_exactly] = 1
    relative_errors[is_zero & fits_exactly] = 1 if zero_fraction == 1 else 0
    is_inaccurate = exceeds_error_limit(relative_errors)
    statuses[(statuses == RecoveryStatus.NOISY) & is_inaccurate] = RecoveryStatus.NOT_SPARSE
    is_unknown = ~np.isfinite(squared_error)
    statuses[is_unknown] = RecoveryStatus.UNFINISHED
    relative_errors[is_unknown] = np.nan
    noise_variance = np.where(
        np.isfinite(fit.noise_variance), fit.noise_variance, fit.residual_norms**2 / m
    )
    return RecoveredSignals(
        fit.x, fit.support, is_ambiguous, noise_variance, relative_errors, statuses
    )


def reassess_supports(
    problem: SparseProblem, signals: RecoveredSignals, rows: Array, support: Array
) -> RecoveredSignals:
    """Replace `rows` of `signals` by the assessed least-squares fits on `support`."""
    subproblem = problem.select_signals(rows)
    x = solve_least_squares(problem.A, support, subproblem.y, 3)[0]
    fit = summarize_least_squares(subproblem, x, subproblem.compute_residual_norms(x))
    state: SparseState = State(x, fit.residual_norms, learned=fill_missing_errors(subproblem, fit))
    arrays = [array.copy() for array in signals]
    for array, replacement in zip(
        arrays, assess_block(subproblem, state, False, None), strict=True
    ):
        array[rows] = replacement
    return RecoveredSignals(*arrays)


def _compare_exact_fits(
    problem: SparseProblem,
    fit: SparseFit,
    accepts_sparser: bool,
    changes_signal: SignalChangeTest | None,
) -> tuple[SparseFit, Array]:
    """Return the fit, and its difference from another exact solution that is as sparse, or 0.

    The differences have no columns if no search ran.
    """
    rows = np.flatnonzero((fit.risk == 0) & fit.support.any(1))
    if not (len(rows) and may_have_identities(problem)):
        return fit, fit.x[:, :0]
    differences = np.zeros_like(fit.x)
    subproblem = problem.select_signals(rows)
    x = fit.x[rows]
    if accepts_sparser:
        x, alternatives = find_sparsest_solutions(subproblem, x)
    else:
        alternatives = find_alternative_solutions(subproblem, x)
    if np.count_nonzero(x) < np.count_nonzero(fit.x[rows]):
        refit = summarize_least_squares(subproblem, *fit_support(subproblem, x != 0))
        fit = fit.replace_signals(rows[refit.risk == 0], refit.select_signals(refit.risk == 0))
    if len(rows := rows[has_alternative := (alternatives != x).any(1)]):
        changes = (alternatives - x)[has_alternative]
        changes *= np.abs(changes) > problem.A.eps**0.5
        differences[rows] = (
            changes * changes_signal(changes)[:, None] if changes_signal else changes
        )
    return fit, differences


def _summarize_estimate(problem: SparseProblem, x: Array, compare_with_default: bool) -> SparseFit:
    """Build the fit for a method that reports no statistics."""
    x = np.where(np.abs(x) > 0.01 * problem.precision[:, None], x, 0)
    support = x != 0
    residual_norms = problem.compute_residual_norms(x).astype(float)
    is_exact = is_exact_fit(problem, np.count_nonzero(support, axis=1), residual_norms)
    noise_variance = squared_error = risk = np.where(is_exact, 0, np.inf)
    if compare_with_default and not is_exact.all():
        default_fit = problem.get_default_fit()
        squared_distance = problem.compute_signal_energy(abs_squared(x - default_fit.x))
        noise_variance = np.where(is_exact, 0, default_fit.noise_variance)
        squared_error = np.where(is_exact, 0, default_fit.squared_error + squared_distance)
    return SparseFit(x, support, residual_norms, noise_variance, squared_error, risk)


def _find_dependent_columns(
    problem: SparseProblem, support: Array, changes_signal: SignalChangeTest | None
) -> tuple[Array, Array]:
    """Return a mask of the columns in a dependency with `support`, and the fit's noise gain.

    A column in the span of the support is orthogonal to the residual of a fit to noise. A null
    vector is the difference between random coefficients and the fit to their measurements. A
    low-precision test screens all signals, and only those that it flags get the precise test.
    """
    A = problem.A
    n = A.shape[1]
    rng = np.random.default_rng(problem.seed)
    screening_A = A.get_lowest_precision()
    is_ambiguous = np.zeros_like(support)
    is_in_span, noise_fit = _find_columns_in_span(screening_A, support, rng, 1, 1e-4)
    if len(rows := np.flatnonzero(is_in_span.any(1))):
        is_in_span[rows] &= _find_columns_in_span(screening_A, support[rows], rng, 1, 1e-4)[0]
    rhs = draw_gaussian(rng, (1, n), screening_A.dtype) * support
    is_well_conditioned = np.abs(screening_A.solve_normal_equations(support, rhs)).max(1) < 30
    noise_gain = problem.compute_signal_energy(abs_squared(noise_fit))
    if len(rows := np.flatnonzero(is_in_span.any(1) | ~is_well_conditioned)):
        support = support[rows]
        threshold = 30 * A.eps**0.66
        is_in_span, noise_fit = _find_columns_in_span(A, support, rng, 3, threshold)
        is_in_span &= _find_columns_in_span(A, support, rng, 3, threshold)[0]
        probe = draw_gaussian(rng, (1, n), A.dtype) * (support | is_in_span)
        null_vectors = probe - solve_least_squares(A, support, A.forward(probe), 3)[0]
        is_ambiguous[rows] = np.abs(null_vectors) > A.eps**0.33
        noise_gain[rows] = problem.compute_signal_energy(
            abs_squared(noise_fit * ~is_ambiguous[rows])
        )
        if changes_signal:
            is_ambiguous[rows] &= changes_signal(null_vectors * is_ambiguous[rows])[:, None]
    return is_ambiguous, noise_gain


def _find_columns_in_span(
    A: Dictionary, support: Array, rng: np.random.Generator, iteration_count: int, threshold: float
) -> tuple[Array, Array]:
    """Fit white noise on `support`. Return the columns orthogonal to the residual, and the fit."""
    noise = draw_gaussian(rng, (1, A.shape[0]), A.dtype)
    x, correlations = solve_least_squares(A, support, noise, iteration_count)
    return (np.abs(correlations) < threshold) & ~support & ~A.is_zero_column, x


def assess_recovery(
    problem: SparseProblem, signals: RecoveredSignals, noise_level: float
) -> Assessment[Array]:
    """Assess the result of `sparse_recovery`. Its `details` are the verdicts of the signals."""
    statuses = signals.statuses
    errors = signals.relative_errors
    is_unreliable = (statuses >= RecoveryStatus.NOT_SPARSE) | exceeds_error_limit(errors)
    severities = np.where(statuses == RecoveryStatus.EXACT, 0, 1 + is_unreliable)
    # Order by verdict, then by status, then by error.
    worst_index = int((10 * (severities == 2) + statuses + np.nan_to_num(errors) / 10).argmax())
    reason = _format_reason(problem, signals, worst_index)
    return assess_batch(severities, worst_index, reason, errors, noise_level)


def assess_batch(
    severities: Array,
    worst_index: int,
    worst_reason: str,
    relative_errors: Array,
    noise_level: float,
) -> Assessment[Array]:
    """Combine per-signal `severities`: 0 for exact, 1 for approximate and 2 for unreliable."""
    verdicts = np.array([str(verdict) for verdict in Verdict])[severities]
    verdict, reason = summarize_batch(verdicts, worst_index, worst_reason)
    error = compute_rms(relative_errors) if np.isfinite(relative_errors).all() else None
    return Assessment(verdict, reason, error, noise_level, details=verdicts)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _format_reason(problem: SparseProblem, signals: RecoveredSignals, index: int) -> str:
    m = problem.A.shape[0]
    n = problem.coefficient_count
    support_text = format_count(int(signals.support[index, :n].sum()), "non-zero")
    if problem.error_column_count:
        support_text += f" and {format_count(int(signals.support[index, n:].sum()), 'gross error')}"
    error_text = f"{100 * signals.relative_errors[index]:.2g}%".replace("1e+02", "100")
    zero_count = int(problem.A.is_zero_column.sum())
    match RecoveryStatus(signals.statuses[index]):
        case RecoveryStatus.EXACT:
            note = (
                f"; the coefficients of A's {format_count(zero_count, 'zero column')} are set to 0"
            )
            return (
                f"With {support_text}, the estimate reproduces all {m:,} measurements, and no "
                f"other solution is as sparse{note if zero_count else ''}."
            )
        case RecoveryStatus.NOISY:
            cause = _diagnose_signal(problem, signals, index)
            note = f"; {cause}" if cause else ""
            return f"With {support_text}, the estimated relative error is {error_text}{note}."
        case RecoveryStatus.AMBIGUOUS:
            columns = np.flatnonzero(signals.is_ambiguous[index])
            column_text = ", ".join(map(str, columns[:6])) + " and others" * (len(columns) > 6)
            return (
                f"The estimate is ambiguous: columns {column_text} are duplicates or linearly "
                "dependent, so the measurements do not determine the support."
            )
        case RecoveryStatus.UNOBSERVED:
            return (
                f"No measurement depends on {zero_count:,} of the {n:,} coefficients, so those are "
                "set to 0; use a measurement matrix that is incoherent with the basis."
            )
        case RecoveryStatus.NOT_SPARSE:
            return describe_excess_error(
                float(signals.relative_errors[index]), _suggest_remedy(problem, signals, index)
            )
        case RecoveryStatus.UNFINISHED:
            return "The run stopped before it found a sparse solution; increase max_iter."


def _diagnose_signal(problem: SparseProblem, signals: RecoveredSignals, index: int) -> str | None:
    fitted = problem.A.forward(signals.x[index : index + 1])[0]
    return diagnose_residual(fitted, problem.y[index] - fitted)


def _suggest_remedy(problem: SparseProblem, signals: RecoveredSignals, index: int) -> str:
    m = problem.A.shape[0]
    remedy = (
        f"the signal is not sparse enough for {m:,} measurements with this method, or the noise "
        "is too large; add measurements or change basis"
    )
    coherence = measure_coherence(problem, signals.x[[index]], signals.support[[index]]).maximum[0]
    if coherence > MIN_NAMED_COHERENCE:
        return (
            f"a column of the support has a correlation of {coherence:.3f} with another, so "
            "several supports may fit; use a coarser grid, or reduce the noise"
        )
    return remedy
