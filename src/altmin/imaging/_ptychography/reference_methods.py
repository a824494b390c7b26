"""The sequential methods. On a series, each recovers every frame from its own images alone."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from altmin.core.arrays import abs_squared
from altmin.core.driver import State
from altmin.imaging._ptychography.kernels import compute_amplitude_loss
from altmin.imaging._ptychography.model import PtychographyModel
from altmin.imaging._ptychography.problem import PtychographyProblem


def epry(
    problem: PtychographyProblem,
    passes: int = 20,
    object_step: float = 1.0,
    pupil_step: float = 1.0,
) -> Iterator[State[PtychographyModel, None]]:
    """Embedded pupil function recovery (Ou, Zheng and Yang, 2014).

    For each image, with g the gradient of its loss in the wave ``pupil · window``::

        window ← window − object_step conj(pupil) g / max|pupil|²
        pupil ← pupil − pupil_step conj(window) g / max|spectrum|²
    """
    model = problem.start
    ones = np.ones(1, np.float32)
    spectra = model.spectra
    pupil = model.pupil
    for _ in range(passes):
        spectra = spectra.copy()
        max_power = float(abs_squared(spectra).max())
        problem.call_count += 2
        for image in problem.sort_by_angle(problem.all_images).tolist():
            window = spectra[problem.frames[image]][model.windows[problem.leds[image]]]
            measured = problem.amplitudes[image, None]
            gradient = compute_amplitude_loss(window[None] * pupil, measured, ones, ones)[1][0]
            pupil_update = pupil_step / max_power * window.conj() * gradient * problem.support
            window -= object_step / float(abs_squared(pupil).max()) * pupil.conj() * gradient
            pupil = pupil - pupil_update
        weights = np.eye(len(spectra), dtype=np.complex64)
        model = replace(model, basis=spectra, weights=weights, pupil=pupil)
        yield State(model, problem.compute_losses(model, problem.all_images).sum() ** 0.5)


def alternating_projections(
    problem: PtychographyProblem, passes: int = 20
) -> Iterator[State[PtychographyModel, None]]:
    """Sequential projections with a fixed pupil (Zheng, Horstmeyer and Yang, 2013)."""
    return epry(problem, passes, pupil_step=0.0)
