"""Random signals and noise that several solvers' families share."""

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter


def compute_rms(values):
    return np.sqrt(np.mean(np.abs(values) ** 2))


def normalize_rms(values):
    return values / compute_rms(values)


def draw_size(rng, low, high):
    """Draw an integer from `low` to `high`, inclusive."""
    return int(rng.integers(low, high + 1))


def draw_log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def draw_complex(rng, shape):
    """Draw circular Gaussian values of unit variance."""
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / np.sqrt(2)


def draw_low_rank(rng, shape, rank=None):
    """Draw a matrix of unit RMS. The default `rank` is from 2 to 4."""
    rank = rank or draw_size(rng, 2, 4)
    left = rng.normal(size=(shape[0], rank)) * np.geomspace(1, rng.uniform(0.3, 1), rank)
    return normalize_rms(left @ rng.normal(size=(rank, shape[1])))


def draw_nonnegative_low_rank(rng, shape, rank=None):
    """Draw a product of gamma-distributed factors, with mean 1."""
    rank = rank or draw_size(rng, 2, 4)
    matrix = rng.gamma(0.8, size=(shape[0], rank)) @ rng.gamma(0.8, size=(rank, shape[1]))
    return matrix / matrix.mean()


def draw_smooth(rng, shape, correlation_length):
    """Draw a Gaussian field of unit RMS. `correlation_length` is a scalar or one per axis."""
    return normalize_rms(gaussian_filter(rng.normal(size=shape), correlation_length, mode="wrap"))


def draw_autoregressive(rng, shape, correlation, axis=0):
    """Draw an AR(1) process of unit RMS along `axis`."""
    return normalize_rms(lfilter([1], [1, -correlation], rng.normal(size=shape), axis=axis))


def draw_spectra(rng, count, channel_count):
    """Draw (count, channel_count) spectra, each a sum of three Gaussian peaks."""
    centers = rng.uniform(0, 1, (count, 3, 1))
    widths = rng.uniform(0.03, 0.12, (count, 3, 1))
    peaks = np.exp(-0.5 * ((np.linspace(0, 1, channel_count) - centers) / widths) ** 2)
    return (rng.uniform(0.3, 1, (count, 3, 1)) * peaks).sum(axis=1)


def draw_run_mask(rng, shape, fraction):
    """Mark one contiguous run in each row, which covers `fraction` of the last axis."""
    run_length = max(round(fraction * shape[-1]), 1)
    starts = rng.integers(0, shape[-1] - run_length + 1, (*shape[:-1], 1))
    offsets = np.arange(shape[-1]) - starts
    return (offsets >= 0) & (offsets < run_length)


def make_blur_matrix(size, width):
    """Return the matrix of a Gaussian blur with a standard deviation of `width` samples."""
    indices = np.arange(size)
    return np.exp(-0.5 * ((indices[:, None] - indices) / width) ** 2)


def add_noise(rng, values, low=0.01, high=0.1):
    """Add white Gaussian noise, whose relative RMS is log-uniform from `low` to `high`."""
    shape = values.shape
    noise = draw_complex(rng, shape) if np.iscomplexobj(values) else rng.normal(size=shape)
    return values + draw_log_uniform(rng, low, high) * compute_rms(values) * noise


def add_heavy_tailed_noise(rng, values):
    """Add Student's t noise with 1.5 to 3 degrees of freedom."""
    noise = rng.standard_t(rng.uniform(1.5, 3), values.shape)
    return values + draw_log_uniform(rng, 0.03, 0.15) * compute_rms(values) * noise


def add_photon_noise(rng, intensities, low, high):
    """Draw Poisson counts with a mean from `low` to `high`, in the units of `intensities`."""
    gain = draw_log_uniform(rng, low, high) / intensities.mean()
    return rng.poisson(gain * np.maximum(intensities, 0)) / gain


def clip_largest(rng, values):
    """Saturate the 5% to 25% of real `values` that are largest in magnitude."""
    limit = np.quantile(np.abs(values), rng.uniform(0.75, 0.95))
    return np.clip(values, -limit, limit)
