"""Families for `matrix_completion`. The error covers all entries, observed or not."""

import numpy as np
from scipy.special import expit

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_shape(rng):
    return gen.draw_size(rng, 40, 60), gen.draw_size(rng, 25, 40)


def draw_mask(rng, shape):
    return rng.random(shape) < rng.uniform(0.45, 0.7)


def build_problem(truth, values, is_observed):
    observed = np.where(is_observed, values, np.nan)
    return Problem(bind_solver(altmin.matrix_completion, observed), truth)


@register_family
def make_band(rng):
    """Feature tracks: each point is visible only in neighbouring frames."""
    size = gen.draw_size(rng, 36, 50)
    truth = gen.draw_low_rank(rng, (size, size), rank=3)
    rows, columns = np.indices(truth.shape)
    is_observed = np.abs(rows - columns) <= gen.draw_size(rng, 5, 12)
    return build_problem(truth, gen.add_noise(rng, truth, 0.001, 0.03), is_observed)


@register_family
def make_dropout(rng):
    """A longitudinal study: each subject is observed until a random dropout time."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    row_count, column_count = truth.shape
    visit_counts = rng.integers(6, column_count + 8, (row_count, 1))
    return build_problem(truth, gen.add_noise(rng, truth), np.arange(column_count) < visit_counts)


@register_family
def make_panel_block(rng):
    """Synthetic control: trending series, with the late periods of treated units hidden."""
    row_count, period_count = draw_shape(rng)
    trends = rng.normal(0.1, 1, (3, period_count)).cumsum(axis=1)
    truth = rng.normal(1, 1, (row_count, 3)) @ trends
    is_observed = np.ones(truth.shape, bool)
    is_observed[: row_count // 3, int(period_count * rng.uniform(0.4, 0.7)) :] = False
    return build_problem(truth, gen.add_noise(rng, truth), is_observed)


@register_family
def make_linked_surveys(rng):
    """Two questionnaires for separate samples, with 0 to 6 anchor questions in common."""
    truth = gen.draw_low_rank(rng, draw_shape(rng), rank=3)
    rows, columns = np.indices(truth.shape)
    split_column = truth.shape[1] // 2
    in_first_form = columns < split_column + gen.draw_size(rng, 0, 6)
    is_observed = np.where(rows < len(truth) // 2, in_first_form, columns >= split_column)
    return build_problem(truth, gen.add_noise(rng, truth), is_observed)


@register_family
def make_detection_limit(rng):
    """Assays: values below a detection limit are missing."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    values = gen.add_noise(rng, truth, 0.03, 0.3)
    return build_problem(truth, values, values > np.quantile(values, rng.uniform(0.3, 0.6)))


@register_family
def make_self_selected_ratings(rng):
    """Whole-star ratings, which are likelier for popular items and for items that a user likes."""
    preferences = gen.draw_low_rank(rng, draw_shape(rng), rank=2)
    truth = 3 + 0.7 * preferences
    ratings = np.clip(np.rint(truth + rng.normal(0, rng.uniform(0.2, 0.6), truth.shape)), 1, 5)
    log_odds = rng.uniform(1, 2) * (ratings - 3.5) + rng.normal(size=truth.shape[1])
    return build_problem(truth, ratings, rng.random(truth.shape) < expit(log_odds))


@register_family
def make_uneven_noise(rng):
    """A sensor network whose noise level varies by sensor (row) over a factor of 30."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    noise_levels = gen.draw_log_uniform(rng, 0.02, 0.6, (len(truth), 1))
    return build_problem(truth, rng.normal(truth, noise_levels), draw_mask(rng, truth.shape))


@register_family
def make_heavy_tailed_noise(rng):
    """Asset returns with Student's t noise."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    values = gen.add_heavy_tailed_noise(rng, truth)
    return build_problem(truth, values, draw_mask(rng, truth.shape))


@register_family
def make_sensor_outages(rng):
    """A smooth travelling wave of no exact rank, with one long outage for each sensor."""
    sensor_count, time_count = draw_shape(rng)
    delays = np.linspace(0, 1, time_count) - rng.random((sensor_count, 1))
    truth = 1 / (1 + (delays / rng.uniform(0.1, 0.3)) ** 2)
    is_missing = gen.draw_run_mask(rng, truth.shape, rng.uniform(0.15, 0.45))
    return build_problem(truth, gen.add_noise(rng, truth, 0.003, 0.03), ~is_missing)


@register_family
def make_repeated_rows(rng):
    """Noise-free float32 records that are copies of a few templates."""
    row_count, column_count = draw_shape(rng)
    templates = rng.integers(1, 10, (gen.draw_size(rng, 1, 4), column_count))
    truth = rng.choice(templates, row_count).astype(np.float32)
    observed = np.where(draw_mask(rng, truth.shape), truth, np.nan)
    return Problem(bind_solver(altmin.matrix_completion, observed), truth, is_single_precision=True)


@register_family
def make_tiny_table(rng):
    """A hand-entered table of at most 8 × 5 values, rounded to one decimal."""
    shape = gen.draw_size(rng, 4, 8), gen.draw_size(rng, 3, 5)
    truth = np.outer(rng.uniform(1, 3, shape[0]), rng.uniform(1, 3, shape[1]))
    return build_problem(truth, gen.add_noise(rng, truth).round(1), rng.random(shape) < 0.8)


@register_family
def make_local_distances(rng):
    """Sensor localisation: noise-free squared distances, known only within radio range."""
    positions = rng.random((gen.draw_size(rng, 30, 45), 2))
    truth = ((positions[:, None] - positions) ** 2).sum(axis=2)
    return build_problem(truth, truth, truth < rng.uniform(0.4, 0.8) ** 2)


