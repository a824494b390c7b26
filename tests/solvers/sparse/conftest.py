import numpy as np
import pytest

from altmin.core.arrays import draw_gaussian


@pytest.fixture(scope="session")
def make_problem():
    def draw_problem(m, n, k, seed=0, dtype=float, signal_count=None):
        rng = np.random.default_rng(seed)
        A, x = draw_gaussian(rng, (m, n), dtype), np.zeros((signal_count or 1, n), dtype)
        for row in x:
            row[rng.choice(n, k, replace=False)] = draw_gaussian(rng, (k,), dtype)
        return A, x if signal_count else x[0]

    return draw_problem


@pytest.fixture(scope="session")
def add_noise():
    def add_gaussian_noise(y, level, seed=0):
        sigma = level * np.sqrt(np.mean(np.abs(y) ** 2))
        return y + sigma * draw_gaussian(np.random.default_rng([seed, 9]), y.shape, y.dtype), sigma

    return add_gaussian_noise
