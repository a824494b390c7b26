"""Preconditioned L-BFGS on the sample, the pupil and the LED gains together. It minimises::

    Σᵢ image_weights[i] lossᵢ + Σₗ gain_penalties[l] (gains[l] − 1)²

The pupil is parametrised by its amplitude and phase. Unscattered light constrains the amplitude
at a few points but leaves the phase there nearly free, so the two need separate step sizes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.polynomial.polynomial import polyvander2d

from altmin.core.arrays import Array, abs_squared
from altmin.imaging._ptychography.model import PtychographyModel
from altmin.imaging._ptychography.problem import PtychographyProblem
from altmin.linalg.lbfgs import Point, iterate_lbfgs

# The number of curvature pairs that L-BFGS stores.
LBFGS_MEMORY = 4
# The degree of the polynomial aberrations, which the preconditioner treats as a block.
ABERRATION_DEGREE = 4
# The spectrum counts as observed where the pupil exceeds this fraction of its median amplitude.
MIN_PUPIL_AMPLITUDE = 0.35
# This fraction of the typical curvature is added to it, to limit steps in weakly observed values.
DAMPING = 0.02
# The penalty on (gain − 1)², as a multiple of that LED's loss. Without it, the gains are
# confounded with the radial decay of the spectrum.
GAIN_PENALTY = 5.0


class JointOptimizer:
    """One run of L-BFGS from `model`, whose images have the given `losses`.

    `pupil_step_scale` scales the steps of individual pupil values, but not of the aberrations.
    """

    def __init__(
        self,
        problem: PtychographyProblem,
        model: PtychographyModel,
        image_weights: Array,
        losses: Array,
        pupil_step_scale: float,
    ) -> None:
        is_observed = _compute_observed_mask(model, problem.leds[image_weights > 0])
        model = _orthogonalize_weights(replace(model, basis=model.basis * is_observed))
        support = problem.support
        self.problem = problem
        self.start = model
        self.image_weights = image_weights
        led_losses = np.bincount(problem.leds, losses * image_weights, len(model.gains))
        self.gain_penalties = GAIN_PENALTY * led_losses

        # The diagonal preconditioner, in the order of the packed parameters.
        curvature, phase_curvature = problem.compute_hessian_diagonal(model, image_weights)
        basis_curvature = np.tensordot(abs_squared(model.weights).T, curvature.spectra, 1)
        phase_curvature = phase_curvature[support] + DAMPING * np.mean(phase_curvature[support])
        gain_curvature = curvature.gains + self.gain_penalties
        step_sizes = [
            np.repeat(_invert_curvature(basis_curvature) * is_observed, 2),
            np.zeros(2 * model.weights.size),
            pupil_step_scale * _invert_curvature(curvature.pupil[support]),
            pupil_step_scale * _invert_curvature(phase_curvature),
            1 / np.where(gain_curvature, gain_curvature, np.inf),
        ]
        self.step_sizes = np.concatenate(step_sizes, dtype=np.float32)
        self.split_indices = np.cumsum([len(block) for block in step_sizes[:-1]])

        # The dense blocks: the aberration modes, and the weights of each frame.
        y, x = (np.argwhere(support) / (np.array(support.shape) // 2) - 1).T
        degrees = np.add.outer(*[np.arange(ABERRATION_DEGREE + 1)] * 2).ravel()
        self.modes = polyvander2d(y, x, [ABERRATION_DEGREE] * 2).T[degrees <= ABERRATION_DEGREE]
        mode_hessian = self.modes * phase_curvature @ self.modes.T
        self.inverse_mode_hessian = np.linalg.pinv(mode_hessian, hermitian=True)
        self.inverse_frame_hessians = None
        if len(model.weights) > 1:
            self.inverse_frame_hessians = _invert_frame_hessians(model.basis, curvature.spectra)

    def __iter__(self) -> Iterator[tuple[PtychographyModel, Array]]:
        """Yield each iterate, with the losses of the images that have non-zero weight."""
        model = self.start
        pupil = model.pupil[self.problem.support]
        x = _pack_arrays(model.basis, model.weights, np.abs(pupil), np.angle(pupil), model.gains)
        objective = self._evaluate_objective
        for point in iterate_lbfgs(objective, objective(x), self._precondition, LBFGS_MEMORY):
            yield point.extra

    def _evaluate_objective(self, x: Array) -> Point[tuple[PtychographyModel, Array]]:
        basis, weights, amplitudes, phases, gains = np.split(x, self.split_indices)
        support = self.problem.support
        phasors = np.exp(1j * phases)
        pupil = np.zeros_like(self.start.pupil)
        pupil[support] = amplitudes * phasors
        basis = basis.view(np.complex64).reshape(self.start.basis.shape)
        weights = weights.view(np.complex64).reshape(self.start.weights.shape)
        model = PtychographyModel(basis, weights, pupil, gains, self.start.shifts)
        losses, derivatives = self.problem.compute_gradient(model, self.image_weights)
        basis_gradient = derivatives.spectra
        weight_gradient = np.zeros_like(weights)
        if len(weights) > 1:
            frame_gradients = derivatives.spectra.reshape(len(weights), -1)
            basis_gradient = weights.conj().T @ frame_gradients
            weight_gradient = frame_gradients @ basis.reshape(len(basis), -1).conj().T
        pupil_gradient = derivatives.pupil[support] * phasors.conj()
        gradient = _pack_arrays(
            basis_gradient,
            weight_gradient,
            pupil_gradient.real,
            pupil_gradient.imag * amplitudes,
            derivatives.gains + self.gain_penalties * (gains - 1),
        )
        value = float(losses @ self.image_weights + self.gain_penalties @ (gains - 1) ** 2)
        # `replace` drops the cached spectra.
        return Point(x, value, gradient, (replace(model), losses))

    def _precondition(self, gradient: Array) -> Array:
        step = gradient * self.step_sizes
        _, weight_gradient, _, phase_gradient, _ = np.split(gradient, self.split_indices)
        _, weight_step, _, phase_step, _ = np.split(step, self.split_indices)
        phase_step += self.inverse_mode_hessian @ (self.modes @ phase_gradient) @ self.modes
        if (inverses := self.inverse_frame_hessians) is not None:
            frame_gradients = weight_gradient.view(np.complex64).reshape(len(inverses), -1, 1)
            weight_step[:] = _pack_arrays(inverses @ frame_gradients)
        return step


def remove_pupil_spikes(model: PtychographyModel) -> PtychographyModel:
    """Make the pupil smooth at the points that unscattered light passes through.

    A factor on those points and its inverse on the sample's mean leave the images nearly unchanged.
    """
    center = np.array(model.pupil.shape) // 2
    points = center - model.shifts[np.hypot(*(model.shifts / (center - 3.9)).T) <= 1]
    if min(center) < 5 or not len(points):
        return model
    pupil = model.pupil.copy()
    # Richardson extrapolation from the neighbours at distances 1 and 2.
    offsets = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])[:, None]
    near, far = (pupil[*np.moveaxis(points + k * offsets, -1, 0)].mean(0) for k in (1, 2))
    expected = (4 * near - far) / 3
    factor = np.vdot(expected, pupil[*points.T]) / np.vdot(expected, expected)
    # The factor also applies near the edge, where the pupil is too steep to estimate it.
    points = center - model.shifts[(np.abs(model.shifts) <= center).all(1)]
    pupil[*points.T] /= factor
    basis = model.basis.copy()
    basis[:, basis.shape[1] // 2, basis.shape[2] // 2] *= factor
    return replace(model, basis=basis, pupil=pupil)


def _compute_observed_mask(model: PtychographyModel, leds: Array) -> Array:
    """Return the frequencies that `leds` observe. The pupil's rim would amplify noise."""
    amplitudes = np.abs(model.pupil)
    passband = amplitudes > MIN_PUPIL_AMPLITUDE * np.median(amplitudes[amplitudes > 0])
    is_observed = np.zeros(model.basis.shape[1:], bool)
    for led in np.unique(leds).tolist():
        is_observed[model.windows[led]] |= passband
    return is_observed


