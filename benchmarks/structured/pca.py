"""Families for `pca`. The estimate and the truth both include the column means."""

import numpy as np
import scipy.sparse as sp

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_shape(rng):
    return gen.draw_size(rng, 80, 160), gen.draw_size(rng, 25, 50)


def build_problem(truth, values):
    return Problem(bind_solver(altmin.pca, values), truth)


@register_family
def make_overdispersed_counts(rng):
    """Sequencing reads: negative binomial counts with uneven expression levels."""
    shape = draw_shape(rng)
    truth = gen.draw_nonnegative_low_rank(rng, shape) * rng.lognormal(2, 1, shape[1])
    dispersion = gen.draw_log_uniform(rng, 3, 50)
    return build_problem(truth, rng.poisson(rng.gamma(dispersion, truth / dispersion)))


@register_family
def make_noisy_channels(rng):
    """An electrode array in which a few channels are 5 to 20 times as noisy as the others."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    noise_levels = np.full(truth.shape[1], rng.uniform(0.05, 0.15))
    noise_levels[: gen.draw_size(rng, 1, 5)] *= rng.uniform(5, 20)
    return build_problem(truth, rng.normal(truth, noise_levels))


@register_family
def make_autocorrelated_noise(rng):
    """Time series (rows are times) with independent AR(1) noise in each channel."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    noise = gen.draw_autoregressive(rng, truth.shape, rng.uniform(0.6, 0.95))
    return build_problem(truth, truth + rng.uniform(0.1, 0.5) * noise)


@register_family
def make_heavy_tailed_noise(rng):
    """A factor model with Student's t noise."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    return build_problem(truth, gen.add_heavy_tailed_noise(rng, truth))


@register_family
def make_power_law_spectrum(rng):
    """Brownian sample paths, whose singular values decay with no gap."""
    truth = rng.normal(size=draw_shape(rng)).cumsum(axis=1)
    return build_problem(truth, gen.add_noise(rng, truth, 0.03, 0.3))


@register_family
def make_few_samples(rng):
    """A pilot study of 4 to 8 samples, with some constant columns."""
    truth = gen.draw_low_rank(rng, (gen.draw_size(rng, 4, 8), gen.draw_size(rng, 6, 30)), rank=1)
    values = gen.add_noise(rng, truth, 0.03, 0.3)
    truth[:, :2] = values[:, :2] = 1
    return build_problem(truth, values)


@register_family
def make_poisson_topics(rng):
    """Sparse word counts from a few topics."""
    row_count, column_count = draw_shape(rng)
    topics = rng.dirichlet(np.full(2 * column_count, 0.1), gen.draw_size(rng, 3, 5))
    proportions = rng.dirichlet(np.full(len(topics), 0.2), row_count)
    truth = gen.draw_log_uniform(rng, 40, 400) * proportions @ topics
    return build_problem(truth, sp.csr_array(rng.poisson(truth)))


@register_family
def make_mixed_units(rng):
    """Columns in units that span six decades, each with its own signal-to-noise ratio."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    units = gen.draw_log_uniform(rng, 1e-3, 1e3, truth.shape[1])
    noise_levels = gen.draw_log_uniform(rng, 0.03, 0.5, truth.shape[1])
    return build_problem(truth * units, rng.normal(truth, noise_levels) * units)


@register_family
def make_uneven_exposures(rng):
    """Spectra whose noise level differs by exposure (row) and by wavelength (column)."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    noise_levels = np.outer(*(rng.lognormal(0, 0.8, size) for size in truth.shape))
    return build_problem(truth, rng.normal(truth, rng.uniform(0.05, 0.3) * noise_levels))


@register_family
def make_cosmic_rays(rng):
    """Large positive spikes in up to 3% of the entries."""
    truth = gen.draw_nonnegative_low_rank(rng, draw_shape(rng))
    spikes = (rng.random(truth.shape) < gen.draw_log_uniform(rng, 1e-3, 0.03)) * rng.lognormal(
        3, 1, truth.shape
    )
    return build_problem(truth, gen.add_noise(rng, truth) + spikes)


@register_family
def make_rare_cluster(rng):
    """A strong component on a few rows and columns, which is signal, under uneven noise."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    truth[: gen.draw_size(rng, 3, 8), : gen.draw_size(rng, 3, 6)] += rng.uniform(5, 30)
    return build_problem(truth, rng.normal(truth, rng.uniform(0.02, 0.2, truth.shape[1])))


@register_family
def make_rank_given_with_uneven_noise(rng):
    """A rank that is given, and off by up to 2, with noise that differs by column."""
    truth = gen.draw_low_rank(rng, draw_shape(rng), rank=3)
    values = rng.normal(truth, 0.1 * rng.lognormal(0, 1, truth.shape[1]))
    return Problem(bind_solver(altmin.pca, values, gen.draw_size(rng, 2, 5)), truth)


@register_family
def make_few_columns(rng):
    """A long table of 6 to 10 indicators with unequal noise, as in factor analysis."""
    truth = gen.draw_low_rank(rng, (300, gen.draw_size(rng, 6, 10)), rank=2)
    return build_problem(
        truth, rng.normal(truth, gen.draw_log_uniform(rng, 0.03, 0.5, truth.shape[1]))
    )


@register_family
def make_smooth_noise_across_columns(rng):
    """Channels whose noise is correlated with that of their neighbours."""
    truth = gen.draw_low_rank(rng, draw_shape(rng))
    noise = gen.draw_autoregressive(rng, truth.shape, rng.uniform(0.4, 0.9), axis=1)
    return build_problem(truth, truth + rng.uniform(0.1, 0.4) * noise)


@register_family
def make_resampled_rows(rng):
    """A bootstrap sample: rows drawn with replacement, each copy with the same noise."""
    truth = gen.draw_low_rank(rng, (gen.draw_size(rng, 12, 80), gen.draw_size(rng, 20, 50)))
    rows = rng.integers(len(truth), size=2 * len(truth))
    return build_problem(truth[rows], gen.add_noise(rng, truth, 0.05, 0.4)[rows])


@register_family
def make_shifting_peak(rng):
    """A peak at a different position in each spectrum: smooth signal of no exact rank."""
    row_count, column_count = draw_shape(rng)
    offsets = np.linspace(0, 1, 2 * column_count) - rng.random((row_count, 1))
    truth = np.exp(-0.5 * (offsets / rng.uniform(0.03, 0.1)) ** 2)
    return build_problem(truth, gen.add_noise(rng, truth, 0.03, 0.2))
