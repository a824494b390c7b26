import array_api_strict
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import altmin
from altmin import InputError, UnreliableWarning, robust_pca
from altmin.core.outliers import OutlierCutoff
from altmin.metrics import relative_error
from altmin.solvers.robust_pca import kernels
from altmin.solvers.robust_pca import problem as robust_problem

ignore_unreliable = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"shape": (400, 300), "outlier_fraction": 0.35},
        {"shape": (300, 200), "missing_fraction": 0.5},
        {"shape": (20, 600), "rank": 2, "outlier_fraction": 0.03},
        {"size": 1e6},
        {"size": 1e-3},
        {"condition": 1e4},
        {"coherence": 8},
        {"dtype": complex},
    ],
    ids=str,
)
def test_recovers_the_matrix_its_rank_and_its_outliers(make_corrupted_matrix, case):
    X, truth, outlier_mask = make_corrupted_matrix(**case)
    original, result = X.copy(), robust_pca(X)
    assert (result.verdict, result.rank) == ("exact", case.get("rank", 4))
    assert relative_error(result.estimate, truth) < 1e-9
    assert np.array_equal(result.outliers.toarray() != 0, outlier_mask)
    assert np.allclose(result.outliers.toarray()[outlier_mask], (X - truth)[outlier_mask])
    assert np.array_equal(X, original, equal_nan=True)


@pytest.mark.parametrize(
    "case", [{}, {"missing_fraction": 0.4}, {"shape": (900, 20), "outlier_fraction": 0.03}], ids=str
)
def test_noise_level_and_error_are_estimated(make_corrupted_matrix, case):
    X, truth, outlier_mask = make_corrupted_matrix(noise=0.1, **case)
    result = robust_pca(X)
    error, detected_mask = relative_error(result.estimate, truth), result.outliers.toarray() != 0
    assert (result.verdict, result.rank) == ("approximate", 4)
    assert error < 0.07
    assert error / 1.5 < result.error_estimate < 1.5 * error
    assert result.noise_level == pytest.approx(0.1, rel=0.1)
    assert outlier_mask[detected_mask].mean() > 0.95
    assert detected_mask[outlier_mask].mean() > 0.85


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize(("shape", "rank"), [((150, 100), 4), ((12, 9), 2), ((800, 15), 3)])
def test_clean_data_has_no_outliers(make_corrupted_matrix, shape, rank, noise):
    assert robust_pca(make_corrupted_matrix(shape, rank, 0, noise=noise)[0]).outliers.nnz == 0


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_result_is_scale_equivariant_and_keeps_dtype(make_corrupted_matrix, scale, dtype):
    X = make_corrupted_matrix(noise=0.05, dtype=dtype)[0]
    unscaled, scaled = robust_pca(X), robust_pca(X * scale)
    assert scaled.estimate.dtype == scaled.outliers.dtype == dtype
    assert relative_error(scaled.estimate * (1 / scale), unscaled.estimate) < 1e-4


def test_columns_may_have_different_scales(make_corrupted_matrix):
    X, truth, outlier_mask = make_corrupted_matrix((400, 30), 3, 0.03, noise=0.02)
    units = np.geomspace(1e-3, 1e3, 30)
    result = robust_pca(X * units)
    assert relative_error(result.estimate.to_dense() / units, truth) < 0.02
    assert (result.outliers.toarray() != 0)[outlier_mask].mean() > 0.9


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_extreme_fill_value_is_an_outlier(make_corrupted_matrix, dtype):
    X, truth, _ = make_corrupted_matrix(dtype=dtype)
    X[3, 7] = X[50, 2] = 9.97e36
    result = robust_pca(X)
    assert relative_error(result.estimate, truth) < 1e-5
    assert result.outliers[3, 7] == pytest.approx(9.97e36)


def test_a_fully_corrupted_row_is_reported_as_weak(make_corrupted_matrix):
    X, truth, _ = make_corrupted_matrix()
    X[5] = np.random.default_rng(1).normal(0, 10, 100)
    result, other_rows = robust_pca(X), np.arange(150) != 5
    assert (result.verdict, list(result.weak_rows)) == ("approximate", [5])
    assert relative_error(result.estimate.to_dense()[other_rows], truth[other_rows]) < 1e-6
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.5)


@ignore_unreliable
@pytest.mark.parametrize("options", [{}, {"rank": 1}, {"method": "pcp"}, {"method": "altproj"}])
@pytest.mark.parametrize("block_shape", [(1, 1), (5, 5), (40, 1), (20, 15)])
def test_a_matrix_that_is_low_rank_and_sparse_is_never_exact(block_shape, options):
    X, rng = np.zeros((40, 30)), np.random.default_rng(0)
    X[: block_shape[0], : block_shape[1]] = np.outer(
        *(rng.uniform(1, 2, length) for length in block_shape)
    )
    assert robust_pca(X, **options).verdict != "exact"


@ignore_unreliable
def test_disconnected_blocks_are_not_exact(make_corrupted_matrix):
    X = make_corrupted_matrix((40, 30), 2, 0)[0]
    X[:20, 15:] = X[20:, :15] = np.nan
    assert robust_pca(X).verdict != "exact"


@ignore_unreliable
@given(st.integers(0, 10_000), st.floats(0, 0.5), st.integers(1, 5), st.integers(4, 40))
def test_an_exact_verdict_implies_recovery(
    make_corrupted_matrix, seed, outlier_fraction, rank, length
):
    X, truth, _ = make_corrupted_matrix((40, length), min(rank, length), outlier_fraction, rng=seed)
    result = robust_pca(X, max_iter=100)
    assert result.verdict != "exact" or relative_error(result.estimate, truth) < 1e-6


