"""A slice of the calibration benchmark, and problems that once misled a verdict."""

import warnings

import pytest

from altmin import UnreliableWarning
from altmin.experiments import PROBLEMS
from benchmarks.calibration import compute_planted_coverage, count_outcomes, solve_problem
from benchmarks.stress_problems import SOLVERS


def test_verdicts_and_error_estimates_hold():
    counts = count_outcomes(map(solve_problem, range(10 * len(SOLVERS))))
    assert counts["exact"] > 30
    assert counts["false"] == 0
    assert counts["recognised"] >= 0.95 * counts["recovered"]
    assert counts["close"] >= 0.8 * counts["noisy"] > 20


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(304, id="a column that is half outliers"),
        pytest.param(455, id="repeated measurements of a sparse signal"),
    ],
)
def test_a_recovery_is_recognised(number):
    outcome = solve_problem(number)
    assert (outcome.verdict, outcome.error < 1e-8) == ("exact", True)


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(180, id="a graph in fragments"),
        pytest.param(273, id="fewer distinct measurements than non-zeros"),
        pytest.param(484, id="too many gross errors"),
        pytest.param(486, id="outliers among too few entries"),
        pytest.param(4187, id="spare measurements that are all repeats"),
        pytest.param(736, id="gross errors and two spare measurements"),
    ],
)
def test_a_failure_is_unreliable(number):
    outcome = solve_problem(number)
    assert (outcome.verdict, outcome.error > 0.4) == ("unreliable", True)


def test_the_error_of_a_regression_with_uneven_outputs():
    outcome = solve_problem(565)
    assert 0.5 < outcome.estimate / outcome.error < 2


def test_lines_that_gaps_leave_open_count_as_error_in_nmf():
    outcome = solve_problem(599)
    assert min(outcome.estimate, outcome.error) > 0.2


def test_intervals_cover_nine_entries_in_ten():
    assert 0.85 < compute_planted_coverage((150, 100), 3, 4, 0.1, seed=0) < 0.95


def test_a_stuck_fit_is_not_credited_with_the_success_of_its_refit():
    problem = PROBLEMS["low_rank_phase_retrieval"]
    instance = problem.make(19, shape=(400, 200), rank=4, rng=158654492395319)
    with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
        result = problem.solve(instance)
    assert result.verdict == "unreliable" or problem.error(result.estimate, instance.truth) < 0.01


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(3510, id="a component that absorbs the outliers of a few columns"),
        pytest.param(8534, id="a gross error that no other measurement checks"),
    ],
)
def test_a_wrong_answer_is_not_exact(number):
    outcome = solve_problem(number)
    assert outcome.verdict != "exact" or outcome.error < 1e-8
