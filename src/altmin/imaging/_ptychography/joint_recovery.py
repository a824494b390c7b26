"""The default method: joint recovery of the sample, the pupil, and the LEDs' gains and shifts.

It minimises the robust loss ``Σᵢ ‖rᵢ‖ / ‖yᵢ‖``, for the amplitude yᵢ and the residual rᵢ of image
i, by iteratively reweighted least squares. Each round is a short run of `joint_lbfgs`.

1. On the inner LEDs, search the defocus and the pose of the LED array, and fit the pupil.
2. Extend the spectrum to the outer LEDs by sequential updates.
3. Fit the training images, and select the rank of a series on the held-out images.
4. Fit all images.
"""

import copy
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.imaging._ptychography.alignment import Calibration, LedArray, refine_led_shifts
from altmin.imaging._ptychography.joint_lbfgs import JointOptimizer, remove_pupil_spikes
from altmin.imaging._ptychography.model import PtychographyModel
from altmin.imaging._ptychography.problem import PtychographyProblem
from altmin.imaging._ptychography.raster import remove_raster_pattern

# The inner LEDs lie within this multiple of the pupil's radius.
INNER_RADIUS = 1.5
# L-BFGS iterations for each trial calibration, and in a regular round.
CALIBRATION_ITERATIONS = 5
ROUND_ITERATIONS = 8
# The number of rounds on the inner LEDs, and the limit for a later stage.
INNER_ROUNDS = 2
MAX_ROUNDS = 40
# The largest number of steps along one direction of the calibration search.
MAX_SEARCH_STEPS = 6
# The distance in frequency bins by which an LED may move outwards.
SHIFT_MARGIN = 3
# A stage ends when a round decreases the score by a smaller fraction: on the training images,
# and on all images.
TRAINING_TOL = 0.13
FINAL_TOL = 0.03
# A higher rank must decrease a held-out score by this fraction.
MIN_RANK_GAIN = 0.03
# A new calibration must decrease the score by this factor.
MIN_CALIBRATION_RATIO = 1.08
# The defocus is searched, in steps of DEFOCUS_STEP radians at the rim, above this score.
DEFOCUS_SEARCH_SCORE = 0.15
DEFOCUS_STEP = 3.0
# `pupil_step_scale` on the inner LEDs, and afterwards.
INNER_PUPIL_STEP_SCALE = 0.05
PUPIL_STEP_SCALE = 0.2
# The largest factor by which a small residual raises an image's weight over the median.
MAX_WEIGHT_RATIO = 5


@dataclass(frozen=True, eq=False)
class HoldoutEvaluation:
    """A fit that excludes the held-out images, and the loss of every image under it."""

    model: PtychographyModel
    losses: Array


type JointState = State[PtychographyModel, HoldoutEvaluation | None]


