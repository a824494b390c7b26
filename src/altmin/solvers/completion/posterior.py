"""The Gaussian posterior of the two factors of ``X = U @ V.T``, with their priors and the noise.

Index 0 of a pair is the left factor U (axis 0, the rows), and index 1 the right factor V.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, abs_squared, iter_slices
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.records import Key, register_record

type DesignMatrix = Array | sp.csr_array


@register_record("factor_prior")
@dataclass(frozen=True, eq=False)
class FactorPrior:
    """Independent Gaussian rows with means ``design @ coefficients`` and a shared covariance."""

    design: Annotated[DesignMatrix, Key("design_matrix")]
    coefficients: Annotated[Array, Key("coefficients")]
    covariance: Annotated[Array, Key("covariance")]

    @classmethod
    def from_shared_mean(cls, row_count: int, mean: Array, covariance: Array) -> Self:
        return cls(np.ones((row_count, 1), np.float32), mean[None], covariance)

    @cached_property
    def mean(self) -> Array:
        return self.design @ self.coefficients

    @cached_property
    def precision(self) -> Array:
        return np.linalg.inv(self.covariance)


@register_record("factor_posterior")
@dataclass(frozen=True, eq=False)
class FactorPosterior:
    """An independent Gaussian for each row of one factor."""

    mean: Annotated[Array, Key("mean")]
    covariance: Annotated[Array, Key("covariance")]
    """Shape (rows, rank, rank), or (rows, rank) if only the diagonals are stored."""
    prior: Annotated[FactorPrior, Key("prior")]

    @classmethod
    def from_mean(cls, mean: Array, variance: float) -> Self:
        """Return rows of isotropic `variance`, with a zero-mean prior of the same variance."""
        row_count, rank = mean.shape
        prior = FactorPrior.from_shared_mean(
            row_count, np.zeros(rank, mean.dtype), variance * np.eye(rank)
        )
        return cls(mean, np.full(mean.shape, variance, mean.real.dtype), prior)

    @property
    def is_diagonal(self) -> bool:
        return self.covariance.ndim == 2

    @cached_property
    def second_moment(self) -> Array:
        """The average outer product of the rows of `mean`."""
        return self.mean.T @ self.mean.conj() / len(self.mean)

    @cached_property
    def mean_covariance(self) -> Array:
        return average_covariances(self.covariance)

    def to_full_covariance(self, dtype: DTypeLike) -> "FactorPosterior":
        covariance = self.covariance
        if self.is_diagonal:
            covariance = covariance[..., None] * np.eye(self.mean.shape[1], dtype=dtype)
        return FactorPosterior(self.mean.astype(dtype, copy=False), covariance, self.prior)

    def to_diagonal_covariance(self, dtype: DTypeLike) -> "FactorPosterior":
        variances = self.covariance if self.is_diagonal else self.covariance.diagonal(0, 1, 2)
        return FactorPosterior(
            self.mean.astype(dtype, copy=False), variances.astype(dtype, copy=False), self.prior
        )

    def compute_trace_products(self, matrix: Array) -> Array:
        return compute_trace_products(self.covariance, matrix)

    def apply_transform(self, transform: Array) -> "FactorPosterior":
        """Return the posterior of ``factor @ transform``."""
        T = transform.astype(self.mean.dtype)
        prior = FactorPrior(
            self.prior.design,
            self.prior.coefficients @ T,
            transform.T @ self.prior.covariance @ transform.conj(),
        )
        if self.is_diagonal:
            covariance = self.covariance @ abs_squared(T)
        else:
            covariance = T.T @ self.covariance @ T.conj()
        return FactorPosterior(self.mean @ T, covariance, prior)

    def append_components(self, new: "FactorPosterior") -> "FactorPosterior":
        """Append the columns of `new`, as independent components with a prior mean of zero."""
        dtype = self.mean.dtype
        mean = np.hstack([self.mean, new.mean], dtype=dtype)
        if self.is_diagonal:
            covariance = np.hstack([self.covariance, new.covariance], dtype=self.covariance.dtype)
        else:
            covariance = _build_block_diagonal(
                self.covariance, new.to_full_covariance(dtype).covariance
            )
        prior = FactorPrior(
            self.prior.design,
            np.pad(self.prior.coefficients.astype(dtype), ((0, 0), (0, new.mean.shape[1]))),
            _build_block_diagonal(self.prior.covariance, new.prior.covariance),
        )
        return FactorPosterior(mean, covariance, prior)


type FactorPair = tuple[FactorPosterior, FactorPosterior]


@register_record("noise_scales")
@dataclass(frozen=True, eq=False)
class NoiseScales:
    """The noise variance of each entry as a multiple of its column's, in column-major order."""

    positions: Annotated[Array, Key("positions")]
    values: Annotated[Array, Key("values")]

    @classmethod
    def from_entries(cls, rows: Array, cols: Array, values: Array) -> Self:
        return cls(_encode_positions(rows, cols), values)

    def get_values(self, rows: Array, cols: Array) -> Array:
        return self.values[np.searchsorted(self.positions, _encode_positions(rows, cols))]


