"""Image priors, as factories of denoisers ``denoise(images, level)``."""

from collections.abc import Callable
from functools import partial

import numpy as np

from altmin.backends.devices import to_host
from altmin.core.arrays import Array
from altmin.denoisers.patches import denoise_image, denoise_series
from altmin.denoisers.total_variation import TotalVariationDenoiser
from altmin.denoisers.tv_kernels import shrink_haar
from altmin.imaging._mri.problem import MRIProblem

type Denoiser = Callable[[Array, float], Array]
type Prior = Callable[[MRIProblem], Denoiser]


def build_local_low_rank_denoiser(problem: MRIProblem) -> Denoiser:
    """Return `denoise_series`, preceded by interpolation of the frames that have no samples."""
    frame_count = problem.shape[0]
    sampled_frames = np.unique(problem.samples.frames)
    empty_frames = np.setdiff1d(np.arange(frame_count), sampled_frames)
    insertion_indices = np.searchsorted(sampled_frames, empty_frames)
    previous_frames = sampled_frames.take(insertion_indices - 1, mode="clip")
    next_frames = sampled_frames.take(insertion_indices, mode="clip")

    def denoise(series: Array, level: float) -> Array:
        if len(empty_frames):
            # No data term acts on these frames, so repeated shrinkage would drive them to zero.
            series = to_host(series).copy()
            series[empty_frames] = (series[previous_frames] + series[next_frames]) / 2
            series = problem.move_to_device(series)
        return denoise_series(series, level, problem.rng, problem.pool)

    return denoise


def build_wavelet_denoiser(problem: MRIProblem) -> Denoiser:
    """Return shift-invariant Haar shrinkage, which suits piecewise-constant images."""
    return lambda image, level: shrink_haar(image, 0.65 * level)


def build_dct_wavelet_denoiser(problem: MRIProblem) -> Denoiser:
    """Return shrinkage of the local DCT, for texture, followed by Haar shrinkage, for edges."""
    return partial(denoise_image, rng=problem.rng)


def build_tv_denoiser(problem: MRIProblem) -> Denoiser:
    """Return a total-variation denoiser (Chambolle, 2005) that warm-starts from its last call."""
    dual = problem.apply_constraint(np.zeros((2, *problem.shape), np.complex64))
    return TotalVariationDenoiser(dual, weight=0.2)
