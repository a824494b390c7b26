"""Sparse recovery compared with SPAMS, spgl1, scikit-learn and PyLops."""

import warnings

import numpy as np
from scipy.optimize import linprog
from scipy.signal import lfilter
from sklearn.datasets import load_sample_image
from sklearn.linear_model import LassoCV, orthogonal_mp

from altmin import UnreliableWarning, correct_errors, operators, sparse_recovery
from altmin.metrics import relative_error
from benchmarks.harness import Skip, case, import_peer, measure_peak_bytes, print_row, time_runners


def make_problem(m, n, k, seed, count=None, signs=False):
    rng = np.random.default_rng(seed)
    A, x = rng.standard_normal((m, n)), np.zeros((count or 1, n))
    A /= np.linalg.norm(A, axis=0)
    for row in x:
        values = rng.standard_normal(k)
        row[rng.choice(n, k, replace=False)] = np.sign(values) if signs else values
    return A, x if count else x[0]


def make_error_formatter(truth):
    return lambda estimate: f"error {relative_error(estimate, truth):.3g}"


def recover_without_warnings(A, y, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnreliableWarning)
        return sparse_recovery(A, y, **options).estimate


def solve_by_homotopy(spams, A, y):
    output = spams.lasso(np.asfortranarray(y[:, None]), D=A, lambda1=1e-9, mode=2)
    return output.toarray()[:, 0]


@case
def one_signal():
    """One exactly sparse signal from Gaussian measurements."""
    spams, spgl1 = import_peer("spams"), import_peer("spgl1")
    for m, n, k in (64, 256, 8), (250, 1000, 40), (1000, 4000, 100), (1000, 4000, 250):
        print(f" {m} × {n}, {k} non-zeros")
        A, x = make_problem(m, n, k, 1)
        y, columns = A @ x, np.asfortranarray(A)
        runners = {"altmin": lambda A=A, y=y: sparse_recovery(A, y).estimate}
        if spams:
            runners["spams.lasso"] = lambda D=columns, y=y: solve_by_homotopy(spams, D, y)
            runners["spams.omp"] = lambda D=columns, y=y, k=k: spams.omp(
                np.asfortranarray(y[:, None]), D, L=2 * k, eps=1e-16
            ).toarray()[:, 0]
        if spgl1 and k < 250:
            runners["spgl1.spg_bp"] = lambda A=A, y=y: spgl1.spg_bp(A, y)[0]
        time_runners(runners, make_error_formatter(x))


@case
def batch():
    """Many right-hand sides; SPAMS is given the sparsity, and uses both cores."""
    spams = import_peer("spams")
    for m, n, k, count in (1000, 4000, 100, 2000), (64, 256, 8, 20000):
        print(f" {m} × {n}, {k} non-zeros, {count} signals")
        A, x = make_problem(m, n, k, 2, count)
        y, columns = x @ A.T, np.asfortranarray(A)
        runners = {"altmin": lambda A=A, y=y: recover_without_warnings(A, y)}
        if spams:
            runners["spams.omp"] = lambda D=columns, y=y, k=k: spams.omp(y.T, D, L=k).toarray().T
        time_runners(runners, make_error_formatter(x), repeats=1)


@case
def limits():
    """Exact recoveries in 20 trials, 250 × 1000, compared with basis pursuit (SPAMS) and OMP."""
    if not (spams := import_peer("spams")):
        raise Skip("needs spams-bin")
    fourier = np.fft.fft(np.eye(1000))[1:500]
    matrices = {
        "Gaussian": lambda A, rng: A,
        "±1 values": lambda A, rng: A,
        "partial Fourier": lambda A, rng: np.vstack(
            [(rows := rng.permutation(fourier)[:125]).real, rows.imag]
        ),
        "correlated columns": lambda A, rng: lfilter([1], [1, -0.9], A),
        "unequal columns": lambda A, rng: A * 10 ** rng.uniform(-1, 1, 1000),
    }
    levels = (70, 110, 120), (60, 70), (70, 100), (30, 60), (70, 100)
    for (name, matrix), counts in zip(matrices.items(), levels, strict=True):
        for k in counts:
            success_counts = np.zeros(3, int)
            for seed in range(100, 120):
                A, x = make_problem(250, 1000, k, seed, signs=name == "±1 values")
                A = matrix(A, np.random.default_rng(seed))
                y, norms = A @ x, np.linalg.norm(A, axis=0)
                greedy = orthogonal_mp(A / norms, y, tol=1e-18 * y @ y) / norms
                convex = solve_by_homotopy(spams, np.asfortranarray(A / norms), y) / norms
                errors = [
                    relative_error(z, x) for z in (recover_without_warnings(A, y), convex, greedy)
                ]
                # The homotopy stops at lambda1=1e-9, so it gets a looser tolerance.
                success_counts += np.less(errors, (1e-6, 1e-4, 1e-6))
            altmin_count, convex_count, omp_count = success_counts
            print_row(
                f"{name}, {k}",
                f"altmin {altmin_count}, basis pursuit {convex_count}, OMP {omp_count}",
            )


