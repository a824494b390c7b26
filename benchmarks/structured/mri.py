"""Families for `imaging.mri`. One coil gives a complex image, and several give a magnitude."""

import numpy as np

from altmin import imaging
from altmin.metrics import relative_error
from altmin.synthetic.scans import coil_sensitivities, line_mask, phantom, radial_trajectory
from benchmarks.structured import generators as gen
from benchmarks.structured.kspace import compute_kspace, compute_magnitude_error, draw_anatomy
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_line_mask(rng, shape):
    return line_mask(shape, int(rng.uniform(0.55, 0.8) * shape[0]), rng=rng)


def make_parallel_mask(shape, acceleration):
    """Select every `acceleration`-th row, and 12 central calibration rows."""
    rows = np.indices(shape)[0] - shape[0] // 2
    return (rows % acceleration == 0) | (np.abs(rows + 0.5) < 6)


def build_problem(truth, kspace, mask, **keywords):
    metric = relative_error if kspace.ndim == 2 else compute_magnitude_error
    return Problem(bind_solver(imaging.mri, kspace * mask, mask, **keywords), truth, metric)


def sample_trajectory(image, trajectory):
    """Evaluate the Fourier transform of a square `image` at `trajectory`, by direct summation."""
    coordinates = np.arange(len(image)) / len(image) - 0.5
    kernels = np.exp(-2j * np.pi * trajectory[..., None] * coordinates)
    return ((kernels[..., 0, :] @ image) * kernels[..., 1, :]).sum(axis=-1) / len(image)


@register_family
def make_parallel_imaging(rng):
    """A routine scan: uniform undersampling by 2 or 3, with calibration rows and six coils."""
    truth = draw_anatomy(rng)
    kspace = gen.add_noise(rng, compute_kspace(coil_sensitivities(truth.shape, 6) * truth))
    return build_problem(truth, kspace, make_parallel_mask(truth.shape, gen.draw_size(rng, 2, 3)))


@register_family
def make_noisy_coil(rng):
    """One of four coils has 5 to 10 times the noise of the others."""
    truth = draw_anatomy(rng)
    kspace = compute_kspace(coil_sensitivities(truth.shape, 4) * truth)
    noise = rng.uniform(0.02, 0.06) * gen.compute_rms(kspace) * gen.draw_complex(rng, kspace.shape)
    noise[0] *= rng.uniform(5, 10)
    return build_problem(truth, kspace + noise, make_parallel_mask(truth.shape, 2))


@register_family
def make_partial_fourier(rng):
    """Only the first 55% to 80% of the rows are acquired."""
    truth = draw_anatomy(rng)
    mask = np.indices(truth.shape)[0] < rng.uniform(0.55, 0.8) * len(truth)
    return build_problem(truth, gen.add_noise(rng, compute_kspace(truth), 0.005, 0.05), mask)


@register_family
def make_low_resolution(rng):
    """A scout scan of the central rows alone."""
    truth = draw_anatomy(rng)
    mask = np.abs(np.indices(truth.shape)[0] / len(truth) - 0.5) < rng.uniform(0.12, 0.35)
    return build_problem(truth, gen.add_noise(rng, compute_kspace(truth), 0.005, 0.05), mask)


@register_family
def make_spike_noise(rng):
    """Arcing adds a few large spikes to k-space."""
    truth = draw_anatomy(rng)
    kspace = gen.add_noise(rng, compute_kspace(truth))
    mask = draw_line_mask(rng, truth.shape)
    indices = rng.choice(np.flatnonzero(mask), gen.draw_size(rng, 1, 4))
    kspace.flat[indices] += 0.4 * np.abs(kspace).max() * gen.draw_complex(rng, len(indices))
    return build_problem(truth, kspace, mask)


@register_family
def make_patient_motion(rng):
    """The head is displaced by 1 to 3 pixels during one of five interleaved shots."""
    truth = draw_anatomy(rng)
    kspace = compute_kspace(truth)
    frequencies = np.fft.fftshift(np.fft.fftfreq(len(truth)))
    kspace[rng.integers(5) :: 5] *= np.exp(-2j * np.pi * rng.uniform(1, 3) * frequencies)
    return build_problem(truth, gen.add_noise(rng, kspace), draw_line_mask(rng, truth.shape))


