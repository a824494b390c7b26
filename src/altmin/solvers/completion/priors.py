"""The priors of the Bayesian model, and the initial posteriors that follow from them.

The model is ``y[i, j] = U[i] @ V[j] + noise``. Each row of a factor has a Gaussian prior whose mean
is a linear function of that row's features. The coefficients, the prior covariance and the noise
variance are estimated from the data (empirical Bayes).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, abs_squared, draw_gaussian, get_float_info
from altmin.core.lowrank import LowRank
from altmin.linalg.orthogonalization import orthonormalize
from altmin.sampling.compressed_rows import (
    clip_residuals,
    compute_covariances,
    multiply_pattern,
    multiply_values,
)
from altmin.sampling.entries import Connectivity, SampledMatrix, measure_connectivity
from altmin.solvers.completion.posterior import (
    DesignMatrix,
    FactorPair,
    FactorPosterior,
    FactorPrior,
    Posterior,
    average_covariances,
    compute_trace_products,
)
from altmin.solvers.completion.problem import MAX_SMALL_ENTRIES, CompletionScaling

# Singular vectors of the sparsity pattern that serve as features, and their subspace iterations.
PATTERN_FEATURE_COUNT = 16
PATTERN_ITERATIONS = 3
# The entry count at which a factor row has weight 1/2 in the feature regression.
HALF_WEIGHT_COUNT = 5
# A wider design matrix is reduced to this many directions by a random range finder.
MAX_FEATURE_DIRECTIONS = 1024
# The regression subsamples the factor rows, but keeps at least this many in total and per feature.
MIN_SAMPLE_ROWS = 10_000
MIN_ROWS_PER_FEATURE = 500
# The maximum over-relaxation of the regression step, for rows that are dominated by their prior.
MAX_OVERRELAXATION = 20
# Candidate ridge parameters, relative to the largest eigenvalue of the features' Gram matrix.
RELATIVE_RIDGES = np.geomspace(1e-12, 100, 57)[:, None]

# Per-column noise variances are shrunk towards at most this multiple of their median, so that one
# noisy column sets no floor for the others.
MAX_SHRINKAGE_TARGET = 3
# A column with this multiple of the median noise variance is atypical of the shared prior.
ATYPICAL_NOISE_RATIO = 100

# Limits for factor analysis: columns, cells, and the RMS number of missing values in a row.
MAX_TABLE_COLUMNS = 500
MAX_TABLE_CELLS = 12_000_000
MAX_MISSING_PER_ROW = 32

# The fraction of the noise variance that is initially assigned to new components.
NEW_COMPONENT_FRACTION = 0.5
# Subspace iterations that initialise new components.
INITIALIZATION_ITERATIONS = 6


class FeatureRegression:
    """A weighted ridge regression of each component of a factor on a design matrix.

    The intercept is not penalised. Generalised cross-validation (GCV) selects the ridge parameter.

    Parameters
    ----------
    counts
        The number of entries for each factor row, which determines its weight.
    design
        A dense or sparse matrix with one row per factor row, or None to fit only the intercept.
    """

    def __init__(self, counts: Array, design: Any = None) -> None:
        sample_size = MIN_SAMPLE_ROWS
        if design is not None:
            sample_size = max(sample_size, MIN_ROWS_PER_FEATURE * design.shape[1])
        self.sample = slice(None, None, max(len(counts) // sample_size, 1))
        self.full_design = _stack_designs(np.ones((len(counts), 1), np.float32), design)
        self._sample_design = self.full_design[self.sample].copy()
        self._features = None if design is None else design[self.sample].copy()
        weights = counts[self.sample] / (counts[self.sample] + HALF_WEIGHT_COUNT)
        self._total_weight = weights.sum()
        self._weights = weights.astype(float if design is None else design.dtype)[:, None]
        if self._features is not None:
            self.centre = (self._features.T @ self._weights)[:, 0] / self._total_weight
            self._eigenvalues, self._eigenvectors = self._decompose_gram(self._features)

    def _decompose_gram(self, features: DesignMatrix) -> tuple[Array, Array]:
        """Return the nonzero eigenpairs of the weighted, centred Gram matrix of `features`."""
        centre = self.centre
        basis = None
        if features.shape[1] > MAX_FEATURE_DIRECTIONS:
            shape = features.shape[0], min(MAX_FEATURE_DIRECTIONS, features.shape[0])
            basis = orthonormalize(
                features.T @ draw_gaussian(np.random.default_rng(0), shape, features.dtype)
            )
            features = features @ basis
            centre = centre @ basis
        gram = features.T @ (features * self._weights)
        if sp.issparse(gram):
            gram = gram.toarray()
        eigenvalues, eigenvectors = np.linalg.eigh(
            gram - self._total_weight * np.outer(centre, centre)
        )
        is_nonzero = eigenvalues > 100 * np.finfo(features.dtype).eps * self._total_weight
        eigenvectors = eigenvectors[:, is_nonzero]
        return eigenvalues[is_nonzero], eigenvectors if basis is None else basis @ eigenvectors

    def fit_coefficients(self, mean: Array, mean_variances: Array) -> tuple[Array, Array]:
        """Return the intercept and the coefficients for `mean`, the factor rows in `sample`.

        `mean_variances` holds the average posterior variance of each component.
        """
        total_weight = self._total_weight
        weighted = self._weights.astype(mean.real.dtype, copy=False) * mean
        average = weighted.sum(0, dtype=np.result_type(mean, float)) / total_weight
        if self._features is None:
            return average.astype(mean.dtype), np.zeros((0, len(average)), mean.dtype)
        eigenvalues = self._eigenvalues
        rhs = self._eigenvectors.T @ (
            self._features.T @ weighted - total_weight * np.outer(self.centre, average)
        )
        # GCV minimises RSS / (residual degrees of freedom)², with RSS averaged over components.
        ridges = RELATIVE_RIDGES * eigenvalues.max(initial=1)
        shrinkage = eigenvalues / (eigenvalues + ridges)
        raw_squares = np.einsum("nr,nr->r", weighted.conj(), mean).real
        total_squares = raw_squares - total_weight * abs_squared(average)
        variance_term = total_weight * mean_variances
        explained_squares = (shrinkage * (2 - shrinkage) / eigenvalues) @ abs_squared(rhs)
        residual_squares = total_squares + variance_term - explained_squares
        residual_dof = np.maximum(total_weight - 1 - shrinkage.sum(1, keepdims=True), 1e-3)
        fractions = residual_squares / (abs(total_squares) + variance_term + 1e-300)
        unexplained = np.maximum(fractions.mean(1, keepdims=True), 10 * np.finfo(mean.dtype).eps)
        ridge = ridges[(unexplained / residual_dof**2).argmin()]
        coefficients = self._eigenvectors @ (rhs / (eigenvalues[:, None] + ridge))
        intercept = average - self.centre @ coefficients
        return intercept.astype(mean.dtype), coefficients.astype(mean.dtype)

    def smooth_rows(self, rows: Array) -> Array:
        """Return `rows` plus their ridge prediction from the features."""
        if self._features is None:
            return rows
        rhs = self._eigenvectors.T @ (self._features.T @ rows[self.sample])
        coefficients = self._eigenvectors @ (rhs / (self._eigenvalues + HALF_WEIGHT_COUNT)[:, None])
        return rows + self.full_design[:, 1:] @ coefficients

    def fit_prior(
        self, mean: Array, covariance: Array, previous_prior: FactorPrior | None = None
    ) -> FactorPosterior:
        """Return the posterior (`mean`, `covariance`) with a prior that is re-estimated from it.

        `mean` is shrunk towards `previous_prior`, which slows this EM step when entries are scarce.
        The step is then over-relaxed by the inverse of a row's effective degrees of freedom.
        """
        targets = sample_mean = np.ascontiguousarray(mean[self.sample])
        mean_covariance = average_covariances(covariance[self.sample])
        if previous_prior is not None and self._features is not None:
            effective_dof = len(mean_covariance) - compute_trace_products(
                covariance[:: 1 + len(mean) // 1000], previous_prior.precision.T
            )
            if (high_dof := float(np.quantile(effective_dof, 0.9))) < 1:
                old_mean = previous_prior.design[self.sample] @ previous_prior.coefficients
                divisor = max(high_dof, 1 / MAX_OVERRELAXATION)
                targets = old_mean + (sample_mean - old_mean) / divisor
        intercept, slopes = self.fit_coefficients(targets, mean_covariance.diagonal().real)
        coefficients = np.vstack([intercept, slopes])
        prior_mean = self._sample_design @ coefficients
        residuals = sample_mean - prior_mean
        scatter = residuals.T @ residuals.conj() / len(sample_mean) + mean_covariance
        # A component can be constant (a matrix of column means) or fully explained by the features.
        # The floor keeps its prior variance positive, so that the entries can override the prior.
        total_variances = np.diag(scatter).real + prior_mean[:: 1 + len(sample_mean) // 1000].var(0)
        floor = 1e-6 * total_variances + 1e-20 * abs_squared(intercept) + 1e-30
        prior_covariance = scatter.astype(np.result_type(scatter, float)) + np.diag(floor)
        prior = FactorPrior(self.full_design, coefficients, prior_covariance)
        return FactorPosterior(mean, covariance, prior)


def _stack_designs(left: Any, right: Any) -> Any:
    """Concatenate two design matrices by column. Either may be None, and `right` may be sparse."""
    if left is None:
        return right
    if right is None:
        return left
    if sp.issparse(right):
        return sp.hstack([sp.csr_array(left), right], "csr")
    return np.hstack([left, right])


def has_informative_pattern(entries: SampledMatrix) -> bool:
    """Return whether the entry counts are overdispersed on both axes, as for user ratings."""
    is_overdispersed = all(rows.counts.var() > 3 * rows.counts.mean() for rows in entries.by_axis)
    return is_overdispersed and min(entries.shape) >= 5 * PATTERN_FEATURE_COUNT


def _compute_pattern_features(entries: SampledMatrix) -> tuple[Array, Array]:
    """Return for each axis the leading singular vectors of the pattern and the log entry count.

    Each feature has unit variance, and is zero for a row or column with no entries.
    """
    degree_scales = [
        ((rows.counts + HALF_WEIGHT_COUNT) ** -0.5).astype(np.float32)[:, None]
        for rows in entries.by_axis
    ]
    vectors = [
        np.empty(0),
        draw_gaussian(entries.rng, (entries.shape[1], PATTERN_FEATURE_COUNT), np.float32),
    ]
    vectors[1][:, :1] = np.sqrt(entries.cols.counts)[:, None]
    for axis in (0, 1) * PATTERN_ITERATIONS:
        product = degree_scales[axis] * entries.by_axis[axis].map_blocks(
            multiply_pattern, (), degree_scales[1 - axis] * vectors[1 - axis]
        )
        eigenvalues, eigenvectors = np.linalg.eigh(product.T @ product)
        norms = np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues[-1]))
        vectors[axis] = product @ (eigenvectors / norms)
    row_features, col_features = (
        np.hstack([basis * scales, np.log1p(rows.counts, dtype=np.float32)[:, None]])
        for basis, scales, rows in zip(vectors, degree_scales, entries.by_axis, strict=True)
    )
    return (
        row_features / (row_features.std(0) + 1e-12),
        col_features / (col_features.std(0) + 1e-12),
    )


@dataclass(frozen=True, eq=False)
class ModelStructure:
    """The properties of the model that are fixed before a fit."""

    regressions: tuple[FeatureRegression, FeatureRegression]
    has_column_noise: bool
    """Whether each column has a separate noise variance."""
    uses_factor_analysis: bool
    has_user_features: bool
    has_pattern_features: bool
    connectivity: Connectivity
    learns_noise_model: bool
    """Whether the residuals may show levels by row or column, or heavy tails."""

    @classmethod
    def from_entries(
        cls,
        entries: SampledMatrix,
        has_column_noise: bool,
        rank: int | None,
        user_features: Sequence[DesignMatrix | None],
        learns_noise_model: bool,
    ) -> Self:
        """Select the structure. `user_features` holds a design matrix or None for each axis."""
        has_user_features = any(design is not None for design in user_features)
        is_unconstrained = not (rank or has_user_features) and entries.start is None
        uses_factor_analysis = has_column_noise and is_unconstrained and _is_long_table(entries)
        pattern_features: Sequence[Array | None] = None, None
        if not uses_factor_analysis and has_informative_pattern(entries):
            pattern_features = _compute_pattern_features(entries)
        left, right = (
            FeatureRegression(
                rows.counts, _stack_designs(pattern_features[axis], user_features[axis])
            )
            for axis, rows in enumerate(entries.by_axis)
        )
        is_small = len(entries) <= MAX_SMALL_ENTRIES
        return cls(
            (left, right),
            has_column_noise,
            uses_factor_analysis,
            has_user_features,
            pattern_features[0] is not None,
            measure_connectivity(entries) if is_small else Connectivity(0, 0),
            learns_noise_model,
        )

    def estimate_noise_variance(self, sums: Array, weights: Array, counts: Array) -> Array:
        """Return each column's noise variance, from ``sums / weights`` over `counts` entries.

        Per-column variances are shrunk towards their average with a prior weight of two entries.
        """
        if not self.has_column_noise:
            return np.full(len(sums), max(sums.sum() / weights.sum(), 0))
        variances = np.maximum(sums, 0) / np.maximum(weights, 1e-300)
        target = np.average(variances, weights=counts)
        if variances.any():
            target = min(target, MAX_SHRINKAGE_TARGET * np.median(variances[variances > 0]))
        return (counts * variances + 2 * target) / (counts + 2)


def widen_column_prior(
    left: FactorPosterior, right: FactorPosterior, noise_variance: Array
) -> FactorPosterior:
    """Return `right` with a prior under which any component could explain an atypical column.

    A concentration can depend on components that are weak in the spectra beside it. The shared
    prior would shrink those loadings to zero, and leave the column as noise.
    """
    max_variance = noise_variance.max()
    if max_variance < ATYPICAL_NOISE_RATIO * np.median(noise_variance):
        return right
    moment = left.second_moment + left.mean_covariance
    added = max_variance / len(moment) * np.linalg.inv(moment).conj()
    return replace(right, prior=replace(right.prior, covariance=right.prior.covariance + added))


def _is_long_table(entries: SampledMatrix) -> bool:
    """Return whether the rows determine the column covariance, with few enough missing values."""
    row_count, col_count = entries.shape
    is_too_large = col_count > MAX_TABLE_COLUMNS or row_count * col_count > MAX_TABLE_CELLS
    if entries.dtype.kind == "c" or is_too_large or not entries.norm:
        return False
    counts = entries.rows.counts
    effective_sample_size = abs_squared(counts / col_count).sum()
    rms_missing_count = abs_squared(float(col_count) - counts).mean() ** 0.5
    return bool(
        effective_sample_size >= 2 * col_count
        and rms_missing_count <= min(MAX_MISSING_PER_ROW, 0.65 * col_count)
    )


def initialize_posterior(entries: SampledMatrix, structure: ModelStructure) -> Posterior:
    """Return a rank-1 posterior: the column means if significant, else the leading direction."""
    dtype = np.result_type(entries.dtype, float)
    row_count, col_count = entries.shape
    sums = entries.cols.map_blocks(multiply_values, (), np.ones((row_count, 1), entries.dtype))
    sums = sums.astype(dtype)
    mean_square = entries.norm**2 / len(entries)
    global_mean = sums.sum() / len(entries)
    counts = np.maximum(entries.cols.counts, 1)[:, None]
    if not mean_square:
        left, right = (
            FactorPosterior.from_mean(np.zeros((size, 1), dtype), 1e-15) for size in entries.shape
        )
        return Posterior((left, right), np.full(col_count, 1e-30))
    if (
        abs_squared(global_mean) < 0.2 * mean_square
        and (abs_squared(sums) / counts).mean() < 3 * mean_square
    ):
        factors = initialize_components(entries, structure, 1, NEW_COMPONENT_FRACTION * mean_square)
        return Posterior(factors, np.full(col_count, (1 - NEW_COMPONENT_FRACTION) * mean_square))

    # U is a column of ones, and V holds the column means, shrunk towards the global mean.
    col_means = sums / counts
    explained = (abs_squared(col_means) * counts).sum() / len(entries)
    noise_variance = max(mean_square - explained, 1e-6 * mean_square)
    prior_variance = np.array([[np.var(col_means) + 0.1 * noise_variance]], dtype)
    right_variance = 1 / (counts / noise_variance + 1 / prior_variance.real)
    right = FactorPosterior(
        right_variance * (sums / noise_variance + global_mean / prior_variance),
        right_variance,
        FactorPrior.from_shared_mean(col_count, np.array([global_mean]), prior_variance),
    )
    ones = np.ones((row_count, 1), dtype)
    left_variance = 0.1 * noise_variance / mean_square
    left_prior = FactorPrior.from_shared_mean(row_count, ones[0], left_variance * ones[:1])
    left = FactorPosterior(ones, left_variance * ones.real, left_prior)
    return Posterior((left, right), np.full(col_count, noise_variance))


def initialize_components(
    entries: SampledMatrix,
    structure: ModelStructure,
    component_count: int,
    mean_square: float,
    posterior: Posterior | None = None,
) -> FactorPair:
    """Return new components with a total prior `mean_square`, by subspace iteration.

    The directions are the leading singular vectors of the clipped, degree-normalised entries, or
    of the residuals of `posterior` if it is given.
    """
    dtype = entries.dtype
    if posterior:
        clip_level = posterior.median_noise_variance**0.5
        means = [factor.mean for factor in posterior.factors]
    else:
        clip_level = entries.norm / len(entries) ** 0.5 or 1
        means = [np.zeros((size, 0), dtype) for size in entries.shape]
    entries = entries.with_axes(
        rows.transform_blocks(clip_residuals, [means[axis]], means[1 - axis], clip_level)
        for axis, rows in enumerate(entries.by_axis)
    )
    real_dtype = get_float_info(dtype).dtype
    degree_scales = [
        ((rows.counts[:, None] + rows.counts.mean() / 2) ** -0.5).astype(real_dtype)
        for rows in entries.by_axis
    ]
    vectors = [np.empty(0), draw_gaussian(entries.rng, (entries.shape[1], component_count), dtype)]
    for axis in (0, 1) * INITIALIZATION_ITERATIONS:
        product = entries.by_axis[axis].map_blocks(
            multiply_values, (), degree_scales[1 - axis] * vectors[1 - axis].conj()
        )
        if structure.has_user_features:
            product = structure.regressions[axis].smooth_rows(product)
        vectors[axis] = _orthonormalize_by_cholesky(degree_scales[axis] * product)
    variance = float(mean_square / component_count) ** 0.5
    # Scale each vector to an RMS of 1, clip it at 2, and start at half of the prior deviation.
    normalized = (basis * len(basis) ** 0.5 for basis in vectors)
    left, right = (u / np.maximum(np.abs(u) / 2, 1) * (0.5 * variance**0.5) for u in normalized)
    return FactorPosterior.from_mean(left, variance), FactorPosterior.from_mean(right, variance)


def _orthonormalize_by_cholesky(columns: Array) -> Array:
    """Return nearly orthonormal columns by Cholesky QR, several times faster than Householder."""
    gram = (columns.conj().T @ columns).astype(np.result_type(columns, float))
    jitter = 100 * get_float_info(columns.dtype).eps * np.trace(gram).real + 1e-60
    triangle = np.linalg.cholesky(gram + jitter * np.eye(len(gram)), upper=True)
    return columns @ np.linalg.inv(triangle).astype(columns.dtype)


def approximate_posterior(
    entries: SampledMatrix, structure: ModelStructure, estimate: LowRank
) -> Posterior:
    """Return a Laplace approximation at `estimate`, with the noise variance from its residuals."""
    estimate = estimate.astype(np.result_type(entries.dtype, float))
    dof_fraction = max(1 - entries.count_parameters(estimate.rank) / len(entries), 0.05)
    counts = entries.cols.counts
    noise_variance = structure.estimate_noise_variance(
        entries.compute_column_squared_errors(estimate), dof_fraction * counts, counts
    )
    noise_variance = np.maximum(noise_variance, 1e-30)
    means = estimate.left, estimate.right
    weights = np.ones(entries.shape[0]), 1 / noise_variance
    factors = []
    for axis, rows in enumerate(entries.by_axis):
        mean = means[axis]
        prior = structure.regressions[axis].fit_prior(mean, 0.01 * abs_squared(mean)).prior
        shared = means[1 - axis], weights[1 - axis], prior.precision
        covariance = rows.map_blocks(compute_covariances, [weights[axis]], *shared)
        factors.append(FactorPosterior(mean, covariance, prior))
    return Posterior((factors[0], factors[1]), noise_variance)


def predict_empty_slots(
    entries: SampledMatrix,
    scaling: CompletionScaling,
    axis: int,
    factor: FactorPosterior,
    design: DesignMatrix | None,
) -> tuple[Array, Array]:
    """Return the prior means of the slots of `axis` without entries, and their covariance.

    The prior of the fit uses pattern features, which these slots lack, so it is fitted again. With
    an informative pattern, they also get the mean residual of the 20% with the fewest entries.
    """
    counts = entries.by_axis[axis].counts
    regression = FeatureRegression(counts, scaling.select_solved_rows(axis, design))
    prior = regression.fit_prior(factor.mean, factor.covariance).prior
    means, coefficients = regression.fit_coefficients(
        factor.mean[regression.sample], factor.mean_covariance.diagonal().real
    )
    if design is not None:
        empty_design = design[scaling.slots[axis] >= len(counts)]
        means = means + np.vstack([empty_design @ coefficients, regression.centre @ coefficients])
    if has_informative_pattern(entries):
        is_rare = counts <= np.quantile(counts, 0.2)
        means = means + (factor.mean[is_rare] - prior.design[is_rare] @ prior.coefficients).mean(0)
    return means, prior.covariance
