"""The public function: validate, scale, solve, assess and build the result."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from altmin.backends.device_results import preserve_device
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, Seed
from altmin.core.assessment import Assessment, append_corrections, build_result_fields
from altmin.core.context import Method, SolveContext, StoppingRule, register_methods
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.result import Verdict, return_on_interrupt
from altmin.metrics import relative_error
from altmin.operators import Operator
from altmin.solvers.phase import reference_methods
from altmin.solvers.phase.assessment import assess_batch, assess_signals
from altmin.solvers.phase.corrections import Correction, correct_model
from altmin.solvers.phase.fit import BatchOutcome, PhaseFit
from altmin.solvers.phase.lifting import phaselift
from altmin.solvers.phase.multistart import BatchState, MultiStartSearch
from altmin.solvers.phase.problem import OneSignal, PhaseProblem
from altmin.solvers.phase.result import PhaseResult, align_signals, get_ambiguity
from altmin.solvers.phase.scaling import PhaseScaling, normalize_problem
from altmin.solvers.phase.validation import PhaseInputs, validate_inputs

METHODS: dict[str, Method] = {
    "altmin_phase": reference_methods.altmin_phase,
    "wirtinger_flow": reference_methods.wirtinger_flow,
    "truncated_wirtinger_flow": reference_methods.truncated_wirtinger_flow,
    "reshaped_wirtinger_flow": reference_methods.reshaped_wirtinger_flow,
    "phaselift": phaselift,
    "sparse_altmin_phase": reference_methods.sparse_altmin_phase,
    "copram": reference_methods.copram,
    "hybrid_input_output": reference_methods.hybrid_input_output,
}
SPARSE_METHODS = ("sparse_altmin_phase", "copram")
LABEL = "Retrieving phases"


@register_methods(METHODS)
@preserve_device("A", "y")
@return_on_interrupt
def phase_retrieval(
    A: Any,
    y: Any,
    sparsity: int | str | None = None,
    *,
    squared: bool = False,
    noise: str = "auto",
    basis: str | Array | Operator | None = None,
    support: Any = None,
    nonnegative: bool = False,
    real: bool | None = None,
    shape: tuple[int, ...] | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> PhaseResult:
    """Recover a signal x from the magnitudes ``y = abs(A @ x)``, up to a global sign or phase.

    Parameters
    ----------
    A
        An array, a sparse array or a linear operator, such as `operators.CodedDiffraction` or
        `operators.Fourier`.
    y
        The magnitudes. Leading axes index a batch of signals. NaN marks a missing measurement.
    sparsity
        The maximum number of non-zeros in x, or "auto" to estimate it. By default x is dense.
    squared
        y holds intensities, the squared magnitudes, which noise may have made negative.
    noise
        "poisson" declares that y holds photon counts, and implies squared. By default the noise
        model is estimated.
    basis
        The sparsifying basis: "dct", "fourier", "wavelet", a wavelet's name, or a matrix of atoms.
    support
        A mask that is true where x may be non-zero.
    nonnegative
        x is real and has no negative entry.
    real
        Whether x is real. By default it is if A is.
    shape
        The shape of x, where A acts on it flattened.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    PhaseResult
        The estimate, with a verdict, an error estimate and a noise level for each signal.

    Notes
    -----
    The default method minimises ``‖|A x| − y‖²`` by L-BFGS and Gauss-Newton from a spectral
    start. If that fails, it alternates vector approximate message passing and hybrid
    projection-reflection from new starts. Noisy intensities are refitted by maximum likelihood.
    If the residuals contradict `squared` or the default of `real`, or show saturation, dead
    pixels or an offset, the model is corrected, and `reason` reports the change.
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback)
    inputs = validate_inputs(
        A,
        y,
        sparsity,
        squared=squared,
        noise=noise,
        basis=basis,
        support=support,
        nonnegative=nonnegative,
        real=real,
        shape=shape,
        start=start,
        truth=truth,
    )
    inputs = replace(inputs, sparsity=_resolve_sparsity(inputs.sparsity, context.method_name))
    if inputs.truth is not None:
        context.set_truth(inputs.truth.reshape(inputs.shape))
    with context.open_executor() as executor:
        fit = _fit_model(inputs, None, context, executor)
        correction = _correct_fit(fit, context, executor)
        assessments = _assess_fit(correction, context)
    return _build_result(correction, assessments, context.method_name).warn_if_unreliable()


def _fit_model(
    inputs: PhaseInputs, start: Array | None, context: SolveContext, executor: ThreadExecutor
) -> PhaseFit:
    """Scale and solve. `start` has the unknowns in the user's units, and overrides the user's."""
    scaling, problem = normalize_problem(inputs, context, executor)
    if start is not None:
        problem = replace(problem, start=scaling.normalize_unknowns(start).astype(scaling.dtype))
    search = MultiStartSearch(problem)
    run = _solve_problem(search, context, scaling, len(inputs.batch_shape))
    return PhaseFit(
        inputs, scaling, search, run, np.vstack(run.state.estimate).astype(scaling.dtype)
    )


def _correct_fit(fit: PhaseFit, context: SolveContext, executor: ThreadExecutor) -> Correction:
    """Test the model of a finished search. The main fit is repeated under a corrected model."""
    if context.algorithm or not fit.search.is_finished:
        return Correction(fit)
    trial_context = context.derive_pilot()
    try:
        correction = correct_model(
            fit, partial(_fit_model, context=trial_context, executor=executor)
        )
    except KeyboardInterrupt:
        reason = "The run was interrupted while it tested the measurement model."
        run = replace(fit.run, interrupted=True)
        return Correction(replace(fit, run=run), failure_reason=reason)
    if correction.fit is fit:
        return correction
    final_fit = _fit_model(correction.fit.inputs, correction.fit.unknowns, context, executor)
    return replace(correction, fit=final_fit)


