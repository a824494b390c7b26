import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import RidgeCV

import altmin
from altmin import reduced_rank_regression, synthetic
from altmin.core.arrays import draw_gaussian
from altmin.metrics import relative_error


def make_regression_problem(**options):
    return synthetic.regression(200, (30, 20), 3, **options)


@given(
    st.integers(0, 1000),
    st.sampled_from([0, 0.5]),
    st.sampled_from([1, 1000]),
    st.sampled_from([float, complex]),
)
def test_exact_data_gives_the_truth_and_its_rank(seed, missing, condition, dtype):
    X, Y, truth = make_regression_problem(
        missing=missing, condition=condition, dtype=dtype, rng=seed
    )
    result = reduced_rank_regression(X, Y)
    assert (result.verdict, result.rank) == ("exact", 3)
    assert relative_error(result.estimate, truth) < 1e-8


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_single_precision_is_preserved_and_inputs_are_unchanged(dtype):
    X, Y, truth = make_regression_problem(missing=0.3, dtype=dtype)
    originals = X.copy(), Y.copy()
    result = reduced_rank_regression(X, Y)
    assert result.estimate.dtype == dtype
    assert relative_error(result.estimate, truth) < 1e-5
    np.testing.assert_equal((X, Y), originals)


@pytest.mark.parametrize(("noise", "missing"), [(0.01, 0), (0.5, 0), (0.5, 0.6)])
def test_noise_and_error_are_estimated(noise, missing):
    X, Y, truth = make_regression_problem(noise=noise, missing=missing)
    result = reduced_rank_regression(X, Y)
    assert (result.verdict, result.rank) == ("approximate", 3)
    assert 0.5 < result.error_estimate / relative_error(result.estimate, truth) < 2
    assert result.noise_level == pytest.approx(noise, rel=0.2)


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_too_low_a_rank_shows_in_the_error_and_the_reason(rank):
    X, Y, truth = make_regression_problem(noise=0.1)
    result = reduced_rank_regression(X, Y, rank)
    assert 0.5 < result.error_estimate / relative_error(result.estimate, truth) < 2
    assert "higher rank" in result.reason


def test_a_given_ridge_and_rank_match_the_closed_form():
    X, Y, _ = make_regression_problem(noise=1.0)
    full_rank_solution = np.linalg.solve(X.T @ X + 7 * np.eye(30), X.T @ Y)
    V = np.linalg.eigh(Y.T @ X @ full_rank_solution)[1][:, -2:]
    result = reduced_rank_regression(X, Y, 2, ridge=7)
    np.testing.assert_allclose(result.estimate.to_dense(), full_rank_solution @ V @ V.T, atol=1e-10)


@pytest.mark.parametrize("method", altmin.methods(reduced_rank_regression))
def test_named_methods_recover_with_missing_values(method):
    X, Y, truth = make_regression_problem(missing=0.5)
    result = reduced_rank_regression(X, Y, 3, method=method)
    assert (result.verdict, result.method) == ("exact", method)
    assert relative_error(result.estimate, truth) < 1e-8


def test_more_features_than_samples_beats_ridge():
    X, Y, truth = synthetic.regression(150, (200, 60), 3, noise=1.0)
    with pytest.warns(altmin.UnreliableWarning, match="although rank 3 explains"):
        result = reduced_rank_regression(X, Y)
    ridge = RidgeCV(np.geomspace(1, 1e4, 9)).fit(X, Y).coef_.T
    assert result.rank == 3
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.2)
    assert relative_error(result.estimate, truth) < 0.9 * relative_error(ridge, truth)


@pytest.mark.parametrize("dtype", [float, complex])
def test_correlated_noise_is_not_fitted_as_a_component(dtype):
    X, Y, truth = make_regression_problem(noise=0.3, dtype=dtype)
    rng = np.random.default_rng(1)
    correlated_noise = draw_gaussian(rng, (200, 1), dtype) @ draw_gaussian(rng, (1, 20), dtype)
    result = reduced_rank_regression(X, Y + correlated_noise)
    assert result.rank == 3
    assert relative_error(result.estimate, truth) < 0.2
    assert result.noise_level == pytest.approx((0.09 + np.var(correlated_noise)) ** 0.5, rel=0.2)


@pytest.mark.parametrize("missing", [0, 0.4])
def test_the_estimate_is_scale_equivariant(missing):
    X, Y, _ = make_regression_problem(noise=0.3, missing=missing)
    feature_scales, output_scales = np.geomspace(1e-8, 1e8, 30), np.geomspace(1e6, 1e-6, 20)
    scaled = reduced_rank_regression(X * feature_scales, Y * output_scales).estimate.to_dense()
    unscaled = reduced_rank_regression(X, Y).estimate
    assert relative_error(scaled * feature_scales[:, None] / output_scales, unscaled) < 5e-3


