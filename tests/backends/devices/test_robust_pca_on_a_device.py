import numpy as np
import pytest

import altmin
from altmin.core.arrays import draw_gaussian
from altmin.metrics import relative_error


def make_problem(shape, dtype=float, noise=0.0):
    rng = np.random.default_rng(0)
    truth = draw_gaussian(rng, (shape[0], 2), dtype) @ draw_gaussian(rng, (2, shape[1]), dtype)
    wrong = rng.random(shape) < 0.05
    X = truth + noise * draw_gaussian(rng, shape, dtype) + wrong * rng.uniform(5, 30, shape)
    return X.astype(dtype), truth, wrong


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((300, 200), float), ((200, 300), np.float32), ((300, 200), complex), ((600, 20), float)],
)
def test_only_a_sample_and_the_outliers_leave_the_device(remote, shape, dtype):
    X, truth, wrong = make_problem(shape, dtype)
    given = remote.put(X)
    result = altmin.robust_pca(given)
    assert max(remote.sizes) < X.size
    actual = remote.read(result.estimate.to_dense())
    assert (result.verdict, result.rank, actual.dtype) == ("exact", 2, dtype)
    assert relative_error(actual, truth) < 1e-5
    assert np.array_equal(result.outliers.toarray() != 0, wrong)
    assert np.array_equal(remote.read(given), X)


def test_noise_and_gaps_in_several_blocks_give_the_answer_of_the_host(remote, monkeypatch):
    monkeypatch.setattr("altmin.solvers.robust_pca.row_block.TILE_ENTRIES", 1 << 12)
    X, *_ = make_problem((130, 90), noise=0.1)
    X[np.random.default_rng(1).random(X.shape) < 0.2] = np.nan
    expected, result = altmin.robust_pca(X), altmin.robust_pca(remote.put(X))
    assert relative_error(result.estimate, expected.estimate) < 1e-4
    assert result.outliers.nnz == expected.outliers.nnz
    assert np.allclose(remote.read(result.column_units), expected.column_units, 1e-3)


@pytest.mark.parametrize("options", [{"method": "altproj", "rank": 2}, {"threshold": 1}])
def test_options(remote, options):
    X, truth, _ = make_problem((80, 60))
    assert relative_error(altmin.robust_pca(remote.put(X), **options).estimate, truth) < 1e-6


def test_a_wild_entry_is_an_outlier_and_an_infinite_one_is_named(remote):
    X, *_ = make_problem((80, 60))
    X[3, 4] = 1e200
    assert altmin.robust_pca(remote.put(X)).outliers[3, 4] == pytest.approx(1e200)
    X[3, 4] = np.inf
    with pytest.raises(altmin.InputError, match="row 3, column 4 is infinite"):
        altmin.robust_pca(remote.put(X))