def _encode_positions(rows: Array, cols: Array) -> Array:
    return (cols.astype(np.int64) << 32) + rows


@register_record("completion_posterior")
@dataclass(frozen=True, eq=False)
class Posterior:
    """Two independent factors, and the noise variance of each column."""

    factors: Annotated[FactorPair, Key("factors")]
    noise_variance: Annotated[Array, Key("noise_variance")]
    noise_scales: Annotated[NoiseScales | None, Key("noise_scales", is_optional=True)] = None
    """None unless the noise varies by row or has heavy tails."""
    is_random_walk: Annotated[bool | None, Key("is_random_walk", is_optional=True)] = None
    """True for the full-rank model of `stationary_increments`."""
    is_smooth_table: Annotated[bool | None, Key("is_smooth_table", is_optional=True)] = None
    """Whether `fit_smooth_table` produced the factors."""

    def get_noise_variances(self, rows: Array, cols: Array) -> Array:
        """Return the noise variances of the fitted entries at (`rows`, `cols`)."""
        if self.noise_scales is None:
            return self.noise_variance[cols]
        return self.noise_variance[cols] * self.noise_scales.get_values(rows, cols)

    @property
    def estimate(self) -> LowRank:
        return LowRank(self.factors[0].mean, self.factors[1].mean)

    @property
    def covariances(self) -> tuple[Array, Array]:
        return self.factors[0].covariance, self.factors[1].covariance

    @property
    def rank(self) -> int:
        return self.estimate.rank

    @property
    def has_column_noise(self) -> bool:
        return bool(np.ptp(self.noise_variance))

    @property
    def median_noise_variance(self) -> float:
        return float(np.median(self.noise_variance))

    def apply_transforms(self, left_transform: Array, right_transform: Array) -> "Posterior":
        """Return the posterior of ``U @ left_transform`` and ``V @ right_transform``."""
        left, right = self.factors
        factors = left.apply_transform(left_transform), right.apply_transform(right_transform)
        return Posterior(factors, self.noise_variance)

    def append_components(self, new: FactorPair, noise_fraction: float) -> "Posterior":
        """Append the components `new`, and subtract `noise_fraction` of the noise variance."""
        left, right = self.factors
        factors = left.append_components(new[0]), right.append_components(new[1])
        return Posterior(factors, (1 - noise_fraction) * self.noise_variance)

    def compute_principal_axes(self) -> tuple[Array, Array, Array]:
        """Return the transforms that make both factors orthogonal and balanced.

        The third array holds the mean square of each component, in descending order. Components
        with a singular value below 1e-14 of the largest are dropped; at least one remains.
        """
        R, S = (_compute_qr_triangle(factor.mean) for factor in self.factors)
        A, singular_values, Bh = np.linalg.svd(R @ S.T)
        rank = int((singular_values > 1e-14 * singular_values[0]).sum())
        if not rank:
            return np.eye(self.rank, 1), np.eye(self.rank, 1), np.zeros(1)
        roots = np.sqrt(singular_values[:rank])
        left_transform = S.T @ Bh[:rank].conj().T / roots
        right_transform = R.T @ A[:, :rank].conj() / roots
        return left_transform, right_transform, singular_values[:rank] ** 2


