"""The keywords that all solvers share, their named methods, and the runs that they control."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from altmin.backends.threads import ThreadExecutor, create_executor
from altmin.core.arrays import Seed
from altmin.core.driver import (
    DEFAULT_MAX_ITER,
    DrivenProblem,
    DriverOptions,
    RunOutcome,
    State,
    run_algorithm,
)
from altmin.core.errors import InputError
from altmin.core.validation import check_choice

if TYPE_CHECKING:
    from distributed import Client

type Method = Callable[..., Iterator[State[Any, Any]]]

_METHODS_BY_SOLVER: dict[Callable[..., Any], Mapping[str, Method]] = {}


def register_methods[Solver: Callable[..., Any]](
    named_methods: Mapping[str, Method],
) -> Callable[[Solver], Solver]:
    """Return a decorator that records `named_methods` as a solver's choices of `method`."""

    def record(solver: Solver) -> Solver:
        _METHODS_BY_SOLVER[solver] = named_methods
        return solver

    return record


def methods(solver: Callable[..., Any]) -> dict[str, Method]:
    """List the published algorithms that a solver accepts as `method`.

    Parameters
    ----------
    solver
        A solver function, such as `altmin.matrix_completion`.

    Returns
    -------
    dict
        The generator function of each method, by name.
    """
    if solver not in _METHODS_BY_SOLVER:
        raise InputError(f"Expected a solver such as altmin.matrix_completion, not {solver!r}.")
    return dict(_METHODS_BY_SOLVER[solver])


def get_method_name(generator: object) -> str | None:
    """Return the `method` name under which a solver offers `generator`, or None if none does."""
    registered = (
        item for named_methods in _METHODS_BY_SOLVER.values() for item in named_methods.items()
    )
    return next((name for name, candidate in registered if candidate is generator), None)


def resolve_method(
    method: str | Method, named_methods: Mapping[str, Method]
) -> tuple[str, Method | None]:
    """Return the name of `method` and its generator function, which is None for "auto"."""
    if not callable(method):
        check_choice("method", method, ["auto", *named_methods])
        return method, named_methods.get(method)
    inner = method.func if isinstance(method, partial) else method
    matching_names = (name for name, generator in named_methods.items() if generator is inner)
    return next(matching_names, getattr(inner, "__name__", type(inner).__name__)), method


def needs_rank(method: Method) -> bool:
    """Return whether `method` requires a rank: it does unless its `rank` defaults to None."""
    rank = inspect.signature(method).parameters.get("rank")
    return rank is None or rank.default is not None


class StoppingRule(TypedDict, total=False):
    """Values that replace the context's `tol` and `max_iter` for one run."""

    tol: float | None
    max_iter: int | None


