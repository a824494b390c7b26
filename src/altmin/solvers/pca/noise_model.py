"""Noise that is not white and Gaussian: its model, and the tests that detect it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.core.residuals import (
    measure_heavy_tails,
    measure_neighbor_correlation,
    measure_variance_heterogeneity,
)

# With fewer rows or columns, their noise variances cannot be separated from the components.
MIN_DIMENSION = 5
# The residual tests read this many runs of adjacent indices on each axis, of this length.
SAMPLE_RUN_COUNT = 8
SAMPLE_RUN_LENGTH = 16
# The smallest effects that move the edge of the noise spectrum by about its 5% margin.
MIN_VARIANCE_HETEROGENEITY = 0.2
MIN_EXCESS_KURTOSIS = 0.3
MIN_CORRELATION = 0.15
# A component is confined to one column if its energy in all other columns is below this multiple
# of the expected energy of noise: five standard deviations for 12 columns. Likewise for rows.
MAX_CONFINED_ENERGY_RATIO = 3.0
# The multiple of the clip limit from which the influence of a residual decreases.
REDESCENT_RATIO = 2.0
# An entry is in a block if it completes as many 2 × 2 submatrices as in a 3 × 3 block, and this
# fraction of those that its row and column allow.
MIN_BLOCK_SUBMATRICES = 4
MIN_BLOCK_FRACTION = 0.4
# Correlated noise gives a plateau of singular values: after a gap of at least MIN_PLATEAU_GAP, the
# next three differ by less than MAX_PLATEAU_DECAY. For a random walk, those ratios are 3 and 2.3.
MIN_PLATEAU_GAP = 1.5
MAX_PLATEAU_DECAY = 1.6
# The lag-1 correlations of a singular vector that is a drift, and of one that is not smooth.
MIN_DRIFT_CORRELATION = 0.7
MAX_ROUGH_CORRELATION = 0.4
# Counts have at least this ratio of the dispersion at high means to the dispersion at low means.
# It is 1 for Poisson counts and more for overdispersed ones; additive noise gives less.
MIN_DISPERSION_RATIO = 0.7
# Counts with a larger ratio of variance to mean are overdispersed.
MAX_POISSON_DISPERSION = 1.5
# A smaller ratio of the largest to the smallest noise level is not reported.
MIN_REPORTED_NOISE_RATIO = 1.5


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The noise of entry (i, j) has the standard deviation ``row_scales[i] * column_scales[j]``.

    Attributes
    ----------
    row_scales, column_scales
        `column_scales` is in the units of the matrix, and `row_scales` has a mean square of 1.
    correlations
        The lag-1 correlation of the noise between adjacent rows, and between adjacent columns.
    clip_limit
        The number of standard deviations from which a residual is down-weighted.
    has_heavy_tails
        Whether the residuals have a significant excess kurtosis.
    dispersion
        For counts, the ratio of the variance to the mean. Otherwise None.
    repeat_counts
        The numbers of rows and of columns that are copies of others, including their noise.
    """

    row_scales: Array
    column_scales: Array
    correlations: tuple[float, float] = (0.0, 0.0)
    clip_limit: float = math.inf
    has_heavy_tails: bool = False
    dispersion: float | None = None
    repeat_counts: tuple[int, int] = (0, 0)

    @property
    def is_poisson(self) -> bool:
        return self.dispersion is not None and self.dispersion <= MAX_POISSON_DISPERSION

    def clip_residuals(self, residuals: Array) -> Array:
        """Shrink the dense `residuals` that exceed `clip_limit` standard deviations.

        Large residuals that fill a block of rows and columns are a component, and are exempt.
        """
        limits = np.outer(self.clip_limit * self.row_scales, self.column_scales)
        excess_ratios = np.abs(residuals) / limits
        excess_ratios[_find_block_entries(residuals, excess_ratios > 1)] = 1
        return residuals * compute_robust_weights(excess_ratios)

    def describe(self) -> str:
        """Return a clause that names each departure from white Gaussian noise."""
        if self.dispersion is not None:
            kind = "Poisson" if self.is_poisson else "overdispersed"
            return f"X holds {kind} counts, with a variance of {self.dispersion:.2g} times the mean"
        properties = ["has heavy tails"] * self.has_heavy_tails
        axes = ("rows", self.row_scales), ("columns", self.column_scales)
        for (name, scales), correlation, repeat_count in zip(
            axes, self.correlations, self.repeat_counts, strict=True
        ):
            if repeat_count:
                properties.append(f"is copied in {repeat_count:,} repeated {name}")
            if (ratio := scales.max() / scales.min()) >= MIN_REPORTED_NOISE_RATIO:
                properties.append(f"differs {ratio:,.1f}-fold between {name}")
            if correlation:
                properties.append(f"has a correlation of {correlation:.2f} between adjacent {name}")
        return "the noise " + (" and ".join(properties) or "is nearly uniform")


