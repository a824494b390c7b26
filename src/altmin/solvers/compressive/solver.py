"""The public functions `compressive_pca` and `low_rank_phase_retrieval`."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from altmin.backends.device_results import preserve_device
from altmin.core.arrays import Seed
from altmin.core.assessment import build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.result import return_on_interrupt
from altmin.core.validation import check_rank, validate_low_rank_start
from altmin.operators.base import Shape
from altmin.solvers.compressive.assessment import assess_estimate, assess_zero_measurements
from altmin.solvers.compressive.fitting import fingerprint_inputs, run_method, run_zero_fit
from altmin.solvers.compressive.outlier_screening import screen_outliers
from altmin.solvers.compressive.reference_methods import altmin_lowrap, convex, sl_ecm
from altmin.solvers.compressive.reference_problem import ColumnwiseProblem
from altmin.solvers.compressive.result import CompressiveResult
from altmin.solvers.compressive.scaling import SignalScaling, normalize_signals
from altmin.solvers.lowrank_methods.altgdmin import altgdmin
from altmin.solvers.lowrank_methods.altmin import altmin

LINEAR_METHODS: dict[str, Method] = {
    "altmin": altmin,
    "altgdmin": altgdmin,
    "sl_ecm": sl_ecm,
    "convex": convex,
}
PHASELESS_METHODS: dict[str, Method] = {"altmin_lowrap": altmin_lowrap, "altgdmin": altgdmin}


@register_methods(LINEAR_METHODS)
@preserve_device("A")
@return_on_interrupt
def compressive_pca(
    A: Any,
    y: Any,
    rank: int | None = None,
    *,
    real: bool = False,
    robust: bool = False,
    shape: int | Shape | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    callback: Callable[[State[LowRank, Any]], object] | None = None,
    truth: Any = None,
) -> CompressiveResult:
    """Recover signals that share a subspace from ``y[k] = A[k] @ x[k]``.

    Parameters
    ----------
    A
        An array of shape (q, m, n), a list of matrices or operators, or a stack from
        `altmin.operators`. It is never copied. The workers of a cluster load their own blocks of
        a Dask array, a memory-mapped file or a `GaussianStack`.
    y
        An array of shape (q, m), or a list with a vector for each signal. Masked entries of a
        masked array are treated as missing.
    rank
        The dimension of the subspace. By default it is estimated from the data.
    real
        Whether the signals are real although their measurements are complex.
    robust
        Whether to detect corrupted measurements, exclude them, and list them in `outliers`.
    shape
        The shape of one signal, for operators on flattened images.
    method, tol, max_iter, start, rng, workers, checkpoint, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    CompressiveResult
        The q × n estimate with one signal per row, its basis, and per-signal diagnostics.

    Notes
    -----
    The default method models ``x[k] = U @ b[k]`` with b[k] ~ N(0, I), marginalises b, and
    minimises the negative log posterior of U by L-BFGS while annealing the noise variance.
    """
    context = SolveContext(
        LINEAR_METHODS,
        method,
        tol,
        max_iter,
        rng,
        workers,
        progress,
        callback,
        truth,
        checkpoint,
        allow_cluster=True,
    )
    return _recover_signals(A, y, rank, False, real, shape, start, context, robust)


@register_methods(PHASELESS_METHODS)
@preserve_device("A")
@return_on_interrupt
def low_rank_phase_retrieval(
    A: Any,
    y: Any,
    rank: int | None = None,
    *,
    real: bool = False,
    shape: int | Shape | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    callback: Callable[[State[LowRank, Any]], object] | None = None,
    truth: Any = None,
) -> CompressiveResult:
    """Recover signals that share a subspace from ``y[k] = abs(A[k] @ x[k])``.

    Parameters
    ----------
    A
        The operators, in any form that `compressive_pca` accepts.
    y
        The magnitudes: an array of shape (q, m), or a list with a vector for each signal. Masked
        entries of a masked array are treated as missing.
    rank
        The dimension of the subspace. By default it is estimated from the data.
    real
        Whether the signals are real although `A` is complex. A real `A` gives real signals.
    shape
        The shape of one signal, for operators on flattened images.
    method, tol, max_iter, start, rng, workers, checkpoint, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    CompressiveResult
        The q × n estimate with one signal per row, each up to its own sign or phase.
    """
    context = SolveContext(
        PHASELESS_METHODS,
        method,
        tol,
        max_iter,
        rng,
        workers,
        progress,
        callback,
        truth,
        checkpoint,
        allow_cluster=True,
    )
    return _recover_signals(A, y, rank, True, real, shape, start, context)


def _recover_signals(
    A: Any,
    y: Any,
    rank: int | None,
    phaseless: bool,
    real: bool,
    shape: int | Shape | None,
    start: Any,
    context: SolveContext,
    robust: bool = False,
) -> CompressiveResult:
    rng = context.rng
    initial_rng = context.copy_rng()
    is_default = context.algorithm is None
    with context.open_executor() as executor:
        # Validate and scale.
        y = executor.compute_array(y)
        scaling = normalize_signals(A, y, phaseless, real, shape, executor, rng)
        signals = scaling.signals
        matrix_shape = len(scaling.scales), signals.signal_size
        check_rank(rank, matrix_shape)
        start = validate_low_rank_start(start, matrix_shape, scaling.dtype)
        if start is not None:
            start = scaling.to_internal_units(start)
            start = start if start.norm() else None

        # Solve.
        if context.checkpoint_path:
            settings = {"rank": rank, "real": real, "robust": robust}
            context.open_checkpoint(fingerprint_inputs(scaling, start) | settings, rng=initial_rng)
        screening = None
        if robust:
            screening = screen_outliers(A, y, scaling, rank, real, shape, start, rng)
            scaling = screening.scaling
            start = screening.start if is_default else start
        is_zero = not scaling.signals.y.any()
        if is_zero:
            run, estimate = run_zero_fit(scaling, ColumnwiseProblem(signals, rng), context)
        else:
            run, estimate = run_method(scaling, rank, start, context)

        # Assess.
        if is_zero:
            assessment = assess_zero_measurements(scaling)
        else:
            is_optimum = is_default and run.converged
            assessment = assess_estimate(scaling, estimate, run, rank, is_optimum, rng)
        estimate = assessment.details.improved_estimate or estimate
        outliers = None
        if screening:
            outliers = screening.compute_outliers(scaling.to_user_units(estimate))

    # Build the result.
    _, singular_values, basis = estimate.svd()
    return CompressiveResult(
        estimate=_build_user_estimate(scaling, estimate, rank, rng),
        phaseless=phaseless,
        outliers=outliers,
        prior=basis * np.maximum(singular_values / matrix_shape[0] ** 0.5, 1e-15),
        undetermined=assessment.details.undetermined,
        weak_signals=assessment.details.weak_signals,
        signal_residuals=assessment.details.signal_residuals,
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def _build_user_estimate(
    scaling: SignalScaling, estimate: LowRank, rank: int | None, rng: np.random.Generator
) -> LowRank:
    """Return coefficients and an orthonormal basis in the user's units, padded to `rank`."""
    max_scale = scaling.scales.max() or 1.0
    basis = LowRank(estimate.left * (scaling.scales / max_scale)[:, None], estimate.right).svd()[2]
    if (padding_count := (rank or 0) - estimate.rank) > 0:
        random_columns = rng.standard_normal((len(basis), padding_count))
        basis = np.hstack(
            [basis, np.linalg.qr(np.hstack([basis, random_columns]))[0][:, -padding_count:]]
        )
    # Projection preserves the relative accuracy of weak signals, unlike the left singular vectors.
    return scaling.to_user_units(LowRank(estimate.left @ (estimate.right.T @ basis.conj()), basis))
