"""Validation of the inputs that solvers share: arrays, measurements, `start` and options."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from altmin.backends.devices import DeviceArray, to_host
from altmin.core.arrays import Array, get_working_dtype, is_dask_array
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank

NUMERIC_KINDS = "biufc"


def convert_array(value: Any, name: str, *, lazy: bool = False) -> Array:
    """Convert an argument to a numeric array, without a copy where possible.

    Parameters
    ----------
    value
        An array on any device, or nested sequences of numbers. A mask is ignored.
    name
        The argument's name, for error messages.
    lazy
        Whether a Dask array is returned as it is.

    Returns
    -------
    ndarray
        The values in their own dtype. A `DeviceArray` array is returned as it is.
    """
    lazy = lazy and is_dask_array(value)
    if lazy and math.isnan(value.size):
        raise InputError(f"The size of {name} is unknown: call its compute_chunk_sizes() first.")
    if lazy and not isinstance(value._meta, np.ndarray):
        raise InputError(f"The chunks of the Dask array {name} must be dense NumPy arrays.")
    try:
        array = value if lazy or isinstance(value, DeviceArray) else np.asarray(to_host(value))
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length.") from error
    if array.dtype.kind not in NUMERIC_KINDS:
        raise InputError(f"{name} must hold numbers, not {type(value).__name__} of {array.dtype}.")
    return array


def convert_table(table: Any, name: str) -> Array:
    """Convert a dense table that may have missing values to a numeric array.

    Parameters
    ----------
    table
        An array, a masked array, nested sequences or a data frame.
    name
        The argument's name, for error messages.

    Returns
    -------
    ndarray
        The values, with NaN for masked entries, None and a data frame's null.
    """
    try:
        array = np.asarray(table.to_numpy() if hasattr(table, "to_numpy") else table)
    except ValueError as error:
        raise InputError(
            f"The rows of {name} differ in length: use NaN for a missing value."
        ) from error

    def locate(flat_index: int) -> str:
        if array.ndim != 2:
            return f"index {flat_index} of {name}"
        row, column = divmod(flat_index, array.shape[1])
        return f"{name}'s row {row}, column {column}"

    numbers = parse_numbers(array, locate)
    if isinstance(table, np.ma.MaskedArray) and np.ma.is_masked(table):
        return np.where(table.mask, np.nan, numbers)
    return numbers


def parse_numbers(
    values: Array, locate: Callable[[int], str], *, allow_complex: bool = False
) -> Array:
    """Convert an array of objects or text to numbers.

    Parameters
    ----------
    values
        Any array. A numeric one is returned as it is.
    locate
        Describes the position of a flat index, for error messages.
    allow_complex
        Whether objects and text may be complex. The result is real unless one of them is.

    Returns
    -------
    ndarray
        The values, with NaN for None and for a data frame's null.
    """
    if values.dtype.kind in NUMERIC_KINDS:
        return values
    if values.dtype.kind in "OUS" and not allow_complex:
        # The loop below is needed only for a data frame's null, or to locate an invalid value.
        with suppress(TypeError, ValueError):
            return values.astype(float)
    number_type = complex if allow_complex else float
    numbers = np.empty(values.size, number_type)
    for index, value in enumerate(values.reshape(-1).tolist()):
        try:
            numbers[index] = np.nan if value is None else number_type(value)
        except (TypeError, ValueError):
            if str(value) != "<NA>":
                raise InputError(
                    f"The value at {locate(index)} is not a number: {value!r:.60}."
                ) from None
            numbers[index] = np.nan
    return (numbers if numbers.imag.any() else numbers.real).reshape(values.shape)


def validate_array(
    value: object, name: str, shape: tuple[int, ...] | None = None, *, real: bool = False
) -> Array:
    """Validate a non-empty array that has no missing or infinite values.

    Parameters
    ----------
    value
        The user's argument.
    name
        The argument's name, for error messages.
    shape
        The required shape, if any.
    real
        Whether a complex dtype is an error.

    Returns
    -------
    ndarray
        The values in single or double precision, without a copy where possible.
    """
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = np.where(value.mask, np.nan, value)
    array = convert_array(value, name)
    if not array.size:
        raise InputError(f"{name} is empty.")
    if shape is not None and array.shape != shape:
        raise InputError(f"{name} must be of shape {shape}, not {array.shape}.")
    _check_finite(array, name)
    if real and array.dtype.kind == "c":
        raise InputError(f"{name} must be real, not complex.")
    return array.astype(get_working_dtype(array.dtype), copy=False)


def validate_measurements(y: Any) -> tuple[Array, Array]:
    """Validate measurements in which NaN or a mask marks a missing value.

    Parameters
    ----------
    y
        The user's argument. The caller checks its shape against the operator's.

    Returns
    -------
    values : ndarray
        The measurements in their own dtype and shape. Missing ones have arbitrary values.
    is_missing : ndarray
        A mask of the same shape.
    """
    values = convert_array(y, "y")
    is_missing = np.isnan(values) | np.ma.getmask(y)
    if is_missing.all():
        raise InputError("y holds no measurements: it is empty, or every value is missing.")
    is_infinite = np.isinf(values) & ~is_missing
    if is_infinite.any():
        raise InputError(
            f"y[{format_first_index(is_infinite)}] is infinite: use NaN to leave it out."
        )
    return values, is_missing


def validate_low_rank_start(
    start: object, shape: tuple[int, ...], dtype: DTypeLike | None = None
) -> LowRank | None:
    """Validate the `start` of a solver whose estimate is a matrix.

    Parameters
    ----------
    start
        None, a `LowRank`, a dense matrix or an earlier result.
    shape
        The shape of the estimate.
    dtype
        The dtype of the estimate. If it is real, a complex `start` is an error.

    Returns
    -------
    LowRank or None
        The start in the user's units, with a dense matrix factored at its numerical rank. A zero
        start is a stationary point of every factored method, so it gives None, the default start.
    """
    if start is None:
        return None
    start = get_estimate(start)
    if not isinstance(start, LowRank):
        start = convert_array(start, "start")
    if start.shape != shape:
        raise InputError(f"start has shape {start.shape}, but the estimate has shape {shape}.")
    arrays = (start.left, start.right) if isinstance(start, LowRank) else (start,)
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError("start must be finite, but it holds NaN or infinity.")
    if dtype is not None and start.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        raise InputError("start is complex, but the estimate is real.")
    if not all(array.any() for array in arrays):
        return None
    return start if isinstance(start, LowRank) else _factor_matrix(start)


def _factor_matrix(matrix: Array) -> LowRank:
    """Return balanced factors of `matrix`, without the singular values at rounding level."""
    matrix = matrix.astype(get_working_dtype(matrix.dtype), copy=False)
    U, s, Vt = np.linalg.svd(matrix, full_matrices=False)
    root = np.sqrt(s[s > max(matrix.shape) * np.finfo(s.dtype).eps * s[0]])
    return LowRank(U[:, : len(root)] * root, Vt[: len(root)].T * root)


def validate_image_start(
    start: object, shape: tuple[int, ...], *, real: bool = False
) -> Array | None:
    """Validate the `start` of a solver whose estimate is an image or a stack of images.

    Parameters
    ----------
    start
        None, an array or an earlier result.
    shape
        The shape of the estimate.
    real
        Whether a complex `start` is an error.

    Returns
    -------
    ndarray or None
        The start in the user's units.
    """
    if start is None:
        return None
    return validate_array(get_estimate(start), "start", shape, real=real)


def validate_signals(
    value: object,
    name: str,
    batch_shape: tuple[int, ...],
    signal_shape: tuple[int, ...],
    *,
    allow_reshape: bool = True,
) -> Array:
    """Validate the `start` or `truth` of a solver whose estimate is a batch of signals.

    Parameters
    ----------
    value
        An earlier result, an array of all the signals, or one signal for the whole batch.
    name
        The argument's name, for error messages.
    batch_shape, signal_shape
        The leading and the trailing axes of the estimate.
    allow_reshape
        Whether any array of the batch's size is accepted. Otherwise it must have the estimate's
        shape, or one row for each signal.

    Returns
    -------
    ndarray
        A read-only array of shape ``(signal_count, *signal_shape)``, in its own dtype.
    """
    signals = convert_array(get_estimate(value), name)
    count = math.prod(batch_shape)
    size = math.prod(signal_shape)
    shape = (*batch_shape, *signal_shape)
    if allow_reshape:
        is_batch = signals.size == count * size
    else:
        is_batch = signals.shape in (shape, (count, size))
    if not is_batch and signals.size != size:
        raise InputError(f"{name} has shape {signals.shape}, but the estimate has shape {shape}.")
    _check_finite(signals, name)
    return np.broadcast_to(signals.reshape(-1, *signal_shape), (count, *signal_shape))


def get_estimate(value: object) -> object:
    """Return the estimate of an earlier result, and any other value as it is."""
    return getattr(value, "estimate", value)


def format_first_index(mask: Array) -> str:
    """Format the index of the first true entry of `mask`, such as "3, 0"."""
    return ", ".join(map(str, np.unravel_index(mask.argmax(), mask.shape)))


def _check_finite(array: Array, name: str) -> None:
    is_finite = np.isfinite(array)
    if not is_finite.all():
        raise InputError(
            f"{name} has NaN or infinity, first at ({format_first_index(~is_finite)})."
        )


def check_count(name: str, value: object) -> None:
    """Raise InputError unless `value` is None or a positive integer."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a positive integer or None, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise InputError unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_rank(rank: int | None, shape: tuple[int, ...]) -> None:
    """Raise InputError unless `rank` is None or a valid rank for a matrix of this `shape`."""
    check_count("rank", rank)
    if rank is not None and rank > min(shape):
        raise InputError(
            f"rank={rank} is too high: a {shape[0]} × {shape[1]} matrix has rank at most "
            f"{min(shape)}. Leave rank unset to have it chosen from the data."
        )
