import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp

from altmin import InputError, Recommender, UnreliableWarning, matrix_completion
from benchmarks import datasets
from benchmarks.recommend import compute_ndcg, simulate_events


def test_lists_are_the_best_unseen_predictions(model_and_table):
    model, table = model_and_table
    items, scores = model.recommend(model.users[:20], n=5)
    assert items.shape == scores.shape == (20, 5)
    for user, user_items, user_scores in zip(model.users, items, scores, strict=False):
        unseen = np.setdiff1d(model.items, table.item[table.user == user])
        predicted = model.predict(user, unseen)
        assert user_items.tolist() == unseen[np.argsort(-predicted)[:5]].tolist()
        np.testing.assert_allclose(user_scores, np.sort(predicted)[::-1][:5], atol=1e-5)


def test_exhausted_list_is_padded_and_has_no_seen_item(model_and_table):
    model, table = model_and_table
    user = model.users[3]
    items, scores = model.recommend(user, n=500)
    unseen = set(model.items.tolist()) - set(table.item[table.user == user])
    assert set(items[: len(unseen)]) == unseen
    assert items[len(unseen) :].tolist() == [None] * (500 - len(unseen))
    assert np.isnan(scores).tolist() == [item is None for item in items]


def test_an_unknown_user_gets_the_popular_items_and_a_flag(model_and_table):
    model, table = model_and_table
    result = model.recommend([model.users[0], "nobody"], n=3)
    counts = table.groupby("item").user.nunique().sort_values(ascending=False, kind="stable")
    assert (
        result.known.tolist() == model.knows([model.users[0], "nobody"]).tolist() == [True, False]
    )
    assert result.items[1].tolist() == counts.index[:3].tolist()
    np.testing.assert_allclose(result.scores[1], counts[:3] / len(model.users), 1e-6)
    seen = pd.DataFrame({"user": ["nobody"], "item": counts.index[:1]})
    assert model.recommend("nobody", 2, seen=seen).items.tolist() == counts.index[1:3].tolist()
    assert pickle.loads(pickle.dumps(result)).known.tolist() == [True, False]


def test_a_saved_model_gives_the_same_answers(model_and_table, tmp_path):
    model, _ = model_and_table
    model.save(tmp_path / "model.npz")
    loaded = Recommender.load(tmp_path / "model.npz")
    assert (loaded.feedback, loaded.verdict) == (model.feedback, "approximate")
    np.testing.assert_equal(tuple(loaded.recommend()), tuple(model.recommend()))


def test_corrupt_seen_items_raise(explicit_model, tmp_path):
    explicit_model.save(path := tmp_path / "model.npz")
    arrays = dict(np.load(path))
    assert arrays["seen_cols"].dtype == np.uint8
    np.savez(path, **arrays | {"seen_cols": arrays["seen_cols"] + 100})
    with pytest.raises(InputError, match="damaged"):
        Recommender.load(path)


def test_folded_in_duplicate_matches_the_original_user(model_and_table, tmp_path):
    model, table = model_and_table
    users = model.users[:30]
    duplicates = table[table.user.isin(users)].assign(user=lambda t: "twin " + t.user.astype(str))
    copy.copy(model).fold_in(duplicates).save(tmp_path / "more.npz")
    extended, names = (
        Recommender.load(tmp_path / "more.npz"),
        np.char.add("twin ", users.astype(str)),
    )
    expected, _ = extended.predict(users[:, None], extended.items, return_std=True)
    actual, std = extended.predict(names[:, None], extended.items, return_std=True)
    np.testing.assert_array_equal(expected, model.predict(users[:, None], model.items))
    assert np.std(actual - expected) < 0.1 * np.std(expected)
    assert (std > 0).all()
    lists = extended.recommend(names, 20)
    assert lists.known.all()
    assert not set(lists.items[0]) & set(duplicates.item[duplicates.user == names[0]])
    np.testing.assert_array_equal(extended.recommend(users).items, model.recommend(users).items)


