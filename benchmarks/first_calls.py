"""What a new process waits for, for every solver."""

import os
import subprocess
import sys
import tempfile

from altmin.experiments import PROBLEMS
from benchmarks.harness import case, print_row

SCRIPT = """
import sys, time, warnings
from altmin.experiments import PROBLEMS
warnings.simplefilter("ignore")
problem = PROBLEMS[sys.argv[1]]
instance = problem.make(**problem.example, rng=0)
for call in ("first", "second"):
    began = time.perf_counter()
    problem.solve(instance)
    print(f"{call} {time.perf_counter() - began:.3f} s", end=", ")
print("compiled" if "numba" in sys.modules else "no compiler")
"""


@case
def small():
    """Each solver's small example, with nothing compiled."""
    with tempfile.TemporaryDirectory() as cache:
        for name in PROBLEMS:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            command = [sys.executable, "-c", SCRIPT, name]
            print_row(name, subprocess.check_output(command, env=environment, text=True).strip())
