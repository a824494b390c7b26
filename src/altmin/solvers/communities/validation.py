"""Convert each supported graph format to a symmetric sparse array and its node ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.columns import EDGES
from altmin.core.errors import InputError
from altmin.core.frames import collect_frame, is_frame, select_columns
from altmin.core.ids import encode_ids
from altmin.sampling.validation import MAX_AXIS_LENGTH, CoordinateEntries
from altmin.solvers.pair_validation import encode_columns, validate_column, validate_weights


def validate_graph(source: Any, columns: Sequence[Any] | None) -> tuple[sp.csr_array, Array]:
    """Return the float32 adjacency matrix, with weights of at most 1, and the sorted ids."""
    if columns is not None and not is_frame(source):
        raise InputError("columns= names the columns of a data frame, and the input is not one.")
    if isinstance(source, CoordinateEntries):
        ids = np.arange(source.shape[0]) if source.row_ids is None else source.row_ids
        # A file's edges without weights come as booleans, whose repeats count once.
        entries = sp.csr_array((source.values, (source.rows, source.cols)), source.shape)
        directed = _convert_matrix(entries)
    elif is_frame(source):
        directed, ids = _convert_frame(source, columns)
    elif hasattr(source, "edges") and hasattr(source, "nodes"):
        directed, ids = _convert_networkx(source)
    elif sp.issparse(source):
        directed = _convert_matrix(source)
        ids = None
    else:
        directed, ids = _convert_array(source)
    return _symmetrize(directed), np.arange(directed.shape[0]) if ids is None else ids


def _symmetrize(directed: sp.csr_array) -> sp.csr_array:
    """Remove self-loops, normalise the weights, and keep the larger of each edge's directions."""
    rows = np.repeat(
        np.arange(directed.shape[0], dtype=directed.indices.dtype), np.diff(directed.indptr)
    )
    weights = directed.data * (rows != directed.indices)
    if not weights.any():
        raise InputError("The graph has no edges between different nodes.")
    scaled = (weights / weights.max()).astype(np.float32)
    scaled = np.maximum(scaled, np.float32(1e-30) * (weights > 0))
    matrix = sp.csr_array((scaled, directed.indices, directed.indptr), shape=directed.shape)
    return sp.csr_array(matrix.maximum(matrix.T))


def _convert_matrix(source: Any) -> sp.csr_array:
    if source.ndim != 2 or source.shape[0] != source.shape[1]:
        raise InputError(
            f"An adjacency matrix is square, and a table of edges has two or three columns, but "
            f"the input has shape {source.shape}."
        )
    if source.shape[0] > MAX_AXIS_LENGTH:
        raise InputError(
            f"{source.shape[0]:,} nodes exceed the limit of {MAX_AXIS_LENGTH:,}. "
            "If the indices are ids, pass a table of edges."
        )
    if source.dtype.kind not in "biuf":
        raise InputError(f"The weights of edges must be real numbers, not {source.dtype}.")
    matrix = sp.csr_array(source, dtype=float)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    if not (is_valid := (matrix.data >= 0) & (matrix.data < np.inf)).all():
        entry = np.argmin(is_valid)
        row = np.searchsorted(matrix.indptr, entry, side="right") - 1
        raise InputError(
            f"The weight at row {row}, column {matrix.indices[entry]} (counting from 0) is "
            f"{matrix.data[entry]:g}. Weights must be finite and not negative; 0 means no edge."
        )
    return matrix


def _build_adjacency(endpoints: Sequence[Array], weights: Any, size: int) -> sp.csr_array:
    """Sum the weights of repeated edges. Repeated unweighted edges count once."""
    values = (
        np.ones(len(endpoints[0]), bool)
        if weights is None
        else validate_weights(weights, len(endpoints[0]))
    )
    positions = tuple(end.astype(np.int32, copy=False) for end in endpoints)
    return sp.csr_array((values, positions), shape=(size, size))


def _convert_edges(first: Array, second: Array, weights: Any = None) -> tuple[sp.csr_array, Array]:
    if not len(first):
        raise InputError("The graph has no edges.")
    ids, endpoints = encode_columns(**{"The first column": first, "The second column": second})
    return _build_adjacency(endpoints, weights, len(ids)), ids


def _convert_array(source: Any) -> tuple[sp.csr_array, Array | None]:
    is_list = isinstance(source, list | tuple)
    table = np.asarray(source, object if is_list else None)
    is_square = table.ndim == 2 and table.shape[0] == table.shape[1]
    if not table.size:
        raise InputError("The graph has no edges.")
    # A list of two pairs or three triples is square too, so the element types decide.
    numeric = np.array(table.tolist()) if is_list and is_square else table
    is_edge_list = (is_list and isinstance(source[0], tuple)) or numeric.dtype.kind in "UO"
    if table.ndim == 2 and table.shape[1] in (2, 3) and (is_edge_list or not is_square):
        return _convert_edges(*table.T)
    return _convert_matrix(numeric), None


def _convert_frame(source: Any, columns: Sequence[Any] | None) -> tuple[sp.csr_array, Array]:
    import narwhals as nw

    frame = collect_frame(source)
    index = nw.maybe_get_index(frame)
    if columns is None and index is not None and list(index) == frame.columns:
        ids, codes = encode_ids(validate_column(list(index), "The index"), "index")
        order = np.argsort(codes)
        return _convert_matrix(frame.to_numpy())[order][:, order], ids
    columns = select_columns(frame, columns, EDGES)
    return _convert_edges(*(frame.get_column(name).to_numpy() for name in columns))


def _convert_networkx(graph: Any) -> tuple[sp.csr_array, Array]:
    nodes = np.fromiter(graph.nodes, object, len(graph.nodes))
    ids, codes = encode_ids(nodes, "nodes")
    order = np.argsort(codes, kind="stable")
    if ids.tolist() != nodes[order].tolist():
        # Nodes such as tuples stay as they are, in the order of their text.
        ids = nodes[order]
    position = {node: k for k, node in enumerate(nodes[order])}
    edges = list(graph.edges(data="weight"))
    endpoints = [np.array([position[edge[end]] for edge in edges], int) for end in (0, 1)]
    weights = [1 if weight is None else weight for *_, weight in edges]
    is_weighted = any(weight is not None for *_, weight in edges)
    return _build_adjacency(endpoints, weights if is_weighted else None, len(ids)), ids
