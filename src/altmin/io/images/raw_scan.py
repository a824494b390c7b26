"""Raw MRI data in a canonical axis order, independent of the file format."""

from dataclasses import dataclass, field

import numpy as np

from altmin.core.arrays import Array

AXES = ("slices", "frames", "coils", "y", "x")


@dataclass(eq=False)
class RawScan:
    """Every array has the five `AXES`, of length one where it does not vary.

    With a trajectory, y and x count readouts and their samples, and its (ky, kx) is a sixth axis.
    """

    kspace: Array
    mask: Array | None = None
    sensitivities: Array | None = None
    trajectory: Array | None = None
    calibration: Array | None = None
    """K-space that is used only to estimate the sensitivities."""
    shape: tuple[int, int] | None = None
    """The image's (y, x), for a trajectory."""
    crop: tuple[int, ...] | None = None
    """The (y, x) that remain without the scanner's oversampling."""
    spacing: tuple[float, ...] | None = None
    """A voxel's (z, y, x), in millimetres."""
    notes: list[str] = field(default_factory=list)


def transform_readout_axis(volume: Array) -> Array:
    """Turn 3-D k-space into 2-D slices, by an inverse FFT along the first axis (the readout)."""
    from scipy.fft import fftshift, ifft, ifftshift

    return fftshift(ifft(ifftshift(volume, 0), axis=0, norm="ortho", overwrite_x=True), 0)


def crop_images(images: Array, crop: tuple[int, ...] | None) -> Array:
    """Return the central `crop`, (y, x), of `images`; all of them if `crop` is None."""
    image_shape = np.array(images.shape[-2:])
    crop_shape = np.minimum(crop or image_shape, image_shape)
    top, left = image_shape // 2 - crop_shape // 2
    return images[..., top : top + crop_shape[0], left : left + crop_shape[1]]
