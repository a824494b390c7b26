"""Bases in which signals are sparse. Each maps coefficients to the signal."""

import math
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.extras import import_optional
from altmin.core.validation import check_count
from altmin.operators.base import Identity, Operator, Shape, as_shape
from altmin.operators.fourier import Fourier
from altmin.operators.matrices import as_operator


class DCT(Operator):
    """Synthesis from orthonormal cosine (DCT-II) coefficients, over all axes.

    Parameters
    ----------
    shape
        The shape of the signal and of the coefficients.
    """

    def __init__(self, shape: int | Shape) -> None:
        super().__init__(shape, shape, np.float32)
        self.axes = tuple(range(-len(self.in_shape), 0))

    def _forward(self, x: Array) -> Array:
        from scipy.fft import idctn

        return idctn(x, axes=self.axes, norm="ortho")

    def _adjoint(self, y: Array) -> Array:
        from scipy.fft import dctn

        return dctn(y, axes=self.axes, norm="ortho")


class Wavelets(Operator):
    """Synthesis from orthogonal, periodic wavelet coefficients, with the coarsest in the corner.

    Parameters
    ----------
    shape
        The shape of the signal. Each axis is padded to a multiple of ``2 ** levels``, so there may
        be more coefficients than entries. ``W @ (W.H @ x)`` is always x.
    wavelet
        The name of an orthogonal wavelet in PyWavelets.
    levels
        The number of decomposition levels. By default it depends on `shape`.
    """

    def __init__(self, shape: int | Shape, wavelet: str = "db4", levels: int | None = None) -> None:
        pywt = _import_pywt()
        shape = as_shape(shape)
        if wavelet not in pywt.wavelist(kind="discrete") or not pywt.Wavelet(wavelet).orthogonal:
            raise InputError(
                f"Unknown basis {wavelet!r}. Choose dct, fourier, wavelet, or an orthogonal "
                "wavelet such as haar, db4, sym8 or coif2."
            )
        check_count("levels", levels)
        # A short axis, such as colour, is not transformed if a longer axis exists.
        is_transformed = [length > 4 or length == max(shape) for length in shape]
        self.axes = tuple(axis - len(shape) for axis in np.flatnonzero(is_transformed).tolist())
        self.wavelet = wavelet
        # Periodic wavelets allow more levels than the filter length does, for short signals.
        min_levels = min(min(shape[axis] for axis in self.axes).bit_length() - 3, 3)
        self.levels = levels or max(pywt.dwtn_max_level(shape, wavelet, self.axes), min_levels, 1)
        divisors = [1 << self.levels if selected else 1 for selected in is_transformed]
        padded_shape = tuple(
            length + -length % divisor for length, divisor in zip(shape, divisors, strict=True)
        )
        super().__init__(padded_shape, shape, np.float32)
        self._crop: Any = (..., *map(slice, shape))

    def bands(self) -> Array:
        """Return the band index of each coefficient, from 0 for the coarsest band."""
        labels = np.zeros(self.in_shape, np.intp)
        band = 0
        for level in reversed(range(self.levels)):
            for slices in list(self._get_band_slices(level).values())[1:]:
                band += 1
                labels[slices] = band
        return labels

    def _get_band_slices(self, level: int) -> dict[str, tuple[Any, ...]]:
        """Return the slices of each band of `level` by PyWavelets' key, approximation first."""
        band_slices = {}
        for key in product("ad", repeat=len(self.axes)):
            slices = [slice(None)] * len(self.in_shape)
            for axis, kind in zip(self.axes, key, strict=True):
                half = self.in_shape[axis] >> (level + 1)
                slices[axis] = slice(half) if kind == "a" else slice(half, 2 * half)
            band_slices["".join(key)] = (..., *slices)
        return band_slices

    def _forward(self, x: Array) -> Array:
        x = x.copy()
        for level in reversed(range(self.levels)):
            self._transform(x, level, inverse=True)
        return x[self._crop]

    def _adjoint(self, y: Array) -> Array:
        x = np.zeros((len(y), *self.in_shape), y.dtype)
        x[self._crop] = y
        for level in range(self.levels):
            self._transform(x, level, inverse=False)
        return x

    def _transform(self, x: Array, level: int, inverse: bool) -> None:
        """Apply one level in place, with one sparse matrix product for each axis."""
        corner = [slice(None)] * x.ndim
        for axis in self.axes:
            corner[axis] = slice(x.shape[axis] >> level)
        block = x[tuple(corner)]
        for axis in self.axes:
            fibers = np.moveaxis(block, axis, 0)
            bank = _build_filter_bank(self.wavelet, len(fibers), inverse, x.real.dtype)
            block = np.moveaxis(
                (bank @ fibers.reshape(len(fibers), -1)).reshape(fibers.shape), 0, axis
            )
        x[tuple(corner)] = block


@lru_cache(64)
def _build_filter_bank(wavelet: str, size: int, inverse: bool, dtype: np.dtype[Any]) -> Any:
    """Return the matrix of ``pywt.dwt(x, mode="periodization")``, or its inverse."""
    filters = np.array(_import_pywt().Wavelet(wavelet).filter_bank[:2], dtype)
    rows, taps = np.indices((size, filters.shape[1]))
    columns = (2 * rows + filters.shape[1] // 2 - taps) % size
    indices = rows.ravel(), columns.ravel()
    values = filters[2 * rows // size, taps].ravel()
    return sp.csr_array((values, indices[:: -1 if inverse else 1]), (size, size))


def _import_pywt() -> Any:
    return import_optional("pywt", "imaging", "A wavelet basis")


def as_basis(basis: Any, shape: int | Shape) -> Operator:
    """Convert `basis` to an operator from coefficients to signals of `shape`.

    Parameters
    ----------
    basis
        None, "dct", "fourier" (in NumPy's order), "wavelet", the name of an orthogonal wavelet, or
        a matrix or operator whose columns are the atoms.
    shape
        The shape of the signal.

    Returns
    -------
    Operator
        The synthesis operator. ``A @ as_basis(basis, shape)`` measures the coefficients.
    """
    shape = as_shape(shape)
    if basis is None:
        return Identity(shape)
    if isinstance(basis, str):
        name = basis.lower()
        if name == "dct":
            return DCT(shape)
        if name in ("fourier", "fft", "dft"):
            return Fourier(shape, centred=False).H
        return Wavelets(shape, "db4" if name in ("wavelet", "wavelets") else name)
    atoms = as_operator(basis)
    if atoms.shape[0] != math.prod(shape):
        raise InputError(
            f"basis produces signals of {atoms.shape[0]:,} entries, but A acts on "
            f"{math.prod(shape):,}. Its columns must be the atoms."
        )
    return atoms if atoms.out_shape == shape else Identity(atoms.out_shape, shape) @ atoms
