import json
import math

import numpy as np
import pytest
from scipy.special import ndtr, ndtri
from typer.testing import CliRunner

from altmin import InputError
from altmin.cli import app
from altmin.experiments import Instance, Problem, phase_transition, plan


def make_bernoulli_problem(rate):
    """A problem that succeeds with a known probability at each number of measurements."""

    def make(measurements, rng):
        return Instance((np.random.default_rng(rng).random() < rate(measurements),), True)

    return Problem(bool, make, lambda won, truth: float(not won))


def run_command(line, code=0):
    outcome = CliRunner().invoke(app, ["plan", *line.split()], catch_exceptions=False)
    assert outcome.exit_code == code, outcome.output
    return outcome.output


@pytest.mark.parametrize(
    ("threshold", "width", "guess"), [(1000, 0.01, 5000), (1000, 0.1, 200), (8.6, 0.04, 10)]
)
def test_plan_is_just_above_a_known_threshold(threshold, width, guess):
    problem = make_bernoulli_problem(
        lambda count: ndtr(math.log(count / threshold) / width + ndtri(0.9))
    )
    for seed in range(3):
        result = plan(problem, guess=guess, rng=seed, seconds=math.inf)
        assert result.settled
        assert threshold <= result.measurements <= 1.25 * math.ceil(threshold)


def test_workers_do_not_change_the_search():
    problem = make_bernoulli_problem(lambda count: ndtr((count - 100) / 5))
    first, second = (plan(problem, guess=80, workers=n, seconds=math.inf) for n in (1, 3))
    assert first.trials["measurements"].tolist() == second.trials["measurements"].tolist()


def test_infeasible_problem_has_no_measurement_count():
    result = plan(make_bernoulli_problem(lambda count: 0), guess=100, seconds=math.inf)
    assert (result.measurements, result.settled) == (None, True)
    assert "5,000 measurements, is not enough" in result.reason


def test_a_plan_for_noise_holds_in_fresh_trials():
    sizes = {"size": 40, "rank": 2, "noise": 0.1, "error": 0.03, "known": True, "workers": 1}
    count = plan("principal_subspace", **sizes, seconds=math.inf).measurements
    counts = [round(count / 1.6), count]
    rates = phase_transition("principal_subspace", measurements=counts, trials=20, **sizes)
    assert rates.table["rate"][0] < 0.8 <= rates.table["rate"][1]


def test_the_command_finds_that_regression_needs_a_sample_for_each_feature():
    line = "Reduced-Rank-Regression --shape 20x15 --rank 2 --seconds inf"
    answer = json.loads(run_command(f"{line} --json"))
    assert answer["limit"] == 20 <= answer["measurements"] <= 25
    assert answer["orders"][0]["measurements"] == 40
    assert len(answer["trials"]["success"]) >= 10
    assert f"Take {answer['measurements']} samples" in run_command(line)


def test_a_huge_problem_gets_its_theory_and_allocates_nothing():
    printed = run_command("matrix_sensing --shape 100000,100000 --rank 10", code=3)
    assert "Counting limit: 1,999,900 measurements" in printed
    assert "r⁴ d log d" in printed
    assert "Nothing was tried" in printed


def test_search_stops_at_the_deadline():
    result = plan("matrix_completion", shape=(50, 50), rank=2, seconds=1e-9)
    assert (result.measurements, result.settled) == (None, False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("completion --shape 9x9 --rank 1", "must be one of matrix_completion"),
        ("matrix_completion --rank 1", "'shape'"),
        ("matrix_completion --shape 9 --rank 1", "two sizes"),
        ("matrix_completion --shape 9x0 --rank 1", "positive integer"),
        ("matrix_completion --shape 9x9 --rank 10", "too high"),
        ("matrix_completion --shape 9x9 --rank 1 --noise nan", "noise must be finite"),
        ("matrix_completion --shape 9x9 --rank 1 --error 0", "leave it unset"),
        ("matrix_completion --shape 9x9 --rank 1 --method x", "method must be one of"),
        ("matrix_completion --shape 9x9 --rank 1 --min-count 10", "min_count"),
        ("sparse_recovery --size 9 --sparsity 10", "too high"),
        ("sparse_recovery --size 9 --sparsity 1 --rank 2", "'rank'"),
        ("correct_errors --size 9 --outliers 1", "fraction"),
        ("communities --size 9 --groups 1", "groups"),
    ],
)
def test_invalid_input_is_reported(line, message):
    assert message in run_command(line, code=1)


def test_custom_problem_requires_guess():
    with pytest.raises(InputError, match="guess"):
        plan(make_bernoulli_problem(lambda count: 1))
