"""Panels that compare images with their baseline. A series is an SVG animation, with no script."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from altmin.core.arrays import Array
from altmin.imaging.result import ImageResult
from altmin.report.panels import (
    PANEL_INCHES,
    Panel,
    build_subsample_slice,
    convert_to_real,
    evidence,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A series is subsampled to at most this many frames, each shown for this long.
MAX_FRAMES = 40
FRAME_SECONDS = 0.15
# The largest side, in pixels, of a still image and of an animation.
MAX_SIDE = 1024
MAX_ANIMATED_SIDE = 320
# The largest height of a panel.
MAX_HEIGHT_INCHES = 5.6


@evidence.register
def _build_image_panels(result: ImageResult) -> list[Panel]:
    views = {result.naive_method.capitalize(): result.naive, "Reconstruction": result.estimate}
    subject = "Magnitudes" if np.iscomplexobj(result.estimate) else "Both"
    return [build_comparison_panel("Images", f"{subject} on one grey scale.", views)]


def build_comparison_panel(title: str, caption: str, views: Mapping[str, Array]) -> Panel:
    """Return a wide panel of `views`, each (…, y, x) of one shape, on the last one's grey scale."""
    row_count, column_count = next(iter(views.values())).shape[-2:]
    full_width_height = 3 * PANEL_INCHES[0] * row_count / (column_count * len(views))
    height = float(np.clip(full_width_height, PANEL_INCHES[1], MAX_HEIGHT_INCHES))
    return Panel(title, caption, partial(_draw_comparison, views), wide=True, height=height)


def _draw_comparison(views: Mapping[str, Array], axes: "Axes") -> None:
    series = [view.reshape(-1, *view.shape[-2:]) for view in views.values()]
    frame_count, *sides = series[-1].shape
    subsample = build_subsample_slice(
        max(sides), MAX_SIDE if frame_count == 1 else MAX_ANIMATED_SIDE
    )
    series = [
        convert_to_real(view[build_subsample_slice(frame_count, MAX_FRAMES), subsample, subsample])
        for view in series
    ]
    low, high = np.percentile(series[-1], [0.1, 99.8])
    height, width = series[0].shape[1:]
    separator = np.full((len(series[0]), height, width // 20 + 1), np.nan, np.float32)
    strips = np.concatenate([part for view in series for part in (separator, view)][1:], -1)
    scale: dict[str, Any] = {"cmap": "gray", "vmin": low, "vmax": high, "interpolation": "none"}
    image = axes.imshow(strips[len(strips) // 2], **scale)
    if len(strips) > 1:
        vars(image)["draw"] = partial(_draw_animation, image, strips)
    coordinate_systems = ("data", "axes fraction")
    for index, name in enumerate(views):
        middle = index * (width + separator.shape[-1]) + width / 2
        axes.annotate(
            name, (middle, 0), (0, -4), coordinate_systems, "offset points", ha="center", va="top"
        )
    axes.set_anchor("W")
    axes.set_axis_off()


def _draw_animation(image: Any, frames: Array, renderer: Any) -> None:
    """Draw `frames` as an animation if `renderer` writes SVG, and otherwise one still frame."""
    draw = type(image).draw
    frame_count = len(frames)
    if (writer := getattr(renderer, "writer", None)) is None:
        draw(image, renderer)
        return
    for index, frame in enumerate(frames):
        writer.start("g", visibility="hidden" if index else "visible")
        visibilities = ";".join(
            "visible" if step == index else "hidden" for step in range(frame_count)
        )
        timing = {"dur": f"{frame_count * FRAME_SECONDS:g}s", "repeatCount": "indefinite"}
        writer.element("animate", attributeName="visibility", values=visibilities, **timing)
        image.set_data(frame)
        draw(image, renderer)
        writer.end("g")
