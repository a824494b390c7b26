"""Phase retrieval compared with solvephase: time, recovery thresholds and noise."""

import warnings

import numpy as np
from scipy.optimize import minimize

import altmin
from altmin.core.arrays import draw_gaussian
from altmin.metrics import phase_error
from altmin.operators import CodedDiffraction, Fourier, octanary_masks
from altmin.synthetic import magnitudes
from benchmarks.harness import case, get_data_path, import_peer, print_row, time_runners


def make_peer_runners(operator_name, operand, rows):
    """Return a runner of solvephase's fastest setting on each of `rows`, if it is installed."""
    if not (solvephase := import_peer("solvephase")):
        return {}
    operator = getattr(solvephase.operators, operator_name)(operand)
    settings = {"method": "lbfgs", "init": "weighted", "tol": 3e-11, "seed": 0}
    return {
        "solvephase": lambda: [solvephase.wirtinger(operator, y**2, **settings).x for y in rows]
    }


def make_error_formatter(truths):
    return lambda estimates: f"error {max(map(phase_error, estimates, truths)):.1e}"


@case
def gaussian_time():
    """Complex Gaussian, n = 512, m = 4n."""
    A, y, x = magnitudes(512, 2048, dtype=complex)
    runners = {"altmin": lambda: [altmin.phase_retrieval(A, y).estimate]}
    time_runners(
        runners | make_peer_runners("MatrixOperator", A, [y]), make_error_formatter([x]), repeats=5
    )


@case
def coded_diffraction():
    """A complex 256 × 256 image through six masks."""
    masks, x = (
        octanary_masks((6, 256, 256)),
        draw_gaussian(np.random.default_rng(1), (256, 256), complex),
    )
    y = abs(CodedDiffraction(masks) @ x)
    runners = {"altmin": lambda: [altmin.phase_retrieval(CodedDiffraction(masks), y).estimate]}
    time_runners(
        runners | make_peer_runners("CodedDiffractionOperator", masks, [y]),
        make_error_formatter([x]),
    )


@case
def fibre():
    """Measured 110 × 110 transmission matrices from 550 patterns; the first is timed."""
    patterns = draw_gaussian(np.random.default_rng(0), (550, 110), complex)
    matrices = np.load(get_data_path("imaging/fibre_tm.npz"))["tm"].astype(complex)
    first_magnitudes = abs(matrices[0] @ patterns.T)
    runners = {"altmin": lambda: altmin.phase_retrieval(patterns, first_magnitudes).estimate}
    time_runners(
        runners | make_peer_runners("MatrixOperator", patterns, first_magnitudes),
        make_error_formatter(matrices[0]),
        repeats=1,
    )
    result = altmin.phase_retrieval(patterns, abs(matrices @ patterns.T))
    rows = matrices.reshape(-1, 110)
    print_row(
        f"all {len(rows)} rows",
        f"{result.verdict}, {make_error_formatter(rows)(result.estimate.reshape(-1, 110))}",
    )


@case
def fourier():
    """A non-negative 60 × 60 image from 128 × 128 Fourier magnitudes, in a loose support."""
    x, A = np.pad(np.random.default_rng(0).random((60, 60)), 34), Fourier((128, 128))
    keywords = {"support": np.pad(np.ones((64, 64), bool), 32), "nonnegative": True}
    runners = {
        method: lambda method=method: altmin.phase_retrieval(
            A, abs(A @ x), method=method, **keywords
        )
        for method in ("auto", "hybrid_input_output")
    }
    with warnings.catch_warnings(action="ignore", category=altmin.UnreliableWarning):
        time_runners(
            runners, lambda r: f"{r.verdict}, {phase_error(r.estimate, x, fourier=True):.1e}", 1
        )


def report_success_rate(label, trials, *size, dtype=float, sparsity=None):
    exact_count = wrong_verdict_count = 0
    for seed in range(trials):
        A, y, x = magnitudes(*size, dtype=dtype, rng=seed)
        with warnings.catch_warnings(action="ignore", category=altmin.UnreliableWarning):
            result = altmin.phase_retrieval(A, y, sparsity)
        is_recovered = phase_error(result.estimate, x) < 1e-6
        exact_count += is_recovered
        wrong_verdict_count += result.verdict != ("exact" if is_recovered else "unreliable")
    print_row(label, f"exact in {exact_count} of {trials}; {wrong_verdict_count} wrong verdicts")


@case
def dense_threshold():
    """Exact recoveries of 512 entries."""
    for dtype, ratio in ((complex, 2.2), (complex, 2.1), (float, 1.3), (float, 1.2)):
        report_success_rate(
            f"{dtype.__name__}, m = {ratio}n", 20, 512, int(512 * ratio), dtype=dtype
        )


@case
def sparse_threshold():
    """Exact recoveries of 20 non-zeros among 3000, with unknown sparsity."""
    for m in (350, 300, 250):
        report_success_rate(f"m = {m}", 20, 3000, m, 20, sparsity="auto")


def fit_from_truth(A, y, x):
    def compute_loss(v):
        z = A @ v.view(x.dtype)
        residual = z - y * np.sign(z)
        return np.vdot(residual, residual).real, 2 * (residual.conj() @ A).conj().view(float)

    return minimize(compute_loss, x.view(float), jac=True, method="L-BFGS-B", tol=1e-12).x.view(
        x.dtype
    )


@case
def noise():
    """1% noise, n = 512, m = 4n: the range over ten trials."""
    for dtype in (complex, float):
        ratios = []
        for seed in range(10):
            A, y, x = magnitudes(512, 2048, noise=0.01, dtype=dtype, rng=seed)
            result = altmin.phase_retrieval(A, y)
            error, oracle_error = (
                phase_error(v, x) for v in (result.estimate, fit_from_truth(A, y, x))
            )
            ratios.append((error / oracle_error, result.error_estimate / error))
        for name, values in zip(
            ("error / fit from truth", "estimate / error"), np.transpose(ratios), strict=True
        ):
            print_row(f"{dtype.__name__}, {name}", f"{values.min():.2f} to {values.max():.2f}")
