import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import altmin
from altmin import InputError, UnreliableWarning, ranking
from altmin.metrics import relative_error
from altmin.solvers.ranking import newton
from altmin.synthetic import comparisons
from benchmarks.solvers.ranking import compute_beach_losses, compute_football_losses

WINNERS, LOSERS, TRUTH = comparisons(12, 600)
ignore_unreliable = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")


def simulate_league(items, count, home, margin):
    rng = np.random.default_rng(0)
    scores, first = rng.normal(size=items), rng.integers(items, size=count)
    second, venue = (first + rng.integers(1, items, count)) % items, rng.integers(2, size=count)
    lead = scores[first] - scores[second] + home * venue + rng.logistic(size=count)
    pairs = np.where(lead > 0, [first, second], [second, first])
    return pairs, {"ties": np.abs(lead) < margin, "home": np.where(lead > 0, venue, -venue)}


def simulate_judges(judges, items, per_judge, rank, deviation):
    """Return training comparisons, test comparisons, and each judge's true scores."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=items) + deviation * rng.normal(size=(judges, items))
    scores += rng.normal(size=(judges, rank)) @ rng.normal(size=(rank, items))
    count = 2 * judges * per_judge
    judge_ids, first = rng.integers(judges, size=count), rng.integers(items, size=count)
    second = (first + rng.integers(1, items, count)) % items
    won = scores[judge_ids, first] - scores[judge_ids, second] > rng.logistic(size=count)
    rows = np.vstack([np.where(won, [first, second], [second, first]), judge_ids])
    return rows[:, ::2], rows[:, 1::2], scores


@pytest.mark.parametrize(
    ("items", "count", "spread"),
    [(300, 30_000, 1), (3000, 9000, 1), (300, 2000, 2), (200, 20_000, 8)],
)
@ignore_unreliable
def test_standard_deviations_are_calibrated(items, count, spread):
    winners, losers, truth = comparisons(items, count, spread=spread, rng=3)
    result = ranking(winners, losers)
    truth = truth[result.ids]
    assert (result.verdict == "approximate") == (relative_error(result.estimate, truth) < 0.5)
    assert result.converged
    assert result.prior_std == pytest.approx(truth.std(), rel=0.15)
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.4)
    assert 0.87 < np.mean(np.abs(result.estimate - truth) < 1.96 * result.std) < 0.99


@pytest.mark.parametrize(
    ("method", "tolerance"), [("zermelo", 1e-5), ("auto", 0.03), ("rank_centrality", 0.06)]
)
def test_methods_agree_with_logistic_regression(method, tolerance):
    winners, losers, _ = comparisons(10, 3000)
    design = np.eye(10)[winners] - np.eye(10)[losers]
    model = LogisticRegression(alpha=1e-9, fit_intercept=False, tol=1e-10)
    scores = model.fit(np.vstack([design, -design]), np.repeat([1, 0], 3000)).coef_[0]
    assert relative_error(ranking(winners, losers, method=method).estimate, scores) < tolerance
    assert method in ["auto", *altmin.methods(ranking)]


def test_sampled_variances_match_exact_variances(monkeypatch):
    rng = np.random.default_rng(0)
    # In a chain of local comparisons, most of the variance is off-diagonal.
    first = rng.integers(396, size=8000)
    pairs = rng.permuted([first, first + rng.integers(1, 4, 8000)], axis=0)
    with pytest.warns(UnreliableWarning):
        exact = ranking(*pairs, prior_std=2).std
    monkeypatch.setattr(newton, "MAX_DENSE_ITEMS", 0)
    with pytest.warns(UnreliableWarning):
        ratios = ranking(*pairs, prior_std=2).std / exact
    assert ratios.mean() == pytest.approx(1, abs=0.07)
    assert ratios.std() < 0.17


@pytest.mark.parametrize("has_judges", [False, True])
def test_ties_and_home_advantage_are_learned(has_judges):
    pairs, conditions = simulate_league(30, 10_000, home=0.5, margin=0.7)
    result = ranking(*pairs, np.arange(10_000) % 9 if has_judges else None, **conditions)
    assert result.home_advantage == pytest.approx(0.5, abs=0.08)
    assert result.tie_margin == pytest.approx(0.7, abs=0.05)
    outcomes = result.predict(*pairs, home=conditions["home"])
    assert sum(outcomes) == pytest.approx(1)
    assert outcomes.tie.mean() == pytest.approx(conditions["ties"].mean(), abs=0.01)
    loss = -np.log(np.where(conditions["ties"], outcomes.tie, outcomes.win)).mean()
    assert result.log_loss == pytest.approx(loss, abs=0.015)


def test_the_order_within_a_tie_makes_no_difference():
    pairs, conditions = simulate_league(10, 500, home=0.5, margin=0.7)
    tied = conditions["ties"]
    home = np.where(tied, -1, 1) * conditions["home"]
    swapped = ranking(*np.where(tied, pairs[::-1], pairs), ties=tied, home=home)
    assert swapped.estimate == pytest.approx(ranking(*pairs, **conditions).estimate)


def test_a_weight_counts_as_repeats():
    weights = np.arange(600) % 3
    repeated = ranking(WINNERS.repeat(weights), LOSERS.repeat(weights))
    result = ranking(WINNERS, LOSERS, weights=weights)
    assert result.estimate == pytest.approx(repeated.estimate)
    assert result.std == pytest.approx(repeated.std)


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series, pd.Categorical])
def test_items_keep_their_own_ids(container):
    names = np.array([f"team {letter}" for letter in "lkjihgfedcba"])
    result = ranking(container(names[WINNERS].tolist()), container(names[LOSERS].tolist()))
    assert result.ids.tolist() == sorted(names)
    assert result.estimate == pytest.approx(ranking(WINNERS, LOSERS).estimate[::-1])
    table = pd.DataFrame(result.table())
    assert table.score.is_monotonic_decreasing
    assert table.wins.sum() == 600
    assert result.probability(table.item[0], "unknown") > 0.5
    assert result.probability("unknown", "another") == 0.5


def test_undefeated_and_winless_items_have_finite_scores_and_large_std():
    result = ranking([*WINNERS, 20, 20, 20, 1, 2, 3], [*LOSERS, 1, 2, 3, 21, 21, 21])
    assert 0 < result.estimate[-2] < 4
    assert -4 < result.estimate[-1] < 0
    assert result.std[-2:].min() > 2 * np.median(result.std)


@ignore_unreliable
def test_disconnected_items_are_reported_by_component():
    result = ranking([*WINNERS, 20, 21], [*LOSERS, 21, 22])
    assert result.components.tolist() == [0] * 12 + [1] * 3
    assert "2 connected components" in result.reason


@pytest.mark.parametrize("judges", [None, np.arange(2000) % 40])
def test_equal_scores_are_unreliable(judges):
    with pytest.warns(UnreliableWarning, match="hardly better"):
        ranking(*comparisons(30, 2000, spread=0)[:2], judges)


@pytest.mark.parametrize(
    ("rank", "deviation", "gain"), [(3, 0.3, 0.12), (0, 1.5, 0.04), (0, 0, -0.003)]
)
def test_judges_get_their_own_rankings(rank, deviation, gain):
    train, test, scores = simulate_judges(150, 30, 60, rank, deviation)
    result = ranking(*train)
    loss = -np.log(result.probability(*test)).mean()
    assert loss < -np.log(ranking(*train[:2]).probability(*test[:2])).mean() - gain
    assert result.log_loss == pytest.approx(loss, abs=0.035)
    assert rank <= result.judges.tastes.rank <= rank + (not rank)
    judge_scores = np.array([result.scores_for(judge) for judge in range(150)])
    assert (
        np.corrcoef(judge_scores.ravel(), (scores - scores.mean(axis=1)[:, None]).ravel())[0, 1]
        > 0.75
    )
    assert np.array_equal(result.scores_for("unknown"), result.estimate)
    assert sp.issparse(result.judges.deviations)
    assert ranking(*train, rank=2).judges.tastes.rank == 2


def test_the_common_keywords():
    states = []
    result = ranking(WINNERS, LOSERS, truth=TRUTH, callback=states.append, tol=1e-9)
    assert result.history.error[-1] == pytest.approx(relative_error(states[-1].estimate, TRUTH))
    distant_start = ranking(WINNERS, LOSERS, start=-30 * TRUTH)
    assert distant_start.estimate == pytest.approx(result.estimate, abs=0.005)
    assert not ranking(WINNERS, LOSERS, max_iter=1).converged
    assert result.probability(0, 1) == pytest.approx(expit(-np.diff(result.estimate)[0]), abs=0.01)


@ignore_unreliable
@given(
    st.lists(
        st.tuples(
            st.integers(0, 5), st.integers(1, 5), st.integers(0, 3), st.booleans(),
            st.integers(-1, 1), st.sampled_from([1e-3, 1, 1, 1e6]),
        ),
        min_size=1,
    ),
    st.booleans(),
)  # fmt: skip
def test_small_inputs_give_finite_results(rows, has_judges):
    first, step, judges, ties, home, weights = map(np.array, zip(*rows, strict=True))
    result = ranking(
        first,
        (first + step) % 6,
        judges if has_judges else None,
        ties=ties,
        home=home,
        weights=weights,
    )
    assert np.isfinite([*result.estimate, result.log_loss, result.error_estimate]).all()
    assert (result.std > 0).all()
    assert result.estimate.mean() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (([], []), {}, "no comparisons"),
        (([1, 2], [3]), {}, "2 entries"),
        ((["a", "b"], ["b", "b"]), {}, "'b' is compared with itself at position 1"),
        ((["a", None], ["b", "a"]), {}, "no id at position 1"),
        (([1], [2]), {"weights": [-1]}, "negative"),
        (([1], [2]), {"weights": [0]}, "above 0"),
        (([1], [2]), {"weights": [np.nan]}, "nan"),
        (([1], [2]), {"home": [2]}, "at home"),
        (([1], [2]), {"ties": ["yes"]}, "real numbers"),
        (([1], [2]), {"rank": 1}, "needs judges"),
        (([1], [2]), {"prior_std": 0}, "prior_std"),
        (([1], [2]), {"method": "zermelo"}, "chain of wins"),
        (([1], [2], [0]), {"method": "zermelo"}, "default method"),
    ],
)
def test_invalid_input_raises(arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        ranking(*arguments, **keywords)


def test_international_football(data_directory):
    losses = compute_football_losses(data_directory / "comparisons/international_results.csv.gz")
    assert losses["ties and home advantage"] <= 0.477


def test_beaches(data_directory):
    losses = compute_beach_losses(data_directory / "comparisons/beach_preferences.csv")
    assert losses["a ranking for each judge"] <= 0.41
