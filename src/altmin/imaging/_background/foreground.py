"""Alternating estimation of a low-rank background and a spatially contiguous foreground.

The background is ``lighting @ pixel_factors.T``. The temporal basis `lighting` comes from robust
PCA of a sample of pixels, and then stays fixed. Each iteration:

1. minimises the squared residual of each pixel over the frames in which it is not foreground;
2. marks as foreground the pixels in whose window most residuals exceed their threshold;
3. replaces each parked object that entered the background by the scene behind it.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.imaging._background.ghosts import replace_ghost_regions
from altmin.imaging._background.problem import Segmentation, VideoProblem
from altmin.linalg.orthogonalization import orthonormalize
from altmin.solvers.robust_pca.irls import iterate_ranks
from altmin.solvers.robust_pca.problem import RobustPCAProblem
from altmin.solvers.robust_pca.projection import compute_robust_scores
from altmin.solvers.robust_pca.residual_scales import compute_row_medians
from altmin.solvers.robust_pca.sparse_components import find_sparse_directions

# The constants here and in `problem` were chosen on the clips that docs/video.md lists.
# The limit on an automatic rank.
MAX_RANK = 8
# The number of IRLS passes per rank, and of pixel values per frame, that estimate `lighting`.
LIGHTING_PASSES = 5
SAMPLED_PIXELS = 600
# The minimum number of frames, and the IRLS iterations, of each pixel's initial regression.
INITIAL_FRAME_COUNT = 60
INITIAL_MAX_ITER = 3
# A slow object has low rank too, but covers few pixels. So at this quantile of the pixels, a
# background component must multiply the residual by at most MAX_RESIDUAL_RATIO, and have a loading
# of at least MIN_PIXEL_LOADING times its RMS.
PIXEL_QUANTILE = 0.7
MAX_RESIDUAL_RATIO = 0.87
MIN_PIXEL_LOADING = 0.6
# The same bound for the sparsest combination of the components.
MIN_COMBINED_LOADING = 0.2
# The iteration stops when at most this fraction of the foreground changes, or at MAX_ITERATIONS.
CONVERGENCE_TOL = 0.05
MAX_ITERATIONS = 6


def separate_foreground(
    video: VideoProblem, rank: int | None
) -> Iterator[State[LowRank, Segmentation]]:
    """Yield the background and its segmentation after each iteration."""
    lighting = _estimate_lighting(video, rank)
    pixel_factors, variance = _initialize_background(video, lighting)
    segmentation = video.detect_foreground(LowRank(lighting, pixel_factors), variance, 0.0)
    for _ in range(MAX_ITERATIONS):
        previous = segmentation
        pixel_factors, variance = video.refit_background(lighting, segmentation)
        segmentation = video.detect_foreground(
            LowRank(lighting, pixel_factors), variance, previous.contrast
        )
        if background := replace_ghost_regions(video, segmentation):
            segmentation = video.detect_foreground(background, variance, segmentation.contrast)
        residual_norm = (
            float(variance.sum(dtype=float) * len(lighting) * video.channel_count) ** 0.5
        )
        yield State(segmentation.background, residual_norm, learned=segmentation, is_best=True)
        changed_count = np.count_nonzero(segmentation.foreground != previous.foreground)
        if changed_count <= CONVERGENCE_TOL * np.count_nonzero(segmentation.foreground):
            return


def _estimate_lighting(video: VideoProblem, rank: int | None) -> Array:
    """Return an orthonormal temporal basis of the background, by robust PCA of sampled pixels."""
    frame_count, value_count = video.values.shape
    sample_indices = np.sort(
        video.rng.choice(value_count, min(SAMPLED_PIXELS, value_count), replace=False)
    )
    sample = np.ascontiguousarray(video.values[:, sample_indices].T, np.float32)
    max_rank = min(rank or min(MAX_RANK, max(frame_count // 6, 1)), *sample.shape)
    problem = RobustPCAProblem.from_matrix(sample, False, video.pool, video.rng)
    best_estimate = None
    best_quantile = np.inf
    for estimate in islice(iterate_ranks(problem, LIGHTING_PASSES), max_rank):
        magnitudes = np.abs(sample - estimate.to_dense()).reshape(-1)[::7]
        residual_quantile = max(float(np.quantile(magnitudes, PIXEL_QUANTILE)), video.min_std)
        residual_quantile /= max(1 - estimate.rank / frame_count, 0.1)
        if (
            not rank
            and best_estimate
            and (
                _has_localized_component(estimate)
                or residual_quantile > MAX_RESIDUAL_RATIO * best_quantile
            )
        ):
            break
        best_estimate, best_quantile = estimate, residual_quantile
    if best_estimate is None or not best_estimate.norm():
        return np.full((frame_count, 1), frame_count**-0.5, np.float32)
    return orthonormalize(best_estimate.right)


def _has_localized_component(estimate: LowRank) -> bool:
    """Return whether the last component, or a combination of components, covers few pixels."""
    basis = estimate.svd()[0]
    directions = np.vstack([basis[:, -1], find_sparse_directions(basis).coefficients @ basis.T])
    loadings = np.quantile(np.abs(directions), PIXEL_QUANTILE, axis=1) * len(basis) ** 0.5
    return bool(loadings[0] < MIN_PIXEL_LOADING or loadings.min() < MIN_COMBINED_LOADING)


def _initialize_background(video: VideoProblem, lighting: Array) -> tuple[Array, Array]:
    """Return each pixel's robust regression on a subset of frames, and its residual variance."""
    frame_count, rank = lighting.shape
    sample_indices = np.unique(
        np.linspace(0, frame_count - 1, max(INITIAL_FRAME_COUNT, 15 * rank)).round().astype(int)
    )

    constant_coefficients = lighting.sum(0)

    def fit_columns(columns: slice) -> tuple[Array, Array]:
        X = np.ascontiguousarray(video.values[sample_indices, columns].T, np.float32)
        scores = compute_robust_scores(X, lighting[sample_indices], max_iter=INITIAL_MAX_ITER)[0]
        residual = X - scores @ lighting[sample_indices].T
        # A long-lasting object biases the regression, so correct it by the median residual.
        median_residual = compute_row_medians(residual)[:, None]
        variance = (1.5 * compute_row_medians(np.abs(residual - median_residual))) ** 2
        return scores + median_residual * constant_coefficients, variance.reshape(
            -1, video.channel_count
        ).mean(1)

    scores, variances = zip(
        *video.pool.map(fit_columns, video.split_columns(len(sample_indices))), strict=True
    )
    return np.vstack(scores), np.concatenate(variances)
