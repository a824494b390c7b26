"""The background and the foreground of a video from a fixed camera."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from altmin.core.arrays import Array, Seed
from altmin.core.assessment import Assessment, build_result_fields
from altmin.core.context import SolveContext
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.interrupts import raise_on_interrupt
from altmin.core.lowrank import LowRank
from altmin.core.outliers import check_threshold
from altmin.core.residuals import measure_neighbor_correlation
from altmin.core.result import Result, Verdict, return_on_interrupt
from altmin.core.validation import check_count, check_rank, convert_array
from altmin.imaging._background.foreground import separate_foreground
from altmin.imaging._background.problem import Segmentation, VideoProblem

# The minimum number of frames.
MIN_FRAMES = 3
# The largest `window`. Its pixel count must fit in the uint8 window sums.
MAX_WINDOW = 15
# A result with a larger fraction of foreground is unreliable.
MAX_FOREGROUND_FRACTION = 0.4
# The camera seems to move if the residual exceeds this fraction of the scene's standard deviation,
# and its adjacent pixels have over this correlation.
MAX_SCENE_NOISE = 0.4
MIN_MOTION_CORRELATION = 0.5
# The default `run` is DEFAULT_RUN_FRAMES, reduced to hold at most MAX_RUN_VALUES values, but not
# below MIN_RUN_FRAMES, which is also the minimum length of the first run.
DEFAULT_RUN_FRAMES = 100
MAX_RUN_VALUES = 300_000_000
MIN_RUN_FRAMES = 20


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BackgroundResult(Result[LowRank]):
    """The estimate is the background, with one flattened frame per row."""

    frames: Array
    foreground: Array
    """The boolean foreground mask, with axes (time, y, x)."""
    threshold: float
    """The median, over pixels, of the threshold on the difference from the background."""

    @cached_property
    def background(self) -> Array:
        """The background in floating point, with the shape and the units of `frames`."""
        return self.estimate.to_dense().reshape(self.frames.shape)

    def summary(self) -> dict[str, Any]:
        foreground_fraction = np.count_nonzero(self.foreground) / self.foreground.size
        video_fields = {"shape": list(self.frames.shape), "foreground_share": foreground_fraction}
        return super().summary() | video_fields | {"threshold": self.threshold}


@return_on_interrupt
def separate_background(
    frames: Any,
    rank: int | None = None,
    *,
    threshold: float | None = None,
    window: int = 5,
    max_iter: int | None = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
) -> BackgroundResult:
    """Split a video from a fixed camera into a low-rank background and a foreground mask.

    Parameters
    ----------
    frames
        An array or a sequence of frames, each (y, x) or (y, x, colour), of any real type.
    rank
        The rank of the background: its number of lighting modes. By default it is estimated.
    threshold
        The difference from the background above which a pixel votes for foreground. By default
        it is estimated for each pixel.
    window
        The odd width of the square in which pixels vote. Use 1 or 3 for very small objects.
    max_iter, rng, workers, progress, callback
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    BackgroundResult
        The `background`, the `foreground` mask, and the verdict.
    """
    frame_array = frames if isinstance(frames, np.ndarray) and frames.dtype != object else None
    if frame_array is not None and frame_array.ndim not in (3, 4):
        raise InputError(
            f"Expected axes (time, y, x) or (time, y, x, colour), not {frame_array.shape}."
        )
    frame_list = list(_validate_frames(frames))
    clip = np.array(frame_list) if frame_array is None else frame_array
    context = SolveContext({}, "auto", 0, max_iter, rng, workers, progress, callback)
    return _separate_clip(clip, 0, rank, threshold, window, context)


def stream_background(
    frames: Iterable[Any],
    rank: int | None = None,
    *,
    run: int | None = None,
    threshold: float | None = None,
    window: int = 5,
    rng: Seed = 0,
    workers: int | None = None,
) -> Iterator[BackgroundResult]:
    """Separate a video of any length in constant memory, with one result per `run` frames.

    Each run is fitted together with a history of earlier frames, which is sparser with age.

    Parameters
    ----------
    frames
        Any iterable of frames, each (y, x) or (y, x, colour).
    run
        The number of frames per result: by default 100, or fewer for very large frames.
    rank, threshold, window, rng, workers
        As for `separate_background`.

    Yields
    ------
    BackgroundResult
        The result for the next `run` frames.
    """
    check_count("run", run)
    frame_iterator = _validate_frames(frames)
    history: list[Array] = []
    first_frames = [frame.copy() for frame in islice(frame_iterator, 1)]
    frame_iterator = chain(first_frames, frame_iterator)
    default_run = (
        max(min(DEFAULT_RUN_FRAMES, MAX_RUN_VALUES // first_frames[0].size), MIN_RUN_FRAMES)
        if first_frames
        else 1
    )
    history_size = max(run or 0, default_run)
    read_count = max(run or default_run, MIN_RUN_FRAMES)
    # A reader may reuse one buffer, so each frame is copied when it is read.
    while (
        new_frames := [frame.copy() for frame in islice(frame_iterator, read_count)]
    ) or not history:
        clip = np.array(history + new_frames)
        context = SolveContext({}, tol=0, rng=rng, workers=workers, progress=False)
        with raise_on_interrupt():
            result = _separate_clip(clip, len(history), rank, threshold, window, context)
        yield result
        history += new_frames
        read_count = run or default_run
        while len(history) > history_size:
            # Drop every second old frame, so that the density of `history` decays with age.
            excess = min(len(history) - history_size, len(history) // 2)
            del history[: 2 * excess : 2]


def _validate_frames(frames: Iterable[Any]) -> Iterator[Array]:
    shape = None
    if isinstance(frames, str | bytes) or not isinstance(frames, Iterable):
        raise InputError(f"Expected frames, not {frames!r:.60}. altmin.io.video reads files.")
    for index, raw_frame in enumerate(frames):
        frame = convert_array(raw_frame, f"frame {index}")
        shape = shape or frame.shape
        if frame.shape != shape:
            raise InputError(f"Frame {index} has shape {frame.shape}, but frame 0 has {shape}.")
        if frame.ndim not in (2, 3) or not frame.size or frame.shape[2:] > (4,):
            raise InputError(f"Frame {index} has shape {shape}, not (y, x) or (y, x, colour).")
        if frame.dtype.kind == "c":
            raise InputError(f"Frame {index} is complex. Pass its magnitudes.")
        if frame.dtype.kind == "f" and not np.isfinite(frame).all():
            y, x, *_ = np.argwhere(~np.isfinite(frame))[0]
            raise InputError(f"Frame {index} has a value that is not finite, at y={y}, x={x}.")
        yield frame


def _separate_clip(
    clip: Array,
    history_count: int,
    rank: int | None,
    threshold: float | None,
    window: int,
    context: SolveContext,
) -> BackgroundResult:
    """Separate `clip`, and return the result without its first `history_count` frames."""
    if len(clip) < MIN_FRAMES:
        raise InputError(f"A background needs {MIN_FRAMES} frames or more, not {len(clip)}.")
    if window not in range(1, MAX_WINDOW + 1, 2):
        raise InputError(f"window must be odd, from 1 to {MAX_WINDOW}, not {window!r}.")
    check_threshold(threshold)
    check_rank(rank, (len(clip), clip[0].size))
    channel_frames = np.ascontiguousarray(clip).reshape(*clip.shape[:3], -1)
    with context.open_executor() as pool:
        video = VideoProblem(channel_frames, pool, context.rng, threshold, int(window))
        run = context.run_fit(
            separate_foreground(video, rank), video, np.float32, label="Separating"
        )
    segmentation: Segmentation = run.state.learned
    background = LowRank(
        segmentation.background.left[history_count:], segmentation.background.right
    )
    return BackgroundResult(
        estimate=background.astype(float) if clip.dtype == float else background,
        frames=clip[history_count:],
        foreground=segmentation.foreground[history_count:],
        threshold=float(
            np.median(video.compute_thresholds(segmentation.variance, segmentation.contrast))
        ),
        **build_result_fields(_assess_segmentation(video, segmentation), run, context.method_name),
    ).warn_if_unreliable()


def _assess_segmentation(video: VideoProblem, segmentation: Segmentation) -> Assessment[None]:
    background = segmentation.background
    noise = float(segmentation.variance.mean()) ** 0.5
    foreground_fraction = np.count_nonzero(segmentation.foreground) / segmentation.foreground.size
    # Sensor noise is independent between pixels. The correlated part of the residual belongs to
    # the scene, as when leaves sway, so it counts in full as error.
    correlation = _measure_spatial_correlation(video, segmentation)
    error_dof = background.rank * sum(background.shape) + correlation * video.values.size
    error = noise * error_dof**0.5 / (video.norm or 1)
    description = f"A background of rank {background.rank} leaves noise of {noise:.3g}"
    verdict = Verdict.UNRELIABLE
    if noise > MAX_SCENE_NOISE * video.pixel_std and correlation > MIN_MOTION_CORRELATION:
        reason = (
            f"{description}, but adjacent pixels of the residual have a correlation of "
            f"{correlation:.2f}: if the camera moves, align the frames."
        )
    elif foreground_fraction > MAX_FOREGROUND_FRACTION:
        reason = (
            f"{description}, but {foreground_fraction:.0%} is foreground, which occludes too much "
            "of the background."
        )
    else:
        verdict = Verdict.APPROXIMATE
        reason = f"{description}, and {foreground_fraction:.1%} is foreground."
    return Assessment(verdict, reason, error, noise, remedy="use more frames, or reduce the noise")


def _measure_spatial_correlation(video: VideoProblem, segmentation: Segmentation) -> float:
    """Return the significant correlation of the background's residual between adjacent pixels."""
    frame_slice = slice(None, None, 1 + len(video.frames) // 4)
    fitted = segmentation.background.left[frame_slice] @ segmentation.background.right.T
    residual = (video.values[frame_slice] - fitted).reshape(-1, *video.frames.shape[1:])
    residual[segmentation.excluded[frame_slice]] = np.nan
    effect = measure_neighbor_correlation(residual, axis=2)
    return effect.size if effect.exceeds(0) else 0.0
