import numpy as np
import pandas as pd
import pytest

from altmin import Recommender
from benchmarks.recommend import simulate_events


@pytest.fixture(scope="session")
def events():
    """Plays by 200 listeners, with repeats and text ids."""
    plays = simulate_events(200, 80, 6000, topic_count=6)
    return pd.DataFrame(
        {"user": "u" + plays.user.astype(str), "item": "i" + plays.item.astype(str)}
    )


@pytest.fixture(scope="session")
def ratings():
    """Noisy ratings of 60 items by 120 users, beside their truth, and a time."""
    rng = np.random.default_rng(0)
    truth = 3 + rng.normal(size=(120, 2)) @ rng.normal(size=(2, 60)) / 2
    user, item = np.nonzero(rng.random(truth.shape) < np.linspace(0.5, 0.15, 60))
    true_ratings = truth[user, item]
    columns = {"user": user + 1000, "item": item * 10, "rating": rng.normal(true_ratings, 0.2)}
    return pd.DataFrame(columns | {"truth": true_ratings, "time": rng.permutation(len(user))})


@pytest.fixture(scope="session")
def implicit_model(events):
    return Recommender("implicit").fit(events)


@pytest.fixture(scope="session")
def explicit_model(ratings):
    return Recommender().fit(ratings)


@pytest.fixture(params=["events", "ratings"])
def model_and_table(request):
    """An implicit or explicit recommender, and its training table."""
    model_name = {"events": "implicit_model", "ratings": "explicit_model"}[request.param]
    return request.getfixturevalue(model_name), request.getfixturevalue(request.param)
