"""Few-view CT beside scikit-image."""

import numpy as np

from altmin.imaging import ct
from altmin.metrics import relative_error
from altmin.operators import Radon
from benchmarks.harness import Skip, case, get_data_path, import_peer, time_runners


def load_head(path):
    """Attenuation relative to water, averaged to 256 × 256 and cut to the inscribed circle."""
    stored = np.load(path)
    image = np.maximum(stored["hu"] + 1000.0, 0) / 1000 * stored["fov"]
    return image.reshape(256, 2, 256, 2).mean((1, 3)) * Radon(256, [0]).disc


def import_skimage_transform():
    if not (module := import_peer("skimage.transform")):
        raise Skip("scikit-image makes the projections")
    return module


def simulate_sinogram(image, views, noise=0.0, seed=0):
    """A sinogram and its angles. `noise` is relative to the sinogram's root mean square."""
    angles = np.arange(views) * 180 / views
    sinogram = import_skimage_transform().radon(image, angles)
    level = noise * np.sqrt(np.mean(sinogram**2))
    return sinogram + level * np.random.default_rng(seed).normal(size=sinogram.shape), angles


def _compare_methods(views, noise):
    image = load_head(get_data_path("imaging/ct_head.npz"))
    sinogram, angles = simulate_sinogram(image, views, noise)

    def run_sart():
        """Ten passes, of which the truth picks the best."""
        passes = [None]
        for _ in range(10):
            last = None if passes[-1] is None else passes[-1].copy()
            passes.append(import_skimage_transform().iradon_sart(sinogram, angles, image=last))
        return min(passes[1:], key=lambda estimate: relative_error(estimate, image))

    print(f"  {views} views, {noise:.0%} noise")
    runners = {
        "altmin": lambda: ct(sinogram, angles).estimate,
        'altmin, method="tv"': lambda: ct(sinogram, angles, method="tv").estimate,
        "scikit-image SART": run_sart,
        "scikit-image FBP": lambda: import_skimage_transform().iradon(sinogram, angles),
    }
    time_runners(
        runners, lambda estimate: f"error {relative_error(estimate, image):.4f}", repeats=1
    )


@case
def few_views():
    """A real head from 22 and 60 views, without noise and with 1%."""
    for noise in (0, 0.01):
        for views in (22, 60):
            _compare_methods(views, noise)


@case
def projector():
    """180 views of a 512 × 512 image."""
    angles, radon = np.arange(180.0), import_skimage_transform().radon
    operator = Radon(512, angles)
    image = np.random.default_rng(0).random((512, 512), np.float32) * operator.disc
    time_runners({"altmin": lambda: operator @ image, "scikit-image": lambda: radon(image, angles)})
