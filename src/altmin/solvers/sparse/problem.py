"""The scaled problem that every method receives, and the fit that the default method returns."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.driver import State
from altmin.operators import Operator
from altmin.solvers.sparse.dictionary import Dictionary, compute_norms, compute_squared_norms

# The estimate has shape (signals, n). Only the default method attaches a `SparseFit`.
type SparseState = State[Array, SparseFit | None]
# One stage of the default method. It yields provisional estimates with their residual norms,
# and returns its fit with a convergence flag for each signal, or one for all.
type Stage = Generator[tuple[Array, Array], None, tuple[SparseFit, Array | bool]]


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseProblem:
    """A block of signals with ``y ≈ A.forward(x)``, where A's columns and y's rows have unit norm.

    A method yields states whose estimate x has shape (signals, n). In the user's units the
    estimate is ``x * y_norms[:, None] / A.scales``.
    """

    A: Dictionary
    y: Array
    y_norms: Array
    """The norm of each signal's measurements, in the user's units."""
    precision: Array
    """For each signal, the largest residual norm that is attributed to rounding."""
    tol: float
    group_labels: Array
    """One label for each column. Columns with the same label have the same prior."""
    coefficient_shape: tuple[int, ...] = (-1,)
    """The shape of the coefficients, which defines those that are adjacent."""
    has_transform_basis: bool = False
    """Whether the basis is a transform, in which a component leaks into adjacent coefficients."""
    wavelet_bands: Array | None = None
    """The band index of each wavelet coefficient, in the shape of the coefficients."""
    atom_norms: Array | float = 1.0
    """The norm of each atom of the basis."""
    oblique_basis: Operator | None = None
    """The basis, unless its atoms are known to be orthogonal."""
    is_nonnegative: Array | None = None
    """A mask of the coefficients that are constrained to be non-negative."""
    known_support: Array | None = None
    """A mask of the coefficients that the user expects to be non-zero."""
    weights: Array | None = None
    error_column_count: int = 0
    """The number of trailing columns that model gross errors."""
    sparsity: int | None = None
    noise_std: float | None
    """The user's `noise`, in the user's units."""
    start: Array | None
    seed: int
    total_signal_count: int
    """The number of signals in all blocks."""
    default_method: Callable[["SparseProblem"], Iterator[SparseState]]
    _default_fits: list["SparseFit"] = field(default_factory=list, init=False)

    @property
    def coefficient_count(self) -> int:
        """The number of columns that belong to the signal and not to gross errors."""
        return self.A.shape[1] - self.error_column_count

    def get_default_fit(self) -> "SparseFit":
        """Return the default method's cached fit, which supplies a sparsity or a noise level."""
        if not self._default_fits:
            (final_state,) = deque(self.default_method(self), 1)
            assert final_state.learned is not None
            self._default_fits.append(final_state.learned)
        return self._default_fits[0]

    def select_signals(self, rows: Array | slice) -> "SparseProblem":
        start = None if self.start is None else self.start[rows]
        return replace(
            self,
            y=self.y[rows],
            y_norms=self.y_norms[rows],
            precision=self.precision[rows],
            start=start,
        )

    def to_single_precision(self) -> "SparseProblem":
        A = self.A.to_single_precision()
        precision = np.maximum(self.precision, 3e-6)
        return replace(self, A=A, y=self.y.astype(A.dtype, copy=False), precision=precision)

    def zeros(self) -> Array:
        return np.zeros((len(self.y), self.A.shape[1]), self.y.dtype)

    def create_initial_estimate(self) -> Array:
        return self.zeros() if self.start is None else self.start.astype(self.y.dtype)

    def residual(self, x: Array) -> Array:
        return self.y - self.A.forward(x)

    def compute_residual_norms(self, x: Array) -> Array:
        return compute_norms(self.residual(x))

    def clip_negatives(self, x: Array) -> Array:
        """Project `x` onto the non-negativity constraints, if there are any."""
        if self.is_nonnegative is None:
            return x
        return np.where(self.is_nonnegative & (x < 0), 0, x)

    def compute_signal_energy(self, squares: Array) -> Array:
        """Sum squared coefficients or variances in the signal's units, without gross errors."""
        scales = self.A.scales[: self.coefficient_count]
        return squares[:, : len(scales)] @ (self.atom_norms * scales.max() / scales) ** 2

    def compute_synthesis_energy(self, x: Array) -> Array:
        """Return the squared norm of the signal of each row of `x`, in which atoms may cancel."""
        if self.oblique_basis is None:
            return self.compute_signal_energy(abs_squared(x))
        scales = self.A.scales[: self.coefficient_count]
        coefficients = x[:, : len(scales)] * (scales.max() / scales)
        signals = self.oblique_basis.forward(coefficients.reshape(-1, *self.oblique_basis.in_shape))
        return compute_squared_norms(signals.reshape(len(x), -1))


@dataclass(frozen=True, eq=False)
class SparseFit:
    """An estimate and its statistics, with one row for each signal.

    `noise_variance`, `squared_error` and `risk` are 0 for an exact fit, and infinite if unknown.
    """

    x: Array
    support: Array
    residual_norms: Array
    noise_variance: Array
    squared_error: Array
    """The expected `compute_signal_energy` of the error."""
    risk: Array
    """The expected squared residual norm on m new measurements."""

    @classmethod
    def create_empty(cls, problem: SparseProblem) -> "SparseFit":
        x = problem.zeros()
        return cls(x, x != 0, np.ones(len(x)), *np.full((3, len(x)), np.inf))

    def select_signals(self, rows: Array) -> "SparseFit":
        return SparseFit(*(array[rows] for array in vars(self).values()))

    def replace_if_better(
        self, rows: Array, candidate: "SparseFit", max_risk_ratio: float = 1.0
    ) -> "SparseFit":
        """Take `rows` from `candidate` where ``candidate.risk < max_risk_ratio * risk[rows]``."""
        is_better = candidate.risk < max_risk_ratio * self.risk[rows]
        if not is_better.any():
            return self
        if len(rows) == len(self.x) and is_better.all():
            return candidate
        return self.replace_signals(rows[is_better], candidate.select_signals(is_better))

    def replace_signals(self, rows: Array, candidate: "SparseFit") -> "SparseFit":
        """Return a copy in which `rows` are the signals of `candidate`."""
        arrays = [array.copy() for array in vars(self).values()]
        for array, replacement in zip(arrays, vars(candidate).values(), strict=True):
            array[rows] = replacement
        return SparseFit(*arrays)
