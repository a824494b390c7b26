"""Families for `imaging.separate_background`. The error is that of the background frames."""

import numpy as np
from scipy import ndimage

from altmin import imaging, synthetic
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_clip(rng, **settings):
    """Return the frames and the true background, as floats of shape (frames, y, x)."""
    shape = gen.draw_size(rng, 24, 32), gen.draw_size(rng, 32, 44)
    frame_count = gen.draw_size(rng, 30, 50)
    noise = rng.uniform(1, 6)
    frames, background, _ = synthetic.clip(frame_count, shape, noise=noise, rng=rng, **settings)
    return frames.astype(float), background


def build_problem(frames, background):
    solve = bind_solver(imaging.separate_background, frames)
    return Problem(solve, background.reshape(len(background), -1))


@register_family
def make_outdoor_scene(rng):
    """Drifting daylight and swaying foliage."""
    return build_problem(*draw_clip(rng, light=rng.uniform(0.1, 0.4), sway=rng.uniform(0.3, 2)))


@register_family
def make_parked_vehicle(rng):
    """An object stops in the scene for the last 25% to 70% of the frames."""
    frames, background = draw_clip(rng)
    first_frame = int(rng.uniform(0.3, 0.75) * len(frames))
    region = np.s_[first_frame:, 5:14, 8:22]
    frames[region] += rng.uniform(50, 100)
    return build_problem(frames, background)


@register_family
def make_camera_shake(rng):
    """Wind displaces the camera by up to about a pixel in each frame."""
    frames, background = draw_clip(rng)
    shifts = rng.normal(0, rng.uniform(0.2, 1.2), (len(frames), 2))
    for index, shift in enumerate(shifts):
        frames[index] = ndimage.shift(frames[index], shift, mode="nearest")
        background[index] = ndimage.shift(background[index], shift, mode="nearest")
    return build_problem(frames, background)


@register_family
def make_night_scene(rng):
    """Photon noise at 10 to 200 counts per pixel, under flickering lamps."""
    frames, background = draw_clip(rng)
    flicker = 1 + 0.15 * np.sin(rng.uniform(1, 3) * np.arange(len(frames)))[:, None, None]
    return build_problem(gen.add_photon_noise(rng, flicker * frames, 10, 200), flicker * background)


@register_family
def make_departing_vehicle(rng):
    """A uniform object stands in the scene for the first 30% to 80% of the frames."""
    frames, background = draw_clip(rng, light=rng.uniform(0, 0.2))
    region = np.s_[: int(rng.uniform(0.3, 0.8) * len(frames)), 10:20, 14:26]
    frames[region] = rng.normal(rng.choice([30, 210]), 3, frames[region].shape)
    return build_problem(frames, background)


@register_family
def make_cloud_shadows(rng):
    """Smooth shadows drift across the scene, so the background has a high rank."""
    frames, background = draw_clip(rng)
    shading = 1 + rng.uniform(0.03, 0.12) * gen.draw_smooth(rng, frames.shape, (3, 8, 8))
    return build_problem(shading * frames, shading * background)


@register_family
def make_rolling_bands(rng):
    """Interference adds a random offset to each line of each frame."""
    frames, background = draw_clip(rng)
    offsets = rng.normal(0, rng.uniform(2, 8), (*frames.shape[:2], 1))
    return build_problem(frames + offsets, background)