def _pack_arrays(*arrays: Array) -> Array:
    """Concatenate into one float32 vector, with real and imaginary parts interleaved."""
    views = [array.ravel().view(array.real.dtype) for array in arrays]
    return np.concatenate(views, dtype=np.float32)


def _invert_curvature(curvature: Array) -> Array:
    positive = curvature[curvature > 0]
    damping = DAMPING * np.median(positive[:: positive.size // 4096 + 1]) if positive.size else 1
    return 1 / (curvature + damping)


def _invert_frame_hessians(basis: Array, curvatures: Array) -> Array:
    """Return the damped inverse Hessian of each frame's weights."""
    components = basis.reshape(len(basis), -1)
    hessians = []
    for curvature in curvatures.reshape(len(curvatures), -1):
        indices = np.flatnonzero(curvature)
        observed = components[:, indices].astype(complex)
        hessians.append(observed.conj() * curvature[indices] @ observed.T)
    # Damping limits the step along a component that a frame observes only weakly.
    damping = DAMPING * np.diag(np.median(np.diagonal(hessians, 0, 1, 2).real, 0))
    return np.linalg.pinv(hessians + damping, 1e-12, hermitian=True).astype(np.complex64)


def _orthogonalize_weights(model: PtychographyModel) -> PtychographyModel:
    """Return the same spectra with orthogonal weights, which decouples the components."""
    if len(model.weights) == 1:
        return model
    Q, R = np.linalg.qr(model.weights)
    scale = len(Q) ** 0.5
    return replace(model, weights=Q * scale, basis=np.tensordot(R / scale, model.basis, 1))
