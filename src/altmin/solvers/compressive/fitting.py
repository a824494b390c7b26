"""The main fit: running the default algorithm or a reference method under the driver."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from altmin.core.arrays import draw_gaussian
from altmin.core.context import SolveContext, needs_rank
from altmin.core.driver import RunOutcome, State
from altmin.core.lowrank import LowRank
from altmin.core.result import get_working_precision
from altmin.core.resume import ResumeTracker, make_resumable
from altmin.io.storage.checkpoint import compute_approximate_fingerprint
from altmin.metrics import relative_error, summed_phase_distance
from altmin.solvers.compressive.annealed_lbfgs import fit_with_annealing
from altmin.solvers.compressive.problem import SignalMeasurements
from altmin.solvers.compressive.reference_methods import convex, sl_ecm
from altmin.solvers.compressive.reference_problem import ColumnwiseProblem
from altmin.solvers.compressive.scaling import SignalScaling, divide_rows
from altmin.solvers.lowrank_methods.protocol import run_restartable


def fingerprint_inputs(scaling: SignalScaling, start: LowRank | None) -> dict[str, Any]:
    """Return the checkpoint settings that identify A, y and `start`. A takes one probing pass."""
    signals = scaling.signals
    passes = scaling.signals.passes.copy_with_zero_count()
    probe = draw_gaussian(np.random.default_rng(0), (signals.signal_size, 1))
    data = (
        compute_approximate_fingerprint(passes.project(probe)),
        compute_approximate_fingerprint(signals.y * scaling.measurement_rms[:, None]),
        scaling.gains > 0,
    )
    start_fingerprint = start is not None and compute_approximate_fingerprint(
        start.left @ start.right.sum(0)
    )
    return {"data": data, "problem": signals.phaseless, "start": start_fingerprint}


def run_zero_fit(
    scaling: SignalScaling, problem: ColumnwiseProblem, context: SolveContext
) -> tuple[RunOutcome[LowRank, Any], LowRank]:
    """Record the zero estimate as a run of one iteration, for measurements that are all zero."""
    signal_count, signal_size = problem.shape
    estimate = LowRank(np.zeros((signal_count, 1)), np.eye(signal_size, 1))
    state: State[LowRank, None] = State(scaling.to_user_units(estimate), 0.0)
    return context.run_fit(iter([state]), problem, scaling.dtype, label="Fitting"), estimate


def run_method(
    scaling: SignalScaling, rank: int | None, start: LowRank | None, context: SolveContext
) -> tuple[RunOutcome[LowRank, Any], LowRank]:
    """Run the selected method, and return its outcome and its estimate in internal units."""
    signals = scaling.signals
    algorithm = context.algorithm
    options = context.options
    rng = context.rng
    if algorithm is None:
        states = make_resumable(
            partial(_iterate_default_method, signals, rank, start, rng), rng, options
        )
        problem = ColumnwiseProblem(signals, rng)
        scales = np.ones(len(signals.y))
    else:
        common_signals, scales = scaling.to_common_units()
        initial_estimate = start and LowRank(start.left * scales[:, None], start.right)
        problem = ColumnwiseProblem(common_signals, rng, initial_estimate)
        if rank is None and needs_rank(algorithm):
            rank = initial_estimate.rank if initial_estimate else problem.estimate_rank()
        if getattr(algorithm, "func", algorithm) in (sl_ecm, convex):
            # These methods accept no start, so they resume by repeating their iterations.
            states = make_resumable(lambda _: algorithm(problem, rank), rng, options)
        else:
            states = run_restartable(algorithm, problem, rank, options)
    run = context.run_fit(
        states,
        problem,
        signals.passes.dtype,
        to_user_units=lambda estimate: scaling.to_user_units(divide_rows(estimate, scales)),
        compute_error=_compute_phase_error if signals.phaseless else relative_error,
        label="Recovering",
    )
    estimate = divide_rows(run.state.estimate, scales)
    if run.state.residual <= (precision := get_working_precision(signals.passes.dtype)):
        truncation_tol = min(30 * run.state.residual + precision / 1e3, precision)
        estimate = estimate.truncated(tol=truncation_tol)
    return run, estimate


def _iterate_default_method(
    signals: SignalMeasurements,
    rank: int | None,
    start: LowRank | None,
    rng: np.random.Generator,
    resume_tracker: ResumeTracker,
) -> Iterator[State[LowRank, None]]:
    energy = signals.energy * signals.counts.sum() / (signals.counts @ signals.energy)
    for fit in fit_with_annealing(signals, rank, rng, start, resume_tracker):
        squared_norms = fit.fits.squared_residual_norm / fit.weights**2
        # The residual norm in the user's units, bounded below so that weak signals still count.
        residual = max(squared_norms @ energy, squared_norms.sum() / 100) ** 0.5
        yield State(fit.estimate, residual, stoppable=False)


def _compute_phase_error(estimate: LowRank, truth: Any) -> float:
    return summed_phase_distance(estimate, truth) / (float(np.linalg.norm(truth)) or 1.0)
