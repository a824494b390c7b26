"""The outputs of a regression, in blocks of columns, with their loss and its gradient."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, iter_slices
from altmin.core.lowrank import LowRank
from altmin.solvers.regression.design import LANES, DesignMatrix

# The number of entries of the outputs in one block, which is one thread's unit of work.
BLOCK_ENTRIES = 1 << 17


class LinearModel(NamedTuple):
    """The scores are ``design @ (U @ V.T + specific) + bias``.

    `specific` holds the output-specific weights. It and `bias` are empty if unused.
    """

    U: Array
    V: Array
    bias: Array
    specific: Array

    @property
    def rank(self) -> int:
        return self.U.shape[1]

    def compute_coefficients(self) -> LowRank:
        """Return ``U @ V.T + specific``, which has full rank if `specific` is not empty."""
        shared = LowRank(self.U, self.V)
        return factorize_dense(shared.to_dense() + self.specific) if self.specific.size else shared


def factorize_dense(W: Array) -> LowRank:
    """Return the dense `W` as a `LowRank` with one identity factor."""
    identity = np.eye(min(W.shape), dtype=W.dtype)
    return LowRank(W, identity) if len(W) >= len(W.T) else LowRank(identity, W.T)


class LossEvaluation(NamedTuple):
    """A model's loss and half its gradient, under a `precision` for each output."""

    loss: float
    gradient: LinearModel
    score_gradients: list[Array]
    """Half the loss's derivative in each score, by block."""
    precision: Array


@dataclass(frozen=True, eq=False)
class SquaredLoss:
    """Squared error. `values` is zero at missing entries, and `mask` is None if there are none."""

    values: Array
    mask: Array | None

    def compute_loss(self, scores: Array, precision: Array) -> tuple[float, Array]:
        scores -= self.values
        if self.mask is not None:
            scores *= self.mask
        score_gradients = scores * precision
        return float(np.vdot(scores, score_gradients).real), score_gradients


@dataclass(frozen=True, eq=False)
class LogisticLoss:
    """Twice the logistic loss. `signs` is -1 for label 1, +1 for label 0, and 0 if missing."""

    signs: Array
    missing_count: int

    def compute_loss(self, scores: Array, precision: Array) -> tuple[float, Array]:
        scores *= self.signs
        odds = np.exp(np.clip(scores, -40, 40, out=scores), out=scores)
        total = odds + 1
        odds /= total
        odds *= self.signs
        return 2 * (float(np.log(total, out=total).sum()) - self.missing_count * math.log(2)), odds