def test_rows_of_a_matrix_fold_in_after_the_others(ratings):
    matrix = sp.csr_array((ratings.rating, (ratings.user - 1000, ratings.item // 10)))
    model = Recommender().fit(matrix[:100]).fold_in(matrix[100:])
    new_rows = ratings[ratings.user >= 1100]
    assert (
        datasets.compute_rmse(
            model.predict(new_rows.user - 1000, new_rows.item // 10), new_rows.truth
        )
        < 0.15
    )


def test_predictions_and_their_error_bars_are_those_of_completion(explicit_model, ratings):
    value, std = explicit_model.predict(ratings.user, ratings.item, return_std=True)
    expected = matrix_completion(ratings).model.predict(ratings.user, ratings.item)
    np.testing.assert_array_equal(value, expected.value)
    assert 0.6 < np.std((value - ratings.truth) / std) < 1.5


def test_robust_fit_downweights_outliers_and_excludes_them_from_lists(ratings):
    spam = np.random.default_rng(0).random(len(ratings)) < 0.04
    table = ratings.assign(rating=ratings.rating + 20 * spam)
    model = Recommender(robust=True).fit(table)
    assert datasets.compute_rmse(model.predict(table.user, table.item), table.truth) < 0.15
    for user, item in table[spam][["user", "item"]].to_numpy()[:10]:
        assert item not in model.recommend(user, 60).items


@pytest.mark.parametrize("library", [pl.DataFrame, pl.LazyFrame, pa.table])
def test_other_frames_give_the_same_lists(library, implicit_model, events):
    model = Recommender("implicit").fit(library(events.to_dict("list")))
    np.testing.assert_array_equal(model.recommend().items, implicit_model.recommend().items)


def test_repeats_are_counts_in_any_unit(implicit_model, events):
    counts = events.value_counts().mul(1e6).reset_index()
    model = Recommender("implicit").fit(counts)
    np.testing.assert_allclose(
        model.recommend().scores, implicit_model.recommend().scores, atol=1e-3
    )


def test_a_third_column_of_dates_is_no_count(implicit_model, events):
    model = Recommender("implicit").fit(events.assign(at=pd.Timestamp("2020-01-01")))
    np.testing.assert_array_equal(model.recommend().scores, implicit_model.recommend().scores)


@pytest.fixture(scope="module")
def clustered_model():
    """A model of users and items in three clusters, which their features identify."""
    user, item = np.mgrid[:150, :60].reshape(2, -1)
    mask = np.random.default_rng(0).random(len(user)) < np.where(user % 3 == item % 3, 0.4, 0.03)
    features = {
        f"{role}_features": pd.DataFrame({"id": range(size), "cluster": list("abc") * (size // 3)})
        for role, size in (("user", 153), ("item", 63))
    }
    table = pd.DataFrame({"user": user[mask], "item": item[mask]})
    return Recommender("implicit").fit(table, **features)


def test_similar_items_are_in_the_same_cluster(clustered_model):
    result = clustered_model.similar_items([0, 1, 62, 999], n=8)
    assert (result.items[:3] % 3 == [[0], [1], [2]]).all()
    assert 0 not in result.items[0]
    assert ((result.scores[:3] > 0) & (result.scores[:3] <= 1)).all()
    assert result.known.tolist() == [True, True, False, False]
    assert result.items[3].tolist() == [None] * 8


def test_features_serve_users_and_items_with_no_entries(clustered_model):
    result = clustered_model.recommend([150, 151, 152])
    assert (result.items % 3 == [[0], [1], [2]]).all()
    assert not result.known.any()
    scores = clustered_model.predict(np.arange(150)[:, None], [60, 61, 62])
    assert (scores.argmax(1) == np.arange(150) % 3).mean() > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_independent_pairs_are_unreliable(seed):
    rng = np.random.default_rng(seed)
    pairs = pd.DataFrame({"user": rng.integers(200, size=3000), "item": rng.geometric(0.02, 3000)})
    with pytest.warns(UnreliableWarning, match="popular"):
        Recommender("implicit").fit(pairs)


@pytest.mark.parametrize("feedback", ["explicit", "implicit"])
@pytest.mark.parametrize("pairs", [["ax"], ["ax", "ay"], ["ax", "bx"], ["ax", "ay", "by", "bz"]])
@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_tiny_tables_work(feedback, pairs):
    table = pd.DataFrame(map(list, pairs), columns=["user", "item"]).assign(rating=3)
    model = Recommender(feedback).fit(table)
    left = set(model.items) - {item for user, item in pairs if user == "a"}
    assert set(model.recommend("a").items) - {None} == left
    assert "x" not in model.similar_items("x").items


def test_given_settings_are_kept(events):
    settings = {"rank": 5, "regularisation": 0.3, "confidence": 2, "damping": 0}
    result = Recommender("implicit", **settings).fit(events).result
    assert settings.items() <= result.summary().items()


def test_metrics_match_their_definitions(events):
    train, test = datasets.split_ratings(events.drop_duplicates(), 0.8)
    model = Recommender("implicit").fit(train)
    result, relevant_items = (
        model.score(pd.concat([test, train[:50]])),
        test.groupby("user").item.agg(list),
    )
    lists = model.recommend(relevant_items.index).items
    assert result.ndcg == pytest.approx(compute_ndcg(lists, relevant_items))
    hits = [len({*top} & {*relevant}) for top, relevant in zip(lists, relevant_items, strict=True)]
    assert result.precision == pytest.approx(np.mean(hits) / 10)
    assert result.recall == pytest.approx(np.mean(hits / relevant_items.map(len)))
    assert result.ndcg > result.popular_ndcg


def test_a_random_split_does_not_leak_repeats():
    result = Recommender("implicit").evaluate(simulate_events(400, 200, 12_000, topic_count=6))
    assert result.popular_ndcg < result.ndcg < 0.7


@pytest.mark.parametrize(
    "convert_times", [lambda t: t, lambda t: t.dt.tz_localize("UTC"), lambda t: t.astype(str)]
)
def test_a_split_by_time_tests_the_latest_rows(ratings, convert_times):
    table = ratings.assign(time=convert_times(pd.to_datetime(ratings.time, unit="D")))
    result = Recommender().evaluate(table, by="time", share=0.25)
    is_late = ratings.time >= round(0.75 * len(ratings))
    assert result.rmse == pytest.approx(
        Recommender().fit(ratings[~is_late]).score(ratings[is_late]).rmse
    )
    assert result.rmse < 0.5 * result.baseline_rmse


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t: Recommender("likes"), "feedback must be"),
        (lambda m, t: Recommender(confidence=3), "implicit' only"),
        (lambda m, t: Recommender().recommend([1]), "not fitted"),
        (lambda m, t: Recommender("implicit", confidence=-1).fit(t), "confidence must be"),
        (lambda m, t: Recommender("implicit").fit(t.assign(rating=-1)), "not negative"),
        (lambda m, t: Recommender("implicit").fit(t[["user"]]), "too few columns"),
        (lambda m, t: Recommender("implicit").fit(t[:0]), "empty"),
        (lambda m, t: Recommender().fit(t[["user", "item"]]), "implicit"),
        (lambda m, t: Recommender().fit(t.to_numpy()[:, :3]), "list of pairs"),
        (lambda m, t: m.recommend({1000}), "no order"),
        (lambda m, t: m.recommend([1000], 0), "positive integer"),
        (lambda m, t: m.recommend(n=10**9), "limit"),
        (lambda m, t: m.fold_in(t.assign(item=t.item + 1)), "None of the table's items"),
        (lambda m, t: m.evaluate(t, by="when"), "no column 'when'"),
        (lambda m, t: m.evaluate(t.assign(time="3/4/20"), by="time"), "2024-12-31"),
        (lambda m, t: m.evaluate(t.assign(time=1), by="time"), "different times"),
        (lambda m, t: m.evaluate(t, share=1), "between 0 and 1"),
    ],
)
def test_invalid_input_raises(explicit_model, ratings, call, message):
    with pytest.raises(InputError, match=message):
        call(explicit_model, ratings)


def test_movielens_as_implicit_feedback(data_directory):
    if not (data_directory / datasets.U1).exists():
        pytest.skip(f"real data: {datasets.U1} is not in ALTMIN_DATA")
    train, test = datasets.load_movielens_u1(data_directory / datasets.U1)
    assert Recommender("implicit").fit(train[["user", "item"]]).score(test).ndcg > 0.57


def test_a_robust_fit_caps_counts(events):
    counts = events.value_counts().reset_index()
    inflated = counts.assign(count=np.where(counts.index % 20, counts["count"], 1e9))
    users, items = inflated.user[::20], inflated.item[::20]
    plain, robust = (Recommender("implicit", robust=r).fit(inflated) for r in (False, True))
    assert robust.predict(users, items).mean() < plain.predict(users, items).mean() - 0.1
