"""The public function `communities`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from altmin.core.arrays import Array, Seed
from altmin.core.assessment import build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import CallCounter, RunOutcome, State
from altmin.core.errors import InputError
from altmin.core.ids import encode_ids
from altmin.core.result import return_on_interrupt
from altmin.core.validation import check_count, get_estimate
from altmin.solvers.communities.assessment import assess_partition
from altmin.solvers.communities.block_model import (
    DEFAULT_TOL,
    Partition,
    build_partition,
    iterate_partitions,
)
from altmin.solvers.communities.model_errors import estimate_instability, temper_confidence
from altmin.solvers.communities.problem import Graph, compute_mislabelled_fraction, relabel_by_size
from altmin.solvers.communities.result import CommunityResult
from altmin.solvers.communities.spectral import second_eigenvector
from altmin.solvers.communities.validation import validate_graph
from altmin.solvers.pair_validation import validate_column

METHODS: dict[str, Method] = {"spectral": second_eigenvector}
# Limits on `count`, and on `count` times the stored entries, which determines the memory use.
MAX_COUNT = 1000
MAX_MESSAGES = 2_000_000_000


@register_methods(METHODS)
@return_on_interrupt
def communities(
    adjacency: Any,
    count: int | None = None,
    *,
    columns: Sequence[Any] | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> CommunityResult:
    """Partition a graph into groups that are more densely connected inside than across.

    Parameters
    ----------
    adjacency
        A square array or sparse array of weights; a data frame, array or list of edges, each two
        ids and an optional weight; or a NetworkX graph. Directions and self-loops are ignored.
    count
        The number of groups. By default it is selected from the data.
    columns
        The columns of a data frame that hold the two ids and the optional weight.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md. `start` and `truth` hold a label for each
        node, and `tol` bounds the mean change of the nodes' marginals in one sweep.

    Returns
    -------
    CommunityResult
        Each node's group and its posterior probability, with the verdict.

    Notes
    -----
    The Bethe Hessian (Saade, Krzakala and Zdeborová, 2014) gives the initial groups. Belief
    propagation on a degree-corrected block model (Karrer and Newman, 2011) refines them.
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback)

    # Validate, and scale the weights to at most 1.
    matrix, ids = validate_graph(adjacency, columns)
    initial_labels = _validate_labels(start, "start", len(ids))
    context.set_truth(_validate_labels(truth, "truth", len(ids)))

    # Solve.
    with context.open_executor() as pool:
        graph = Graph(matrix, pool, context.rng, CallCounter(), initial_labels)
        _check_count(graph, count)
        run = _run_method(context, graph, count, tol)
        partition = run.state.estimate
        if not isinstance(partition, Partition):
            partition = build_partition(graph, partition)

    # Assess.
    labels, confidence, isolated = _finalize_labels(partition, graph.degrees == 0)
    confidence = np.where(isolated, confidence, temper_confidence(graph, labels, confidence))
    is_refittable = context.algorithm is None and start is None and not run.interrupted
    instability = estimate_instability(graph, labels, count) if is_refittable else 0.0
    assessment = assess_partition(graph, labels, confidence, isolated, count, instability)

    # Build the result.
    return CommunityResult(
        estimate=labels,
        modularity=graph.compute_modularity(labels),
        ids=ids,
        confidence=confidence,
        components=graph.components,
        isolated=isolated,
        eigenvalues=partition.eigenvalues,
        adjacency=matrix,
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def _run_method(
    context: SolveContext, graph: Graph, count: int | None, tol: float | None
) -> RunOutcome[Partition | Array, None]:
    """Run the selected method. The default method applies `tol` itself."""
    run_fit = partial(
        context.run_fit,
        problem=graph,
        dtype=float,
        label="Partitioning",
        to_user_units=_to_labels,
        compute_error=compute_mislabelled_fraction,
    )
    if context.algorithm:
        return run_fit(context.algorithm(graph, count), tol=tol)
    tol = DEFAULT_TOL if tol is None else tol
    run = run_fit(iterate_partitions(graph, count, tol=tol), tol=0)
    return replace(run, converged=run.converged and run.state.residual <= max(tol, 1e-9))


def _validate_labels(value: Any, name: str, size: int) -> Array | None:
    if value is None:
        return None
    labels = validate_column(get_estimate(value), name)
    if len(labels) != size:
        raise InputError(f"{name} has {len(labels):,} labels, but the graph has {size:,} nodes.")
    return encode_ids(labels, name)[1].astype(np.int64)


def _check_count(graph: Graph, count: int | None) -> None:
    check_count("count", count)
    if graph.start is not None:
        start_count = int(graph.start.max()) + 1
        if count not in (None, start_count):
            raise InputError(f"start has {start_count:,} groups, but count={count}.")
        count = start_count
    linked_count = np.count_nonzero(graph.degrees)
    max_count = min(linked_count, MAX_COUNT, max(MAX_MESSAGES // graph.adjacency.nnz, 2))
    if count is not None and count > max_count:
        raise InputError(
            f"{count:,} groups are too many: the limit is {max_count:,} for this graph, in which "
            f"{linked_count:,} nodes have edges. Leave count unset to select it from the data."
        )


def _to_labels(estimate: Partition | Array) -> Array:
    return _finalize_labels(estimate, False)[0] if isinstance(estimate, Partition) else estimate


def _finalize_labels(
    partition: Partition, has_no_edges: Array | bool
) -> tuple[Array, Array, Array]:
    """Return labels ordered by size, confidences, and the mask of isolated nodes.

    Isolated nodes join the largest group, with its prior probability as their confidence.
    """
    labels, confidence = partition.assign_labels()
    isolated = (labels < 0) | has_no_edges
    sizes = np.bincount(labels[~isolated])
    labels[isolated] = sizes.argmax()
    confidence[isolated] = sizes.max() / sizes.sum()
    return relabel_by_size(labels), confidence, isolated
