"""The structured benchmark's classification, error metrics and report."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import altmin
from benchmarks.structured.outcome import Outcome, classify_outcome, solve_problem
from benchmarks.structured.problem import Problem
from benchmarks.structured.runner import SOLVER_NAMES, run_benchmark, select_families

FAMILIES = select_families()


@pytest.mark.parametrize(
    ("outcome", "expected_labels"),
    [
        (Outcome("approximate", 0.5, 0.2), set()),
        (Outcome("approximate", 0.5, 0.1), {"overconfident"}),
        (Outcome("approximate", 0.5, None), {"overconfident"}),
        (Outcome("approximate", 0.5, math.nan), {"overconfident"}),
        (Outcome("approximate", 0.03, 0.001), {"accurate", "overconfident"}),
        (Outcome("approximate", 0.01, 0.001), {"accurate"}),
        (Outcome("unreliable", 0.5, 0.001), set()),
        (Outcome("unreliable", 0.1, 0.1), {"accurate", "underconfident"}),
        (Outcome("approximate", 0.1, 0.39), {"accurate"}),
        (Outcome("approximate", 0.1, 0.41), {"accurate", "underconfident"}),
        (Outcome("exact", 1e-15, 1e-10), {"accurate"}),
        (Outcome("approximate", 1e-15, 0.01), {"accurate", "underconfident"}),
        (Outcome("approximate", 0.0, 0.01, error_resolution=0.005), {"accurate"}),
        (Outcome("exact", 1e-4, 0.0), {"accurate", "false exact"}),
        (Outcome("exact", 1e-4, 0.0, is_single_precision=True), {"accurate"}),
        (Outcome("exact", 1.0, 0.0), {"overconfident", "false exact"}),
    ],
)
def test_classification(outcome, expected_labels):
    assert classify_outcome(outcome) == expected_labels


@pytest.mark.parametrize(
    ("exception", "expected_label"),
    [(altmin.InputError("invalid"), "rejected"), (ValueError("invalid"), "crashed")],
)
def test_exceptions_are_counted_separately(exception, expected_label):
    def raise_exception():
        raise exception

    outcome = solve_problem(Problem(raise_exception, np.ones(3)))
    assert classify_outcome(outcome) == {expected_label}


def test_report_lists_a_nan_estimate_that_is_called_exact(capsys):
    result = SimpleNamespace(
        estimate=np.full(3, np.nan), verdict="exact", error_estimate=0.0, reason="It fits."
    )
    run_benchmark({"solver.family": lambda seed: Problem(lambda: result, np.ones(3))}, [7])
    output = capsys.readouterr().out
    assert "seed 7, overconfident and false exact: verdict=exact, error=inf" in output
    assert "overconfident 100.0%, underconfident 0.0%, false exact 100.0%" in output


def test_every_solver_has_families():
    assert {name.partition(".")[0] for name in FAMILIES} == set(SOLVER_NAMES)


@pytest.mark.parametrize("name", FAMILIES)
def test_error_is_zero_at_the_truth_and_large_at_zero(name):
    problem = FAMILIES[name](0)
    assert problem.compute_error(problem.truth) < 1e-12
    assert problem.compute_error(np.zeros_like(problem.truth)) > 0.1


@pytest.mark.parametrize(
    ("name", "transform_truth"),
    [
        ("phase.spectrogram", lambda truth: 1j * truth),
        ("phase.complex_signal_real_patterns", np.conj),
        ("phase.beamstop", np.flip),
        ("low_rank_phase.photobleaching", lambda truth: np.vstack([-truth[:1], truth[1:]])),
        ("ranking.ladder", lambda truth: truth + 5),
        ("communities.unequal_groups", lambda truth: 3 - truth),
        ("mri.parallel_imaging", np.abs),
        ("ptychography.short_exposure", lambda truth: 1j * np.roll(truth, 1, axis=0)),
    ],
)
def test_error_ignores_the_documented_ambiguity(name, transform_truth):
    problem = FAMILIES[name](0)
    assert problem.compute_error(transform_truth(problem.truth)) < 1e-4
