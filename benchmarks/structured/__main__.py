"""Compare verdicts and error estimates with the true errors on structured problems."""

import argparse

from benchmarks.structured.runner import DEFAULT_SEED_COUNT, run_benchmark, select_families

parser = argparse.ArgumentParser(prog="python -m benchmarks.structured", description=__doc__)
parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="family name prefixes")
parser.add_argument("--seeds", type=int, default=DEFAULT_SEED_COUNT, help="seeds per family")
parser.add_argument("--first-seed", type=int, default=0, help="the first seed")
parser.add_argument("--verbose", action="store_true", help="print every instance and traceback")
arguments = parser.parse_args()

if arguments.seeds < 1 or arguments.first_seed < 0:
    parser.error("--seeds must be at least 1, and --first-seed at least 0.")
for prefix in arguments.prefixes:
    if not select_families([prefix]):
        parser.error(f"No family name starts with {prefix!r}.")

seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
run_benchmark(select_families(arguments.prefixes), seeds, verbose=arguments.verbose)
