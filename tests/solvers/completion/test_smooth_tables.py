import numpy as np

from altmin import matrix_completion
from altmin.metrics import relative_error


def complete_table(rng, truth):
    observed = np.where(rng.random(truth.shape) < 0.2, np.nan, truth)
    return matrix_completion(observed, noise="per_column")


def test_spectra_are_completed_in_few_iterations():
    rng = np.random.default_rng(0)
    offsets = np.linspace(0, 1, 60) - rng.random((3, 120, 1))
    truth = (rng.uniform(0.5, 2, (3, 120, 1)) * np.exp(-((offsets / 0.12) ** 2))).sum(axis=0)
    result = complete_table(rng, truth + 1e-5 * rng.normal(size=truth.shape))
    assert result.verdict == "approximate"
    assert result.iterations < 90
    assert relative_error(result.estimate, truth) < 2e-4


def test_decaying_spectrum_with_a_gap_is_exact():
    rng = np.random.default_rng(0)
    truth = (rng.normal(size=(100, 12)) * 0.55 ** np.arange(12)) @ rng.normal(size=(12, 50))
    result = complete_table(rng, truth)
    assert result.verdict == "exact"
    assert result.rank == 12
