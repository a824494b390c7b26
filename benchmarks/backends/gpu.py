"""The GPU path: a pass against the memory bandwidth, a whole solve, and what crosses the bus."""

from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np

import altmin
from altmin.backends import devices
from altmin.backends.threads import ThreadExecutor
from altmin.imaging import dynamic_mri
from altmin.metrics import relative_error
from altmin.operators import Fourier
from altmin.solvers.compressive.scaling import normalize_signals
from altmin.synthetic import scans
from benchmarks.harness import Skip, case, print_row, time_runners

RANK, SHAPE = 4, (4000, 100, 5000)


def find_gpu():
    """The device, and a function that draws single-precision normal numbers on it."""
    if find_spec("torch") and (torch := import_module("torch")).cuda.is_available():
        print_row("device", torch.cuda.get_device_name())
        draw = lambda shape: torch.randn(shape, device="cuda")  # noqa: E731
    elif find_spec("cupy") and (cupy := import_module("cupy")).is_available():
        print_row("device", cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
        draw = lambda shape: cupy.random.standard_normal(shape, dtype="float32")  # noqa: E731
    else:
        raise Skip("needs a GPU with 10 GB free, and PyTorch or CuPy")
    return devices.get_device(draw((1,))), draw


def make_problem(draw):
    (q, _, n), A = SHAPE, draw(SHAPE)
    left, right = draw((q, RANK)), draw((n, RANK))
    return A, (A @ (left @ right.T)[..., None])[..., 0], altmin.LowRank(left, right)


def take_altgdmin_step(xp, A, y, basis):
    """The coefficients, the norm of the misfit, and the gradient (Nayer and Vaswani, 2023)."""
    rows = A.reshape(-1, A.shape[2])
    projected = (rows @ basis).reshape(*y.shape, RANK)
    B = xp.linalg.solve(projected.mT @ projected, projected.mT @ y[..., None])
    residual = projected @ B - y[..., None]
    gradient = rows.T @ (residual * B.mT).reshape(-1, RANK)
    return B[..., 0], float(xp.linalg.vector_norm(residual)), gradient


def run_altgdmin(xp, A, y, tol):
    trimmed = xp.where(xp.abs(y) <= 3 * xp.sqrt(xp.mean(y * y)), y, 0 * y)
    first = (trimmed[:, None] @ A)[:, 0]
    basis = xp.linalg.qr(first.T @ xp.linalg.eigh(first @ first.T)[1][:, -RANK:])[0]
    target_norm = tol * float(xp.linalg.vector_norm(y))
    for _ in range(500):
        B, residual, gradient = take_altgdmin_step(xp, A, y, basis)
        if residual <= target_norm:
            break
        basis = xp.linalg.qr(basis - gradient / (2 * A.shape[1] * xp.linalg.svdvals(B)[0] ** 2))[0]
    return altmin.LowRank(B, basis)


@case
def one_pass():
    """A pass of compressive PCA over 8 GB, which reads A twice, beside two plain sums of A."""
    device, draw = find_gpu()
    (A, y, _), xp, rng = make_problem(draw), device.xp, np.random.default_rng(0)
    signals = normalize_signals(
        A, devices.to_host(y), False, False, None, ThreadExecutor(1), rng
    ).signals
    basis = np.linalg.qr(rng.standard_normal((SHAPE[2], RANK))).Q
    starts, on_device = (
        signals.draw_initial_coefficients(np.zeros((SHAPE[0], RANK)), 0, rng),
        device.put(basis, "f4"),
    )
    runners = {
        "altmin": lambda: signals.fit(basis, 1e-6, starts),
        "AltGDmin step": lambda: devices.to_host(take_altgdmin_step(xp, A, y, on_device)),
        "two sums of A": lambda: float(xp.sum(A) + xp.sum(A)),
    }
    seconds = time_runners(runners, repeats=9)
    rate, fraction = (
        8e-9 * np.prod(SHAPE) / seconds["altmin"],
        seconds["two sums of A"] / seconds["altmin"],
    )
    print_row("altmin reads", f"{rate:9.0f} GB/s, {fraction:.0%} of the bandwidth that a sum gets")


@case
def solve():
    """Compressive PCA of the same problem, to a residual of 1e-5."""
    device, draw = find_gpu()
    A, y, truth = make_problem(draw)
    runners = {
        "altmin": lambda: altmin.compressive_pca(A, y, RANK, tol=1e-5).estimate,
        "AltGDmin": lambda: run_altgdmin(device.xp, A, y, 1e-5),
    }
    time_runners(runners, lambda estimate: f"error {relative_error(estimate, truth):.0e}")


def iter_traffic_problems():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1500, RANK)) @ rng.standard_normal((RANK, 1000))
    noisy = X + 0.3 * rng.standard_normal(X.shape)
    yield altmin.matrix_completion, np.where(rng.random(X.shape) < 0.3, noisy, np.nan).astype("f4")
    yield altmin.robust_pca, np.where(rng.random(X.shape) < 0.05, 20, noisy).astype("f4")
    A = rng.standard_normal((300, 60, 500), "f4")
    y = (A @ X[:300, :500, None].astype("f4"))[..., 0]
    yield altmin.compressive_pca, A, y
    A = rng.standard_normal((6000, 1000), "f4")
    yield altmin.phase_retrieval, A, np.abs(A @ X[0].astype("f4"))
    shape = 64, 64
    images = scans.phantom(shape, 12)[:, None] * scans.coil_sensitivities(shape, 8)
    yield (
        dynamic_mri,
        (Fourier(shape) @ images * scans.radial_mask(shape, 10, 12)[:, None]).astype("c8"),
    )


@case
def traffic():
    """Bytes between the host and array-api-strict's second device, as shares of the input."""
    if not find_spec("array_api_strict"):
        raise Skip("needs array-api-strict")
    xp, moved = import_module("array_api_strict"), [0]
    fetch, send = devices._copy_to_host, xp.asarray

    def count_bytes(array):
        moved[0] += getattr(array, "nbytes", 0)
        return array

    for solver, *arguments in iter_traffic_problems():
        on_device = [send(array, device=xp.Device("device1")) for array in arguments]
        moved[0] = 0
        with (
            patch.object(devices, "_copy_to_host", lambda array: count_bytes(fetch(array))),
            patch.object(xp, "asarray", lambda array, **how: send(count_bytes(array), **how)),
        ):
            result = solver(*on_device)
        total = moved[0] / arguments[0].nbytes
        text = f"{total:6.2f} × {arguments[0].nbytes / 1e6:.0f} MB in {result.iterations} steps"
        print_row(solver.__name__, f"{text}, {result.verdict}")
