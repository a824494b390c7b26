"""Phase transitions and convergence, over a grid of settings and methods."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

import altmin
from altmin.backends.threads import create_executor
from altmin.core.arrays import iter_slices
from altmin.core.context import Method, resolve_method
from altmin.core.driver import ProgressBar
from altmin.core.errors import InputError
from altmin.core.validation import check_count
from altmin.experiments import plots
from altmin.experiments.journal import Journal, Outcome
from altmin.experiments.registry import PROBLEMS, Problem, check_settings, resolve_problem
from altmin.experiments.tables import Table, compute_median_interval, compute_rate_interval
from altmin.experiments.trials import Trial, check_accepted, derive_seed, run_trials

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Methods = str | Method | Sequence[str | Method] | Mapping[str, str | Method]
# The relative error that counts as exact recovery.
EXACT_ERROR = 1e-6
DEFAULT_ERROR_LEVELS = tuple(10.0**-power for power in range(1, 11))


@dataclass(frozen=True, eq=False)
class Transition:
    """The success rate of each method at each point of a grid."""

    table: Table
    """For each method and point: successes, trials, rate, its 95% interval, and medians."""
    trials: Table
    """For each trial: seed, success, error, seconds and verdict."""
    axes: tuple[str, ...]
    """The settings that vary."""

    def plot(self) -> "Figure":
        """Plot curves over one setting, or a heatmap over two for each method."""
        return plots.plot_transition(self.table, self.axes)


@dataclass(frozen=True, eq=False)
class Convergence:
    """The true error of each method as a function of time."""

    table: Table
    """For each method, point and error: median seconds to reach it, their 95% interval, steps."""
    steps: Table
    """For each step of each trial: seed, step, seconds and error."""
    axes: tuple[str, ...]
    """The settings that vary."""

    def plot(self) -> "Figure":
        """Plot the error against time, with one panel per grid point."""
        return plots.plot_convergence(self.table, self.steps, self.axes)


def phase_transition(
    problem: str | Problem,
    *,
    methods: Methods = "auto",
    trials: int = 10,
    error: float = EXACT_ERROR,
    known: bool = False,
    options: Mapping[str, Any] | None = None,
    rng: int = 0,
    workers: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Transition:
    """Measure the success rate at every combination of the settings.

    Parameters
    ----------
    problem
        A name in `PROBLEMS`, or a custom `Problem`.
    methods
        The solver's `method` argument: one, a list, or a dictionary from labels to methods. All
        methods run on the same instances.
    trials
        The number of instances at each point.
    error
        A trial succeeds if its true error is at most this.
    known
        Whether the solver receives the true rank or sparsity.
    options
        Further keywords for the solver, such as `max_iter`.
    rng
        The seed from which the instances' seeds are derived.
    workers
        A number of threads, by default one per core, or a `distributed.Client`.
    checkpoint
        A file that stores finished trials, which are not run again.
    progress
        Whether to show a progress bar; by default on a terminal.
    **settings
        The keywords of the problem's `make`. A list, range or vector is an axis of the grid.

    Returns
    -------
    Transition
        The success rates with their 95% intervals, and the individual trials.
    """
    check_error(error)
    grid = _Grid(resolve_problem(problem), settings, methods, trials, known, options or {}, rng)
    cells = []
    rows = []
    for cell, runs in grid.run(False, workers, checkpoint, progress):
        errors, seconds = ([run[name] for run in runs] for name in ("error", "seconds"))
        successes = sum(true_error <= error for true_error in errors)
        low, high = compute_rate_interval(successes, trials)
        counts = {"successes": successes, "trials": trials, "rate": successes / trials}
        medians = {"error": np.median(errors), "seconds": np.median(seconds)}
        cells.append(cell | counts | {"low": low, "high": high} | medians)
        rows += [cell | build_trial_row(run, error) for run in runs]
    return Transition(Table.from_rows(cells), Table.from_rows(rows), grid.axes)


def convergence(
    problem: str | Problem,
    *,
    methods: Methods = "auto",
    trials: int = 7,
    errors: Sequence[float] = DEFAULT_ERROR_LEVELS,
    known: bool = False,
    options: Mapping[str, Any] | None = None,
    rng: int = 0,
    workers: Any = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> Convergence:
    """Record the true error of each method against the solver's elapsed time.

    Parameters
    ----------
    errors
        The error levels at which the table reports the time. It is infinite for a trial that never
        reaches the level.
    workers
        One by default, because concurrent trials distort each other's times.
    problem, methods, trials, known, options, rng, checkpoint, progress, **settings
        As in `phase_transition`.

    Returns
    -------
    Convergence
        The median time to each error level, and every step of every trial.
    """
    if np.ndim(errors) != 1 or not len(errors):
        raise InputError(f"errors must list one relative error or more, not {errors!r}.")
    for level in errors:
        check_error(level)
    grid = _Grid(resolve_problem(problem), settings, methods, trials, known, options or {}, rng)
    cells = []
    rows = []
    for cell, runs in grid.run(True, workers, checkpoint, progress):
        histories = [_get_error_history(run) for run in runs]
        for run, history in zip(runs, histories, strict=True):
            rows += [
                cell | {"seed": run["seed"], "step": step, "seconds": seconds, "error": true_error}
                for step, (seconds, true_error) in enumerate(history, 1)
            ]
        cells += [cell | _summarize_first_passages(histories, level) for level in errors]
    return Convergence(Table.from_rows(cells), Table.from_rows(rows), grid.axes)


def check_error(error: Any) -> None:
    if not (isinstance(error, int | float | np.number) and 0 <= error < 1):
        raise InputError(f"error is relative: it must be from 0 to below 1, not {error!r}.")


def build_trial_row(run: Outcome, error: float) -> dict[str, Any]:
    row = {name: run[name] for name in ("seed", "seconds", "verdict", "error")}
    return row | {"success": run["error"] <= error}


def _get_error_history(run: Outcome) -> list[tuple[float, float]]:
    """Return (seconds, error) for each step, or for the final estimate if no step is recorded."""
    times = run.get("times", [run["seconds"]])
    errors = run.get("errors", [run["error"]])
    return list(zip(times, errors, strict=False))


def _is_axis(value: Any) -> bool:
    return isinstance(value, list | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _summarize_first_passages(
    histories: list[list[tuple[float, float]]], level: float
) -> dict[str, Any]:
    """Summarise the step and the time at which each history first reaches `level`."""

    def find_first_passage(history: list[tuple[float, float]]) -> tuple[float, float]:
        below = ((step, time) for step, (time, error) in enumerate(history, 1) if error <= level)
        return next(below, (np.inf, np.inf))

    steps, seconds = zip(*map(find_first_passage, histories), strict=True)
    low, high = compute_median_interval(seconds)
    counts = {"error": level, "reached": int(np.isfinite(steps).sum()), "trials": len(histories)}
    times = {"seconds": np.median(seconds), "low": low, "high": high}
    return counts | times | {"steps": np.median(steps)}


@dataclass(frozen=True, eq=False)
class _Grid:
    """The trials of one experiment: every method at every combination of the settings."""

    problem: Problem
    settings: Mapping[str, Any]
    methods: Methods
    trials: int
    known: bool
    options: Mapping[str, Any]
    rng: int

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(name for name, value in self.settings.items() if _is_axis(value))

    def list_points(self) -> list[dict[str, Any]]:
        self.problem.completed(self.settings)
        values = [self.settings[axis] for axis in self.axes]
        grid_points = [
            dict(self.settings) | dict(zip(self.axes, combination, strict=True))
            for combination in product(*values)
        ]
        if not grid_points:
            raise InputError(f"One of {', '.join(self.axes)} has no values.")
        for point in grid_points if self.problem in PROBLEMS.values() else ():
            check_settings(point)
        return grid_points

    def resolve_methods(self) -> dict[str, str | Method]:
        solver = self.problem.solver
        requested = self.methods
        method_list = (
            [requested] if isinstance(requested, str) or callable(requested) else requested
        )
        method_list = list(
            method_list.values() if isinstance(method_list, Mapping) else method_list
        )
        registered = altmin.methods(getattr(altmin, solver)) if isinstance(solver, str) else {}
        # A custom solver has no registered methods, so any name is accepted.
        names = [
            m if isinstance(m, str) and not registered else resolve_method(m, registered)[0]
            for m in method_list
        ]
        methods_by_label = dict(
            zip(requested if isinstance(requested, Mapping) else names, method_list, strict=True)
        )
        if not method_list or len(methods_by_label) < len(method_list):
            raise InputError(
                "methods must be non-empty with distinct names. Pass a dictionary to label them."
            )
        return methods_by_label

    def run(
        self, record_history: bool, workers: Any, checkpoint: Any, progress: bool | None
    ) -> list[tuple[dict[str, Any], list[Outcome]]]:
        """Return each (method, point) cell with the outcomes of its trials."""
        check_count("trials", self.trials or 0)
        cells = []
        trials = []
        for point, (label, method) in product(self.list_points(), self.resolve_methods().items()):
            options = {"known": self.known, **self.options}
            options |= {} if method == "auto" else {"method": method}
            cells.append({"method": label} | {axis: point[axis] for axis in self.axes})
            seeds = (derive_seed(self.rng, point, trial) for trial in range(self.trials))
            trials += [Trial(self.problem, point, seed, options, record_history) for seed in seeds]
        journal = Journal(checkpoint) if checkpoint else None
        lock = threading.Lock()
        with create_executor(workers) as pool, ProgressBar("Experimenting", progress) as bar:

            def report_progress(status: str) -> None:
                with lock:
                    bar.update(status)

            outcomes = run_trials(trials, pool, journal, report_progress)
        runs = [
            {"seed": trial.seed} | outcome for trial, outcome in zip(trials, outcomes, strict=True)
        ]
        grouped = list(
            zip(cells, (runs[rows] for rows in iter_slices(len(runs), self.trials)), strict=True)
        )
        for label in self.resolve_methods():
            check_accepted(
                [run for cell, cell_runs in grouped if cell["method"] == label for run in cell_runs]
            )
        return grouped
