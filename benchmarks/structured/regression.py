"""Families for `reduced_rank_regression`. The error is that of the coefficients."""

import numpy as np

import altmin
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family


def draw_model(rng):
    """Return the coefficients, and the shape of the feature matrix."""
    truth = gen.draw_low_rank(rng, (gen.draw_size(rng, 12, 24), gen.draw_size(rng, 8, 15)))
    return truth, (gen.draw_size(rng, 80, 160), len(truth))


def build_problem(truth, features, outputs):
    solve = bind_solver(altmin.reduced_rank_regression, features, outputs)
    return Problem(solve, truth)


@register_family
def make_collinear_spectra(rng):
    """Chemometrics: features are smooth spectra, so neighbouring channels are collinear."""
    truth, shape = draw_model(rng)
    features = gen.draw_smooth(rng, shape, (0, rng.uniform(0.7, 2.5)))
    return build_problem(truth, features, gen.add_noise(rng, features @ truth))


@register_family
def make_autocorrelated_series(rng):
    """Econometric series in which both the features and the noise are strongly autocorrelated."""
    truth, shape = draw_model(rng)
    correlation = rng.uniform(0.85, 0.98)
    features = gen.draw_autoregressive(rng, shape, correlation)
    outputs = features @ truth
    noise = gen.draw_autoregressive(rng, outputs.shape, correlation)
    return build_problem(truth, features, outputs + rng.uniform(0.1, 0.4) * outputs.std() * noise)


@register_family
def make_rare_categories(rng):
    """One-hot features with Zipf frequencies, so some categories occur once or never."""
    truth, (sample_count, category_count) = draw_model(rng)
    frequencies = np.arange(1, category_count + 1) ** -rng.uniform(0.5, 1.5)
    features = rng.multinomial(1, frequencies / frequencies.sum(), sample_count).astype(float)
    return build_problem(truth, features, gen.add_noise(rng, features @ truth))


@register_family
def make_omitted_intercept(rng):
    """Positive features and outputs with a baseline, fitted without `intercept=True`."""
    truth, shape = draw_model(rng)
    features = rng.normal(rng.uniform(1, 3), 1, shape)
    baseline = rng.uniform(10, 50, truth.shape[1])
    return build_problem(truth, features, gen.add_noise(rng, features @ truth) + baseline)


@register_family
def make_censored_outputs(rng):
    """Outputs above an instrument's range are missing."""
    truth, shape = draw_model(rng)
    features = rng.normal(size=shape)
    outputs = gen.add_noise(rng, features @ truth, 0.1, 0.6)
    outputs[outputs > np.quantile(outputs, rng.uniform(0.5, 0.8))] = np.nan
    return build_problem(truth, features, outputs)


@register_family
def make_replicated_samples(rng):
    """Each record is exported 4 to 12 times, noise included, as after a faulty join."""
    truth, (_, feature_count) = draw_model(rng)
    features = rng.normal(size=(2 * feature_count, feature_count))
    outputs = gen.add_noise(rng, features @ truth, 0.05, 0.3)
    indices = np.repeat(np.arange(len(features)), gen.draw_size(rng, 4, 12))
    return build_problem(truth, features[indices], outputs[indices])


@register_family
def make_factorial_simulation(rng):
    """A noise-free simulator on a two-level design, with inputs in very different units."""
    truth, shape = draw_model(rng)
    units = gen.draw_log_uniform(rng, 0.01, 100, len(truth))
    features = rng.choice([-1, 1], shape) * units
    truth /= units[:, None]
    return build_problem(truth, features, features @ truth)


@register_family
def make_duplicate_features(rng):
    """Two or three features are copies of others, so their coefficients are not identifiable."""
    truth, shape = draw_model(rng)
    features = rng.normal(size=shape)
    count = gen.draw_size(rng, 2, 3)
    features[:, :count] = features[:, -count:]
    return build_problem(truth, features, gen.add_noise(rng, features @ truth))


@register_family
def make_mixed_units(rng):
    """Noisy outputs of features whose units span four orders of magnitude."""
    truth, shape = draw_model(rng)
    features = rng.normal(size=shape) * gen.draw_log_uniform(rng, 0.01, 100, shape[1])
    return build_problem(truth, features, gen.add_noise(rng, features @ truth, 0.001, 0.03))


@register_family
def make_leveraged_noise(rng):
    """Heavy-tailed sample sizes, with noise that is proportional to each sample's size."""
    truth, shape = draw_model(rng)
    sizes = rng.lognormal(0, rng.uniform(1, 1.5), (shape[0], 1))
    features = rng.normal(size=shape)
    outputs = gen.add_noise(rng, features @ truth, 0.05, 0.3)
    return build_problem(truth, sizes * features, sizes * outputs)


@register_family
def make_repeated_measures(rng):
    """Consecutive visits of each subject share most of their features and a random effect."""
    truth, (_, feature_count) = draw_model(rng)
    subjects = np.repeat(np.arange(2 * feature_count), gen.draw_size(rng, 8, 20))
    features = rng.normal(size=(2 * feature_count, feature_count))[subjects]
    features += 0.1 * rng.normal(size=features.shape)
    outputs = features @ truth
    effects = rng.normal(size=(2 * feature_count, truth.shape[1]))[subjects]
    outputs += rng.uniform(0.05, 0.2) * outputs.std() * effects
    return build_problem(truth, features, gen.add_noise(rng, outputs, 0.01, 0.03))


@register_family
def make_saturated_outputs(rng):
    """Sensors that clip the largest outputs."""
    truth, shape = draw_model(rng)
    features = rng.normal(size=(4 * shape[0], shape[1]))
    outputs = gen.clip_largest(rng, gen.add_noise(rng, features @ truth))
    return build_problem(truth, features, outputs)


@register_family
def make_gross_errors(rng):
    """Student's t noise in the outputs."""
    truth, shape = draw_model(rng)
    features = rng.normal(size=shape)
    return build_problem(truth, features, gen.add_heavy_tailed_noise(rng, features @ truth))


@register_family
def make_few_samples(rng):
    """Slightly fewer samples than features."""
    truth, (_, feature_count) = draw_model(rng)
    features = rng.normal(size=(int(rng.uniform(0.7, 0.95) * feature_count), feature_count))
    return build_problem(truth, features, gen.add_noise(rng, features @ truth))


@register_family
def make_random_walks(rng):
    """Integrated series: the features and the noise are both random walks."""
    truth, shape = draw_model(rng)
    features = rng.normal(size=(3 * shape[0], shape[1]))
    outputs = gen.add_noise(rng, features @ truth, 0.03, 0.3)
    return build_problem(truth, features.cumsum(0), outputs.cumsum(0))


@register_family
def make_noisy_features(rng):
    """Errors in variables: the recorded features have noise, which shrinks the coefficients."""
    truth, shape = draw_model(rng)
    features = rng.normal(size=(20 * shape[0], shape[1]))
    outputs = gen.add_noise(rng, features @ truth)
    return build_problem(truth, gen.add_noise(rng, features, 0.2, 0.6), outputs)


@register_family
def make_smooth_coefficients(rng):
    """Smooth features with smooth coefficients, which are small where the features are weak."""
    truth = gen.draw_spectra(rng, 2, 30).T @ rng.normal(size=(2, gen.draw_size(rng, 8, 15)))
    features = gen.draw_smooth(rng, (gen.draw_size(rng, 80, 160), 30), (0, rng.uniform(1, 2)))
    return build_problem(truth, features, gen.add_noise(rng, features @ truth))
