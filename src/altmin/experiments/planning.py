"""Estimate the required measurement count by a seeded Bayesian search."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from altmin.backends.threads import ThreadExecutor, create_executor
from altmin.core.context import Method
from altmin.core.driver import ProgressBar
from altmin.core.errors import InputError
from altmin.core.validation import check_count
from altmin.experiments.registry import Problem, check_settings, resolve_problem
from altmin.experiments.sweeps import EXACT_ERROR, build_trial_row, check_error
from altmin.experiments.tables import Table
from altmin.experiments.theory import THEORIES, Order, Theory
from altmin.experiments.threshold import ThresholdPosterior
from altmin.experiments.trials import Trial, check_accepted, derive_seed, run_trials

# The limit on the values in one instance, which bounds its memory.
MAX_INSTANCE_VALUES = 10**8
# The search stays within this factor of its initial count.
SEARCH_RANGE_FACTOR = 50
# Each round tries these posterior quantiles of the threshold, for any number of workers.
QUANTILES = (0.75, 0.55, 0.35, 0.12)
# The search ends at this confidence, once this many trials have used at least the selected count.
MIN_CONFIDENCE = 0.93
MIN_CONFIRMING_TRIALS = 10
MAX_TRIALS = 240
# Default target errors of the problems that have no exact recovery.
DEFAULT_ERRORS = {"communities": 0.01, "ranking": 0.1}


@dataclass(frozen=True, eq=False)
class Plan:
    """A recommended measurement count, with the trials and theory that support it."""

    measurements: int | None
    """The recommended count, or None if no tested count was sufficient."""
    unit: str
    reason: str
    """A summary of the trials, and the remedy if there is one."""
    settled: bool
    """True if the search finished before its time limit."""
    error: float
    """The relative error that counted as success."""
    limit: int
    """The degrees-of-freedom bound: no method succeeds with fewer measurements."""
    orders: tuple[Order, ...]
    """The published sample complexities."""
    trials: Table

    def summary(self) -> dict[str, Any]:
        """Return the plan as a dictionary for JSON output."""
        return vars(self) | {"orders": [order._asdict() for order in self.orders]}

    def __repr__(self) -> str:
        return f"<Plan {self.measurements} {self.unit}: {self.reason}>"


def plan(
    problem: str | Problem,
    *,
    error: float | None = None,
    method: str | Method = "auto",
    known: bool = False,
    options: Mapping[str, Any] | None = None,
    guess: int | None = None,
    seconds: float = 45,
    rng: int = 0,
    workers: Any = None,
    progress: bool | None = None,
    **settings: Any,
) -> Plan:
    """Find a near-minimal measurement count that succeeds in 9 of 10 trials.

    Parameters
    ----------
    problem
        A name in `PROBLEMS`, or a custom `Problem` whose `make` takes `measurements`.
    error
        The target relative error. By default it is the `noise` of a named problem, or else 1e-6.
    method
        The solver's `method` argument.
    guess
        The initial measurement count. It is required for a custom problem.
    seconds
        The time limit, after which the plan uses the trials that have finished.
    known, options, rng, workers, progress
        As in `phase_transition`.
    **settings
        The keywords of the problem's `make`, except `measurements`.

    Returns
    -------
    Plan
        The count, the lower bound, the published sample complexities and the trials.
    """
    resolved = resolve_problem(problem)
    if "measurements" in settings:
        raise InputError("plan selects measurements. To set the initial count, pass guess.")
    check_count("guess", guess)
    if not seconds > 0:
        raise InputError(f"seconds must be positive, not {seconds}.")
    all_settings = resolved.completed({"measurements": 1, **settings})
    noise = 0
    if isinstance(problem, str):
        check_settings(all_settings)
        noise = all_settings.get("noise", 0)
    if error is None:
        error = min(noise, 0.5) or DEFAULT_ERRORS.get(str(problem), EXACT_ERROR)
    check_error(error)
    if error < 1e-14:
        raise InputError(
            f"No solver reaches an error of {error:g}. For exact recovery, leave it unset."
        )
    if isinstance(problem, str):
        theory = THEORIES[problem](**all_settings, error=error)
    elif guess:
        theory = Theory("measurements", 1, guess, 1)
    else:
        raise InputError("A custom problem requires guess, the initial measurement count.")
    options = {
        "known": known,
        **(options or {}),
        **({} if method == "auto" else {"method": method}),
    }

    def make_trial(index: int, measurements: int, deadline: float) -> Trial:
        point = {"measurements": measurements, **settings}
        return Trial(resolved, point, derive_seed(rng, "plan", index), options, deadline=deadline)

    # Least squares has a relative error of noise × √(parameters / residual degrees of freedom).
    initial_count = guess or theory.initial_measurements + theory.limit * (noise / error) ** 2
    limit = math.ceil(min(theory.limit, theory.max_measurements))
    initial_count = min(initial_count, theory.max_measurements)
    build_plan = partial(Plan, unit=theory.unit, error=error, limit=limit, orders=theory.orders)
    max_affordable = (MAX_INSTANCE_VALUES - theory.fixed_values) / theory.values_per_measurement
    if max(initial_count, limit) > max_affordable:
        reason = (
            f"Nothing was tried: an instance with about {initial_count:,.0f} {theory.unit} would "
            f"hold over {MAX_INSTANCE_VALUES:,} numbers. Plan for smaller sizes or a larger "
            "error, and scale up."
        )
        return build_plan(measurements=None, reason=reason, settled=False, trials=Table())
    lower_bound = max(limit, math.ceil(initial_count / SEARCH_RANGE_FACTOR))
    largest = min(theory.max_measurements, max_affordable, SEARCH_RANGE_FACTOR * initial_count)
    upper_bound = max(math.floor(largest), lower_bound)
    threshold = ThresholdPosterior(lower_bound, initial_count, upper_bound)
    with create_executor(workers) as pool, ProgressBar("Planning", progress) as bar:
        rows, settled = _run_search(threshold, make_trial, error, seconds, pool, bar)
    selected_count, reason = _summarize_search(threshold, rows, settled, theory.unit)
    table = Table.from_rows(rows) if rows else Table()
    return build_plan(measurements=selected_count, reason=reason, settled=settled, trials=table)


def _run_search(
    threshold: ThresholdPosterior,
    make_trial: Callable[[int, int, float], Trial],
    error: float,
    seconds: float,
    pool: ThreadExecutor,
    bar: ProgressBar,
) -> tuple[list[dict[str, Any]], bool]:
    """Return the finished trials, and whether the search ended before the time limit."""
    deadline = time.time() + seconds
    rows: list[dict[str, Any]] = []
    while len(rows) < MAX_TRIALS and threshold.compute_infeasible_probability() < 0.99:
        selected_count, confidence = threshold.select_count()
        counts = [threshold.compute_quantile(level) for level in QUANTILES]
        if confidence >= MIN_CONFIDENCE:
            if sum(row["measurements"] >= selected_count for row in rows) >= MIN_CONFIRMING_TRIALS:
                break
            counts = [selected_count] * len(QUANTILES)
        bar.update(f"{len(rows)} trials, near {selected_count:,}")
        batch = [
            make_trial(len(rows) + offset, count, deadline) for offset, count in enumerate(counts)
        ]
        outcomes = run_trials(batch, pool)
        if not rows:
            check_accepted(outcomes)
        for count, trial, outcome in zip(counts, batch, outcomes, strict=True):
            if not math.isnan(outcome["error"]):
                rows.append(
                    {"measurements": count} | build_trial_row(outcome | {"seed": trial.seed}, error)
                )
                threshold.record(count, rows[-1]["success"])
        if time.time() > deadline:
            return rows, False
    return rows, True


def _summarize_search(
    threshold: ThresholdPosterior, rows: list[dict[str, Any]], settled: bool, unit: str
) -> tuple[int | None, str]:
    if not rows:
        return None, "No trial finished in time. Allow more seconds, or plan for smaller sizes."
    largest = max(row["measurements"] for row in rows)
    if threshold.compute_infeasible_probability() > 0.5 or not any(row["success"] for row in rows):
        errors = sorted(row["error"] for row in rows if row["measurements"] == largest)
        advice = "Allow a larger error." if settled else "Allow more seconds or a larger error."
        return None, (
            f"The largest count tried, {largest:,} {unit}, is not enough: its error is up to "
            f"{errors[-1]:.2g}. {advice}"
        )
    selected_count = threshold.select_count()[0]
    above = [row["success"] for row in rows if row["measurements"] >= selected_count]
    below = [row["success"] for row in rows if row["measurements"] < selected_count]
    clauses = [
        f"{sum(successes)} of {len(successes)} trials succeeded with {description}"
        for successes, description in ((above, "this many or more"), (below, "fewer"))
        if successes
    ]
    low = threshold.compute_quantile(0.05)
    high = threshold.compute_quantile(0.95)
    threshold_range = f"{low:,}" if low == high else f"{low:,} to {high:,}"
    reason = f"{', and '.join(clauses)}. The threshold for 90% success is about {threshold_range}."
    return selected_count, reason + (
        "" if settled else " Time ran out: increase seconds to narrow it."
    )
