"""The evidence on an answer, and the rules that turn it into a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from altmin.core.driver import RunOutcome
from altmin.core.result import History, Verdict

# The estimated relative error from which every solver's answer is unreliable. At this value the
# error has a quarter of the truth's energy, and an estimate that is low by 2× hides a total loss.
MAX_RELATIVE_ERROR = 0.5
DEFAULT_REMEDY = "use more measurements, or reduce the noise"


class BaselineCheck(NamedTuple):
    """The outcome of a comparison with a baseline, usually by `holdout.beats_baseline`."""

    passed: bool
    failure_reason: str


@dataclass(frozen=True, eq=False)
class Assessment[Details]:
    """What a solver has established about its answer, without the truth.

    A solver applies the checks that are specific to its problem, such as uniqueness, and reports
    the rest as evidence. Only `decide_verdict` gives the final verdict.

    Parameters
    ----------
    best_verdict
        The best verdict that the solver's own checks allow.
    reason
        One sentence that explains `best_verdict`.
    error_estimate
        The estimated relative error against the noise-free truth, or None if it is unknown.
    noise_level
        The estimated standard deviation of the noise, in the user's units.
    baseline
        The comparison with a baseline, if one was made.
    remedy
        A clause on the likely cause of a large error and on what would reduce it. The reason
        ends with it if `error_estimate` fails the limit.
    has_truth
        False if the problem defines no truth to measure an error against, as for implicit
        feedback. Only then can an answer without `error_estimate` be approximate.
    details
        By-products of the checks that the solver's result reports, such as undetermined rows.
    """

    best_verdict: Verdict
    reason: str
    error_estimate: float | None = None
    noise_level: float = math.nan
    baseline: BaselineCheck | None = field(default=None, kw_only=True)
    remedy: str = field(default=DEFAULT_REMEDY, kw_only=True)
    has_truth: bool = field(default=True, kw_only=True)
    details: Details = field(default=cast("Details", None), kw_only=True)

    def attach_details[Other](self, details: Other) -> "Assessment[Other]":
        """Return a copy that has these `details`."""
        return replace(cast("Assessment[Other]", self), details=details)


class Decision(NamedTuple):
    """A final verdict, and the sentence that explains it."""

    verdict: Verdict
    reason: str


class ResultFields(TypedDict):
    """The fields of every `Result`, apart from `estimate`."""

    verdict: Verdict
    reason: str
    error_estimate: float | None
    noise_level: float
    method: str
    converged: bool
    interrupted: bool
    history: History


def decide_verdict[Details](assessment: Assessment[Details]) -> Decision:
    """Apply the rules that all solvers share.

    Parameters
    ----------
    assessment
        The solver's evidence.

    Returns
    -------
    Decision
        Unreliable, with the first reason that applies, if the solver's own checks say so, if the
        answer does not beat its baseline, or if its error estimate is missing or fails the
        limit. Otherwise `best_verdict` and its reason.
    """
    if assessment.best_verdict is Verdict.UNRELIABLE:
        return Decision(Verdict.UNRELIABLE, assessment.reason)
    baseline = assessment.baseline
    if baseline is not None and not baseline.passed:
        return Decision(Verdict.UNRELIABLE, baseline.failure_reason)
    error = assessment.error_estimate
    if error is None:
        is_supported = assessment.best_verdict is Verdict.EXACT or not assessment.has_truth
    else:
        is_supported = not exceeds_error_limit(error)
    if not is_supported:
        return Decision(Verdict.UNRELIABLE, describe_excess_error(error, assessment.remedy))
    return Decision(assessment.best_verdict, assessment.reason)


def exceeds_error_limit(errors: ArrayLike) -> NDArray[np.bool_]:
    """Return True where an estimated relative error is `MAX_RELATIVE_ERROR` or more, or is NaN.

    Solvers of batches call this for all signals at once.
    """
    return ~np.less(errors, MAX_RELATIVE_ERROR)


def describe_excess_error(error: float | None, remedy: str = DEFAULT_REMEDY) -> str:
    """Return the reason for an `error` that fails the limit, or that could not be estimated."""
    if error is None or not math.isfinite(error):
        return f"The measurements support no estimate of the error: {remedy}."
    return (
        f"The estimated relative error is {error:.0%}, and the limit is "
        f"{MAX_RELATIVE_ERROR:.0%}: {remedy}."
    )


def describe_doubtful_exponent(squared: bool, residual_ratio: float) -> str:
    """Return the reason for measurements that fit better, but not decisively, as `not squared`."""
    return (
        f"With squared={not squared} the residual is {residual_ratio:.0%} of that with "
        f"squared={squared}, but neither model is confirmed. Check `squared`, and that the "
        "detector is linear."
    )


def append_corrections(reason: str, descriptions: Sequence[str]) -> str:
    """Add to `reason` a sentence on the changes to the declared model, if there are any."""
    if not descriptions:
        return reason
    return f"{reason} The residuals contradicted the model, so {', and '.join(descriptions)}."


def summarize_batch(verdicts: NDArray[np.str_], worst_index: int, worst_reason: str) -> Decision:
    """Combine the verdicts of a batch of signals.

    Parameters
    ----------
    verdicts
        The verdict of each signal.
    worst_index
        The index of the signal with the worst verdict.
    worst_reason
        The sentence that explains that signal's verdict.

    Returns
    -------
    Decision
        The worst verdict, with a reason that also counts the signals that share it.
    """
    verdict = Verdict(verdicts[worst_index])
    if len(verdicts) == 1:
        return Decision(verdict, worst_reason)
    count = np.count_nonzero(verdicts == verdict.value)
    clause = worst_reason[0].lower() + worst_reason[1:]
    return Decision(
        verdict,
        f"{count:,} of {len(verdicts):,} signals are {verdict}; for signal {worst_index}, {clause}",
    )


def build_result_fields[Details, Estimate, Learned](
    assessment: Assessment[Details], run: RunOutcome[Estimate, Learned], method_name: str
) -> ResultFields:
    """Decide the verdict, and collect the fields that all results have.

    Parameters
    ----------
    assessment
        The evidence on the answer.
    run
        The main fit.
    method_name
        Usually `SolveContext.method_name`.

    Returns
    -------
    ResultFields
        Keywords for the constructor of any `Result`.
    """
    verdict, reason = decide_verdict(assessment)
    return ResultFields(
        verdict=verdict,
        reason=reason,
        error_estimate=assessment.error_estimate,
        noise_level=assessment.noise_level,
        method=method_name,
        converged=run.converged,
        interrupted=run.interrupted,
        history=run.history,
    )