def draw_band_mask(rng, shape):
    rows, columns = np.indices(shape)
    return np.abs(rows / shape[0] - columns / shape[1]) <= rng.uniform(0.12, 0.3)


@register_family
def make_staircase(rng):
    """A rotating panel: each cohort answers a window of questions that overlaps the next one's."""
    truth = gen.draw_low_rank(rng, (60, 40))
    rows, columns = np.indices(truth.shape)
    offsets = columns - 7 * (rows // 12)
    is_observed = (offsets >= 0) & (offsets < gen.draw_size(rng, 12, 16))
    return build_problem(truth, gen.add_noise(rng, truth, 0.003, 0.2), is_observed)


@register_family
def make_noisy_band(rng):
    """A wide band of a non-negative matrix, with strong noise."""
    truth = gen.draw_nonnegative_low_rank(rng, draw_shape(rng))
    values = gen.add_noise(rng, truth, 0.03, 0.3)
    return build_problem(truth, values, draw_band_mask(rng, truth.shape))


@register_family
def make_kernel_band(rng):
    """A smooth kernel of no exact rank, known only near its diagonal."""
    shape = draw_shape(rng)
    distances = np.linspace(0, 1, shape[0])[:, None] - np.linspace(0, 1, shape[1])
    truth = np.exp(-((distances / rng.uniform(0.2, 0.8)) ** 2))
    return build_problem(truth, gen.add_noise(rng, truth, 0.001, 0.03), draw_band_mask(rng, shape))


@register_family
def make_run_off_triangle(rng):
    """Insurance claims: later accident years lack the later development years."""
    size = gen.draw_size(rng, 10, 30)
    delays = np.arange(1, size + 1) / size
    rates = rng.uniform(2, 5, (size, 1))
    truth = rng.lognormal(0, 0.3, (size, 1)) * (1 - np.exp(-rates * delays))
    is_observed = np.add.outer(np.arange(size), np.arange(size)) < size
    return build_problem(truth, gen.add_noise(rng, truth, 0.003, 0.05), is_observed)


@register_family
def make_random_walk_panel(rng):
    """Series with a common trend and separate random walks, and a hidden late block."""
    row_count, period_count = draw_shape(rng)
    steps = rng.normal(size=(row_count, period_count)) + rng.normal(0.3, 1, period_count)
    truth = steps.cumsum(axis=1)
    is_observed = np.ones(truth.shape, bool)
    is_observed[: row_count // 3, int(period_count * rng.uniform(0.4, 0.8)) :] = False
    return build_problem(truth, gen.add_noise(rng, truth), is_observed)


@register_family
def make_correlated_noise(rng):
    """Sensors whose noise drifts along each row."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    noise = gen.draw_autoregressive(rng, truth.shape, rng.uniform(0.6, 0.95), axis=1)
    values = truth + gen.draw_log_uniform(rng, 0.05, 0.3) * noise
    return build_problem(truth, values, draw_mask(rng, truth.shape))


@register_family
def make_counts(rng):
    """Poisson counts whose zeros may not be recorded."""
    truth = gen.draw_nonnegative_low_rank(rng, draw_shape(rng))
    values = gen.add_photon_noise(rng, truth, 2, 30)
    is_recorded = (values > 0) | (rng.random() < 0.5)
    return build_problem(truth, values, draw_mask(rng, truth.shape) & is_recorded)


@register_family
def make_gross_errors(rng):
    """A few entries with a misplaced decimal point, and `robust` not set."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    factors = np.where(rng.random(truth.shape) < rng.uniform(0.003, 0.03), 10, 1)
    return build_problem(truth, factors * gen.add_noise(rng, truth), draw_mask(rng, truth.shape))


@register_family
def make_shifted_runs(rng):
    """Some sensors have an offset during one contiguous period."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    offsets = rng.normal(0, 2, (len(truth), 1)) * (rng.random((len(truth), 1)) < 0.3)
    values = gen.add_noise(rng, truth) + offsets * gen.draw_run_mask(rng, truth.shape, 0.15)
    return build_problem(truth, values, draw_mask(rng, truth.shape))


@register_family
def make_coherent_factors(rng):
    """Trade flows, in which a few rows and columns hold most of the energy."""
    shape = draw_shape(rng)
    sizes = np.outer(rng.lognormal(0, 1, shape[0]), rng.lognormal(0, 1, shape[1]))
    truth = sizes * gen.draw_low_rank(rng, shape)
    return build_problem(truth, gen.add_noise(rng, truth), rng.random(shape) < 0.4)


@register_family
def make_decaying_spectrum(rng):
    """Singular values that follow a power law."""
    row_count, column_count = draw_shape(rng)
    scales = np.arange(1, column_count + 1) ** -rng.uniform(1, 2)
    left = rng.normal(size=(row_count, column_count)) * scales
    truth = left @ rng.normal(size=(column_count, column_count))
    return build_problem(truth, gen.add_noise(rng, truth), draw_mask(rng, truth.shape))


@register_family
def make_saturated(rng):
    """A detector that clips its largest values, or reports them as missing."""
    truth = gen.draw_nonnegative_low_rank(rng, draw_shape(rng))
    values = gen.add_noise(rng, truth)
    clipped = gen.clip_largest(rng, values)
    is_recorded = (clipped == values) | (rng.random() < 0.5)
    return build_problem(truth, clipped, draw_mask(rng, truth.shape) & is_recorded)


@register_family
def make_replicates(rng):
    """Repeated noisy measurements of one profile."""
    row_count, column_count = draw_shape(rng)
    truth = np.tile(rng.uniform(1, 3, column_count), (row_count, 1))
    return build_problem(truth, gen.add_noise(rng, truth), draw_mask(rng, truth.shape))