class _Reconstruction:
    """The current model, with the most recent loss of each image."""

    def __init__(self, problem: PtychographyProblem, model: PtychographyModel, align: bool) -> None:
        self.problem = problem
        self.model = model
        self.should_align = align
        self.losses = problem.compute_losses(model, problem.all_images)
        self.holdout: HoldoutEvaluation | None = None

    def build_state(self) -> JointState:
        residual_norm = self.losses.sum() ** 0.5
        return State(self.model, residual_norm, stoppable=False, learned=self.holdout, is_best=True)

    def compute_score(self, images: Array) -> float:
        """Return the mean relative residual norm of `images`."""
        energies = self.problem.energies[images] + self.problem.energy_floor
        return float(np.sqrt(self.losses[images] / energies).mean())

    def update_sequentially(self, images: Array) -> None:
        # An all-zero image, as from a dead LED, would erase its window of the spectrum.
        images = images[self.problem.energies[images] > 0]
        if len(images):
            ordered = self.problem.sort_by_angle(images)
            self.model = self.problem.update_sequentially(self.model, ordered)
            self.losses[images] = self.problem.compute_losses(self.model, images)

    def run_round(
        self,
        images: Array,
        pupil_step_scale: float = PUPIL_STEP_SCALE,
        max_iter: int = ROUND_ITERATIONS,
    ) -> Iterator[JointState]:
        """Run L-BFGS on `images`, with weights proportional to ``1 / ‖rᵢ‖``."""
        problem = self.problem
        energies = problem.energies[images] + problem.energy_floor
        relative_norms = np.sqrt(self.losses[images] / energies)
        min_norm = np.median(relative_norms) / MAX_WEIGHT_RATIO + 1e-7
        weights = np.zeros(len(self.losses))
        weights[images] = energies**-0.5 / np.maximum(relative_norms, min_norm)
        weights *= problem.energies > 0
        weights /= weights.max()
        optimizer = JointOptimizer(problem, self.model, weights, self.losses, pupil_step_scale)
        for model, losses in islice(optimizer, max_iter):
            self.model = model
            self.losses[images] = losses[images]
            yield self.build_state()
        self.model = remove_pupil_spikes(self.model)

    def run_until_converged(
        self, images: Array, tol: float, max_rounds: int = MAX_ROUNDS
    ) -> Iterator[JointState]:
        for _ in range(max_rounds):
            previous_score = self.compute_score(images)
            if self.should_align:
                self.model, self.should_align = refine_led_shifts(self.problem, self.model, images)
            yield from self.run_round(images)
            if not self.compute_score(images) < (1 - tol) * previous_score:
                return

    def evaluate_holdout(self) -> Array:
        """Return two held-out scores: relative (dominated by dark images) and absolute."""
        images = np.flatnonzero(self.problem.is_held_out)
        self.losses[images] = self.problem.compute_losses(self.model, images)
        self.holdout = HoldoutEvaluation(self.model, self.losses.copy())
        relative_score = self.compute_score(images) if len(images) else 0
        return np.array([relative_score, self.losses[images].sum() ** 0.5])


def recover_jointly(
    problem: PtychographyProblem, rank: int | None, led_array: LedArray | None
) -> Iterator[JointState]:
    """Run the default method. The LED positions are fitted if `led_array` is given."""
    training = np.flatnonzero(~problem.is_held_out)
    leds = np.unique(problem.leds)
    align = led_array is not None
    current = _Reconstruction(problem, problem.start.resize_spectrum(leds, SHIFT_MARGIN), align)
    yield current.build_state()
    if problem.is_cold_start:
        inner = training[problem.illumination_radii[training] <= INNER_RADIUS]
        calibrated = yield from _search_calibration(current, inner, led_array)
        for _ in range(INNER_ROUNDS):
            if align:
                calibrated.model = refine_led_shifts(problem, calibrated.model, inner)[0]
            yield from calibrated.run_round(inner, INNER_PUPIL_STEP_SCALE)
        current.model = _average_frames(calibrated.model).resize_spectrum(leds, SHIFT_MARGIN)
        current.losses = calibrated.losses
        for _ in range(2):
            current.update_sequentially(np.setdiff1d(training, inner))
    yield from current.run_until_converged(training, TRAINING_TOL)
    yield from _select_rank(current, training, rank)
    current.should_align = align
    yield from current.run_until_converged(problem.all_images, FINAL_TOL, 10 * MAX_ROUNDS)
    current.model = remove_raster_pattern(current.model, leds)
    yield current.build_state()


def _fit_with_calibration(
    initial: _Reconstruction, inner: Array, calibration: Calibration, led_array: LedArray | None
) -> Generator[JointState, None, _Reconstruction]:
    """Fit a copy of `initial` briefly to the `inner` images, on a cropped spectrum."""
    y, x = (np.linspace(-1, 1, length) for length in initial.model.pupil.shape)
    defocus = np.exp(1j * calibration.defocus * (y[:, None] ** 2 + x**2)).astype(np.complex64)
    shifts = initial.model.shifts
    if led_array:
        shifts = led_array.compute_shifts(calibration.factor, calibration.offset)
    model = replace(initial.model, shifts=shifts, pupil=initial.model.pupil * defocus)
    candidate = copy.copy(initial)
    candidate.model = model.resize_spectrum(initial.problem.leds[inner], SHIFT_MARGIN)
    candidate.losses = initial.losses.copy()
    candidate.update_sequentially(inner)
    yield from candidate.run_round(inner, INNER_PUPIL_STEP_SCALE, CALIBRATION_ITERATIONS)
    return candidate


