"""Belief propagation on a degree-corrected stochastic block model, with learned affinities.

The expected number of edges between nodes i and j in groups s and t is ``d[i] * d[j] * affinity[s,
t] / sum(d)`` (Karrer and Newman, 2011). Each sweep re-estimates `affinity` from the expected edge
counts, and updates the messages (Decelle, Krzakala, Moore and Zdeborová, 2011)::

    factor[j → i] = affinity @ normalize(marginal[j] / factor[i → j])
    marginal[i] ∝ prior * exp(−d[i] * field) * Π_j factor[j → i]

`field` accounts for the non-edges. Weights are binned into quantile classes, whose frequencies
inside and across groups are also learned, so the result does not depend on the weights' unit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import scipy.sparse as sp

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, iter_slices
from altmin.solvers.communities.problem import Graph

# Limits on the sweeps from one initial labelling, and on the quantile bins of the weights.
MAX_SWEEPS = 100
MAX_WEIGHT_CLASSES = 16
# Messages are updated in chunks of this size, which fit in the cache.
CHUNK_MESSAGES = 1 << 16
# The relative log-likelihood gain that per-group affinities must add. Real graphs do not follow the
# model exactly, so on a large graph every added parameter is statistically significant.
MIN_RELATIVE_GAIN = 0.01


@dataclass(frozen=True, eq=False)
class GroupPosterior:
    """The posterior over the nodes' groups after one sweep."""

    marginals: Array
    """The probability of each group (row) for each node (column)."""
    gain: float
    """The log of the likelihood ratio against a single group, from the Bethe free energy."""
    penalty: float
    """The BIC penalty on `gain` for the model's parameters (Schwarz, 1978)."""
    change: float
    """The mean total variation distance from the previous sweep's marginals."""


