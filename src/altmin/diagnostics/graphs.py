"""Degree concentration in random graphs, and the thresholds of community detection."""

import math
from typing import NamedTuple

from altmin.core.errors import InputError
from altmin.core.validation import check_count


class DegreeBounds(NamedTuple):
    low: int
    mean: float
    high: int
    dense: bool
    """Whether the bounds are within a factor of 2 of the mean, so the graph is nearly regular."""


class Detection(NamedTuple):
    signal_to_noise: float
    """Above 1, communities can be detected better than by chance."""
    least_gap: float
    """The ``inside − across`` that would make that ratio 1, at the same mean degree."""
    detectable: bool
    recoverable: bool
    """Whether every node can be labelled correctly, with high probability."""


def degree_bounds(nodes: int, probability: float, *, failure: float = 0.1) -> DegreeBounds:
    """Bound all degrees of a random graph with independent edges simultaneously.

    The degrees concentrate at the mean once it is well above log(nodes). A sparser graph has
    isolated nodes, and a maximum degree of about log(nodes) / log(log(nodes)) (Vershynin, 2018).

    Parameters
    ----------
    nodes
        The number of nodes.
    probability
        The probability of each edge.
    failure
        The maximum probability that any degree is outside the bounds.

    Returns
    -------
    DegreeBounds
        The bounds and the mean, from a union bound over the exact binomial tails.
    """
    from scipy.stats import binom

    _check_graph_model(nodes, probability)
    if not 0 < failure < 1:
        raise InputError(f"failure must be above 0 and below 1, not {failure}.")
    distribution = binom(nodes - 1, probability)
    tail_probability = failure / (2 * nodes)
    low, high = int(distribution.ppf(tail_probability)), int(distribution.isf(tail_probability))
    mean = (nodes - 1) * probability
    return DegreeBounds(low, mean, high, 0 < mean / 2 <= low and high <= 2 * mean)


def detection_threshold(nodes: int, inside: float, across: float, count: int = 2) -> Detection:
    """Test whether equal-sized communities of a stochastic block model can be detected.

    The ratio is that of Kesten and Stigum (1966). Below 1 no efficient method is known, and for two
    communities no method exists. Exact recovery follows Abbe and Sandon (2015). Both thresholds are
    limits for large graphs.

    Parameters
    ----------
    nodes
        The number of nodes.
    inside, across
        The edge probabilities within and between communities.
    count
        The number of communities.

    Returns
    -------
    Detection
        The signal-to-noise ratio, and whether detection and exact recovery are possible.
    """
    _check_graph_model(nodes, inside, across)
    check_count("count", count)
    if not 2 <= count <= nodes:
        raise InputError(f"count must be from 2 to the {nodes:,} nodes, not {count}.")
    density = (inside + (count - 1) * across) / count
    min_difference = count * math.sqrt(density * (1 - density) / nodes)
    ratio = ((inside - across) / min_difference) ** 2 if min_difference else 0.0
    hellinger_affinity = math.sqrt(inside * across) + math.sqrt((1 - inside) * (1 - across))
    recoverable = min(hellinger_affinity, 1) ** (2 * nodes / count) < 1 / nodes
    return Detection(ratio, min_difference, ratio > 1, recoverable)


def _check_graph_model(nodes: int, *probabilities: float) -> None:
    check_count("nodes", nodes)
    for probability in probabilities:
        if not 0 <= probability <= 1:
            raise InputError(f"A probability must be from 0 to 1, not {probability}.")
