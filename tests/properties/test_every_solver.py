"""What holds for every solver, on one exact and one noisy planted problem of each."""

import copy
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp

from altmin.experiments import PROBLEMS
from altmin.operators import RankOne

NAMES = [name for name in PROBLEMS if name != "principal_subspace"]
MEASURED = [name for name in NAMES if name not in ("communities", "ranking")]
NOISY = [(name, 0.05) for name in MEASURED]
COMPLEX = np.complex64, np.complex128
CASES = [(name, 0) for name in NAMES] + NOISY


@cache
def make_instance(name, noise=0, dtype=float):
    extra = {"noise": noise, "dtype": dtype} if name in MEASURED else {}
    return PROBLEMS[name].make(**PROBLEMS[name].example, **extra, rng=7)


def solve(name, instance, arguments=None, **options):
    instance = replace(instance, arguments=tuple(arguments or instance.arguments))
    return PROBLEMS[name].solve(instance, **{"workers": 1, **options})


@cache
def get_default_result(name, noise=0):
    return solve(name, make_instance(name, noise))


def assert_same_result(name, noise, result, estimate=None, tolerance=1e-7):
    """`estimate` is that of `result`, with the change to the input undone."""
    expected, estimate = (
        get_default_result(name, noise),
        result.estimate if estimate is None else estimate,
    )
    assert result.verdict == expected.verdict
    assert PROBLEMS[name].error(estimate, expected.estimate) <= tolerance
    assert result.error_estimate == pytest.approx(expected.error_estimate, 100 * tolerance, 1e-6)


def map_arrays(change, argument):
    if isinstance(argument, RankOne):
        return RankOne(change(argument.left), change(argument.right))
    if sp.issparse(argument):
        argument = argument.copy()
        argument.data = change(argument.data)
        return argument
    return change(argument)


@pytest.mark.parametrize(("name", "noise"), CASES)
def test_the_example_is_solved_and_judged(name, noise):
    result = get_default_result(name, noise)
    error = PROBLEMS[name].error(result.estimate, make_instance(name, noise).truth)
    if noise or name not in MEASURED:
        assert result.verdict == "approximate"
        assert error < 2 * result.error_estimate < 0.4
    else:
        assert result.verdict == "exact"
        assert error < 1e-8


@pytest.mark.parametrize("factor", [1e-6, 1e6])
@pytest.mark.parametrize(("name", "noise"), [case for case in CASES if case[0] in MEASURED])
def test_scaling_the_data_scales_the_answer(name, noise, factor):
    *design, data = (instance := make_instance(name, noise)).arguments
    result = solve(name, instance, [*design, data * factor])
    assert_same_result(name, noise, result, result.estimate * (1 / factor))
    if noise:
        assert result.noise_level == pytest.approx(
            get_default_result(name, noise).noise_level * factor, 1e-5
        )


@pytest.mark.parametrize("factor", [1e-6, 1e6])
@pytest.mark.parametrize(
    ("name", "noise"), [case for case in NOISY if len(make_instance(*case).arguments) == 2]
)
def test_scaling_the_design_scales_the_answer_inversely(name, noise, factor):
    design, data = (instance := make_instance(name, noise)).arguments
    result = solve(name, instance, [map_arrays(lambda part: part * factor, design), data])
    power = 2 if isinstance(design, RankOne) else 1
    assert_same_result(name, noise, result, result.estimate * factor**power)


@pytest.mark.parametrize(("name", "noise"), CASES)
def test_order_means_nothing(name, noise):
    """Random starts and held-out sets follow the order, so noisy answers move a little."""
    instance, rng = make_instance(name, noise), np.random.default_rng(0)
    *design, data = instance.arguments
    rows, cols = rng.permutation(data.shape[0]), rng.permutation(data.shape[-1])
    if design:
        arguments = [
            map_arrays(lambda part: part[rows], argument) for argument in instance.arguments
        ]
    else:
        cols = rows if name == "communities" else cols
        arguments = [(data.tocsr() if sp.issparse(data) else data)[rows][:, cols]]
    result = solve(name, instance, arguments)
    estimate = np.asarray(result.estimate)
    if not design or name in ("compressive_pca", "low_rank_phase_retrieval"):
        estimate = estimate[np.argsort(rows)]
    if not design and estimate.ndim == 2:
        estimate = estimate[:, np.argsort(cols)]
    expected = get_default_result(name, noise)
    assert result.verdict == expected.verdict
    error = PROBLEMS[name].error(estimate, expected.estimate)
    assert error <= (0.2 * expected.error_estimate if noise else 1e-7)


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, np.float32) for name in MEASURED]
    + [(name, dtype) for name in MEASURED if name != "nmf" for dtype in COMPLEX],
)
def test_the_answer_has_the_type_of_the_data(name, noise, dtype):
    result = solve(name, instance := make_instance(name, noise, dtype))
    error = PROBLEMS[name].error(result.estimate, instance.truth)
    assert result.estimate.dtype == dtype
    assert result.verdict == ("approximate" if noise else "exact")
    assert error < (2 * noise or (1e-8 if dtype is np.complex128 else 1e-4))


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def make_strided(array):
    return make_read_only(np.repeat(np.flip(array).T, 2, -1))[..., ::2].T[
        (np.s_[::-1],) * array.ndim
    ]


@pytest.mark.parametrize("layout", [make_read_only, make_strided])
@pytest.mark.parametrize(("name", "noise"), CASES)
def test_memory_layout_means_nothing(name, noise, layout):
    arguments = [map_arrays(layout, argument) for argument in make_instance(name, noise).arguments]
    assert_same_result(name, noise, solve(name, make_instance(name, noise), arguments))


@pytest.mark.parametrize(("name", "noise"), CASES)
def test_concurrent_calls_with_any_workers_agree_and_leave_the_input_alone(name, noise):
    instance = copy.deepcopy(make_instance(name, noise))
    arrays = []
    for argument in instance.arguments:
        map_arrays(lambda array: arrays.append(array) or array, argument)
    before = pickle.dumps(arrays)
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda workers: solve(name, instance, workers=workers), [2, 5]):
            assert_same_result(name, noise, result, tolerance=1e-10)
    assert pickle.dumps(arrays) == before


def solve_all():
    return [solve(name, make_instance(name), workers=2) for name in NAMES]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_solves_as_its_parent_does():
    solve_all()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sender.send(solve_all()), daemon=True
    )
    child.start()
    sender.close()
    assert receiver.poll(300)
    for name, result in zip(NAMES, receiver.recv(), strict=True):
        assert_same_result(name, 0, result, tolerance=1e-10)
    child.join()
