import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def feature_tables():
    """Ratings that follow each user's age and each film's genres, and both tables of features."""
    rng = np.random.default_rng(0)
    age, flags = rng.uniform(20, 60, 120), rng.random((60, 3)) < 0.5
    genres = ["|".join(np.array(["Action", "Comedy", "Drama"])[row]) for row in flags]
    truth = np.outer((age - 40) / 10, flags @ [1, -1, 0]) + flags[:, 2]
    ratings = truth + 0.1 * rng.normal(size=truth.shape)
    ratings[(rng.random(truth.shape) < 0.6)] = np.nan
    ratings[100:], ratings[:, 50:] = np.nan, np.nan
    return truth, ratings, age, genres


@pytest.mark.parametrize("name", ["t.csv", "t.npy"])
def test_features_predict_for_ids_without_entries(name, run_cli, feature_tables):
    truth, ratings, age, genres = feature_tables
    format_ids = np.vectorize("{:03}".format if name == "t.csv" else str)
    users, films = format_ids(np.arange(120)), format_ids(np.arange(60))
    pd.DataFrame(ratings, users, films).stack().dropna().to_csv("t.csv", header=False)
    np.save("t.npy", ratings[:100, :50])
    pd.DataFrame({"user": users, "age": age})[::-1].to_csv("users.csv", index=False)
    film_features = pd.DataFrame({"film": films, "title": np.char.add("Film", films), "is": genres})
    film_features.to_excel("films.xlsx", index=False)
    features = ["--row-features", "users.csv", "--col-features", "films.xlsx"]
    summary = run_cli("complete", name, *features, "-o", "m.npz", "--report", "r.html", "--json")
    assert (
        "Unused columns of films.xlsx, sheet 'Sheet1': 'title' (free text or ids)."
        in summary["notes"]
    )
    rows, cols = np.mgrid[100:120, 40:60].reshape(2, -1)
    pd.DataFrame({"user": users[rows], "item": films[cols]}).to_csv("pairs.csv", index=False)
    actual = pd.DataFrame(run_cli("predict", "m.npz", "pairs.csv", "--json")["predictions"])
    assert not actual["known_row"].any()
    assert np.std(actual["prediction"] - truth[rows, cols]) < 0.25 * truth[rows, cols].std()
