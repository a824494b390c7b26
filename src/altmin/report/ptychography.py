"""Panels for a `PtychographyResult`: the phase, the pupil and the LEDs."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from altmin.imaging._ptychography.result import PtychographyResult
from altmin.imaging.result import ImageResult
from altmin.report.images import build_comparison_panel
from altmin.report.panels import Panel, evidence

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@evidence.register
def _build_ptychography_panels(result: PtychographyResult) -> list[Panel]:
    phase = {"Phase": np.angle(result.estimate)}
    return [
        *evidence.dispatch(ImageResult)(result),
        build_comparison_panel("Phase", "Low spatial frequencies are the least certain.", phase),
        Panel("Pupil", "The phase of the fitted pupil, in radians.", partial(_draw_pupil, result)),
        Panel("LEDs", "Each LED's fitted direction and brightness.", partial(_draw_leds, result)),
    ]


def _draw_pupil(result: PtychographyResult, axes: "Axes") -> None:
    phase = np.where(np.abs(result.pupil) > 0.2, np.angle(result.pupil), np.nan)
    axes.figure.colorbar(axes.imshow(phase, interpolation="none"), ax=axes)
    axes.set_axis_off()


def _draw_leds(result: PtychographyResult, axes: "Axes") -> None:
    dots = axes.scatter(result.sines[:, 0], result.sines[:, 1], 16, result.brightness)
    axes.figure.colorbar(dots, ax=axes)
    axes.set(xlabel="sine along x", ylabel="sine along y", aspect="equal")
    axes.invert_yaxis()
