"""Published claims, measured. `python -m benchmarks claims` rewrites the tables of docs/claims.md.

Each table stands between two comments that hold its name. The text around them is left alone.
"""

import time
import warnings
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path

import numpy as np

import altmin
from altmin.core.spectral_weights import truncate_measurements
from altmin.diagnostics import effective_rank
from altmin.experiments import PROBLEMS, Instance, convergence, phase_transition
from altmin.io.storage.atomic import atomic_write
from altmin.metrics import subspace_distance
from benchmarks.harness import case

PAGE = Path(__file__).parents[1] / "docs" / "claims.md"


def register_claim(measure):
    """A case whose rows, headings first, replace the table of its name on the page."""

    @wraps(measure)
    def run():
        with warnings.catch_warnings(action="ignore", category=altmin.UnreliableWarning):
            heading, *rows = measure()
        lines = ["| " + " | ".join(map(str, row)) + " |" for row in (heading, *rows)]
        table = "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
        print(table)
        before, marker, rest = PAGE.read_text("utf-8").partition(f"<!-- {measure.__name__} -->")
        text = f"{before}{marker}\n\n{table}\n\n{rest[rest.index('<!-- end -->') :]}"
        with atomic_write(PAGE) as temporary:
            temporary.write_text(text, encoding="utf-8")

    return case(run)


def save_figure(figure, name):
    figure.savefig(PAGE.parent / "images" / name, dpi=80, metadata={"Software": None})


def format_number(value):
    if not np.isfinite(value):
        return "never"
    return f"{value:.0f}" if value >= 99.5 else f"{value:#.2g}".rstrip(".")


@register_claim
def geometric():
    """Steps of alternation to each error, and the factor by which a step multiplies it."""
    yield "Problem", "Oversampling", "Steps to 1e-3", "1e-6", "1e-9", "Factor per step"
    for label, name, method, shape, counts in (
        ("Sensing, 30 × 30", "matrix_sensing", "altmin", (30, 30), (232, 348, 696)),
        ("Completion, 100 × 100", "matrix_completion", "altmin", (100, 100), (1584, 3168)),
        ("Compressive PCA, 100 × 100", "compressive_pca", "altmin", (100, 100), (12, 24)),
        ("Phaseless, 100 × 100", "low_rank_phase_retrieval", "altmin_lowrap", (100, 100), (60,)),
    ):
        sizes = {"shape": shape, "rank": 2, "measurements": list(counts)}
        common = {"trials": 5, "known": True, "options": {"max_iter": 300, "tol": 1e-11}}
        result = convergence(name, methods=method, errors=(1e-3, 1e-6, 1e-9), **common, **sizes)
        for count in counts:
            steps = result.table.where(measurements=count)["steps"]
            total = count if name.startswith("matrix") else count * shape[0]
            factor = 1e-6 ** (1 / (steps[2] - steps[0]))
            oversampling = total / (2 * (sum(shape) - 2))
            yield label, f"{oversampling:.0f}", *(f"{s:.0f}" for s in steps), f"{factor:.2f}"


def compute_spectral_error(A, y, truth, phaseless, truncate):
    """The subspace distance of the start that the linear or the phaseless algorithm takes."""
    weights = truncate_measurements(y, np.mean(y**2)) if truncate else y
    terms = A * weights[..., None]
    rows = terms.reshape(-1, A.shape[2]) if phaseless else terms.sum(1)
    return subspace_distance(np.linalg.eigh(rows.T @ rows)[1][:, -truth.rank :], truth.right)


@register_claim
def truncation():
    """Median subspace distance of spectral starts, with and without the largest measurements."""
    yield "Measurements", "Signals", "m", "Plain", "Truncated", "Truncated is closer"
    for phaseless, counts in ((False, (20, 80)), (True, (50, 200))):
        for kind in ("even", "5 of them 5× as strong", "even, 1% of y 10× too large"):
            for count in counts:
                errors = []
                for seed in range(10):
                    rng = np.random.default_rng(seed)
                    A, y, truth = altmin.synthetic.compressive(
                        (100, 50), 2, count, phaseless=phaseless, rng=rng
                    )
                    y[:5] *= 5 if "strong" in kind else 1
                    y[rng.random(y.shape) < 0.01] *= 10 if "large" in kind else 1
                    errors.append(
                        [
                            compute_spectral_error(A, y, truth, phaseless, truncate)
                            for truncate in (0, 1)
                        ]
                    )
                plain, truncated_errors = np.transpose(errors)
                medians = (f"{np.median(result):.2f}" for result in (plain, truncated_errors))
                label = "Phaseless" if phaseless else "Linear"
                yield label, kind, count, *medians, f"{(truncated_errors < plain).sum()} of 10"


