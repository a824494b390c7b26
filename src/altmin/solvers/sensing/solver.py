"""The public function `matrix_sensing`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from altmin.core.arrays import Seed, get_float_info
from altmin.core.assessment import build_result_fields, decide_verdict
from altmin.core.context import Method, SolveContext, needs_rank, register_methods
from altmin.core.driver import RunOutcome, State
from altmin.core.lowrank import LowRank
from altmin.core.result import Result, Verdict, get_working_precision, return_on_interrupt
from altmin.core.resume import make_resumable
from altmin.core.validation import check_rank, validate_low_rank_start
from altmin.io.storage.checkpoint import compute_approximate_fingerprint
from altmin.linalg.projections import project_onto_psd
from altmin.metrics import relative_error
from altmin.solvers.lowrank_methods.altmin import altmin, stagewise_altmin
from altmin.solvers.lowrank_methods.protocol import run_restartable
from altmin.solvers.lowrank_methods.svp import svp
from altmin.solvers.lowrank_methods.trace_norm import trace_norm
from altmin.solvers.sensing.assessment import assess_fit
from altmin.solvers.sensing.balancing import balance_measurements
from altmin.solvers.sensing.duplicates import find_copied_measurements
from altmin.solvers.sensing.gauss_newton import SensingFit, gauss_newton
from altmin.solvers.sensing.problem import MatrixSensingProblem
from altmin.solvers.sensing.scaling import SensingScaling, normalize_problem
from altmin.solvers.sensing.validation import (
    validate_sensing_measurements,
    validate_sensing_operator,
)

METHODS: dict[str, Method] = {
    "altmin": altmin,
    "stagewise_altmin": stagewise_altmin,
    "svp": svp,
    "trace_norm": trace_norm,
}
# Limits on the search for an exact fit of lower rank: the ranks tried, and the iterations for each.
MAX_LOWER_RANK_TRIALS = 3
MAX_LOWER_RANK_ITERATIONS = 40


@register_methods(METHODS)
@return_on_interrupt
def matrix_sensing(
    A: Any,
    y: Any,
    rank: int | None = None,
    *,
    shape: tuple[int, int] | None = None,
    psd: bool = False,
    real: bool = False,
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
) -> Result[LowRank]:
    """Recover a matrix X that is close to low rank from ``y[i] = sum(A[i] * X)``.

    Parameters
    ----------
    A
        An array of shape (m, rows, columns), a list of sparse matrices, `operators.RankOne`, or
        any array, sparse array or linear operator that acts on X flattened in C order. The
        workers of a cluster load their own blocks of a Dask array or a memory-mapped file.
    y
        The m measurements. NaN marks one that is missing.
    rank
        The maximum rank of the estimate. By default it is estimated from the data.
    shape
        The shape of X, if `A` acts on its flattened form.
    psd
        X is Hermitian and positive semi-definite, which halves its free parameters.
    real
        X is real, although the measurements are complex.
    method, tol, max_iter, start, rng, workers, checkpoint, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    Result
        The estimate of X as a `LowRank`, with its verdict, error estimate and noise level.

    Notes
    -----
    The default method takes Gauss-Newton steps on both factors of X, with a ridge penalty that
    is derived from the residual by optimal singular value shrinkage (Gavish and Donoho, 2017).
    """
    context = SolveContext(
        METHODS,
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
    with context.open_executor() as executor:
        # Validate.
        operator = validate_sensing_operator(A, shape, psd, executor)
        values, observed_mask = validate_sensing_measurements(executor.compute_array(y), operator)
        check_rank(rank, operator.in_shape)
        start = validate_low_rank_start(start, operator.in_shape)
        start = start and start.truncated(tol=1e-12)

        # Scale.
        scaling, problem = normalize_problem(
            operator,
            values,
            observed_mask,
            executor,
            context.rng,
            psd=psd,
            real=real,
            whiten=context.algorithm is None,
        )

        # Solve.
        if checkpoint:
            operator_fingerprint = compute_approximate_fingerprint(problem.probe_measurements)
            data = values, observed_mask, problem.shape, operator_fingerprint
            start_fingerprint = start and compute_approximate_fingerprint(
                start.left @ start.right.sum(0)
            )
            context.open_checkpoint(
                {"data": data, "rank": rank, "psd": psd, "real": real, "start": start_fingerprint}
            )
        copy_mask = find_copied_measurements(problem)
        if copy_mask.any():
            problem = problem.select_measurements(~copy_mask)
        problem, algorithm, max_rank = _prepare_method(problem, rank, context)
        if start is not None:
            internal_start = _project_onto_constraints(problem, scaling.to_internal_units(start))
            problem = replace(problem, start=internal_start)
        run = _run_method(problem, algorithm, max_rank, scaling, context)
        fit = _drop_negligible_components(problem, run)

        # Assess.
        refit_rank = max_rank if context.algorithm else fit.rank
        refit = (
            None if run.interrupted else partial(_refit_estimate, algorithm, refit_rank, context)
        )
        assessment = assess_fit(problem, fit, scaling, run, rank, refit)
        is_ambiguous = fit.is_exact(problem) and decide_verdict(assessment).verdict != Verdict.EXACT
        can_reduce_rank = is_ambiguous and not (context.algorithm or run.interrupted)
        if can_reduce_rank and (lower_rank_fit := _find_lower_rank_fit(problem, fit, context)):
            fit = lower_rank_fit
            assessment = assess_fit(problem, fit, scaling, run, rank, None)

    # Build the result.
    fields = build_result_fields(assessment, run, context.method_name)
    if copy_mask.any():
        fields["reason"] += f" Exact duplicates ({copy_mask.sum():,}) were counted once."
    return Result(estimate=scaling.to_user_units(fit.svd.matrix), **fields).warn_if_unreliable()


def _prepare_method(
    problem: MatrixSensingProblem, rank: int | None, context: SolveContext
) -> tuple[MatrixSensingProblem, Method, int | None]:
    """Return the problem, algorithm and rank to run. Only the default gets balanced weights."""
    algorithm = context.algorithm
    if algorithm and problem.norm:
        if rank is None and needs_rank(algorithm):
            rank = _select_rank(problem, context)
        return problem, algorithm, rank
    algorithm = partial(gauss_newton, tol=context.options.get_tolerance(problem.dtype))
    return balance_measurements(problem, rank, context), algorithm, rank


def _run_method(
    problem: MatrixSensingProblem,
    algorithm: Method,
    rank: int | None,
    scaling: SensingScaling,
    context: SolveContext,
) -> RunOutcome[LowRank, Any]:
    """Run `algorithm` as the main fit, resuming from the checkpoint if there is one."""
    if algorithm is context.algorithm:
        states = run_restartable(algorithm, problem, rank, context.options)
    else:
        states = make_resumable(partial(algorithm, problem, rank), context.rng, context.options)
    return context.run_fit(
        states,
        problem,
        problem.dtype,
        label="Sensing",
        to_user_units=scaling.to_user_units,
        compute_error=relative_error,
    )


def _project_onto_constraints(problem: MatrixSensingProblem, X: LowRank) -> LowRank:
    """Return the nearest matrix to `X` that is real or positive semi-definite, as required."""
    if X.dtype.kind == "c" and problem.dtype.kind != "c":
        X = LowRank(X.left.real, X.right.real) - LowRank(X.left.imag, X.right.imag)
    X = X.astype(problem.dtype)
    return project_onto_psd(X, X.rank) if problem.psd else X


def _select_rank(problem: MatrixSensingProblem, context: SolveContext) -> int:
    """Return the rank that a pilot fit of the default algorithm selects."""
    problem = balance_measurements(problem, None, context)
    run = context.run_pilot(
        gauss_newton(problem), problem, problem.dtype, label="Choosing the rank"
    )
    rank = _drop_negligible_components(problem, run).rank
    problem.call_counter.clear()
    return max(rank, 1)


def _refit_estimate(
    algorithm: Method, rank: int | None, context: SolveContext, problem: MatrixSensingProblem
) -> LowRank:
    # The user's start may depend on the held-out measurements.
    states = algorithm(replace(problem, start=None), rank)
    return context.run_refit(states, problem, problem.dtype).state.estimate


def _find_lower_rank_fit(
    problem: MatrixSensingProblem, fit: SensingFit, context: SolveContext
) -> SensingFit | None:
    """Return an exact fit of lower rank, trying the largest gaps in the singular values."""
    s = fit.svd.s
    for rank in np.argsort(s[1:] / s[:-1])[:MAX_LOWER_RANK_TRIALS] + 1:
        states = gauss_newton(replace(problem, start=fit.svd.matrix), int(rank))
        run = context.run_refit(
            states, problem, problem.dtype, tol=None, max_iter=MAX_LOWER_RANK_ITERATIONS
        )
        if (candidate := _drop_negligible_components(problem, run)).is_exact(problem):
            return _find_lower_rank_fit(problem, candidate, context) or candidate
    return None


def _drop_negligible_components(
    problem: MatrixSensingProblem, run: RunOutcome[LowRank, Any]
) -> SensingFit:
    """Return the fit of `run`, without components that are at the level of rounding error."""
    fit = SensingFit.from_estimate(problem, _project_onto_constraints(problem, run.state.estimate))
    precision = get_working_precision(problem.dtype)
    s = fit.svd.s
    relative_values = s / (s.max(initial=0) or 1)
    if fit.is_exact(problem):
        max_residual_norm = min(
            precision * problem.norm, 100 * fit.residual_norm + precision * problem.norm / 100
        )
        for threshold in (100 * precision, precision):
            if (
                truncated := fit.truncate_rank(problem, int((relative_values > threshold).sum()))
            ).residual_norm <= max_residual_norm:
                return truncated
    return fit.truncate_rank(
        problem, int((relative_values > get_float_info(problem.dtype).eps).sum())
    )
