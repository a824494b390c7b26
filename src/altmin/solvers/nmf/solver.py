"""The public function `nmf` and its result."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, Seed
from altmin.core.assessment import build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import State
from altmin.core.errors import InputError, UnreliableWarning
from altmin.core.lowrank import LowRank
from altmin.core.records import NOT_STORED, Key
from altmin.core.result import Result, return_on_interrupt
from altmin.core.validation import check_choice, check_rank, get_estimate
from altmin.metrics import relative_error
from altmin.solvers.matrix_validation import reject_entries, validate_matrix, validate_start
from altmin.solvers.nmf.assessment import assess_factorization
from altmin.solvers.nmf.hals import hals, iterate_merged_hals, multiplicative
from altmin.solvers.nmf.kullback_leibler import (
    iterate_multiplicative_updates,
    multiplicative_divergence,
)
from altmin.solvers.nmf.problem import NMFProblem
from altmin.solvers.nmf.scaling import Scaling
from altmin.solvers.pca.noise_model import NoiseModel
from altmin.solvers.pca.result import PCAResult
from altmin.solvers.pca.solver import MAX_CROSS_CHECKED_ENTRIES, pca

METHODS: dict[str, Method] = {"hals": hals, "multiplicative": multiplicative}
LOSSES = ("auto", "squared", "kullback-leibler")
# With this many entries for each parameter, missing at random, a given rank needs no completion.
MIN_OVERSAMPLING = 4
MASK_EDGE_MARGIN = 1.15
# A lower relative noise level may be that of an unconverged completion of exact data.
MIN_PRIOR_NOISE = 1e-3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NMFResult(Result[LowRank]):
    """The estimate is ``scores @ components``, and neither has a negative entry."""

    scores: Annotated[Array, Key("scores")]
    components: Annotated[Array, Key("components")]
    """Rows of unit norm, in decreasing order of the norm of their scores."""
    residual: Annotated[float, Key("residual")]
    """The norm of ``X - estimate``, relative to that of X."""
    loss: Annotated[str, NOT_STORED] = "squared"
    """The loss that was minimised: "squared" or "kullback-leibler"."""
    noise_model: Annotated[NoiseModel | None, NOT_STORED] = None
    """The learned noise that chose the loss or weighted the squares, or None."""

    @property
    def rank(self) -> int:
        return self.estimate.rank

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"residual": self.residual}


@register_methods(METHODS)
@return_on_interrupt
def nmf(
    X: Any,
    rank: int | None = None,
    *,
    loss: str = "auto",
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: LowRank | Array | NMFResult | None = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> NMFResult:
    """Factorise a non-negative matrix into two non-negative factors of low rank.

    Parameters
    ----------
    X
        An array, a masked array or a data frame of numbers, with NaN for missing entries, or a
        SciPy sparse array, whose absent entries are zeros.
    rank
        The number of components. By default, the number of singular values above the noise level.
    loss
        "squared" or "kullback-leibler". "auto" is the latter for Poisson counts, and otherwise
        squares that are weighted by the learned noise if it is uneven or heavy-tailed.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    NMFResult
        The non-negative `scores` and `components`, the relative `residual`, and the verdict.

    Notes
    -----
    The default method minimises ``‖X − scores @ components‖²`` by hierarchical alternating least
    squares with extrapolation (Ang and Gillis, 2019), and the Kullback-Leibler divergence by
    multiplicative updates (Lee and Seung, 2001) with extrapolation.
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback, truth)
    # Validate.
    matrix = validate_nonnegative(X)
    check_choice("loss", loss, LOSSES)
    initial_estimate = validate_start(start, matrix)
    check_rank(rank, matrix.shape)
    if initial_estimate is not None and isinstance(get_estimate(start), LowRank):
        rank = rank or initial_estimate.rank
        if initial_estimate.rank != rank:
            raise InputError(f"start has rank {initial_estimate.rank}, but needs {rank}.")
    if loss == "kullback-leibler" and context.algorithm not in (None, multiplicative):
        raise InputError(
            f"method={context.method_name!r} does not support loss='kullback-leibler'. "
            "Supported methods: 'auto', 'multiplicative'."
        )
    # Learn the rank and the noise.
    reference = _fit_reference(matrix, rank, rng, workers)
    noise_model = None
    if reference is not None:
        rank = rank or max(reference.rank, 1)
        if loss == "auto" and not context.algorithm and rank >= reference.rank:
            noise_model = reference.noise_model
    assert rank is not None
    if loss == "auto":
        loss = "kullback-leibler" if noise_model and noise_model.is_poisson else "squared"
    with context.open_executor() as pool:
        # Scale.
        weighting = noise_model if loss == "squared" else None
        scaling = Scaling.from_noise_model(weighting, matrix)
        problem = unweighted = NMFProblem(matrix, pool, context.rng, initial_estimate)
        if weighting and reference is not None:
            equalized = scaling.equalize_matrix(matrix, weighting, reference.estimate)
            problem = NMFProblem(
                equalized, pool, context.rng, scaling.scale_start(initial_estimate)
            )
        elif _needs_prior(problem, reference) and loss == "squared" and not context.algorithm:
            assert reference is not None
            problem = NMFProblem(matrix, pool, context.rng, initial_estimate)
            problem.add_pseudo_observations(reference.estimate.to_dense(), reference.noise_level)
        to_user_units = partial(scaling.to_user_units, problem.unit)
        # Solve.
        run = context.run_fit(
            _select_algorithm(context.algorithm, loss, tol)(problem, rank),
            problem,
            problem.dtype,
            label="Factorising",
            to_user_units=to_user_units,
            compute_error=relative_error,
        )
        # Assess the returned factors.
        estimate = to_user_units(run.state.estimate)
        normalized = estimate * (1 / unweighted.unit)
        residual = unweighted.compute_relative_residual(normalized)
        assessment = assess_factorization(
            unweighted, normalized, residual, run.converged, reference
        )
    # Build the result.
    return NMFResult(
        estimate=estimate,
        scores=estimate.left,
        components=estimate.right.T,
        residual=residual,
        loss=loss,
        noise_model=noise_model,
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def validate_nonnegative(X: Any, *, allow_all_missing: bool = False) -> Any:
    """Return `X` as `validate_matrix` does; raise InputError for complex or negative entries."""
    matrix = validate_matrix(X, allow_all_missing=allow_all_missing)[0]
    if matrix.dtype.kind == "c":
        raise InputError("A non-negative factorisation needs real numbers, and X is complex.")
    negative = (matrix.data if sp.issparse(matrix) else matrix) < 0
    reject_entries(matrix, negative, "is negative", "Shift or clip the data, or use pca.")
    return matrix


def _fit_reference(
    matrix: Any, rank: int | None, rng: Seed, workers: int | None
) -> PCAResult | None:
    """Return the uncentred PCA at its own rank, or None if `rank` is given and that is costly."""
    if rank and (
        matrix.shape[0] * matrix.shape[1] > MAX_CROSS_CHECKED_ENTRIES
        or _is_randomly_oversampled(matrix, rank)
    ):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnreliableWarning)
        return pca(matrix, center=False, rng=rng, workers=workers)


