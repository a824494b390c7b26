"""Identifiability tests: whether other signals of the same rank have the same measurements."""

from dataclasses import replace
from itertools import islice

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian, get_float_info
from altmin.solvers.compressive.problem import SignalMeasurements
from altmin.solvers.compressive.shared_basis import SharedBasis

# The expected norm of the perturbation of each unit column in `_run_perturbation_test`.
_PERTURBATION_NORM = 1e-2


def find_undetermined_signals(
    signals: SignalMeasurements, W: Array, b: Array, rng: np.random.Generator
) -> Array:
    """Return a mask of the signals whose coefficients `b` are not unique, given the basis.

    `W` holds the projections of an orthonormal basis, and `signals` includes the zero signals.
    """
    rank = W.shape[2]
    eps = get_float_info(signals.passes.dtype).eps
    gram = W.conj().mT @ W
    eigenvalues = np.linalg.eigvalsh(gram.real if signals.passes.real else gram)
    is_singular = eigenvalues[:, 0] <= max(1e-13, 1e3 * eps**2) * np.maximum(eigenvalues[:, -1], 1)
    if not signals.phaseless:
        return is_singular
    # Magnitudes need more equations than coefficients, except at rank 1, which has no relative
    # phase.
    is_ambiguous = (signals.equation_counts <= rank) & (rank > 1) & signals.y.any(1)
    # That count does not suffice with duplicate rows: where W is ill-conditioned, seek a second
    # fit.
    indices = np.flatnonzero(
        ~is_singular
        & ~is_ambiguous
        & (eigenvalues[:, 0] < 0.2 * eigenvalues[:, -1])
        & signals.y.any(1)
    )
    if len(indices):
        subproblem = signals.restrict_to_basis(W[indices], indices)
        z = (W @ b[..., None])[indices, :, 0]
        subproblem = replace(subproblem, y=subproblem.apply_measurement_model(z))
        for _ in range(4):
            starts = subproblem.draw_initial_coefficients(b[indices], 2, rng)[:, 1:].copy()
            fits = subproblem.fit(np.eye(rank, dtype=subproblem.dtype), 1e-30, starts)[0]
            squared_norms = abs_squared(b[indices]).sum(1), abs_squared(fits.coefficients).sum(1)
            squared_distance = sum(squared_norms) - 2 * np.abs(
                np.vecdot(b[indices], fits.coefficients)
            )
            is_ambiguous[indices] |= (squared_distance > 1e-4 * squared_norms[0]) & (
                fits.squared_residual_norm < 1e4 * eps**2 * subproblem.counts
            )
    return is_singular | is_ambiguous


def select_sufficient_signals(signals: SignalMeasurements, rank: int) -> SignalMeasurements:
    """Return a prefix of the signals with 8 equations per entry of the basis, or else all.

    A basis that the prefix determines is determined by all signals, so tests try it first.
    """
    cumulative_dof = np.cumsum(np.maximum(signals.equation_counts - rank, 0))
    count = max(int(np.searchsorted(cumulative_dof, 8 * rank * signals.signal_size)) + 1, 16 * rank)
    return signals.take_first_signals(count) if 2 * count < len(cumulative_dof) else signals


