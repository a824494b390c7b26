"""The final pass of a robust fit, which classifies each entry as an inlier or an outlier."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from array_api_compat import array_namespace

from altmin.backends.devices import to_host
from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.lowrank import LowRank
from altmin.core.outliers import OutlierCutoff
from altmin.core.result import get_working_precision
from altmin.solvers.robust_pca.problem import ResidualScales, RobustPCAProblem
from altmin.solvers.robust_pca.residual_scales import ScaleModel

# Row and column scale factors are capped here: a larger residual indicates corruption, not noise.
MAX_NOISE_FACTOR = 10.0
# For an exact fit, the outlier cutoff as a multiple of the working precision.
EXACT_CUTOFF_FACTOR = 10.0
# No inlier of an exact fit has a residual above this many rounding errors of the largest inlier.
MAX_EXACT_RESIDUAL_FACTOR = 100.0


@dataclass(frozen=True, eq=False)
class OutlierSplit:
    """A low-rank estimate, and the residuals that exceed ``cutoff * scales``."""

    estimate: LowRank
    outliers: sp.csr_array
    outlier_counts: tuple[Array, Array]
    """The number of outliers in each row, and in each column."""
    inlier_counts: tuple[Array, Array]
    is_exact_fit: bool
    """Whether the inliers are fitted to working precision."""
    scales: ResidualScales
    noise: float
    cutoff: float
    """`noise` and `cutoff` are in units of `scales`."""
    excess_factors: tuple[Array, Array]
    """The factor by which the residual scale of each row and column exceeds `MAX_NOISE_FACTOR`."""

    @classmethod
    def from_estimate(
        cls,
        problem: RobustPCAProblem,
        estimate: LowRank,
        scale_model: ScaleModel,
        threshold: float | None,
    ) -> Self:
        """Classify the residuals of `estimate` at `threshold`, or else at an estimated cutoff."""
        precision = get_working_precision(problem.dtype)
        fitted_scales = scale_model.drop_insignificant_factors(MAX_NOISE_FACTOR).scales
        estimate = fitted_scales.to_user_units(
            fitted_scales.to_internal_units(estimate).truncated(tol=precision / 10)
        )
        magnitude_scales = _compute_magnitude_scales(problem, estimate, scale_model)
        sampled_cutoff = OutlierCutoff.from_residuals(
            problem.compute_sampled_residual(estimate, magnitude_scales), problem.entry_count
        )
        is_exact_fit = sampled_cutoff.noise <= precision and _reproduces_sample(
            problem, estimate, magnitude_scales, EXACT_CUTOFF_FACTOR * precision
        )
        if is_exact_fit:
            scales = magnitude_scales
            noise = sampled_cutoff.noise
            cutoff = EXACT_CUTOFF_FACTOR * precision
        else:
            scales = fitted_scales
            estimated_cutoff = problem.estimate_cutoff(estimate, fitted_scales)
            noise, cutoff = estimated_cutoff.noise, estimated_cutoff.threshold
        if threshold:
            noise *= _compute_median_scale(scales) / threshold
            scales = scale_model.make_uniform(threshold).scales
            cutoff = 1.0
        outliers, energy = _extract_outliers(problem, estimate, scales, cutoff)
        inlier_count = max(problem.entry_count - outliers.nnz, 1)
        is_exact_fit &= (energy / inlier_count) ** 0.5 * _compute_median_scale(
            scales
        ) <= precision * _compute_median_scale(magnitude_scales)
        outlier_counts = (
            np.diff(outliers.indptr),
            np.bincount(outliers.indices, None, problem.shape[1]),
        )
        rows, cols = (problem.observed_counts[axis] - outlier_counts[axis] for axis in (0, 1))
        row_excess, column_excess = (
            np.maximum(factor / MAX_NOISE_FACTOR, 1) for factor in scale_model.factors
        )
        return cls(
            estimate,
            outliers,
            outlier_counts,
            (rows, cols),
            bool(is_exact_fit),
            scales,
            noise,
            cutoff,
            (row_excess, column_excess),
        )

    @property
    def weak_masks(self) -> tuple[Array, Array]:
        """Masks of the rows and columns that a different fit could match in as many entries.

        Two distinct fits of a row agree on fewer than `rank` entries, so its fit is the unique
        best one if inliers - rank > outliers.
        """
        rows, cols = (
            inliers - self.estimate.rank <= outliers
            for inliers, outliers in zip(self.inlier_counts, self.outlier_counts, strict=True)
        )
        return rows, cols

    @property
    def threshold(self) -> float:
        return self.cutoff * _compute_median_scale(self.scales)

    @property
    def noise_level(self) -> float:
        return self.noise * compute_rms(self.scales.rows) * compute_rms(self.scales.cols)

    def compute_axis_noise(self, axis: int) -> Array:
        """Return the noise standard deviation of each row (`axis` 0) or column (`axis` 1)."""
        return self.noise * self.scales[axis] * compute_rms(self.scales[1 - axis])


def _reproduces_sample(
    problem: RobustPCAProblem, estimate: LowRank, scales: ResidualScales, cutoff: float
) -> bool:
    """Return whether `estimate` matches the sampled inliers, relative to the data's magnitude.

    The `scales` of an exact fit grow with the estimate, so they alone would accept a diverged one.
    """
    rows, cols, values = problem.sample
    residuals = np.abs(values - estimate.at(rows, cols))
    is_inlier = residuals <= cutoff * scales.rows[rows] * scales.cols[cols]
    largest_value = max(np.abs(values[is_inlier]).max(initial=0), problem.typical_magnitude)
    tolerance = MAX_EXACT_RESIDUAL_FACTOR * get_working_precision(problem.dtype) * largest_value
    return bool(residuals[is_inlier].max(initial=0) <= tolerance)


def _compute_median_scale(scales: ResidualScales) -> float:
    return float(np.median(scales.rows)) * float(np.median(scales.cols))


def _compute_magnitude_scales(
    problem: RobustPCAProblem, estimate: LowRank, scale_model: ScaleModel
) -> ResidualScales:
    """Return scales proportional to the entries of `estimate`, and so to their rounding errors."""
    units = ResidualScales(*scale_model.units)
    unit = problem.typical_magnitude or 1.0
    U, s, V = (units.to_internal_units(estimate) * (1 / unit)).svd()
    if not len(s):
        return ResidualScales(units.rows, units.cols * unit)
    rows, cols = (np.sqrt(abs_squared(basis * s).sum(1)) for basis in (U, V))
    median_magnitude = float(np.median(rows)) / len(cols) ** 0.5 or 1.0
    rows, cols = (
        np.maximum(norms / (np.median(norms) or compute_rms(norms)), 1) for norms in (rows, cols)
    )
    return ResidualScales(units.rows * rows, units.cols * cols * (median_magnitude * unit))


def _extract_outliers(
    problem: RobustPCAProblem, estimate: LowRank, scales: ResidualScales, cutoff: float
) -> tuple[sp.csr_array, float]:
    """Return the residuals above `cutoff`, and the sum of squares of the other scaled residuals."""
    scaled = scales.to_internal_units(estimate)
    (values, cols, counts), (energy,) = problem.map_residual(
        _extract_tile_outliers, scaled, scales, float(cutoff)
    )
    indptr = np.r_[0, np.cumsum(counts)].astype(np.int32)
    return sp.csr_array((values, cols, indptr), problem.shape), energy


def _extract_tile_outliers(Z: Any, observed_mask: Any, _: Any, scales: Any, cutoff: float) -> Any:
    """Return the outliers of the tile `Z` in CSR parts. Only they are copied from a device."""
    xp = array_namespace(Z)
    height, width = Z.shape
    scales = to_host(scales)
    flat = xp.reshape(Z if observed_mask is None else xp.where(observed_mask, Z, 0), (-1,))
    is_outlier = xp.abs(flat) > cutoff
    flat_indices = xp.nonzero(is_outlier)[0]
    flat_indices, values = to_host((flat_indices, xp.take(flat, flat_indices)))
    flat[is_outlier] = 0
    cols = (flat_indices % width).astype(np.int32)
    counts = np.diff(np.searchsorted(flat_indices, width * np.arange(height + 1)))
    values *= np.repeat(scales[0], counts) * scales[1][cols]
    return (values, cols, counts), (float(xp.real(xp.vecdot(flat, flat))),)