def test_an_intercept_is_found_far_from_the_origin():
    X, Y, truth = make_regression_problem(missing=0.3)
    result = reduced_rank_regression(X + 1e4, Y + 5, intercept=True)
    np.testing.assert_allclose(result.predict(X + 1e4), X @ truth + 5, atol=1e-8)


def test_constant_and_duplicate_features_predict_but_are_not_exact():
    X, Y, _ = make_regression_problem()
    X = np.column_stack([X, X[:, :3], np.ones(200), np.zeros(200)])
    result = reduced_rank_regression(X, Y, intercept=True)
    np.testing.assert_allclose(result.predict(X), Y, atol=1e-8)
    assert result.verdict == "approximate"
    assert "duplicate" in result.reason


def test_an_unobserved_output_is_weak_and_has_zero_coefficients():
    X, Y, _ = make_regression_problem()
    Y[:, 4] = np.nan
    result = reduced_rank_regression(X, Y)
    assert (result.verdict, result.rank, list(result.weak_outputs)) == ("approximate", 3, [4])
    assert result.error_estimate == pytest.approx((1 / 20) ** 0.5, rel=0.01)
    np.testing.assert_allclose(result.estimate.to_dense()[:, 4], 0, atol=1e-12)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_samples_with_no_observed_outputs_are_ignored():
    X, Y, truth = make_regression_problem()
    Y[20:] = np.nan
    result = reduced_rank_regression(X, Y)
    assert result.verdict != "exact"
    assert 0.5 < result.error_estimate / relative_error(result.estimate, truth) < 2


@pytest.mark.parametrize("features", [100, 1100])
def test_sparse_features(features):
    X = sp.random_array((3 * features, features), density=10 / features, random_state=0)
    truth = synthetic.low_rank((features, 8), 2)
    result = reduced_rank_regression(X, X @ truth.to_dense())
    assert result.verdict == "exact"
    assert relative_error(result.estimate, truth) < 1e-8


def test_data_frames_and_masks_mark_missing_values():
    X, Y, truth = make_regression_problem(missing=0.3)
    for incomplete_outputs in (
        pd.DataFrame(Y).astype("Float64"),
        np.ma.array(np.nan_to_num(Y), mask=Y != Y),
    ):
        result = reduced_rank_regression(pd.DataFrame(X), incomplete_outputs)
        assert relative_error(result.estimate, truth) < 1e-8


def test_too_few_samples_give_the_count_that_is_needed():
    X, Y, _ = make_regression_problem(noise=0.3)
    with pytest.warns(altmin.UnreliableWarning, match="over 141 in at least 30 samples"):
        reduced_rank_regression(X[:5], Y[:5], 3)


@pytest.mark.parametrize("scale", [0, 1])
def test_uninformative_features_are_unreliable(scale):
    rng = np.random.default_rng(0)
    with pytest.warns(altmin.UnreliableWarning):
        reduced_rank_regression(scale * rng.normal(size=(200, 30)), rng.normal(size=(200, 20)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"Y": np.ones((3, 8))}, "transposed"),
        ({"X": np.ones(8)}, "samples by features"),
        ({"X": np.full((8, 4), np.nan)}, "row 0, column 0"),
        ({"X": [["a"]]}, "row 0, column 0 is not a number"),
        ({"Y": np.full((8, 3), np.inf)}, "infinite"),
        ({"Y": np.full((8, 3), np.nan)}, "empty"),
        ({"Y": sp.csr_array((8, 10**8))}, "limit"),
        ({"rank": 4}, "too high"),
        ({"ridge": -1}, "ridge must"),
        ({"ridge": 1, "method": "svp"}, "does not support `ridge`"),
        ({"start": np.ones((7, 3))}, "start has shape"),
    ],
)
def test_invalid_input_raises_input_error(overrides, message):
    with pytest.raises(altmin.InputError, match=message):
        reduced_rank_regression(**{"X": np.eye(8, 4), "Y": np.ones((8, 3))} | overrides)


@pytest.mark.parametrize("dtype", [np.float32, complex])
def test_one_residual_degree_of_freedom_suffices_without_noise(dtype):
    X, Y, truth = synthetic.regression(10, (9, 10), 3, condition=1000, dtype=dtype)
    result = reduced_rank_regression(X, Y)
    assert (result.verdict, result.rank) == ("exact", 3)
    assert relative_error(result.estimate, truth) < 1e-5


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize("decay", [0, 0.5])
def test_the_error_follows_the_decay_of_the_coefficients_along_weak_features(decay):
    rng = np.random.default_rng(0)
    gains = np.geomspace(1, 1e-4, 30)
    rotation = np.linalg.qr(rng.normal(size=(30, 30))).Q
    X = rng.normal(size=(200, 30)) * gains @ rotation.T
    truth = rotation * gains**decay @ rng.normal(size=(30, 2)) @ rng.normal(size=(2, 10))
    result = reduced_rank_regression(X, X @ truth + 0.02 * rng.normal(size=(200, 10)))
    assert 0.5 < result.error_estimate / relative_error(result.estimate, truth) < 2
