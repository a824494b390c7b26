from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from scipy.stats import binomtest

import altmin
from altmin import InputError
from altmin.experiments import PROBLEMS, Instance, Problem, convergence, phase_transition
from altmin.experiments.tables import compute_median_interval, compute_rate_interval
from benchmarks.backends.clusters import open_local_cluster

SPARSE = {"size": 40, "sparsity": [2, 3], "measurements": [3, 30], "methods": "omp", "trials": 3}
SENSING = {"shape": (10, 8), "rank": 1, "measurements": 70, "known": True, "trials": 3}


def make_linear_system(measurements, size, rng):
    rng = np.random.default_rng(rng)
    A, x = rng.standard_normal((measurements, size)), rng.standard_normal(size)
    return Instance((A, A @ x), x)


class LeastSquares:
    """A solver that counts its calls, and raises KeyboardInterrupt at call `interrupt`."""

    def __init__(self, interrupt=None):
        self.__qualname__, self.calls, self.interrupt = "LeastSquares", 0, interrupt

    def __call__(self, A, y):
        self.calls += 1
        if self.calls == self.interrupt:
            raise KeyboardInterrupt
        return np.linalg.lstsq(A, y)[0]


def drop_seconds(table):
    return {name: column.tolist() for name, column in table.items() if name != "seconds"}


