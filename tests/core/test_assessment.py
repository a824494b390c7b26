from types import SimpleNamespace

import numpy as np
import pytest

from altmin.core.assessment import (
    Assessment,
    BaselineCheck,
    build_result_fields,
    decide_verdict,
    exceeds_error_limit,
    summarize_batch,
)
from altmin.core.result import Result, Verdict

LIMIT_REASON = "The estimated relative error is 50%, and the limit is 50%: remedy."
MISSING_REASON = "The measurements support no estimate of the error: remedy."


@pytest.mark.parametrize(
    ("best_verdict", "passed", "error", "expected"),
    [
        (Verdict.EXACT, True, 1e-12, ("exact", "solver")),
        (Verdict.APPROXIMATE, True, 0.4, ("approximate", "solver")),
        (Verdict.APPROXIMATE, True, None, ("unreliable", MISSING_REASON)),
        (Verdict.APPROXIMATE, True, 0.5, ("unreliable", LIMIT_REASON)),
        (Verdict.EXACT, True, np.nan, ("unreliable", MISSING_REASON)),
        (Verdict.APPROXIMATE, False, 0.9, ("unreliable", "baseline")),
        (Verdict.UNRELIABLE, False, 0.9, ("unreliable", "solver")),
    ],
)
def test_the_first_failed_rule_gives_the_reason(best_verdict, passed, error, expected):
    baseline = BaselineCheck(passed, "baseline")
    assessment = Assessment(best_verdict, "solver", error, baseline=baseline, remedy="remedy")
    assert decide_verdict(assessment) == expected


def test_a_problem_without_a_truth_needs_no_error_estimate():
    assessment = Assessment(Verdict.APPROXIMATE, "solver", has_truth=False)
    assert decide_verdict(assessment) == ("approximate", "solver")


def test_the_error_limit_applies_to_each_element():
    assert exceeds_error_limit([0.1, 0.5, np.nan]).tolist() == [False, True, True]


def test_a_batch_reports_its_worst_signal():
    verdicts = np.array(["exact", "unreliable", "unreliable"])
    reason = "2 of 3 signals are unreliable; for signal 2, no fit."
    assert summarize_batch(verdicts, 2, "No fit.") == (Verdict.UNRELIABLE, reason)
    assert summarize_batch(verdicts[:1], 0, "It fits.") == (Verdict.EXACT, "It fits.")


def test_result_fields_hold_the_decided_verdict():
    run = SimpleNamespace(converged=True, interrupted=False, history=[0, 1])
    assessment = Assessment(Verdict.APPROXIMATE, "solver", 0.5, 0.2, remedy="remedy")
    result = Result(estimate=np.zeros(2), **build_result_fields(assessment, run, "svp"))
    assert (result.verdict, result.reason, result.method) == ("unreliable", LIMIT_REASON, "svp")
    assert (result.error_estimate, result.noise_level, result.iterations) == (0.5, 0.2, 2)


def test_attached_details_leave_the_original_unchanged():
    original = Assessment(Verdict.EXACT, "solver")
    assert (original.attach_details([3]).details, original.details) == ([3], None)
