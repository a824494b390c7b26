"""The picture on each job's page, from planted data: ``python -m benchmarks pictures``."""

from functools import wraps
from pathlib import Path

import numpy as np

import altmin
from altmin import imaging, synthetic
from altmin.io.storage.atomic import atomic_write
from altmin.report import Panel
from altmin.report.panels import BLUE, ORANGE, build_panels
from altmin.synthetic import microscopy, scans
from benchmarks.harness import case, print_row

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"
INCHES = (11, 3.3)
DPI = 80
COLOURS = 64


def register_picture(make_panels):
    """Register a case that draws a row of panels. `make_panels` returns (result, *panels)."""

    @wraps(make_panels)
    def run():
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure
        from PIL import Image

        result, *panels = make_panels(np.random.default_rng(0))
        reported = {panel.title: panel for panel in build_panels(result)}
        figure = Figure(INCHES, DPI, layout="constrained")
        for index, panel in enumerate(panels, 1):
            panel = reported[panel] if isinstance(panel, str) else panel
            panel.render(figure.add_subplot(1, len(panels), index, title=panel.title))
        rendered = Image.frombytes("RGBA", *FigureCanvasAgg(figure).print_to_buffer()[::-1])
        with atomic_write(path := OUTPUT_DIRECTORY / f"{make_panels.__name__}.png") as temporary:
            quantized = rendered.convert("RGB").quantize(COLOURS, Image.Quantize.MAXCOVERAGE)
            quantized.save(temporary, "PNG", optimize=True)
        print_row(path.name, f"{path.stat().st_size // 1000} kB, {result.verdict}: {result.reason}")

    return case(run)


def build_image_panel(title, values, colours="gray", **scale):
    def draw(axes):
        axes.imshow(values, colours, interpolation="nearest", **scale)
        axes.set_axis_off()

    return Panel(title, "", draw)


def build_curve_panel(title, reference, estimate, xlabel):
    """Plot `estimate` as dots over `reference` as a line. Each is a label and values."""

    def draw(axes):
        axes.plot(reference[1], color=ORANGE, linewidth=1, label=reference[0])
        axes.plot(estimate[1], ".", color=BLUE, markersize=4, label=estimate[0])
        axes.set(xlabel=xlabel, ymargin=0.2)
        axes.legend(frameon=False, ncols=2, loc="upper center")

    return Panel(title, "", draw)


def make_smooth_matrix(rows, cols):
    """A smooth matrix of rank 3."""
    y, x = np.ogrid[0 : 1 : rows * 1j, 0 : 1 : cols * 1j]
    return np.sin(9 * x + 7 * y**2) + np.cos(14 * y) * np.cos(16 * x**2)


@register_picture
def completion(rng):
    """A fifth of a matrix, and all of it."""
    truth = make_smooth_matrix(80, 90)
    observed = np.where(rng.random(truth.shape) < 0.2, truth, np.nan)
    result = altmin.matrix_completion(observed, truth=truth)
    estimate_panel = build_image_panel(
        f"Completed, at rank {result.estimate.rank}", result.estimate.to_dense(), "viridis"
    )
    return (
        result,
        build_image_panel("20% of the entries", observed, "viridis"),
        estimate_panel,
        "Convergence",
    )


@register_picture
def compressive(rng):
    """Signals from 12 measurements each, alone and together."""
    A = rng.standard_normal((100, 12, 100))
    y = np.vecdot(A, make_smooth_matrix(100, 100)[:, None])
    result = altmin.compressive_pca(A, y)
    alone = build_image_panel(
        "Each row by least squares", np.vecdot(np.linalg.pinv(A), y[:, None]), "viridis"
    )
    return (
        result,
        alone,
        build_image_panel("Together", result.estimate.to_dense(), "viridis"),
        "Convergence",
    )


@register_picture
def sensing(rng):
    """A matrix from a third as many measurements as it has entries."""
    A = rng.standard_normal((432, 36, 36))
    y = np.tensordot(A, make_smooth_matrix(36, 36))
    result = altmin.matrix_sensing(A, y)
    naive = np.linalg.lstsq(A.reshape(len(y), -1), y)[0].reshape(36, 36)
    estimate_panel = build_image_panel("Recovered", result.estimate.to_dense(), "viridis")
    return (
        result,
        build_image_panel("Least squares", naive, "viridis"),
        estimate_panel,
        "Convergence",
    )


@register_picture
def regression(rng):
    """Coefficients from few noisy samples."""
    X, truth = rng.standard_normal((70, 50)), make_smooth_matrix(50, 60)
    Y = X @ truth + rng.normal(0, 2.5, (70, 60))
    result = altmin.reduced_rank_regression(X, Y)
    views = {"Least squares": np.linalg.lstsq(X, Y)[0], "Reduced rank": result.estimate.to_dense()}
    views["Truth"] = truth
    return result, *(build_image_panel(*view, "viridis", vmin=-2, vmax=2) for view in views.items())


