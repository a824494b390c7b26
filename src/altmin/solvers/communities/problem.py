"""The community detection problem: an undirected graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.driver import CallCounter


@dataclass(frozen=True, eq=False)
class Graph:
    """`adjacency` is symmetric, with an empty diagonal and positive weights of at most 1."""

    adjacency: sp.csr_array
    pool: ThreadExecutor
    rng: np.random.Generator
    call_counter: CallCounter
    """Counts the stored entries that all passes read. Subgraphs share it."""
    start: Array | None = None
    norm: float = 1.0

    @property
    def size(self) -> int:
        return int(self.adjacency.shape[0])

    @property
    def call_count(self) -> int:
        return self.call_counter.count // max(self.adjacency.nnz, 1)

    @cached_property
    def degrees(self) -> Array:
        """The number of neighbours of each node."""
        return np.diff(self.adjacency.indptr)

    @cached_property
    def is_weighted(self) -> bool:
        return bool(self.adjacency.nnz and np.ptp(self.adjacency.data) > 0)

    @cached_property
    def components(self) -> Array:
        """Each node's connected component, numbered from the largest."""
        from scipy.sparse.csgraph import connected_components

        # On a symmetric matrix the strong components are the same, and need no transpose.
        return relabel_by_size(connected_components(self.adjacency, connection="strong")[1])

    def find_cohesive_components(self) -> Array:
        """Return a mask of the components that are triangles or have more edges than nodes.

        The others are trees and unicyclic components, which any sparse random graph contains.
        """
        sizes = np.bincount(self.components)
        edges = np.bincount(self.components, self.degrees) / 2
        return (edges > sizes) | ((edges == 3) & (sizes == 3))

    def compute_modularity(self, labels: Array) -> float:
        """Return the fraction of weight inside groups, minus its expectation given the degrees."""
        volumes = np.bincount(labels, self.adjacency.sum(axis=1))
        return float(1 - self.compute_cut_fraction(labels) - np.sum((volumes / volumes.sum()) ** 2))

    def compute_cut_fraction(self, labels: Array) -> float:
        """Return the fraction of the edge weight that lies between groups."""
        A = self.adjacency
        labels_int32 = labels.astype(np.int32)
        is_cut = np.repeat(labels_int32, self.degrees) != labels_int32.take(A.indices)
        return float((A.data * is_cut).sum(dtype=float) / A.data.sum(dtype=float))

    def extract_subgraph(self, nodes: Array) -> "Graph":
        """Return the subgraph induced by `nodes`, which must be in ascending order."""
        if len(nodes) == self.size:
            return self
        rows = self.adjacency[nodes]
        if 50 * len(nodes) > self.size:
            return Graph(rows[:, nodes], self.pool, self.rng, self.call_counter)
        # Column indexing is O(size), so a small subgraph uses binary search instead.
        columns = np.searchsorted(nodes, rows.indices).clip(max=len(nodes) - 1)
        weights = rows.data * (nodes[columns] == rows.indices)
        submatrix = sp.csr_array((weights, columns, rows.indptr), shape=(len(nodes),) * 2)
        submatrix.eliminate_zeros()
        return Graph(submatrix, self.pool, self.rng, self.call_counter)


def relabel_by_size(labels: Array) -> Array:
    """Renumber groups from 0 by descending size, breaking ties by their first node."""
    sizes = np.bincount(labels)
    first_nodes = np.full(len(sizes), len(labels))
    np.minimum.at(first_nodes, labels, np.arange(len(labels)))
    return np.argsort(np.lexsort((first_nodes, -sizes)))[labels]


def compute_mislabelled_fraction(labels: Array, truth: Array) -> float:
    """Return the fraction of mislabelled nodes under the best matching of groups."""
    from scipy.optimize import linear_sum_assignment

    confusion = np.zeros((labels.max() + 1, truth.max() + 1))
    np.add.at(confusion, (labels, truth), 1)
    return float(1 - confusion[linear_sum_assignment(confusion, maximize=True)].sum() / len(labels))


def group_indices(labels: Array) -> list[Array]:
    """Return the ascending indices of the nodes that have each label."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
