"""CuPy and PyTorch arrays: their device, transfers to and from it, and a wrapper for large ones."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_cupy_array, is_torch_array
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, iter_slices


@dataclass(frozen=True)
class Device:
    """An array library, and one of its devices."""

    xp: Any
    native_device: Any

    @property
    def is_remote(self) -> bool:
        """False for PyTorch's CPU, whose arrays the compiled kernels read in place."""
        return getattr(self.native_device, "type", None) != "cpu"

    def activate(self) -> AbstractContextManager[Any]:
        """Make this the current device, on which CuPy computes regardless of the operands."""
        return self.native_device if "cupy" in self.xp.__name__ else nullcontext()

    def put(self, value: Any, dtype: DTypeLike | None = None) -> Any:
        """Copy an array, or those in a tuple, to this device. Other values are unchanged."""
        if isinstance(value, tuple):
            return _rebuild_tuple(value, [self.put(item, dtype) for item in value])
        if isinstance(value, np.ndarray):
            # PyTorch takes neither negative strides nor read-only memory.
            contiguous = np.require(value, dtype, ["C", "W"])
            contiguous = (
                contiguous if min(contiguous.strides, default=0) >= 0 else contiguous.copy()
            )
            return self.xp.asarray(contiguous, device=self.native_device)
        return value if dtype is None else cast_array(value, dtype)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call an array API `function` on this device, and return its result in NumPy."""
        return to_host(function(*self.put(arguments)))


def get_device(value: Any) -> Device | None:
    """Return the device of a CuPy, PyTorch or array-api-strict array, and None for all else."""
    if isinstance(value, np.ndarray):
        return None
    library = type(value).__module__
    if library.startswith("cupyx.scipy.sparse"):
        return get_device(value.data)
    is_strict = library.startswith("array_api_strict") and hasattr(value, "device")
    if is_strict or is_torch_array(value) or is_cupy_array(value):
        return Device(array_namespace(value), value.device)
    return None


def find_remote_device(*values: Any) -> Device | None:
    """Return the device of the first of `values` that the host cannot read in place, or None."""
    return next((device for device in map(get_device, values) if device and device.is_remote), None)


def to_host(value: Any) -> Any:
    """Copy a device array, or those in a tuple, to NumPy or SciPy. Other values are unchanged."""
    if isinstance(value, tuple):
        return _rebuild_tuple(value, [to_host(item) for item in value])
    return _copy_to_host(value) if get_device(value) else value


def detach_array(array: Any) -> Any:
    """Detach a PyTorch tensor from autograd, and convert bfloat16, which NumPy lacks."""
    if not is_torch_array(array):
        return array
    return array.detach().float() if "bfloat" in str(array.dtype) else array.detach()


def is_sparse(array: Any) -> bool:
    """Return whether a device array is sparse."""
    return "sparse" in f"{type(array).__module__} {getattr(array, 'layout', '')}"


def get_dtype(array: Any) -> np.dtype[Any]:
    """Return the NumPy dtype of any library's array."""
    return np.dtype(str(array.dtype).rpartition(".")[2])