type PosteriorState = State[LowRank, Posterior]


def compute_trace_products(covariance: Array, matrix: Array) -> Array:
    """Return ``abs(trace(C @ matrix.T))`` for each full or diagonal covariance C in a stack."""
    flattened = matrix.diagonal().real if covariance.ndim == 2 else matrix.ravel()
    return np.abs(covariance.reshape(len(covariance), -1) @ flattened.astype(covariance.dtype))


def compute_kurtosis(columns: Array) -> Array:
    """Return ``mean(|x|⁴) / mean(|x|²)²`` for each column x. It is large if x is sparse."""
    squares = abs_squared(columns / (abs(columns).max(0) + 1e-30))
    return abs_squared(squares).mean(0) / (abs_squared(squares.mean(0)) + 1e-30)


def average_covariances(covariance: Array) -> Array:
    """Return the mean of a stack of full or diagonal covariances, as a full matrix."""
    flattened = covariance.reshape(len(covariance), -1)
    mean = np.full(len(flattened), 1 / len(flattened), flattened.dtype) @ flattened
    return np.diag(mean) if covariance.ndim == 2 else mean.reshape(covariance.shape[1:])


def compute_entry_variances(
    estimate: LowRank, covariances: tuple[Array, Array], rows: Array, cols: Array
) -> Array:
    """Return the variance of the entries at (`rows`, `cols`), without the noise.

    For independent factor rows with means u and v and covariances C and D, it is
    ``sum(C * (v vᴴ + D) + D * u uᴴ)``.
    """
    variances = np.empty(len(rows))
    for batch in iter_slices(len(rows), (1 << 18) // covariances[0][0].size):
        u, C = estimate.left[rows[batch]], covariances[0][rows[batch]]
        v, D = estimate.right[cols[batch]], covariances[1][cols[batch]]
        if C.ndim == 2:
            variances[batch] = np.vecdot(C, abs_squared(v) + D) + np.vecdot(D, abs_squared(u))
        else:
            terms = (
                C * (v[:, :, None] * v[:, None].conj() + D) + D * u[:, :, None] * u[:, None].conj()
            )
            variances[batch] = terms.real.sum((1, 2))
    return np.maximum(variances, 0)


def compute_cell_moments(
    estimate: LowRank, covariances: tuple[Array, Array], row_weights: tuple[Array, Array]
) -> tuple[float, float]:
    """Return the mean square and the mean variance of all cells, with weights for each factor."""
    moments = []
    for mean, covariance, weights in zip(
        (estimate.left, estimate.right), covariances, row_weights, strict=True
    ):
        weights = (weights / weights.sum()).astype(covariance.real.dtype)
        mean_covariance = np.tensordot(weights, covariance, 1)
        if mean_covariance.ndim == 1:
            mean_covariance = np.diag(mean_covariance)
        moments.append(((mean.T * weights) @ mean.conj(), mean_covariance.astype(complex)))
    # P and Q are the second moments of the means, and C and D the mean covariances.
    (P, C), (Q, D) = moments
    return abs(complex((P * Q).sum())), abs(complex((C * (Q + D) + P * D).sum()))


def _compute_qr_triangle(factor: Array) -> Array:
    """Return R of the QR decomposition of ``factor / sqrt(len(factor))``, in cache-sized blocks."""
    triangles = [np.linalg.qr(factor[block], "r") for block in iter_slices(len(factor), 4096)]
    stacked = np.vstack(triangles, dtype=np.result_type(factor, float))
    return np.linalg.qr(stacked, "r") / len(factor) ** 0.5


def _build_block_diagonal(upper: Array, lower: Array) -> Array:
    offset = upper.shape[-1]
    size = offset + lower.shape[-1]
    combined = np.zeros((*upper.shape[:-2], size, size), np.result_type(upper, lower))
    combined[..., :offset, :offset] = upper
    combined[..., offset:, offset:] = lower
    return combined
