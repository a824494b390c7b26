"""Panels for a `RankingResult`."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from altmin.io.tables.relations import format_id
from altmin.report.panels import BLUE, Panel, build_subsample_slice, evidence
from altmin.solvers.ranking.result import RankingResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The number of top items that are shown by name.
MAX_LABELLED_ITEMS = 20
# The judges are subsampled to at most this many.
MAX_JUDGES = 200


@evidence.register
def _build_ranking_panels(result: RankingResult) -> list[Panel]:
    top_caption = "Scores with 95% intervals. A difference of 1 means odds of 2.7 to 1."
    panels = [Panel("The best items", top_caption, partial(_draw_top_items, result))]
    if len(result.ids) > MAX_LABELLED_ITEMS:
        panels.append(
            Panel(
                "All items", "Scores by rank, with 95% intervals.", partial(_draw_all_items, result)
            )
        )
    if result.judges:
        judges_caption = "Each judge's score for the best items, with similar judges side by side."
        panels.append(Panel("Judges", judges_caption, partial(_draw_judges, result)))
    return panels


def _label_top_items(result: RankingResult, axes: "Axes") -> None:
    names = [format_id(name, 24) for name in result.ids[result.order[:MAX_LABELLED_ITEMS]].tolist()]
    axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)


def _draw_top_items(result: RankingResult, axes: "Axes") -> None:
    table = {name: values[:MAX_LABELLED_ITEMS] for name, values in result.table().items()}
    axes.hlines(table["rank"] - 1, table["low"], table["high"], color=BLUE, alpha=0.5)
    axes.plot(table["score"], table["rank"] - 1, "o", color=BLUE, markersize=4)
    _label_top_items(result, axes)
    axes.set(xlabel="score", ylim=(len(table["rank"]) - 0.5, -0.5))


def _draw_all_items(result: RankingResult, axes: "Axes") -> None:
    table = {
        name: values[build_subsample_slice(len(values), 400)]
        for name, values in result.table().items()
    }
    axes.vlines(table["rank"], table["low"], table["high"], color=BLUE, alpha=0.3, linewidth=0.8)
    axes.plot(table["rank"], table["score"], color=BLUE)
    axes.set(xlabel="rank", ylabel="score")


def _draw_judges(result: RankingResult, axes: "Axes") -> None:
    assert result.judges
    factors = result.judges.tastes
    items = result.order[:MAX_LABELLED_ITEMS]
    rows = np.argsort(factors.left[:, :1].sum(axis=1))[
        build_subsample_slice(factors.shape[0], MAX_JUDGES)
    ]
    deviations = result.judges.deviations[rows][:, items].toarray()
    scores = result.estimate[items] + factors.left[rows] @ factors.right[items].T + deviations
    axes.figure.colorbar(axes.imshow(scores.T, aspect="auto", interpolation="nearest"), ax=axes)
    _label_top_items(result, axes)
    axes.set(xlabel="judge", xticks=[])
