"""`kernels.compute_amplitude_loss` fused with windowing, for image dimensions that are powers of 2.

An image is held as strips of `STRIP_WIDTH` columns, so that butterflies are vectorised and a strip
stays in the cache. Fields stay in bit-reversed order, and `permute_pixels` reorders the data.
"""

import numpy as np

from altmin.backends import simd as v
from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array
from altmin.imaging._ptychography.kernels import TINY

STRIP_WIDTH = 16
LANES = (0,) * STRIP_WIDTH


def permute_pixels(amplitudes: Array) -> Array:
    """Flatten each image in the order of the fields in `accumulate_gradients`."""
    height, width = amplitudes.shape[1:]
    row_order, column_order = (
        np.arange(length).reshape([2] * (length.bit_length() - 1)).T.ravel()
        for length in (height, width)
    )
    order = row_order.reshape(-1, 1, STRIP_WIDTH) * width + column_order[:, None]
    return amplitudes.reshape(len(amplitudes), -1).take(order.ravel(), axis=1)


def compute_twiddles(length: int, dtype: np.dtype) -> Array:
    """Return exp(iπk/h) at index h + k, for each power of two h below `length`."""
    angles = [np.arange(1 << power) / (1 << power) for power in range(length.bit_length() - 1)]
    return np.exp(1j * np.pi * np.concatenate([[0], *angles])).astype(dtype)


@compile_kernel
def accumulate_gradients(
    spectrum: Array, pupil: Array, corners: Array, images: Array, gains: Array, weights: Array,
    amplitudes: Array, height: int, twiddles: Array, multiplier: Array, out: Array,
    out_pupil: Array,
) -> Array:  # fmt: skip
    """Add each wave's gradient, times `multiplier`, to `out`, which may be `spectrum` itself."""
    row_count, column_count = pupil.shape
    width = amplitudes.shape[1] // height
    column_strips = _allocate_strips(-(-column_count // STRIP_WIDTH), height, pupil)
    row_strips = _allocate_strips(height // STRIP_WIDTH, width, pupil)
    sums = np.empty((len(images), 3))
    row_buffer = np.zeros(len(column_strips) * STRIP_WIDTH, pupil.dtype)
    for k in range(len(images)):
        top, left = corners[k]
        for i in range(row_count):
            window_row = spectrum[top + i, left : left + column_count]
            pupil_row = pupil[i]
            for j in range(column_count):
                row_buffer[j] = window_row[j] * pupil_row[j]
            for strip in range(len(column_strips)):
                v.store(column_strips, strip * height + i, v.load(row_buffer, strip, LANES))
        _transform_inverse(column_strips, row_count, twiddles)
        _transpose(column_strips, row_strips)
        _transform_inverse(row_strips, column_count, twiddles)
        sums[k] = _compute_field_gradient(
            row_strips.reshape(-1), amplitudes[images[k]], gains[k], weights[k]
        )
        if not weights[k]:
            continue
        _transform_forward(row_strips, twiddles)
        _transpose(row_strips, column_strips)
        _transform_forward(column_strips, twiddles)
        for i in range(row_count):
            for strip in range(len(column_strips)):
                v.store(row_buffer, strip, v.load(column_strips, strip * height + i, LANES))
            window_row = spectrum[top + i, left : left + column_count]
            gradient_row = out_pupil[i]
            for j in range(column_count):
                gradient_row[j] += row_buffer[j] * window_row[j].conjugate()
            window_row = out[top + i, left : left + column_count]
            multiplier_row = multiplier[i]
            for j in range(column_count):
                window_row[j] += row_buffer[j] * multiplier_row[j]
            row_buffer[column_count:] = 0
    return sums


@compile_kernel
def _allocate_strips(count: int, length: int, like: Array) -> Array:
    """Return zeros that are aligned to a cache line."""
    buffer = np.zeros(count * length * STRIP_WIDTH + STRIP_WIDTH, like.dtype)
    offset = (64 - np.int64(buffer.ctypes.data % 64)) // buffer.itemsize
    return buffer[offset : offset + count * length * STRIP_WIDTH].reshape(
        (count, length, STRIP_WIDTH)
    )


@compile_kernel
def _transform_inverse(strips: Array, filled_count: int, twiddles: Array) -> None:
    """Apply the inverse FFT along each strip, with zeros from row `filled_count` on."""
    length = strips.shape[1]
    for base in range(0, len(strips) * length, length):
        for i in range(base + filled_count, base + length):
            v.store(strips, i, v.zeros(strips, LANES))
        half = length // 2
        while half:
            for k in range(half):
                twiddle = twiddles[half + k]
                i = base + k
                while i < base + length:
                    a, b = v.load(strips, i, LANES), v.load(strips, i + half, LANES)
                    v.store(strips, i, v.add(a, b))
                    v.store(strips, i + half, v.scale_vector(twiddle, v.subtract(a, b)))
                    i += 2 * half
            half //= 2


@compile_kernel
def _transform_forward(strips: Array, twiddles: Array) -> None:
    """Apply the adjoint of `_transform_inverse`."""
    length = strips.shape[1]
    for base in range(0, len(strips) * length, length):
        half = 1
        while half < length:
            for k in range(half):
                twiddle = twiddles[half + k].conjugate()
                i = base + k
                while i < base + length:
                    a = v.load(strips, i, LANES)
                    b = v.scale_vector(twiddle, v.load(strips, i + half, LANES))
                    v.store(strips, i, v.add(a, b))
                    v.store(strips, i + half, v.subtract(a, b))
                    i += 2 * half
            half *= 2


@compile_kernel
def _transpose(source: Array, target: Array) -> None:
    """Transpose the square tiles that `source` and `target` have in common."""
    for p in range(len(source)):
        for q in range(len(target)):
            source_offset = p * source.shape[1] + q * STRIP_WIDTH
            target_offset = q * target.shape[1] + p * STRIP_WIDTH
            for i in range(STRIP_WIDTH):
                for j in range(STRIP_WIDTH):
                    value = v.load(source, (source_offset + j) * STRIP_WIDTH + i, (0,))
                    v.store(target, (target_offset + i) * STRIP_WIDTH + j, value)


@compile_kernel
def _compute_field_gradient(
    fields: Array, amplitudes: Array, gain: float, weight: float
) -> tuple[float, ...]:
    """Overwrite `fields` with the gradient, and return the sums of `compute_amplitude_loss`."""
    real = amplitudes.dtype.type
    normalization = real(len(fields) ** -0.5)
    components = fields.view(amplitudes.dtype)
    scale = gain * weight * normalization * normalization
    loss = gain_gradient = power = real(0)
    for i in range(len(amplitudes)):
        x, y = components[2 * i], components[2 * i + 1]
        modulus = normalization * np.sqrt(x * x + y * y)
        residual = gain * modulus - amplitudes[i]
        loss += residual * residual
        gain_gradient += residual * modulus
        power += modulus * modulus
        factor = scale * residual / (modulus + real(TINY))
        components[2 * i], components[2 * i + 1] = x * factor, y * factor
    return loss, gain_gradient, power
