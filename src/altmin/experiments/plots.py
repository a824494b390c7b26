"""Figures of phase transitions and convergence."""

import math
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from altmin.experiments.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The size of one panel, the panels per row, and the ticks per heatmap axis.
PANEL_INCHES = (4.4, 3.2)
MAX_PANEL_COLUMNS = 3
MAX_TICKS = 8


def plot_transition(table: Table, varied: tuple[str, ...]) -> "Figure":
    """Plot curves over one setting, or heatmaps over two, with panels for any others."""
    is_heatmap = len(varied) > 1
    figure, panels = _create_panels(table, ("method", *varied[2:]) if is_heatmap else ())
    for axes, selection in panels:
        if is_heatmap:
            image = _draw_heatmap(axes, table.where(**selection), *varied[:2])
        else:
            _draw_curves(axes, table, varied[0] if varied else "method")
    if is_heatmap:
        figure.colorbar(image, ax=[axes for axes, _ in panels], label="success rate")
    return figure


def plot_convergence(table: Table, steps: Table, varied: tuple[str, ...]) -> "Figure":
    """Plot each trial as a thin line, and the median time to each error with its interval."""
    figure, panels = _create_panels(table, varied)
    for axes, selection in panels:
        for index, method in enumerate(table.distinct("method")):
            method_rows = steps.where(method=method, **selection)
            colour = f"C{index}"
            for seed in method_rows.distinct("seed"):
                trial = method_rows.where(seed=seed)
                marker = "." if len(trial["step"]) == 1 else ""
                axes.plot(trial["seconds"], trial["error"], f"{colour}{marker}-", lw=0.6, alpha=0.4)
            method_rows = table.where(method=method, **selection)
            axes.plot(
                method_rows["seconds"], method_rows["error"], ".-", color=colour, label=method
            )
            axes.fill_betweenx(
                method_rows["error"],
                method_rows["low"],
                method_rows["high"],
                color=colour,
                alpha=0.15,
                lw=0,
            )
        axes.set(xscale="log", yscale="log", xlabel="seconds", ylabel="error")
    panels[0][0].legend(frameon=False)
    return figure


def _create_panels(
    table: Table, names: tuple[str, ...]
) -> tuple["Figure", list[tuple["Axes", Any]]]:
    """Create a figure with one panel per combination of values in the columns `names`."""
    from matplotlib import pyplot

    selections = [
        dict(zip(names, values, strict=True)) for values in product(*map(table.distinct, names))
    ]
    row_count = math.ceil(len(selections) / MAX_PANEL_COLUMNS)
    column_count = min(len(selections), MAX_PANEL_COLUMNS)
    size = PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = []
    for index, selection in enumerate(selections, 1):
        title = ", ".join(str(v) if k == "method" else f"{k} = {v}" for k, v in selection.items())
        panels.append((figure.add_subplot(row_count, column_count, index, title=title), selection))
    return figure, panels


def _draw_curves(axes: "Axes", table: Table, x_name: str) -> None:
    for method in table.distinct("method"):
        method_rows = table.where(method=method)
        order = (
            np.argsort(method_rows[x_name])
            if method_rows[x_name].dtype.kind != "U"
            else slice(None)
        )
        x, rate, low, high = (method_rows[name][order] for name in (x_name, "rate", "low", "high"))
        (line,) = axes.plot(x, rate, ".-", label=method)
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, lw=int(len(x) == 1) * 8)
    axes.set(xlabel=x_name, ylabel="success rate", ylim=(-0.03, 1.03))
    axes.legend(frameon=False)


def _draw_heatmap(axes: "Axes", table: Table, x_name: str, y_name: str) -> Any:
    xs = table.distinct(x_name)
    ys = table.distinct(y_name)
    rates = [[table.where(**{x_name: x, y_name: y})["rate"][0] for x in xs] for y in ys]
    for axis, values in ((axes.xaxis, xs), (axes.yaxis, ys)):
        ticks = range(0, len(values), math.ceil(len(values) / MAX_TICKS))
        labels = [f"{v:g}" if isinstance(v, float) else str(v) for v in values]
        axis.set_ticks(list(ticks), [labels[index] for index in ticks])
    axes.set(xlabel=x_name, ylabel=y_name)
    return axes.imshow(rates, "Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