def estimate_free_fraction(
    signals: SignalMeasurements,
    basis: Array,
    W: Array,
    b: Array,
    is_exact: bool,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Return the fraction of the basis's directions that the measurements do not constrain.

    Also return the amplification: the ratio of relative error to relative residual. `basis` is
    orthonormal, with projections `W` and coefficients `b`. If `is_exact`, the test resolves a
    single free direction.
    """
    resolution = 1e-5 / basis.size if is_exact else 1e-3
    if (subset := select_sufficient_signals(signals, basis.shape[1])) is not signals:
        count = len(subset.y)
        if not (
            subset_result := _run_perturbation_test(
                subset, basis, W[:count], b[:count], resolution, rng, 25
            )
        )[0]:
            return subset_result
    free_fraction, amplification = _run_perturbation_test(
        signals, basis, W, b, resolution, rng, 1000 if is_exact else 60
    )
    # With noise, the error estimate covers the directions that only converge slowly.
    return free_fraction if is_exact or amplification > 30 else 0.0, amplification


def _run_perturbation_test(
    signals: SignalMeasurements,
    basis: Array,
    W: Array,
    b: Array,
    resolution: float,
    rng: np.random.Generator,
    max_iter: int,
) -> tuple[float, float]:
    """Perturb `basis`, refit its own measurements, and measure the remaining perturbation.

    Return the same pair as `estimate_free_fraction`.
    """
    signal_size, rank = basis.shape
    z = (W @ b[..., None])[..., 0]
    if rank == signal_size:
        return 0.0, 1.0
    # Signs are locally constant, so real magnitudes are equivalent to linear measurements.
    if signals.y.dtype.kind != "c":
        signals = SignalMeasurements(signals.passes, z, signals.gains, signals.energy)
    signals = replace(signals, y=signals.apply_measurement_model(z))
    perturbed_basis = (
        basis + _PERTURBATION_NORM * draw_gaussian(rng, basis.shape, basis.dtype) / signal_size**0.5
    )

    def compute_distance(columns: Array) -> float:
        coordinates = basis.conj().T @ columns
        return (
            float(
                abs_squared(np.linalg.solve(coordinates.T, (columns - basis @ coordinates).T)).sum()
            )
            / rank
        )

    initial_distance = compute_distance(perturbed_basis)
    energy = float(abs_squared(z).sum()) or 1.0
    tol = max(resolution * initial_distance, (20 * get_float_info(signals.passes.dtype).eps) ** 2)
    start = SharedBasis.from_factors(signals, perturbed_basis, b, 1e-30)
    start = replace(start, weights=(abs_squared(b).sum(1) / rank + 0.3) ** -0.5)
    distance = relative_loss = initial_distance
    for fit, _ in islice(start.iterate_lbfgs(0, rng), max_iter):
        distance = compute_distance(fit.basis)
        relative_loss = fit.squared_residual_norm / energy
        if distance <= tol or relative_loss < 1e-9 * distance:
            break
    free_fraction = distance / initial_distance if distance > tol else 0.0
    amplification = (distance / max(relative_loss, 1e-9 * distance, 1e-300)) ** 0.5
    return free_fraction, amplification


def has_disconnected_entries(signals: SignalMeasurements, rng: np.random.Generator) -> bool:
    """Return whether groups of entries have independent phases, as no magnitude couples them."""

    def is_disconnected(subset: SignalMeasurements) -> bool:
        return count_distinct_rows(subset, rng) <= subset.signal_size or _is_support_disconnected(
            subset, rng
        )

    prefix = select_sufficient_signals(signals, 1)
    return (
        signals.signal_size > 1
        and is_disconnected(prefix)
        and (prefix is signals or is_disconnected(signals))
    )


def count_distinct_rows(signals: SignalMeasurements, rng: np.random.Generator) -> int:
    """Count the rows of all A[k] that are distinct up to a scalar factor.

    If the count is at most the signal size, as for samples of one transform, each row's
    coefficient has an independent phase.
    """
    probes = draw_gaussian(rng, (signals.signal_size, 3), signals.dtype)
    W = abs_squared(signals.project(probes)).reshape(-1, 3)
    W = W[W.any(1)]
    tol = 10 * get_float_info(signals.passes.dtype).eps ** 0.7
    groups = np.zeros(len(W), int)
    for key in (W / W.sum(1, keepdims=True)).T:
        order = np.lexsort((key, groups))
        starts_group = (np.diff(key[order], prepend=-1) > tol) | (
            np.diff(groups[order], prepend=-1) > 0
        )
        groups[order] = np.cumsum(starts_group)
    return int(groups.max(initial=0))


def _is_support_disconnected(signals: SignalMeasurements, rng: np.random.Generator) -> bool:
    """Return whether the graph that joins entries in the support of a row is disconnected."""
    visited = np.arange(signals.signal_size) == 0
    weights = rng.random(signals.y.shape)
    for _ in range(50):
        column = draw_gaussian(rng, (signals.signal_size, 1), signals.dtype) * visited[:, None]
        reachable = visited | signals.apply_spectral_matrix(column, 0 * signals.y, weights).any(1)
        if reachable.all() or (reachable == visited).all():
            return not reachable.all()
        visited = reachable
    return False


def has_conjugate_ambiguity(signals: SignalMeasurements, rng: np.random.Generator) -> bool:
    """Return whether the signals are complex and every A[k] real, so ``|A x| = |A conj(x)|``."""
    stack = signals.passes.inner_stack
    if signals.dtype.kind != "c" or stack.signal_size > signals.signal_size:
        return False
    vector = rng.standard_normal((stack.signal_size, 1))
    return signals.passes.take_first_signals(1).is_real(vector) and signals.passes.is_real(vector)


def has_single_operator(signals: SignalMeasurements, rng: np.random.Generator) -> bool:
    """Return whether all A[k] are equal, by a random probe."""
    vector = draw_gaussian(rng, (signals.signal_size, 1), signals.dtype)

    def has_equal_projections(subset: SignalMeasurements) -> bool:
        rows = subset.passes.project(vector)
        return np.abs(rows - rows[0]).max() <= 1e-4 * np.abs(rows).max()

    return (
        len(signals.y) > 1
        and has_equal_projections(signals.take_first_signals(2))
        and has_equal_projections(signals)
    )


def count_duplicate_measurements(signals: SignalMeasurements, rng: np.random.Generator) -> int:
    """Count the measurements that duplicate another measurement of the same signal."""

    def count_ties(values: Array) -> int:
        magnitudes = np.sort(np.abs(values))
        tol = 10 * get_float_info(signals.passes.dtype).eps ** 0.9
        return int((np.diff(magnitudes) < tol * magnitudes[:, 1:]).sum())

    if not count_ties(signals.y):
        return 0
    return count_ties(
        signals.project(draw_gaussian(rng, (signals.signal_size, 1), signals.dtype))[..., 0]
    )