def cast_array(array: Any, dtype: DTypeLike) -> Any:
    """Cast any library's array to a NumPy `dtype`, without a copy if it has that dtype."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    xp = array_namespace(array)
    return xp.astype(array, getattr(xp, np.dtype(dtype).name), copy=False)


def take_indices(array: Any, indices: Any, axis: int = 0) -> Any:
    """Apply `take` with `indices` of any shape, which the array API does not support."""
    if isinstance(array, np.ndarray):
        return array.take(indices, axis)
    xp = array_namespace(array)
    selected = xp.take(array, xp.reshape(indices, (-1,)), axis=axis)
    return xp.reshape(selected, (*array.shape[:axis], *indices.shape, *array.shape[axis + 1 :]))


def _copy_to_host(array: Any) -> Any:
    """Copy a device array to the host. Every such transfer goes through this function."""
    if not is_torch_array(array):
        return array.get() if hasattr(array, "get") else np.from_dlpack(array, device="cpu").copy()
    if not is_sparse(array):
        return detach_array(array).numpy(force=True)
    import scipy.sparse as sp

    stored = detach_array(array).to_sparse_coo().coalesce()
    return sp.coo_array(
        (to_host(stored.values()), tuple(to_host(stored.indices()))), tuple(array.shape)
    )


def _rebuild_tuple(template: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(template)(*items) if hasattr(template, "_fields") else tuple(items)


# Operations that need a temporary as large as their input take this many entries at a time.
CHUNK_ENTRIES = 1 << 25


class DeviceArray:
    """A large array that stays on its device.

    Views and rescalings are `DeviceArray` again, while products and reductions are NumPy arrays.
    NumPy's operators defer to it, so only ``np.asarray`` copies all of it to the host.
    """

    __array_ufunc__ = None

    def __init__(self, array: Any, device: Device) -> None:
        self.array = array
        self.device = device
        self.xp = device.xp
        self.shape = tuple(array.shape)
        self.dtype = get_dtype(array)
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(to_host(self.array), dtype)

    def wrap_array(self, array: Any) -> "DeviceArray":
        return DeviceArray(array, self.device)

    @property
    def T(self) -> "DeviceArray":
        return self.wrap_array(self.array.mT)

    def reshape(self, *shape: int) -> "DeviceArray":
        return self.wrap_array(self.xp.reshape(self.array, shape))

    def astype(self, dtype: DTypeLike, copy: bool = False) -> "DeviceArray":
        return self.wrap_array(cast_array(self.array, dtype))

    def conj(self) -> "DeviceArray":
        return self.wrap_array(self.xp.conj(self.array)) if self.dtype.kind == "c" else self

    def __getitem__(self, key: Any) -> Any:
        """Index on the device with slices and at most one index array; otherwise copy to NumPy."""
        key = key if isinstance(key, tuple) else (key,)
        if sum(not isinstance(part, slice) for part in key) > 1:
            grids = np.indices(self.shape, sparse=True)
            indices = tuple(np.broadcast_to(grid, self.shape)[key] for grid in grids)
            return to_host(self.array[self.device.put(indices)])
        array = self.array
        for axis, part in enumerate(key):
            if isinstance(part, slice):
                array = array[(*[slice(None)] * axis, slice(*part.indices(self.shape[axis])), ...)]
            else:
                array = self.xp.take(array, self.device.put(part), axis=axis)
        return self.wrap_array(array)

    def __mul__(self, factors: Array) -> "DeviceArray":
        """Multiply by real `factors`, in this array's precision."""
        return self.wrap_array(self.array * self.device.put(factors, np.finfo(self.dtype).dtype))

    def __matmul__(self, other: Array) -> Array:
        return to_host(self.matmul_on_device(other))

    def __rmatmul__(self, other: Array) -> Array:
        return to_host(self.T.matmul_on_device(other.T)).T

    def matmul_on_device(self, other: Any) -> Any:
        """Multiply this matrix by a host or device array, and leave the product on the device."""
        dtype = np.result_type(self.dtype, get_dtype(other))
        other = self.device.put(other, dtype)
        if dtype == self.dtype:
            return self.array @ other
        return self.xp.concat([cast_array(chunk, dtype) @ other for _, chunk in self.iter_chunks()])

    def iter_chunks(self) -> Iterator[tuple[slice, Any]]:
        """Yield slices of the leading axis, each with its chunk of the array."""
        for part in iter_slices(len(self), max(CHUNK_ENTRIES * len(self) // max(self.size, 1), 1)):
            yield part, self[part].array

    def any(self, axis: int) -> Array:
        return to_host(self.xp.any(self.array != 0, axis=axis))

    def compute_squared_norms(self, axis: int, weights: Array | None = None) -> Array:
        """Sum the squared magnitudes along `axis`, in double precision.

        `weights` multiply the squares of each row.
        """
        xp = self.xp
        sums = []
        for part, chunk in self.iter_chunks():
            squares = cast_array(xp.abs(chunk) if self.dtype.kind == "c" else chunk, float) ** 2
            if weights is not None:
                squares *= self.device.put(weights[part, None], float)
            sums.append(to_host(xp.sum(squares, axis=axis)))
        return np.concatenate(sums) if axis else np.sum(sums, 0)

    def find_entries(self, predicate: Callable[[Any], Any]) -> tuple[Array, Array, Array]:
        """Return the rows, columns and values of the entries that satisfy `predicate`."""
        chunk_matches = []
        for part, chunk in self.iter_chunks():
            rows, cols = self.xp.nonzero(predicate(chunk))
            chunk_matches.append(to_host((rows + part.start, cols, chunk[rows, cols])))
        rows, cols, values = map(np.concatenate, zip(*chunk_matches, strict=True))
        return rows, cols, values


def wrap_device_array(value: Any) -> Any:
    """Wrap a dense array on a remote device as a `DeviceArray`, and move all else to the host."""
    device = find_remote_device(value)
    return (
        DeviceArray(detach_array(value), device)
        if device and not is_sparse(value)
        else to_host(value)
    )
