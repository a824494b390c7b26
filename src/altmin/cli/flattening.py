"""Column-major arrays, as MATLAB flattens them, converted for solvers that flatten row by row."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.operators.base import Shape

# These return each signal flattened, in the order of the columns of A.
FLAT_ESTIMATE_PROBLEMS = ("compressive_pca", "low_rank_phase_retrieval")
SIGNAL_ARGUMENTS = ("A", "support", "start", "truth")


def convert_column_major(
    problem_name: str, arguments: Mapping[str, Any], names: Collection[str]
) -> dict[str, Any]:
    """Return those of the `arguments` in `names` that change if flattening is column-major.

    An array changes if the solver would flatten it, or would reshape it to the shape of a signal.
    """
    if problem_name in FLAT_ESTIMATE_PROBLEMS:
        leading_axis_counts = {"A": 2, "y": 1, "truth": 1}
        converted = {
            name: _flatten_trailing_axes(arguments[name], count)
            for name, count in leading_axis_counts.items()
            if name in arguments and name in names
        }
    else:
        converted = {name: _convert_argument(name, arguments) for name in names}
        if "A" in converted and converted["A"] is not arguments["A"]:
            # The estimate must not come back flat, in the permuted order.
            converted["shape"] = get_signal_shape(arguments)
    return {name: value for name, value in converted.items() if value is not arguments.get(name)}


def get_signal_shape(arguments: Mapping[str, Any]) -> Shape:
    """Return the shape of the unknown, or () if it is not known to have several axes."""
    A = arguments.get("A")
    candidates = (
        arguments.get("shape"),
        getattr(A, "in_shape", None) or getattr(A, "shape", ())[1:],
        getattr(arguments.get("support"), "shape", None),
    )
    for shape in candidates:
        if isinstance(shape, tuple) and len(shape) > 1:
            is_valid = all(isinstance(size, int) and size > 0 for size in shape)
            return shape if is_valid else ()
    return ()


def to_column_major_indices(indices: np.ndarray, shape: Shape) -> np.ndarray:
    """Return the sorted column-major indices of the entries at these row-major `indices`."""
    return np.sort(np.ravel_multi_index(np.unravel_index(indices, shape), shape, order="F"))


def _convert_argument(name: str, arguments: Mapping[str, Any]) -> Any:
    value = arguments[name]
    A = arguments.get("A")
    # Without a shape of its own, the signal is a vector, to which a matrix is flattened.
    shape = get_signal_shape(arguments) or getattr(A, "shape", ())[1:]
    if name == "y":
        measurement_shape = getattr(A, "out_shape", None) or getattr(A, "shape", ())[:1]
        return _reorder_trailing_axes(value, measurement_shape)
    if name in SIGNAL_ARGUMENTS:
        return _reorder_trailing_axes(value, shape)
    if hasattr(arguments.get("basis"), "ndim"):
        # Its rows index the signal. Coefficients index its columns, which have no other shape.
        if name != "basis" or value.ndim != 2:
            return value
        atoms = value.T
        reordered = _reorder_trailing_axes(atoms, shape)
        return value if reordered is atoms else reordered.T
    if name == "known_support":
        return _convert_support(value, shape)
    return _reorder_trailing_axes(value, shape) if name == "weights" else value


def _convert_support(support: Any, shape: Shape) -> Any:
    """Convert a mask, or flat indices from 0. The solver reports indices that are invalid."""
    indices = np.asarray(support)
    size = math.prod(shape)
    if indices.size == size and np.isin(indices, (0, 1)).all():
        return _reorder_trailing_axes(support, shape)
    if len(shape) < 2 or indices.ndim > 1 or not np.isin(indices, np.arange(size)).all():
        return support
    return np.ravel_multi_index(np.unravel_index(indices.astype(int), shape, order="F"), shape)


def _reorder_trailing_axes(array: Any, shape: Shape) -> Any:
    """Permute `array` so that a row-major reshape of its last axes to `shape` is column-major."""
    if isinstance(array, list):
        cells = [_reorder_trailing_axes(cell, shape) for cell in array]
        return array if all(new is old for new, old in zip(cells, array, strict=True)) else cells
    if not shape or not (isinstance(array, np.ndarray) or sp.issparse(array)):
        return array
    size = math.prod(shape)
    for axis in reversed(range(array.ndim)):
        if math.prod(array.shape[axis:]) == size:
            break
    else:
        return array
    identity = np.arange(size)
    permutation = identity.reshape(array.shape[axis:]).reshape(shape, order="F").ravel()
    if np.array_equal(permutation, identity):
        return array
    rows = array.reshape(-1, size)
    reordered = (
        sp.csr_array(rows)[:, permutation] if sp.issparse(rows) else rows.take(permutation, 1)
    )
    return reordered.reshape(array.shape)


def _flatten_trailing_axes(array: Any, leading_axis_count: int) -> Any:
    """Flatten all axes after the leading ones, column-major. A list counts as one leading axis."""
    if isinstance(array, list):
        cells = [_flatten_trailing_axes(cell, leading_axis_count - 1) for cell in array]
        return array if all(new is old for new, old in zip(cells, array, strict=True)) else cells
    if not isinstance(array, np.ndarray) or array.ndim <= leading_axis_count + 1:
        return array
    return np.ascontiguousarray(array.reshape(*array.shape[:leading_axis_count], -1, order="F"))
