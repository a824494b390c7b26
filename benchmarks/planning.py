"""Check plans against independent trials."""

import math
import time

from altmin.experiments import PROBLEMS, plan
from altmin.experiments.trials import Trial
from benchmarks.harness import case, print_row

SIZES = {
    "completion": ("matrix_completion", {"shape": (1000, 1000), "rank": 5}),
    "sensing": ("matrix_sensing", {"shape": (60, 60), "rank": 3}),
    "compressive": ("compressive_pca", {"shape": (600, 600), "rank": 4}),
    "sparse": ("sparse_recovery", {"size": 1000, "sparsity": 50}),
    "phase": ("phase_retrieval", {"size": 512}),
    "phaseless": ("low_rank_phase_retrieval", {"shape": (400, 200), "rank": 4}),
    "noisy completion": ("matrix_completion", {"shape": (300, 200), "rank": 5, "noise": 0.1}),
    "rank-one": ("rank_one_sensing", {"shape": (200, 200), "rank": 5}),
    "sparse phase": ("phase_retrieval", {"size": 3000, "sparsity": 20}),
}


def run_fresh_trials(name, settings, measurements, error):
    """Successes in ten trials, which end at the second failure."""
    successes, point = [], settings | {"measurements": measurements}
    while len(successes) < 10 and successes.count(False) < 2:
        successes.append(Trial(PROBLEMS[name], point, len(successes), {}).run()["error"] <= error)
    return f"{sum(successes)} of {len(successes)} at {measurements:,}"


def check_plan(label, **options):
    name, settings = SIZES[label]
    start_time = time.time()
    result = plan(name, **settings, **options)
    duration = f"{time.time() - start_time:.0f} s, {len(result.trials['seed'])} trials"
    counts = result.measurements, math.ceil(result.measurements / 1.25) - 1
    checks = [run_fresh_trials(name, settings, count, result.error) for count in counts]
    print_row(label, f"limit {result.limit:,}; {duration}; {'; '.join(checks)}")
    return result


@case
def plans():
    """Each answer should succeed 9 times in 10, and anything under 80% of it should not."""
    for label in SIZES:
        check_plan(label)