def test_least_squares_transition_is_at_the_square_system():
    problem = Problem(LeastSquares(), make_linear_system)
    result = phase_transition(problem, measurements=np.arange(2, 7), size=range(3, 6), trials=4)
    table = result.table
    assert (table["successes"] == 4 * (table["measurements"] >= table["size"])).all()
    assert len(set(result.trials["seed"])) == 60
    assert pd.DataFrame(table).shape == pl.DataFrame(table).shape == (15, 10)
    heatmap = result.plot().axes[0].images[0].get_array()
    assert heatmap.tolist() == [[0, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]
    pyplot.close("all")


def test_threads_and_a_cluster_give_the_same_table(tmp_path):
    serial = phase_transition("sparse_recovery", workers=1, **SPARSE)
    assert serial.table.where(measurements=30)["rate"].tolist() == [1, 1]
    assert serial.table.where(measurements=3, sparsity=3)["rate"] == 0
    threaded = phase_transition("sparse_recovery", workers=3, **SPARSE)
    with open_local_cluster(1) as client:
        options = {"workers": client, "checkpoint": tmp_path / "trials.jsonl"}
        remote = phase_transition("sparse_recovery", **options, **SPARSE)
        custom = Problem(
            lambda A, y: np.linalg.solve(A, y), lambda rng: Instance(([[2]], [4]), [2])
        )
        assert phase_transition(custom, workers=client).table["rate"] == 1
    assert drop_seconds(serial.trials) == drop_seconds(threaded.trials)
    assert np.allclose(serial.trials["error"], remote.trials["error"])
    again = phase_transition("sparse_recovery", checkpoint=options["checkpoint"], **SPARSE)
    assert (again.trials["seconds"] == remote.trials["seconds"]).all()


def test_an_interrupted_sweep_resumes_and_grows(tmp_path):
    path = tmp_path / "trials.jsonl"
    sweep = partial(phase_transition, size=4, measurements=[3, 4], trials=5, workers=1)
    with pytest.raises(KeyboardInterrupt):
        sweep(Problem(LeastSquares(interrupt=8), make_linear_system), checkpoint=path)
    path.write_bytes(path.read_bytes()[:-9])
    solver = LeastSquares()
    problem = Problem(solver, make_linear_system)
    resumed = sweep(problem, checkpoint=path)
    assert solver.calls == 4
    sweep(problem, checkpoint=path, measurements=[2, 3, 4], trials=6)
    assert solver.calls == 4 + 8
    assert drop_seconds(resumed.trials) == drop_seconds(sweep(problem).trials)


def test_checkpoint_distinguishes_functions(tmp_path):
    def make_scaled_problem(factor):
        return Problem(lambda A, y: factor * np.linalg.solve(A, y), make_linear_system)

    sweep = partial(phase_transition, size=3, measurements=3, checkpoint=tmp_path / "t.jsonl")
    problems = (
        make_scaled_problem(1),
        make_scaled_problem(2),
        replace(make_scaled_problem(1), error=lambda estimate, truth: 0.5),
    )
    assert [sweep(problem).table["error"][0] for problem in problems] == pytest.approx([0, 1, 0.5])


def test_ctrl_c_inside_a_solver_is_not_counted_as_a_failure(tmp_path):
    def interrupting_method(problem, rank):
        yield next(altmin.methods(altmin.matrix_sensing)["svp"](problem, rank))
        raise KeyboardInterrupt

    path = tmp_path / "trials.jsonl"
    with pytest.raises(KeyboardInterrupt):
        phase_transition("matrix_sensing", methods=interrupting_method, checkpoint=path, **SENSING)
    assert len(path.read_text().splitlines()) == 1


def test_another_file_is_not_taken_for_a_checkpoint(tmp_path):
    (path := tmp_path / "notes.txt").write_text("a,b\n")
    with pytest.raises(InputError, match="not the checkpoint"):
        phase_transition("matrix_sensing", checkpoint=path, **SENSING)
    assert path.read_text() == "a,b\n"


def test_convergence_follows_the_true_error_of_every_method(tmp_path):
    stalled = partial(altmin.methods(altmin.matrix_sensing)["svp"], step=1e-9)
    methods = {"plain": "altmin", "stalled": stalled}
    result = convergence("matrix_sensing", methods=methods, errors=[1e-2, 1e-8], **SENSING)
    plain, stalled = (result.table.where(method=name) for name in methods)
    assert plain["reached"].tolist() == [3, 3]
    assert plain["steps"][0] < plain["steps"][1]
    assert ((plain["low"] <= plain["seconds"]) & (plain["seconds"] <= plain["high"])).all()
    assert np.isinf(stalled["seconds"]).all()
    problem, seed = PROBLEMS["matrix_sensing"], result.steps["seed"][0]
    instance = problem.make(70, shape=(10, 8), rank=1, rng=seed)
    direct = problem.solve(instance, known=True, method="altmin", truth=instance.truth)
    assert np.allclose(result.steps.where(method="plain", seed=seed)["error"], direct.history.error)
    figure = result.plot()
    figure.savefig(tmp_path / "convergence.png")
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == list(methods)
    pyplot.close(figure)


def test_plain_function_has_a_single_convergence_step():
    result = convergence(
        Problem(LeastSquares(), make_linear_system), size=3, measurements=[2, 3], trials=2
    )
    assert result.table.where(error=1e-8)["steps"].tolist() == [np.inf, 1]


def test_rejected_instance_counts_as_a_failure():
    result = phase_transition("sparse_recovery", **SPARSE | {"sparsity": 4, "known": True})
    assert result.table["rate"].tolist() == [0, 1]
    assert set(result.trials.where(measurements=3)["verdict"]) == {"refused"}


def test_shapes_and_types_can_be_axes_and_the_table_can_be_saved(tmp_path):
    grid = SENSING | {"shape": [(10, 8), (6, 6)], "dtype": [float, complex], "trials": 1}
    result = phase_transition("matrix_sensing", **grid)
    assert result.table.where(shape=(6, 6), dtype=complex)["rate"].tolist() == [1]
    result.table.save(tmp_path / "table.csv")
    assert pd.read_csv(tmp_path / "table.csv")["shape"].tolist() == ["10×8"] * 2 + ["6×6"] * 2


def test_intervals_have_nominal_coverage():
    for successes in (0, 3, 10):
        assert compute_rate_interval(successes, 10) == pytest.approx(
            binomtest(successes, 10).proportion_ci()
        )
    draws = np.random.default_rng(0).standard_normal((1000, 30))
    low, high = np.transpose([compute_median_interval(row) for row in draws])
    assert 0.94 < np.mean((low < 0) & (high > 0)) < 0.98


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparsity": 3}, "takes measurements, shape, rank"),
        ({"shape": [10, 8]}, "shape must be two sizes"),
        ({"measurements": []}, "no values"),
        ({"measurements": [10.5]}, "positive integer"),
        ({"methods": "altmim"}, "must be one of auto, altmin"),
        ({"methods": ["svp", "svp"]}, "distinct"),
        ({"options": {"tol": 5}}, "tol is relative"),
        ({"trials": 0}, "trials"),
        ({"error": 2}, "relative"),
        ({"rank": 9}, "too high"),
        ({"rng": None}, "integer"),
    ],
)
def test_invalid_input_raises(change, message):
    with pytest.raises(InputError, match=message):
        phase_transition("matrix_sensing", **SENSING | change)
