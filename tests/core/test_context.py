from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from altmin import InputError, State
from altmin.core.context import SolveContext

PROBLEM = SimpleNamespace(norm=1.0, call_count=0)


def halve_residual(first=0):
    for step in count(first):
        yield State(step, 2.0**-step, resume=step + 1)


def interrupt_after_one_step():
    yield State("first", 1.0)
    raise KeyboardInterrupt


def run_fit(context, steps, **options):
    return context.run_fit(steps, PROBLEM, float, label="Fitting", **options)


def test_method_is_resolved():
    methods = {"halving": halve_residual}
    default = SolveContext(methods)
    named = SolveContext(methods, "halving")
    assert (default.method_name, default.algorithm) == ("auto", None)
    assert (named.method_name, named.algorithm) == ("halving", halve_residual)
    with pytest.raises(InputError, match="auto, halving"):
        SolveContext(methods, "other")


def test_only_the_main_fit_reaches_the_callback_and_the_truth():
    states = []
    context = SolveContext({}, max_iter=3, callback=states.append)
    context.set_truth(20)
    pilot = context.run_pilot(halve_residual(), PROBLEM, float, label="Pilot")
    refit = context.run_refit(halve_residual(), PROBLEM, float)
    run = run_fit(
        context, halve_residual(), to_user_units=lambda x: 10 * x, compute_error=lambda x, y: y - x
    )
    assert [state.estimate for state in states] == [0, 10, 20]
    assert run.history.error.tolist() == [20, 10, 0]
    assert pilot.history.error is None
    assert refit.history.error is None


def test_a_refit_inherits_the_stopping_rule_and_a_pilot_does_not():
    context = SolveContext({}, tol=2.0**-4)
    assert context.run_refit(halve_residual(), PROBLEM, float).state.estimate == 4
    assert context.run_pilot(halve_residual(), PROBLEM, float, label="Pilot").state.estimate == 40


def test_a_stopping_override_lasts_for_one_run():
    context = SolveContext({}, tol=2.0**-4)
    assert run_fit(context, halve_residual(), tol=0, max_iter=9).state.estimate == 8
    assert run_fit(context, halve_residual()).state.estimate == 4


def test_an_interrupt_propagates_only_from_a_pilot():
    context = SolveContext({})
    with pytest.raises(KeyboardInterrupt):
        context.run_pilot(interrupt_after_one_step(), PROBLEM, float, label="Pilot")
    assert run_fit(context, interrupt_after_one_step()).interrupted
    assert context.run_refit(interrupt_after_one_step(), PROBLEM, float).interrupted


def test_derived_contexts_share_the_generator_and_a_copy_does_not():
    context = SolveContext({}, rng=5)
    copied = context.copy_rng()
    draws = [context.derive_pilot().rng.random(), context.derive_refit().rng.random()]
    assert draws == np.random.default_rng(5).random(2).tolist() == copied.random(2).tolist()


def test_a_cluster_is_rejected_unless_allowed():
    assert SolveContext({}, workers=3).open_executor().workers == 3
    with pytest.raises(InputError, match="workers"):
        SolveContext({}, workers=SimpleNamespace(scheduler_info=None)).open_executor()


def open_context(path, rank=2, exclude=(), **keywords):
    context = SolveContext({"halving": halve_residual}, checkpoint=path, **keywords)
    context.open_checkpoint({"rank": rank}, exclude=exclude)
    return context


def test_only_the_main_fit_is_checkpointed(tmp_path):
    path = tmp_path / "fit.npz"
    context = open_context(path, max_iter=3)
    context.run_pilot(halve_residual(), PROBLEM, float, label="Pilot")
    context.run_refit(halve_residual(), PROBLEM, float)
    assert not path.exists()
    run_fit(context, halve_residual())
    assert open_context(path).options.restore_resume_state() == 3


@pytest.mark.parametrize("change", [{"rank": 3}, {"tol": 0.1}, {"rng": 1}, {"method": "halving"}])
def test_a_checkpoint_records_the_shared_settings(tmp_path, change):
    path = tmp_path / "fit.npz"
    run_fit(open_context(path, max_iter=3), halve_residual())
    with pytest.raises(InputError, match=next(iter(change))):
        open_context(path, **change)


def test_an_excluded_setting_may_differ(tmp_path):
    path = tmp_path / "fit.npz"
    run_fit(open_context(path, exclude=["tol"], max_iter=3), halve_residual())
    assert open_context(path, exclude=["tol"], tol=0.1).options.restore_resume_state() == 3
