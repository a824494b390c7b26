"""Array types, dtypes, memory layout and small numerical functions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = NDArray[Any]
type Seed = int | np.random.Generator | None

CACHE_LINE_BYTES = 64


def get_working_dtype(*dtypes: DTypeLike) -> np.dtype[Any]:
    """Return the floating dtype of a result: single precision if all inputs are, else double."""
    dtype = np.result_type(*dtypes)
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype == np.complex64 else np.complex128)
    return np.dtype(np.float32 if dtype in (np.float16, np.float32) else np.float64)


def is_dask_array(value: Any) -> bool:
    """Return whether `value` is a Dask array, without importing Dask."""
    return hasattr(value, "rechunk") and hasattr(value, "__dask_graph__")


def get_float_info(dtype: Any) -> "np.finfo[Any]":
    """Return `np.finfo(dtype)`, for a dtype that is unknown to the type checker."""
    return np.finfo(dtype)


def draw_gaussian(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike = float
) -> Array:
    """Draw independent normal entries of unit variance, circular if `dtype` is complex."""
    real: Any = get_float_info(dtype).dtype
    if np.dtype(dtype).kind != "c":
        return rng.standard_normal(shape, real)
    return (rng.standard_normal((*shape, 2), real) * 0.5**0.5).view(dtype)[..., 0]


def allocate_aligned(count: int, width: int, dtype: DTypeLike) -> Array:
    """Allocate an uninitialised (count, width) array that starts on a cache line."""
    size = count * width * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    return raw[-raw.ctypes.data % CACHE_LINE_BYTES :][:size].view(dtype).reshape(count, width)


def abs_squared(x: Any) -> Any:
    """Return the squared magnitude of each entry of `x`."""
    return x.real**2 + x.imag**2 if np.iscomplexobj(x) else x * x


def iter_slices(count: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of length `size` that cover `range(count)`."""
    return (slice(start, start + size) for start in range(0, count, max(size, 1)))


def compute_rms(x: Array) -> float:
    """Compute the root mean square of `x`, without overflow or single-precision accumulation."""
    flat = x.reshape(-1)
    chunks = [flat[chunk] for chunk in iter_slices(flat.size, 1 << 16)]
    peak = max((float(np.abs(chunk).max()) for chunk in chunks), default=0.0)
    if not 0 < peak < np.inf:
        return peak
    return (
        peak * (sum(float(abs_squared(chunk / peak).sum()) for chunk in chunks) / flat.size) ** 0.5
    )


def get_padded_width(rank: int) -> int:
    """Round `rank` up to a power of two, since each SIMD width is compiled separately."""
    return max(8, 1 << (rank - 1).bit_length())


def pad_factor(factor: Array, width: int, dtype: DTypeLike) -> Array:
    """Return `factor` zero-padded to `width` columns and aligned, copying only if necessary."""
    has_layout = factor.shape[1] == width and factor.dtype == dtype and factor.flags.carray
    if has_layout and not factor.ctypes.data % CACHE_LINE_BYTES:
        return factor
    padded = allocate_aligned(len(factor), width, dtype)
    padded[:, : factor.shape[1]], padded[:, factor.shape[1] :] = factor, 0
    return padded