@register_picture
def phase(rng):
    """An image from the magnitudes of its Fourier transform."""
    truth, support = np.pad(scans.phantom((40, 40)), 24), np.pad(np.ones((42, 42), bool), 23)
    A = altmin.operators.Fourier(truth.shape)
    y = abs(A @ truth)
    result = altmin.phase_retrieval(A, y, support=support, nonnegative=True)
    estimate_panel = build_image_panel("Recovered", result.aligned(truth).real[20:-20, 20:-20])
    return (
        result,
        build_image_panel("Fourier magnitudes", np.log(y + 0.02 * y.max()), "magma"),
        estimate_panel,
        "Convergence",
    )


@register_picture
def sparse(rng):
    """20 spikes among 300 entries, from 70 measurements."""
    A, truth = rng.standard_normal((70, 300)), np.zeros(300)
    truth[rng.choice(300, 20, replace=False)] = rng.standard_normal(20)
    result = altmin.sparse_recovery(A, A @ truth)
    answers = {"Least squares": np.linalg.pinv(A) @ A @ truth, "Recovered": result.estimate}
    return result, *(
        build_curve_panel(title, ("truth", truth), ("answer", x), "position")
        for title, x in answers.items()
    )


@register_picture
def pca(rng):
    """Robust PCA of a matrix of which 15% is wrong."""
    observed = make_smooth_matrix(80, 90) + (rng.random((80, 90)) < 0.15) * rng.uniform(
        -5, 5, (80, 90)
    )
    result = altmin.robust_pca(observed)
    views = {"Given": observed, "Low rank": result.estimate.to_dense()}
    views["Outliers"] = np.ma.masked_equal(result.outliers.toarray(), 0)
    return result, *(build_image_panel(*view, "viridis", vmin=-2, vmax=2) for view in views.items())


@register_picture
def video(rng):
    """Discs that cross a scene in changing light."""
    frames = synthetic.clip(80, light=0.3, rng=rng).frames
    result = imaging.separate_background(frames)
    views = {"A frame": frames, "Background": result.background}
    views["Foreground"] = 255 * result.foreground
    return result, *(
        build_image_panel(title, part[30], vmin=0, vmax=255) for title, part in views.items()
    )


@register_picture
def mri(rng):
    """A phantom from 22 lines of k-space."""
    truth, mask = scans.phantom((128, 128)), scans.radial_mask((128, 128), 22)
    result = imaging.mri(altmin.operators.Fourier(truth.shape) @ truth * mask, mask, real=True)
    return result, build_image_panel("Samples of k-space", mask), *build_comparison_panels(result)


@register_picture
def ct(rng):
    """A phantom from 20 views."""
    angles = np.arange(0, 180, 9)
    sinogram = altmin.operators.Radon(128, angles) @ scans.phantom((128, 128))
    result = imaging.ct(sinogram + rng.normal(0, 0.1, sinogram.shape), angles)
    return (
        result,
        build_image_panel("Sinogram", sinogram.repeat(6, 1)),
        *build_comparison_panels(result),
    )


def build_comparison_panels(result):
    views = {result.naive_method.capitalize(): result.naive, "Reconstruction": result.estimate}
    return [build_image_panel(title, view.real, vmin=0, vmax=0.6) for title, view in views.items()]


@register_picture
def ptychography(rng):
    """A slide of cells under 49 LEDs."""
    leds = imaging.led_grid(7, 4)
    optics = imaging.Optics(wavelength_nm=530, na=0.08, pixel_um=2, leds_mm=leds, height_mm=70)
    shifts = optics.sines[:, ::-1] * optics.steps((32, 32))
    images = microscopy.led_images(microscopy.cells((96, 96)), optics.pupil((32, 32)), shifts)
    result = imaging.fourier_ptychography(images, optics, upsampling=3)
    views = {"Under the central LED": images[24] ** 0.5, "Amplitude": abs(result.estimate)}
    views["Phase"] = np.angle(result.estimate / result.estimate.mean())
    return result, *(build_image_panel(*view) for view in views.items())


@register_picture
def recommend(rng):
    """The evidence for a fit of ratings."""
    from scipy.sparse import coo_array

    odds = np.outer(rng.uniform(0.1, 1, 600), 1 / np.sqrt(1 + np.arange(200) / 8))
    users, items = np.nonzero(rng.random(odds.shape) < 0.6 * odds)
    affinity = synthetic.low_rank(odds.shape, 3).at(users, items) + rng.normal(0, 0.5, len(users))
    stars = coo_array(((3.3 + affinity).round().clip(1, 5), (users, items)))
    result = altmin.Recommender().fit(stars).result
    return result, "Held-out entries", "Error bars", "Entries in each row and column"


@register_picture
def ranking(rng):
    """100 items from 5000 comparisons."""
    result = altmin.ranking(*synthetic.comparisons(100, 5000, rng=rng)[:2])
    return result, "The best items", "All items"


@register_picture
def communities(rng):
    """Four planted groups."""
    graph = synthetic.block_model([60, 50, 40, 30], 0.25, 0.03, rng=rng).adjacency
    observed = build_image_panel("As given", graph.toarray(), "Blues")
    return altmin.communities(graph), observed, "Reordered adjacency matrix", "Eigenvalues"
