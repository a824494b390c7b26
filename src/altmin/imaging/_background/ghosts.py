"""Objects that stand still for most of a clip, and so enter its estimated background.

The scene behind such an object is then marked as foreground: a ghost. The true background
continues across the outline of that region, and the object does not.
"""

from collections.abc import Iterator

import numpy as np

from altmin.core.arrays import Array
from altmin.core.lowrank import LowRank
from altmin.imaging._background.problem import Segmentation, VideoProblem
from altmin.solvers.robust_pca.residual_scales import compute_row_medians

# A ghost is foreground for over MIN_GHOST_DURATION of an interval at the start or the end of the
# clip, with one of these lengths. In a longer interval, fewer passing objects merge with it.
INTERVAL_FRACTIONS = 1 / 6, 1 / 4, 1 / 3, 5 / 12, 1 / 2
MIN_GHOST_DURATION = 0.65
# The limit on the frames that are examined.
SAMPLED_FRAME_COUNT = 60
# A ghost has at least this many pixel edges on its outline, as a 4 × 4 square has.
MIN_OUTLINE_LENGTH = 16
# As background, it multiplies the mean step across its outline by less than this.
MAX_STEP_RATIO = 0.6


def replace_ghost_regions(video: VideoProblem, segmentation: Segmentation) -> LowRank | None:
    """Return the background with each ghost in place of its object, or None without a ghost."""
    from scipy import ndimage

    lighting, pixel_factors = segmentation.background.left, segmentation.background.right
    foreground = segmentation.foreground
    stationary_masks = [mask for mask in _iterate_stationary_masks(foreground) if mask.any()]
    if not stationary_masks:
        return None
    offsets = _compute_foreground_offsets(video, segmentation, np.any(stationary_masks, 0))
    scene = (pixel_factors @ lighting.mean(0)).reshape(offsets.shape)
    ghost_mask = np.zeros(foreground.shape[1:], bool)
    for mask in stationary_masks:
        labels, region_count = ndimage.label(mask)
        lengths, steps = _measure_outlines(scene, labels, region_count)
        _, swapped_steps = _measure_outlines(
            scene + offsets * mask[..., None], labels, region_count
        )
        is_ghost = (lengths >= MIN_OUTLINE_LENGTH) & (swapped_steps < MAX_STEP_RATIO * steps)
        ghost_mask |= is_ghost[labels]
    if not ghost_mask.any():
        return None
    offsets[~ghost_mask] = 0
    return LowRank(lighting, pixel_factors + offsets.reshape(-1, 1) * lighting.sum(0))


def _iterate_stationary_masks(foreground: Array) -> Iterator[Array]:
    """Yield the pixels that are mostly foreground in each prefix and each suffix of the clip."""
    sampled = foreground[:: -(-len(foreground) // SAMPLED_FRAME_COUNT)]
    for frames in (sampled, sampled[::-1]):
        for fraction in INTERVAL_FRACTIONS:
            interval = frames[: max(int(fraction * len(frames)), 2)]
            yield interval.sum(0, np.uint8) > MIN_GHOST_DURATION * len(interval)


def _compute_foreground_offsets(
    video: VideoProblem, segmentation: Segmentation, pixel_mask: Array
) -> Array:
    """Return each pixel's median residual while it is foreground, or 0 outside `pixel_mask`."""
    frames = slice(None, None, -(-len(video.frames) // SAMPLED_FRAME_COUNT))
    background = segmentation.background
    pixel_factors = background.right.reshape(*video.frames.shape[1:], -1)[pixel_mask]
    values = np.moveaxis(video.frames[frames][:, pixel_mask], 0, -1)
    residuals = values - pixel_factors @ background.left[frames].T
    is_foreground = segmentation.foreground[frames][:, pixel_mask].T[:, None]
    rows = np.where(is_foreground, residuals, np.nan).reshape(-1, residuals.shape[-1])
    offsets = np.zeros(video.frames.shape[1:], np.float32)
    offsets[pixel_mask] = compute_row_medians(rows).reshape(-1, video.channel_count)
    return offsets


def _measure_outlines(image: Array, labels: Array, region_count: int) -> tuple[Array, Array]:
    """Return, by label, the number of pixel edges on the outline, and their total absolute step."""
    lengths, steps = np.zeros((2, region_count + 1))
    for values, regions in (image, labels), (image.swapaxes(0, 1), labels.T):
        is_outline = regions[1:] != regions[:-1]
        owners = np.maximum(regions[1:], regions[:-1])[is_outline]
        differences = np.abs(values[1:][is_outline] - values[:-1][is_outline]).sum(1)
        lengths += np.bincount(owners, None, region_count + 1)
        steps += np.bincount(owners, differences, region_count + 1)
    return lengths, steps
