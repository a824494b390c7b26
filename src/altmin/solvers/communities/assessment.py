"""Assess a partition by its expected error, against assigning all nodes to the largest group."""

import numpy as np

from altmin.core.arrays import Array
from altmin.core.assessment import Assessment, BaselineCheck
from altmin.core.result import Verdict
from altmin.solvers.communities.problem import Graph

# The fraction of the baseline's errors that reliable labels must remove.
MIN_ERROR_REDUCTION = 0.1


def assess_partition(
    graph: Graph,
    labels: Array,
    confidence: Array,
    isolated: Array,
    count: int | None,
    instability: float,
) -> Assessment[None]:
    """Build the assessment of `labels`.

    `count` is the requested group count, if any, and `instability` the result of
    `estimate_instability`.
    """
    sizes = np.bincount(labels[~isolated])
    cut_fraction = graph.compute_cut_fraction(labels)
    note = _format_component_note(graph, isolated)
    if count == 1:
        reason = f"One group was requested{note}."
        return Assessment(Verdict.APPROXIMATE, reason, 0.0, cut_fraction)
    if len(sizes) == 1:
        reason = (
            "The graph shows no community structure beyond chance, so its nodes are one group; "
            f"detecting any groups would require more edges{note}."
        )
        return Assessment(Verdict.UNRELIABLE, reason, None, cut_fraction)
    if _is_fragmented(graph):
        reason = (
            "The graph is so sparse that a random graph would have similar components, so they do "
            f"not indicate groups: more edges would help{note}."
        )
        return Assessment(Verdict.UNRELIABLE, reason, None, cut_fraction)
    baseline_error = 1 - sizes.max() / sizes.sum()
    remedy = "leave the count unset" if count else "more edges would help"
    baseline = BaselineCheck(
        bool(1 - confidence[~isolated].mean() <= (1 - MIN_ERROR_REDUCTION) * baseline_error),
        f"The edges do not support these {len(sizes):,} groups, whose expected error is close to "
        f"that of a single group: {remedy}{note}.",
    )
    # A node is right if the partition is, and its label within that partition is too.
    error = float(1 - (1 - instability) * confidence.mean())
    if instability:
        remedy = (
            f"a refit to most of the edges relabels or merges {instability:.0%} of the nodes, "
            "as in a spatial graph without sharp groups, so pass a smaller count"
        )
        note = f"; {remedy}{note}"
    reason = (
        f"The graph has {len(sizes):,} groups, with about {error:.1%} of the nodes expected to be "
        f"mislabelled{note}."
    )
    return Assessment(
        Verdict.APPROXIMATE, reason, error, cut_fraction, baseline=baseline, remedy=remedy
    )


def _format_component_note(graph: Graph, isolated: Array) -> str:
    component_count = int(graph.components.max()) + 1
    note = f"; the graph has {component_count:,} components" if component_count > 1 else ""
    if isolated.any():
        note += f", and isolated nodes ({isolated.sum():,}) joined the largest group"
    return note


def _is_fragmented(graph: Graph) -> bool:
    """Test for several components of at most two nodes, and few nodes in cohesive components."""
    sizes = np.bincount(graph.components)
    cohesive_count = sizes[graph.find_cohesive_components()].sum()
    return bool((sizes <= 2).sum() > 1 and 2 * cohesive_count < sizes[sizes > 1].sum())