class SolveContext:
    """The shared keywords of one call of a solver, with its random generator and checkpoint.

    A solver makes three kinds of run, and only the first appears in the result's history:

    - `run_fit`, the main fit, with the callback, the truth and the checkpoint;
    - `run_pilot`, which comes before it and chooses a setting such as the rank;
    - `run_refit`, which comes after it and tests the answer, usually on held-out data.

    Parameters
    ----------
    methods
        The solver's named methods.
    method, tol, max_iter, rng, workers, progress, callback, truth, checkpoint
        The user's keywords; see docs/solvers.md.
    allow_cluster
        Whether `workers` may be a `distributed.Client`.

    Attributes
    ----------
    method_name
        The value of `Result.method`.
    algorithm
        The generator function of `method`, or None for the solver's default.
    options
        The driver's settings for the main fit.
    rng
        The one random generator of the solve. Derived contexts share it.
    """

    def __init__(
        self,
        methods: Mapping[str, Method],
        method: str | Method = "auto",
        tol: float | None = None,
        max_iter: int | None = None,
        rng: Seed = 0,
        workers: "int | Client | None" = None,
        progress: bool | None = None,
        callback: Callable[[State], object] | None = None,
        truth: object = None,
        checkpoint: str | os.PathLike[str] | None = None,
        *,
        allow_cluster: bool = False,
    ) -> None:
        self.method_name, self.algorithm = resolve_method(method, methods)
        self.options = DriverOptions(tol, max_iter, progress, callback, truth)
        self.rng = np.random.default_rng(rng)
        self.checkpoint_path = checkpoint
        self._method = method
        self._workers: Any = workers
        self._allow_cluster = allow_cluster
        self._is_pilot = False

    def open_executor(self) -> ThreadExecutor:
        """Return the executor for `workers`, to be used in a `with` statement."""
        return (
            create_executor(self._workers) if self._allow_cluster else ThreadExecutor(self._workers)
        )

    def set_truth(self, truth: object) -> None:
        """Replace `truth` with its validated form, or with the part that the next fit estimates."""
        self.options = replace(self.options, truth=truth)

    def copy_rng(self) -> np.random.Generator:
        """Return an independent copy of `rng` in its current state, for `open_checkpoint`."""
        return deepcopy(self.rng)

    def open_checkpoint(
        self,
        settings: Mapping[str, object],
        *,
        rng: np.random.Generator | None = None,
        live: Mapping[str, object] | None = None,
        exclude: Collection[str] = (),
    ) -> None:
        """Make the main fit resume from `checkpoint_path` and save to it, if that is set.

        Parameters
        ----------
        settings
            By name, what the answer depends on apart from `method`, `tol` and `rng`, which are
            added here. Stored files hold these names, so they must not change.
        rng
            The generator whose state identifies the fit: an earlier `copy_rng()`, or by default
            `rng` in its current state.
        live
            Objects that each run builds for itself, and that the file only refers to by name.
        exclude
            Shared settings that this solver's files do not record.

        Raises
        ------
        InputError
            If the file is damaged, or was written with other settings.
        """
        if not self.checkpoint_path:
            return
        from altmin.io.storage.checkpoint import Checkpoint

        shared = {"method": self._method, "tol": self.options.tol, "rng": rng or self.rng}
        recorded = {name: value for name, value in shared.items() if name not in exclude}
        store = Checkpoint(self.checkpoint_path, {**settings, **recorded}, self.rng, live or {})
        self.options = replace(self.options, store=store)

    def run_fit[Estimate, Learned](
        self,
        steps: Iterator[State[Estimate, Learned]],
        problem: DrivenProblem,
        dtype: DTypeLike,
        *,
        label: str,
        to_user_units: Callable[[Estimate], object] = lambda estimate: estimate,
        compute_error: Callable[[Any, Any], float] | None = None,
        **stopping: Unpack[StoppingRule],
    ) -> RunOutcome[Estimate, Learned]:
        """Run the main fit.

        Parameters
        ----------
        steps
            The states of the algorithm.
        problem
            The source of the measurements' norm and of the call count.
        dtype
            The working precision, which sets the default `tol`.
        label
            The text of the progress bar.
        to_user_units
            Converts an estimate to the user's units, for the callback and for `compute_error`.
        compute_error
            ``compute_error(estimate, truth)`` is the relative error in the history.
        tol, max_iter
            Replace the user's values.

        Returns
        -------
        RunOutcome
            The best state and the history, also after an interrupt.
        """
        options = replace(self.options, **stopping)
        run = run_algorithm(
            steps,
            problem,
            options,
            dtype,
            to_user_units=to_user_units,
            compute_error=compute_error,
            label=label,
        )
        if run.interrupted and self._is_pilot:
            raise KeyboardInterrupt
        return run

    def has_iterations_left[Estimate, Learned](self, run: RunOutcome[Estimate, Learned]) -> bool:
        """Return whether the main fit `run` took fewer than `max_iter` iterations."""
        return len(run.history) < (self.options.max_iter or DEFAULT_MAX_ITER)

    def continue_fit[Estimate, Learned](
        self,
        run: RunOutcome[Estimate, Learned],
        steps: Iterator[State[Estimate, Learned]],
        problem: DrivenProblem,
        dtype: DTypeLike,
        **keywords: Any,
    ) -> RunOutcome[Estimate, Learned]:
        """Continue the finished main fit `run` with other `steps`, which no checkpoint records.

        The history and the iteration count go on from `run`, which must have iterations left.
        `keywords` and the result are those of `run_fit`.
        """
        continued = self._derive(replace(self.options, store=None, previous_history=run.history))
        return continued.run_fit(steps, problem, dtype, **keywords)

    def run_pilot[Estimate, Learned](
        self,
        steps: Iterator[State[Estimate, Learned]],
        problem: DrivenProblem,
        dtype: DTypeLike,
        *,
        label: str,
        **stopping: Unpack[StoppingRule],
    ) -> RunOutcome[Estimate, Learned]:
        """Run a pilot fit, which takes only `progress` from the user's keywords.

        The parameters and the result are those of `run_fit`.

        Raises
        ------
        KeyboardInterrupt
            On an interrupt, since there is no answer to return yet.
        """
        return self.derive_pilot().run_fit(steps, problem, dtype, label=label, **stopping)

    def run_refit[Estimate, Learned](
        self,
        steps: Iterator[State[Estimate, Learned]],
        problem: DrivenProblem,
        dtype: DTypeLike,
        *,
        label: str = "Testing",
        **stopping: Unpack[StoppingRule],
    ) -> RunOutcome[Estimate, Learned]:
        """Run a refit, which takes `tol`, `max_iter` and `progress` from the user's keywords.

        The parameters and the result are those of `run_fit`.
        """
        return self.derive_refit().run_fit(steps, problem, dtype, label=label, **stopping)

    def derive_pilot(self) -> Self:
        """Return a context whose `run_fit` is a pilot fit, for code that serves all three kinds."""
        pilot = self._derive(DriverOptions(progress=self.options.progress))
        pilot._is_pilot = True
        return pilot

    def derive_refit(self) -> Self:
        """Return a context whose `run_fit` is a refit, for code that serves all three kinds."""
        options = self.options
        return self._derive(DriverOptions(options.tol, options.max_iter, options.progress))

    def _derive(self, options: DriverOptions) -> Self:
        derived = copy(self)
        derived.options = options
        derived.checkpoint_path = None
        return derived
