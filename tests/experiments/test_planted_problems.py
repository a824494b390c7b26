import numpy as np
import pytest

from altmin.cli.plan import PROBLEM_HELP as HELP
from altmin.cli.solver_signatures import list_problem_names
from altmin.experiments import PROBLEMS
from altmin.experiments.theory import THEORIES


def test_every_solver_has_a_problem_a_theory_and_a_help_entry():
    assert {problem.solver for problem in PROBLEMS.values()} >= set(list_problem_names())
    assert set(THEORIES) == set(PROBLEMS)
    assert [name for name in PROBLEMS if name not in HELP] == []


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_example_is_solved_and_another_truth_has_large_error(name, known):
    problem = PROBLEMS[name]
    instance, other = (problem.make(**problem.example, rng=seed) for seed in (1, 2))
    estimate = problem.solve(instance, known=known).estimate
    assert problem.error(estimate, instance.truth) < (0.25 if name == "ranking" else 1e-8)
    assert problem.error(estimate, other.truth) > 0.35
    theory = THEORIES[name](**problem.completed(problem.example), error=0.1)
    assert theory.limit <= problem.example["measurements"] <= theory.max_measurements


@pytest.mark.parametrize(
    ("name", "count_measurements"),
    [
        ("matrix_completion", lambda observed: observed.nnz),
        ("compressive_pca", lambda A, y: y.shape[1]),
        ("matrix_sensing", lambda A, y: len(y)),
        ("rank_one_sensing", lambda A, y: len(y)),
        ("robust_pca", lambda X: np.isfinite(X).sum()),
        ("nmf", lambda X: np.isfinite(X).sum()),
        ("ranking", lambda winners, losers: len(winners)),
    ],
)
def test_an_instance_has_the_measurements_that_were_asked_for(name, count_measurements):
    problem = PROBLEMS[name]
    assert (
        count_measurements(*problem.make(**problem.example | {"measurements": 137}).arguments)
        == 137
    )


def test_a_graph_has_its_edges_on_average():
    (adjacency,) = PROBLEMS["communities"].make(5000, size=301, groups=3).arguments
    assert adjacency.nnz / 2 == pytest.approx(5000, rel=0.05)
