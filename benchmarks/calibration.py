"""Whether verdicts and error estimates can be trusted, over every solver."""

import os
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np

from altmin import UnreliableWarning, matrix_completion, synthetic
from altmin.experiments import PROBLEMS
from benchmarks import datasets
from benchmarks.harness import case, get_data_path, print_row
from benchmarks.stress_problems import SOLVERS, STOCHASTIC_SOLVERS, make_stress_problem

Z90 = 1.645


class Outcome(NamedTuple):
    number: int
    name: str
    verdict: str
    error: float
    estimate: float | None
    is_noisy: bool
    is_truncated: bool
    """Whether a loose `tol` or a low `max_iter` ended the run."""
    is_simpler: bool
    """Whether the answer has a lower rank or sparsity than the noise-free truth."""


def solve_problem(number):
    problem = make_stress_problem(number)
    with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
        result = problem.solve()
    name, options, settings = problem.name, problem.options, problem.settings
    error = PROBLEMS[name].error(result.estimate, problem.instance.truth)
    estimate, noisy = result.error_estimate, name in STOCHASTIC_SOLVERS or "noise" in settings
    if name == "communities" and estimate is not None:
        # A share of the nodes cannot be measured more finely than one node.
        error, estimate = (max(fraction, 1 / settings["size"]) for fraction in (error, estimate))
    complexity = result.estimate.rank if "rank" in settings else np.count_nonzero(result.estimate)
    is_simpler = not noisy and complexity < (settings.get("rank") or settings.get("sparsity") or 0)
    is_truncated = "tol" in options or ("max_iter" in options and not result.converged)
    return Outcome(
        number, name, str(result.verdict), error, estimate, noisy, is_truncated, is_simpler
    )


def count_outcomes(outcomes):
    counts = Counter()
    for outcome in outcomes:
        exact, is_accepted = outcome.verdict == "exact", outcome.verdict != "unreliable"
        recovered = outcome.error < 1e-6 and not (outcome.is_noisy or outcome.is_truncated)
        close = (
            outcome.estimate is not None
            and outcome.error / 2 <= outcome.estimate <= 2 * outcome.error
        )
        counts.update(
            problems=1,
            exact=exact,
            false=exact and outcome.error > 1e-4 and not outcome.is_simpler,
            excused=exact and outcome.error > 1e-4 and outcome.is_simpler,
            recovered=recovered,
            recognised=recovered and exact,
            noisy=outcome.is_noisy and is_accepted,
            close=outcome.is_noisy and is_accepted and close,
            lost=outcome.error > 0.9,
            flagged=outcome.error > 0.9 and not is_accepted,
        )
    return counts


def print_report(outcomes):
    def format_fraction(counts, numerator, denominator):
        return (
            f"{counts[numerator] / counts[denominator]:.1%} of {counts[denominator]}"
            if counts[denominator]
            else "-"
        )

    pairs = ("recognised", "recovered"), ("close", "noisy"), ("flagged", "lost")
    titles = "false exact", "called exact", "within 2×", "lost, flagged"
    print_row("", "".join(f"{title:>18}" for title in titles))
    for name in [*SOLVERS, "all"]:
        counts = count_outcomes(outcome for outcome in outcomes if name in (outcome.name, "all"))
        cells = (
            f"{counts['false']} of {counts['problems']}",
            *(format_fraction(counts, *p) for p in pairs),
        )
        print_row(name, "".join(f"{cell:>18}" for cell in cells))
    print_row("exact, but the truth is less simple", counts["excused"])
    print_row(
        "numbers of false ones",
        [outcome.number for outcome in outcomes if count_outcomes([outcome])["false"]],
    )


@case
def verdicts(count=None):
    """Verdicts against the true errors, on 10,000 small problems or as many as COUNT says."""
    print_report(
        [solve_problem(number) for number in range(count or int(os.environ.get("COUNT", 10_000)))]
    )


def compute_coverage(result, rows, cols, actual, observation=False):
    """The share of the `actual` values inside their 90% intervals."""
    errors = np.abs(result.estimate.at(rows, cols) - actual)
    return float(np.mean(errors <= Z90 * result.std(rows, cols, observation)))


def compute_planted_coverage(shape, rank, oversampling, noise, seed):
    settings = {"oversampling": oversampling, "noise": noise, "condition": 2, "rng": seed}
    observed, truth = synthetic.completion(shape, rank, **settings)
    rows, cols = np.nonzero(observed.toarray() == 0)
    return compute_coverage(matrix_completion(observed), rows, cols, truth.at(rows, cols))


@case
def intervals():
    """The coverage of 90% intervals for completed entries, with the rank not given."""
    for shape, rank in ((60, 40), 2), ((300, 200), 5):
        for oversampling, noise in (2.5, 0.05), (5, 0.3):
            coverages = [
                compute_planted_coverage(shape, rank, oversampling, noise, seed)
                for seed in range(5)
            ]
            name = f"{shape[0]} × {shape[1]}, {oversampling}×, noise {noise}"
            print_row(
                name, f"{np.mean(coverages):.1%}, from {min(coverages):.1%} to {max(coverages):.1%}"
            )
    train, test = datasets.load_movielens_u1(get_data_path(datasets.U1))
    predicted = matrix_completion(train).model.predict(test["user"], test["item"])
    inside = np.abs(predicted.value - test["rating"]) <= Z90 * predicted.observation_std
    print_row("MovieLens 100K, first fold", f"{inside.mean():.1%}")
