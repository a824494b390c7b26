import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import pywt
from matplotlib import pyplot
from scipy.io import savemat
from scipy.linalg import hadamard
from typer.testing import CliRunner

from altmin import InputError, correct_errors, operators, sparse_recovery
from altmin.cli import app

DEVICES = [
    operators.Bernoulli,
    operators.Hadamard,
    operators.PartialFourier,
    operators.RandomConvolution,
    operators.RandomDemodulator,
    operators.RandomSamples,
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(128,), (10, 15)])
def test_each_device_has_its_adjoint_and_recovers_a_signal(make_problem, device, shape):
    A = device(shape, 50, rng=1)
    basis = None if device is operators.PartialFourier else "dct"
    x = operators.as_basis(basis, shape) @ make_problem(1, A.shape[1], 5)[1].reshape(shape)
    assert A.shape == (50, x.size)
    assert operators.adjoint_test(A) < 1e-5
    assert np.allclose(sparse_recovery(A, A @ x, basis=basis).estimate, x)


def test_hadamard_patterns_are_rows_of_the_hadamard_matrix():
    unscrambled = operators.Hadamard((8, 16), [0, 5, 99], scrambled=False)
    assert np.allclose(unscrambled.to_dense() * 128**0.5, hadamard(128)[[0, 5, 99]])
    camera = operators.Hadamard((7, 9), 20)
    assert np.allclose(camera.to_dense()[3] * 8, camera.pattern(3).ravel())


def test_the_demodulator_sums_windows_of_the_chipped_signal():
    A, x = operators.RandomDemodulator(12, 3), np.arange(12.0)
    assert np.allclose(A @ x, (A.chips * x).reshape(3, 4).sum(1))
    assert np.allclose(np.abs(operators.RandomDemodulator(10, 4).to_dense()).sum(1), 2.5)


@pytest.mark.parametrize("shape", [(64,), (19, 30), (16, 16, 3)])
def test_wavelets_reconstruct_exactly(shape):
    W, x = operators.Wavelets(shape), np.random.default_rng(0).standard_normal(shape)
    assert np.allclose(W @ (W.H @ x), x)
    assert operators.adjoint_test(W) < 1e-4


@pytest.mark.parametrize("name", ["haar", "db4", "coif2"])
def test_wavelets_agree_with_pywavelets(name):
    x = np.random.default_rng(0).standard_normal((64, 96))
    expected = pywt.coeffs_to_array(pywt.wavedec2(x, name, "periodization", 2))[0]
    assert np.allclose(operators.Wavelets(x.shape, name, 2).adjoint(x), expected)


def test_swapped_arguments_are_rejected():
    with pytest.raises(InputError, match="shape comes first"):
        operators.PartialFourier(50, 200)


@pytest.mark.parametrize(
    ("name", "check"),
    [
        (
            "single_pixel_camera",
            lambda variables: variables["error"] < 0.35 * variables["naive_error"],
        ),
        (
            "spectral_estimation",
            lambda variables: np.array_equal(variables["recovered_tones"], variables["tones"]),
        ),
        ("sub_nyquist_sampling", lambda variables: variables["error"] < 1e-8),
        (
            "delay_doppler_radar",
            lambda variables: np.array_equal(variables["result"].support, variables["scene"] != 0),
        ),
    ],
)
def test_examples_recover_the_signal_and_save_a_figure(tmp_path, monkeypatch, name, check):
    monkeypatch.chdir(tmp_path)
    assert check(runpy.run_path(str(Path(__file__).parents[3] / "examples" / f"{name}.py")))
    assert pyplot.imread(f"{name}.png").std() > 0.05
    pyplot.close("all")


def test_plots_show_the_gross_errors(make_problem):
    A, x = make_problem(60, 20, 3)
    y = A @ x + np.eye(60)[4]
    for result in sparse_recovery(A, y, robust=True), correct_errors(A, y):
        assert "Gross errors" in [axes.get_title() for axes in result.plot().axes]
    pyplot.close("all")


def test_the_command_solves_both_problems(make_problem, tmp_path):
    A, coefficients = make_problem(60, 128, 6)
    input_path, output_path = tmp_path / "in.mat", tmp_path / "out.npz"
    x = operators.DCT(128) @ coefficients
    savemat(
        input_path,
        {"A": A, "y": (A @ x)[:, None], "known_support": np.flatnonzero(coefficients) * 1.0},
    )
    arguments = [
        "solve",
        "sparse_recovery",
        str(input_path),
        "--basis",
        "dct",
        "-o",
        str(output_path),
        "--json",
    ]
    assert json.loads(CliRunner().invoke(app, arguments).stdout)["sparsity"] == 6
    assert np.allclose(np.load(output_path)["estimate"], x)
    savemat(input_path, {"A": A.T, "y": A[0] + np.eye(128)[7]})
    assert (
        CliRunner()
        .invoke(app, ["solve", "correct_errors", str(input_path), "-o", str(output_path)])
        .exit_code
        == 0
    )
    assert np.flatnonzero(np.load(output_path)["outliers"]).tolist() == [7]