def compute_robust_weights(ratios: Array) -> Array:
    """Return the weights of residuals that are `ratios` times their clip limit.

    They are Huber's up to `REDESCENT_RATIO`, and then fall faster, so that a gross outlier has
    almost no influence and cannot build up a component.
    """
    return 1 / (np.maximum(ratios, 1) * np.maximum(ratios / REDESCENT_RATIO, 1))


def _find_block_entries(residuals: Array, mask: Array) -> tuple[Array, Array]:
    """Return the indices in `mask` that complete many 2 × 2 submatrices with signs of rank one."""
    if mask.shape[0] < mask.shape[1]:
        return _find_block_entries(residuals.T, mask.T)[::-1]
    rows, cols = np.nonzero(mask)
    signs = np.sign(residuals[rows, cols])
    matrix = sp.csr_array((signs, (rows, cols)), mask.shape)
    other_counts = np.bincount(rows)[rows] - 1, np.bincount(cols)[cols] - 1
    path_sums = (matrix @ (matrix.T.conj() @ matrix).toarray())[rows, cols]
    submatrix_counts = (path_sums * signs.conj()).real - other_counts[0] - other_counts[1] - 1
    max_counts = other_counts[0] * other_counts[1]
    min_fraction = max(MIN_BLOCK_FRACTION, 2 * len(rows) / mask.size)
    is_in_block = submatrix_counts >= np.maximum(MIN_BLOCK_SUBMATRICES, min_fraction * max_counts)
    return rows[is_in_block], cols[is_in_block]


class WhiteNoiseTest(NamedTuple):
    """The outcome of `check_white_noise`."""

    is_violated: bool
    suspect_index: int | None = None
    """The index from which the components may be correlated noise."""


def check_white_noise(
    X: Any, centred: LowRank, mean: Array, noise: float, spectrum_values: Array
) -> WhiteNoiseTest:
    """Test whether the least-squares fit ``centred + mean`` of `X` contradicts white noise.

    `centred` has orthogonal columns in each factor. `noise` is the estimated standard deviation.
    `spectrum_values` are its singular values and the next few, in any unit.
    """
    if not noise:
        return WhiteNoiseTest(False)
    left_norms = np.linalg.norm(centred.left / noise, axis=0)
    right_norms = np.linalg.norm(centred.right, axis=0)
    if not (values := left_norms * right_norms).all():
        return WhiteNoiseTest(False)
    bases = centred.left / noise / left_norms, centred.right / right_norms
    rows, cols = map(select_sample_indices, X.shape)
    sample = extract_submatrix(X, rows, cols)
    residuals = sample - mean[cols] - centred.left[rows] @ centred.right[cols].T
    if index := find_suspect_index(spectrum_values, bases):
        tail = centred.left[rows, index:] @ centred.right[cols, index:].T
        if any(estimate_correlation(residuals + tail, axis, index) for axis in (0, 1)):
            return WhiteNoiseTest(True, index)
    if any(find_confining_indices(basis, values).any() for basis in bases):
        return WhiteNoiseTest(True)
    # A residual's variance is proportional to 1 − leverage, on each axis.
    row_factors, column_factors = (
        np.sqrt(np.maximum(1 - abs_squared(basis[indices]).sum(1), 1e-12))
        for basis, indices in zip(bases, (rows, cols), strict=True)
    )
    residuals = residuals / noise / np.outer(row_factors, column_factors)
    # Constant columns and zero rows have no noise, which does not affect the fit.
    residuals = residuals[sample.any(1)][:, (sample != sample[0]).any(0)]
    if min(residuals.shape) < 2:
        return WhiteNoiseTest(sp.issparse(X))
    is_violated = measure_heavy_tails(residuals).exceeds(MIN_EXCESS_KURTOSIS) or any(
        measure_variance_heterogeneity(residuals, groups).exceeds(MIN_VARIANCE_HETEROGENEITY)
        or estimate_correlation(residuals, axis, centred.rank)
        for axis, groups in enumerate(np.indices(residuals.shape))
    )
    return WhiteNoiseTest(is_violated)


