"""Run families over seeds, and print the counts by family, by solver and overall."""

import importlib
import time
from collections import Counter, defaultdict

from benchmarks.structured.outcome import FAILURE_LABELS, classify_outcome, solve_problem
from benchmarks.structured.problem import FAMILIES

DEFAULT_SEED_COUNT = 5
# Each is a module of families in this package.
SOLVER_NAMES = (
    "completion",
    "compressive_pca",
    "low_rank_phase",
    "sensing",
    "regression",
    "phase",
    "sparse",
    "error_correction",
    "pca",
    "robust_pca",
    "nmf",
    "ranking",
    "communities",
    "mri",
    "dynamic_mri",
    "ct",
    "ptychography",
    "video",
)
COLUMNS = ("instances", "accurate", *FAILURE_LABELS)
NAME_WIDTH = 42


def select_families(prefixes=()):
    """Return the families, by name, that match one of `prefixes`, or all if there are none."""
    for solver_name in SOLVER_NAMES:
        importlib.import_module(f"benchmarks.structured.{solver_name}")
    prefixes = tuple(prefixes) or ""
    return {name: family for name, family in FAMILIES.items() if name.startswith(prefixes)}


def run_benchmark(families, seeds=range(DEFAULT_SEED_COUNT), *, verbose=False):
    """Print a row for each family with its failing instances, then the totals."""
    counts_by_solver = defaultdict(Counter)
    print_header("family")
    for name, family in families.items():
        start_time = time.process_time()
        outcomes = {seed: solve_problem(family(seed)) for seed in seeds}
        counts = Counter(instances=len(outcomes), seconds=time.process_time() - start_time)
        for outcome in outcomes.values():
            counts.update(classify_outcome(outcome))
        print_counts(name, counts)
        for seed, outcome in outcomes.items():
            print_instance(seed, outcome, verbose)
        counts_by_solver[name.partition(".")[0]].update(counts)

    print()
    print_header("solver")
    for solver_name, counts in counts_by_solver.items():
        print_counts(solver_name, counts)
    total_counts = sum(counts_by_solver.values(), Counter())
    print_counts(f"all {len(families)} families", total_counts)
    rates = (
        f"{label} {total_counts[label] / total_counts['instances']:.1%}" for label in COLUMNS[1:]
    )
    print(f"\nRates: {', '.join(rates)}")


def print_header(title):
    print(f"{title:<{NAME_WIDTH}}{'  '.join(COLUMNS)}  CPU s")


def print_counts(name, counts):
    cells = "  ".join(f"{counts[column]:>{len(column)}}" for column in COLUMNS)
    print(f"{name:<{NAME_WIDTH}}{cells}  {counts['seconds']:5.1f}", flush=True)


def print_instance(seed, outcome, verbose):
    """Print `outcome` if it is a failure or if `verbose` is true."""
    labels = classify_outcome(outcome)
    failures = " and ".join(label for label in FAILURE_LABELS if label in labels)
    if failures or verbose:
        print(
            f"    seed {seed}, {failures or 'passed'}: verdict={outcome.verdict}, "
            f"error={format_error(outcome.error)}, "
            f"estimate={format_error(outcome.error_estimate)}. {outcome.reason}"
        )
    if verbose:
        print(outcome.traceback_text, end="")


def format_error(error):
    return "None" if error is None else f"{error:.3g}"
