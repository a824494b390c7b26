"""Families for `nmf`. The error is that of the product of the factors."""

import numpy as np

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_shape(rng):
    return gen.draw_size(rng, 40, 70), gen.draw_size(rng, 25, 40)


def draw_mixtures(rng):
    sample_count, channel_count = draw_shape(rng)
    rank = gen.draw_size(rng, 2, 4)
    return rng.dirichlet(np.ones(rank), sample_count) @ gen.draw_spectra(rng, rank, channel_count)


def build_problem(truth, values):
    return Problem(bind_solver(altmin.nmf, np.maximum(values, 0)), truth)


@register_family
def make_topic_counts(rng):
    """Word counts of documents with uneven lengths, from a few topics."""
    document_count, word_count = draw_shape(rng)
    topics = rng.dirichlet(np.full(word_count, 0.3), gen.draw_size(rng, 3, 5))
    proportions = rng.dirichlet(np.full(len(topics), 0.5), document_count)
    truth = rng.lognormal(rng.uniform(4, 6), 0.7, (document_count, 1)) * proportions @ topics
    return build_problem(truth, rng.poisson(truth))


@register_family
def make_overlapping_spectra(rng):
    """Hyperspectral mixtures of overlapping spectra, with noise that is clipped at zero."""
    truth = draw_mixtures(rng)
    return build_problem(truth, gen.add_noise(rng, truth, 0.02, 0.3))


@register_family
def make_speckle(rng):
    """A power spectrogram that averages few periodograms: multiplicative gamma noise."""
    truth = gen.draw_nonnegative_low_rank(rng, draw_shape(rng))
    average_count = gen.draw_size(rng, 2, 30)
    return build_problem(truth, rng.gamma(average_count, truth / average_count))


@register_family
def make_saturation_as_missing(rng):
    """Mixtures in which the saturated peaks are marked as missing."""
    truth = draw_mixtures(rng)
    values = gen.add_noise(rng, truth)
    values[values > np.quantile(values, rng.uniform(0.75, 0.95))] = np.nan
    return build_problem(truth, values)


@register_family
def make_binary_blocks(rng):
    """Noise-free membership data: repeated 0/1 rows, some of them all zero."""
    row_count, column_count = draw_shape(rng)
    templates = rng.random((gen.draw_size(rng, 3, 6), column_count)) < 0.3
    templates[0] = False
    truth = rng.choice(templates, row_count).astype(float)
    return build_problem(truth, truth)


@register_family
def make_overdispersed_reads(rng):
    """Negative binomial counts with uneven library sizes and expression levels."""
    shape = draw_shape(rng)
    truth = gen.draw_nonnegative_low_rank(rng, shape) * rng.lognormal(2, 1, shape[1])
    truth *= rng.lognormal(0, 0.5, (shape[0], 1))
    dispersion = gen.draw_log_uniform(rng, 3, 50)
    return build_problem(truth, rng.poisson(rng.gamma(dispersion, truth / dispersion)))


@register_family
def make_hot_pixels(rng):
    """Mixtures with large positive spikes in up to 3% of the entries."""
    truth = draw_mixtures(rng)
    is_hot = rng.random(truth.shape) < gen.draw_log_uniform(rng, 2e-3, 0.03)
    return build_problem(
        truth, gen.add_noise(rng, truth) + is_hot * rng.uniform(2, 20, truth.shape)
    )


@register_family
def make_noisy_bands(rng):
    """Mixtures on a baseline, in which a few bands are 5 to 15 times as noisy as the others."""
    truth = draw_mixtures(rng) + 1
    noise_levels = np.full(truth.shape[1], rng.uniform(0.01, 0.03))
    noise_levels[: gen.draw_size(rng, 1, 5)] *= rng.uniform(5, 15)
    return build_problem(truth, rng.normal(truth, noise_levels))


@register_family
def make_rank_given_wrong(rng):
    """A rank that is given, and off by up to 2, with or without missing entries."""
    truth = gen.draw_nonnegative_low_rank(rng, draw_shape(rng), rank=4)
    values = np.maximum(gen.add_noise(rng, truth), 0)
    values[rng.random(truth.shape) < rng.choice([0, 0.3])] = np.nan
    return Problem(bind_solver(altmin.nmf, values, gen.draw_size(rng, 2, 6)), truth)


@register_family
def make_missing_block(rng):
    """A second batch of samples that lacks a contiguous part of the spectrum."""
    truth = draw_mixtures(rng)
    values = gen.add_noise(rng, truth)
    values[len(truth) // 2 :, int(rng.uniform(0.3, 0.7) * truth.shape[1]) :] = np.nan
    return build_problem(truth, values)


@register_family
def make_detection_limit(rng):
    """Concentrations in which values below the detection limit are marked as missing."""
    truth = gen.draw_nonnegative_low_rank(rng, draw_shape(rng))
    values = truth * rng.lognormal(0, rng.uniform(0.05, 0.3), truth.shape)
    values[values < np.quantile(values, rng.uniform(0.1, 0.5))] = np.nan
    return build_problem(truth, values)
