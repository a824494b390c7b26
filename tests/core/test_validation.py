from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from altmin import InputError, LowRank
from altmin.core import validation
from altmin.operators import FromFunctions
from altmin.operators.checks import validate_operator

START = LowRank(np.ones((3, 1)), np.ones((2, 1)))


def test_a_numeric_array_is_not_copied():
    array = np.ones((2, 2), np.float32)
    assert validation.convert_array(array, "A") is array
    assert validation.convert_table(array, "X") is array
    assert validation.validate_array(array, "images") is array


@pytest.mark.parametrize(
    "table",
    [
        [[1, None], [3, 4]],
        [["1", "nan"], ["3", "4"]],
        np.ma.array([[1, 2], [3, 4]], mask=[[0, 1], [0, 0]]),
        pd.DataFrame({"a": [1, 3], "b": [pd.NA, 4]}),
    ],
)
def test_every_marker_of_a_missing_value_becomes_nan(table):
    np.testing.assert_array_equal(validation.convert_table(table, "X"), [[1, np.nan], [3, 4]])


@pytest.mark.parametrize(
    ("table", "message"),
    [([[1, 2], ["x", 4]], "X's row 1, column 0 is not a number: 'x'"), ([[1], [2, 3]], "length")],
)
def test_an_invalid_table_is_located(table, message):
    with pytest.raises(InputError, match=message):
        validation.convert_table(table, "X")


def test_parsed_numbers_are_complex_only_if_one_is():
    values = np.array([1, None, 2j], object)
    assert validation.parse_numbers(values, str, allow_complex=True).dtype == complex
    assert validation.parse_numbers(values[:2], str, allow_complex=True).dtype == float
    with pytest.raises(InputError, match="at 2 is not a number"):
        validation.parse_numbers(values, str)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "is empty"),
        (["a", "b"], "must hold numbers"),
        ([1, 2, 3], r"shape \(2,\), not \(3,\)"),
        ([1, np.inf], r"first at \(1\)"),
        (np.ma.array([1, 2], mask=[1, 0]), r"first at \(0\)"),
        ([1, 1j], "must be real"),
    ],
)
def test_an_invalid_array_is_rejected(value, message):
    with pytest.raises(InputError, match=f"start .*{message}"):
        validation.validate_image_start(value, (2,), real=True)


def test_nan_and_masked_measurements_are_missing():
    y = np.ma.array([1, np.nan, np.inf], mask=[0, 0, 1])
    assert validation.validate_measurements(y)[1].tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("y", "message"),
    [([], "no measurements"), ([np.nan], "no measurements"), ([[1, np.inf]], r"y\[0, 1\] is inf")],
)
def test_invalid_measurements_are_rejected(y, message):
    with pytest.raises(InputError, match=message):
        validation.validate_measurements(y)


def test_a_low_rank_start_may_be_a_result_or_a_dense_matrix():
    validate = validation.validate_low_rank_start
    assert validate(None, (3, 2)) is None
    assert validate(SimpleNamespace(estimate=START), (3, 2)) is START
    matrix = np.arange(6.0).reshape(3, 2)
    np.testing.assert_allclose(validate(matrix, (3, 2)).to_dense(), matrix, atol=1e-14)
    assert validate(np.ones((3, 2), int), (3, 2)).rank == 1
    assert validate(START * 0, (3, 2)) is validate(0 * matrix, (3, 2)) is None


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (np.ones(6), r"has shape \(6,\)"),
        (START.T, r"has shape \(2, 3\)"),
        (START * np.nan, "must be finite"),
        (START * 1j, "is complex"),
    ],
)
def test_an_invalid_low_rank_start_is_rejected(start, message):
    with pytest.raises(InputError, match=message):
        validation.validate_low_rank_start(start, (3, 2), float)


def test_one_signal_serves_a_batch():
    signals = validation.validate_signals([1, 2, 3, 4], "start", (3,), (2, 2))
    assert signals.tolist() == [[[1, 2], [3, 4]]] * 3


def test_a_transposed_batch_is_rejected_without_allow_reshape():
    assert validation.validate_signals(np.ones((4, 3)), "truth", (3,), (4,)).shape == (3, 4)
    with pytest.raises(InputError, match="truth has shape"):
        validation.validate_signals(np.ones((4, 3)), "truth", (3,), (4,), allow_reshape=False)


def test_only_untrusted_operators_get_the_adjoint_test():
    operator = FromFunctions(lambda x: x, lambda y: -y, (50,), (50,), float)
    assert validate_operator(operator, None, trusted_types=(FromFunctions,)) is operator
    with pytest.raises(InputError, match="adjoint is wrong"):
        validate_operator(operator, None)


def test_a_sparse_operator_must_be_finite():
    with pytest.raises(InputError, match="NaN or infinity"):
        validate_operator(sp.csr_array([[1, np.nan]]), None)
