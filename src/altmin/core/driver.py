"""The one loop that runs every algorithm: stopping, history, progress, callbacks and Ctrl-C."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Protocol, Self, cast

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import get_float_info
from altmin.core.errors import InputError
from altmin.core.interrupts import InterruptScope, get_interrupt_scope, raise_pending_signal
from altmin.core.records import NOT_STORED, Key, register_record
from altmin.core.result import History
from altmin.core.stall import is_improvement
from altmin.core.validation import check_count

if TYPE_CHECKING:
    from rich.progress import Progress

DEFAULT_MAX_ITER = 3000
# A run has converged once MAX_STALLED_ITERATIONS in a row fail to decrease its best loss by the
# fraction MIN_RELATIVE_IMPROVEMENT.
MAX_STALLED_ITERATIONS = 15
MIN_RELATIVE_IMPROVEMENT = 2e-4
# A relative residual this large, or NaN, ends the run at its best earlier state.
DIVERGENCE_RESIDUAL = 1e12
# Shorter runs show no progress bar by default.
PROGRESS_DELAY_SECONDS = 1.0


@register_record("iterate")
@dataclass(frozen=True, eq=False)
class State[Estimate, Learned]:
    """The value that an algorithm yields after each step. Its arrays must not change afterwards."""

    estimate: Annotated[Estimate, Key("estimate")]
    residual: Annotated[Any, Key("residual")]
    """The residual of the measurements, or its norm. A callback gets the relative norm."""
    stoppable: Annotated[bool, Key("is_stoppable")] = True
    """False while a lack of progress is no reason to stop, as on an annealing plateau."""
    loss: Annotated[float | None, Key("loss")] = None
    """The value that ranks the iterates, lowest first. By default the residual does."""
    learned: Annotated[Learned, Key("learned_parameters")] = field(default=cast("Learned", None))
    """Other estimated quantities, such as the noise variance and the priors."""
    iteration: Annotated[int, Key("iteration")] = 0
    """Counted by the driver, from 1."""
    resume: Annotated[Any, Key("resume_state")] = None
    """The data needed to resume after this state, or None if the algorithm cannot."""
    is_best: Annotated[bool, NOT_STORED] = False
    """True if this state supersedes all earlier ones, whatever its loss or residual."""


class DrivenProblem(Protocol):
    """The properties of a problem that the driver reads."""

    @property
    def norm(self) -> float: ...
    @property
    def call_count(self) -> int: ...


class CheckpointStore(Protocol):
    """Storage for a `RunState` and for the state of the random generator."""

    saved_state: Any

    def restore_rng(self) -> None: ...
    def is_due(self) -> bool: ...
    def save(self, run_state: "RunState") -> None: ...


@dataclass(frozen=True)
class DriverOptions:
    """The keywords, shared by all solvers, that control the driver."""

    tol: float | None = None
    max_iter: int | None = None
    progress: bool | None = None
    callback: Callable[[State], object] | None = None
    truth: Any = None
    store: CheckpointStore | None = None
    previous_history: History | None = None
    """The history of a finished run that this one continues."""

    def __post_init__(self) -> None:
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= self.tol < 1):
            raise InputError(f"tol is relative: it must be from 0 to below 1, not {self.tol!r}.")
        check_count("max_iter", self.max_iter)

    def restore_resume_state(self) -> Any:
        """Return `State.resume` from the checkpoint, or None if there is no checkpoint.

        This also restores the random generator, so call it after any set-up that draws from that.
        """
        if not (self.store and self.store.saved_state):
            return None
        self.store.restore_rng()
        return self.store.saved_state.last.resume

    def get_tolerance(self, dtype: DTypeLike) -> float:
        """Return `tol`, or by default a value just below the working precision of `dtype`."""
        if self.tol is not None:
            return self.tol
        return 1e-12 if get_float_info(dtype).bits == 64 else 2e-7


@dataclass(frozen=True, eq=False)
class RunOutcome[Estimate, Learned]:
    """The result of one run. `state.residual` is a relative norm."""

    state: State[Estimate, Learned]
    converged: bool
    interrupted: bool
    history: History


@register_record("run_state")
@dataclass(eq=False)
class RunState:
    """The progress of a run, which a checkpoint stores."""

    history_rows: Annotated[list[tuple[float, int, float, float]], Key("history")] = field(
        default_factory=list
    )
    """The history: seconds, calls, residual and error."""
    best: Annotated[State | None, Key("best_state")] = None
    last: Annotated[State | None, Key("last_state")] = None
    best_loss: Annotated[float, Key("best_loss")] = math.inf
    stall_reference_loss: Annotated[float, Key("stall_reference_loss")] = math.inf
    stall_reference_iteration: Annotated[int, Key("stall_reference_iteration")] = 0
    """The last iteration with a significant improvement in the loss."""
    converged: Annotated[bool, Key("converged")] = False

    def record(self, state: State, row: tuple[float, int, float, float], tol: float) -> None:
        """Append `row` to the history, and update the best state and the stopping rule."""
        loss = state.residual if state.loss is None else state.loss
        self.history_rows.append(row)
        self.last = state
        if state.is_best or loss <= self.best_loss or self.best is None or state.residual <= tol:
            self.best = replace(state, resume=None)
            self.best_loss = loss
        if (
            state.is_best
            or not state.stoppable
            or is_improvement(loss, self.stall_reference_loss, 1 / (1 + MIN_RELATIVE_IMPROVEMENT))
        ):
            self.stall_reference_loss = loss
            self.stall_reference_iteration = state.iteration
        self.converged = (
            state.residual <= tol
            or state.iteration - self.stall_reference_iteration >= MAX_STALLED_ITERATIONS
        )


def run_algorithm[Estimate, Learned](
    steps: Iterator[State[Estimate, Learned]],
    problem: DrivenProblem,
    options: DriverOptions,
    dtype: DTypeLike,
    *,
    to_user_units: Callable[[Any], Any] = lambda estimate: estimate,
    compute_error: Callable[[Any, Any], float] | None = None,
    label: str = "Fitting",
) -> RunOutcome[Estimate, Learned]:
    """Run an algorithm until it reaches `tol` or `max_iter`, stalls, ends or is interrupted.

    Parameters
    ----------
    steps
        The states of the algorithm.
    problem
        The source of the measurements' norm and of the call count.
    options
        The stopping rule, the callback, the truth and the checkpoint.
    dtype
        The working precision, which sets the default `tol`.
    to_user_units
        Converts an estimate for the callback and for `compute_error`.
    compute_error
        ``compute_error(estimate, truth)`` is the relative error in the history.
    label
        The text of the progress bar.

    Returns
    -------
    RunOutcome
        The last state if the algorithm ended or reached `tol`, and otherwise its best state. The
        history's times exclude the callback and `compute_error`. After an interrupt, each further
        run of the same solve stops at its first state.
    """
    tol = options.get_tolerance(dtype)
    max_iter = options.max_iter or DEFAULT_MAX_ITER
    store = options.store
    scope = get_interrupt_scope() or InterruptScope(returns_iterate=True)
    run_state: RunState = (store and store.saved_state) or RunState()
    rows = run_state.history_rows
    if (previous := options.previous_history) is not None:
        errors = np.full(len(previous), np.nan) if previous.error is None else previous.error
        rows += zip(previous.seconds, previous.calls, previous.residual, errors, strict=True)
    # A resumed run continues the clock and the call count of its checkpoint.
    elapsed_seconds, call_count = rows[-1][:2] if rows else (0.0, problem.call_count)
    start_time = time.perf_counter() - elapsed_seconds
    call_offset = call_count - problem.call_count
    if store and (run_state.converged or len(rows) >= max_iter):
        store.restore_rng()
    interrupted = False
    try:
        with ProgressBar(label, options.progress) as bar:
            while not run_state.converged and len(rows) < max_iter:
                raise_pending_signal()
                if scope.is_interrupted and run_state.best is not None:
                    interrupted = True
                    break
                state = next(steps, None)
                pause_time = time.perf_counter()
                if state is None:
                    run_state.best = run_state.last
                    run_state.converged = True
                    break
                residual = float(np.linalg.norm(state.residual)) / (problem.norm or 1.0)
                if not residual < DIVERGENCE_RESIDUAL:
                    break
                state = replace(state, residual=residual, iteration=len(rows) + 1)
                error = math.nan
                if options.truth is not None and compute_error:
                    error = compute_error(to_user_units(state.estimate), options.truth)
                row = (pause_time - start_time, problem.call_count + call_offset, residual, error)
                run_state.record(state, row, tol)
                is_last = state.iteration == max_iter
                if store and state.resume is not None and (store.is_due() or is_last):
                    store.save(run_state)
                if options.callback:
                    options.callback(replace(state, estimate=to_user_units(state.estimate)))
                bar.update(f"step {state.iteration}, residual {residual:.2e}")
                start_time += time.perf_counter() - pause_time
    except KeyboardInterrupt:
        if run_state.best is None or not scope.absorb_interrupt():
            raise
        interrupted = True
    scope.has_iterate = True
    scope.truncated_run_count += interrupted
    if run_state.best is None:
        raise InputError("The method yielded no state with a finite residual.")
    converged = run_state.converged and not interrupted
    if store and converged:
        store.save(replace(run_state, best=replace(run_state.best, resume=None), last=None))
    seconds, calls, residuals, errors = map(np.array, zip(*rows, strict=True))
    history = History(seconds, calls, residuals, None if options.truth is None else errors)
    return RunOutcome(run_state.best, converged, interrupted, history)


@dataclass(slots=True)
class CallCounter:
    """A mutable count that a problem shares with its copies, views and subproblems."""

    count: int = 0

    def add(self, count: int = 1) -> None:
        self.count += count

    def clear(self) -> None:
        self.count = 0


class ProgressBar:
    """A bar on standard error: at once if `show`, and by default after a delay on a terminal."""

    def __init__(self, label: str, show: bool | None) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._enabled = is_terminal if show is None else show
        self._start_time = time.monotonic() + (0 if show else PROGRESS_DELAY_SECONDS)
        self._label = label
        self._transient = not show
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, status: str) -> None:
        if self._enabled and time.monotonic() >= self._start_time:
            self._bar = self._bar or self._start()
            self._bar.update(self._bar.task_ids[0], status=status)

    def _start(self) -> "Progress":
        from rich import console, progress

        bar = progress.Progress(
            "{task.description}",
            progress.BarColumn(),
            "{task.fields[status]}",
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=self._transient,
            redirect_stdout=False,
        )
        bar.add_task(self._label, total=None, status="")
        bar.start()
        return bar
