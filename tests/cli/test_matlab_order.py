"""Flattened axes in a MATLAB file are column-major."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.io import savemat

from altmin.cli.flattening import convert_column_major

SHAPE = (6, 4)
RNG = np.random.default_rng(0)
LOW_RANK = np.outer(RNG.normal(size=6), RNG.normal(size=4))
SPARSE = np.zeros(SHAPE)
SPARSE[1, 2], SPARSE[4, 0] = 1, -2
A = RNG.normal(size=(120, 24))


def solve_file(run, problem, path, *options):
    notes = run("solve", problem, path, "--out", "result.npz", "--json", *options)["notes"]
    result = dict(np.load("result.npz"))
    estimate = result["estimate"] if "estimate" in result else result["left"] @ result["right"].T
    return estimate, " ".join(notes)


@pytest.mark.parametrize("convert", [np.asarray, sp.csc_array])
@pytest.mark.parametrize(
    ("problem", "truth"),
    [("matrix_sensing", LOW_RANK), ("sparse_recovery", SPARSE), ("correct_errors", LOW_RANK)],
)
def test_a_flattened_signal_is_column_major(problem, truth, convert, run_cli):
    savemat("p.mat", {"A": convert(A), "y": A @ truth.ravel("F"), "shape": np.array(SHAPE, float)})
    estimate, notes = solve_file(run_cli, problem, "p.mat")
    np.testing.assert_allclose(estimate, truth, atol=1e-7)
    assert "Flattened axes of A are column-major" in notes


@pytest.mark.parametrize(
    ("path", "order", "options", "expected_note"),
    [
        ("p.mat", "C", ["--order", "row"], "row-major"),
        ("p.npz", "F", ["--order", "column"], "column-major"),
        ("p.npz", "C", [], ""),
        ("p.mat", "C", ["--use", "A=A.npy"], ""),
    ],
)
def test_the_order_follows_the_file_or_the_option(path, order, options, expected_note, run_cli):
    arrays = {"A": A, "y": A @ LOW_RANK.ravel(order)}
    savemat("p.mat", arrays)
    np.savez("p.npz", **arrays)
    np.save("A.npy", A)
    estimate, notes = solve_file(run_cli, "matrix_sensing", path, "--shape", "6x4", *options)
    np.testing.assert_allclose(estimate, LOW_RANK, atol=1e-7)
    assert expected_note in notes if expected_note else "major" not in notes


def test_axes_that_are_not_flattened_are_unchanged(run_cli):
    savemat("p.mat", {"A": A.reshape(-1, *SHAPE), "y": A @ LOW_RANK.ravel()})
    estimate, notes = solve_file(run_cli, "matrix_sensing", "p.mat")
    np.testing.assert_allclose(estimate, LOW_RANK, atol=1e-7)
    assert "major" not in notes


def test_a_support_mask_gives_the_shape(run_cli):
    support = np.ones(SHAPE, bool)
    support[:2, 1:] = False
    truth = np.abs(LOW_RANK) * support
    magnitudes = np.abs(A @ truth.ravel("F")).reshape(12, 10, order="F")
    savemat("p.mat", {"A": A, "y": magnitudes, "support": support})
    estimate, _ = solve_file(run_cli, "phase_retrieval", "p.mat")
    np.testing.assert_allclose(estimate, truth, atol=1e-7)


@pytest.mark.parametrize("is_flat", [False, True])
def test_flat_estimates_are_column_major(is_flat, run_cli):
    truth = np.outer(RNG.normal(size=20), LOW_RANK.ravel("F"))
    matrices = RNG.normal(size=(20, 12, 24))
    stored_matrices = matrices if is_flat else matrices.reshape(20, 12, *SHAPE, order="F")
    savemat("p.mat", {"A": stored_matrices, "y": np.einsum("kmn,kn->km", matrices, truth)})
    estimate, _ = solve_file(run_cli, "compressive_pca", "p.mat", "--shape", "6x4")
    np.testing.assert_allclose(estimate, truth, atol=1e-7)


def test_unseen_indices_refer_to_the_columns_in_the_file(run_cli):
    matrix = A * (np.arange(24) != 1)
    savemat("p.mat", {"A": matrix, "y": matrix @ SPARSE.ravel("F")})
    solve_file(run_cli, "sparse_recovery", "p.mat", "--shape", "6x4")
    assert np.load("result.npz")["unseen"].tolist() == [1]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("truth", SPARSE.ravel("F"), SPARSE.ravel()),
        ("start", SPARSE.ravel("F")[None], SPARSE.ravel()[None]),
        ("weights", np.abs(SPARSE).ravel("F"), np.abs(SPARSE).ravel()),
        ("known_support", SPARSE.ravel("F") != 0, SPARSE.ravel() != 0),
        ("known_support", np.array([13.0, 4.0]), [6, 16]),
        ("basis", SPARSE.reshape(24, 1, order="F"), SPARSE.reshape(24, 1)),
    ],
)
def test_other_flattened_arguments_are_converted(name, value, expected):
    arguments = {"A": A, "shape": SHAPE, name: value}
    converted = convert_column_major("sparse_recovery", arguments, [name])
    np.testing.assert_array_equal(converted[name], expected)


def test_a_matrix_truth_is_flattened_column_major_without_a_shape(run_cli):
    savemat("p.mat", {"A": A, "y": A @ SPARSE.ravel("F"), "truth": SPARSE})
    solve_file(run_cli, "sparse_recovery", "p.mat")
    assert np.load("result.npz")["history_error"][-1] < 1e-8
