"""A video, with passes over pixels to fit the background and over frames to segment it."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, compute_rms, iter_slices
from altmin.core.lowrank import LowRank
from altmin.linalg.gram_systems import solve_gram_systems
from altmin.solvers.robust_pca.kernels import compute_outer_products

# The number of values that one task processes.
TILE_ENTRIES = 1 << 17
# A pixel's threshold is hypot(THRESHOLD_IN_STDS * std, CONTRAST_FRACTION * contrast). The second
# term rejects shadows, glare and blur, whose amplitude is a fraction of the object's contrast.
THRESHOLD_IN_STDS = 1.75
CONTRAST_FRACTION = 0.14
# A pixel above this multiple of its threshold is strong. It is foreground if more than
# STRONG_VOTE_FRACTION of its window exceeds the threshold, not half, which preserves corners.
STRONG_THRESHOLD_RATIO = 2.5
STRONG_VOTE_FRACTION = 0.3
# The noise floor of 8-bit video: this fraction of `pixel_std`, up to MAX_CODEC_STD grey levels.
CODEC_STD_FRACTION = 0.06
MAX_CODEC_STD = 2.0


class Segmentation(NamedTuple):
    background: LowRank
    foreground: Array
    excluded: Array
    """The dilated foreground, which is excluded from the fit of the background."""
    variance: Array
    """The variance of each pixel about its background."""
    contrast: float
    """The typical absolute difference between the foreground and the background."""


@dataclass(eq=False)
class VideoProblem:
    """A video whose `frames` have axes (time, y, x, channel), and keep their input dtype."""

    frames: Array
    pool: ThreadExecutor
    rng: np.random.Generator
    threshold: float | None
    window: int
    call_count: int = 0

    def __post_init__(self) -> None:
        self.values = self.frames.reshape(len(self.frames), -1)
        self.channel_count = self.frames.shape[-1]
        sample = self.values[
            :: 1 + len(self.values) // 4, :: 1 + self.values.shape[1] // 9973
        ].astype(float)
        self.pixel_std = compute_rms(sample - sample.mean())
        self.norm = compute_rms(sample) * self.values.size**0.5
        self.min_std = max(1e-3 * self.pixel_std, 1e-5 * compute_rms(sample)) or 1.0
        """The lower bound on the noise standard deviation."""
        if self.frames.dtype == np.uint8:
            # A codec keeps a pixel constant for many frames, and then changes it by several levels.
            self.min_std = max(
                self.min_std, min(CODEC_STD_FRACTION * self.pixel_std, MAX_CODEC_STD)
            )

    def split_columns(self, frame_count: int) -> list[slice]:
        """Return column slices of `values`, of whole pixels, for tiles of `frame_count` rows."""
        width = max(TILE_ENTRIES // (frame_count * self.channel_count), 64) * self.channel_count
        return list(iter_slices(self.values.shape[1], width))

    def refit_background(self, lighting: Array, segmentation: Segmentation) -> tuple[Array, Array]:
        """Regress each pixel on `lighting` where not excluded; return factors and variances."""
        frame_count, rank = lighting.shape
        channel_count = self.channel_count
        excluded = segmentation.excluded.reshape(frame_count, -1)
        outer_products = compute_outer_products(lighting)

        def fit_columns(columns: slice) -> tuple[Array, Array]:
            pixel_slice = slice(columns.start // channel_count, columns.stop // channel_count)
            background_mask = (~excluded[:, pixel_slice]).astype(np.float32)
            pixel_factors = segmentation.background.right[columns]
            background_mask = (
                background_mask.repeat(channel_count, 1) if channel_count > 1 else background_mask
            )
            residual = self.values[:, columns].astype(np.float32)
            residual -= lighting @ pixel_factors.T
            residual *= background_mask
            rhs, grams = residual.T @ lighting, background_mask.T @ outer_products
            # The previous factors and variance act as a prior with the weight of two frames.
            step = solve_gram_systems(grams, rhs, 2 / frame_count)
            energy = np.einsum("tp,tp->p", residual, residual) - np.vecdot(step, rhs)
            residual_dof = np.maximum(np.ones(frame_count, np.float32) @ background_mask - rank, 0)[
                ::channel_count
            ]
            energy = np.abs(energy).reshape(-1, channel_count).mean(1)
            return pixel_factors + step, (energy + 2 * segmentation.variance[pixel_slice]) / (
                residual_dof + 2
            )

        self.call_count += 1
        pixel_factors, variances = zip(
            *self.pool.map(fit_columns, self.split_columns(frame_count)), strict=True
        )
        return np.vstack(pixel_factors), np.concatenate(variances)

    def detect_foreground(
        self, background: LowRank, variance: Array, contrast: float
    ) -> Segmentation:
        """Mark the pixels in whose window most residuals exceed `compute_thresholds`."""
        frame_count, *frame_shape, channel_count = self.frames.shape
        squared_threshold = (
            self.compute_thresholds(variance, contrast).reshape(frame_shape) ** 2 * channel_count
        )
        strong_threshold = squared_threshold * STRONG_THRESHOLD_RATIO**2
        area = self.window**2
        foreground, excluded = np.empty((2, frame_count, *frame_shape), bool)
        pixel_factors = np.ascontiguousarray(background.right.T)

        def segment_frames(frame_slice: slice) -> Array:
            residual = np.dot(background.left[frame_slice], pixel_factors)
            residual -= self.values[frame_slice]
            residual *= residual
            channel_squares = residual.reshape(-1, *frame_shape, channel_count)
            squares = sum(
                (channel_squares[..., c] for c in range(1, channel_count)), channel_squares[..., 0]
            )
            votes = _compute_window_sums(squares > squared_threshold, self.window)
            strong_mask = squares > strong_threshold
            foreground_mask = (votes > area * 0.5) | (
                strong_mask & (votes > area * STRONG_VOTE_FRACTION)
            )
            foreground_mask = _drop_weak_regions(foreground_mask, strong_mask)
            foreground[frame_slice] = foreground_mask
            excluded[frame_slice] = _compute_window_sums(foreground_mask, self.window) > 0
            return squares[0, ::2, ::2][foreground_mask[0, ::2, ::2]]

        self.call_count += 1
        frame_slices = list(iter_slices(frame_count, max(TILE_ENTRIES // self.values.shape[1], 1)))
        foreground_squares = np.sort(np.concatenate(self.pool.map(segment_frames, frame_slices)))
        # Weight the median by magnitude, since faint false positives may outnumber object pixels.
        cumulative_magnitudes = np.cumsum(np.sqrt(foreground_squares), dtype=float)
        weighted_median = (
            foreground_squares[
                np.searchsorted(cumulative_magnitudes, cumulative_magnitudes[-1] / 2)
            ]
            if len(foreground_squares)
            else 0
        )
        contrast = float(weighted_median / channel_count) ** 0.5
        return Segmentation(background, foreground, excluded, variance, contrast)

    def compute_thresholds(self, variance: Array, contrast: float) -> Array:
        """Return the residual threshold of each pixel."""
        if self.threshold:
            return np.full_like(variance, self.threshold)
        pixel_variance = np.maximum(variance, max(float(np.median(variance)), self.min_std**2))
        return np.sqrt(THRESHOLD_IN_STDS**2 * pixel_variance + (CONTRAST_FRACTION * contrast) ** 2)


def _drop_weak_regions(foreground_mask: Array, strong_mask: Array) -> Array:
    """Clear, in place, the connected regions with no strong pixel, such as codec artefacts."""
    from scipy import ndimage

    within_frame = np.zeros((3, 3, 3), bool)
    within_frame[1] = True
    labels, region_count = ndimage.label(foreground_mask, within_frame)
    flat_indices = np.flatnonzero(foreground_mask)
    region_labels = labels.reshape(-1)[flat_indices]
    has_strong_pixel = np.zeros(region_count + 1, bool)
    has_strong_pixel[region_labels[strong_mask.reshape(-1)[flat_indices]]] = True
    np.put(foreground_mask, flat_indices, has_strong_pixel[region_labels])
    return foreground_mask


def _compute_window_sums(mask: Array, window: int) -> Array:
    """Count the True values in the window around each pixel, with symmetric padding."""
    radius = window // 2
    _, height, width = mask.shape
    padded = np.pad(mask.view(np.uint8), [(0, 0), (radius, radius), (radius, radius)], "symmetric")
    column_sums = reduce(np.add, (padded[:, k : k + height] for k in range(window)))
    return reduce(np.add, (column_sums[:, :, k : k + width] for k in range(window)))
