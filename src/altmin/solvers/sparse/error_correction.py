"""`correct_errors`: a dense signal from a tall system with sparse gross errors.

For ``y = A @ x + e`` and a parity-check matrix F with ``F @ A = 0``, the syndrome ``F @ y = F @ e``
measures only the sparse e (Candès and Tao, 2005). Sparse recovery finds the support of e, and least
squares on the other measurements gives x.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from altmin.core.arrays import (
    Array,
    Seed,
    abs_squared,
    compute_rms,
    get_float_info,
    get_working_dtype,
)
from altmin.core.assessment import (
    Assessment,
    build_result_fields,
    describe_excess_error,
    exceeds_error_limit,
)
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.result import get_working_precision, return_on_interrupt
from altmin.operators import Identity, Operator
from altmin.solvers.sparse import solver
from altmin.solvers.sparse.assessment import (
    RecoveredSignals,
    RecoveryStatus,
    assess_batch,
    format_count,
    reassess_supports,
)
from altmin.solvers.sparse.batching import solve_batch
from altmin.solvers.sparse.cascade import run_cascade
from altmin.solvers.sparse.noise_model import diagnose_residual
from altmin.solvers.sparse.outlier_search import (
    has_structured_rows,
    has_stuck_inliers,
    search_outliers,
)
from altmin.solvers.sparse.parity_check import (
    InlierFit,
    ParityCheck,
    compute_safe_norms,
    correct_noise_gain,
    estimate_relative_errors,
    fit_inliers,
)
from altmin.solvers.sparse.problem import SparseProblem
from altmin.solvers.sparse.result import CorrectionResult
from altmin.solvers.sparse.scaling import ReducedSystem, build_dictionary, normalize_rows
from altmin.solvers.sparse.validation import check_noise, validate_estimate, validate_system

METHODS = {
    name: solver.METHODS[name] for name in ("basis_pursuit", "basis_pursuit_denoising", "omp")
}
# The largest A that is converted to a dense matrix.
MAX_MATRIX_ENTRIES = 1 << 28
# With fewer residual degrees of freedom, the noise level of an inexact fit is unreliable.
MIN_RESIDUAL_DOF = 3
# Constant inliers can be stuck sensors only if this fraction of the measurements varies. A burst of
# errors on a zero signal is shorter, and may also fit the model.
MIN_WORKING_FRACTION = 1 / 3


@register_methods(METHODS)
@return_on_interrupt
def correct_errors(
    A: Any,
    y: Any,
    *,
    shape: tuple[int, ...] | None = None,
    real: bool = False,
    noise: float | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> CorrectionResult:
    """Recover a dense x from a tall ``y = A @ x + e``, where e has few non-zeros of any size.

    Parameters
    ----------
    A
        An array, a sparse array or a linear operator, with more rows than columns.
    y
        The m measurements, or (signals, m) for a batch. NaN marks a missing measurement.
    shape
        The shape of x, if `A` does not define it.
    real
        x is real, although the measurements are complex.
    noise
        The standard deviation of the small noise on every measurement. By default it is estimated
        from the data.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    CorrectionResult
        The signal, the gross `errors` and their mask `outliers`, with a verdict for each signal.

    References
    ----------
    Candès and Tao (2005), for decoding by sparse recovery from the syndrome.
    """
    # Validate.
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback)
    check_noise(noise)
    system = validate_system(A, y, shape)
    reduced = ReducedSystem.from_system(system, real)
    dtype = get_working_dtype(system.A.dtype, get_working_dtype(system.y.dtype))
    matrix = _validate_tall_matrix(reduced.A, dtype, real)
    start = validate_estimate(start, "start", system)
    context.set_truth(validate_estimate(truth, "truth", system))

    # Scale.
    parity_check = ParityCheck(matrix)
    measurements = reduced.y.astype(matrix.dtype)
    problem, syndrome_norms = _build_syndrome_problem(
        parity_check, measurements, reduced.scale_noise(noise), start, context
    )

    def unscale_errors(e: Array) -> Array:
        return (e * problem.y_norms[:, None] * problem.A.inverse_scales).astype(matrix.dtype)

    def decode_signal(e: Array) -> Array:
        x = parity_check.solve_least_squares(measurements - unscale_errors(e))
        return x.reshape(system.estimate_shape)

    # Solve.
    errors, run = solve_batch(problem, context, decode_signal)
    is_exact = errors.statuses == RecoveryStatus.EXACT
    fit = fit_inliers(parity_check, measurements, errors.support, is_exact, syndrome_norms)
    is_structured = not is_exact.all() and has_structured_rows(parity_check)
    alternative_errors = np.zeros(len(measurements))
    if context.algorithm is None and run.converged and not run.interrupted:
        is_doubtful = ~is_exact & (is_structured | (errors.statuses > RecoveryStatus.NOISY))
        errors, fit, alternative_errors = _revise_outliers(
            parity_check, measurements, problem, errors, fit, is_doubtful
        )
        is_exact = errors.statuses == RecoveryStatus.EXACT

    # Assess.
    uncorrected_norms = errors.relative_errors * compute_safe_norms(unscale_errors(errors.x))
    if is_structured:
        fit = correct_noise_gain(parity_check, measurements, fit, ~is_exact)
    relative_errors = estimate_relative_errors(
        parity_check, fit, is_exact, syndrome_norms, uncorrected_norms, alternative_errors
    )
    noise_level = compute_rms(fit.noise_std) * reduced.rows_per_measurement**0.5
    assessment = _assess_correction(
        parity_check, measurements, errors, fit, relative_errors, noise_level
    )

    # Build the result.
    residual = measurements - fit.x @ matrix.T
    gross_errors = reduced.restore_layout(residual * fit.is_outlier, np.shape(y))
    return CorrectionResult(
        estimate=fit.x.reshape(system.estimate_shape),
        errors=gross_errors,
        outliers=gross_errors != 0,
        verdicts=assessment.details.reshape(system.batch_shape),
        error_estimates=relative_errors.reshape(system.batch_shape),
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def _validate_tall_matrix(A: Operator, dtype: np.dtype[Any], real: bool) -> Array:
    m, n = A.shape
    if m <= n:
        raise InputError(
            f"correct_errors requires more measurements than unknowns, but there are {m:,} "
            f"measurements of {n:,}. For a sparse signal, use sparse_recovery with robust=True."
        )
    if m * n > MAX_MATRIX_ENTRIES:
        raise InputError(
            f"A has {m * n:,} entries, but correct_errors supports at most {MAX_MATRIX_ENTRIES:,}."
        )
    matrix = A.to_dense().astype(get_float_info(dtype).dtype if real else dtype, copy=False)
    if not np.isfinite(matrix).all():
        raise InputError("A holds NaN or infinity.")
    if not matrix.any():
        raise InputError("A is zero, so y does not depend on x.")
    return matrix


def _build_syndrome_problem(
    parity_check: ParityCheck,
    y: Array,
    noise_std: float | None,
    start: Array | None,
    context: SolveContext,
) -> tuple[SparseProblem, Array]:
    """Return the sparse problem ``F @ e = F @ y``, and the norms of the syndromes ``F @ y``."""
    matrix = parity_check.matrix
    m, n = matrix.shape
    syndromes = parity_check.forward(y)
    rounding_norms = max(30 * get_float_info(matrix.dtype).eps, 1e-12) * compute_safe_norms(y)
    syndromes[compute_safe_norms(syndromes) <= rounding_norms] = 0
    dictionary, _ = build_dictionary(parity_check, Identity(m), syndromes)
    unit_syndromes, y_norms = normalize_rows(syndromes, matrix.dtype)
    initial_errors = None
    if start is not None:
        # The initial errors are the residuals of `start` that exceed 5 times their median.
        start = start.reshape(-1, n)
        residual = y - (start if matrix.dtype.kind == "c" else start.real) @ matrix.T
        residual *= np.abs(residual) > 5 * np.median(np.abs(residual), axis=1, keepdims=True)
        initial_errors = residual * dictionary.scales / y_norms[:, None]
    problem = SparseProblem(
        A=dictionary,
        y=unit_syndromes,
        y_norms=y_norms,
        precision=np.clip(rounding_norms / y_norms, get_working_precision(matrix.dtype), 0.1),
        tol=context.options.get_tolerance(matrix.dtype),
        group_labels=np.zeros(m, np.intp),
        noise_std=noise_std,
        start=initial_errors,
        seed=int(context.rng.integers(1 << 62)),
        total_signal_count=len(y),
        default_method=partial(run_cascade, searches_supports=False),
    )
    return problem, compute_safe_norms(syndromes)


def _revise_outliers(
    parity_check: ParityCheck,
    y: Array,
    problem: SparseProblem,
    errors: RecoveredSignals,
    fit: InlierFit,
    is_doubtful: Array,
) -> tuple[RecoveredSignals, InlierFit, Array]:
    """Apply `search_outliers` to the doubtful signals, and return each `alternative_error`."""
    is_outlier = fit.is_outlier.copy()
    alternative_errors = np.zeros(len(y))
    for index in np.flatnonzero(is_doubtful):
        is_outlier[index], alternative_errors[index] = search_outliers(
            parity_check, y[index], is_outlier[index], np.random.default_rng(problem.seed)
        )
    for index in np.flatnonzero(is_outlier.mean(1) >= MIN_WORKING_FRACTION):
        if has_stuck_inliers(parity_check, y[index], is_outlier[index]):
            is_outlier[index] = ~is_outlier[index]
    if len(rows := np.flatnonzero((is_outlier != fit.is_outlier).any(1))):
        errors = reassess_supports(problem, errors, rows, is_outlier[rows])
        fit = parity_check.solve_without_outliers(y, is_outlier)
    return errors, fit, alternative_errors


def _assess_correction(
    parity_check: ParityCheck,
    y: Array,
    errors: RecoveredSignals,
    fit: InlierFit,
    relative_errors: Array,
    noise_level: float,
) -> Assessment[Array]:
    m, n = parity_check.matrix.shape
    nullity = n - parity_check.rank
    # An error in a measurement with leverage 1 does not change the syndrome.
    leverages = abs_squared(parity_check.range_basis).sum(1)
    unverified_count = int((leverages > 1 - 100 * get_float_info(parity_check.dtype).eps).sum())
    fits_exactly = errors.statuses == RecoveryStatus.EXACT
    is_ambiguous = np.asarray(errors.is_ambiguous.any(1))
    has_failed = (
        (errors.statuses == RecoveryStatus.UNFINISHED)
        | (fit.residual_dof < np.where(fits_exactly, 1, MIN_RESIDUAL_DOF))
        | (exceeds_error_limit(relative_errors) & (relative_errors > 0))
    )
    is_exact = fits_exactly & (relative_errors < 1e-4) & (not unverified_count)
    severities = np.where(has_failed | is_ambiguous | (nullity > 0), 2, 1 - is_exact)
    worst_index = int((severities + relative_errors / 10).argmax())
    outlier_count = int(fit.is_outlier[worst_index].sum())
    prefix = f"Excluding {format_count(outlier_count, 'gross error')}"
    if nullity:
        reason = f"The estimate is ambiguous: A has {nullity:,} dependent columns; remove them."
    elif is_ambiguous[worst_index]:
        reason = "The gross errors are ambiguous: another set of outliers fits equally well."
    elif has_failed[worst_index]:
        remedy = "there are too many gross errors or too much noise to correct; add measurements"
        error = float(relative_errors[worst_index])
        reason = describe_excess_error(error if exceeds_error_limit(error) else None, remedy)
    elif unverified_count:
        reason = (
            f"{prefix}, the measurements are consistent, but an error would be undetectable in "
            f"{unverified_count:,} of them."
        )
    elif is_exact[worst_index]:
        reason = f"{prefix}, the other {m - outlier_count:,} measurements are exactly consistent."
    else:
        is_inlier = ~fit.is_outlier[worst_index]
        fitted = parity_check.matrix[is_inlier] @ fit.x[worst_index]
        cause = diagnose_residual(fitted, y[worst_index, is_inlier] - fitted)
        reason = (
            f"{prefix}, the estimated relative error is {100 * relative_errors[worst_index]:.2g}%"
            f"{f'; {cause}' if cause else ''}."
        )
    return assess_batch(severities, worst_index, reason, relative_errors, noise_level)
