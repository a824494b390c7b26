"""A phase retrieval problem in internal units: a batch, and the view of one of its signals."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.metrics import phase_error
from altmin.solvers.phase.magnitudes import (
    TINY,
    MagnitudeData,
    compute_squared_row_norms,
    to_single_precision,
)
from altmin.solvers.phase.measurement_operator import MeasurementOperator


@dataclass(frozen=True, eq=False)
class PhaseProblem:
    """The problem ``data.y = |operator x|`` for a batch of signals, one per row."""

    operator: MeasurementOperator
    data: MagnitudeData
    rng: np.random.Generator
    tol: float
    precision: float
    """The largest residual RMS at which an estimate counts as reproducing its measurements."""
    start: Array | None = None
    sparsity: int | str | None = None
    nonnegative: bool = False
    fourier_support: Array | None = None
    """The mask of the unknowns in the image, if `operator` has the shift and twin ambiguities."""
    estimates_noise_model: bool = True

    def __getitem__(self, rows: Any) -> "PhaseProblem":
        start = None if self.start is None else self.start[rows]
        return replace(self, data=self.data[rows], start=start, rng=self.rng.spawn(1)[0])

    @property
    def norm(self) -> float:
        return len(self.data) ** 0.5

    @property
    def call_count(self) -> int:
        return self.operator.call_counter.count

    @property
    def is_fourier(self) -> bool:
        return self.fourier_support is not None

    def estimate_holdout_residual(self, residual_rms: Array, x: Array) -> Array:
        """Estimate the residual RMS on held-out measurements by generalised cross-validation.

        A sparse estimate with k non-zeros has the extra factor ``exp(k log(n / k) / m)`` for the
        selection of its support.
        """
        m = self.data.valid_counts
        n = x.shape[1]
        k = np.count_nonzero(x, axis=1)
        dof_fraction = np.maximum(m - self.operator.count_parameters(k), 0.5) / m
        selection_penalty = k * np.log(n / np.maximum(k, 1)) / m if self.sparsity else 0
        return residual_rms / dof_fraction * np.exp(selection_penalty)

    def balance_measurements(self) -> "tuple[PhaseProblem, Array]":
        """Return the problem with similar row norms, and the scale that undoes it on each x."""
        if self.operator.row_balancing is None:
            return self, np.ones((len(self.data), 1), np.float32)
        operator, weights = self.operator.row_balancing
        y = self.data.y * weights
        scales = np.maximum(self.data.compute_row_rms(y), TINY)[:, None]
        data = MagnitudeData(y / scales, self.data.valid_mask)
        return replace(self, operator=operator, data=data), to_single_precision(scales)

    def embed_in_image(self, x: Array) -> Array:
        """Return the image that has the entries of one signal on `fourier_support`."""
        assert self.fourier_support is not None
        image = np.zeros(self.fourier_support.shape, x.dtype)
        image[self.fourier_support] = x
        return image

    def compute_distances(self, x: Array, references: Array) -> Array:
        """Return each row's relative distance from its reference, modulo the ambiguities."""
        if self.is_fourier:
            images = map(self.embed_in_image, x)
            pairs = zip(images, map(self.embed_in_image, references), strict=True)
            return np.array([phase_error(*pair, fourier=True) for pair in pairs])
        variants = (x, x.conj()) if self.operator.has_conjugate_ambiguity else (x,)
        squared_distances = [
            compute_squared_row_norms(align_phase(variant, references) - references)
            for variant in variants
        ]
        squared_norms = np.maximum(compute_squared_row_norms(references), TINY)
        return np.sqrt(np.min(squared_distances, 0) / squared_norms)


def align_phase(x: Array, reference: Array) -> Array:
    """Multiply each row of `x` by the sign or phase that brings it closest to `reference`."""
    phases = np.sign(np.vecdot(x, reference))
    return x * np.where(phases == 0, 1, phases).astype(x.dtype)[:, None]


class OneSignal:
    """The problem ``y = |A x|`` for one vector x: the argument of a reference or custom method.

    The entries of A and of `y` have unit mean square. Missing measurements are removed.
    """

    def __init__(self, problem: PhaseProblem, row: int) -> None:
        data = problem.data
        self._operator = problem.operator
        self.valid_mask = None if data.valid_mask is None else data.valid_mask[row]
        self.y = self._select_valid(data.y[row])
        if data.intensities is None:
            self.intensities = self.y**2
        else:
            self.intensities = self._select_valid(data.intensities[row]).astype(self.y.dtype)
        self.shape = len(self.y), self._operator.shape[1]
        self.dtype = self._operator.dtype
        self.start = None if problem.start is None else problem.start[row]
        self.rng = problem.rng
        self.nonnegative = problem.nonnegative
        self.sparsity = problem.sparsity if isinstance(problem.sparsity, int) else self.shape[1]

    def forward(self, x: Array) -> Array:
        """Return ``A x``."""
        return self._select_valid(self._operator.forward(x[None])[0])

    def adjoint(self, z: Array) -> Array:
        """Return ``Aᴴ z``."""
        if self.valid_mask is not None:
            # Missing measurements index an appended zero.
            indices = np.where(self.valid_mask, np.cumsum(self.valid_mask) - 1, -1)
            z = np.append(z, z[:1] * 0)[indices]
        return self._operator.adjoint(z[None])[0]

    def residual(self, x: Array) -> Array:
        """Return ``|A x| − y``."""
        return np.abs(self.forward(x)) - self.y

    def matrix(self) -> Array:
        """Return A as a dense array."""
        if not self._operator.can_materialize:
            raise InputError(
                f"This method needs A as a dense matrix, but shape {self._operator.shape} is too "
                "large. Use method='auto'."
            )
        return self._select_valid(self._operator.unscaled.to_dense()) / self._operator.scale

    def least_squares(self, z: Array, guess: Array, support: Array | None = None) -> Array:
        """Minimise ``‖A x − z‖`` by CG from `guess`, with x zero outside the mask `support`."""
        mask = True if support is None else support
        guess = guess * mask
        return guess + solve_cg(
            lambda x: self.adjoint(self.forward(x)) * mask,
            self.adjoint(z - self.forward(guess)) * mask,
            tol=1e-3,
            max_iter=201,
        )

    def _select_valid(self, values: Array) -> Array:
        return values if self.valid_mask is None else values[self.valid_mask]
