"""The Fourier transform of an image that is zero outside a support."""

import numpy as np

from altmin.core.arrays import Array
from altmin.operators.base import Operator


class SupportedFourier(Operator):
    """``fftn(image, norm="ortho")``, from the image's entries where `mask` is true."""

    def __init__(self, mask: Array) -> None:
        super().__init__(int(mask.sum()), mask.shape, np.complex64)
        self.mask = mask
        self._axes = tuple(range(2, mask.ndim + 1))
        # Rows outside the support are zero, so their transforms along the other axes are skipped.
        nonzero_rows = np.flatnonzero(mask.reshape(len(mask), -1).any(1))
        self._rows = slice(nonzero_rows[0], nonzero_rows[-1] + 1)
        self._indices = np.flatnonzero(mask[self._rows])

    def restrict_support(self, keep: Array) -> "SupportedFourier":
        mask = np.zeros_like(self.mask)
        mask[self.mask] = keep
        return SupportedFourier(mask)

    def _forward(self, x: Array) -> Array:
        from scipy.fft import fft, fftn

        band = np.zeros((len(x), *self.mask[self._rows].shape), x.dtype)
        band.reshape(len(x), -1)[:, self._indices] = x
        z = np.zeros((len(x), *self.mask.shape), np.result_type(x, self.dtype))
        z[:, self._rows] = fftn(band, axes=self._axes, norm="ortho", overwrite_x=True)
        return fft(z, axis=1, norm="ortho", overwrite_x=True)

    def _adjoint(self, y: Array) -> Array:
        from scipy.fft import ifft, ifftn

        band = ifft(y, axis=1, norm="ortho")[:, self._rows]
        band = ifftn(band, axes=self._axes, norm="ortho")
        return band.reshape(len(y), -1).take(self._indices, axis=1)
