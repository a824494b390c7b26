"""Tests of the block model's assumptions, and the errors that their failure causes."""

import math
from collections import deque

import numpy as np
import scipy.sparse as sp

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.driver import CallCounter
from altmin.solvers.communities.block_model import iterate_partitions
from altmin.solvers.communities.problem import Graph, compute_mislabelled_fraction

# The model fits the edges between three groups exactly, so the test needs four.
MIN_TESTED_GROUPS = 4
# The edge counts between groups must have this multiple of the Poisson variance.
MIN_DISPERSION = 3.0
# The refit omits this fraction of the edges.
OMITTED_EDGE_FRACTION = 0.25
# Omitting those edges relabels up to about this fraction of the nodes of a clear block model.
MAX_STABLE_FRACTION = 0.1
# A refit's group confuses the groups that each supply this fraction of its nodes.
MIN_CONFUSED_FRACTION = 0.15
# The dispersion of the nodes' outgoing edges must be this many standard errors above 1. The
# level is low, because a false alarm divides the log-odds by a number close to 1.
MIN_DISPERSION_Z_SCORE = 1.0


def temper_confidence(graph: Graph, labels: Array, confidence: Array) -> Array:
    """Divide the log-odds of `confidence` by the overdispersion of each node's outgoing edges.

    Under the model, the number of a node's edges that leave its group is binomial. Cliques and
    mixed membership raise its variance, and each edge is then less evidence (quasi-likelihood).
    """
    degrees = graph.degrees
    rows = np.repeat(np.arange(graph.size), degrees)
    cut_counts = np.bincount(
        rows[labels[rows] != labels[graph.adjacency.indices]], None, graph.size
    )
    rates = (np.bincount(labels, cut_counts) / np.bincount(labels, degrees).clip(1))[labels]
    variances = degrees * rates * (1 - rates)
    if not (is_tested := variances > 0).any():
        return confidence
    dispersion = float(
        np.mean((cut_counts - degrees * rates)[is_tested] ** 2 / variances[is_tested])
    )
    if (dispersion - 1) * math.sqrt(is_tested.sum() / 2) < MIN_DISPERSION_Z_SCORE:
        return confidence
    odds_against = ((1 - confidence).clip(0) / confidence.clip(0.5)) ** (1 / dispersion)
    return np.minimum(confidence, 1 / (1 + odds_against))


def estimate_instability(graph: Graph, labels: Array, count: int | None) -> float:
    """Return the fraction of nodes that a refit to most of the edges labels differently.

    A spatial graph has many partitions of about equal likelihood, and the posterior is confident
    in each. Groups that the refit confuses may be one group, which counts as relabelling too.
    Return 0 without a refit if the edges between groups follow the model, and also if the
    fraction is at most `MAX_STABLE_FRACTION`.
    """
    if labels.max() + 1 < MIN_TESTED_GROUPS or _measure_dispersion(graph, labels) < MIN_DISPERSION:
        return 0.0
    upper = sp.triu(graph.adjacency, format="csr")
    upper.data *= graph.rng.random(upper.nnz) >= OMITTED_EDGE_FRACTION
    upper.eliminate_zeros()
    subgraph = Graph(sp.csr_array(upper + upper.T), ThreadExecutor(1), graph.rng, CallCounter())
    partition = deque(iterate_partitions(subgraph, count), maxlen=1).pop().estimate
    refit_labels = partition.assign_labels()[0]
    is_labelled = (refit_labels >= 0) & (subgraph.degrees > 0)
    if not is_labelled.any():
        return 0.0
    refit_labels = np.unique(refit_labels[is_labelled], return_inverse=True)[1]
    labels = labels[is_labelled]
    fraction = compute_mislabelled_fraction(refit_labels, labels)
    if fraction <= MAX_STABLE_FRACTION:
        return 0.0
    confusion = sp.csr_array((1 / np.bincount(refit_labels)[refit_labels], (refit_labels, labels)))
    is_confused = confusion >= MIN_CONFUSED_FRACTION
    merged_groups = sp.csgraph.connected_components(is_confused.T @ is_confused)[1]
    return max(fraction, compute_mislabelled_fraction(merged_groups[labels], labels))


def _measure_dispersion(graph: Graph, labels: Array) -> float:
    """Return Pearson's chi-square per pair of groups, for the counts of edges between groups.

    Under the model, a count is proportional to the product of the two groups' outgoing edges.
    """
    group_count = int(labels.max()) + 1
    first = np.repeat(labels, graph.degrees)
    second = labels[graph.adjacency.indices]
    is_cut = first != second
    if not is_cut.any():
        return 0.0
    first = first[is_cut]
    keys, counts = np.unique(first * group_count + second[is_cut], return_counts=True)
    outgoing = np.bincount(first, minlength=group_count).astype(float)
    scale = len(first) / (len(first) ** 2 - outgoing @ outgoing)
    expected = scale * outgoing[keys // group_count] * outgoing[keys % group_count]
    chi_square = (counts**2 / expected).sum() - len(first)
    return float(chi_square / (group_count * (group_count - 1)))
