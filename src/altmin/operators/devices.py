"""Models of compressive sensing devices, each built from a shape and a measurement count."""

import math

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from altmin.core.arrays import Array, Seed
from altmin.core.errors import InputError
from altmin.core.validation import check_count
from altmin.operators.base import Composed, Mask, Operator, Shape, as_shape
from altmin.operators.fourier import MaskedFourier
from altmin.operators.matrices import Matrix

# The Hadamard transform is a product of dense factors, each on at most this many index bits.
HADAMARD_BITS = 5


class Bernoulli(Matrix):
    """Independent random signs, scaled so that each column has unit norm.

    Parameters
    ----------
    shape
        The shape of the signal.
    measurements
        The number of measurements.
    rng
        A seed or a random generator.
    """

    def __init__(self, shape: int | Shape, measurements: int, *, rng: Seed = 0) -> None:
        size = _validate_size(shape, measurements, is_bounded=False)
        signs = _draw_signs(np.random.default_rng(rng), (measurements, size))
        super().__init__(signs / measurements**0.5, shape)


class RandomSamples(Mask):
    """Samples of the signal at random flat indices, which are stored in `positions`.

    Parameters
    ----------
    shape
        The shape of the signal.
    measurements
        The number of measurements.
    rng
        A seed or a random generator.
    """

    def __init__(self, shape: int | Shape, measurements: int, *, rng: Seed = 0) -> None:
        size = _validate_size(shape, measurements)
        order = np.random.default_rng(rng).permutation(size)
        super().__init__((order < measurements).reshape(as_shape(shape)))


class PartialFourier(MaskedFourier):
    """Orthonormal Fourier coefficients at random frequencies; `mask` is in NumPy's order.

    Parameters
    ----------
    shape
        The shape of the signal.
    measurements
        The number of measurements.
    rng
        A seed or a random generator.
    """

    def __init__(self, shape: int | Shape, measurements: int, *, rng: Seed = 0) -> None:
        super().__init__(RandomSamples(shape, measurements, rng=rng).mask, centred=False)


class RandomDemodulator(Matrix):
    """Multiplies by random `chips` of ±1, then sums equal windows (Tropp et al., 2010).

    A sample that overlaps two windows is divided between them.

    Parameters
    ----------
    shape
        The shape of the signal.
    measurements
        The number of measurements.
    rng
        A seed or a random generator.
    """

    def __init__(self, shape: int | Shape, measurements: int, *, rng: Seed = 0) -> None:
        size = _validate_size(shape, measurements)
        self.chips = _draw_signs(np.random.default_rng(rng), (size,))
        times = np.arange(size)
        window, offset = np.divmod(times * measurements, size)
        fraction = np.minimum((size - offset) / measurements, 1)
        is_split = fraction < 1
        values = np.append(self.chips * fraction, (self.chips * (1 - fraction))[is_split])
        indices = np.append(window, window[is_split] + 1), np.append(times, times[is_split])
        super().__init__(sp.csr_array((values, indices), (measurements, size)), shape)


class RandomConvolution(Composed):
    """Circular convolution with a real all-pass filter, then random samples (Romberg, 2009).

    Parameters
    ----------
    shape
        The shape of the signal.
    measurements
        The number of measurements.
    rng
        A seed or a random generator.
    """

    def __init__(self, shape: int | Shape, measurements: int, *, rng: Seed = 0) -> None:
        rng = np.random.default_rng(rng)
        samples = RandomSamples(shape, measurements, rng=rng)
        convolution = _AllPassFilter(np.sign(np.fft.fftn(rng.standard_normal(samples.in_shape))))
        super().__init__(samples, convolution)
        self.positions, self.response = samples.positions, convolution.response


class _AllPassFilter(Operator):
    def __init__(self, response: Array) -> None:
        super().__init__(response.shape, response.shape, np.float32)
        self.response = response
        self.axes = tuple(range(-response.ndim, 0))

    def _forward(self, x: Array) -> Array:
        return self._apply_filter(x, self.response)

    def _adjoint(self, y: Array) -> Array:
        return self._apply_filter(y, self.response.conj())

    def _apply_filter(self, x: Array, response: Array) -> Array:
        from scipy.fft import fftn, ifftn

        spectrum = fftn(x, axes=self.axes)
        spectrum *= response
        filtered = ifftn(spectrum, axes=self.axes, overwrite_x=True)
        return filtered if x.dtype.kind == "c" else filtered.real


