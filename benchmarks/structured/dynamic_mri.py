"""Families for `imaging.dynamic_mri`. The error is that of the complex series."""

import numpy as np

from altmin import imaging
from altmin.synthetic.scans import line_mask, radial_mask
from benchmarks.structured import generators as gen
from benchmarks.structured.kspace import compute_kspace, draw_anatomy
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_series(rng):
    return draw_anatomy(rng, frame_count=gen.draw_size(rng, 6, 10))


def build_problem(rng, truth, mask):
    kspace = gen.add_noise(rng, compute_kspace(truth))
    return Problem(bind_solver(imaging.dynamic_mri, kspace * mask, mask), truth)


@register_family
def make_golden_angle(rng):
    """Contrast uptake, from 6 to 20 gridded golden-angle spokes per frame."""
    truth = draw_series(rng)
    mask = radial_mask(truth.shape[1:], gen.draw_size(rng, 6, 20), len(truth))
    return build_problem(rng, truth, mask)


@register_family
def make_fixed_mask(rng):
    """Every frame samples the same rows, so no frame fills another's gaps."""
    truth = draw_series(rng)
    mask = line_mask(truth.shape[1:], int(rng.uniform(0.3, 0.7) * truth.shape[1]), rng=rng)
    return build_problem(rng, truth, mask)


@register_family
def make_free_breathing(rng):
    """Respiration translates the anatomy by up to three pixels between frames."""
    series = draw_series(rng)
    shifts = np.rint(rng.uniform(1, 3) * np.sin(rng.uniform(0.7, 1.5) * np.arange(len(series))))
    truth = np.array([np.roll(series[index], int(shift), 0) for index, shift in enumerate(shifts)])
    mask = line_mask(truth.shape[1:], int(rng.uniform(0.3, 0.6) * truth.shape[1]), len(truth), rng)
    return build_problem(rng, truth, mask)


@register_family
def make_interleaved_lattice(rng):
    """A sheared k-t lattice with an acceleration of 2 to 4, and four central training rows."""
    truth = draw_series(rng)
    frames, rows, _ = np.indices(truth.shape)
    is_training_row = np.abs(rows - truth.shape[1] // 2 + 0.5) < 2
    mask = ((rows + frames) % gen.draw_size(rng, 2, 4) == 0) | is_training_row
    return build_problem(rng, truth, mask)


@register_family
def make_keyhole(rng):
    """The first frame is fully sampled, and the others have only their central rows."""
    truth = draw_series(rng)
    frames, rows, _ = np.indices(truth.shape)
    mask = (frames == 0) | (np.abs(rows / truth.shape[1] - 0.5) < rng.uniform(0.1, 0.25))
    return build_problem(rng, truth, mask)


@register_family
def make_dropped_frames(rng):
    """Arrhythmia rejection discards one or two whole frames."""
    truth = draw_series(rng)
    mask = radial_mask(truth.shape[1:], gen.draw_size(rng, 15, 30), len(truth))
    mask[rng.choice(len(truth), gen.draw_size(rng, 1, 2), replace=False)] = False
    return build_problem(rng, truth, mask)
