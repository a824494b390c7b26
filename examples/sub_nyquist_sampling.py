"""Tones anywhere below 1 kHz, through a random demodulator that samples at 128 Hz."""

import numpy as np
from matplotlib import pyplot

import altmin
from altmin.metrics import relative_error

nyquist_rate, sample_rate = 2048, 128
rng = np.random.default_rng(0)
times = np.arange(nyquist_rate) / nyquist_rate
frequencies = rng.choice(1000, 8, replace=False)
signal = np.cos(2 * np.pi * (np.outer(times, frequencies) + rng.random(8))) @ rng.uniform(0.3, 1, 8)

demodulator = altmin.operators.RandomDemodulator(nyquist_rate, sample_rate)
samples = demodulator @ signal
result = altmin.sparse_recovery(demodulator, samples, basis="fourier")
error = relative_error(result.estimate, signal)
print(f"{result.reason} The true error is {error:.1g}.")

figure, (sample_axes, signal_axes, spectrum_axes) = pyplot.subplots(
    3, figsize=(10, 7), layout="constrained"
)
sample_axes.stairs(samples, np.linspace(0, 1, sample_rate + 1))
sample_axes.set(title=f"The {sample_rate} samples", xlabel="seconds")
signal_axes.plot(times[:150], signal[:150], label="signal")
signal_axes.plot(times[:150], result.estimate[:150], ".", label="recovered")
signal_axes.set(title="The start of the signal", xlabel="seconds")
signal_axes.legend()
spectrum_axes.plot(2 * np.abs(result.coefficients[:1024]) / nyquist_rate**0.5)
spectrum_axes.set(title="Recovered spectrum", xlabel="Hz", ylabel="amplitude")
figure.savefig("sub_nyquist_sampling.png")
