"""Panels for a `CompletionResult`."""

from functools import partial
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from altmin.core.arrays import Array
from altmin.report.panels import BLUE, GREY, ORANGE, Panel, build_subsample_slice, evidence
from altmin.solvers.completion.result import CompletionResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# With more columns, the noise panel omits their names.
MAX_LABELLED_COLUMNS = 32
# Data with at most this many distinct values is drawn as ordinal, with jitter.
MAX_LEVELS = 20


@evidence.register
def _build_completion_panels(result: CompletionResult) -> list[Panel]:
    panels = []
    if (holdout := result.holdout) is not None:
        accuracy_caption = (
            f"Predictions for {len(holdout.values):,} held-out entries. The "
            f"RMSE is {holdout.rmse:.4g}, against {holdout.baseline_rmse:.4g} for the baseline."
        )
        calibration_caption = "Coverage of the prediction intervals. The diagonal is ideal."
        panels += [
            Panel("Held-out entries", accuracy_caption, partial(_draw_predictions, holdout)),
            Panel("Error bars", calibration_caption, partial(_draw_calibration, holdout)),
        ]
    counts_caption = (
        f"Weakly determined: {len(result.weak_rows):,} of the rows and "
        f"{len(result.weak_cols):,} of the columns."
    )
    panels.append(
        Panel("Entries in each row and column", counts_caption, partial(_draw_counts, result))
    )
    noise = np.asarray(result.column_noise)
    if np.ptp(noise) > 1e-3 * noise.max():
        noise_caption = "The standard deviation of each column's residual."
        panels.append(
            Panel(
                "Noise by column", noise_caption, partial(_draw_column_noise, noise, result.col_ids)
            )
        )
    return panels


def _draw_predictions(holdout: Any, axes: "Axes") -> None:
    actual, predicted = holdout.values.real, holdout.predicted.real
    # Scaling and unscaling by column makes equal ratings differ by rounding error.
    differences = np.diff(ordered := np.sort(actual), prepend=-np.inf)
    levels = ordered[differences > 1e-5 * np.ptp(actual)]
    subsample = build_subsample_slice(len(actual))
    x_values = actual[subsample]
    if 1 < len(levels) <= MAX_LEVELS < len(actual) / 2:
        # Jitter separates the points that share a rating.
        jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(x_values))
        x_values = x_values + jitter * np.diff(levels).min()
        groups = np.searchsorted(levels, actual, "right") - 1
        means = np.bincount(groups, predicted) / np.bincount(groups)
        axes.plot(levels, means, "o-", color=ORANGE, markersize=4, label="mean", zorder=3)
    alpha = float(np.clip(300 / len(x_values), 0.15, 0.8))
    axes.scatter(
        x_values, predicted[subsample], 8, BLUE, alpha=alpha, linewidths=0, rasterized=True
    )
    axes.plot(levels[[0, -1]], levels[[0, -1]], "--", color=GREY, linewidth=1, label="ideal")
    suffix = " (real part)" if np.iscomplexobj(holdout.values) else ""
    axes.set(xlabel=f"actual{suffix}", ylabel=f"predicted{suffix}")
    axes.legend(frameon=False, loc="upper left")


def _draw_calibration(holdout: Any, axes: "Axes") -> None:
    nominal = np.linspace(0.01, 0.99, 50)
    if np.iscomplexobj(holdout.values):
        widths = np.sqrt(-np.log1p(-nominal))
    else:
        widths = np.array([NormalDist().inv_cdf((1 + probability) / 2) for probability in nominal])
    errors = np.abs(holdout.values - holdout.predicted)
    coverage = [100 * np.mean(errors <= width * holdout.std) for width in widths]
    axes.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1)
    axes.plot(100 * nominal, coverage, color=BLUE)
    axes.set(xlabel="nominal coverage (%)", ylabel="observed coverage (%)")


def _draw_counts(result: CompletionResult, axes: "Axes") -> None:
    series = ("rows", result.row_counts, BLUE), ("columns", result.col_counts, ORANGE)
    for label, counts, colour in series:
        percentiles = np.linspace(0, 100, 501)
        ordered = np.percentile(counts, percentiles, method="nearest")
        axes.plot(percentiles, ordered, color=colour, label=label, clip_on=False)
    axes.set_yscale("symlog", linthresh=1, linscale=0.4)
    axes.set_ylim(0, 2 * max(result.row_counts.max(), result.col_counts.max()))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="percentile", ylabel="entries")
    axes.legend(frameon=False, loc="lower right")


def _draw_column_noise(noise: Array, ids: Array | None, axes: "Axes") -> None:
    if ids is not None and len(noise) <= MAX_LABELLED_COLUMNS:
        axes.bar(np.arange(len(noise)), noise, color=BLUE)
        names = [str(name) for name in ids]
        printable = ["".join(filter(str.isprintable, name)) for name in names]
        short = [name if len(name) <= 14 else name[:13] + "…" for name in printable]
        axes.set_xticks(np.arange(len(noise)), short, rotation=90, fontsize=8, parse_math=False)
    else:
        subsample = build_subsample_slice(len(noise))
        axes.plot(
            np.arange(len(noise))[subsample], noise[subsample], ".", color=BLUE, rasterized=True
        )
        axes.set_xlabel("column")
    axes.set_ylabel("noise")
