"""Each residual test finds its planted departure, and passes Gaussian noise."""

import numpy as np
import pytest
from scipy import signal, stats

from altmin.core.arrays import draw_gaussian
from altmin.core.residuals import (
    measure_heavy_tails,
    measure_mean_trend,
    measure_neighbor_correlation,
    measure_variance_heterogeneity,
    measure_variance_trend,
)


def measure_all(residuals, fitted):
    return [
        measure_heavy_tails(residuals),
        measure_neighbor_correlation(residuals),
        measure_variance_heterogeneity(residuals, np.arange(residuals.size) % 10),
        measure_variance_trend(residuals, fitted),
        measure_mean_trend(residuals.real, fitted),
    ]


@pytest.mark.parametrize("dtype", [np.float32, float, complex])
@pytest.mark.parametrize("size", [30, 2000])
def test_gaussian_noise_is_rarely_flagged(dtype, size):
    rng = np.random.default_rng(0)
    flag_count = 0
    for _ in range(100):
        effects = measure_all(draw_gaussian(rng, (size,), dtype), rng.random(size))
        flag_count += any(effect.exceeds(0) for effect in effects)
    assert flag_count <= 1


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_sizes_match_planted_values_at_any_scale(scale):
    rng = np.random.default_rng(0)
    noise = scale * rng.standard_normal(100_000)
    groups = np.arange(noise.size) % 2
    correlated = signal.lfilter([1], [1, -0.6], noise)
    correlated[::7] = np.nan
    cases = [
        (measure_heavy_tails(scale * rng.laplace(size=noise.size)), 1.0),
        (measure_neighbor_correlation(correlated), 0.6),
        # Variances of 1 and 4 have mean 2.5 and standard deviation 1.5.
        (measure_variance_heterogeneity(noise * (1 + groups), groups), 0.6),
        (measure_variance_trend(noise * (1 + groups), 1.0 * groups), 0.6),
        (measure_mean_trend(noise + 2 * scale * groups, 1.0 * groups), 0.5),
    ]
    for effect, expected in cases:
        assert effect.size == pytest.approx(expected, rel=0.1)
        assert effect.exceeds(expected / 2)


def test_the_trend_z_score_matches_scipy_analysis_of_variance():
    groups = np.arange(400) % 8
    residuals = np.random.default_rng(1).standard_normal(400) + 0.1 * groups
    p_value = stats.f_oneway(*(residuals[groups == index] for index in range(8))).pvalue
    effect = measure_mean_trend(residuals, 1.0 * groups)
    assert effect.z_score == pytest.approx(stats.norm.isf(p_value), abs=0.1)


@pytest.mark.parametrize("residuals", [np.zeros(20), np.ones(1), np.array([1.0, -2.0])])
def test_degenerate_residuals_show_no_effect(residuals):
    effects = measure_all(residuals, np.arange(residuals.size, dtype=float))
    assert not any(effect.exceeds(0) for effect in effects)