def find_confining_indices(basis: Array, values: Array) -> Array:
    """Return a mask of the rows of the orthonormal `basis` that alone support some component.

    `values` are the singular values over the noise level. Such a component is indistinguishable
    from extra noise at that index.
    """
    squares = abs_squared(basis)
    leverages = squares.sum(1)
    # Without row i, the smallest squared singular value is about (1 − h) / Σ (basis[i] / values)².
    noise_energy = MAX_CONFINED_ENERGY_RATIO * len(basis)
    return (leverages > 0.5) & (1 - leverages < noise_energy * (squares @ values**-2.0))


def find_suspect_index(values: Array, bases: Sequence[Array]) -> int | None:
    """Return the index from which the components may be correlated noise, or None.

    `bases` are the left and right singular vectors. `values` continues beyond them, so that
    components that end in a gap above white noise are never suspected.
    """
    rank = bases[0].shape[1]
    values = np.maximum(values, 1e-15 * values[0] or 1)
    gaps = values[:-3] / values[1:-2]
    decays = values[1:-2] / values[3:]
    is_boundary = decays < np.minimum(MAX_PLATEAU_DECAY, gaps)
    # A drift decays too fast for a plateau, but it is smooth, unlike the component before it.
    for basis in bases:
        smoothness = np.vecdot(basis[1:].T, basis[:-1].T).real
        is_smooth = smoothness > MIN_DRIFT_CORRELATION
        starts_drift = (smoothness[:-2] < MAX_ROUGH_CORRELATION) & is_smooth[1:-1] & is_smooth[2:]
        count = min(len(starts_drift), len(gaps))
        is_boundary[:count] |= starts_drift[:count]
    is_boundary &= gaps > MIN_PLATEAU_GAP
    index = int(np.flatnonzero(is_boundary).max(initial=-1)) + 1
    return index if 0 < index < rank else None


def estimate_correlation(residuals: Array, axis: int, rank: int) -> float:
    """Return the positive lag-1 correlation of `residuals` along `axis`, or 0 if insignificant."""
    effect = measure_neighbor_correlation(residuals, axis)
    # Removing `rank` components can by itself correlate neighbours by up to rank / (size − rank).
    fit_bias = rank / max(residuals.shape[axis] - rank, 1)
    return effect.size if effect.exceeds(max(MIN_CORRELATION, fit_bias)) else 0.0


def has_count_values(X: Any) -> bool:
    """Return whether every entry of `X` is a non-negative integer."""
    values = X.data if sp.issparse(X) else X
    return values.dtype.kind != "c" and bool((values == np.abs(np.rint(values))).all())


def estimate_dispersion(fitted: Array, residuals: Array) -> float | None:
    """Return the ratio of variance to mean, or None unless the variance grows with the mean."""
    order = np.argsort(fitted, axis=None)
    masses = np.cumsum(np.maximum(fitted.ravel()[order], 0))
    energies = np.cumsum(residuals.ravel()[order] ** 2)
    # Each half of the sorted entries holds half of the expected counts.
    lower_energy = energies[np.searchsorted(masses, masses[-1] / 2)]
    if not masses[-1] or energies[-1] - lower_energy < MIN_DISPERSION_RATIO * lower_energy:
        return None
    return float(energies[-1] / masses[-1])


def select_sample_indices(size: int, run_count: int = SAMPLE_RUN_COUNT) -> Array:
    """Return `run_count` evenly spaced runs of indices below `size`, or all if they cover it."""
    if size <= run_count * SAMPLE_RUN_LENGTH:
        return np.arange(size)
    starts = np.linspace(0, size - SAMPLE_RUN_LENGTH, run_count).astype(int)
    return (starts[:, None] + np.arange(SAMPLE_RUN_LENGTH)).ravel()


def extract_submatrix(X: Any, rows: Array, cols: Array) -> Array:
    """Return these rows and columns of a dense or sparse `X`, as a dense array."""
    return X[rows][:, cols].toarray() if sp.issparse(X) else X[np.ix_(rows, cols)]


def scale_matrix(X: Any, row_factors: Array, column_factors: Array) -> Any:
    """Multiply the rows and columns of a dense or CSR `X` by these factors."""
    scaled = X * row_factors[:, None] * column_factors
    return (sp.csr_array(scaled) if sp.issparse(X) else scaled).astype(X.dtype, copy=False)