class BeliefPropagation:
    """A graph's edge list and incidence matrix, in the layout that the sweeps use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph = _complete_dense_graph(graph)
        A = graph.adjacency
        rows = np.repeat(np.arange(graph.size), graph.degrees)
        upper = np.flatnonzero(rows < A.indices)
        self.endpoints = np.stack([rows[upper], A.indices[upper]])
        self.edge_count = len(upper)
        self.degrees = graph.degrees.astype(np.float32)
        self.classes = _bin_weights(A.data[upper]) if graph.is_weighted else None
        indptr = np.arange(A.nnz + 1, dtype=A.indptr.dtype)
        self.incidence = sp.csc_array(
            (np.ones(A.nnz, np.float32), self.endpoints.ravel().astype(indptr.dtype), indptr),
            shape=(graph.size, A.nnz),
        )

    def iterate_sweeps(self, labels: Array, tol: float) -> Iterator[GroupPosterior]:
        """Yield the posterior after each sweep from `labels`, until `change` is at most `tol`."""
        count = int(labels.max()) + 1
        pool = self.graph.pool if count * self.edge_count > CHUNK_MESSAGES else ThreadExecutor(1)
        marginals = np.full((count, len(labels)), 0.2 / count, np.float32)
        marginals[labels, np.arange(len(labels))] += 0.8
        first, second = labels[self.endpoints]
        pairs: Array = np.bincount(first * count + second, minlength=count**2).reshape(count, count)
        inside: Array = self._sum_by_class(first == second, slice(None))
        # factors[s, end, e] is edge e's likelihood factor for group s at that endpoint.
        factors = np.ones((count, 2, self.edge_count), np.float32)
        field = None
        chunks = [*iter_slices(self.edge_count, max(CHUNK_MESSAGES // count, 2048))]
        change = math.inf
        is_damped = False
        for sweep in range(MAX_SWEEPS):
            affinity, affinity_count = _fit_affinity(pairs + pairs.T)
            update_chunk = partial(
                self._update_messages,
                marginals,
                factors,
                affinity,
                self._compute_class_ratios(inside),
                is_damped,
            )
            previous_inside = inside
            chunk_pairs, chunk_inside, chunk_terms = zip(
                *pool.map(update_chunk, chunks), strict=True
            )
            pairs = reduce(np.add, chunk_pairs)
            inside = reduce(np.add, chunk_inside)
            edge_terms = sum(chunk_terms)
            log_evidence = np.array(pool.map(self._sum_log_factors, [*factors]))
            log_evidence += np.log(marginals.mean(axis=1, keepdims=True))
            previous_marginals = marginals
            marginals, field, node_terms = self._solve_field(
                log_evidence, affinity, field, previous_marginals
            )
            parameter_count = count + affinity_count + len(inside) - 2
            penalty = parameter_count / 2 * math.log(self.edge_count) - math.lgamma(count + 1)
            previous_change = change
            change = float(np.abs(marginals - previous_marginals).sum()) / (2 * len(labels))
            # Parallel updates oscillate on short cycles, so damp once `change` increases.
            is_damped |= sweep > 3 and change > previous_change
            self.graph.call_counter.add(2 * self.edge_count)
            yield GroupPosterior(
                marginals, node_terms - edge_terms + self.edge_count, penalty, change
            )
            # Saturated marginals converge before the affinities, on which `gain` depends.
            if (
                change <= tol
                and np.abs(inside - previous_inside).sum() <= tol / 2 * self.edge_count
            ):
                return

    def _update_messages(
        self,
        marginals: Array,
        factors: Array,
        affinity: Array,
        class_ratios: Array | None,
        is_damped: bool,
        chunk: slice,
    ) -> tuple[Array, Array, float]:
        """Update `factors` in place for the edges in `chunk`.

        Returns the expected edge count for each pair of groups, the expected within-group count for
        each weight class, and the edge terms of the Bethe free energy.
        """
        messages = [marginals.take(end[chunk], axis=1, mode="clip") for end in self.endpoints]
        for end, message in enumerate(messages):
            message /= factors[:, end, chunk]
            message /= message.sum(axis=0)
        self_affinity = affinity.diagonal()[:, None]
        previous_factors = factors[..., chunk].copy() if is_damped else None
        for end, message in enumerate(messages[::-1]):
            factor = np.matmul(affinity, message, out=factors[:, end, chunk])
            if self.classes is not None and class_ratios is not None:
                within, across = class_ratios[:, self.classes[chunk]]
                factor *= across
                factor += self_affinity * (within - across) * message
                np.maximum(factor, 1e-9, out=factor)
        total = np.einsum("se,se->e", messages[0], factors[:, 0, chunk])
        messages[0] /= total
        if previous_factors is not None:
            factors[..., chunk] = np.sqrt(previous_factors * factors[..., chunk])
        if self.classes is None:
            pairs = affinity * (messages[0] @ messages[1].T)
            inside = np.array([pairs.trace()])
        else:
            pairs = affinity * (messages[0] * across @ messages[1].T)
            same_group = self_affinity * within * messages[0] * messages[1]
            np.fill_diagonal(pairs, same_group.sum(axis=1))
            inside = self._sum_by_class(same_group.sum(axis=0), chunk)
        return pairs.astype(float), inside, float(np.log(total).sum(dtype=float))

    def _sum_log_factors(self, factors: Array) -> Array:
        return self.incidence @ np.log(factors).ravel()

    def _solve_field(
        self, log_evidence: Array, affinity: Array, field: Array | None, previous_marginals: Array
    ) -> tuple[Array, Array, float]:
        """Return the marginals, the non-edge field, and the node terms of the free energy.

        Newton's method solves ``field = affinity @ volumes(marginals(field))``. A field from the
        previous sweep would make all nodes oscillate between groups.
        """
        field = affinity @ self._compute_volumes(previous_marginals) if field is None else field
        step = np.zeros(len(field))
        best_norm = math.inf
        for _ in range(30):
            marginals = (
                log_evidence - (field - field.min()).astype(np.float32)[:, None] * self.degrees
            )
            peak = marginals.max(axis=0)
            marginals -= peak
            np.exp(np.maximum(marginals, -30, out=marginals), out=marginals)
            marginals /= (total := marginals.sum(axis=0))
            volumes = self._compute_volumes(marginals)
            shifted_field = field - field.min()
            residual = affinity @ volumes - field
            residual_norm = float(np.linalg.norm(residual))
            if residual_norm * self.degrees.mean() < 0.01:
                break
            if residual_norm < best_norm:
                scaled = marginals * self.degrees
                jacobian = (np.diag(scaled @ self.degrees) - scaled @ scaled.T) / (
                    2 * self.edge_count
                )
                step = np.linalg.lstsq(np.eye(len(field)) + affinity @ jacobian, residual)[0]
                field = field + step
                best_norm = residual_norm
            else:
                field = field - (step := step / 2)
        non_edge_term = self.edge_count * (
            volumes @ affinity @ volumes - 2 * shifted_field @ volumes
        )
        return marginals, field, float((peak + np.log(total)).sum(dtype=float) - non_edge_term)

    def _compute_volumes(self, marginals: Array) -> Array:
        """Return each group's fraction of the total degree."""
        volumes = (marginals @ self.degrees).astype(float) + 1e-6
        return volumes / volumes.sum()

    def _sum_by_class(self, inside: Array, chunk: slice) -> Array:
        if self.classes is None:
            return np.array([inside.sum()])
        return np.bincount(self.classes[chunk], inside, self.classes.max() + 1)

    def _compute_class_ratios(self, inside: Array) -> Array | None:
        """Return each weight class's frequency inside and across groups, relative to overall."""
        if self.classes is None:
            return None
        sizes = np.bincount(self.classes)
        counts = np.maximum([inside, sizes - inside], 0) + sizes / self.edge_count
        return (counts / counts.sum(axis=1, keepdims=True) * self.edge_count / sizes).astype(
            np.float32
        )


