"""Factor analysis by EM, for long tables with few missing values per row.

The objective is the likelihood of the observed values under rows ``~ N(mean, W @ W.T + diag(ψ))``.
The E-step replaces each missing value by its conditional mean, at a cost that depends only on the
number of missing values. The M-step computes the expected sample covariance, and fits the loadings
W and the noise variances ψ to the eigenvalues that exceed the sampling noise. Those are shrunk by
the optimal rule for Stein's loss of Donoho, Gavish and Johnstone (2018).
"""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, abs_squared, iter_slices
from altmin.core.driver import State
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.posterior import (
    FactorPosterior,
    FactorPrior,
    Posterior,
    PosteriorState,
    average_covariances,
)
from altmin.solvers.completion.priors import FeatureRegression

MAX_EM_STEPS = 100
# Fixed-point updates of the noise variances in each M-step.
NOISE_UPDATE_COUNT = 2
# EM ends when the squared change of the imputed values is below this fraction of their variance.
EM_TOLERANCE = 3e-4
# For columns of unit variance: the minimum noise variance, and the level that counts as noiseless.
MIN_NOISE_VARIANCE = 1e-6
NOISELESS_VARIANCE = 1e-4


@dataclass(frozen=True, eq=False)
class FactorModel:
    """A row is ``mean + loadings @ z`` plus independent noise, for a standard normal z."""

    mean: Array
    loadings: Array
    noise_variance: Array

    @classmethod
    def from_factors(
        cls, left: Array, left_covariance: Array, right: Array, noise_variance: Array
    ) -> Self:
        """Return the model of a new row of ``left @ right.T``, by matching moments of `left`."""
        mean = left.mean(0, dtype=np.result_type(left, float))
        scatter = (left - mean).T @ (left - mean).conj() / len(left)
        eigenvalues, eigenvectors = np.linalg.eigh(scatter + average_covariances(left_covariance))
        loadings = right @ (eigenvectors * np.sqrt(eigenvalues.clip(0)))
        return cls(right @ mean, loadings, noise_variance)

    def infer_latents(self, matrix: sp.csr_array) -> tuple[Array, Array]:
        """Return the posterior mean and covariance of z for each row of `matrix`."""
        used_cols, indices = np.unique(matrix.indices, return_inverse=True)
        row_count = matrix.shape[0]
        W = self.loadings[used_cols]
        rank = W.shape[1]
        weighted = W.conj() / self.noise_variance[used_cols, None]
        outer_products = (weighted[:, :, None] * W[:, None]).reshape(len(used_cols), rank * rank)
        pattern, centred = (
            sp.csr_array((values, indices, matrix.indptr), (row_count, len(used_cols)))
            for values in (np.ones(matrix.nnz), matrix.data - self.mean[matrix.indices])
        )
        precision = (pattern @ outer_products).reshape(row_count, rank, rank) + np.eye(rank)
        covariance = np.linalg.inv(precision)
        return np.einsum("nkl,nl->nk", covariance, centred @ weighted), covariance


def iterate_factor_analysis(
    entries: SampledMatrix,
    start: Posterior | None = None,
    tol: float = EM_TOLERANCE,
    noise_floor: float | None = None,
) -> Generator[PosteriorState, None, Posterior]:
    """Run EM to `tol`, or until `is_noiseless`, a case that belief propagation handles better.

    A `noise_floor` replaces `MIN_NOISE_VARIANCE`, and disables the second condition.
    """
    table = DenseTable(entries)
    if start is None:
        mean = table.values.sum(0) / np.maximum(entries.cols.counts, 1)
        model = FactorModel(mean, np.zeros((len(mean), 0)), np.ones(len(mean)))
    else:
        left, right = start.factors
        model = FactorModel.from_factors(
            left.mean, left.covariance, right.mean, start.noise_variance
        )
    previous_imputed: Array | float = np.inf
    for _ in range(MAX_EM_STEPS):
        imputed, missing_covariance = table.impute_missing(model)

        mean = imputed.mean(0)
        centred = imputed - mean
        covariance = (centred.T @ centred + missing_covariance) / len(imputed)
        loadings, noise_variance = _fit_loadings(
            covariance, model.noise_variance, table.aspect_ratio, noise_floor or MIN_NOISE_VARIANCE
        )
        model = FactorModel(mean, loadings, noise_variance)

        # Intermediate states treat the imputed values as observed, so all rows share a covariance.
        weighted = loadings / noise_variance[:, None]
        latent_covariance = np.linalg.inv(loadings.T @ weighted + np.eye(weighted.shape[1]))
        covariances = np.broadcast_to(latent_covariance, (len(imputed), *latent_covariance.shape))
        state = table.build_state(model, centred @ (weighted @ latent_covariance), covariances)
        yield state

        change = (abs_squared(imputed - previous_imputed).sum(0) / noise_variance).sum()
        missing_variance = (missing_covariance.diagonal() / noise_variance).sum()
        if change <= tol * missing_variance or (not noise_floor and is_noiseless(state.learned)):
            break
        previous_imputed = imputed
    state = table.build_state(model, *model.infer_latents(entries.matrix))
    yield state
    return state.learned


def is_noiseless(posterior: Posterior) -> bool:
    """Return whether three quarters of the noise variances are below `NOISELESS_VARIANCE`."""
    return bool(np.quantile(posterior.noise_variance, 0.75) < NOISELESS_VARIANCE)


