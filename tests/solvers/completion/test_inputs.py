"""Every kind of input, bad input, ids, features and the model file."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from altmin import CompletionModel, InputError, matrix_completion, synthetic
from altmin.metrics import relative_error

OBSERVED, TRUTH = synthetic.completion((40, 30), 2, oversampling=4)
LONG_COLUMNS = {"user": OBSERVED.row, "item": OBSERVED.col, "rating": OBSERVED.data}
INCOMPLETE = np.full(OBSERVED.shape, np.nan)
INCOMPLETE[OBSERVED.coords] = OBSERVED.data
INPUTS = {
    "nan": INCOMPLETE,
    "lists": INCOMPLETE.tolist(),
    "masked": np.ma.masked_array(np.nan_to_num(INCOMPLETE), np.isnan(INCOMPLETE)),
    "coo": OBSERVED,
    "csr": OBSERVED.tocsr(),
    "csc matrix": sp.csc_matrix(OBSERVED),
    "pandas": pd.DataFrame(LONG_COLUMNS),
    "polars": pl.DataFrame(LONG_COLUMNS),
    "arrow": pa.table(LONG_COLUMNS),
}


def make_text_id_frame():
    return pd.DataFrame(LONG_COLUMNS).assign(user=[f"{row:03}" for row in OBSERVED.row])


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kind_of_input_gives_the_matrix(kind):
    assert relative_error(matrix_completion(INPUTS[kind]).estimate, TRUTH) < 1e-8


def test_the_input_is_not_changed():
    matrix = OBSERVED.tocsr()
    for array in (matrix.data, matrix.indices, matrix.indptr):
        array.flags.writeable = False
    assert matrix_completion(matrix).verdict == "exact"


def test_a_stored_zero_is_an_observation():
    matrix = OBSERVED.tocsr()
    matrix.data[:5] = 0
    assert matrix_completion(matrix).row_counts.sum() == OBSERVED.nnz


def test_columns_are_named_and_text_ids_stay_text():
    frame = make_text_id_frame()[["rating", "item", "user"]]
    result = matrix_completion(frame, columns=["user", "item", "rating"])
    assert result.row_ids[7] == "007"
    prediction = result.model.predict(["007", "7"], [3, 3])
    assert prediction.known_row.tolist() == [True, False]
    assert prediction.value[0] == pytest.approx(TRUTH.at(7, 3))
    assert prediction.std[1] > 1e6 * prediction.std[0]


def test_empty_rows_and_columns_get_the_prior_and_are_flagged():
    table = INCOMPLETE + 10
    table[3], table[:, 4] = np.nan, np.nan
    result = matrix_completion(table)
    assert result.verdict == "approximate"
    assert 3 in result.weak_rows
    assert 4 in result.weak_cols
    assert_allclose(result.estimate.at(3, np.arange(30)), 10, atol=1.5)


def make_modified_frame(column, value):
    frame = make_text_id_frame().astype({"rating": object})
    frame.loc[frame.index[frame.user == "007"][0], column] = value
    return frame


@pytest.mark.parametrize(
    ("observed", "rank", "message"),
    [
        (
            pd.concat([make_text_id_frame(), make_text_id_frame()[:1]]),
            None,
            r"Duplicate pair: row '0\d\d'",
        ),
        (make_modified_frame("rating", np.inf), None, "row '007', column .* is infinite"),
        (
            make_modified_frame("rating", "good"),
            None,
            "row '007', column .* is not a number: 'good'",
        ),
        (make_modified_frame("user", None), None, "'user' has no id in line"),
        (make_text_id_frame()[:0], None, "empty"),
        (np.full((3, 3), np.nan), None, "empty"),
        (np.ones(5), None, "two axes"),
        (sp.coo_array((10**10, 5)), None, "past the limit"),
        (INCOMPLETE, 31, "rank=31 is too high"),
    ],
)
def test_invalid_input_raises_a_specific_error(observed, rank, message):
    with pytest.raises(InputError, match=message):
        matrix_completion(observed, rank)


def test_a_rank_too_high_for_the_entries_is_reported():
    with pytest.warns(UserWarning, match="Rank 15 is too high"):
        matrix_completion(INCOMPLETE, 15, method="altmin", max_iter=20)


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_features_predict_rows_and_columns_with_no_entries(convert):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(200, 8)), rng.normal(size=(150, 6))
    truth = left @ synthetic.low_rank((8, 6), 2).to_dense() @ right.T
    table = np.where(rng.random(truth.shape) < 0.1, truth, np.nan)
    table[:20], table[:, :15] = np.nan, np.nan
    result = matrix_completion(table, row_features=convert(left), col_features=convert(right))
    assert relative_error(result.estimate.to_dense()[:20, :15], truth[:20, :15]) < 0.01


def test_new_rows_are_folded_in_without_a_refit():
    folded = matrix_completion(INCOMPLETE[:35]).model.fold_in(INCOMPLETE[35:])
    assert relative_error(folded.to_dense(), TRUTH.to_dense()[35:]) < 1e-6


def test_a_saved_model_predicts_the_same(tmp_path):
    result = matrix_completion(make_text_id_frame())
    result.save(tmp_path / "model.npz")
    loaded, pairs = CompletionModel.load(tmp_path / "model.npz"), (["007", "new"], [3, 99])
    assert (loaded.verdict, loaded.reason) == (result.verdict, result.reason)
    assert_array_equal(loaded.predict(*pairs), result.model.predict(*pairs))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 99}, "newer"), ({"noise": np.ones(2)}, "damaged")],
)
def test_a_newer_or_damaged_model_is_rejected(tmp_path, change, message):
    matrix_completion(INCOMPLETE).save(path := tmp_path / "model.npz")
    np.savez(path, **dict(np.load(path)) | change)
    with pytest.raises(InputError, match=message):
        CompletionModel.load(path)
