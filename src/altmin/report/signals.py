"""Panels for a `CompressiveResult`."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from altmin.report.panels import (
    BLUE,
    ORANGE,
    Panel,
    build_subsample_slice,
    evidence,
    set_integer_ticks,
)
from altmin.solvers.compressive import CompressiveResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@evidence.register
def _build_signal_panels(result: CompressiveResult) -> list[Panel]:
    caption = (
        "Each signal's residual, relative to its measurements. An outlying signal is outside "
        "the subspace, or is mostly noise."
    )
    return [Panel("Fit of each signal", caption, partial(_draw_residuals, result))]


def _draw_residuals(result: CompressiveResult, axes: "Axes") -> None:
    residuals = result.signal_residuals
    groups = (np.arange(len(residuals)), BLUE, None), (result.weak_signals, ORANGE, "weak")
    for signals, colour, label in groups:
        shown = signals[build_subsample_slice(len(signals))]
        axes.plot(shown, residuals[shown], ".", color=colour, markersize=4, label=label)
    if len(result.weak_signals):
        axes.legend(frameon=False)
    axes.set(xlabel="signal", ylabel="relative residual", ylim=(0, None))
    set_integer_ticks(axes)
