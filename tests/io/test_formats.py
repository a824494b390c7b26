import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.sparse as sp
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font

from altmin import InputError
from altmin.io.options import ReadOptions
from altmin.io.tables.files import read_incomplete_table, read_observed
from altmin.io.tables.output import write_table

LONG = pd.DataFrame({"user": ["007", "7", "7"], "item": [1, 1, 2], "rating": [4.5, 0.0, 3.0]})
EXPECTED = {("007", 1): 4.5, ("7", 1): 0, ("7", 2): 3}
MATRIX_MARKET = (
    "%%MatrixMarket matrix coordinate real general\n% a comment\n3 4 2\n1 1 0\n3 2 2.5\n"
)


def fill_table(source, target, value=9.5):
    incomplete = read_incomplete_table(source, ReadOptions())
    rows, cols = np.nonzero(np.isnan(incomplete.values))
    return incomplete.write_filled(rows, cols, np.full(len(rows), value), target)


def test_long_parquet_and_xlsx(tmp_path, read_entries):
    LONG.to_parquet(tmp_path / "t.parquet")
    LONG.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1, index=False)
    assert read_entries(tmp_path / "t.parquet") == read_entries(tmp_path / "t.xlsx") == EXPECTED


def test_errors_locate_cells_in_parquet_and_xlsx(tmp_path, read_entries):
    LONG.assign(rating=[1, np.inf, 2]).to_parquet(tmp_path / "t.parquet")
    LONG.assign(rating=[1, 2, "good"]).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(InputError, match="row 2, column 'rating': 'inf' is infinite"):
        read_entries(tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r"sheet 'Sheet1', cell C4.*'good' is not a number"):
        read_entries(tmp_path / "t.xlsx")


def test_filled_parquet_keeps_its_types_and_index(tmp_path):
    frame = pd.DataFrame(
        {
            'a "b"': np.float32([1.5, np.nan, 2]),
            "count": pd.array([None, 2, 3], "Int64"),
            "whole": [5, 1, 2**60 + 1],
            "kind": pd.Categorical(["x", None, "y"]),
            "when": pd.to_datetime(["2024-01-01", None, "2024-01-03"]),
            "flag": [True, False, True],
        },
        index=pd.Index(["p", "q", "r"], name="who"),
    )
    frame.to_parquet(tmp_path / "t.parquet")
    assert fill_table(tmp_path / "t.parquet", tmp_path / "f.parquet") == 2
    expected = frame.assign(**{'a "b"': np.float32([1.5, 9.5, 2]), "count": [9.5, 2, 3]})
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "f.parquet"), expected)
    fill_table(tmp_path / "t.parquet", tmp_path / "f.parquet", 4.0)
    assert pd.read_parquet(tmp_path / "f.parquet").dtypes.equals(frame.dtypes)


def test_a_filled_workbook_keeps_its_formats_formulas_and_other_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Data")
    for row in [["Survey"], [], ["name", "a", "b"], ["007", None, 2], ["y", 3], ["z", "NA", "=B5"]]:
        sheet.append(row)
    sheet["A5"], sheet["B4"].font, sheet["B4"].number_format = "=1+1", Font(bold=True), "0.00"
    sheet["A5"].data_type = "s"
    chart = BarChart()
    chart.add_data(Reference(sheet, 2, 4, 3, 6))
    sheet.add_chart(chart)
    workbook.save(tmp_path / "t.xlsx")
    assert fill_table(tmp_path / "t.xlsx", tmp_path / "f.xlsx") == 3
    after = openpyxl.load_workbook(tmp_path / "f.xlsx")
    sheet = after["Data"]
    assert list(sheet.values)[3:] == [("007", 9.5, 2), ("=1+1", 3, 9.5), ("z", 9.5, "=B5")]
    assert (sheet["A5"].data_type, sheet["B4"].font.b, sheet["B4"].number_format) == (
        "s",
        1,
        "0.00",
    )
    assert (after.worksheets[0]["A1"].value, len(sheet._charts)) == ("Read me first", 1)