class RegressionProblem:
    """The outputs `values`, with NaN where missing, and their loss under a `LinearModel`.

    If `is_logistic`, the observed values are 0 or 1, and the scores are log-odds.
    """

    def __init__(
        self, design: DesignMatrix, values: Array, pool: ThreadExecutor, is_logistic: bool = False
    ) -> None:
        self.design = design
        self.pool = pool
        self.is_logistic = is_logistic
        self.dtype = values.dtype
        self.mask = ~np.isnan(values)
        self.observed_counts = self.mask.sum(0)
        self.shape = design.width, values.shape[1]
        self.is_complete = bool(self.mask.all())
        width = LANES * max(1, BLOCK_ENTRIES // (LANES * len(values)))
        self.column_slices = list(iter_slices(values.shape[1], width))
        self.blocks: list[SquaredLoss | LogisticLoss] = []
        self.totals = np.nansum(values, 0)
        self.norm = float(np.nansum(abs_squared(values))) ** 0.5
        for columns in self.column_slices:
            mask = np.ascontiguousarray(self.mask[:, columns])
            observed_values = np.ascontiguousarray(np.where(mask, values[:, columns], 0))
            if is_logistic:
                self.blocks.append(LogisticLoss(mask - 2 * observed_values, int((~mask).sum())))
            else:
                self.blocks.append(SquaredLoss(observed_values, None if self.is_complete else mask))
        self.call_count = 0

    def evaluate_loss(self, model: LinearModel, precision: Array) -> LossEvaluation:
        """Return the loss of `model` and its gradient. `precision` weights each squared error."""
        self.call_count += 1
        Z, V = self.design.forward(model.U), model.V
        if model.bias.size:
            Z, V = np.column_stack([Z, np.ones(len(Z), Z.dtype)]), np.column_stack([V, model.bias])
        specific_gradient = np.empty_like(model.specific)

        def evaluate_block(index: int) -> tuple[float, Array, Array, Array]:
            columns = self.column_slices[index]
            scores = Z @ V[columns].T
            if specific_gradient.size:
                scores += self.design.forward(model.specific[:, columns])
            loss, score_gradients = self.blocks[index].compute_loss(scores, precision[columns])
            if specific_gradient.size:
                specific_gradient[:, columns] = self.design.adjoint(score_gradients)
            return (
                loss,
                score_gradients,
                score_gradients @ model.V[columns].conj(),
                score_gradients.T @ Z.conj(),
            )

        block_results = self.pool.map(evaluate_block, range(len(self.column_slices)))
        losses, score_gradients, sample_gradients, output_gradients = zip(
            *block_results, strict=True
        )
        right = np.vstack(output_gradients)
        left = self.design.adjoint(sum(sample_gradients[1:], sample_gradients[0]))
        gradient = LinearModel(
            left, right[:, : model.rank], right[:, model.rank :].ravel(), specific_gradient
        )
        return LossEvaluation(sum(losses), gradient, list(score_gradients), precision)

    def compute_gradient_energies(self, evaluation: LossEvaluation) -> Array:
        """Return the squared norm of each output's score gradients."""
        return np.concatenate(
            [np.einsum("il,il->l", s, s.conj()).real for s in evaluation.score_gradients]
        )

    def compute_directional_energies(self, evaluation: LossEvaluation, V: Array) -> Array:
        """Return the squared norm of the score gradients along each column of `V`."""
        pairs = zip(evaluation.score_gradients, self.column_slices, strict=True)
        return abs_squared(
            sum(score_gradients @ V[columns].conj() for score_gradients, columns in pairs)
        ).sum(0)

    def compute_full_gradient(self, evaluation: LossEvaluation) -> Array:
        """Return half the gradient of the loss in the full coefficient matrix."""
        if evaluation.gradient.specific.size:
            return evaluation.gradient.specific
        return np.hstack(self.pool.map(self.design.adjoint, evaluation.score_gradients))


class ProjectedProblem(RegressionProblem):
    """Complete outputs projected onto an orthogonal design.

    The cost of a step is then independent of the number of samples. Score gradients refer to the
    projected coordinates. `orthogonal_residual` is the part of the outputs that no model fits.
    """

    def __init__(self, design: DesignMatrix, values: Array, pool: ThreadExecutor) -> None:
        self.design = design
        self.pool = pool
        self.is_logistic = False
        self.dtype = values.dtype
        self.observed_counts = np.full(values.shape[1], len(values))
        self.shape = design.width, values.shape[1]
        self.norm = float(np.linalg.norm(values))
        self.is_complete = True
        self.column_slices = [slice(None)]
        self.call_count = 0
        self._column_norms = np.sqrt(design.energy)[:, None]
        least_squares = design.adjoint(values) / self._column_norms**2
        self.orthogonal_residual = values - design.forward(least_squares)
        if np.linalg.norm(self.orthogonal_residual) < 1e-3 * self.norm:
            # Iterative refinement: columns from a Gram matrix are only approximately orthogonal.
            least_squares += design.adjoint(self.orthogonal_residual) / self._column_norms**2
            self.orthogonal_residual = values - design.forward(least_squares)
        self._values = least_squares * self._column_norms
        self._orthogonal_energy = abs_squared(self.orthogonal_residual).sum(0)

    def evaluate_loss(self, model: LinearModel, precision: Array) -> LossEvaluation:
        self.call_count += 1
        Z = self._column_norms * model.U
        scores = Z @ model.V.T
        if model.specific.size:
            scores += self._column_norms * model.specific
        loss, score_gradients = SquaredLoss(self._values, None).compute_loss(scores, precision)
        specific_gradient = (
            self._column_norms * score_gradients if model.specific.size else model.specific
        )
        left, right = (
            self._column_norms * (score_gradients @ model.V.conj()),
            score_gradients.T @ Z.conj(),
        )
        gradient = LinearModel(left, right, model.bias, specific_gradient)
        return LossEvaluation(
            loss + float(self._orthogonal_energy @ precision),
            gradient,
            [score_gradients],
            precision,
        )

    def solve_noiseless(self, tol: float) -> LowRank | None:
        """Return the coefficients of lowest rank with a relative residual below `tol`, or None."""
        allowed_energy = (tol * self.norm) ** 2 - self._orthogonal_energy.sum()
        if allowed_energy < 0:
            return None
        U, s, Vt = np.linalg.svd(self._values, full_matrices=False)
        is_kept = np.cumsum(s[::-1] ** 2)[::-1] > allowed_energy
        return LowRank(U[:, is_kept] * s[is_kept] / self._column_norms, Vt[is_kept].T)

    def compute_gradient_energies(self, evaluation: LossEvaluation) -> Array:
        return (
            super().compute_gradient_energies(evaluation)
            + self._orthogonal_energy * evaluation.precision**2
        )

    def compute_directional_energies(self, evaluation: LossEvaluation, V: Array) -> Array:
        projected = self.orthogonal_residual @ (evaluation.precision[:, None] * V.conj())
        return super().compute_directional_energies(evaluation, V) + abs_squared(projected).sum(0)

    def compute_full_gradient(self, evaluation: LossEvaluation) -> Array:
        return self._column_norms * evaluation.score_gradients[0]
