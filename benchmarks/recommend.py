"""Recommendations beside implicit."""

import warnings

import numpy as np
import pandas as pd
import scipy.sparse as sp
from threadpoolctl import threadpool_limits

from altmin import Recommender
from benchmarks import datasets
from benchmarks.harness import case, get_data_path, import_peer, print_row, time_runners

PAIR = ["user", "item"]
# Tuned on fold u1.
TUNED = {"factors": 32, "regularization": 30, "alpha": 3}


def compute_ndcg(lists, relevant_items):
    gains = 1 / np.log2(np.arange(2, 12))
    pairs = zip(lists, relevant_items, strict=True)
    return np.mean(
        [np.isin(top, relevant) @ gains / gains[: len(relevant)].sum() for top, relevant in pairs]
    )


def create_als(implicit, **settings):
    with threadpool_limits(1, "blas"):
        return implicit.als.AlternatingLeastSquares(use_gpu=False, random_state=0, **settings)


def compare_on_split(train, test):
    relevant_items = test[test.user.isin(train.user)].groupby("user").item.agg(list)
    users = relevant_items.index.to_numpy()

    def run_altmin():
        return Recommender("implicit").fit(train[PAIR]).recommend(users).items

    def run_implicit(**settings):
        items, cols = np.unique(train.item, return_inverse=True)
        matrix = sp.csr_matrix((np.ones(len(train), np.float32), (train.user, cols)))
        model = create_als(implicit, **settings)
        with threadpool_limits(1, "blas"):
            model.fit(matrix, show_progress=False)
            return items[model.recommend(users, matrix[users])[0]]

    runners = {"altmin": run_altmin}
    if implicit := import_peer("implicit"):
        runners |= {
            "implicit": run_implicit,
            "implicit, tuned on u1": lambda: run_implicit(**TUNED),
        }
    time_runners(runners, lambda lists: f"NDCG@10 {compute_ndcg(lists, relevant_items):.4f}", 1)


@case
def movielens():
    """Fit and recommend, with every rating a positive: folds u1 to u5, and latest-small."""
    ratings = pd.concat(datasets.load_movielens_u1(get_data_path(datasets.U1))[::-1])
    for fold in range(5):
        is_test = np.arange(len(ratings)) // 20_000 == fold
        compare_on_split(ratings[~is_test], ratings[is_test])
    compare_on_split(*datasets.load_movielens_latest(get_data_path(datasets.LATEST)))


def simulate_pairs():
    matrix = datasets.simulate_ratings()
    matrix.data[:] = 1
    return matrix


def simulate_events(users=100_000, items=20_000, count=5_000_000, topic_count=50, seed=0):
    """Simulate users who each mix three topics, where each topic favours different items."""
    rng = np.random.default_rng(seed)
    activity, popularity = (
        rng.lognormal(0, sigma, size) for sigma, size in ((0.8, users), (1, items))
    )
    user = rng.choice(users, count, p=activity / activity.sum())
    topic = rng.integers(topic_count, size=(users, 3))[user, rng.integers(3, size=count)]
    item = np.empty(count, int)
    for topic_index in range(topic_count):
        odds, chosen = popularity * rng.lognormal(0, 2, items), np.flatnonzero(topic == topic_index)
        item[chosen] = rng.choice(items, len(chosen), p=odds / odds.sum())
    return pd.DataFrame({"user": user, "item": item})


def build_matrix(events):
    positions = tuple(events.to_numpy(np.int32).T)
    return sp.csr_array((np.ones(len(events), np.float32), positions)).sign()


@case
def sweep():
    """One sweep at rank 32 over 5 million pairs: the median between callbacks."""
    matrix, implicit = simulate_pairs(), import_peer("implicit")

    def run_altmin():
        model = Recommender("implicit", rank=32, max_iter=5).fit(matrix)
        return np.median(np.diff(model.result.history.seconds))

    def run_implicit():
        seconds, model = [], create_als(implicit, factors=32, iterations=3)
        with threadpool_limits(1, "blas"):
            model.fit(sp.csr_matrix(matrix), False, lambda _, taken, loss: seconds.append(taken))
        return np.median(seconds)

    runners = {"altmin": run_altmin} | ({"implicit": run_implicit} if implicit else {})
    with warnings.catch_warnings(action="ignore"):
        medians = np.median([[run() for run in runners.values()] for _ in range(3)], axis=0)
    for name, median in zip(runners, medians, strict=True):
        print_row(name, f"{median:9.4f} s {median / medians[0]:7.1f}×")


@case
def top_ten():
    """Ten of 20,000 items for each of 100,000 users, from the same factors of rank 32."""
    implicit, ratings = import_peer("implicit"), datasets.simulate_ratings()
    for feedback, matrix in (("implicit", build_matrix(simulate_events())), ("explicit", ratings)):
        with warnings.catch_warnings(action="ignore"):
            model = Recommender(feedback, rank=32, max_iter=6).fit(matrix)
        runners = {f"altmin, {feedback} feedback": lambda m=model: m.recommend().items}
        if implicit:
            peer_model, estimate = create_als(implicit, factors=32), model.result.estimate
            peer_model.user_factors, peer_model.item_factors = estimate.left, estimate.right

            def run_implicit(peer_model=peer_model, seen=sp.csr_matrix(matrix)):  # noqa: B008
                with threadpool_limits(1, "blas"):
                    return peer_model.recommend(np.arange(seen.shape[0]), seen)[0]

            runners["implicit"] = run_implicit
        time_runners(runners, repeats=1)


@case
def full_fit():
    """Fit five million events with planted topics, search included, and test 3000 users."""
    train, test = datasets.split_ratings(simulate_events().drop_duplicates(), 0.9)
    compare_on_split(train, test[test.user < 3000])
