"""Verdicts on structured problems: ``python -m benchmarks.structured [PREFIX ...]``."""

from benchmarks.harness import case
from benchmarks.structured.runner import run_benchmark, select_families


@case
def measure_verdicts():
    """Overconfident, underconfident and false exact verdicts on structured problems."""
    run_benchmark(select_families())
