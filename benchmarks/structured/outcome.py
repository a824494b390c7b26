"""Solve one instance, and classify its verdict against its true error."""

import math
import traceback
import warnings
from dataclasses import dataclass

import altmin

# A smaller true error is never overconfident.
NEGLIGIBLE_ERROR = 0.02
MAX_UNDERESTIMATE_FACTOR = 3
# A smaller true error is accurate, and must not be called unreliable.
ACCURATE_ERROR = 0.2
MAX_OVERESTIMATE_FACTOR = 4
EXACT_ERROR_DOUBLE = 1e-5
EXACT_ERROR_SINGLE = 1e-3

# "rejected" is an InputError, and "crashed" is any other exception.
FAILURE_LABELS = ("overconfident", "underconfident", "false exact", "rejected", "crashed")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    """The result's verdict, or "rejected" or "crashed" if the solver raised."""
    error: float | None = None
    error_estimate: float | None = None
    reason: str = ""
    error_resolution: float = 0.0
    is_single_precision: bool = False
    traceback_text: str = ""


def solve_problem(problem):
    """Return the `Outcome` of `problem`. A non-finite estimate has an infinite error."""
    with warnings.catch_warnings(action="ignore"):
        try:
            result = problem.solve()
        except altmin.InputError as error:
            return Outcome("rejected", reason=str(error))
        except Exception as error:
            return Outcome("crashed", reason=repr(error), traceback_text=traceback.format_exc())
        true_error = problem.compute_error(result.estimate)
    return Outcome(
        verdict=str(result.verdict),
        error=math.inf if math.isnan(true_error) else true_error,
        error_estimate=result.error_estimate,
        reason=result.reason,
        error_resolution=problem.error_resolution,
        is_single_precision=problem.is_single_precision,
    )


def classify_outcome(outcome):
    """Return the set of labels of `outcome`: any of `FAILURE_LABELS`, and "accurate".

    A missing or non-finite `error_estimate` claims no error, so it counts as 0. In the test for
    overestimation, the true error is raised to the limit for "exact" or to `error_resolution`,
    whichever is larger, because ratios of rounding errors are meaningless.
    """
    if outcome.error is None:
        return {outcome.verdict}
    error = outcome.error
    estimate = outcome.error_estimate
    if estimate is None or not math.isfinite(estimate):
        estimate = 0.0
    exact_error = EXACT_ERROR_SINGLE if outcome.is_single_precision else EXACT_ERROR_DOUBLE
    error_floor = max(exact_error, outcome.error_resolution)

    is_unreliable = outcome.verdict == "unreliable"
    is_accurate = error < ACCURATE_ERROR
    is_underestimated = error > max(NEGLIGIBLE_ERROR, MAX_UNDERESTIMATE_FACTOR * estimate)
    is_overestimated = estimate > MAX_OVERESTIMATE_FACTOR * max(error, error_floor)
    conditions = {
        "accurate": is_accurate,
        "overconfident": not is_unreliable and is_underestimated,
        "underconfident": is_accurate and (is_unreliable or is_overestimated),
        "false exact": outcome.verdict == "exact" and error > exact_error,
    }
    return {label for label, applies in conditions.items() if applies}
