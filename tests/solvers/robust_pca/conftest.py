import numpy as np
import pytest

from altmin import synthetic


@pytest.fixture(scope="session")
def make_corrupted_matrix():
    """Return a function that builds (X, truth, outlier_mask)."""

    def make_matrix(
        shape=(150, 100),
        rank=4,
        outlier_fraction=0.1,
        *,
        size=5.0,
        missing_fraction=0.0,
        noise=0.0,
        rng=0,
        **options,
    ):
        rng = np.random.default_rng(rng)
        truth = synthetic.low_rank(shape, rank, rng=rng, **options).to_dense()
        missing_mask = rng.random(shape) < missing_fraction
        outlier_mask = (rng.random(shape) < outlier_fraction) & ~missing_mask
        X = (
            truth
            + outlier_mask * rng.uniform(-size, size, shape)
            + noise * rng.standard_normal(shape)
        )
        return np.where(missing_mask, np.nan, X).astype(truth.dtype), truth, outlier_mask

    return make_matrix