@case
def noisy():
    """250 × 1000, 40 non-zeros, 30 dB: the mean error in 20 trials."""
    errors = []
    for seed in range(20):
        A, x = make_problem(250, 1000, 40, seed)
        y = A @ x
        y += np.random.default_rng([seed, 1]).normal(0, np.linalg.norm(y) / 250**0.5 / 10**1.5, 250)
        oracle, result = np.zeros(1000), sparse_recovery(A, y)
        oracle[x != 0] = np.linalg.lstsq(A[:, x != 0], y)[0]
        lasso = LassoCV(fit_intercept=False).fit(A, y).coef_
        output = [relative_error(z, x) for z in (result.estimate, oracle, lasso)]
        errors.append([*output, result.error_estimate])
    names = "altmin", "least squares on the true support", "LassoCV", "altmin's own estimate"
    for name, error in zip(names, np.mean(errors, 0), strict=True):
        print_row(name, f"{error:.4f}")
    time_runners(
        {
            "altmin": lambda: sparse_recovery(A, y),
            "LassoCV": lambda: LassoCV(fit_intercept=False).fit(A, y),
        }
    )


def load_photograph():
    grey = load_sample_image("china.jpg").mean(2) / 255
    return np.pad(grey[:, 64:576], ((0, 85), (0, 0)), mode="reflect")


@case
def image():
    """A 512 × 512 photograph from a quarter of the Hadamard patterns, in db4 wavelets."""
    x, camera = load_photograph(), operators.Hadamard((512, 512), 512 * 128)
    y = camera @ x
    runners = {"altmin": lambda: sparse_recovery(camera, y, basis="wavelet").estimate}
    if pylops := import_peer("pylops"):
        W = pylops.signalprocessing.DWT2D(x.shape, wavelet="db4", level=6)
        H = pylops.FunctionOperator(
            lambda v: camera @ v.reshape(x.shape),
            lambda v: camera.adjoint(v).ravel(),
            *camera.shape,
        )

        def solve_by_fista(eps, steps):
            output = pylops.optimization.sparsity.fista(H @ W.H, y, niter=steps, eps=eps, alpha=1.0)
            return (W.H @ output[0]).reshape(x.shape)

        for eps, steps in (0.2, 25), (0.1, 50), (0.05, 100):
            runners[f"FISTA, eps={eps}, {steps} steps"] = lambda e=eps, s=steps: solve_by_fista(
                e, s
            )
    time_runners(runners, make_error_formatter(x), repeats=1)
    print_row("altmin's peak memory", f"{measure_peak_bytes(runners['altmin']) / 1e6:.0f} MB")


@case
def correction():
    """512 measurements of 256 unknowns, compared with ℓ1 regression by HiGHS."""
    rng = np.random.default_rng(0)
    A, x = rng.standard_normal((512, 256)), rng.standard_normal(256)

    def solve_l1_regression(y):
        return -linprog(-y, A_eq=A.T, b_eq=np.zeros(256), bounds=(-1, 1)).eqlin.marginals

    for count in 60, 130:
        print(f" {count} gross errors")
        y = A @ x
        y[rng.choice(512, count, replace=False)] += 100 * rng.standard_normal(count)
        runners = {
            "altmin": lambda y=y: correct_errors(A, y).estimate,
            "HiGHS": lambda y=y: solve_l1_regression(y),
        }
        time_runners(runners, make_error_formatter(x))
