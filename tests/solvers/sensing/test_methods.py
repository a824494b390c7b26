from functools import partial

import numpy as np
import pytest
from scipy.io import savemat
from typer.testing import CliRunner

import altmin
from altmin import matrix_completion, matrix_sensing, synthetic
from altmin.cli import app
from altmin.core.arrays import abs_squared, draw_gaussian
from altmin.metrics import relative_error
from altmin.operators import RankOne

METHODS = altmin.methods(matrix_sensing)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("dtype", [float, complex])
def test_each_method_recovers_without_the_rank(generate_problem, name, dtype):
    A, y, truth = generate_problem((12, 10), oversampling=5, dtype=dtype)
    result = matrix_sensing(A, y, method=name, tol=1e-10)
    assert (result.method, result.verdict, result.estimate.rank) == (name, "exact", 2)
    assert relative_error(result.estimate, truth) < 1e-8


@pytest.mark.parametrize("name", METHODS)
def test_completion_runs_the_same_generators(name):
    assert altmin.methods(matrix_completion)[name] is METHODS[name]


def test_trace_norm_lifts_phase_retrieval():
    rng = np.random.default_rng(0)
    x, vectors = draw_gaussian(rng, (12,), complex), draw_gaussian(rng, (96, 12), complex)
    result = matrix_sensing(
        RankOne(vectors), abs_squared(vectors @ x), psd=True, method="trace_norm"
    )
    assert relative_error(result.estimate, np.outer(x, x.conj())) < 1e-8


def test_penalised_trace_norm_meets_its_optimality_conditions():
    A, y, _ = synthetic.sensing((12, 10), 2, oversampling=5, noise=0.1)
    result = matrix_sensing(A, y, method=partial(METHODS["trace_norm"], weight=0.1))
    penalty = 0.1 * np.linalg.norm(np.tensordot(y, A, 1), 2)
    subgradient = np.tensordot(y - np.tensordot(A, result.estimate.to_dense()), A, 1) / penalty
    U, _, V = result.estimate.svd()
    np.testing.assert_allclose(subgradient @ V, U, atol=1e-3)
    assert np.linalg.norm(subgradient, 2) < 1.001


def test_alternation_on_fresh_samples():
    A, y, truth = synthetic.sensing((12, 10), 2, oversampling=15)
    result = matrix_sensing(A, y, 2, method=partial(METHODS["altmin"], fresh_samples=3))
    assert relative_error(result.estimate, truth) < 1e-8


@pytest.mark.parametrize("input_format", ["stack", "matlab", "rank_one"])
def test_the_solve_command_writes_the_estimate(tmp_path, input_format):
    input_path, output_path, options = tmp_path / "in.npz", tmp_path / "out.npz", []
    A, y, truth = synthetic.sensing((12, 10), 2)
    if input_format == "stack":
        np.savez(input_path, A=A, y=y)
    elif input_format == "matlab":
        input_path, options = tmp_path / "in.mat", ["--shape", "12x10", "--method", "altmin"]
        savemat(input_path, {"A": A.reshape(len(A), -1, order="F"), "y": y[:, None]})
    else:
        left, right, y, truth = synthetic.rank_one_sensing((12, 10), 2)
        np.savez(input_path, left=left, right=right, y=y)
    outcome = CliRunner().invoke(
        app, ["solve", "matrix_sensing", str(input_path), "-o", str(output_path), *options]
    )
    assert outcome.exit_code == 0, outcome.output
    with np.load(output_path) as saved:
        assert relative_error(saved["left"] @ saved["right"].T, truth) < 1e-8
