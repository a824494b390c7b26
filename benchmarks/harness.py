"""Interleaved timing, and the lines that every benchmark prints."""

import importlib
import os
import statistics
import time
import tracemalloc
from pathlib import Path

CASES = {}


class Skip(Exception):
    """A case cannot run here; the message says what it lacks."""


def case(function):
    """Register a benchmark under the name ``module.function``."""
    CASES[f"{function.__module__.rpartition('.')[2]}.{function.__name__}"] = function
    return function


def import_peer(module):
    """A peer's module, or None, with a line that says so, if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        print_row(module, "not installed")
        return None


def get_data_path(name):
    """The path of a real data set in the folder that ALTMIN_DATA names."""
    data_directory = os.environ.get("ALTMIN_DATA")
    if not data_directory or not Path(data_directory, name).exists():
        raise Skip(f"needs {name} in the folder that ALTMIN_DATA names")
    return Path(data_directory, name)


def print_row(name, text):
    print(f"  {name:<34}{text}", flush=True)


def time_runners(runners, score=None, repeats=3):
    """Time the runners in turn, and print each median with its ratio to the first runner's.

    The first runner is ours, and has one untimed call to load its compiled code. `score` turns a
    runner's answer into text, outside the clock. Returns the median seconds by name.
    """
    first_name = next(iter(runners))
    runners[first_name]()
    seconds, scores = {name: [] for name in runners}, {}
    for _ in range(repeats):
        for name, run in runners.items():
            start_time = time.perf_counter()
            answer = run()
            seconds[name].append(time.perf_counter() - start_time)
            scores[name] = score(answer) if score else ""
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print_row(name, f"{median:9.4f} s {median / medians[first_name]:7.1f}×  {scores[name]}")
    return medians


def measure_peak_bytes(run):
    """The most memory that `run` allocates at one time."""
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
