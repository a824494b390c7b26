"""Close tones from samples at random times, compared with MUSIC on as many consecutive samples.

Random times span the whole period, so they separate neighbouring harmonics. MUSIC needs uniform
samples and covers only a short interval, but it does not need the tones to be harmonics.
"""

import numpy as np
from matplotlib import pyplot
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import find_peaks

import altmin

period, sample_count, tones = 1024, 80, np.array([100, 102, 230, 233, 400])
rng = np.random.default_rng(0)
phases = 2 * np.pi * (np.outer(np.arange(period), tones) / period + rng.random(len(tones)))
signal = np.cos(phases) @ [1.0, 0.8, 0.7, 1.0, 0.5] + 0.05 * rng.standard_normal(period)

sampler = altmin.operators.RandomSamples(period, sample_count)
result = altmin.sparse_recovery(sampler, sampler @ signal, basis="fourier")
amplitudes = 2 * np.abs(result.coefficients[: period // 2]) / period**0.5
recovered_tones = np.flatnonzero(result.support[: period // 2])

# MUSIC is given the number of tones.
windows = sliding_window_view(signal[:sample_count], sample_count // 2)
noise_subspace = np.linalg.svd(np.vstack([windows, windows[:, ::-1]]))[2][2 * len(tones) :]
pseudospectrum = 1 / (np.abs(np.fft.rfft(noise_subspace, period)) ** 2).sum(0)
peaks = find_peaks(pseudospectrum)[0]
music_tones = np.sort(peaks[np.argsort(pseudospectrum[peaks])[-len(tones) :]])
print(f"True harmonics {tones}; sparse recovery {recovered_tones}; MUSIC {music_tones}.")

figure, (upper, lower) = pyplot.subplots(2, sharex=True, figsize=(10, 5), layout="constrained")
upper.plot(amplitudes)
upper.set(title=f"Sparse recovery from {sample_count} random samples", ylabel="amplitude")
lower.semilogy(pseudospectrum)
lower.set(
    title=f"MUSIC on {sample_count} uniform samples", xlabel="harmonic", ylabel="pseudospectrum"
)
for axes in upper, lower:
    axes.plot(tones, [0.97] * len(tones), "v", transform=axes.get_xaxis_transform(), label="true")
upper.legend()
figure.savefig("spectral_estimation.png")