@register_family
def make_radial_gradient_delay(rng):
    """Golden-angle spokes that are shifted along the readout by up to half a sample."""
    truth = draw_anatomy(rng)
    trajectory = radial_trajectory(truth.shape, gen.draw_size(rng, 24, 48))
    sample_steps = trajectory[:, 1:2] - trajectory[:, :1]
    delayed_trajectory = trajectory + rng.uniform(0, 0.5) * sample_steps
    kspace = gen.add_noise(rng, sample_trajectory(truth, delayed_trajectory), 0.003, 0.03)
    solve = bind_solver(imaging.mri, kspace, trajectory=trajectory, shape=truth.shape)
    return Problem(solve, truth)


@register_family
def make_radial_sharp_edges(rng):
    """Spokes miss the corners of k-space, where an image with sharp edges has much energy."""
    truth = phantom((8 * gen.draw_size(rng, 4, 6),) * 2)
    trajectory = radial_trajectory(truth.shape, gen.draw_size(rng, 24, 80))
    kspace = gen.add_noise(rng, sample_trajectory(truth, trajectory), 0.001, 0.03)
    return Problem(
        bind_solver(imaging.mri, kspace, trajectory=trajectory, shape=truth.shape), truth
    )


@register_family
def make_central_square(rng):
    """A reduced matrix: 40% to 80% of each axis."""
    truth = draw_anatomy(rng)
    mask = np.abs(np.indices(truth.shape) / len(truth) - 0.5).max(0) < rng.uniform(0.2, 0.4)
    return build_problem(truth, gen.add_noise(rng, compute_kspace(truth), 0.005, 0.05), mask)


@register_family
def make_known_coils(rng):
    """Uniform undersampling by 2 to 4 without calibration rows, and 2 to 8 known coil maps."""
    truth = draw_anatomy(rng)
    maps = coil_sensitivities(truth.shape, gen.draw_size(rng, 2, 8))
    mask = (np.indices(truth.shape)[0] - len(truth) // 2) % gen.draw_size(rng, 2, 4) == 0
    kspace = gen.add_noise(rng, compute_kspace(maps * truth), 0.003, 0.05)
    return build_problem(truth, kspace, mask, sensitivities=maps)


@register_family
def make_stale_coil_maps(rng):
    """The coils moved by 1 to 4 pixels after their maps were measured."""
    truth = draw_anatomy(rng)
    size = len(truth)
    shift = gen.draw_size(rng, 1, 4)
    maps = coil_sensitivities((size + shift, size), 4)
    kspace = gen.add_noise(rng, compute_kspace(maps[:, shift:] * truth), 0.005, 0.05)
    mask = make_parallel_mask(truth.shape, gen.draw_size(rng, 2, 3))
    return build_problem(truth, kspace, mask, sensitivities=maps[:, :size])


@register_family
def make_nyquist_ghost(rng):
    """Echo-planar imaging, fully sampled, with a phase error on alternate rows."""
    truth = draw_anatomy(rng)
    kspace = compute_kspace(truth)
    kspace[1::2] *= np.exp(1j * rng.uniform(0.1, 0.6))
    return build_problem(truth, gen.add_noise(rng, kspace, 0.005, 0.05), np.ones(truth.shape, bool))


@register_family
def make_phase_instability(rng):
    """Each row has a random phase error, as in multi-shot diffusion imaging."""
    truth = draw_anatomy(rng)
    phases = rng.normal(0, rng.uniform(0.1, 0.5), (len(truth), 1))
    kspace = gen.add_noise(rng, compute_kspace(truth) * np.exp(1j * phases), 0.005, 0.05)
    return build_problem(truth, kspace, draw_line_mask(rng, truth.shape))


@register_family
def make_full_sampling(rng):
    """Every sample is measured, with 1% to 30% noise."""
    truth = draw_anatomy(rng)
    kspace = gen.add_noise(rng, compute_kspace(truth), 0.01, 0.3)
    return build_problem(truth, kspace, np.ones(truth.shape, bool))


@register_family
def make_zero_filling(rng):
    """The method "zero_filled", on 60% to 100% of the rows."""
    truth = draw_anatomy(rng)
    mask = line_mask(truth.shape, round(rng.uniform(0.6, 1) * len(truth)), rng=rng)
    return build_problem(
        truth, gen.add_noise(rng, compute_kspace(truth)), mask, method="zero_filled"
    )
