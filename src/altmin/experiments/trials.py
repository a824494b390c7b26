"""Seeded trials, which run on threads or on a cluster and are recorded in a journal."""

import hashlib
import inspect
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

from altmin.backends.cluster import ClusterExecutor
from altmin.backends.threads import ThreadExecutor
from altmin.core.driver import State
from altmin.core.errors import InputError, UnreliableWarning
from altmin.core.interrupts import raise_on_interrupt
from altmin.core.result import Result
from altmin.experiments.journal import Journal, Outcome, compute_code_fingerprint
from altmin.experiments.registry import Problem


class _DeadlineExceeded(Exception):
    """Raised by the callback to abort a solve."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One solve of one instance."""

    problem: Problem
    settings: Mapping[str, Any]
    seed: int
    options: Mapping[str, Any]
    """The keywords of `Problem.solve`."""
    record_history: bool = False
    """Whether to keep the time and the true error of every step."""
    deadline: float = np.inf
    """The `time.time` at which the trial is aborted, with an error of NaN."""

    def compute_key(self) -> str:
        problem = self.problem.solver, self.problem.make, self.problem.error
        return compute_code_fingerprint(
            (*problem, self.settings, self.seed, self.options, self.record_history)
        )

    @raise_on_interrupt()
    def run(self) -> Outcome:
        if time.time() > self.deadline:
            return {"error": np.nan}
        instance = self.problem.make(**self.settings, rng=self.seed)
        errors = []

        def record_step(state: State) -> None:
            if time.time() > self.deadline:
                raise _DeadlineExceeded
            if self.record_history:
                errors.append(float(self.problem.error(state.estimate, instance.truth)))

        options = dict(self.options)
        if isinstance(self.problem.solver, str):
            options = {"workers": 1, "progress": False, **options}
            options |= (
                {"callback": record_step} if self.record_history or self.deadline < np.inf else {}
            )
        elif (
            self.record_history and "callback" in inspect.signature(self.problem.solver).parameters
        ):
            options["callback"] = record_step
        start_time = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
                output = self.problem.solve(instance, **options)
        except _DeadlineExceeded:
            return {"error": np.nan}
        except InputError as input_error:
            # A solver may reject extreme grid points. They count as failures.
            return {
                "seconds": 0.0,
                "verdict": "refused",
                "error": np.inf,
                "refusal": str(input_error),
            }
        outcome: Outcome = {"seconds": time.perf_counter() - start_time, "verdict": ""}
        if isinstance(output, Result):
            outcome["verdict"] = str(output.verdict)
            if errors:
                outcome |= {"times": output.history.seconds.tolist(), "errors": errors}
            output = output.estimate
        error = float(self.problem.error(output, instance.truth))
        return outcome | {"error": np.inf if np.isnan(error) else error}


def check_accepted(outcomes: Sequence[Outcome]) -> None:
    """Raise the solver's `InputError` if it rejected every trial, as for invalid options."""
    if all("refusal" in outcome for outcome in outcomes):
        raise InputError(outcomes[0]["refusal"])


def derive_seed(rng: int, *coordinates: object) -> int:
    """Hash `rng` and `coordinates` to a seed, so that extending a grid keeps existing seeds."""
    if isinstance(rng, bool) or not isinstance(rng, Integral):
        raise InputError(f"rng must be an integer, so that trials can be repeated, not {rng!r}.")
    return int(
        hashlib.sha256(compute_code_fingerprint((rng, *coordinates)).encode()).hexdigest()[:12], 16
    )


def run_trials(
    trials: Sequence[Trial],
    pool: ThreadExecutor,
    journal: Journal | None = None,
    report_progress: Callable[[str], object] = lambda status: None,
) -> list[Outcome]:
    """Return the outcomes of `trials` in order. Those in `journal` are not run again."""
    keys = (
        [trial.compute_key() for trial in trials] if journal else list(map(str, range(len(trials))))
    )
    outcomes = dict(journal.outcomes) if journal else {}
    pending = {key: trial for key, trial in zip(keys, trials, strict=True) if key not in outcomes}
    finished = count(len(trials) - len(pending) + 1)

    def record_outcome(key: str, outcome: Outcome) -> None:
        outcomes[key] = outcome
        if journal:
            journal.add(key, outcome)
        report_progress(f"{next(finished):,} of {len(trials):,} trials")

    if isinstance(pool, ClusterExecutor):
        # Dask does not look inside a partial.
        remotes = {
            key: pool.submit_task(partial(Trial.run, trial)) for key, trial in pending.items()
        }
        try:
            for key, remote in remotes.items():
                record_outcome(key, pool.fetch_values([remote])[0])
        finally:
            pool.client.cancel([remote.future for remote in remotes.values()])
    else:
        _run_on_threads(pending, pool, record_outcome)
    return [outcomes[key] for key in keys]


def _run_on_threads(
    pending: Mapping[str, Trial],
    pool: ThreadExecutor,
    record_outcome: Callable[[str, Outcome], None],
) -> None:
    # Warning filters are global, so threads that overlap could restore each other's wrongly.
    with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
        pool.map(lambda key: record_outcome(key, pending[key].run()), list(pending))
