from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from altmin import InputError, State
from altmin.core.driver import MAX_STALLED_ITERATIONS, DriverOptions, run_algorithm

PROBLEM = SimpleNamespace(norm=2.0, call_count=0)


def run_steps(steps, **controls):
    return run_algorithm(
        steps, PROBLEM, DriverOptions(**controls), float, compute_error=lambda a, b: abs(a - b)
    )


def halve_residual():
    return (State(step, 2.0**-step) for step in count())


def test_stops_at_the_relative_tolerance():
    found = run_steps(halve_residual(), tol=2.0**-10)
    assert (found.state.estimate, found.converged, len(found.history)) == (9, True, 10)
    np.testing.assert_array_equal(found.history.residual, 2.0 ** -np.arange(1, 11))


def test_the_step_limit_is_not_convergence():
    found = run_steps(halve_residual(), max_iter=3)
    assert (len(found.history), found.converged) == (3, False)


def test_a_stalled_run_returns_its_best_iterate():
    found = run_steps(State(step, 0.1 if step == 2 else 1.0) for step in count())
    assert (found.state.estimate, len(found.history)) == (2, 3 + MAX_STALLED_ITERATIONS)


def test_a_plateau_that_may_not_be_stopped_is_crossed():
    found = run_steps(State(step, float(step < 100), stoppable=False) for step in count())
    assert found.state.estimate == 100


def test_ctrl_c_returns_the_best_iterate():
    def interrupted():
        yield from (State("best", 0.1), State("worse", 0.5))
        raise KeyboardInterrupt

    found = run_steps(interrupted())
    assert (found.state.estimate, found.interrupted, found.converged) == ("best", True, False)


def test_divergence_keeps_the_last_finite_best():
    found = run_steps(State(size, size) for size in (1.0, 5.0, np.nan, 0.0))
    assert (found.state.estimate, found.converged) == (1.0, False)


def test_callback_and_truth_see_every_step():
    seen = []
    found = run_steps(halve_residual(), max_iter=4, callback=seen.append, truth=3)
    assert [state.iteration for state in seen] == [1, 2, 3, 4]
    assert found.history.error.tolist() == [3, 2, 1, 0]


def test_progress_goes_to_standard_error(capsys):
    run_steps(halve_residual(), max_iter=4, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "step 4" in err


@pytest.mark.parametrize("controls", [{"tol": -1}, {"tol": 2}, {"max_iter": 0}, {"max_iter": 1.5}])
def test_bad_controls_are_named(controls):
    with pytest.raises(InputError, match=next(iter(controls))):
        DriverOptions(**controls)


def test_a_state_marked_as_best_supersedes_lower_residuals_and_never_stalls():
    found = run_steps((State(step, 1.0 + step, is_best=True) for step in count()), max_iter=40)
    assert (found.state.estimate, found.converged) == (39, False)
