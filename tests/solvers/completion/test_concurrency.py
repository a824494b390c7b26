"""The compiled kernels under threads, after a fork, and without a writable cache directory."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from altmin import matrix_completion, synthetic
from altmin.metrics import relative_error

OBSERVED = synthetic.completion((2000, 1500), 2, oversampling=10, noise=0.1).observed


def fit_estimate(workers):
    return matrix_completion(OBSERVED, workers=workers).estimate


def run_script(script, **environment):
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_concurrent_calls_with_any_workers_agree():
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(fit_estimate, [1, 2, 5])
    assert all(relative_error(other, first) < 1e-12 for other in others)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_fit():
    parent = fit_estimate(2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert relative_error(pool.apply_async(fit_estimate, [2]).get(120), parent) < 1e-12


def test_kernels_work_without_a_writable_cache():
    script = """
import tempfile, altmin
def raise_permission_error(*args, **kwargs):
    raise PermissionError
tempfile.TemporaryFile = raise_permission_error
print(altmin.matrix_completion(altmin.synthetic.completion((1500, 1500), 2).observed).verdict)
from altmin.sampling.kernels_numba import predict
print(len(predict.signatures), predict.stats.cache_path)
"""
    assert run_script(script) == ["exact", "1", "None"]


def test_a_small_problem_never_loads_the_compiler():
    script = """
import sys, altmin
altmin.matrix_completion(altmin.synthetic.completion((200, 200), 4, noise=0.1).observed)
print("numba" in sys.modules)
"""
    assert run_script(script) == ["False"]
