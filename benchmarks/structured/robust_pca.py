"""Families for `robust_pca`. The error is that of the low-rank part."""

import numpy as np

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_matrix(rng):
    return gen.draw_low_rank(rng, (gen.draw_size(rng, 40, 70), gen.draw_size(rng, 35, 50)))


def build_problem(truth, values):
    return Problem(bind_solver(altmin.robust_pca, values), truth)


@register_family
def make_shifted_runs(rng):
    """Each sensor (row) has a constant offset during one contiguous interval."""
    truth = draw_matrix(rng)
    is_outlier = gen.draw_run_mask(rng, truth.shape, rng.uniform(0.08, 0.2))
    return build_problem(truth, gen.add_noise(rng, truth) + rng.uniform(2, 6) * is_outlier)


@register_family
def make_photometric_stereo(rng):
    """A Lambertian sphere under many lights, with attached shadows and specular highlights."""
    normals = rng.normal([0, 0, 1], [0.6, 0.6, 0], (gen.draw_size(rng, 80, 140), 3))
    lights = rng.normal([0, 0, 1], [0.6, 0.6, 0], (gen.draw_size(rng, 20, 35), 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    lights /= np.linalg.norm(lights, axis=1, keepdims=True)
    half_vectors = lights + np.array([0, 0, 1])
    half_vectors /= np.linalg.norm(half_vectors, axis=1, keepdims=True)
    truth = lights @ normals.T * rng.uniform(0.5, 1, len(normals))
    highlights = np.maximum(half_vectors @ normals.T, 0) ** rng.uniform(50, 200)
    return build_problem(truth, gen.add_noise(rng, np.maximum(truth, 0) + highlights, 0.002, 0.02))


@register_family
def make_occluded_block(rng):
    """A textured occluder covers the same pixels in consecutive frames."""
    truth = draw_matrix(rng)
    values = gen.add_noise(rng, truth)
    height, width = (int(rng.uniform(0.15, 0.4) * size) for size in truth.shape)
    values[:height, :width] = rng.normal(3, 1, (height, width))
    return build_problem(truth, values)


@register_family
def make_saturated_entries(rng):
    """The largest entries are clipped, so the outliers depend on the values."""
    truth = draw_matrix(rng)
    return build_problem(truth, gen.clip_largest(rng, gen.add_noise(rng, truth, 0.003, 0.03)))


@register_family
def make_sentinel_values(rng):
    """Noise-free columns in different units, in which -999 encodes a missing value."""
    truth = draw_matrix(rng)
    truth *= gen.draw_log_uniform(rng, 0.1, 30, truth.shape[1])
    is_sentinel = rng.random(truth.shape) < rng.uniform(0, 0.25, truth.shape[1])
    return build_problem(truth, np.where(is_sentinel, -999, truth))


@register_family
def make_tiny_constant(rng):
    """A small constant matrix with one wrong entry."""
    truth = np.full((gen.draw_size(rng, 5, 10), gen.draw_size(rng, 6, 10)), 1.0)
    values = truth.copy()
    values.flat[rng.integers(values.size)] = gen.draw_size(rng, 2, 5)
    return build_problem(truth, values)


def add_spikes(rng, values):
    """Corrupt 2% to 10% of the entries by about five times the RMS."""
    is_spike = rng.random(values.shape) < rng.uniform(0.02, 0.1)
    return values + is_spike * rng.normal(0, 5 * gen.compute_rms(values), values.shape)


@register_family
def make_offset_block(rng):
    """A group of sensors shares one offset during one interval."""
    truth = draw_matrix(rng)
    values = gen.add_noise(rng, truth)
    height, width = (int(rng.uniform(0.15, 0.35) * size) for size in truth.shape)
    values[5 : 5 + height, 9 : 9 + width] += rng.uniform(2, 6)
    return build_problem(truth, values)


@register_family
def make_moving_object(rng):
    """A bright object crosses a positive scene of one dimension. Rows are frames."""
    truth = gen.draw_nonnegative_low_rank(rng, (gen.draw_size(rng, 40, 70), 60))
    positions = np.linspace(0, 60, len(truth))[:, None]
    is_covered = np.abs(np.arange(60) - positions) < rng.uniform(2, 6)
    return build_problem(truth, np.where(is_covered, rng.uniform(3, 8), gen.add_noise(rng, truth)))


@register_family
def make_zero_dropouts(rng):
    """Each sensor (column) reports zero during one contiguous outage."""
    truth = gen.draw_nonnegative_low_rank(rng, (gen.draw_size(rng, 50, 90), 30))
    is_outage = gen.draw_run_mask(rng, truth.T.shape, rng.uniform(0.1, 0.3)).T
    return build_problem(truth, np.where(is_outage, 0, gen.add_noise(rng, truth)))


@register_family
def make_cast_shadows(rng):
    """Shadows multiply a run in each row by 0.3 to 0.6."""
    truth = 1 + gen.draw_nonnegative_low_rank(rng, (gen.draw_size(rng, 40, 70), 50), 2)
    is_shadow = gen.draw_run_mask(rng, truth.shape, rng.uniform(0.1, 0.25))
    shaded = np.where(is_shadow, rng.uniform(0.3, 0.6), 1) * truth
    return build_problem(truth, gen.add_noise(rng, shaded, 0.003, 0.03))


@register_family
def make_uneven_noise(rng):
    """The noise level differs by a factor of 30 among rows, and among columns."""
    truth = draw_matrix(rng)
    rows, cols = (gen.draw_log_uniform(rng, 1, 30, size) for size in truth.shape)
    noise = gen.normalize_rms(np.outer(rows, cols)) * rng.normal(size=truth.shape)
    return build_problem(truth, add_spikes(rng, truth) + rng.uniform(0.05, 0.3) * noise)


@register_family
def make_correlated_noise(rng):
    """Each sensor (column) has autoregressive noise, and spikes."""
    truth = draw_matrix(rng)
    noise = gen.draw_autoregressive(rng, truth.shape, rng.uniform(0.6, 0.97))
    return build_problem(truth, add_spikes(rng, truth) + rng.uniform(0.03, 0.2) * noise)


@register_family
def make_heavy_tailed_noise(rng):
    """No gap separates the noise from the outliers."""
    truth = draw_matrix(rng)
    return build_problem(truth, gen.add_heavy_tailed_noise(rng, truth))


@register_family
def make_cosmic_rays(rng):
    """Photon counts of mixed spectra, with positive spikes."""
    truth = rng.gamma(1, size=(gen.draw_size(rng, 40, 70), 3)) @ gen.draw_spectra(rng, 3, 60)
    spikes = (rng.random(truth.shape) < 0.02) * rng.uniform(3, 20, truth.shape)
    return build_problem(truth, gen.add_photon_noise(rng, truth, 5, 500) + spikes)


@register_family
def make_decaying_spectrum(rng):
    """The singular values follow a power law, so no rank is exact."""
    left, right = (np.linalg.qr(rng.normal(size=(size, 40)))[0] for size in (70, 40))
    truth = gen.normalize_rms(left * np.arange(1, 41) ** -rng.uniform(1, 2.5) @ right.T)
    return build_problem(truth, add_spikes(rng, gen.add_noise(rng, truth, 0.003, 0.05)))


@register_family
def make_coherent_factors(rng):
    """Log-normal row and column sizes concentrate the signal in few entries."""
    truth = draw_matrix(rng)
    rows, cols = (rng.lognormal(0, 0.9, size) for size in truth.shape)
    truth = gen.normalize_rms(truth * np.outer(rows, cols))
    return build_problem(truth, add_spikes(rng, gen.add_noise(rng, truth)))


@register_family
def make_clustered_rows(rng):
    """Each cluster of rows raises its own group of columns above a baseline."""
    row_labels, column_labels = (rng.integers(3, size=size) for size in (60, 45))
    truth = 1 + (row_labels[:, None] == column_labels) * rng.uniform(1, 3, 45)
    truth *= rng.uniform(0.5, 1.5, (60, 1))
    return build_problem(truth, add_spikes(rng, gen.add_noise(rng, truth)))


@register_family
def make_failed_sensors(rng):
    """A few whole columns hold only noise."""
    truth = draw_matrix(rng)
    values = gen.add_noise(rng, truth)
    count = gen.draw_size(rng, 1, 4)
    values[:, :count] = rng.normal(0, rng.uniform(1, 5), (len(truth), count))
    return build_problem(truth, values)


@register_family
def make_staggered_records(rng):
    """Each row is observed only in a band around the diagonal, and has spikes."""
    truth = draw_matrix(rng)
    rows, cols = (np.linspace(0, 1, size) for size in truth.shape)
    is_observed = np.abs(rows[:, None] - cols) < rng.uniform(0.25, 0.5)
    values = add_spikes(rng, gen.add_noise(rng, truth))
    return build_problem(truth, np.where(is_observed, values, np.nan))


@register_family
def make_repeated_rows(rng):
    """A few noise-free integer rows repeat, and some entries are mistyped."""
    prototypes = rng.integers(1, 10, (gen.draw_size(rng, 1, 3), gen.draw_size(rng, 10, 25)))
    truth = prototypes[np.arange(gen.draw_size(rng, 15, 40)) % len(prototypes)].astype(float)
    return build_problem(truth, truth + 10 * (rng.random(truth.shape) < 0.03))


@register_family
def make_stuck_sensors(rng):
    """A few sensors (columns) hold one reading for up to half of the record."""
    truth = gen.draw_low_rank(rng, (gen.draw_size(rng, 80, 140), gen.draw_size(rng, 15, 25)), 3)
    values = gen.add_noise(rng, truth)
    for column in range(gen.draw_size(rng, 3, 6)):
        is_stuck = gen.draw_run_mask(rng, (len(truth),), rng.uniform(0.2, 0.5))
        values[is_stuck, column] = values[is_stuck, column][0]
    return build_problem(truth, values)