@register_claim
def comparison():
    """The error of each method for compressive PCA as the measurements grow, and its time."""
    counts, problem = [6, 12, 24, 48, 96], PROBLEMS["compressive_pca"]
    methods = ["sl_ecm", "convex", "altmin", "altgdmin", "auto"]
    sizes, options = {"shape": (50, 50), "rank": 2}, {"max_iter": 500}
    result = phase_transition(
        "compressive_pca", methods=methods, measurements=counts, **sizes,
        trials=3, known=True, options=options,
    )  # fmt: skip
    yield "`method`", *(f"m = {count}" for count in counts), "Processor ms at m = 24"
    instance = problem.make(24, **sizes)
    for method in methods:
        errors = result.table.where(method=method)["error"]
        start_time = time.process_time()
        problem.solve(instance, known=True, method=method, workers=1, **options)
        seconds = time.process_time() - start_time
        cells = ("exact" if error < 1e-6 else format_number(error) for error in errors)
        yield f"`{method}`", *cells, format_number(1e3 * seconds)


def make_single_signal(measurements, *, shape, rank, rng):
    """The first signal of a low-rank problem, on its own."""
    A, y, truth = altmin.synthetic.compressive(shape, rank, measurements, phaseless=True, rng=rng)
    return Instance((A[0], y[0]), truth.to_dense()[0])


@register_claim
def sharing():
    """Exact recoveries from magnitudes, with the shared subspace and signal by signal."""
    counts = [15, 25, 50, 100, 200]
    sweep = partial(phase_transition, shape=(50, 40), rank=2, trials=5, known=True, workers=1)
    single_signal = replace(PROBLEMS["phase_retrieval"], make=make_single_signal)
    yield "Method", *(f"m = {count}" for count in counts)
    for label, problem, method, options in (
        ("Low rank, `auto`", "low_rank_phase_retrieval", "auto", {}),
        (
            "Low rank, `altmin_lowrap`",
            "low_rank_phase_retrieval",
            "altmin_lowrap",
            {"max_iter": 60},
        ),
        ("One signal, `auto`", single_signal, "auto", {}),
        (
            "One signal, `truncated_wirtinger_flow`",
            single_signal,
            "truncated_wirtinger_flow",
            {"max_iter": 1000},
        ),
    ):
        result = sweep(problem, methods=method, measurements=counts, options=options)
        yield label, *result.table["successes"]


def draw_entries(kind, shape, rng):
    """Independent entries of mean 0 and variance 1."""
    if kind == "Student's t, 3 degrees":
        return rng.standard_t(3, shape) / 3**0.5
    return rng.choice([-1.0, 1.0], shape) if kind == "±1" else rng.standard_normal(shape)


DISTRIBUTIONS = ("Gaussian", "±1", "Student's t, 3 degrees")


@register_claim
def singular_values():
    """Extreme singular values of N × n matrices: median, and range in 20 draws."""
    yield "Entries", "N × n", "√N − √n", "Smallest", "√N + √n", "Largest"
    shapes = [(40, 10), (400, 100), (1600, 100), (100, 100)]
    for kind, (N, n) in [(DISTRIBUTIONS[0], s) for s in shapes] + [
        (k, (400, 100)) for k in DISTRIBUTIONS[1:]
    ]:
        rng = np.random.default_rng(0)
        values = np.linalg.svdvals(draw_entries(kind, (20, N, n), rng))
        low, high = (
            f"{np.median(result):.1f} ({result.min():.1f} to {result.max():.1f})"
            for result in (values[:, -1], values[:, 0])
        )
        yield kind, f"{N} × {n}", f"{N**0.5 - n**0.5:.1f}", low, f"{N**0.5 + n**0.5:.1f}", high


@register_claim
def covariance():
    """The error of a sample covariance in the spectral norm, over √(effective rank / m)."""
    ratios = (4, 16, 64)
    yield "Samples", "n", "Effective rank", *(f"m = {ratio}n" for ratio in ratios)
    for kind, n, power in (
        (DISTRIBUTIONS[0], 25, 0),
        (DISTRIBUTIONS[0], 100, 0),
        (DISTRIBUTIONS[0], 100, 1),
        (DISTRIBUTIONS[1], 100, 0),
        (DISTRIBUTIONS[2], 100, 0),
    ):
        rng, variances = np.random.default_rng(0), np.arange(1.0, n + 1) ** -power
        truth, cells = np.diag(variances), []
        rank = effective_rank(truth)
        for m in (ratio * n for ratio in ratios):
            draws = (draw_entries(kind, (m, n), rng) * variances**0.5 for _ in range(9))
            error = np.median([np.linalg.norm(X.T @ X / m - truth, 2) for X in draws])
            cells.append(f"{format_number(error)} ({error / (rank / m) ** 0.5:.1f})")
        yield kind + (", variances 1/k" if power else ""), n, f"{rank:.0f}", *cells


@case
def transition_figure():
    """The map in docs/experiments.md."""
    grid = {"measurements": range(10, 51, 8), "sparsity": range(2, 23, 4)}
    common = {"trials": 5, "known": True, "options": {"max_iter": 300}}
    result = phase_transition("sparse_recovery", size=80, methods=["omp", "auto"], **grid, **common)
    save_figure(result.plot(), "transition.png")


@case
def convergence_figure():
    """The curves in docs/experiments.md."""
    methods, common = ["auto", "altmin", "svp"], {"known": True, "options": {"max_iter": 300}}
    sizes = {"shape": (30, 30), "rank": 2, "measurements": 464}
    save_figure(
        convergence("matrix_sensing", methods=methods, **sizes, **common).plot(), "convergence.png"
    )
