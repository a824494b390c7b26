"""Placement of a solver's result on the device of its arguments."""

import inspect
from collections.abc import Callable
from dataclasses import fields, replace
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from altmin.backends.devices import Device, get_device, get_dtype, take_indices, to_host
from altmin.core.arrays import Array
from altmin.core.lowrank import LowRank, flatten_indices
from altmin.core.result import Result


def preserve_device[Function: Callable[..., Any]](
    *large_parameters: str,
) -> Callable[[Function], Function]:
    """Return a decorator that moves a function's result to the device of its arguments, if any.

    The function receives its `large_parameters` unchanged, unless a cluster is to hold them, and
    all other arguments in NumPy.
    """

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call_on_device(*positional: Any, **keywords: Any) -> Any:
            device = _find_device([*positional, *keywords.values()])
            if device is None:
                return function(*positional, **keywords)
            signature = inspect.signature(function)
            arguments = signature.bind(*positional, **keywords).arguments
            on_cluster = hasattr(arguments.get("workers"), "scheduler_info")
            device_parameters = () if on_cluster else large_parameters
            arguments = {
                name: v if name in device_parameters else move_to_host(v)
                for name, v in arguments.items()
            }
            if callback := arguments.get("callback"):
                arguments["callback"] = lambda state: callback(
                    replace(state, estimate=move_to_device(state.estimate, device))
                )
            if device.is_remote and "workers" in signature.parameters and not on_cluster:
                # The current device and stream belong to the caller's thread.
                arguments["workers"] = 1
            with device.activate():
                return move_to_device(function(**arguments), device)

        return call_on_device

    return decorate


def move_to_device(value: Any, device: Device) -> Any:
    """Move the floating arrays in `value` to `device`. Indices, counts and text stay in NumPy."""

    def put(array: Any) -> Any:
        is_floating = isinstance(array, np.ndarray) and array.dtype.kind in "fc"
        return device.put(array) if is_floating else array

    return _map_arrays(value, put, DeviceLowRank)


def move_to_host(value: Any) -> Any:
    """Move all arrays in `value` to NumPy."""
    return _map_arrays(value, to_host, LowRank) if _find_device([value]) else value


def _map_arrays(value: Any, move: Callable[[Any], Any], low_rank_type: type[LowRank]) -> Any:
    """Apply `move` to each array in a `LowRank`, a `Result`, a list or a tuple."""
    if isinstance(value, LowRank):
        return low_rank_type(move(value.left), move(value.right))
    if isinstance(value, Result):
        moved_fields = {
            f.name: _map_arrays(getattr(value, f.name), move, low_rank_type) for f in fields(value)
        }
        return replace(value, **moved_fields)
    if type(value) in (list, tuple):
        return type(value)(_map_arrays(item, move, low_rank_type) for item in value)
    return move(value)


def _find_device(values: list[Any]) -> Device | None:
    for value in values:
        value = value[0] if type(value) in (list, tuple) and value else value
        value = value.estimate if isinstance(value, Result) else value
        if device := get_device(value.left if isinstance(value, LowRank) else value):
            return device
    return None


class DeviceLowRank(LowRank):
    """A `LowRank` of device arrays. Entries are computed on the device, all else on the host."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(get_dtype(self.left), get_dtype(self.right))

    @property
    def T(self) -> LowRank:
        return DeviceLowRank(self.right, self.left)

    def at(self, rows: ArrayLike, cols: ArrayLike) -> Array:
        *flat, shape = flatten_indices(to_host(rows), to_host(cols))
        device = get_device(self.left)
        parts = []
        assert device
        for factor, indices, size in zip((self.left, self.right), flat, self.shape, strict=True):
            # An index out of range would wrap on one device, and be fatal on another.
            valid_indices = np.arange(size).take(indices.astype(np.intp))
            parts.append(take_indices(factor, device.put(valid_indices)))
        return device.xp.reshape(device.xp.sum(parts[0] * parts[1], axis=1), shape)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(move_to_host(self), dtype)

    astype = preserve_device()(LowRank.astype)
    svd = preserve_device()(LowRank.svd)
    singular_values = preserve_device()(LowRank.singular_values)
    truncated = preserve_device()(LowRank.truncated)
    norm = preserve_device()(LowRank.norm)
    __add__ = __radd__ = preserve_device()(LowRank.__add__)
    __mul__ = __rmul__ = preserve_device()(LowRank.__mul__)
    __matmul__ = preserve_device()(LowRank.__matmul__)
    __rmatmul__ = preserve_device()(LowRank.__rmatmul__)
