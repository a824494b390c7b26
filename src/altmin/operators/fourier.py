"""Orthonormal Fourier transforms, masked and coded."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from altmin.core.arrays import Array, Seed
from altmin.core.errors import InputError
from altmin.core.validation import convert_array
from altmin.operators.base import Composed, Diagonal, Mask, Operator, Shape, as_shape


class Fourier(Operator):
    """The orthonormal discrete Fourier transform.

    Parameters
    ----------
    shape
        The shape of the input and of the output.
    ndim
        The number of trailing axes to transform, by default all.
    centred
        Use ``fftshift(fftn(ifftshift(x)))``, the layout of k-space.
    """

    def __init__(
        self, shape: int | Shape, *, ndim: int | None = None, centred: bool = True
    ) -> None:
        super().__init__(shape, shape, np.complex64)
        self.axes = tuple(range(-(ndim or len(self.in_shape)), 0))
        self.centred = centred

    def _forward(self, x: Array) -> Array:
        from scipy.fft import fftn

        return self._apply_transform(fftn, x)

    def _adjoint(self, y: Array) -> Array:
        from scipy.fft import ifftn

        return self._apply_transform(ifftn, y)

    def _apply_transform(self, transform: Callable[..., Array], x: Array) -> Array:
        if not self.centred:
            return transform(x, axes=self.axes, norm="ortho")
        x = transform(
            np.fft.ifftshift(x, self.axes), axes=self.axes, norm="ortho", overwrite_x=True
        )
        return np.fft.fftshift(x, self.axes)


class MaskedFourier(Composed):
    """The Fourier coefficients where `mask` is true, as a vector in C order.

    Parameters
    ----------
    mask
        A boolean array with the shape of the signal.
    centred
        Use ``fftshift(fftn(ifftshift(x)))``, the layout of k-space.
    """

    def __init__(self, mask: ArrayLike, *, centred: bool = True) -> None:
        sampling = Mask(mask)
        super().__init__(sampling, Fourier(sampling.in_shape, centred=centred))
        self.mask = sampling.mask


class CodedDiffraction(Composed):
    """``y[l] = fftn(masks[l] * x, norm="ortho")``, for each mask on the leading axis.

    Parameters
    ----------
    masks
        The modulation patterns, with shape (count, *signal).
    """

    def __init__(self, masks: ArrayLike) -> None:
        self.masks = masks = convert_array(masks, "masks")
        if masks.ndim < 2:
            raise InputError(f"Expected masks of shape (count, *signal), not {masks.shape}.")
        transform = Fourier(masks.shape, ndim=masks.ndim - 1, centred=False)
        super().__init__(transform, Diagonal(masks, masks.shape[1:]))


def octanary_masks(shape: Shape, rng: Seed = 0) -> Array:
    """Draw random masks of unit mean square (Candès, Li and Soltanolkotabi, 2015).

    Parameters
    ----------
    shape
        (count, *signal), for `CodedDiffraction`.
    rng
        A seed or a random generator.

    Returns
    -------
    ndarray
        Entries with a uniform phase in {1, i, −1, −i}, and magnitude √½ with probability 0.8 or √3
        with probability 0.2.
    """
    rng = np.random.default_rng(rng)
    shape = as_shape(shape)
    phases = rng.choice([1, 1j, -1, -1j], shape)
    return phases * rng.choice([0.5**0.5, 3**0.5], shape, p=[0.8, 0.2])
