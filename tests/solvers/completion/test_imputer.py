import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import parametrize_with_checks

from altmin import synthetic
from altmin.estimators import LowRankImputer

TRUTH = synthetic.low_rank((260, 12), 2).to_dense() + np.arange(12)
MISSING_MASK = np.random.default_rng(0).random(TRUTH.shape) < 0.2
INCOMPLETE, COLUMN_NAMES = np.where(MISSING_MASK, np.nan, TRUTH), list("abcdefghijkl")


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@parametrize_with_checks([LowRankImputer()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_new_rows_are_filled_and_observed_values_are_preserved():
    filled = LowRankImputer().fit(INCOMPLETE[:200]).transform(INCOMPLETE[200:])
    assert_array_equal(filled[~MISSING_MASK[200:]], TRUTH[200:][~MISSING_MASK[200:]])
    assert_allclose(filled, TRUTH[200:], atol=1e-5)


def test_pandas_keeps_its_names_and_index():
    frame = pd.DataFrame(INCOMPLETE, np.arange(260)[::-1], COLUMN_NAMES)
    filled = LowRankImputer().fit_transform(frame)
    pd.testing.assert_frame_equal(filled, pd.DataFrame(TRUTH, frame.index, COLUMN_NAMES), atol=1e-5)


def test_polars_nulls_are_missing_values():
    filled = LowRankImputer().fit_transform(pl.DataFrame(INCOMPLETE, COLUMN_NAMES).fill_nan(None))
    assert filled.columns == COLUMN_NAMES
    assert_allclose(filled.to_numpy(), TRUTH, atol=1e-5)
