import array_api_strict
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.linalg import block_diag
from typer.testing import CliRunner

import altmin
from altmin import InputError, phase_retrieval
from altmin.cli import app
from altmin.core.arrays import draw_gaussian
from altmin.metrics import phase_error
from altmin.operators import CodedDiffraction, Fourier, Mask, octanary_masks
from altmin.solvers.phase.magnitudes import MagnitudeData
from altmin.synthetic import magnitudes

A, y, x = magnitudes(12, 60)


def replace_entry(array, value):
    array = array.copy()
    array[3] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": replace_entry(y, -1)}, r"y\[3\] is negative.*squared=True"),
        ({"y": replace_entry(y, np.inf)}, r"y\[3\] is infinite"),
        ({"y": y * np.nan}, "no measurements"),
        ({"y": y * 1j}, "abs"),
        ({"y": y[1:]}, "shape"),
        ({"y": np.stack([y, y], 1)}, "transpose"),
        ({"y": ["a"] * 60}, "numbers"),
        ({"A": replace_entry(A, np.nan)}, "NaN"),
        ({"A": replace_entry(A, np.inf)}, "infinity"),
        ({"A": A * 0}, "zero"),
        ({"sparsity": 0}, "positive"),
        ({"sparsity": 13}, "too high"),
        ({"sparsity": "yes"}, "auto"),
        ({"sparsity": 2, "method": "wirtinger_flow"}, "copram"),
        ({"noise": "pink"}, "poisson"),
        ({"support": np.ones(5, bool)}, "shape"),
        ({"support": np.zeros(12, bool)}, "empty"),
        ({"support": np.arange(12)}, "positions"),
        ({"basis": "dct", "nonnegative": True}, "basis"),
        ({"nonnegative": True, "real": False}, "real"),
        ({"start": x[1:]}, "shape"),
        ({"start": x * np.nan}, "NaN"),
        ({"method": "magic"}, "altmin_phase"),
    ],
)
def test_invalid_input_raises_specific_error(arguments, message):
    with pytest.raises(InputError, match=message):
        phase_retrieval(**({"A": A, "y": y} | arguments))


def test_accepts_equivalent_measurement_formats():
    masked = np.ma.array(replace_entry(y, 1e9), mask=np.arange(60) == 3)
    for measurements in (y.tolist(), y[:, None], masked, y.astype(complex)):
        assert phase_error(phase_retrieval(A, measurements).estimate, x) < 1e-8


def draw_matrix(rows, columns, dtype=float, seed=0):
    return draw_gaussian(np.random.default_rng([rows, columns, seed]), (rows, columns), dtype)


BLOCK_DIAGONAL_MATRIX = block_diag(draw_matrix(50, 10), draw_matrix(51, 10))
ZERO_COLUMN_MATRIX = np.pad(draw_matrix(80, 19), [(0, 0), (0, 1)])
AMBIGUOUS_MATRICES = {
    "square": draw_matrix(20, 20),
    "2n - 1": draw_matrix(39, 20, complex),
    "repeated rows": np.kron([[1], [-2], [1]], draw_matrix(20, 20)),
    "zero rows": np.pad(draw_matrix(20, 20), [(0, 40), (0, 0)]),
    "real blocks": BLOCK_DIAGONAL_MATRIX,
    "mixed blocks": BLOCK_DIAGONAL_MATRIX @ draw_matrix(20, 20),
    "many blocks": sp.block_diag(
        [sp.coo_array(draw_matrix(60, 10, seed=k)) for k in range(110)], "csr"
    ),
    "complex blocks": block_diag(draw_matrix(60, 10, complex), draw_matrix(61, 10, complex)),
    "low rank": draw_matrix(120, 19, complex) @ draw_matrix(19, 20),
    "an entry measured once": np.vstack([ZERO_COLUMN_MATRIX, draw_matrix(1, 20)]),
    "an entry not measured": ZERO_COLUMN_MATRIX,
    "one mask": CodedDiffraction(octanary_masks((1, 40, 40)))
    @ Mask(np.pad(np.ones((14, 14)), 13)).H,
}


@pytest.mark.parametrize("kind", AMBIGUOUS_MATRICES)
def test_non_unique_exact_fit_is_unreliable(kind):
    A = AMBIGUOUS_MATRICES[kind]
    x = draw_gaussian(np.random.default_rng(0), A.shape[1:], A.dtype)
    with pytest.warns(altmin.UnreliableWarning):
        result = phase_retrieval(A, abs(A @ x), start=x)
    assert result.history.residual[-1] < 1e-9
    assert result.error_estimate is None


def test_unrelated_measurements_are_unreliable():
    A, y, _ = magnitudes(30, 200, dtype=complex)
    with pytest.warns(altmin.UnreliableWarning):
        phase_retrieval(A, y[::-1])


def test_the_losses_run_on_the_array_api():
    rng = np.random.default_rng(0)
    z, y = draw_gaussian(rng, (2, 9), np.complex64), rng.random((2, 9), np.float32)
    z[0, 0] = 0
    for fields in ([y, y > 0.2], [y, y > 0.2, y.astype(float) ** 2, np.ones((2, 1))]):
        numpy_data = MagnitudeData(*fields)
        strict_data = MagnitudeData(*map(array_api_strict.asarray, fields))
        gradient, (value, _) = strict_data.compute_loss(
            array_api_strict.asarray(z.copy()), slice(None)
        )
        expected = numpy_data.compute_loss(z.copy(), slice(None))
        assert np.allclose(np.asarray(gradient), expected[0])
        assert value == pytest.approx(expected[1][0])
        assert np.allclose(
            np.asarray(strict_data.linearize(array_api_strict.asarray(z))[1]),
            numpy_data.linearize(z)[1],
        )


def test_cli_solves_sparse_batch(tmp_path):
    A, y, x = magnitudes(200, 120, 4)
    np.savez(tmp_path / "in.npz", A=A, y=np.stack([y, 2 * y]) ** 2)
    files = [tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--report", tmp_path / "out.html"]
    options = ["--squared", "--sparsity", "auto"]
    outcome = CliRunner().invoke(app, ["solve", "phase_retrieval", *map(str, files), *options])
    assert outcome.exit_code == 0, outcome.output
    saved = np.load(tmp_path / "out.npz")
    assert saved["verdicts"].tolist() == ["exact", "exact"]
    assert phase_error(saved["estimate"][1], 2 * x) < 1e-8


@pytest.mark.parametrize("fourier", [False, True])
def test_cli_builds_imaging_operators(tmp_path, fourier):
    x, masks = np.pad(np.random.default_rng(0).random((7, 8)), 5), octanary_masks((5, 17, 18))
    A = Fourier(x.shape) if fourier else CodedDiffraction(masks)
    np.savez(
        tmp_path / "in.npz", y=abs(A @ x), **({"support": x > 0} if fourier else {"masks": masks})
    )
    files = [str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    outcome = CliRunner().invoke(app, ["solve", "phase_retrieval", *files, "--nonnegative"])
    assert outcome.exit_code == 0, outcome.output
    assert phase_error(np.load(tmp_path / "out.npz")["estimate"], x, fourier=fourier) < 1e-8


@pytest.mark.parametrize(("n", "m", "dtype", "seed"), [(30, 64, complex, 83), (28, 37, float, 152)])
def test_small_residual_with_few_degrees_of_freedom_is_unreliable(n, m, dtype, seed):
    A, y, _ = magnitudes(n, m, dtype=dtype, rng=seed)
    with pytest.warns(altmin.UnreliableWarning):
        phase_retrieval(A, y)
