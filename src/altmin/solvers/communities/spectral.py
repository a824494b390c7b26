"""Spectral estimates of the group count and the labels of a connected graph.

The Bethe Hessian (Saade, Krzakala and Zdeborová, 2014) has one negative eigenvalue for each
detectable group. Scaled to a unit diagonal it is ``I − M``, which has the same inertia and a
spectral range that does not grow with the largest degree. The group count is therefore the number
of eigenvalues of M above 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.solvers.communities.problem import Graph, group_indices

# Graphs up to this size use a dense eigensolver.
MAX_DENSE_NODES = 300
# Eigenpairs kept beyond the requested count, to initialise larger counts.
EXTRA_EIGENPAIRS = 8
# The upper bound on an edge's coupling t, which keeps ``t / (1 − t²)`` finite.
MAX_COUPLING = 0.9
# The Lanczos basis's loss of orthogonality after reorthogonalisation, and the value that triggers
# it.
INITIAL_DRIFT = 1e-7
MAX_DRIFT = 3e-3


@dataclass(frozen=True, eq=False)
class BetheSpectrum:
    values: Array
    """Descending eigenvalues, relative to the edge of the noise bulk."""
    vectors: Array
    """One eigenvector per row."""

    @property
    def count(self) -> int:
        return max(int((self.values > 1).sum()), 1)


def compute_spectrum(graph: Graph, count: int | None, max_count: int) -> BetheSpectrum:
    """Return the leading `count` eigenpairs, or those above 1 up to `max_count`, plus extras."""
    w = graph.adjacency.data
    if not graph.is_weighted:
        return _compute_eigenpairs(graph, np.ones_like(w), count, max_count)
    # Each extreme weight would add an eigenvalue, and noisy weights would mask the groups, so
    # compare clipped weights with unit weights.
    cap = np.quantile(w, 0.98, method="higher")
    spectra = [
        _compute_eigenpairs(graph, weights, count, max_count)
        for weights in (w.clip(max=cap) / cap, w**0)
    ]
    return max(
        spectra, key=lambda spectrum: (spectrum.count, spectrum.values[1 : count or 2].sum())
    )


def _compute_eigenpairs(
    graph: Graph, weights: Array, count: int | None, max_count: int
) -> BetheSpectrum:
    M, bulk_edge = _build_normalized_hessian(graph, weights)
    if graph.size <= max(MAX_DENSE_NODES, 4 * (count or 0)):
        first = max(graph.size - (count or max_count) - EXTRA_EIGENPAIRS, 0)
        values, vectors = scipy.linalg.eigh(M.toarray(), driver="evd")
        return BetheSpectrum(values[first:][::-1] / bulk_edge, vectors.T[first:][::-1])
    M.data /= bulk_edge
    return _run_lanczos(graph, M, count, max_count)


def _build_normalized_hessian(graph: Graph, w: Array) -> tuple[sp.csr_array, float]:
    """Return M for the weights `w`, and the edge of its spectrum in a graph without groups."""
    A = graph.adjacency
    ones = np.ones(graph.size, np.float32)

    def build_matrix(values: Array) -> sp.csr_array:
        return sp.csr_array((values, A.indices, A.indptr), shape=A.shape)

    power = (build_matrix(w * w) @ ones).astype(float)
    strength = (build_matrix(w) @ ones).astype(float)
    # The factor by which noise variance grows per step of a non-backtracking walk.
    branching_factor = (power @ power - np.square(w * w).sum(dtype=float)) / power.sum()
    t = np.minimum(w / math.sqrt(max(branching_factor, 1e-12)), MAX_COUPLING)
    coupling = t / (1 - t * t)
    scale = (1 + build_matrix(t * coupling) @ ones) ** -0.5
    coupling *= np.repeat(scale, graph.degrees) * scale[A.indices]
    # In a dense graph the degrees explain a fraction of each weight, which is not noise.
    explained = strength @ (build_matrix(w) @ strength) / strength.sum() / power.sum()
    bulk_edge = math.sqrt(max(1 - explained, 1e-4)) * (1 + 2 * graph.size ** (-2 / 3))
    return build_matrix(coupling), min(bulk_edge, 1.0)


def _run_lanczos(graph: Graph, M: sp.csr_array, count: int | None, max_count: int) -> BetheSpectrum:
    """Run Lanczos with periodic reorthogonalisation until the count above 1 is stable.

    A library solver would spend most of its time resolving the bulk edge. That is unnecessary,
    because a Ritz value above 1 implies an eigenvalue above 1.
    """
    # An eigenvalue near the bulk edge needs O(log n) steps to emerge from a random start.
    min_steps = max(60, int(6 * math.log(graph.size)))
    max_steps = min(graph.size, 2 * min_steps + 8 * (count or max_count))
    basis = np.empty((max_steps, graph.size), np.float32)
    diagonal = np.zeros(max_steps)
    off_diagonal = np.zeros(max_steps)
    vector = graph.rng.standard_normal(graph.size, np.float32)
    count_history = [0, 0]
    drift = INITIAL_DRIFT
    is_second_pass = False
    # COO is faster for short rows of uneven length, where CSR mispredicts branches.
    product = M.tocoo(copy=False) if M.nnz < 8 * graph.size else M
    for steps in range(1, max_steps + 1):
        last = steps - 1
        active_basis = basis[:steps]
        active_basis[last] = vector / np.linalg.norm(vector)
        vector = product @ active_basis[last]
        diagonal[last] = vector @ active_basis[last]
        vector -= (active_basis[-2:] @ vector) @ active_basis[-2:]
        off_diagonal[last] = np.linalg.norm(vector)
        width = np.abs(diagonal).max() + abs(diagonal[last]) + 2 * off_diagonal.max()
        drift *= width / (off_diagonal[last] + 1e-12)
        if drift > MAX_DRIFT:
            # The recurrence has three terms, so reorthogonalise two consecutive vectors.
            vector -= (active_basis @ vector) @ active_basis
            off_diagonal[last] = np.linalg.norm(vector)
            drift = INITIAL_DRIFT if is_second_pass else drift
            is_second_pass = not is_second_pass
        if off_diagonal[last] < 1e-4:
            # The Krylov space is invariant. Restart to find repeated eigenvalues.
            vector = graph.rng.standard_normal(graph.size, np.float32)
            for _ in range(2):
                vector -= (active_basis @ vector) @ active_basis
        if steps % 10 and steps < max_steps:
            continue
        values, rotation = scipy.linalg.eigh_tridiagonal(diagonal[:steps], off_diagonal[:last])
        count_history.append(int((values > 1).sum()))
        target_count = count or max(min(count_history[-1], max_count), 1)
        error = off_diagonal[last] * np.abs(rotation[-1, -target_count:]).max()
        is_stable = (
            count_history[-1] == count_history[-3]
            or count_history[-1] > (count or max_count) + EXTRA_EIGENPAIRS
        )
        if steps >= min_steps + target_count and is_stable and error < 0.02:
            break
    graph.call_counter.add(steps * M.nnz)
    selected = slice(None, -target_count - EXTRA_EIGENPAIRS - 1, -1)
    return BetheSpectrum(values[selected], rotation.T[selected].astype(np.float32) @ active_basis)


def cluster_eigenvectors(vectors: Array) -> Array:
    """Return ``len(vectors)`` non-empty groups, by spherical k-means on the nodes' embeddings.

    Pivoted QR (Damle, Minden and Ying, 2019) gives the initial centres, so no restarts are needed.
    """
    count = len(vectors)
    pivots = scipy.linalg.qr(vectors, mode="r", pivoting=True)[1][:count]
    U, _, Vt = np.linalg.svd(vectors[:, pivots])
    centres = (U @ Vt).T
    directions = (vectors / (np.linalg.norm(vectors, axis=0) + 1e-30)).T.copy()
    nodes = np.arange(len(directions) + 1)
    labels = np.zeros(len(directions), int)
    for _ in range(10):
        previous_labels = labels
        labels = (directions @ centres.T).argmax(axis=1)
        if np.mean(labels != previous_labels) < 0.01:
            break
        ones = np.ones(len(labels), directions.dtype)
        centres = sp.csc_array((ones, labels, nodes), shape=vectors.shape) @ directions
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-30
    if not np.bincount(labels, minlength=count).all():
        labels[pivots] = np.arange(count)
    return labels


def bisect_groups(graph: Graph, labels: Array, count: int) -> Array:
    """Bisect the group with the largest second eigenvalue until `labels` has `count` groups.

    A relatively small or sparse group appears only in the spectrum of a subgraph.
    """

    def propose_bisection(nodes: Array) -> tuple[float, Array, Array]:
        subgraph = graph.extract_subgraph(nodes)
        if len(nodes) < 3 or not subgraph.adjacency.nnz:
            return -1 / (len(nodes) - 1 + 1e-9), nodes, np.arange(len(nodes)) == 0
        spectrum = compute_spectrum(subgraph, 2, 0)
        return max(spectrum.values[1], 0), nodes, cluster_eigenvectors(spectrum.vectors[:2]) == 1

    labels, groups = labels.copy(), [propose_bisection(nodes) for nodes in group_indices(labels)]
    while len(groups) < count:
        _, nodes, second = groups.pop(int(np.argmax([group[0] for group in groups])))
        labels[nodes[second]] = len(groups) + 1
        groups += [propose_bisection(nodes[second]), propose_bisection(nodes[~second])]
    return labels


def second_eigenvector(graph: Graph, count: int | None = None) -> Iterator[State[Array, None]]:
    """Two groups, by the signs of the adjacency matrix's second eigenvector (Vershynin, 2018)."""
    from scipy.sparse.linalg import eigsh

    if count not in (None, 2):
        raise InputError(f"The method 'spectral' finds two groups, not count={count}.")
    A = graph.adjacency.astype(float)
    if graph.size <= MAX_DENSE_NODES:
        values, vectors = np.linalg.eigh(A.toarray())
    else:
        values, vectors = eigsh(A, 2, which="LA", v0=graph.rng.random(graph.size), tol=1e-8)
    second = vectors[:, -2]
    yield State((second > 0).astype(int), (A @ second - values[-2] * second) / values[-1])
