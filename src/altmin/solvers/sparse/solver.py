"""`sparse_recovery`: validate, scale, solve, assess and build the result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array, Seed, compute_rms
from altmin.core.assessment import build_result_fields
from altmin.core.context import Method, SolveContext, register_methods
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.result import get_working_precision, return_on_interrupt
from altmin.core.validation import check_count
from altmin.operators import DCT, Identity, Operator, Wavelets, as_basis
from altmin.solvers.sparse import convex_methods, reference_methods
from altmin.solvers.sparse.assessment import assess_recovery
from altmin.solvers.sparse.batching import solve_batch
from altmin.solvers.sparse.cascade import run_cascade
from altmin.solvers.sparse.problem import SparseProblem
from altmin.solvers.sparse.result import SparseResult
from altmin.solvers.sparse.scaling import (
    ReducedSystem,
    SignalScaling,
    build_dictionary,
    compute_atom_norms,
    compute_group_labels,
    is_dense_matrix,
    normalize_rows,
    pad_error_columns,
)
from altmin.solvers.sparse.validation import (
    LinearSystem,
    check_noise,
    check_sparsity,
    drop_duplicate_measurements,
    validate_estimate,
    validate_support,
    validate_system,
    validate_weights,
)

METHODS: dict[str, Method] = {
    "basis_pursuit": convex_methods.basis_pursuit,
    "basis_pursuit_denoising": convex_methods.basis_pursuit_denoising,
    "dantzig_selector": convex_methods.dantzig_selector,
    "matching_pursuit": reference_methods.matching_pursuit,
    "omp": reference_methods.omp,
    "iht": reference_methods.iht,
    "modified_cs": convex_methods.modified_cs,
    "weighted_l1": convex_methods.weighted_l1,
    "minimum_energy": reference_methods.minimum_energy,
}
# The named methods that support each option.
_SUPPORTED_METHODS = {
    "known_support": ("modified_cs", "weighted_l1"),
    "weights": ("weighted_l1",),
    "nonnegative": tuple(sorted(set(METHODS) - {"matching_pursuit", "omp", "minimum_energy"})),
    "sparsity": ("omp", "iht"),
}


class _SignalModel(NamedTuple):
    """The validated keywords that describe the signal and the noise."""

    basis: Operator
    is_transform: bool
    known_support: Array | None
    weights: Array | None
    clips_signal: bool
    """Whether `nonnegative` applies to the signal, as it does with a transform for a basis."""
    clips_coefficients: bool
    robust: bool
    sparsity: int | None
    noise: float | None


@register_methods(METHODS)
@return_on_interrupt
def sparse_recovery(
    A: Any,
    y: Any,
    *,
    basis: str | Operator | Array | None = None,
    shape: tuple[int, ...] | None = None,
    known_support: Any = None,
    weights: Any = None,
    nonnegative: bool = False,
    robust: bool = False,
    real: bool = False,
    sparsity: int | None = None,
    noise: float | None = None,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> SparseResult:
    """Recover a sparse or compressible signal x from ``y = A @ x``.

    Parameters
    ----------
    A
        An array, a sparse array or a linear operator.
    y
        The m measurements, or (signals, m) for a batch. NaN marks a missing measurement.
    basis
        The basis in which x is sparse: dct, fourier, wavelet, a wavelet's name, or a matrix or
        operator whose columns are the atoms. By default x itself is sparse.
    shape
        The shape of x, if `A` does not define it.
    known_support
        Flat indices, or a mask, of coefficients expected to be non-zero. Some may be wrong.
    weights
        One weight for each coefficient, as in weighted ℓ1. Lower means more likely non-zero.
    nonnegative
        x has no negative entry. With a matrix or operator of atoms, the coefficients have none.
    robust
        Allow a few measurements to have errors of any size. The result identifies them.
    real
        x is real, although the measurements are complex.
    sparsity
        The maximum number of non-zero coefficients. By default it is estimated from the data.
    noise
        The standard deviation of the noise in y. By default it is estimated from the data.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    SparseResult
        The signal, its coefficients and their support, with a verdict for each signal.

    Notes
    -----
    The default method runs a greedy pursuit, then vector approximate message passing with a
    learned prior, then basis pursuit and OMP, each on the signals that are still unsolved.

    References
    ----------
    Rangan, Schniter and Fletcher (2019), for vector approximate message passing.
    """
    # Validate.
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback)
    _check_method_options(
        context.method_name,
        known_support=known_support,
        weights=weights,
        nonnegative=nonnegative or None,
        sparsity=sparsity,
    )
    system = validate_system(A, y, shape)
    model = _validate_model(
        system, basis, known_support, weights, nonnegative, robust, sparsity, noise
    )
    start = validate_estimate(start, "start", system)
    context.set_truth(validate_estimate(truth, "truth", system))

    # Scale.
    if not robust:
        system = drop_duplicate_measurements(system)
    real = real or nonnegative
    reduced = ReducedSystem.from_system(system, real)
    scaling, problem = _scale_problem(system, reduced, model, real, start, context)

    # Solve.
    signal_size, coefficient_count = model.basis.shape
    is_redundant = coefficient_count > signal_size and not isinstance(model.basis, Identity)
    changes_signal = scaling.changes_signal if is_redundant else None
    signals, run = solve_batch(problem, context, scaling.to_user_units, changes_signal)

    # Assess.
    noise_stds = np.sqrt(reduced.rows_per_measurement * signals.noise_variance) * problem.y_norms
    assessment = assess_recovery(problem, signals, compute_rms(noise_stds))

    # Build the result.
    coefficients = scaling.to_coefficients(signals.x)
    gross_errors = None
    if robust:
        row_errors = scaling.to_gross_errors(signals.x * signals.support)
        gross_errors = reduced.restore_layout(row_errors, np.shape(y))
    return SparseResult(
        estimate=scaling.synthesize_signal(coefficients),
        coefficients=coefficients,
        support=scaling.reshape_coefficients(signals.support),
        ambiguous=scaling.reshape_coefficients(signals.is_ambiguous),
        unseen=np.flatnonzero(problem.A.is_zero_column[:coefficient_count]),
        errors=gross_errors,
        outliers=None if gross_errors is None else gross_errors != 0,
        verdicts=assessment.details.reshape(system.batch_shape),
        error_estimates=signals.relative_errors.reshape(system.batch_shape),
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def _check_method_options(method_name: str, **options: object) -> None:
    for option, value in options.items():
        supported_methods = _SUPPORTED_METHODS[option]
        if value is not None and method_name in METHODS and method_name not in supported_methods:
            raise InputError(
                f"method={method_name!r} does not support {option}. Supported methods: "
                f"{', '.join(map(repr, ['auto', *supported_methods]))}."
            )


def _validate_model(
    system: LinearSystem,
    basis: str | Operator | Array | None,
    known_support: object,
    weights: object,
    nonnegative: bool,
    robust: bool,
    sparsity: int | None,
    noise: float | None,
) -> _SignalModel:
    check_count("sparsity", sparsity)
    check_noise(noise)
    atoms = as_basis(basis, system.A.in_shape)
    check_sparsity(sparsity, system.A.shape[0], atoms.shape[1])
    is_transform = isinstance(basis, str | DCT | Wavelets)
    if nonnegative and not is_transform and atoms.dtype.kind == "c":
        raise InputError("nonnegative=True requires real atoms, but basis is complex.")
    return _SignalModel(
        basis=atoms,
        is_transform=is_transform,
        known_support=validate_support(known_support, atoms.in_shape),
        weights=validate_weights(weights, atoms.in_shape),
        clips_signal=nonnegative and is_transform,
        clips_coefficients=nonnegative and not is_transform,
        robust=robust,
        sparsity=sparsity,
        noise=noise,
    )


def _scale_problem(
    system: LinearSystem,
    reduced: ReducedSystem,
    model: _SignalModel,
    real: bool,
    start: Array | None,
    context: SolveContext,
) -> tuple[SignalScaling, SparseProblem]:
    """Normalize the columns of ``A @ basis`` and the rows of y."""
    basis = model.basis
    n = basis.shape[1]
    A, error_scale = build_dictionary(
        reduced.A, basis, reduced.y, robust=model.robust, is_array=is_dense_matrix(system.A)
    )
    y, y_norms = normalize_rows(reduced.y, A.dtype)
    is_real = real or "c" not in (reduced.A.dtype.kind, reduced.y.dtype.kind)
    scaling = SignalScaling(
        basis, A, y_norms, error_scale, system.batch_shape, is_real, model.clips_signal
    )
    bands = basis.bands() if isinstance(basis, Wavelets) else None
    band_labels = np.zeros(n, np.intp) if bands is None else bands.ravel()
    known_support = model.known_support
    error_column_count = A.shape[1] - n
    atom_norms = compute_atom_norms(basis)
    problem = SparseProblem(
        A=A,
        y=y,
        y_norms=y_norms,
        precision=np.full(len(y), get_working_precision(y.dtype)),
        tol=context.options.get_tolerance(y.dtype),
        group_labels=compute_group_labels(
            band_labels, known_support, model.weights, error_column_count
        ),
        coefficient_shape=basis.in_shape,
        has_transform_basis=model.is_transform,
        wavelet_bands=bands,
        atom_norms=atom_norms,
        oblique_basis=None if isinstance(atom_norms, float) else basis,
        is_nonnegative=np.arange(A.shape[1]) < n if model.clips_coefficients else None,
        known_support=None if known_support is None else pad_error_columns(known_support, A, False),
        weights=None if model.weights is None else pad_error_columns(model.weights, A, 1.0),
        error_column_count=error_column_count,
        sparsity=model.sparsity,
        noise_std=reduced.scale_noise(model.noise),
        start=None if start is None else scaling.to_internal_units(start),
        seed=int(context.rng.integers(1 << 62)),
        total_signal_count=len(y),
        default_method=run_cascade,
    )
    return scaling, problem
