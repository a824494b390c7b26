"""The splits of real and simulated tables that tests and benchmarks fraction."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

COLUMN_NAMES = ["user", "item", "rating"]
U1, LATEST, BFI = "ratings/ml-100k", "ratings/ml-latest-small/ratings.csv", "tables/bfi.csv"
DINOSAUR = "matrices/dino_trimmed.csv"
PANEL = "matrices/penn_panel.csv"


def load_movielens_u1(directory):
    """Return the training and test frames of MovieLens 100K's first fold."""
    names = "u1.base", "u1.test"
    return [
        pd.read_csv(directory / name, sep="\t", names=COLUMN_NAMES, usecols=range(3))
        for name in names
    ]


def load_movielens_latest(path):
    """Return a random 90% for training, and the rest for testing."""
    ratings = pd.read_csv(path, header=0, names=COLUMN_NAMES, usecols=range(3))
    return split_ratings(ratings, 0.9)


def split_ratings(ratings, fraction, seed=0):
    order = np.random.default_rng(seed).permutation(len(ratings))
    return [ratings.iloc[indices] for indices in np.split(order, [int(fraction * len(order))])]


def corrupt_ratings(ratings, fraction=0.05, seed=0):
    """Replace a random `fraction` of the ratings by 1 or 5."""
    rng = np.random.default_rng(seed)
    false_ratings = rng.choice([1.0, 5.0], len(ratings))
    return ratings.assign(
        rating=np.where(rng.random(len(ratings)) < fraction, false_ratings, ratings.rating)
    )


def load_survey(path):
    """Return the 25 items of the bfi personality survey."""
    return pd.read_csv(path).iloc[:, 1:26].to_numpy(float)


def mask_random_values(table, fraction=0.2, seed=0):
    """Return a copy with a random `fraction` of the observed values set to NaN, and their mask."""
    mask = (np.random.default_rng(seed).random(table.shape) < fraction) & ~np.isnan(table)
    return np.where(mask, np.nan, table), mask


def simulate_ratings(scale=1):
    """Return 5 million ratings on 100,000 × 20,000, all times `scale`, with skewed counts."""
    rng = np.random.default_rng(0)
    shape = 100_000 * scale, 20_000 * scale
    count = 5_000_000 * scale

    def draw_indices(size, offset, exponent):
        weights = rng.permutation((np.arange(size) + offset * scale) ** -exponent)
        return rng.permutation(
            np.repeat(np.arange(size), rng.multinomial(count * 11 // 10, weights / weights.sum()))
        )

    cells = np.sort(draw_indices(shape[0], 100, 0.7) * shape[1] + draw_indices(shape[1], 20, 1.0))
    cells = cells[np.diff(cells, prepend=-1) > 0]
    users, items = np.divmod(cells[rng.random(len(cells)) < count / len(cells)], shape[1])
    score = 3.5 + 0.7 * rng.standard_normal(len(users), np.float32)
    for component in range(11):
        u, v = (rng.standard_normal(size, np.float32) for size in shape)
        score += 0.2 * u[users] * v[items] if component else 0.4 * (u[users] + v[items])
    positions = users.astype(np.int32), items.astype(np.int32)
    return sp.csr_array((score.round().clip(1, 5), positions), shape)


def compute_rmse(predicted, actual):
    return float(np.sqrt(np.mean((np.asarray(predicted, float) - np.asarray(actual)) ** 2)))


def load_panel(path):
    """Return the Penn World Table's log GDP, by country and year."""
    table = pd.read_csv(path, sep=";")
    return table.pivot(index="country", columns="year", values="log_gdp").to_numpy()


def mask_late_columns(panel, row_count, column_count, seed=0):
    """Hide the last columns of random rows. Return the copy, the mask and a baseline's values.

    The baseline adds the other rows' mean change to each row's last value.
    """
    is_hidden = np.isin(
        np.arange(len(panel)), np.random.default_rng(seed).permutation(len(panel))[:row_count]
    )
    mask = is_hidden[:, None] & (np.arange(panel.shape[1]) >= panel.shape[1] - column_count)
    last_values = panel[:, -column_count - 1, None]
    baseline = last_values + (panel - last_values)[~is_hidden].mean(0)
    return np.where(mask, np.nan, panel), mask, baseline[mask]