def _complete_dense_graph(graph: Graph) -> Graph:
    """If `graph` is dense and nearly regular, add its non-edges as the lowest weight class.

    Edges are Bernoulli variables, whose variance in a dense graph is below that of the model's
    Poisson counts.
    """
    degrees = graph.degrees
    if not graph.size / 4 < degrees.mean() < graph.size - 1 or degrees.std() > degrees.mean() / 4:
        return graph
    full = np.maximum(graph.adjacency.toarray(), graph.adjacency.data.min() / 2)
    np.fill_diagonal(full, 0)
    return replace(graph, adjacency=sp.csr_array(full))


def _bin_weights(weights: Array) -> Array:
    """Return each weight's quantile class. Equal weights are in the same class."""
    count = int(np.clip(len(weights) ** (1 / 3) / 1.5, 2, MAX_WEIGHT_CLASSES))
    _, inverse, repeats = np.unique(weights, return_inverse=True, return_counts=True)
    mid_quantiles = (np.cumsum(repeats) - repeats / 2) / len(weights)
    return np.unique((mid_quantiles * count).astype(int), return_inverse=True)[1][inverse]


def _fit_affinity(pairs: Array) -> tuple[Array, int]:
    """Fit the affinities to the endpoint counts `pairs`; return them and their parameter count.

    The tied model has one affinity inside groups and one across. The untied model gives each group
    its own fraction of outgoing edges, and is selected if its log-likelihood is sufficiently
    higher.
    """
    count = len(pairs)
    volumes = pairs.sum(axis=1) + 1e-6
    expected = np.outer(volumes, volumes) / volumes.sum()
    inside = pairs.trace() + 1
    expected_inside = expected.trace() + 1
    tied = np.full(pairs.shape, (pairs.sum() + 2 - inside) / (pairs.sum() + 2 - expected_inside))
    np.fill_diagonal(tied, inside / expected_inside)
    leaving = pairs.sum(axis=1) - pairs.diagonal() + 1e-6
    propensities = volumes / np.sqrt(volumes.sum())
    for _ in range(8):
        propensities = np.sqrt(propensities * leaving / (propensities.sum() - propensities))
    fitted = np.outer(propensities, propensities)
    np.fill_diagonal(fitted, pairs.diagonal())
    untied = (fitted + tied / count) / (expected + 1 / count)
    gains = [
        (pairs * np.log(candidate) - expected * (candidate - 1)).sum() / 2
        for candidate in (tied, untied)
    ]
    is_heterogeneous = gains[1] - gains[0] > count + MIN_RELATIVE_GAIN * gains[0]
    chosen = untied if is_heterogeneous else tied
    # Enforce assortativity: affinity ≥ 1 inside groups, and ≤ 1 across.
    affinity = np.minimum(chosen, 1, dtype=np.float32)
    np.fill_diagonal(affinity, np.maximum(chosen.diagonal(), 1))
    return affinity, count if is_heterogeneous else 1
