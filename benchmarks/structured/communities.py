"""Families for `communities`. The error is the fraction of nodes in the wrong group."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.spatial import KDTree

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def compute_mislabeled_fraction(estimate, truth):
    """Return the fraction of wrong labels under the best one-to-one matching of groups."""
    confusion = np.zeros((estimate.max() + 1, truth.max() + 1))
    np.add.at(confusion, (estimate, truth), 1)
    return 1 - confusion[linear_sum_assignment(confusion, maximize=True)].sum() / len(truth)


def draw_labels(rng):
    return rng.integers(0, gen.draw_size(rng, 2, 4), gen.draw_size(rng, 120, 200))


def draw_graph(rng, labels, mean_degree, contrast, activity=1.0):
    """Draw a degree-corrected block model. `contrast` is the ratio of edge rates in and across."""
    rates = np.where(labels[:, None] == labels, contrast, 1.0) * np.outer(activity, activity)
    return np.triu(rng.random(rates.shape) < rates * mean_degree / rates.sum(axis=1).mean(), 1)


def build_problem(labels, edges):
    solve = bind_solver(altmin.communities, csr_array(edges | edges.T, dtype=float))
    return Problem(solve, labels, compute_mislabeled_fraction, error_resolution=1 / len(labels))


@register_family
def make_power_law_degrees(rng):
    """A social network with hubs and many nodes of low degree."""
    labels = draw_labels(rng)
    activity = 1 + rng.pareto(rng.uniform(1.5, 2.5), len(labels))
    return build_problem(labels, draw_graph(rng, labels, 12, rng.uniform(8, 20), activity))


@register_family
def make_nearest_neighbors(rng):
    """The nearest-neighbour graph of well-separated clusters in three dimensions."""
    labels = draw_labels(rng)
    centers = rng.uniform(4.5, 6) * np.vstack([np.zeros(3), np.eye(3)])
    points = rng.normal(centers[labels])
    _, neighbors = KDTree(points).query(points, gen.draw_size(rng, 8, 14))
    edges = np.zeros((len(labels), len(labels)), bool)
    np.put_along_axis(edges, neighbors[:, 1:], True, axis=1)
    return build_problem(labels, edges)


@register_family
def make_coauthor_cliques(rng):
    """Each paper links all of its 2 to 5 authors, who are mostly from one field."""
    labels = draw_labels(rng)
    edges = np.zeros((len(labels), len(labels)), bool)
    for field in rng.choice(labels, int(rng.uniform(1, 2) * len(labels))):
        weights = np.where(labels == field, 25.0, 1.0)
        authors = rng.choice(len(labels), gen.draw_size(rng, 2, 5), p=weights / weights.sum())
        edges[np.ix_(authors, authors)] = True
    return build_problem(labels, np.triu(edges, 1))


@register_family
def make_unequal_groups(rng):
    """One dominant group beside three small ones."""
    labels = np.repeat(np.arange(4), [gen.draw_size(rng, 80, 130), *rng.integers(8, 25, 3)])
    return build_problem(labels, draw_graph(rng, labels, rng.uniform(15, 30), rng.uniform(15, 30)))


@register_family
def make_sparse_contacts(rng):
    """Few observed contacts for each node, on either side of the detection threshold."""
    labels = draw_labels(rng)
    return build_problem(labels, draw_graph(rng, labels, rng.uniform(3, 7), rng.uniform(3, 10)))


@register_family
def make_nested_groups(rng):
    """Groups that each have two weak subgroups. The truth is the coarse partition."""
    labels = draw_labels(rng)
    subgroups = 2 * labels + rng.integers(0, 2, len(labels))
    edges = draw_graph(rng, labels, 10, 20) | draw_graph(rng, subgroups, rng.uniform(1, 4), 50)
    return build_problem(labels, edges)


@register_family
def make_small_worlds(rng):
    """Each group is a ring lattice, with a few random edges among all nodes."""
    labels = np.sort(draw_labels(rng))
    edges = draw_graph(rng, labels, 2, 6)
    for group in np.unique(labels):
        nodes = np.flatnonzero(labels == group)
        for offset in range(1, 5):
            edges[nodes, np.roll(nodes, offset)] = True
    return build_problem(labels, edges)


@register_family
def make_triadic_closure(rng):
    """A block model in which some friends of friends also become friends."""
    labels = draw_labels(rng)
    edges = draw_graph(rng, labels, 7, rng.uniform(12, 25))
    neighbors = (edges | edges.T).astype(int)
    is_closed = rng.random(edges.shape) < rng.uniform(0.05, 0.2) * (neighbors @ neighbors)
    return build_problem(labels, edges | np.triu(is_closed, 1))


@register_family
def make_mixed_membership(rng):
    """A tenth to a third of the nodes also take part in a second group."""
    labels = draw_labels(rng)
    is_mixed = rng.random(len(labels)) < rng.uniform(0.1, 0.33)
    second_labels = np.where(is_mixed, rng.permutation(labels), labels)
    edges = draw_graph(rng, labels, 9, 20) | draw_graph(rng, second_labels, 6, 20)
    return build_problem(labels, edges)
