"""A Gaussian model for panels whose rows are random walks, which have no low rank.

A low-rank fit of such a panel has many components and no spectral gap. It interpolates well, but
over a missing block it extrapolates the accidents of the other rows. Here a row is instead
``x[j] = a[j] x[j - 1] + increment[j]``, and the correlation of two increments depends only on their
lag. That needs a few parameters for each column, which EM estimates. The result has full rank.
"""

from dataclasses import replace

import numpy as np
import scipy.linalg

from altmin.core.arrays import Array, abs_squared
from altmin.core.residuals import measure_neighbor_correlation
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.factor_analysis import (
    EM_TOLERANCE,
    MAX_EM_STEPS,
    MIN_NOISE_VARIANCE,
    DenseTable,
    FactorModel,
)
from altmin.solvers.completion.posterior import Posterior, PosteriorState

# A low-rank fit has no gap from this rank on, if that is also this fraction of the columns.
MIN_RANK = 6
MIN_RANK_FRACTION = 0.2
# Each row has a covariance of size columns². This limits their total size.
MAX_COVARIANCE_SIZE = 20_000_000
MAX_COLUMNS = 128
# The lag-1 correlations of a random walk: of its values, and of its increments. White noise gives
# increments a correlation of -0.5, and smooth curves, which low rank suits, one near 1.
MIN_VALUE_CORRELATION = 0.8
INCREMENT_CORRELATION_RANGE = -0.2, 0.6
# The shrinkage of the increments' correlations towards zero, which keeps them positive definite.
CORRELATION_SHRINKAGE = 0.3


def is_random_walk(entries: SampledMatrix, low_rank_fit: Posterior) -> bool:
    """Return whether `low_rank_fit` has no gap, and the rows have nearly independent increments."""
    row_count, col_count = entries.shape
    if (
        entries.dtype.kind == "c"
        or low_rank_fit.rank < max(MIN_RANK, MIN_RANK_FRACTION * col_count)
        or col_count > min(row_count, MAX_COLUMNS)
        or row_count * col_count**2 > MAX_COVARIANCE_SIZE
    ):
        return False
    table = DenseTable(entries)
    values = np.ma.masked_array(table.values, ~table.observed_mask)
    increments = np.diff(values, axis=1)
    value_correlation, increment_correlation = (
        measure_neighbor_correlation((series - series.mean(0)).filled(np.nan)).size
        for series in (values, increments)
    )
    low, high = INCREMENT_CORRELATION_RANGE
    return value_correlation > MIN_VALUE_CORRELATION and low < increment_correlation < high


def fit_stationary_increments(entries: SampledMatrix, start: Posterior) -> PosteriorState:
    """Run EM from the completion of `start`, and return the final state."""
    table = DenseTable(entries)
    imputed = np.where(table.observed_mask, table.values, start.estimate.to_dense())
    missing_covariance = np.zeros((entries.shape[1],) * 2)
    for _ in range(MAX_EM_STEPS):
        mean = imputed.mean(0)
        centred = imputed - mean
        model = _fit_model(mean, (centred.T @ centred + missing_covariance) / len(imputed))
        previous_imputed = imputed
        imputed, missing_covariance = table.impute_missing(model)
        change = abs_squared(imputed - previous_imputed).sum()
        if change <= EM_TOLERANCE / 100 * np.trace(missing_covariance):
            break
    state = table.build_state(model, *model.infer_latents(entries.matrix))
    return replace(state, learned=replace(state.learned, is_random_walk=True), is_best=True)


def _fit_model(mean: Array, covariance: Array) -> FactorModel:
    """Return the model with stationary increments that matches the sample `covariance`."""
    size = len(mean)
    covariance = covariance + MIN_NOISE_VARIANCE * np.eye(size)
    differencing = np.eye(size) - np.diag(covariance.diagonal(1) / covariance.diagonal()[:-1], -1)
    increment_covariance = differencing @ covariance @ differencing.T
    stds = np.sqrt(increment_covariance.diagonal())
    sample = (increment_covariance / np.outer(stds, stds))[1:, 1:]
    # Dividing by the full length, and not by the number of pairs, keeps the matrix semi-definite.
    by_lag = np.array([sample.trace(lag) for lag in range(size - 1)]) / (size - 1)
    by_lag[1:] *= 1 - CORRELATION_SHRINKAGE
    correlation = scipy.linalg.block_diag(1, scipy.linalg.toeplitz(by_lag))
    integration = np.linalg.solve(differencing, np.diag(stds))
    eigenvalues, eigenvectors = np.linalg.eigh(integration @ correlation @ integration.T)
    # The split into signal and noise is not identified: noise gets half of its upper bound.
    noise_variance = eigenvalues[0] / 2
    loadings = eigenvectors * np.sqrt(eigenvalues - noise_variance)
    return FactorModel(mean, loadings[:, ::-1], np.full(size, noise_variance))
