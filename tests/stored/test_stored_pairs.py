"""Observed pairs reach a file only from a recommender, or on request."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from typer.testing import CliRunner

import altmin
from altmin.cli import app
from tests.stored.checkpoint_cases import SPARSE_ENTRIES

RATINGS = pd.DataFrame(
    {"user": SPARSE_ENTRIES.row, "item": SPARSE_ENTRIES.col, "rating": SPARSE_ENTRIES.data}
)
PAIR_KEYS = {"seen_starts", "seen_cols"}
MODEL_KEYS = {
    *("altmin_kind", "format_version", "row_ids", "col_ids", "row_slots", "col_slots"),
    *("solved_shape", "scales", "left", "right", "left_covariance", "right_covariance"),
    *("noise", "bounds", "verdict", "reason", "col_counts"),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RATINGS.to_csv("ratings.csv", index=False)


def run_command(command):
    outcome = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output


def read_keys(path):
    with np.load(path) as archive:
        return set(archive) - {"table_id_names"}


def test_a_completion_stores_pairs_only_on_request():
    result = altmin.matrix_completion(RATINGS)
    for source in (result, result.model):
        source.save("model.npz")
        assert read_keys("model.npz") == MODEL_KEYS
        source.save("model.npz", store_pairs=True)
        assert read_keys("model.npz") == MODEL_KEYS | PAIR_KEYS


def test_a_recommender_without_pairs_names_the_keywords_that_supply_them():
    recommender = altmin.Recommender().fit(RATINGS)
    recommender.save("with_pairs.npz")
    recommender.save("without_pairs.npz", store_pairs=False)
    expected = recommender.recommend(3, n=5).items.tolist()
    assert altmin.Recommender.load("with_pairs.npz").recommend(3, n=5).items.tolist() == expected
    loaded = altmin.Recommender.load("without_pairs.npz")
    with pytest.raises(altmin.InputError, match=r"store_pairs=True.*seen="):
        loaded.recommend(3)
    assert loaded.recommend(3, n=5, seen=RATINGS).items.tolist() == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("complete ratings.csv --out model.npz", MODEL_KEYS),
        ("complete ratings.csv --out model.npz --store-pairs", MODEL_KEYS | PAIR_KEYS),
        ("recommend ratings.csv --save model.npz", MODEL_KEYS | PAIR_KEYS),
    ],
)
def test_the_keys_that_a_command_stores(command, expected):
    run_command(command)
    assert read_keys("model.npz") == expected


def test_a_completion_result_file_omits_the_holdout_entries():
    sp.save_npz("problem.npz", SPARSE_ENTRIES)
    run_command("solve matrix_completion problem.npz --out result.npz")
    assert {key for key in read_keys("result.npz") if "holdout" in key} == {"holdout_rmse"}


def test_a_communities_result_file_omits_the_edges():
    cliques = np.kron(np.eye(2), np.ones((12, 12))) - np.eye(24)
    cliques[0, -1] = cliques[-1, 0] = 1
    sp.save_npz("problem.npz", sp.csr_array(cliques))
    run_command("solve communities problem.npz --out result.npz")
    keys = read_keys("result.npz")
    assert "confidence" in keys
    assert not any(key.startswith("adjacency") for key in keys)
