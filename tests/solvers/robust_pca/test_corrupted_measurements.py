import numpy as np
import pytest

from altmin import compressive_pca, synthetic
from altmin.metrics import relative_error


def make_corrupted_measurements(outlier_fraction, size, **options):
    rng = np.random.default_rng(3)
    A, y, truth = synthetic.compressive((80, 30), 2, 20, rng=rng, **options)
    errors = (rng.random(y.shape) < outlier_fraction) * rng.uniform(-size, size, y.shape) * y.std()
    return A, (y + errors).astype(y.dtype), truth, errors


@pytest.mark.parametrize(
    ("outlier_fraction", "size", "dtype"),
    [(0, 0, float), (0.1, 10, float), (0.05, 1e6, complex), (0.05, 0.01, float)],
)
def test_corrupted_measurements_are_detected_and_excluded(outlier_fraction, size, dtype):
    A, y, truth, errors = make_corrupted_measurements(outlier_fraction, size, dtype=dtype)
    result = compressive_pca(A, y, robust=True)
    assert (result.verdict, result.rank) == ("exact", 2)
    assert relative_error(result.estimate, truth) < 1e-8
    assert result.outliers.nnz == np.count_nonzero(errors)
    assert np.allclose(result.outliers.toarray(), errors)


@pytest.mark.parametrize("outlier_fraction", [0, 0.05])
def test_noisy_error_matches_an_oracle_that_knows_the_outliers(outlier_fraction):
    A, y, truth, errors = make_corrupted_measurements(outlier_fraction, 20, noise=0.05)
    result, oracle_result = (
        compressive_pca(A, y, robust=True),
        compressive_pca(A, np.ma.array(y, mask=errors != 0)),
    )
    assert relative_error(result.estimate, truth) < 1.15 * relative_error(
        oracle_result.estimate, truth
    )
    assert errors[result.outliers.nonzero()].all()


def test_a_fully_corrupted_ragged_signal_is_undetermined():
    A, y, truth, _ = make_corrupted_measurements(0.05, 10)
    y[7] = np.random.default_rng(0).normal(0, 5, 20)
    lengths = [20 - k % 3 for k in range(80)]
    A, y = ([row[:count] for row, count in zip(array, lengths, strict=True)] for array in (A, y))
    result, other_signals = compressive_pca(A, y, robust=True), np.arange(80) != 7
    assert (result.verdict, list(result.undetermined)) == ("approximate", [7])
    assert (
        relative_error(result.estimate.to_dense()[other_signals], truth.to_dense()[other_signals])
        < 1e-8
    )
