"""Matrix sensing beside its named methods and CVXPY."""

import sys
import time
import warnings
from functools import partial

import numpy as np

from altmin import matrix_sensing, synthetic
from altmin.metrics import relative_error
from altmin.operators import RankOne
from benchmarks.harness import Skip, case, import_peer, print_row, time_runners

# A relative residual of this size gives an error just under 1e-8.
TOL = 1e-9
CONDITIONS = (1, 1000)


def generate_gaussian(shape=(60, 60), rank=3, **options):
    return synthetic.sensing(shape, rank, **options)


def generate_rank_one(shape=(200, 200), rank=5, **options):
    left, right, y, truth = synthetic.rank_one_sensing(shape, rank, **options)
    return RankOne(left, right), y, truth


def count_recoveries(
    generate_problem, oversampling, condition, *, pass_rank=True, trials=10, **options
):
    count = 0
    for seed in range(100, 100 + trials):
        A, y, truth = generate_problem(oversampling=oversampling, condition=condition, rng=seed)
        with warnings.catch_warnings(action="ignore"):
            result = matrix_sensing(A, y, truth.rank if pass_rank else None, **options)
        count += relative_error(result.estimate, truth) < 1e-6
    return count


def show_recoveries(generate_problem, settings):
    for oversampling, pass_rank in settings:
        counts = [
            count_recoveries(generate_problem, oversampling, k, pass_rank=pass_rank)
            for k in CONDITIONS
        ]
        print_row(f"{oversampling}, rank {'given' if pass_rank else 'not given'}", counts)


@case
def exact_gaussian():
    """Recoveries of 60 × 60 at rank 3 in 10 trials, for κ = 1 and 1000, by oversampling."""
    show_recoveries(generate_gaussian, [(1.1, True), (1.05, True), (1.5, False), (1.2, False)])


@case
def exact_rank_one():
    """Recoveries of 200 × 200 at rank 5 in 10 trials, for κ = 1 and 1000, by oversampling."""
    show_recoveries(generate_rank_one, [(1.1, True), (1.5, False)])


def race_methods(generate_problem, condition, names, repeats):
    A, y, truth = generate_problem(condition=condition, rng=100)
    runners = {
        f"κ = {condition}, {name}": partial(matrix_sensing, A, y, truth.rank, method=name, tol=TOL)
        for name in ("auto", *names)
    }
    time_runners(
        runners, lambda result: f"error {relative_error(result.estimate, truth):.0e}", repeats
    )


@case
def speed_gaussian():
    """Time to 1e-8 on 60 × 60 at rank 3 and oversampling 3, with the verdict."""
    for condition in CONDITIONS:
        race_methods(generate_gaussian, condition, ["altmin", "stagewise_altmin", "svp"], 3)


@case
def speed_rank_one():
    """Time to 1e-8 on 200 × 200 at rank 5 and oversampling 3, with the verdict."""
    for condition in CONDITIONS:
        race_methods(generate_rank_one, condition, ["altmin", "stagewise_altmin"], 3)


@case
def convex():
    """The trace-norm solution of 60 × 60 at rank 3 and oversampling 3, by CVXPY with SCS."""
    A, y, truth = generate_gaussian(rng=100)
    runners = {"altmin": lambda: matrix_sensing(A, y, 3, tol=TOL).estimate}

    def solve_with_cvxpy():
        X = cvxpy.Variable(truth.shape)
        fits = A.reshape(len(A), -1) @ cvxpy.vec(X, order="C") == y
        cvxpy.Problem(cvxpy.Minimize(cvxpy.normNuc(X)), [fits]).solve("SCS", eps=1e-8)
        return X.value

    if cvxpy := import_peer("cvxpy"):
        runners["cvxpy"] = solve_with_cvxpy
    time_runners(runners, lambda X: f"error {relative_error(X, truth):.0e}", 1)


@case
def alternation_against_trace_norm():
    """60 × 60 at rank 3 and oversampling 3: steps, time and the highest rank on the way."""
    A, y, truth = generate_gaussian(rng=100)
    for name, rank in (("altmin", 3), ("trace_norm", None), ("auto", None)):
        states = []
        result = matrix_sensing(A, y, rank, method=name, tol=TOL, callback=states.append)
        steps, seconds = result.iterations, result.history.seconds[-1]
        print_row(
            name,
            f"{steps:5} steps {seconds:7.3f} s, rank up to {max(s.estimate.rank for s in states)}, "
            f"error {relative_error(result.estimate, truth):.0e}",
        )


@case
def measurements_needed():
    """Recoveries of 30 × 30 at rank 2 in 5 trials, at oversampling 1.2, 1.5, 2, 2.5 and 3."""
    generate_problem = partial(generate_gaussian, (30, 30), 2)
    for name in ("altmin", "trace_norm", "auto"):
        options = {"pass_rank": name != "trace_norm", "trials": 5, "method": name, "max_iter": 1500}
        print_row(
            name,
            [count_recoveries(generate_problem, o, 1, **options) for o in (1.2, 1.5, 2, 2.5, 3)],
        )


@case
def conditioning():
    """30 × 30 at rank 3: recoveries in 10 trials and their median steps, by κ and oversampling."""
    for oversampling in (1.5, 3):
        for name in ("altmin", "stagewise_altmin", "auto"):
            cells = []
            for condition in (1, 10, 1e3, 1e6):
                steps = []
                for seed in range(100, 110):
                    options = {"oversampling": oversampling, "condition": condition, "rng": seed}
                    A, y, truth = generate_gaussian((30, 30), **options)
                    with warnings.catch_warnings(action="ignore"):
                        result = matrix_sensing(A, y, 3, method=name, tol=TOL, max_iter=500)
                    if relative_error(result.estimate, truth) < 1e-7:
                        steps.append(result.iterations)
                cells.append(f"{len(steps):2} ({np.median(steps or [0]):3.0f})")
            print_row(f"{oversampling}, {name}", "  ".join(cells))


@case
def memory():
    """Rank-one measurements of 2000 × 2000 at rank 10 and oversampling 3: 3.8 GB. Run it alone."""
    if sys.platform != "linux":
        raise Skip("reads Linux's count of resident memory")
    import resource

    def get_peak_resident_bytes():
        # Tracing allocations would take longer than the fit itself.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    matrix_sensing(*generate_rank_one((20, 20), 1)[:2])
    initial_bytes = get_peak_resident_bytes()
    A, y, truth = generate_rank_one((2000, 2000), 10)
    start_time = time.perf_counter()
    result = matrix_sensing(A, y, tol=TOL)
    seconds = time.perf_counter() - start_time
    extra_bytes = get_peak_resident_bytes() - initial_bytes - 2 * A.left.nbytes
    print_row("beyond the input", f"{extra_bytes / 1e6:.0f} MB in {seconds:.0f} s")
    print_row(result.verdict, f"error {relative_error(result.estimate, truth):.0e}")
