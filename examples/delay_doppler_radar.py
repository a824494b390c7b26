"""Targets on a grid of delays and Doppler shifts, from the echo of one pulse.

The pulse is the Alltop sequence, whose shifts are nearly orthogonal (Herman and Strohmer, 2009).
"""

import numpy as np
from matplotlib import pyplot

import altmin

size, target_count = 47, 7
rng = np.random.default_rng(0)
time = np.arange(size)
pulse = np.exp(2j * np.pi * time**3 / size) / size**0.5
# A[t, delay, doppler] is the echo at time t of a unit target.
delayed_pulses = pulse[time[:, None] - time]
doppler_phases = np.exp(2j * np.pi * np.outer(time, time) / size)
A = delayed_pulses[:, :, None] * doppler_phases[:, None, :]

scene = np.zeros((size, size), complex)
reflectivities = rng.uniform(0.4, 1, target_count) * np.exp(2j * np.pi * rng.random(target_count))
scene.flat[rng.choice(scene.size, target_count, replace=False)] = reflectivities
noise = 0.005 * (rng.standard_normal(size) + 1j * rng.standard_normal(size))
echo = np.tensordot(A, scene) + noise

result = altmin.sparse_recovery(A, echo)
matched = np.tensordot(echo, A.conj(), 1)
print(f"Coherence {altmin.diagnostics.mutual_coherence(A):.3f}. {result.reason}")

images = {"Scene": scene, "Matched filter": matched, "Sparse recovery": result.estimate}
figure, row = pyplot.subplots(1, 3, figsize=(12, 4.2), layout="constrained")
for axes, (title, image) in zip(row, images.items(), strict=True):
    axes.imshow(np.abs(image), vmin=0, vmax=1, origin="lower")
    axes.set(title=title, xlabel="Doppler shift", ylabel="delay")
figure.savefig("delay_doppler_radar.png")