def _resolve_sparsity(sparsity: int | str | None, method_name: str) -> int | str | None:
    if method_name in SPARSE_METHODS:
        return sparsity or "auto"
    if sparsity and method_name in METHODS:
        raise InputError(
            f"method={method_name!r} does not support `sparsity`. Supported methods: 'auto', "
            f"{', '.join(map(repr, SPARSE_METHODS))}."
        )
    return sparsity


def _get_search_max_iter(context: SolveContext) -> int:
    """The search terminates by itself, after a number of iterations that grows with the batch."""
    return context.options.max_iter or sys.maxsize


def _solve_problem(
    search: MultiStartSearch, context: SolveContext, scaling: PhaseScaling, batch_ndim: int
) -> BatchOutcome:
    """Run `search`, or the selected method, for which `search` may estimate the sparsity."""
    problem = search.problem
    ambiguity = get_ambiguity(problem)
    max_iter = _get_search_max_iter(context)
    stopping: StoppingRule = {}
    if context.algorithm is None:
        states = iter(search)
        # Without an explicit `tol`, only the search decides when an estimate is confirmed.
        stopping = {"tol": context.options.tol or 0, "max_iter": max_iter}
    else:
        if problem.sparsity == "auto":
            context.run_pilot(
                iter(search), problem, scaling.dtype, label=LABEL, tol=0, max_iter=max_iter
            )
            problem.operator.call_counter.clear()
        sparsities = [int(np.count_nonzero(block.x)) for block in search.blocks]
        states = _iterate_each_signal(context.algorithm, problem, sparsities)
    return context.run_fit(
        states,
        problem,
        scaling.dtype,
        label=LABEL,
        to_user_units=lambda blocks: scaling.to_user_units(np.vstack(blocks)),
        compute_error=lambda x, truth: relative_error(
            align_signals(x, truth, batch_ndim, ambiguity), truth
        ),
        **stopping,
    )


def _iterate_each_signal(
    method: Method, problem: PhaseProblem, sparsities: list[int]
) -> Iterator[BatchState]:
    """Run `method` on all signals in lockstep. A finished signal keeps its last state."""
    running = {}
    states: dict[int, State[Array, None]] = {}
    for row in range(len(problem.data)):
        row_problem = problem
        if problem.sparsity == "auto":
            row_problem = replace(problem, sparsity=sparsities[row] or 1)
        signal = OneSignal(row_problem, row)
        running[row] = method(signal) if signal.y.any() else iter(())
        states[row] = State(np.zeros(signal.shape[1], signal.dtype), 0.0)
    for iteration in range(sys.maxsize):
        has_advanced = False
        for row, iterator in list(running.items()):
            if state := next(iterator, None):
                rms = np.linalg.norm(state.residual) / problem.data.valid_counts[row] ** 0.5
                states[row] = replace(state, residual=rms)
                has_advanced = True
            if not state or states[row].residual <= problem.tol:
                del running[row]
        if iteration and not has_advanced:
            return
        yield State(
            [state.estimate for state in states.values()],
            np.array([state.residual for state in states.values()]),
            stoppable=all(state.stoppable for state in states.values()),
        )


def _assess_fit(correction: Correction, context: SolveContext) -> list[Assessment[str]]:
    """Assess each signal. An unconfirmed estimate is compared with a search from it."""
    fit = correction.fit
    search = fit.search
    problem = search.problem
    run = fit.run
    is_reproduced = run.state.residual <= problem.precision and not problem.is_fourier
    x = None if search.is_finished and context.algorithm is None else fit.x
    if not (search.is_finished or is_reproduced or run.interrupted):
        search = MultiStartSearch(replace(problem, start=x))
        max_iter = _get_search_max_iter(context)
        context.run_refit(iter(search), problem, fit.x.dtype, label=LABEL, tol=0, max_iter=max_iter)
    model_errors = np.broadcast_to(correction.offset_errors, len(fit.x))
    assessments = assess_signals(search, x, run.interrupted or not run.converged, model_errors)
    if not (reason := correction.failure_reason):
        return assessments
    return [
        replace(assessment, best_verdict=Verdict.UNRELIABLE, reason=reason, error_estimate=np.nan)
        for assessment in assessments
    ]


def _build_result(
    correction: Correction, assessments: list[Assessment[str]], method_name: str
) -> PhaseResult:
    fit = correction.fit
    inputs = fit.inputs
    scaling = fit.scaling
    problem = fit.search.problem
    x = fit.x
    scales = scaling.magnitude_scales
    errors = np.array([assessment.error_estimate for assessment in assessments])
    noise_levels = np.array([assessment.noise_level for assessment in assessments])
    noise_levels = noise_levels * fit.units[:, 0]
    noise_models = Counter(assessment.details for assessment in assessments)
    weights = np.linalg.norm(x, axis=1) * scales / (scales.max() or 1)
    batch_assessment = assess_batch(assessments, weights, noise_levels)
    fields = build_result_fields(batch_assessment, fit.run, method_name)
    fields["reason"] = append_corrections(fields["reason"], correction.descriptions)
    return PhaseResult(
        estimate=scaling.to_user_units(x),
        verdicts=batch_assessment.details.reshape(inputs.batch_shape),
        error_estimates=errors.reshape(inputs.batch_shape),
        noise_levels=noise_levels.reshape(inputs.batch_shape),
        sparsity=int(np.count_nonzero(x, axis=1).max()) if problem.sparsity else None,
        noise_model=noise_models.most_common(1)[0][0],
        ambiguity=get_ambiguity(problem),
        **fields,
    )
