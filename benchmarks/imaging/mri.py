"""MRI beside BART and PyProximal, whose weights were tuned against the truth."""

import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from altmin import UnreliableWarning
from altmin.imaging import dynamic_mri, mri
from altmin.io.images.cfl import read_cfl, write_cfl
from altmin.metrics import relative_error
from benchmarks.harness import (
    case,
    get_data_path,
    import_peer,
    measure_peak_bytes,
    print_row,
    time_runners,
)
from benchmarks.imaging import scans

BART_WEIGHTS = {
    ("brain", 4): 1e-3,
    ("dce_abdomen", 4): 1e-3,
    ("brain", "noise"): 4e-4,
    ("dce_abdomen", "noise"): 4e-4,
    ("brain", "heavy_noise"): 1e-2,
    ("dce_abdomen", "heavy_noise"): 5e-3,
}


def get_data_directory():
    return get_data_path(scans.MASKS).parents[1]


def run_bart(commands, inputs, outputs):
    """Run BART's commands on arrays, each given with its BART dimensions."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, (array, dimensions) in inputs.items():
            write_cfl(Path(scratch, name), array, dimensions)
        for command in commands:
            subprocess.run(["bart", *command.split()], cwd=scratch, check=True, capture_output=True)
        return [np.array(read_cfl(Path(scratch, name))).squeeze() for name in outputs]


def add_bart_runner(runners, name, run):
    if shutil.which("bart"):
        return runners | {name: run}
    print_row("BART", "not installed")
    return runners


def reconstruct_with_bart(scan, weight):
    frames, *image_shape = scan.truth.shape
    inputs = {
        "k": (scan.kspace.reshape(frames, -1, *image_shape), (10, 3, 0, 1)),
        "p": (scan.mask, (10, 0, 1)),
        "s": (np.ones((1, *image_shape)) if scan.maps is None else scan.maps, (3, 0, 1)),
    }
    (images,) = run_bart([f"pics -w 1 -i 100 -R L:3:3:{weight} -b 8 -p p k s x"], inputs, "x")
    return np.moveaxis(images, -1, 0)


def compute_aligned_error(scan, images):
    """BART's centring changes the global phase on some grids, and shifts odd ones by a pixel."""
    candidates = (np.roll(images, shift, (1, 2)) for shift in product((-1, 0, 1), repeat=2))
    return min(
        scan.compute_squared_error(candidate * np.sign(np.vdot(candidate, scan.truth)))
        for candidate in candidates
    )


def race_series(name, variant):
    scan = scans.load_series(get_data_directory(), name, variant)
    solve = partial(dynamic_mri, scan.kspace, scan.mask, sensitivities=scan.maps)
    runners = {
        f"{name} {variant}": lambda: solve().estimate,
        "  altgdmin_mri": lambda: solve(method="altgdmin_mri").estimate,
    }
    runners = add_bart_runner(
        runners,
        "  BART",
        partial(reconstruct_with_bart, scan, BART_WEIGHTS.get((name, variant), 3e-4)),
    )
    with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
        time_runners(
            runners,
            lambda images: f"squared error {compute_aligned_error(scan, images):.4f}",
            repeats=1,
        )


@case
def dynamic():
    """Two real series at 4, 8 and 16 golden-angle lines a frame."""
    for name, lines in product(scans.SERIES, (4, 8, 16)):
        race_series(name, lines)


@case
def variants():
    """The same with noise, Cartesian lines, odd sizes and eight simulated coils."""
    for name, variant in product(scans.SERIES, scans.VARIANTS):
        race_series(name, variant)


@case
def coils():
    """A real 8-coil scan, scored on a tenth of its samples, held out from both programs."""
    for seed in range(3):
        kspace, mask, is_held_out = scans.load_coil_scan(get_data_directory(), seed)

        def run_altmin(kspace=kspace, mask=mask):
            result = mri(kspace, mask)
            return result.estimate * result.sensitivities

        def run_peer(training_kspace=kspace * mask):
            commands = ["ecalib -m1 k s", "pics -S -i 100 -R W:3:0:0.005 k s x"]
            image, maps = run_bart(commands, {"k": (training_kspace, (3, 0, 1))}, "xs")
            return image * np.moveaxis(maps, -1, 0)

        def format_error(images, kspace=kspace, mask=mask, is_held_out=is_held_out):
            estimate = scans.to_kspace(images)
            estimate *= np.sign(np.vdot(estimate[:, mask], kspace[:, mask]))
            return f"error {relative_error(estimate[:, is_held_out], kspace[:, is_held_out]):.4f}"

        time_runners(
            add_bart_runner({f"split {seed}": run_altmin}, "  BART", run_peer),
            format_error,
            repeats=1,
        )


@case
def phantom():
    """Shepp-Logan, 256 × 256, from 22 lines."""
    stored = np.load(get_data_path("imaging/shepp_logan_22.npz"))
    scan = scans.simulate(stored["image"], stored["mask"])
    runners = {"altmin": lambda: mri(scan.kspace, scan.mask, real=True).estimate}
    if proximal := import_peer("pyproximal"):
        runners["PyProximal"] = partial(run_primal_dual, proximal, scan)
    time_runners(runners, lambda image: f"error {relative_error(image, scan.truth):.1e}", repeats=1)


def run_primal_dual(proximal, scan, steps=2000):
    """Least total variation among the real images that match the data."""
    import pylops
    from scipy import fft

    shape = scan.mask.shape
    mask = fft.ifftshift(scan.mask)[:, : shape[1] // 2 + 1]
    measured = fft.rfft2(scan.truth)[mask]

    class Consistent(proximal.ProxOperator):
        def __call__(self, x):
            return 0.0

        def prox(self, x, tau):
            spectrum = fft.rfft2(x.reshape(shape))
            spectrum[mask] = measured
            return fft.irfft2(spectrum, shape).ravel()

    data_term, gradient = Consistent(None, False), pylops.Gradient(shape, kind="forward")
    start, tau = data_term.prox(np.zeros(shape), 1), 0.01
    solve = proximal.optimization.primaldual.PrimalDual
    estimate = solve(data_term, proximal.L21(2), gradient, start, tau, 0.12 / tau, niter=steps)
    return estimate.reshape(shape)


@case
def sizes():
    """Small and large simulated scans, memory, and the command in a new process."""
    from altmin.synthetic.scans import coil_sensitivities, line_mask, phantom

    for frames, coils, side in ((8, 1, 48), (120, 1, 192), (None, 15, 320)):
        shape = side, side
        maps = coil_sensitivities(shape, coils) if coils > 1 else None
        scan = scans.simulate(
            phantom(shape, frames), line_mask(shape, side // 4, frames), maps, 0.05
        )
        run = partial(dynamic_mri if frames else mri, kspace := scan.kspace.astype(np.complex64))
        memory = f"{measure_peak_bytes(run) / kspace.nbytes:.0f}× the input's memory"
        time_runners({f"{kspace.shape}": run}, lambda _, memory=memory: memory, repeats=1)
    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch, "k.npy"), scans.load_series(get_data_directory(), "brain", 8).kspace)
        command = [sys.executable, "-m", "altmin", "mri", "k.npy", "-o", "x.npy"]
        run = partial(subprocess.run, command, cwd=scratch, check=True, capture_output=True)
        time_runners({"altmin mri, brain": run}, repeats=1)
