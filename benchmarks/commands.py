"""End-to-end timings of the command line, with each run in a new process."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from altmin.io.options import ReadOptions
from altmin.io.tables.files import read_observed
from altmin.io.tables.output import write_table
from benchmarks.harness import case, get_data_path, import_peer, time_runners


def create_python_runner(*arguments, directory=None):
    command = [sys.executable, *map(str, arguments)]
    return partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)


def create_cli_runner(*arguments, directory=None):
    return create_python_runner("-m", "altmin", *arguments, directory=directory)


def write_ratings(path, entry_count=5_000_000, shape=(100_000, 20_000)):
    """Write shuffled ratings of rank 10 from 1 to 5, in MovieLens's columns."""
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.choice(shape[0] * shape[1], entry_count, replace=False), shape[1])
    left, right = (rng.standard_normal((size, 10), np.float32) for size in shape)
    affinity = np.einsum("er,er->e", left[users], right[items])
    stars = np.round(3.5 + 0.25 * affinity + 0.7 * rng.standard_normal(entry_count)).clip(1, 5)
    columns = {"userId": users + 1, "movieId": items + 1, "rating": stars}
    write_table([*columns.items(), ("timestamp", 10**9 + np.arange(entry_count))], path)


@case
def start_up():
    """Importing, the help page and the demo."""
    with tempfile.TemporaryDirectory() as directory:
        time_runners(
            {
                "import altmin": create_python_runner("-c", "import altmin"),
                "altmin --help": create_cli_runner("--help"),
            }
        )
        time_runners({"altmin demo": create_cli_runner("demo", directory=directory)})


@case
def real_tables():
    """Complete and predict MovieLens latest-small, and impute bfi."""
    ratings, survey = (
        get_data_path(name).absolute()
        for name in ("ratings/ml-latest-small/ratings.csv", "tables/bfi.csv")
    )
    with tempfile.TemporaryDirectory() as directory:
        run = partial(create_cli_runner, directory=directory)
        time_runners(
            {
                "complete": run("complete", ratings, "--out", "m.npz"),
                "complete --report": run("complete", ratings, "--report", "r.html"),
                "predict": run("predict", "m.npz", ratings),
                "impute": run("impute", survey, "--out", "filled.csv"),
            }
        )


@case
def reading():
    """Read 5 million lines of CSV, and encode their ids as indices."""
    with tempfile.TemporaryDirectory() as directory:
        write_ratings(path := Path(directory, "ratings.csv"))
        runners = {"altmin, with validation": partial(read_observed, path, ReadOptions())}
        if pandas := import_peer("pandas"):

            def read_with_pandas(dtype):
                frame = pandas.read_csv(path, usecols=[0, 1, 2], dtype=dtype)
                codes = [pandas.factorize(frame[name], sort=True) for name in frame.columns[:2]]
                return codes, frame.duplicated(list(frame.columns[:2])).any()

            runners["pandas, ids as text"] = partial(read_with_pandas, {0: str, 1: str})
            runners["pandas, ids as integers"] = partial(read_with_pandas, None)
        time_runners(runners)


@case
def large_table():
    """Complete 5 million lines of CSV, and predict them all."""
    with tempfile.TemporaryDirectory() as directory:
        write_ratings(Path(directory, "ratings.csv"))
        run = partial(create_cli_runner, directory=directory)
        runners = {
            "complete": run("complete", "ratings.csv", "--out", "m.npz"),
            "predict": run("predict", "m.npz", "ratings.csv", "--out", "predictions.csv"),
        }
        time_runners(runners, repeats=1)
