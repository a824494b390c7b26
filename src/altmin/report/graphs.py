"""Panels for a `CommunityResult`."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from altmin.report.panels import BLUE, GREY, ORANGE, Panel, evidence, set_integer_ticks
from altmin.solvers.communities.result import CommunityResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The largest side of the adjacency image. A larger graph is binned.
MAX_PIXELS = 200
# The number of groups whose diagonal blocks are outlined.
MAX_OUTLINED_GROUPS = 40


@evidence.register
def _build_community_panels(result: CommunityResult) -> list[Panel]:
    adjacency_caption = (
        "Nodes sorted by group and then by confidence. Groups are blocks on the diagonal."
    )
    confidence_caption = "The probability that a node is in its assigned group."
    panels = [
        Panel("Reordered adjacency matrix", adjacency_caption, partial(_draw_adjacency, result)),
        Panel("Confidence", confidence_caption, partial(_draw_confidence, result)),
    ]
    if len(result.eigenvalues):
        eigenvalue_caption = (
            "Of the largest component. Each above the noise threshold (line) is a group."
        )
        panels.append(Panel("Eigenvalues", eigenvalue_caption, partial(_draw_eigenvalues, result)))
    return panels


def _draw_adjacency(result: CommunityResult, axes: "Axes") -> None:
    size = len(result.ids)
    entries = result.adjacency.tocoo()
    # A pixel of a large sparse graph must hold several edges for their density to show.
    side = size if size <= MAX_PIXELS else int(np.clip(entries.nnz**0.5 / 2, 50, MAX_PIXELS))
    pixels = np.argsort(np.lexsort((-result.confidence, result.estimate))) * side // size
    sums = np.bincount(pixels[entries.row] * side + pixels[entries.col], entries.data, side**2)
    image = sums.reshape(side, side) / np.outer(*[np.bincount(pixels)] * 2)
    max_density = np.quantile(image[image > 0], 0.98)
    axes.imshow(
        image, "Blues", vmin=0, vmax=max_density, extent=(0, size, size, 0), interpolation="nearest"
    )
    edges = np.append(0, np.bincount(result.estimate).cumsum())[: MAX_OUTLINED_GROUPS + 1]
    steps = edges.repeat(2)
    for x, y in ((steps[1:], steps[:-1]), (steps[:-1], steps[1:])):
        axes.plot(x, y, color=ORANGE, linewidth=0.7)
    axes.set(xlabel="node", ylabel="node")


def _draw_confidence(result: CommunityResult, axes: "Axes") -> None:
    axes.hist(result.confidence.clip(0, 1), np.linspace(0, 1, 21).tolist(), color=BLUE)
    axes.set(xlabel="confidence", ylabel="nodes")


def _draw_eigenvalues(result: CommunityResult, axes: "Axes") -> None:
    values = result.eigenvalues
    axes.plot(np.arange(1, len(values) + 1), values, "o", color=BLUE, markersize=4)
    axes.axhline(1, color=GREY, linewidth=0.8)
    axes.set(xlabel="index", ylabel="eigenvalue")
    set_integer_ticks(axes)
