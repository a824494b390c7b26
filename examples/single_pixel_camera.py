"""A photograph from a quarter as many measurements of one light sensor as it has pixels."""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_sample_image

import altmin
from altmin.metrics import relative_error

scene = load_sample_image("flower.jpg")[90:346, 190:446].mean(2) / 255
camera = altmin.operators.Hadamard(scene.shape, scene.size // 4)
measurements = camera @ scene + 0.002 * np.random.default_rng(0).standard_normal(scene.size // 4)

result = altmin.sparse_recovery(camera, measurements, basis="wavelet", nonnegative=True)
naive = camera.adjoint(measurements)
error, naive_error = relative_error(result.estimate, scene), relative_error(naive, scene)
print(result.reason)

images = {
    "Scene": scene,
    "Corner of one pattern": camera.pattern(100)[:32, :32],
    f"Minimum energy, error {naive_error:.0%}": naive,
    f"Sparse recovery, error {error:.0%}": result.estimate,
}
figure, row = pyplot.subplots(1, 4, figsize=(13, 3.6), layout="constrained")
for axes, (title, image) in zip(row, images.items(), strict=True):
    axes.imshow(image, cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig("single_pixel_camera.png")