def _is_randomly_oversampled(matrix: Any, rank: int) -> bool:
    """Return whether entries are missing, but at random and with many left for each parameter."""
    if sp.issparse(matrix) or (observed_mask := ~np.isnan(matrix)).all():
        return False
    fraction = observed_mask.mean()
    # The spectral norm of a centred random mask is at the Marchenko-Pastur edge.
    edge = (fraction * (1 - fraction)) ** 0.5 * np.sqrt(matrix.shape).sum()
    return bool(
        observed_mask.sum() >= MIN_OVERSAMPLING * rank * sum(matrix.shape)
        and np.linalg.norm(observed_mask - fraction, 2) <= MASK_EDGE_MARGIN * edge
    )


def _needs_prior(problem: NMFProblem, reference: PCAResult | None) -> bool:
    """Return whether entries are missing, and a completion has found noise in the others."""
    return (
        problem.observed_mask is not None
        and reference is not None
        and reference.noise_level > MIN_PRIOR_NOISE * problem.unit
    )


def _select_algorithm(algorithm: Method | None, loss: str, tol: float | None) -> Method:
    if loss == "squared":
        return algorithm or iterate_merged_hals
    if algorithm:
        return multiplicative_divergence
    return partial(iterate_multiplicative_updates, stops_early=tol is None)
