"""Ctrl-C in every solver, estimator and stream."""

import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import altmin
from altmin import InterruptedWarning, UnreliableWarning, estimators, imaging
from altmin.core import driver
from altmin.core.interrupts import raise_on_interrupt
from altmin.experiments import PROBLEMS

NAMES = [name for name in PROBLEMS if name != "principal_subspace"]
RNG = np.random.default_rng(0)
TABLE = np.abs(RNG.normal(size=(60, 2)) @ RNG.normal(size=(2, 20))) + 0.1 * RNG.random((60, 20))
SPARSE_TABLE = np.where(RNG.random(TABLE.shape) < 0.3, np.nan, TABLE)


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A background process inherits SIG_IGN. Each test must leave the handler as it found it."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


@pytest.fixture
def interrupt_at(monkeypatch):
    """Send SIGINT after the steps with these indices, counted over all runs. Returns the log."""
    record = driver.RunState.record

    def schedule_interrupts(*step_indices):
        iterations = []

        def record_step(course, state, *arguments):
            record(course, state, *arguments)
            iterations.append(state.iteration)
            if len(iterations) - 1 in step_indices:
                signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(driver.RunState, "record", record_step)
        return iterations

    return schedule_interrupts


def solve_example(name, **options):
    problem = PROBLEMS[name]
    noise = {} if name in ("communities", "ranking") else {"noise": 0.05}
    return problem.solve(problem.make(**problem.example, **noise, rng=7), workers=1, **options)


def assert_returns_with_warning(solve):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = solve()
        except KeyboardInterrupt:
            pytest.fail("The solver raised KeyboardInterrupt.")
    categories = [warning.category for warning in caught if warning.filename == __file__]
    assert result.interrupted
    assert categories.count(InterruptedWarning) == 1
    assert categories.count(UnreliableWarning) == (result.verdict == "unreliable")
    return result


@pytest.mark.parametrize("name", NAMES)
def test_an_interrupted_main_run_returns_its_iterate(name):
    def interrupt(state):
        signal.raise_signal(signal.SIGINT)

    result = assert_returns_with_warning(lambda: solve_example(name, callback=interrupt))
    assert result.iterations == 1


@pytest.mark.parametrize("name", NAMES)
def test_an_interrupt_in_the_last_run_is_reported(name, interrupt_at):
    iterations = interrupt_at()
    solve_example(name)
    interrupt_at(len(iterations) - 1 - iterations[::-1].index(1))
    assert_returns_with_warning(lambda: solve_example(name))


def test_a_truncated_refit_keeps_the_estimate_but_not_the_verdict(interrupt_at):
    def solve():
        return altmin.matrix_completion(SPARSE_TABLE, 2, method="altmin")

    expected = solve()
    interrupt_at(expected.iterations)
    result = assert_returns_with_warning(solve)
    np.testing.assert_array_equal(result.estimate.left, expected.estimate.left)
    assert (expected.verdict, result.verdict) == ("approximate", "unreliable")
    assert result.error_estimate is None
    assert (result.model.verdict, result.model.reason) == (result.verdict, result.reason)


def test_a_truncated_search_confirms_no_signal(interrupt_at):
    interrupt_at(6)
    result = assert_returns_with_warning(
        lambda: solve_example("phase_retrieval", method="altmin_phase", max_iter=6)
    )
    assert "interrupted" in result.reason
    assert (result.verdicts == "unreliable").all()
    assert np.isnan(result.error_estimates).all()


def test_an_interrupt_during_the_verdict_is_deferred(monkeypatch):
    expected = solve_example("pca")
    announce = altmin.Result.warn_if_unreliable
    call_indices = count()

    def interrupt_once(result):
        if not next(call_indices):
            signal.raise_signal(signal.SIGINT)
        return announce(result)

    monkeypatch.setattr(altmin.Result, "warn_if_unreliable", interrupt_once)
    result = assert_returns_with_warning(lambda: solve_example("pca"))
    assert (result.verdict, result.reason) == (expected.verdict, expected.reason)


def test_an_interrupted_pilot_fit_raises(interrupt_at):
    interrupt_at(0)
    with pytest.raises(KeyboardInterrupt):
        altmin.matrix_completion(SPARSE_TABLE, robust=True)


def reconstruct_stack():
    return imaging.ct(np.ones((3, 16, 8)), np.linspace(0, 180, 8, endpoint=False), workers=1)


def test_an_interrupted_stack_returns_every_slice(interrupt_at):
    iterations = interrupt_at(0)
    result = assert_returns_with_warning(reconstruct_stack)
    assert (len(result.estimate), result.verdict, max(iterations)) == (3, "unreliable", 1)


def test_a_second_interrupt_raises(interrupt_at):
    interrupt_at(0, 1)
    with pytest.raises(KeyboardInterrupt):
        reconstruct_stack()


FITS = {
    "LowRankImputer": lambda: estimators.LowRankImputer().fit(SPARSE_TABLE),
    "RobustPCA": lambda: estimators.RobustPCA().fit(TABLE),
    "NMF": lambda: estimators.NMF().fit(TABLE),
    "ReducedRankRegressor": lambda: estimators.ReducedRankRegressor().fit(TABLE, TABLE),
    "MultiLabelClassifier": lambda: estimators.MultiLabelClassifier().fit(TABLE, TABLE > 1),
    "explicit": lambda: altmin.Recommender().fit(SPARSE_TABLE),
    "implicit": lambda: altmin.Recommender("implicit").fit(SPARSE_TABLE),
    "SubspaceTracker": lambda: altmin.SubspaceTracker(window=30).fit(TABLE),
    "stream_background": lambda: list(imaging.stream_background(TABLE.reshape(12, 10, 10))),
}


@pytest.mark.parametrize("name", FITS)
def test_estimators_and_streams_raise(name, interrupt_at):
    iterations = interrupt_at(0)
    with pytest.raises(KeyboardInterrupt):
        FITS[name]()
    assert iterations == [1]


@pytest.mark.parametrize("replacement", [None, RuntimeError("Query interrupted")])
def test_an_interrupt_that_a_library_discards_or_converts_is_raised(replacement):
    @raise_on_interrupt()
    def call_library():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            if replacement:
                raise replacement from None

    with pytest.raises(KeyboardInterrupt):
        call_library()


def test_a_solver_outside_the_main_thread_returns_its_iterate():
    def interrupt(state):
        raise KeyboardInterrupt

    def solve():
        return altmin.matrix_completion(SPARSE_TABLE, callback=interrupt)

    with ThreadPoolExecutor(1) as pool:
        assert_returns_with_warning(lambda: pool.submit(solve).result())
