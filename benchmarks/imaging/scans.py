"""The MRI cases that tests and benchmarks share."""

from dataclasses import dataclass

import numpy as np

from altmin.core.arrays import draw_gaussian
from altmin.operators import Fourier
from altmin.synthetic import scans

SERIES = {"brain": "imaging/mri_brain.npz", "dce_abdomen": "imaging/mri_dce_abdomen.npz"}
MASKS, COIL_SCAN = "imaging/mri_masks.npz", "imaging/mri_brain_8coil_kspace.npz"
VARIANTS = ("noise", "heavy_noise", "cartesian", "odd", "coils")


@dataclass
class SimulatedScan:
    truth: np.ndarray
    kspace: np.ndarray
    mask: np.ndarray
    maps: np.ndarray | None = None

    def compute_squared_error(self, estimate):
        """The normalised squared error."""
        return float(np.linalg.norm(estimate - self.truth) / np.linalg.norm(self.truth)) ** 2


def to_kspace(images):
    return Fourier(images.shape[-2:]) @ images


def simulate(truth, mask, maps=None, noise=0.0, seed=0):
    """`noise` is relative to the images' root mean square."""
    coil_images = truth if maps is None else truth[..., None, :, :] * maps
    kspace = to_kspace(coil_images)
    level = noise * float(np.sqrt(np.mean(np.abs(truth) ** 2)))
    kspace += level * draw_gaussian(np.random.default_rng(seed), kspace.shape, kspace.dtype)
    return SimulatedScan(
        truth, kspace * (mask if maps is None else mask[..., None, :, :]), mask, maps
    )


def load_series(data_directory, name, variant):
    """A real series that peaks at one, at so many golden-angle lines or in one of `VARIANTS`."""
    truth = np.load(data_directory / SERIES[name])["frames"]
    truth = (truth / np.abs(truth).max()).astype(np.complex64)
    mask = np.load(data_directory / MASKS)[
        f"{name}_{8 if variant in VARIANTS else variant}"
    ].astype(bool)
    maps, noise = None, {"noise": 0.05, "heavy_noise": 0.25, "coils": 0.02}.get(variant, 0)
    if variant == "odd":
        truth = truth[:-3, 2:-3, 4:-5]
        mask = scans.radial_mask(truth.shape[1:], 10, len(truth))
    elif variant == "cartesian":
        mask = scans.line_mask(truth.shape[1:], truth.shape[1] // 8, len(truth))
    elif variant == "coils":
        maps = scans.coil_sensitivities(truth.shape[1:]).astype(np.complex64)
    return simulate(truth, mask, maps, noise)


def load_coil_scan(data_directory, seed=0):
    """The real scan's k-space, the mask to fit, and a tenth of the samples outside the centre."""
    stored = np.load(data_directory / COIL_SCAN)
    kspace, mask = stored["kspace"], stored["mask"].astype(bool)
    is_held_out = mask & (np.random.default_rng(seed).random(mask.shape) < 0.1)
    is_held_out[tuple(slice(side // 2 - 12, side // 2 + 12) for side in mask.shape)] = False
    return kspace / np.abs(kspace).max(), mask & ~is_held_out, is_held_out
