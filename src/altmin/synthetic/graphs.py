"""Planted block models, and planted comparisons."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, Seed
from altmin.core.errors import InputError
from altmin.core.validation import check_count


class PlantedGraph(NamedTuple):
    adjacency: sp.csr_array
    truth: Array


class PlantedComparisons(NamedTuple):
    winners: Array
    losers: Array
    truth: Array


def block_model(
    sizes: Sequence[int], inside: float, across: float, *, rng: Seed = 0
) -> PlantedGraph:
    """Generate a stochastic block model, in time and memory proportional to its edge count.

    Parameters
    ----------
    sizes
        The number of nodes in each group.
    inside, across
        The probability of an edge within a group, and between groups.
    rng
        A seed or a generator.

    Returns
    -------
    PlantedGraph
        The symmetric adjacency matrix, with the nodes shuffled, and each node's group.
    """
    if np.ndim(sizes) != 1 or not len(sizes):
        raise InputError(f"sizes must list the size of each group, as in [50, 50], not {sizes!r}.")
    for size in sizes:
        check_count("Each size", size)
    if not (0 <= inside <= 1 and 0 <= across <= 1):
        raise InputError(f"inside and across are probabilities, not {inside} and {across}.")
    rng = np.random.default_rng(rng)
    node_count = int(sum(sizes))

    def draw_edges(height: int, width: int, probability: float) -> Array:
        pair_count = height * width
        indices = rng.choice(
            pair_count, rng.binomial(pair_count, probability), replace=False, shuffle=False
        )
        return np.array(np.divmod(indices, max(width, 1)))

    edges = []
    offset = 0
    for size in map(int, sizes):
        within = draw_edges(size, size, inside)
        edges.append(within[:, within[0] < within[1]] + offset)
        edges.append(draw_edges(size, offset, across) + np.array([[offset], [0]]))
        offset += size
    permutation = rng.permutation(node_count).astype(np.int32)
    endpoints = permutation[np.hstack(edges)]
    one_way = sp.csr_array(
        (np.ones(endpoints.shape[1]), tuple(endpoints)), shape=(node_count, node_count)
    )
    return PlantedGraph(
        one_way + one_way.T, np.repeat(np.arange(len(sizes)), sizes)[np.argsort(permutation)]
    )


def comparisons(
    items: int, count: int, *, spread: float = 1.0, rng: Seed = 0
) -> PlantedComparisons:
    """Generate Bradley-Terry comparisons of uniformly random pairs.

    Parameters
    ----------
    items, count
        The numbers of items and of comparisons.
    spread
        The standard deviation of the normally distributed scores.
    rng
        A seed or a generator.

    Returns
    -------
    PlantedComparisons
        The winner and the loser of each comparison, and the centred scores.
    """
    check_count("items", items)
    check_count("count", count)
    if items < 2 or not spread >= 0:
        raise InputError("Comparisons need two items or more, and a spread of 0 or more.")
    rng = np.random.default_rng(rng)
    scores = rng.normal(0, spread, items)
    first = rng.integers(items, size=count)
    second = (first + rng.integers(1, items, count)) % items
    first_wins = scores[first] - scores[second] > rng.logistic(size=count)
    winners, losers = np.where(first_wins, [first, second], [second, first])
    return PlantedComparisons(winners, losers, scores - scores.mean())
