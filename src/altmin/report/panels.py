"""The panels that every result has, and the figure that lays panels out."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, singledispatch
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np

from altmin.backends.device_results import move_to_host
from altmin.core.arrays import Array
from altmin.core.lowrank import LowRank
from altmin.core.result import History, Result
from altmin.imaging._background.solver import BackgroundResult
from altmin.imaging.result import ImageResult
from altmin.solvers.communities.result import CommunityResult
from altmin.solvers.ranking.result import RankingResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE = "#1f6fb2"
ORANGE = "#d9730d"
GREY = "#6b7280"
# The default width and height of a panel.
PANEL_INCHES = (4.6, 3.4)
# Data is subsampled to at most this many points in a plot, and this side in a matrix image.
MAX_POINTS = 4000
MAX_PIXELS = 300
# The panels that `evidence` returns for these types already show the estimate.
RESULTS_WITHOUT_ESTIMATE_PANEL = ImageResult, BackgroundResult, CommunityResult, RankingResult


@dataclass(frozen=True)
class Panel:
    """One plot. The caption says how to read it."""

    title: str
    caption: str
    draw: Callable[["Axes"], object]
    wide: bool = False
    """Whether it takes a whole row of the HTML page."""
    height: float = PANEL_INCHES[1]
    """The height on the HTML page, in inches."""

    def render(self, axes: "Axes") -> None:
        axes.spines[["top", "right"]].set_visible(False)
        self.draw(axes)


@singledispatch
def evidence(result: Result[Any]) -> list[Panel]:
    """Return the panels specific to a result's type. Add a type with `evidence.register`."""
    return []


def build_panels(result: Result[Any]) -> list[Panel]:
    """Return the type-specific panels, then the convergence plot, then plots of the estimate."""
    result = move_to_host(result)
    caption = "The norm of the residual at each iteration, relative to the measurements."
    convergence = Panel("Convergence", caption, partial(_draw_convergence, result.history))
    estimate_panels = (
        []
        if isinstance(result, RESULTS_WITHOUT_ESTIMATE_PANEL)
        else _build_estimate_panels(result.estimate)
    )
    return [*evidence(result), *[convergence] * (len(result.history) > 1), *estimate_panels]


def plot(result: Result[Any]) -> "Figure":
    """Return a pyplot figure of the result's convergence, and of the evidence for its verdict."""
    from matplotlib import pyplot

    panels = build_panels(result)
    row_count = math.ceil(len(panels) / (3 if len(panels) <= 6 else 4))
    column_count = math.ceil(len(panels) / row_count)
    size = PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count + 0.6
    figure = pyplot.figure(figsize=size, layout="constrained")
    heading = fill(f"{result.verdict.capitalize()}: {result.reason}", 50 * column_count)
    figure.suptitle(heading, fontsize=11, parse_math=False)
    for index, panel in enumerate(panels, 1):
        panel.render(figure.add_subplot(row_count, column_count, index, title=panel.title))
    return figure


def build_subsample_slice(count: int, max_count: int = MAX_POINTS) -> slice:
    """Return a slice that selects at most `max_count` evenly spaced indices out of `count`."""
    return slice(None, None, math.ceil(max(count, 1) / max_count))


def convert_to_real(values: Array) -> Array:
    """Return the magnitudes of complex `values`, and real ones unchanged."""
    return np.abs(values) if np.iscomplexobj(values) else values


def set_integer_ticks(axes: "Axes", vertical: bool = False) -> None:
    from matplotlib.ticker import MaxNLocator

    (axes.yaxis if vertical else axes.xaxis).set_major_locator(
        MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )


def _build_estimate_panels(estimate: LowRank | Array) -> list[Panel]:
    caption = "Magnitudes of the estimate." if estimate.dtype.kind == "c" else "The estimate."
    if not isinstance(estimate, LowRank):
        return [Panel("Estimate", caption, partial(_draw_array, estimate))]
    rows, cols = (build_subsample_slice(side, MAX_PIXELS) for side in estimate.shape)
    if rows.step > 1 or cols.step > 1:
        caption += " Rows and columns are evenly subsampled."
    sampled = LowRank(estimate.left[rows], estimate.right[cols]).to_dense()
    spectrum_caption = "The singular values of the estimate, including its means."
    return [
        Panel("Singular values", spectrum_caption, partial(_draw_singular_values, estimate)),
        Panel("Estimate", caption, partial(_draw_image, sampled, estimate.shape)),
    ]


def _draw_convergence(history: History, axes: "Axes") -> None:
    steps = np.arange(1, len(history) + 1)
    marker = "." if len(history) < 60 else ""
    curves = [history.residual] if history.error is None else [history.residual, history.error]
    for curve, label, colour in zip(
        curves, ("residual", "true error"), (BLUE, ORANGE), strict=False
    ):
        axes.plot(steps, curve, color=colour, marker=marker, label=label)
    _set_y_scale(np.concatenate(curves), axes)
    axes.set(xlabel="iteration", ylabel="relative residual")
    set_integer_ticks(axes)
    if history.error is not None:
        axes.set_ylabel("relative norm")
        axes.legend(frameon=False)


def _draw_singular_values(estimate: LowRank, axes: "Axes") -> None:
    values = estimate.singular_values() if estimate.rank else np.zeros(0)
    values = values[values > 1e-14 * values.max(initial=0)]
    axes.plot(np.arange(1, len(values) + 1), values, "o", color=BLUE, markersize=4)
    _set_y_scale(values, axes)
    axes.set(xlabel="component", ylabel="singular value")
    set_integer_ticks(axes)


def _set_y_scale(values: Array, axes: "Axes") -> None:
    """Use a logarithmic y axis if the positive `values` span more than a factor of 20."""
    positive = values[values > 0]
    if positive.size and positive.max() > 20 * positive.min():
        axes.set_yscale("log")
        # The default labels use mathtext, whose parser takes longer than all the drawing.
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    else:
        axes.set_ylim(0, 1.08 * positive.max() if positive.size else 1)


def _draw_array(estimate: Array, axes: "Axes") -> None:
    if estimate.ndim < 2:
        axes.plot(convert_to_real(estimate.reshape(-1)), color=BLUE, linewidth=0.8)
        axes.set(xlabel="position", ylabel="value")
        set_integer_ticks(axes)
        return
    first = estimate[(0,) * (estimate.ndim - 2)]
    rows, cols = (build_subsample_slice(side, 2 * MAX_PIXELS) for side in first.shape)
    _draw_image(first[rows, cols], first.shape, axes)


def _draw_image(sampled: Array, shape: tuple[int, ...], axes: "Axes") -> None:
    extent = (-0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5)
    image = axes.imshow(
        convert_to_real(sampled), aspect="auto", extent=extent, interpolation="nearest"
    )
    axes.figure.colorbar(image, ax=axes)
    axes.set(xlabel="column", ylabel="row")
    set_integer_ticks(axes, vertical=True)
    set_integer_ticks(axes)
