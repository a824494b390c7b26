import numpy as np
import pytest

from altmin import InputError, robust_pca, synthetic
from altmin.metrics import relative_error
from altmin.solvers.robust_pca import problem as corrupted
from altmin.solvers.robust_pca import row_block as slabs
from tests.backends.cluster.checks import assert_same_result, make_worker_only_array

RNG = np.random.default_rng(0)
TRUTH = synthetic.low_rank((90, 60), 2).to_dense()
X = TRUTH + (RNG.random(TRUTH.shape) < 0.05) * RNG.uniform(-5, 5, TRUTH.shape)
GAPS = RNG.random(X.shape) < 0.1


@pytest.fixture(autouse=True)
def two_blocks(monkeypatch):
    monkeypatch.setattr(corrupted, "MAX_BLOCKS", 2)
    monkeypatch.setattr(slabs, "TILE_ENTRIES", 45 * 60)


@pytest.fixture
def never_gathered(monkeypatch):
    fails = property(lambda _: pytest.fail("the client fetched the data"))
    monkeypatch.setattr(corrupted.RobustPCAProblem, "values", fails)


@pytest.mark.usefixtures("never_gathered")
def test_a_dask_array_with_a_wild_entry(client):
    extreme = X.copy()
    extreme[70, 3] = 1e200
    actual, expected = (
        robust_pca(make_worker_only_array(extreme), workers=client),
        robust_pca(extreme),
    )
    assert_same_result(actual, expected)
    assert actual.verdict == "exact"
    np.testing.assert_allclose(actual.outliers.toarray(), extreme - TRUTH, atol=1e-8)


@pytest.mark.usefixtures("never_gathered")
def test_a_wide_masked_dask_array(client):
    masked = np.ma.array(X, mask=GAPS).T
    assert_same_result(
        robust_pca(make_worker_only_array(masked), workers=client), robust_pca(masked)
    )


@pytest.mark.usefixtures("never_gathered")
def test_a_mapped_file_with_gaps_and_noise(client, tmp_path):
    noisy = np.where(GAPS, np.nan, X + 0.05 * RNG.standard_normal(X.shape))
    np.save(tmp_path / "X.npy", noisy)
    actual = robust_pca(np.load(tmp_path / "X.npy", mmap_mode="r"), workers=client)
    assert_same_result(actual, robust_pca(noisy))


def test_a_named_method_fetches_the_matrix(client):
    actual = robust_pca(make_worker_only_array(X), method="pcp", workers=client)
    assert relative_error(actual.estimate, TRUTH) < 1e-6


def test_bad_values_on_the_workers_are_named(client):
    broken = X.T.copy()
    broken[4, 80] = -np.inf
    with pytest.raises(InputError, match="row 4, column 80 is infinite"):
        robust_pca(make_worker_only_array(broken), workers=client)
    with pytest.raises(InputError, match="Every entry of X is missing"):
        robust_pca(make_worker_only_array(X * np.nan), workers=client)
