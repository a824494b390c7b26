import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook

from altmin import Recommender
from benchmarks.recommend import simulate_events


def parse_stdout(invocation):
    return pd.read_csv(io.StringIO(invocation.stdout))


@pytest.fixture
def ratings(run_cli, low_rank_data):
    user, item = np.nonzero(~np.isnan(low_rank_data[1]))
    table = pd.DataFrame(
        {"userId": user + 1, "movieId": item + 1, "rating": low_rank_data[0][user, item]}
    )
    table.to_csv("ratings.csv", index=False)
    return table


@pytest.fixture
def plays(run_cli):
    table = simulate_events(150, 60, 4000, topic_count=5).astype(str)
    table = table.replace({"user": {"0": "<b>"}, "item": {"0": "=1+1"}}).assign(at="2020-01-01")
    table.to_csv("plays.csv", index=False)
    return table


def test_a_model_from_complete_recommends_with_titles(run_cli, ratings, low_rank_data):
    run_cli("complete", "ratings.csv", "-o", "model.npz", "--store-pairs")
    lines = "".join(f'{index},Drama,"Film, no. {index}"\n' for index in range(12, 0, -1))
    Path("films.csv").write_text(f"movieId,genre,title\n{lines}")
    actual = parse_stdout(run_cli("recommend", "model.npz", "-n", 100, "--items", "films.csv"))
    assert list(actual) == ["userId", "rank", "movieId", "score", "title", "known_user"]
    assert len(actual) == np.isnan(low_rank_data[1]).sum()
    assert actual.merge(ratings).empty
    np.testing.assert_allclose(
        actual.score, low_rank_data[0][actual.userId - 1, actual.movieId - 1], 1e-6
    )
    assert (actual.title == "Film, no. " + actual.movieId.astype(str)).all()


def test_user_options_select_users_and_flag_unknown_ids(run_cli, ratings):
    Path("users.txt").write_text("userId\n7\n999\n7\n")
    invocation = run_cli("recommend", "ratings.csv", "-u", "4.0", "--users", "users.txt", "-n", 1)
    actual = parse_stdout(invocation)
    assert actual.userId.tolist() == [4, 7, 999]
    assert actual.known_user.tolist() == [True, True, False]
    assert ratings.movieId.value_counts().max() == (ratings.movieId == actual.movieId[2]).sum()
    assert "'999'" in invocation.stderr


def test_implicit_lists_match_the_library_and_the_model_predicts(run_cli, plays):
    arguments = (
        "recommend",
        "plays.csv",
        "--implicit",
        "--save",
        "model.npz",
        "--report",
        "fit.html",
    )
    summary = run_cli(*arguments, "-u", "<b>", "--json")
    items, scores = Recommender("implicit").fit(plays).recommend("<b>")
    assert summary["verdict"] == "approximate"
    assert [row["item"] for row in summary["recommendations"]] == items.tolist()
    Path("pairs.csv").write_text(f"user,item\n<b>,{items[0]}\n")
    assert parse_stdout(run_cli("predict", "model.npz", "pairs.csv")).prediction[
        0
    ] == pytest.approx(scores[0])
    assert "NDCG" in Path("fit.html").read_text()

    run_cli("recommend", "model.npz", "--like", "=1+1", "-o", "like.xlsx")
    cell = load_workbook("like.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")

    plays[plays.user == "<b>"].assign(user="twin").to_csv("new.csv", index=False)
    Path("seen.csv").write_text(f"user,item\ntwin,{items[0]}\n")
    actual = parse_stdout(
        run_cli("recommend", "model.npz", "--new", "new.csv", "--seen", "seen.csv", "-n", 3)
    )
    assert set(actual.user) == {"twin"}
    assert set(actual.item.astype(str)) <= set(items[1:6])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.npz", "--rank", "3"], "already fitted"),
        (["model.npz", "--like", "99"], "no entries for the item '99'"),
        (["model.npz", "--items", "other.csv"], "no id in column"),
        (["model.npz", "-o", "model.npz"], "also an input"),
        (["ratings.csv", "--implicit"], "negative"),
        (["other.csv"], "--implicit"),
    ],
)
def test_errors_describe_invalid_input(run_cli, ratings, arguments, message):
    Recommender().fit(ratings).save("model.npz")
    Path("other.csv").write_text("user,item\nann,tea\nbob,tea\n")
    assert message in run_cli("recommend", *arguments, code=1).stderr


@pytest.mark.parametrize(
    ("text", "roles"),
    [
        ("timestamp,visitorid,event,itemid\n9,1,view,2\n", "user 'visitorid', item 'itemid'."),
        ("Plays;Who;What\n3;ann;tea\n4;bob;tea\n", "user 'Who', item 'What', count 'Plays'."),
        ("1\t2\t3\t881250949\n2\t2\t1\t881250950\n", "user 1, item 2, count 3."),
        ("listener,artist\nann,Abba\nbob,Queen\n", "user 'listener', item 'artist'."),
    ],
)
def test_columns_of_events_are_found(run_cli, text, roles):
    Path("log.csv").write_text(text)
    assert run_cli("recommend", "log.csv", "--implicit", "--json")["notes"][0].endswith(roles)


@pytest.mark.parametrize(
    "text",
    [
        "Ann Lee\nBob Roy\n",
        "Our list\n\nUser\nAnn Lee\nBob Roy\n",
        "age,user\n3,Ann Lee\n4,Bob Roy\n",
    ],
)
def test_lists_of_users_may_have_spaces_and_headings(run_cli, text):
    Path("log.csv").write_text("user,item\nAnn Lee,1\nBob Roy,2\nCy,2\n")
    Path("titles.csv").write_text("title,year,item\nTea,2,1\nJam,1,2\n")
    Path("users.txt").write_text(text)
    arguments = "log.csv", "--implicit", "--users", "users.txt", "--items", "titles.csv"
    actual = parse_stdout(run_cli("recommend", *arguments))
    assert actual[["user", "title"]].to_numpy().tolist() == [["Ann Lee", "Jam"], ["Bob Roy", "Tea"]]


def test_a_model_without_stored_pairs_requires_seen(run_cli, ratings):
    model = Recommender().fit(ratings)
    replace(model.model, seen=None).save("model.npz")
    assert "--seen" in run_cli("recommend", "model.npz", code=1).stderr
    assert "No lists" in run_cli("recommend", "model.npz", "--save", "copy.npz").stderr
    actual = parse_stdout(
        run_cli("recommend", "copy.npz", "--seen", "ratings.csv", "-u", 4, "-n", 1)
    )
    assert actual.item.tolist() == model.recommend(4, 1).items.tolist()