def test_noise_alone_is_unreliable():
    with pytest.warns(UnreliableWarning, match="No component"):
        assert robust_pca(np.random.default_rng(0).standard_normal((80, 60))).rank == 0


@pytest.mark.parametrize("method", altmin.methods(robust_pca))
def test_named_methods_agree_with_the_truth(make_corrupted_matrix, method):
    X, truth, _ = make_corrupted_matrix(outlier_fraction=0.05)
    result = robust_pca(X, method=method, truth=truth)
    assert (result.method, result.verdict, result.rank) == (method, "exact", 4)
    assert result.history.error[-1] < 1e-8


def test_rank_threshold_and_start_can_be_specified(make_corrupted_matrix):
    X, truth, _ = make_corrupted_matrix(noise=0.05)
    result = robust_pca(X, 6, threshold=2.0)
    assert (result.rank, result.threshold) == (6, pytest.approx(2.0))
    assert np.abs(result.outliers.data).min() > 2
    exact, _, _ = make_corrupted_matrix()
    assert robust_pca(exact, 6).rank == 6
    assert relative_error(robust_pca(exact, 6).estimate, truth) < 1e-9
    assert robust_pca(exact, start=robust_pca(exact)).iterations <= 3


def test_all_input_types_give_the_same_estimate(make_corrupted_matrix):
    X = make_corrupted_matrix(missing_fraction=0.1, noise=0.1)[0]
    expected = robust_pca(X).estimate
    for equivalent in (np.ma.masked_invalid(X), pd.DataFrame(X), pd.DataFrame(X).astype("Float64")):
        assert relative_error(robust_pca(equivalent).estimate, expected) < 1e-12
    filled = np.nan_to_num(X)
    assert (
        relative_error(robust_pca(sp.csr_array(filled)).estimate, robust_pca(filled).estimate)
        < 1e-12
    )


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ([[1, 2], [3, np.inf]], {}, "row 1, column 1 is infinite"),
        ([[1, 2], [3, "x"]], {}, "row 1, column 1 is not a number"),
        ([[1, 2], [3]], {}, "differ in length"),
        (np.ones(4), {}, "must be a matrix"),
        (np.full((3, 3), np.nan), {}, "missing"),
        (np.ones((3, 3)), {"rank": 4}, "too high"),
        (np.ones((3, 3)), {"threshold": -1}, "threshold"),
        (np.ones((3, 3)), {"start": np.ones((3, 4))}, "start"),
        (sp.csr_array((100_000, 100_000)), {}, "matrix_completion"),
    ],
)
def test_invalid_input_raises_input_error(X, options, message):
    with pytest.raises(InputError, match=message):
        robust_pca(X, **options)


def test_the_compiled_kernel_matches_the_reference(make_corrupted_matrix, monkeypatch):
    X = make_corrupted_matrix((500, 200), missing_fraction=0.1, noise=0.1)[0]
    reference = robust_pca(X, workers=1)
    monkeypatch.setattr(robust_problem, "MIN_COMPILED_ENTRIES", 0)
    compiled = robust_pca(X, workers=2)
    assert relative_error(compiled.estimate, reference.estimate) < 1e-5
    assert np.allclose(compiled.history.residual, reference.history.residual, 1e-3)


@pytest.mark.parametrize("use_exact_step", [False, True])
def test_the_reference_runs_on_any_array_library(use_exact_step):
    rng = np.random.default_rng(0)
    X, U, V = (rng.standard_normal(shape) for shape in [(9, 8), (9, 2), (8, 4)])
    V, checksums = np.linalg.qr(V)[0], []
    for xp, device in ((np, "cpu"), (array_api_strict, array_api_strict.Device("device1"))):
        x, observed_mask, u, v, probe, ones = (
            xp.asarray(a, device=device) for a in (X, X < 1, U, V[:, :2], V[:, 2:], np.ones((8, 2)))
        )
        Z = kernels.compute_scaled_residual(x, 2 * xp.ones_like(u[:, 0]), ones[:, 0], u, v)
        inputs = kernels.SweepInputs(
            v, probe, ones, kernels.compute_outer_products(v) if use_exact_step else None, 0.0
        )
        row_update, column_sums = kernels.sweep_rows(xp, Z, observed_mask, u, inputs)
        checksums.append([float(xp.sum(array)) for array in (*row_update, *column_sums[:3])])
    assert checksums[0] == pytest.approx(checksums[1])


@pytest.mark.parametrize("outlier_fraction", [0, 0.1, 0.4])
def test_the_cutoff_estimates_noise_despite_outliers(outlier_fraction):
    rng = np.random.default_rng(0)
    outlier_mask = rng.random(5000) < outlier_fraction
    residuals = rng.normal(0, 2, 5000) + outlier_mask * rng.choice([-100, 100], 5000)
    cutoff = OutlierCutoff.from_residuals(residuals)
    assert cutoff.noise == pytest.approx(2, rel=0.05)
    assert (cutoff.flag_outliers(residuals) != outlier_mask).sum() <= 0.005 * outlier_mask.sum()


def test_a_mostly_zeroed_row_is_reported_as_weak(make_corrupted_matrix):
    X = make_corrupted_matrix(outlier_fraction=0.02)[0]
    X[9, :75] = 0
    result = robust_pca(X)
    assert (result.verdict, list(result.weak_rows)) == ("approximate", [9])
