"""The default method: spectral initialisation, belief propagation and recursive splitting.

For each connected component, the Bethe Hessian gives a group count and initial labels. Belief
propagation refines them, and nearby counts are compared by ``gain − penalty`` (see
`GroupPosterior`). Each group with high confidence is then split again. The recursion finds groups
that denser ones mask in the spectrum, and bounds the cost when there are many groups.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.solvers.communities.belief_propagation import BeliefPropagation, GroupPosterior
from altmin.solvers.communities.problem import Graph, group_indices
from altmin.solvers.communities.spectral import (
    BetheSpectrum,
    bisect_groups,
    cluster_eigenvectors,
    compute_spectrum,
)

# The value of `GroupPosterior.change` at which belief propagation has converged.
DEFAULT_TOL = 8e-3
# Limits on the groups of one split, and on its stored entries times groups.
MAX_GROUPS_PER_SPLIT = 32
MAX_SPLIT_MESSAGES = 300_000_000
# Counts above the spectral estimate are tried if edges times groups is at most this.
MAX_SEARCH_MESSAGES = 100_000
# The sweep limit for each alternative count.
TRIAL_SWEEPS = 40
# A log-likelihood ratio that graphs without groups rarely reach.
SIGNIFICANT_GAIN = 2.0
# A group is split again if the mean posterior probability of its members exceeds this.
MIN_RECURSION_CONFIDENCE = 0.9
# Smaller groups are not split unless the count is given.
MIN_SPLIT_NODES = 6


class Split(NamedTuple):
    """A partition of `nodes`: one group if `posterior` is None. `labels` overrides the argmax."""

    nodes: Array
    posterior: GroupPosterior | None = None
    labels: Array | None = None

    def assign_labels(self) -> tuple[Array, Array]:
        """Return each node's label and its posterior probability."""
        if self.posterior is None:
            return np.zeros(len(self.nodes), int), np.ones(len(self.nodes), np.float32)
        marginals = self.posterior.marginals
        labels = marginals.argmax(axis=0) if self.labels is None else self.labels
        return labels, marginals[labels, np.arange(len(labels))]


@dataclass(frozen=True, eq=False)
class Partition:
    """A sequence of splits, each of which may subdivide a group of an earlier one."""

    size: int
    splits: tuple[Split, ...] = ()
    eigenvalues: Array = field(default_factory=lambda: np.zeros(0))
    """The largest component's eigenvalues, relative to the edge of the noise bulk."""

    def assign_labels(self) -> tuple[Array, Array]:
        """Return each node's label (-1 if no split contains it) and its posterior probability."""
        labels = np.full(self.size, -1)
        confidence = np.ones(self.size)
        label_offset = 0
        for split in self.splits:
            local_labels, local_confidence = split.assign_labels()
            labels[split.nodes] = local_labels + label_offset
            confidence[split.nodes] *= local_confidence
            label_offset += int(local_labels.max()) + 1
        return labels, confidence