def _fit_loadings(
    covariance: Array, noise_variance: Array, aspect_ratio: float, noise_floor: float
) -> tuple[Array, Array]:
    """Return the loadings and the updated `noise_variance` for a sample `covariance`.

    After whitening, the eigenvalues of the noise end at the Marchenko-Pastur edge,
    ``(1 + sqrt(aspect_ratio))²``, where `aspect_ratio` is the number of columns per sample.
    """
    for step in range(NOISE_UPDATE_COUNT + 1):
        noise_std = np.sqrt(noise_variance)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance / noise_std / noise_std[:, None])
        is_signal = eigenvalues > (1 + aspect_ratio**0.5) ** 2
        if step < NOISE_UPDATE_COUNT:
            weights = abs_squared(eigenvectors) / np.where(is_signal, eigenvalues, 1)
            factors = weights @ np.where(is_signal, 1, eigenvalues) / weights.sum(1)
            noise_variance = np.maximum(noise_variance * factors, noise_floor)
    # Invert eigenvalue = (1 + spike)(1 + aspect_ratio / spike) for the population spike.
    excess = eigenvalues[is_signal] - 1 - aspect_ratio
    spikes = (excess + np.sqrt(np.maximum(excess**2 - 4 * aspect_ratio, 0))) / 2
    squared_cosines = (1 - aspect_ratio / spikes**2) / (1 + aspect_ratio / spikes)
    loadings = noise_std[:, None] * eigenvectors[:, is_signal] * np.sqrt(spikes * squared_cosines)
    return loadings[:, ::-1], noise_variance


class DenseTable:
    """The entries as a dense array, with the rows batched by their number of missing values."""

    def __init__(self, entries: SampledMatrix) -> None:
        row_count, col_count = entries.shape
        self.entries = entries
        self.values = entries.matrix.toarray().astype(float, copy=False)
        self.observed_mask = entries.rows.build_csr(np.ones(len(entries), bool)).toarray()
        self.effective_sample_size = float(abs_squared(entries.rows.counts / col_count).sum())
        # Only the observed pairs of values add sampling noise to the covariance.
        self.aspect_ratio = col_count * self.effective_sample_size / row_count**2
        self.batches = []
        missing_counts = col_count - entries.rows.counts
        for count in np.unique(missing_counts[missing_counts > 0]):
            rows = np.flatnonzero(missing_counts == count)
            cols = np.nonzero(~self.observed_mask[rows])[1].reshape(-1, count)
            slices = iter_slices(len(rows), (1 << 17) // count**2)
            self.batches += [(rows[batch, None], cols[batch]) for batch in slices]

    def impute_missing(self, model: FactorModel) -> tuple[Array, Array]:
        """Return the table with conditional means, and the sum of the conditional covariances."""
        self.entries.rows.call_counter.add()
        precision = np.linalg.inv(model.loadings @ model.loadings.T + np.diag(model.noise_variance))
        centred = (self.values - model.mean) * self.observed_mask
        impute_batch = partial(_impute_batch, precision, centred @ precision, centred)
        covariance_sums = self.entries.pool.map(impute_batch, self.batches)
        covariance_sum = sum(covariance_sums, np.zeros(precision.size)).reshape(precision.shape)
        return centred + model.mean, covariance_sum

    def build_state(self, model: FactorModel, latents: Array, covariances: Array) -> PosteriorState:
        """Return `model` as a posterior of two factors, given the moments of each row's z.

        The mean becomes an additional component, unless it lies in the span of the loadings.
        """
        row_count, rank = latents.shape
        W = model.loadings
        noise_variance = model.noise_variance
        noise_std = np.sqrt(noise_variance)
        prior_mean = np.linalg.lstsq(W / noise_std[:, None], model.mean / noise_std)[0]
        prior_covariance = np.eye(rank)
        mean_residual = model.mean - W @ prior_mean
        # Under sampling noise alone, the residual is chi-squared. Allow four standard deviations.
        dof = len(W) - rank
        inflation = 1 + prior_mean @ prior_mean
        threshold = inflation * (dof + 4 * (2 * dof) ** 0.5) / self.effective_sample_size
        if not dof or (rank and abs_squared(mean_residual / noise_std).sum() < threshold):
            W = W + np.outer(mean_residual, prior_mean) / inflation
        else:
            W = np.c_[model.mean, W]
            prior_mean = np.eye(1, rank + 1)[0]
            prior_covariance = np.pad(prior_covariance, (1, 0))
            latents = np.pad(latents, ((0, 0), (1, 0)))
            distinct = covariances if covariances.strides[0] else covariances[:1]
            padded = np.pad(distinct, ((0, 0), (1, 0), (1, 0)))
            covariances = np.broadcast_to(padded, (row_count, *prior_covariance.shape))
        prior = FactorPrior.from_shared_mean(row_count, prior_mean, prior_covariance)
        left = FactorPosterior(latents + prior_mean, covariances, prior)
        counts = np.maximum(self.entries.cols.counts, 1)
        inverse_moment = np.linalg.inv(prior_covariance + np.outer(prior_mean, prior_mean))
        right_covariance = np.multiply.outer(noise_variance / counts, inverse_moment)
        right = FeatureRegression(counts).fit_prior(W, right_covariance)
        posterior = Posterior((left, right), noise_variance)
        return State(
            posterior.estimate,
            np.linalg.norm((left.mean @ W.T - self.values) * self.observed_mask),
            stoppable=False,
            loss=float(np.log(noise_variance).mean()),
            learned=posterior,
        )


def _impute_batch(
    precision: Array, gradients: Array, centred: Array, missing: tuple[Array, Array]
) -> Array:
    """Set ``centred[missing]`` to its conditional mean, and return the flattened covariance sum."""
    cols = missing[1]
    flat_indices = cols[:, :, None] * len(precision) + cols[:, None]
    covariances = np.linalg.inv(precision.take(flat_indices))
    centred[missing] = -np.einsum("nkl,nl->nk", covariances, gradients[missing])
    return np.bincount(flat_indices.ravel(), covariances.ravel(), precision.size)