def test_matrix_market_ids_count_from_one(write_file, read_entries):
    compressed = write_file(gzip.compress(MATRIX_MARKET.encode()), "m.mtx.gz")
    assert (
        read_entries(write_file(MATRIX_MARKET, "m.mtx"))
        == read_entries(compressed)
        == {(1, 1): 0, (3, 2): 2.5}
    )
    symmetric = MATRIX_MARKET.replace("general", "symmetric").replace("3 4 2", "3 3 2")
    assert read_entries(write_file(symmetric, "m.mtx"))[2, 3] == 2.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3 2 2.5", "1 1 2.5", r"line 4 \(1, 1\) and line 5 \(1, 1\) are duplicates"),
        ("2.5", "inf", r"line 5 \(3, 2\): the value is infinite"),
        ("2.5", "good", "line 5: 'good' is not a number"),
        ("2.5", "2,5", "line 5.*'2,5'"),
        ("3 4 2", "3000000000 4 2", "exceeds the limit"),
        ("3 4 2", "3 4 2000000000", "more than it can hold"),
        ("real", "integer", "line 5: '2.5'"),
        ("real", "pattern", "no values"),
    ],
)
def test_invalid_matrix_market_is_rejected(old, new, message, write_file, read_entries):
    with pytest.raises(InputError, match=message):
        read_entries(write_file(MATRIX_MARKET.replace(old, new), "m.mtx"))


def test_filling_preserves_dtype_and_other_npz_members(tmp_path):
    matrix = np.float32([[1, np.nan], [3, 4]])
    np.save(tmp_path / "m.npy", matrix)
    np.savez(tmp_path / "m.npz", table=matrix, labels=["a", "b"])
    observed = read_observed(tmp_path / "m.npy", ReadOptions()).observed
    np.testing.assert_array_equal(observed, matrix, strict=True)
    fill_table(tmp_path / "m.npz", tmp_path / "f.npz")
    with np.load(tmp_path / "f.npz") as after:
        np.testing.assert_array_equal(after["table"], np.float32([[1, 9.5], [3, 4]]), strict=True)
        assert after["labels"].tolist() == ["a", "b"]


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
def test_a_stored_zero_in_a_sparse_file_is_an_entry(sparse_format, tmp_path, read_entries):
    sp.save_npz(
        tmp_path / "m.npz", sp.coo_array(([0, 2], ([0, 2], [1, 0]))).asformat(sparse_format)
    )
    assert read_entries(tmp_path / "m.npz") == {(0, 1): 0, (2, 0): 2}


def test_pickles_and_ambiguous_archives_are_rejected(tmp_path, read_entries):
    np.save(tmp_path / "m.npy", np.array([[{}]]))
    np.savez(tmp_path / "m.npz", a=np.eye(2), b=np.eye(3))
    with pytest.raises(InputError, match="pickled"):
        read_entries(tmp_path / "m.npy")
    with pytest.raises(InputError, match="Select one with --sheet"):
        read_entries(tmp_path / "m.npz")
    assert read_observed(tmp_path / "m.npz", ReadOptions(sheet="b")).observed.shape == (3, 3)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "mtx", "npy", "npz", "csv.gz", "xls"])
def test_content_that_mismatches_the_suffix_is_rejected(suffix, write_file, read_entries):
    with pytest.raises(InputError, match=f"t.{suffix}"):
        read_entries(write_file("user,item,rating\n1,1,1\n", f"t.{suffix}"))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "parquet", "xlsx"])
def test_written_tables_read_back_with_their_text_intact(suffix, tmp_path, read_entries):
    users, items = np.array(["=1+1", "007"], object), np.array(['a,"b"', "NA"], object)
    path = tmp_path / f"it's.{suffix}"
    write_table([("user", users), ("item", items), ('ra"ting', np.array([0.1, 2]))], path)
    assert read_entries(path) == {("=1+1", 'a,"b"'): 0.1, ("007", "NA"): 2}


def test_a_workbook_with_decimal_commas_typed_as_text(tmp_path, read_entries):
    frame = pd.DataFrame({"user": [1, 1, 2], "item": [1, 2, 1], "rating": ["2,5", 1.125, "3,0"]})
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    assert read_entries(tmp_path / "t.xlsx") == {(1, 1): 2.5, (1, 2): 1.125, (2, 1): 3}