class Hadamard(Operator):
    """The ±1 patterns of a single-pixel camera, divided by the square root of their length.

    The patterns are `rows` of Sylvester's Hadamard matrix, whose order is the smallest power of two
    that is at least the number of pixels.

    Parameters
    ----------
    shape
        The shape of the image.
    measurements
        The row indices, or their number: then the rows are the constant pattern and random others.
    scrambled
        Assign pixel i to the random column ``pixels[i]``, which makes the patterns incoherent with
        wavelets.
    rng
        A seed or a random generator.
    """

    def __init__(
        self,
        shape: int | Shape,
        measurements: int | ArrayLike,
        *,
        scrambled: bool = True,
        rng: Seed = 0,
    ) -> None:
        rng = np.random.default_rng(rng)
        size = _validate_size(shape, 1)
        rows = np.array(measurements)
        self.bits = (size - 1).bit_length()
        order = 1 << self.bits
        if not rows.ndim:
            _validate_size(shape, rows.item())
            rows = np.sort(np.append(0, 1 + rng.permutation(order - 1)[: rows - 1]))
        elif rows.dtype.kind not in "iu" or not rows.size or rows.min() < 0 or rows.max() >= order:
            raise InputError(f"measurements must be row indices from 0 to {order - 1}.")
        elif len(np.unique(rows)) < rows.size:
            raise InputError("measurements lists a Hadamard row twice: average its values in y.")
        super().__init__(shape, rows.size, np.float32)
        self.rows = rows.reshape(-1)
        self._permutation = rng.permutation(order) if scrambled else np.arange(order)
        self.pixels = np.argsort(self._permutation)[:size]

    def pattern(self, index: int) -> Array:
        """Return the ±1 pattern of measurement `index`, in the shape of the image."""
        parity = np.bitwise_count(self.pixels & self.rows[index]) & 1
        return (1 - 2 * parity.astype(int)).reshape(self.in_shape)

    def _forward(self, x: Array) -> Array:
        x = x.reshape(len(x), self.shape[1])
        if padding := len(self._permutation) - x.shape[1]:
            x = np.pad(x, ((0, 0), (0, padding)))
        return self._apply_transform(x.take(self._permutation, axis=1)).take(self.rows, axis=1)

    def _adjoint(self, y: Array) -> Array:
        coefficients = np.zeros((len(y), len(self._permutation)), y.dtype)
        coefficients[:, self.rows] = y
        return self._apply_transform(coefficients).take(self.pixels, axis=1)

    def _apply_transform(self, x: Array) -> Array:
        shape = x.shape
        processed_bits = 0
        while bits := min(HADAMARD_BITS, self.bits - processed_bits):
            index = np.arange(1 << bits)
            signs = (-1.0) ** np.bitwise_count(index[:, None] & index)
            H = (signs / 2 ** (bits / 2)).astype(x.dtype)
            x = (
                H @ x.reshape(-1, len(H), 1 << processed_bits)
                if processed_bits
                else x.reshape(-1, len(H)) @ H
            )
            processed_bits += bits
        return x.reshape(shape)


def _draw_signs(rng: np.random.Generator, shape: Shape) -> Array:
    return rng.choice([-1.0, 1.0], shape)


def _validate_size(shape: int | Shape, measurements: int, is_bounded: bool = True) -> int:
    for length in np.atleast_1d(np.asarray(shape)).tolist():
        check_count("Each dimension of shape", length)
    check_count("measurements", 0 if measurements is None else measurements)
    size = math.prod(as_shape(shape))
    if is_bounded and measurements > size:
        raise InputError(
            f"This operator takes at most {size:,} measurements of a signal of shape {shape}, not "
            f"{measurements:,}. The shape comes first."
        )
    return size
