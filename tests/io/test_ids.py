"""Ids are data, whatever they resemble: missing values, footers or spreadsheet formulas."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from altmin import InputError, matrix_completion, ranking
from altmin.io.options import ReadOptions
from altmin.io.tables.comparisons import read_comparisons
from altmin.io.tables.files import read_incomplete_table, read_pairs
from altmin.io.tables.formulas import escape_cell, unescape_cell
from altmin.io.tables.output import print_table, write_table
from altmin.io.tables.relations import read_edges

SPECIAL_IDS = ["NA", "null", "None", "-", "nan", "Total", "sum", "Mean", "a\0b"]
TEXTS = st.text(st.sampled_from("=+-@\t\r\n'\" ,;#1.e\ufeff\0") | st.characters(codec="utf-8"))


@pytest.mark.usefixtures("csv_backend")
@pytest.mark.parametrize("header", ["", "user,item,rating\n", "who,what,x\n"])
@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize("special_id", SPECIAL_IDS)
def test_a_long_table_keeps_special_ids(header, index, special_id, write_file, read_entries):
    users = ["ann", "bob", "cy"]
    users.insert(index, special_id)
    expected = {(user, item): 1.5 + len(item) for user in users for item in ("x", "yy", "zzz")}
    body = "".join(f"{user},{item},{value}\n" for (user, item), value in expected.items())
    assert read_entries(write_file(header + body)) == expected


@pytest.mark.parametrize("special_id", SPECIAL_IDS)
def test_relations_keep_special_ids_in_the_first_and_last_row(special_id, write_file):
    body = f"{special_id},a\na,b\nb,c\n{special_id},c\n"
    edges, _ = read_edges(write_file("source,target\n" + body), ReadOptions())
    assert len(edges.rows) == 4
    results = read_comparisons(write_file("winner,loser\n" + body), ReadOptions(), {}, None)
    assert results.columns["winners"].tolist() == [special_id, "a", "b", special_id]


@pytest.mark.parametrize(
    ("last_rows", "row_count"),
    [
        ("Total,7,2,5", 4),
        ("Mean,7,2,5", 4),
        ("Total,9,13,7", 3),
        ("Total,9,13,7\nMean,3,4.3,3.5", 3),
        ("Total,,,", 3),
    ],
)
def test_a_wide_footer_is_dropped_only_if_it_aggregates(last_rows, row_count, write_file):
    path = write_file(f"name,a,b,c\nShell,1,2,3\nBP,5,3,\nEni,3,8,4\n{last_rows}\n")
    assert len(read_incomplete_table(path, ReadOptions()).values) == row_count


@pytest.mark.usefixtures("csv_backend")
def test_a_trailing_nul_is_rejected_with_its_line(write_file, read_entries):
    with pytest.raises(InputError, match=r"line 3, column 'user'.*NUL"):
        read_entries(write_file("user,item,rating\na,x,1\na\0,y,2\n"))


def test_a_trailing_nul_is_rejected_in_frames_and_lists():
    with pytest.raises(InputError, match="NUL"):
        matrix_completion(pd.DataFrame({"user": ["a", "a\0"], "item": [1, 2], "rating": 1.0}))
    with pytest.raises(InputError, match="NUL"):
        ranking(["a", "a\0"], ["b", "b"])


@given(TEXTS)
@example("'=1")
@example("'-5")
@example("-5 ")
def test_escaping_is_reversible(text):
    escaped = escape_cell(text)
    # Like every cell, one that needs no escaping is read without trailing whitespace.
    assert unescape_cell(escaped) == (text.rstrip() if escaped == text else text)
    if escaped.lstrip().startswith(("=", "+", "-", "@")):
        assert float(escaped) <= 0


@pytest.mark.usefixtures("csv_backend")
@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@settings(
    max_examples=25, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    texts=st.lists(
        TEXTS.map(str.rstrip).filter(lambda text: text.strip("\0") == text != ""),
        min_size=1,
        max_size=6,
    )
)
@example(
    texts=["=1+1", "+1", "-a", "@a", "\t=1", "\r=1", "'=1", "''", "-5", " a", "a\n\ufeffb", "#"]
)
def test_written_ids_and_headers_are_read_back(suffix, texts, tmp_path):
    ids = np.array(texts, object)
    path = tmp_path / f"table.{suffix}"
    write_table([("=user", ids), ("@item", ids[::-1]), ("x", np.ones(len(ids)))], path)
    rows, columns, _ = read_pairs(path, ReadOptions())
    assert (rows.name, rows.get_labels().tolist()) == ("=user", texts)
    assert (columns.name, columns.get_labels().tolist()) == ("@item", texts[::-1])


def test_standard_output_escapes_formulas_and_keeps_negative_numbers():
    stream = io.BytesIO()
    print_table([("=a", np.array(["=1+1", "-5"], object)), ("b", np.array([-1.5, 2]))], stream)
    rows = list(csv.reader(stream.getvalue().decode().splitlines()))
    assert rows == [["'=a", "b"], ["'=1+1", "-1.5"], ["-5", "2.0"]]


@settings(
    max_examples=50, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(text=TEXTS, line_end=st.sampled_from(["\n", "\r\n"]))
def test_filling_a_csv_file_preserves_all_other_bytes(text, line_end, write_file):
    note = '"' + text.replace('"', '""') + '"'
    lines = ["name,note,a,b", f"x,{note},1.50,{{}}", f"'=y,{note},{{}},+2e0", "Total,z,007,4"]
    parts = [line.rpartition("{}") for line in lines]
    source = write_file("".join(left + right + line_end for left, _, right in parts))
    incomplete = read_incomplete_table(source, ReadOptions(columns=("a", "b"), separator=","))
    incomplete.write_filled(*np.nonzero(np.isnan(incomplete.values)), np.full(2, 9.5), source)
    expected = "".join(
        left + (placeholder and "9.5") + right + line_end for left, placeholder, right in parts
    )
    assert source.read_bytes() == expected.encode()
