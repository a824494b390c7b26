"""Compressive PCA and low-rank phase retrieval: time, memory and sample complexity."""

import time
import warnings
from functools import partial

import numpy as np

import altmin
from altmin.backends.threads import ThreadExecutor
from altmin.metrics import summed_phase_distance
from altmin.solvers.compressive.scaling import normalize_signals
from altmin.synthetic.signals import compressive
from benchmarks.harness import case, measure_peak_bytes, print_row, time_runners

RANK = 4
SOLVERS = {False: altmin.compressive_pca, True: altmin.low_rank_phase_retrieval}
SHAPES = {False: (600, 600), True: (400, 200)}


def generate_problem(phaseless, m, **options):
    return compressive(SHAPES[phaseless], RANK, m, phaseless=phaseless, **options)


def compute_error(estimate, truth, phaseless=False):
    if phaseless:
        return summed_phase_distance(estimate, truth) / truth.norm()
    return altmin.metrics.relative_error(estimate, truth)


def numpy_altgdmin(A, y, rank, tol):
    """AltGDmin (Nayer and Vaswani, 2023), with one matrix product for each pass over A."""
    q, m, n = A.shape
    rows = A.reshape(q * m, n)
    max_residual_norm = tol * np.linalg.norm(y)
    truncated_y = np.where(np.abs(y) <= 3 * np.sqrt(np.mean(y * y)), y, 0)
    basis = np.linalg.svd((truncated_y[:, None] @ A)[:, 0], full_matrices=False).Vh[:rank].T
    for _ in range(2000):
        W = (rows @ basis).reshape(q, m, rank)
        B = np.linalg.solve(W.mT @ W, np.vecdot(W, y[..., None], axis=1)[..., None])[..., 0]
        residual = np.vecdot(W, B[:, None]) - y
        if np.linalg.norm(residual) <= max_residual_norm:
            break
        gradient = rows.T @ (residual[..., None] * B[:, None]).reshape(q * m, rank)
        basis = np.linalg.qr(basis - gradient / (2 * m * np.linalg.norm(B, 2) ** 2)).Q
    return altmin.LowRank(B, basis)


@case
def linear():
    """Time to a residual of 1e-10, verdict included: n = q = 600, rank 4, m = 30."""
    A, y, truth = generate_problem(False, 30)
    solve = partial(altmin.compressive_pca, A, y, tol=1e-10)
    runners = {
        "altmin": lambda: solve(RANK).estimate,
        "altmin, rank not given": lambda: solve().estimate,
        "AltGDmin in NumPy": lambda: numpy_altgdmin(A, y, RANK, 1e-10),
    }
    time_runners(runners, lambda estimate: f"error {compute_error(estimate, truth):.0e}")


@case
def phaseless():
    """Time to a residual of 1e-10, verdict included: n = 200, q = 400, rank 4, m = 80."""
    A, y, truth = generate_problem(True, 80)
    solve = partial(altmin.low_rank_phase_retrieval, A, y, RANK, tol=1e-10)
    runners = {"altmin": solve}
    runners |= {
        f"method={name}": partial(solve, method=name) for name in ("altmin_lowrap", "altgdmin")
    }
    time_runners(runners, lambda result: f"error {compute_error(result.estimate, truth, True):.0e}")


@case
def one_pass():
    """Coefficients and gradient for every signal, against summing the same 768 MB."""
    A, y, truth = compressive((2000, 1200), RANK, 40)
    for workers in (1, 2):
        with ThreadExecutor(workers) as executor:
            rng = np.random.default_rng(0)
            signals = normalize_signals(A, y, False, False, None, executor, rng).signals
            starts = signals.draw_initial_coefficients(truth.left, 0, rng)
            halves = np.array_split(A, workers)
            runners = {
                f"one pass, {workers} thread(s)": partial(signals.fit, truth.right, 0.01, starts),
                f"sum, {workers} thread(s)": partial(executor.map, np.sum, halves),
            }
            time_runners(runners, repeats=7)


@case
def scaling():
    """Time and extra memory as the signals grow tenfold: n = 300, rank 4, m = 20."""
    for q in (600, 6000):
        A, y, _ = compressive((q, 300), RANK, 20)
        solve = partial(altmin.compressive_pca, A, y, RANK)
        time_runners({f"q = {q}": solve}, lambda result: f"{result.iterations} steps")
        print_row(
            "", f"{measure_peak_bytes(solve) / 1e6:.1f} MB beside the {A.nbytes / 1e6:.0f} MB of A"
        )


def format_success_rate(phaseless, m, rank=RANK, method="auto", **options):
    start_time = time.perf_counter()
    success_count = 0
    false_exact_count = 0
    for seed in range(100, 110):
        A, y, truth = generate_problem(phaseless, m, rng=seed, **options)
        with warnings.catch_warnings(action="ignore", category=altmin.UnreliableWarning):
            result = SOLVERS[phaseless](A, y, rank, method=method)
        exact = compute_error(result.estimate, truth, phaseless) < 1e-6
        success_count += exact
        false_exact_count += result.verdict == "exact" and not exact
    seconds = (time.perf_counter() - start_time) / 10
    return f"{success_count} of 10 exact, {false_exact_count} false verdicts, {seconds:.1f} s each"


@case
def min_measurements():
    """Exact recoveries near the counting limit, which is m = 8 with phases and 6 without."""
    print_row("linear, m = 9", format_success_rate(False, 9))
    for m in (20, 16):
        print_row(f"phaseless, m = {m}", format_success_rate(True, m))
    print_row("phaseless, complex, m = 25", format_success_rate(True, 25, dtype=complex))
    for name, phaseless, m in (("linear", False, 13), ("phaseless", True, 30)):
        print_row(
            f"{name}, m = {m}, condition 100", format_success_rate(phaseless, m, condition=100)
        )
        print_row(f"{name}, m = {m}, no rank", format_success_rate(phaseless, m, None))


@case
def noisy():
    """With 1% noise: the error over that of a fit started at the truth, in three problems."""
    for name, phaseless, m in (("linear", False, 18), ("phaseless", True, 32)):
        ratios, estimates = [], []
        for seed in range(100, 103):
            A, y, truth = generate_problem(phaseless, m, noise=0.01, rng=seed)
            result = SOLVERS[phaseless](A, y)
            method = "altmin_lowrap" if phaseless else "altmin"
            oracle_results = [
                SOLVERS[phaseless](A, y, RANK, start=truth, method=oracle_method)
                for oracle_method in ("auto", method)
            ]
            default_error, *reference_errors = (
                compute_error(x.estimate, truth, phaseless) for x in (result, *oracle_results)
            )
            ratios.append(default_error / min(reference_errors))
            estimates.append(result.error_estimate / default_error)
        ratio_range = f"{min(estimates):.2f} to {max(estimates):.2f}"
        print_row(
            f"{name}, m = {m}",
            f"at most {max(ratios):.3f}; error_estimate over error {ratio_range}",
        )
