"""The default method and the named methods on synthetic problems."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import altmin
from altmin import UnreliableWarning, matrix_completion, synthetic
from altmin.metrics import relative_error

NAMED_METHODS = altmin.methods(matrix_completion)


@pytest.mark.parametrize("condition", [10, 1e5])
def test_exact_at_low_oversampling_without_the_rank(condition):
    observed, truth = synthetic.completion((1000, 1000), 5, oversampling=1.5, condition=condition)
    result = matrix_completion(observed)
    assert (result.verdict, result.rank) == ("exact", 5)
    assert relative_error(result.estimate, truth) < 1e-8


@pytest.mark.parametrize(("noise", "error"), [(0, 1e-8), (0.1, 0.046)])
def test_weak_components_of_a_large_matrix_are_all_found(noise, error):
    options = {"oversampling": 6, "condition": 10, "noise": noise}
    observed, truth = synthetic.completion((2000, 1000), 30, **options)
    result = matrix_completion(observed)
    assert result.rank == 30
    assert relative_error(result.estimate, truth) < error


@given(st.integers(30, 90), st.integers(30, 90), st.integers(1, 4), st.booleans(), st.integers(0))
def test_well_sampled_matrices_are_recovered(n, q, rank, is_complex, seed):
    dtype = complex if is_complex else float
    options = {"oversampling": 4, "min_count": rank + 2, "dtype": dtype, "rng": seed}
    observed, truth = synthetic.completion((n, q), rank, **options)
    result = matrix_completion(observed)
    assert (result.verdict, result.rank) == ("exact", rank)
    assert relative_error(result.estimate, truth) < 1e-8


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_single_precision_stays_single(dtype):
    observed, truth = synthetic.completion((80, 60), 3, dtype=dtype)
    result = matrix_completion(observed)
    assert (result.verdict, result.estimate.dtype) == ("exact", dtype)
    assert relative_error(result.estimate, truth) < 1e-5


@pytest.mark.parametrize(
    ("shape", "oversampling", "dtype"),
    [((300, 200), 5, float), ((300, 200), 5, complex), ((4000, 3000), 14, np.float32)],
)
def test_noise_rank_and_error_bars_are_learned(shape, oversampling, dtype):
    observed, truth = synthetic.completion(
        shape, 4, oversampling=oversampling, noise=0.2, dtype=dtype
    )
    result = matrix_completion(observed)
    assert (result.verdict, result.rank) == ("approximate", 4)
    assert result.noise_level == pytest.approx(0.2, rel=0.1)
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.4)
    positions = np.random.default_rng(0).integers(shape, size=(5000, 2)).T
    errors = result.estimate.at(*positions) - truth.at(*positions)
    scores = abs(errors) / result.std(*positions)
    assert np.mean(scores**2) == pytest.approx(1, abs=0.3)
    noise_variances = result.std(*positions, observation=True) ** 2 - result.std(*positions) ** 2
    assert np.mean(noise_variances) == pytest.approx(0.04, rel=0.2)


def test_a_table_gets_a_noise_level_and_a_scale_for_each_column():
    rng = np.random.default_rng(0)
    scales, levels = np.geomspace(1e-3, 1e3, 16), rng.uniform(0.1, 0.6, 16)
    truth = synthetic.low_rank((1500, 16), 2).to_dense() + 5
    table = (truth + levels * rng.normal(size=truth.shape)) * scales
    result = matrix_completion(np.where(rng.random(truth.shape) < 0.2, np.nan, table))
    assert result.per_column_noise
    np.testing.assert_allclose(result.column_noise, levels * scales, rtol=0.35)
    assert relative_error(result.estimate.to_dense() / scales, truth) < 0.03


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_scaling_the_data_scales_the_estimate(factor):
    observed = synthetic.completion((90, 70), 3, oversampling=5, noise=0.1).observed
    unscaled, scaled = matrix_completion(observed), matrix_completion(observed * factor)
    assert relative_error(scaled.estimate, unscaled.estimate * factor) < 1e-6
    assert scaled.noise_level == pytest.approx(unscaled.noise_level * factor)


@pytest.mark.parametrize("name", NAMED_METHODS)
@pytest.mark.parametrize("dtype", [float, complex])
def test_named_methods_recover_an_easy_matrix(name, dtype):
    observed, truth = synthetic.completion((70, 60), 2, oversampling=9, dtype=dtype)
    result = matrix_completion(observed, 2, method=name, truth=truth)
    assert (result.method, result.verdict) == (name, "exact")
    assert result.history.error[-1] < 1e-8


def test_fresh_samples_converge_geometrically():
    observed, truth = synthetic.completion((200, 200), 2, oversampling=45)
    method = partial(NAMED_METHODS["altmin"], fresh_samples=3)
    errors = matrix_completion(observed, 2, method=method, truth=truth).history.error
    assert (errors[1:5] < 0.5 * errors[:4]).all()


def test_a_named_method_without_a_rank_gets_one_from_the_data():
    observed = synthetic.completion((70, 60), 3, oversampling=6).observed
    assert matrix_completion(observed, method="altmin").rank == 3


def test_a_start_at_the_solution_shortens_the_fit():
    observed = synthetic.completion((90, 70), 3).observed
    first = matrix_completion(observed)
    assert matrix_completion(observed, start=first).iterations < first.iterations / 2


def test_too_few_entries_are_unreliable():
    observed = synthetic.completion((100, 100), 6, oversampling=0.8, min_count=1).observed
    with pytest.warns(UnreliableWarning, match="few"):
        assert matrix_completion(observed).verdict == "unreliable"


def test_pure_noise_is_unreliable():
    rng = np.random.default_rng(0)
    with pytest.warns(UnreliableWarning, match="not a significant improvement"):
        matrix_completion(
            sp.random_array((150, 150), density=0.1, rng=rng, data_sampler=rng.normal)
        )


def test_disconnected_components_are_never_exact():
    blocks = [synthetic.completion((40, 40), 2, oversampling=5, rng=s).observed for s in (0, 1)]
    with pytest.warns(UnreliableWarning, match="2 disconnected components"):
        matrix_completion(sp.block_diag(blocks))


def test_a_row_with_too_few_entries_is_listed_and_not_exact():
    table = synthetic.low_rank((60, 50), 3).to_dense()
    table[np.random.default_rng(0).random(table.shape) < 0.5] = np.nan
    table[7, np.flatnonzero(~np.isnan(table[7]))[2:]] = np.nan
    result = matrix_completion(table)
    assert (result.verdict, result.weak_rows.tolist()) == ("approximate", [7])


def test_an_early_stop_is_reported_in_the_reason():
    observed = synthetic.completion((90, 70), 3, oversampling=5).observed
    result = matrix_completion(observed, 3, method="svp", max_iter=3)
    assert not result.converged
    assert "stopped early" in result.reason
