"""Validation of the operators `A` and the measurements `y`."""

from itertools import permutations
from typing import Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.validation import convert_array
from altmin.operators import DenseStack, Stack, as_stack
from altmin.operators.base import Shape


def validate_stack(A: Any, y: Any, shape: int | Shape | None) -> tuple[Stack, Array]:
    """Return `A` as a stack, and `y` as an array or masked array of the stack's output shape."""
    if isinstance(y, list | tuple) or getattr(y, "dtype", None) == np.dtype(object):
        rows = [convert_array(row, f"y[{k}]") for k, row in enumerate(y)]
        if len({row.size for row in rows}) > 1:
            return _pad_ragged_measurements(as_stack(A, len(rows), shape), rows)
        y = convert_array(rows, "y")
    y = np.ma.array(convert_array(y, "y"), mask=np.ma.getmask(y))
    if y.ndim < 2 or not y.size:
        raise InputError(
            f"Expected y of shape (signals, measurements), not {y.shape}: "
            "it needs a row for each signal."
        )
    stack = as_stack(A, len(y), shape)
    if (len(y), y[0].size) != stack.out_shape:
        raise InputError(_format_shape_mismatch(A, stack, y.shape))
    return stack, y.reshape(stack.out_shape)


def _pad_ragged_measurements(stack: Stack, rows: list[Array]) -> tuple[Stack, Array]:
    if len(rows) != len(stack):
        raise InputError(f"A measures {len(stack):,} signals, but y lists {len(rows):,}.")
    for k, (row, count) in enumerate(zip(rows, stack.counts, strict=True)):
        if row.size != count:
            raise InputError(f"A[{k}] takes {count} measurements, but y[{k}] holds {row.size}.")
    values = np.concatenate([row.reshape(-1) for row in rows if row.size])
    y = np.zeros(stack.out_shape, values.dtype)
    y[np.arange(y.shape[1]) < stack.counts[:, None]] = values
    return stack, y


def _format_shape_mismatch(A: Any, stack: Stack, y_shape: Shape) -> str:
    """Describe a `y_shape` that does not match `A`, with any transposition that would."""
    q, m = stack.out_shape
    is_shared = hasattr(A, "ndim") and np.ndim(A) == 2
    expected = f"(signals, {m})" if is_shared else f"({q}, {m})"
    message = f"Expected y of shape {expected}, a row for each signal, not {y_shape}."
    if len(y_shape) == 2 and y_shape[0] == m and (is_shared or y_shape[1] == q):
        return f"{message} The signals seem to be in columns: pass y.T."
    if isinstance(stack, DenseStack) and stack.array.ndim == 3 and len(y_shape) == 2:
        A_shape = stack.array.shape
        orientations = ("y", y_shape), ("y.T", y_shape[::-1])
        # Either axis of y could count the signals, but they usually outnumber their measurements.
        by_signal_count = sorted(orientations, key=lambda orientation: -orientation[1][0])
        for y_expression, (signal_count, measurement_count) in by_signal_count:
            for axes in permutations(range(3)):
                if (A_shape[axes[0]], A_shape[axes[1]]) == (signal_count, measurement_count):
                    hint = "The signals seem to be in columns: " if axes[0] else ""
                    return (
                        f"{message} {hint}A must be (signals, measurements, n), not {A_shape}, so "
                        f"pass A.transpose{axes} and {y_expression}."
                    )
    return message


def check_measurements(y: Array, phaseless: bool) -> None:
    """Raise `InputError` for the first non-finite value, or invalid magnitude if `phaseless`."""
    checks = {
        "is NaN: drop that measurement, or mask it with numpy.ma": np.isnan(y),
        "is infinite": np.isinf(y),
    }
    if phaseless:
        checks |= {
            "is complex, but magnitudes are real: with phases, use compressive_pca": y.imag != 0,
            "is negative, but magnitudes are non-negative: clip noise at zero, or for signed "
            "measurements use compressive_pca": y.real < 0,
        }
    for description, invalid_mask in checks.items():
        if invalid_mask.any():
            k, i = np.argwhere(invalid_mask)[0]
            other_count = invalid_mask.sum() - 1
            suffix = f" ({other_count:,} more like it)" if other_count else ""
            raise InputError(f"y[{k}][{i}] {description}{suffix}.")
