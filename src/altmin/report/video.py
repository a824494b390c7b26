"""Panels and a preview image for background separation."""

from pathlib import Path

import numpy as np

from altmin.core.arrays import Array
from altmin.core.extras import import_optional
from altmin.imaging._background.solver import BackgroundResult
from altmin.io.storage.atomic import atomic_write
from altmin.report.images import build_comparison_panel
from altmin.report.panels import Panel, build_subsample_slice, evidence

# A preview of a long video has from this many snapshots to one fewer than twice as many.
MIN_SNAPSHOTS = 4
# The largest side of a snapshot, in pixels.
MAX_SIDE = 320
# The report's animation is subsampled to at most this many frames.
MAX_FRAMES = 40


@evidence.register
def _build_background_panels(result: BackgroundResult) -> list[Panel]:
    subsample = build_subsample_slice(len(result.frames), MAX_FRAMES)
    frames = result.frames[subsample].astype(np.float32)
    background = (result.estimate.left[subsample] @ result.estimate.right.T).reshape(frames.shape)
    frames, background = (part.mean(3) if part.ndim == 4 else part for part in (frames, background))
    foreground = np.where(result.foreground[subsample], frames.max(), frames.min())
    views = {"Foreground": foreground, "Background": background, "Video": frames}
    return [
        build_comparison_panel(
            "Separation", "The foreground mask, the background and the input.", views
        )
    ]


class Preview:
    """A montage of evenly spaced snapshots of a video of unknown length."""

    def __init__(self) -> None:
        self.snapshots: list[list[Array]] = []
        self.frame_count = 0
        self.stride = 1

    def add(self, frames: Array, background: Array, foreground: Array) -> None:
        subsample = build_subsample_slice(max(frames.shape[1:3]), MAX_SIDE)
        for snapshot in zip(frames, background, foreground, strict=True):
            if not self.frame_count % self.stride:
                self.snapshots.append(
                    [part[subsample, subsample].astype(np.float32) for part in snapshot]
                )
            if len(self.snapshots) == 2 * MIN_SNAPSHOTS:
                self.snapshots = self.snapshots[::2]
                self.stride *= 2
            self.frame_count += 1

    def save(self, path: Path) -> None:
        """Write an image with three rows: the frames, their backgrounds and their foregrounds."""
        frames, background, foreground = (
            np.atleast_3d(np.hstack(row)) for row in zip(*self.snapshots, strict=True)
        )
        low, high = np.percentile(frames, [0.1, 99.9])
        rows = [(row - low) / (high - low or 1) for row in (frames, background)]
        montage = np.vstack([*rows, np.broadcast_to(foreground, frames.shape)]).clip(0, 1)
        pixels = (255 * (montage[..., :3] if montage.shape[2] > 2 else montage[..., 0])).astype(
            np.uint8
        )
        with atomic_write(path) as temporary:
            import_optional("PIL.Image", "imaging", "The preview").fromarray(pixels).save(temporary)