def iterate_partitions(
    graph: Graph, count: int | None = None, *, tol: float = DEFAULT_TOL
) -> Iterator[State[Partition, None]]:
    """Yield successive partitions. The residual is `GroupPosterior.change`."""
    splits: list[Split] = []
    eigenvalues = np.zeros(0)
    change = 0.0
    queue = deque(_plan_components(graph, count))

    def build_state(residual: float, *latest: Split) -> State[Partition, None]:
        partition = Partition(graph.size, (*splits, *latest), eigenvalues)
        # The driver would stop at a residual of zero.
        return State(partition, max(residual, 1e-9), stoppable=False, is_best=True)

    component_count = len(queue)
    for index in itertools.count():
        if not queue:
            break
        nodes, group_count = queue.popleft()
        divisible = group_count > 1 if group_count else len(nodes) >= MIN_SPLIT_NODES
        if not divisible or not (subgraph := graph.extract_subgraph(nodes)).adjacency.nnz:
            splits.append(Split(nodes))
            continue
        is_major = 20 * len(nodes) >= graph.size
        is_truncated = False
        max_count = int(
            np.clip(MAX_SPLIT_MESSAGES // subgraph.adjacency.nnz, 4, MAX_GROUPS_PER_SPLIT)
        )
        if graph.start is not None:
            candidate_splits = _fit_given_count(subgraph, nodes, iter([graph.start[nodes]]), tol)
        else:
            spectrum = compute_spectrum(subgraph, group_count, max_count)
            eigenvalues = eigenvalues if index else spectrum.values
            is_truncated = spectrum.count > max_count
            if group_count:
                candidate_splits = _fit_given_count(
                    subgraph, nodes, _iter_initial_labels(subgraph, spectrum, group_count), tol
                )
            else:
                candidate_splits = _select_count(
                    subgraph, nodes, spectrum, max_count, tol, is_major and index < component_count
                )
        for split in candidate_splits:
            if is_major and split.posterior:
                yield build_state(split.posterior.change, split)
        splits.append(split)
        if split.posterior and is_major and index < component_count:
            change = max(change, split.posterior.change)
        if split.posterior and not group_count:
            labels, local_confidence = split.assign_labels()
            queue += [
                (nodes[group], None)
                for group in group_indices(labels)
                if 0 < len(group) < len(nodes)
                and (is_truncated or local_confidence[group].mean() > MIN_RECURSION_CONFIDENCE)
            ]
    yield build_state(change)


def build_partition(graph: Graph, labels: Array, tol: float = DEFAULT_TOL) -> Partition:
    """Wrap a reference method's `labels`, with confidences from belief propagation."""
    nodes = np.arange(graph.size)
    labels = np.unique(labels, return_inverse=True)[1]
    if not labels.any():
        return Partition(graph.size, (Split(nodes),))
    posterior = _get_last_posterior(BeliefPropagation(graph).iterate_sweeps(labels, tol))
    return Partition(graph.size, (Split(nodes, posterior, labels),))


def _plan_components(graph: Graph, count: int | None) -> list[tuple[Array, int | None]]:
    """Return the node sets to split, each with its group count. Fragments are omitted."""
    if graph.start is not None:
        return [(np.flatnonzero(graph.degrees), int(graph.start.max()) + 1)]
    sizes = np.bincount(graph.components)
    is_large = graph.find_cohesive_components() | (3 * sizes >= sizes[0])
    if count is None:
        is_selected = (sizes > 1) & is_large
    else:
        is_selected = (sizes > 1) & is_large & (10 * count * sizes >= sizes[0])
        is_selected[: np.searchsorted(sizes.cumsum(), count) + 1] = True
        is_selected[count:] = False
    inside = np.flatnonzero(is_selected[graph.components])
    ranks = (np.cumsum(is_selected) - 1)[graph.components[inside]]
    node_sets = [inside[group] for group in group_indices(ranks)]
    if count is None or len(node_sets) == 1:
        return [(nodes, count) for nodes in node_sets]
    # Each component gets one group, and the largest eigenvalues get the remaining groups.
    extra_count = count - len(node_sets)
    values = [
        compute_spectrum(graph.extract_subgraph(nodes), extra_count + 1, 0).values[1:]
        for nodes in node_sets
        if extra_count
    ]
    component_indices = np.repeat(np.arange(len(values)), [*map(len, values)]).astype(int)
    chosen = component_indices[np.argsort(-np.concatenate([[], *values]))[:extra_count]]
    return [
        *zip(node_sets, (1 + np.bincount(chosen, minlength=len(node_sets))).tolist(), strict=True)
    ]


def _select_count(
    subgraph: Graph,
    nodes: Array,
    spectrum: BetheSpectrum,
    max_count: int,
    tol: float,
    is_exhaustive: bool,
) -> Iterator[Split]:
    """Yield candidate splits while selecting the group count. The last is the selected one."""
    initial_count = min(spectrum.count, max_count)
    best = Split(nodes)
    score = 0.0
    if initial_count == 1 and not is_exhaustive:
        yield best
        return
    model = BeliefPropagation(subgraph)

    def is_supported(posterior: GroupPosterior, min_gain: float) -> bool:
        return (
            posterior.gain > min_gain
            and subgraph.compute_modularity(Split(nodes, posterior).assign_labels()[0]) > 1e-6
        )

    if initial_count > 1:
        for posterior in model.iterate_sweeps(
            cluster_eigenvectors(spectrum.vectors[:initial_count]), tol
        ):
            yield Split(nodes, posterior)
        # The spectrum already supports this count, so a major unweighted component is not
        # penalised.
        skip_penalty = is_exhaustive and model.classes is None
        if is_supported(posterior, SIGNIFICANT_GAIN if skip_penalty else posterior.penalty):
            best = Split(nodes, posterior)
            score = max(posterior.gain - posterior.penalty, 0)
    # Noise eigenvalues fluctuate above the bulk edge on the scale n^(−2/3).
    min_count = int(np.sum(spectrum.values > 1 + 3 * subgraph.size ** (-2 / 3)))
    smaller_counts = range(initial_count - 1, max(min_count, 2) - 1, -1)
    is_affordable = (
        is_exhaustive and subgraph.adjacency.nnz * (initial_count + 1) <= 2 * MAX_SEARCH_MESSAGES
    )
    largest_count = min(len(spectrum.values), subgraph.size // 3, max_count)
    larger_counts = range(initial_count + 1, largest_count + 1) if is_affordable else ()
    start_sequences = (
        [_label_by_density(subgraph)] if initial_count == 1 else [],
        (cluster_eigenvectors(spectrum.vectors[:count]) for count in smaller_counts),
        (cluster_eigenvectors(spectrum.vectors[:count]) for count in larger_counts),
    )
    for starts in start_sequences:
        failure_count = 0
        for labels in filter(np.any, starts):
            posterior = _get_last_posterior(
                itertools.islice(model.iterate_sweeps(labels, tol), TRIAL_SWEEPS)
            )
            converged = posterior.change <= max(tol, DEFAULT_TOL)
            if converged and is_supported(posterior, score + posterior.penalty):
                best = Split(nodes, posterior)
                score = posterior.gain - posterior.penalty
                failure_count = 0
            elif (failure_count := failure_count + 1) == 2:
                break
    yield best


def _fit_given_count(
    subgraph: Graph, nodes: Array, starts: Iterator[Array], tol: float
) -> Iterator[Split]:
    """Yield the splits from each of `starts`, and finally the best one without empty groups."""
    model = BeliefPropagation(subgraph)
    candidates = []
    for start in starts:
        labels = np.unique(start, return_inverse=True)[1]
        for posterior in model.iterate_sweeps(labels, tol):
            yield (split := Split(nodes, posterior))
        sizes = np.bincount(split.assign_labels()[0], minlength=len(posterior.marginals))
        if sizes.all() and posterior.gain > SIGNIFICANT_GAIN:
            candidates.append((posterior.gain, split))
        else:
            # The marginals have collapsed, so keep the initial labels.
            candidates.append((0.0, Split(nodes, posterior, labels)))
    yield max(candidates, key=lambda candidate: candidate[0])[1]


def _iter_initial_labels(subgraph: Graph, spectrum: BetheSpectrum, count: int) -> Iterator[Array]:
    yield cluster_eigenvectors(spectrum.vectors[:count])
    if spectrum.count < count:
        yield bisect_groups(
            subgraph, cluster_eigenvectors(spectrum.vectors[: spectrum.count]), count
        )
    if spectrum.count == 1 and (labels := _label_by_density(subgraph)).any():
        yield bisect_groups(subgraph, labels, count)


def _label_by_density(subgraph: Graph) -> Array:
    """Label with 1 the quartile of nodes in the sparsest regions, which the spectrum can miss."""
    neighbour_degrees = subgraph.adjacency @ subgraph.degrees
    return (neighbour_degrees < np.quantile(neighbour_degrees, 0.25)).astype(int)


def _get_last_posterior(posteriors: Iterator[GroupPosterior]) -> GroupPosterior:
    return deque(posteriors, maxlen=1).pop()