def score_calibration(problem: PtychographyProblem) -> float:
    """Return the score of a brief fit to all images of `problem`, under its nominal optics."""
    inner = problem.all_images
    initial = _Reconstruction(problem, problem.start, align=False)
    steps = _fit_with_calibration(initial, inner, Calibration(), None)
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        return float(stop.value.compute_score(inner))


def _search_calibration(
    initial: _Reconstruction, inner: Array, led_array: LedArray | None
) -> Generator[JointState, None, _Reconstruction]:
    """Run a coordinate search over the defocus and the pose of the LED array.

    Each trial restarts from `initial`, since a converged fit is biased towards its calibration.
    """
    calibration = Calibration()
    best = yield from _fit_with_calibration(initial, inner, calibration, led_array)
    directions = []
    if best.compute_score(inner) > DEFOCUS_SEARCH_SCORE:
        directions.append(Calibration(DEFOCUS_STEP))
    if led_array:
        # A scaling or a rotation by `delta` moves the inner LEDs by about one frequency bin.
        delta = 1 / (led_array.na * float(led_array.bins_per_sine.min()))
        directions.append(Calibration(0, *led_array.pose_estimate))
        directions += [Calibration(0, 1 + delta), Calibration(0, 1 + 1j * delta)]
    for direction in directions:
        previous = calibration
        steps = [direction, direction.invert()]
        max_steps = MAX_SEARCH_STEPS
        if led_array and direction[1:] == led_array.pose_estimate:
            # The estimated pose is tried once, unless it is the identity.
            steps = [] if direction == Calibration() else [direction]
            max_steps = 1
        for step in steps:
            for _ in range(max_steps):
                proposal = calibration.compose(step)
                candidate = yield from _fit_with_calibration(initial, inner, proposal, led_array)
                score = candidate.compute_score(inner)
                if MIN_CALIBRATION_RATIO * score >= best.compute_score(inner):
                    break
                best = candidate
                calibration = proposal
            if calibration != previous:
                break
    return best


def _average_frames(model: PtychographyModel) -> PtychographyModel:
    """Replace a rank-one series by its mean frame, as the sequential update requires."""
    scale = np.abs(model.weights).mean()
    return replace(model, basis=model.basis * scale, weights=np.ones_like(model.weights))


def _select_rank(
    current: _Reconstruction, training: Array, rank: int | None
) -> Iterator[JointState]:
    """Add components up to `rank`, or, if it is None, while a held-out score improves."""
    best_scores = current.evaluate_holdout()
    max_rank = rank or len(current.model.weights)
    while (current_rank := len(current.model.basis)) < max_rank:
        previous = current.model, current.losses.copy(), current.holdout
        added_count = min(max(current_rank // 2, 1), max_rank - current_rank)
        current.model = _add_components(current.problem, current.model, training, added_count)
        yield from current.run_round(training, max_iter=3)
        yield from current.run_until_converged(training, TRAINING_TOL / 2)
        scores = current.evaluate_holdout()
        if rank is None and (scores >= (1 - MIN_RANK_GAIN) * best_scores).all():
            current.model, current.losses, current.holdout = previous
            return
        best_scores = np.minimum(best_scores, scores)


def _add_components(
    problem: PtychographyProblem, model: PtychographyModel, training: Array, count: int
) -> PtychographyModel:
    """Append `count` zero components to the basis.

    Their weights are the leading eigenvectors of the off-diagonal Gram matrix of the frames'
    whitened gradients, within the orthogonal complement of the current weights.
    """
    image_weights = np.zeros(len(problem.all_images))
    image_weights[training] = (problem.energies[training] + problem.energy_floor) ** -0.5
    curvature = problem.compute_hessian_diagonal(model, image_weights)[0].spectra.sum(0)
    gradients = problem.compute_gradient(model, image_weights)[1].spectra
    whitened = (gradients / np.sqrt(np.where(curvature, curvature, 1))).reshape(len(gradients), -1)
    gram = whitened @ whitened.conj().T
    np.fill_diagonal(gram, 0)
    Q = np.linalg.qr(model.weights, "complete")[0][:, len(model.basis) :]
    new_weights = Q @ np.linalg.eigh(Q.conj().T @ gram @ Q)[1][:, -count:]
    basis = np.pad(model.basis, ((0, count), (0, 0), (0, 0)))
    return replace(model, basis=basis, weights=np.hstack([model.weights, new_weights]))
