"""Run every case, or those whose names start with one of the arguments."""

import importlib
import pkgutil
import sys
from pathlib import Path

from benchmarks.harness import CASES, Skip, print_row

for module in pkgutil.walk_packages([str(Path(__file__).parent)], "benchmarks."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)

chosen = [name for name in CASES if name.startswith(tuple(sys.argv[1:]) or "")]
if not chosen:
    sys.exit(f"No such benchmark. Choose from: {', '.join(CASES)}")
for name in chosen:
    print(f"{name}: {CASES[name].__doc__}", flush=True)
    try:
        CASES[name]()
    except Skip as reason:
        print_row("skipped", reason)
