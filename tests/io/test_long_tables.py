import csv
import gzip
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from altmin import InputError
from altmin.io.options import ReadOptions
from altmin.io.tables import database, table
from altmin.io.tables.files import read_pairs

pytestmark = pytest.mark.usefixtures("csv_backend")

HEADER, BODY = "user,item,rating\n", "1,10,4\n1,20,3.5\n2,10,1\n2,30,5\n3,20,2.5\n"
CLEAN = HEADER + BODY
EXPECTED = {(1, 10): 4, (1, 20): 3.5, (2, 10): 1, (2, 30): 5, (3, 20): 2.5}
DIALECTS = {
    "clean": CLEAN,
    "headerless": BODY,
    "other names": "who,what,how much\n" + BODY,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "BOM without a header": "\ufeff" + BODY,
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": BODY.replace(",", "  "),
    "MovieLens": BODY.replace("\n", ",978300760\n").replace(",", "::"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "headerless decimal commas": BODY.replace(",", ";").replace(".", ","),
    "title": "Ratings, as of May\n\n" + CLEAN,
    "padded title": "Ratings,,\n,,\n" + CLEAN,
    "comments": "# Exported: today\n# By: me\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("2,10", "\n,,\n  \n2,10") + ",,\n\n",
    "units": HEADER + ",,stars\n" + BODY,
    "total": CLEAN + "Total,,16\n",
    "note": CLEAN + "Source: a survey\n",
    "padding": CLEAN.replace(",", ", "),
    "quotes": "".join(f'"{line}"\n'.replace(",", '","') for line in CLEAN.split()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "reversed": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.split()),
    "pandas index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.split())),
    "ids as floats": CLEAN.replace("0,", "0.0,"),
    "a row without a value": CLEAN + "3,10,NA\n",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_entries(dialect, write_file, read_entries):
    assert read_entries(write_file(DIALECTS[dialect])) == EXPECTED


@pytest.mark.parametrize("name", ["r.CSV.GZ", "it's [1] *.csv.gz"])
def test_gzip_files_with_special_characters_in_their_names(name, write_file, read_entries):
    assert read_entries(write_file(gzip.compress(CLEAN.encode()), name)) == EXPECTED


def test_ids_stay_text(write_file, read_entries):
    path = write_file(HEADER + "007,NA,1\n7,x'); DROP TABLE cells; --,2\n7,=1+1,3\n")
    assert set(read_entries(path)) == {
        ("007", "NA"),
        ("7", "x'); DROP TABLE cells; --"),
        ("7", "=1+1"),
    }


def test_columns_by_name_or_number(write_file, read_entries):
    path = write_file("day,Site Name,wind,temp\n1,a,3,20.5\n2,a,4,21\n")
    assert read_entries(path, columns=("site_name", "1", "TEMP")) == {("a", 1): 20.5, ("a", 2): 21}
    with pytest.raises(InputError, match=r"no single column 'rain'.*'wind'"):
        read_entries(path, columns=("day", "wind", "rain"))


def test_a_decimal_comma_after_the_sampled_rows(write_file, read_entries):
    integer_rows = "".join(f"{index};1;3\n" for index in range(300))
    actual = read_entries(write_file("user;item;rating\n" + integer_rows + "0;2;1.234\n1;2;2,5\n"))
    assert (actual[0, 2], actual[1, 2]) == (1234, 2.5)


def test_an_ambiguous_comma_requires_the_decimal_option(write_file, read_entries):
    path = write_file("user;item;rating\n1;1;7\n1;2;1,234\n")
    with pytest.raises(InputError, match=r"line 3, column 'rating'.*'1,234'.*--decimal"):
        read_entries(path)
    assert read_entries(path, decimal=",")[1, 2] == 1.234
    assert read_entries(path, decimal=".")[1, 2] == 1234


def test_missing_value_codes(write_file, read_entries):
    path = write_file(CLEAN + "3,10,-999.0\n3,30,refused\n")
    assert read_entries(path, missing=("-999", "refused")) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\n3,30,good\n", "line 8, column 'rating': 'good' is not a number"),
        (CLEAN + "3,30,1_0\n", "line 7, column 'rating': '1_0' is not a number"),
        (CLEAN + "3,30,-inf\n", "line 7, column 'rating': '-inf' is infinite"),
        (CLEAN + "3,30,1e999\n", "line 7, column 'rating': '1e999' is infinite"),
        (CLEAN + "1,20,2\n", r"lines 3 and 7: duplicate pair \('1', '20'\)"),
        (CLEAN + ",20,2\n", "line 7, column 'user': the id is missing"),
        (CLEAN + "3,30,4,5\n", "line 7: there are 4 cells"),
        (HEADER + '1,"10,4\n2,10,3\n', "line 2: a quote is not closed"),
        (HEADER + "x" * 2000 + ",1,1\n", "longer than 1000"),
        (HEADER + "1,1,\n", "column 'rating' is empty"),
        (HEADER, "empty below its column names"),
        ("", "is empty"),
        ("\n\n", "is empty"),
        ((HEADER + "é,1,1\n").encode("cp1252"), "--encoding"),
    ],
)
def test_errors_name_the_file_location_and_cause(content, message, write_file, read_entries):
    with pytest.raises(InputError, match=rf"table\.csv.*{message}"):
        read_entries(write_file(content))


def test_other_encodings(write_file, read_entries):
    assert read_entries(write_file(CLEAN.encode("utf-16")), encoding="utf-16") == EXPECTED


def test_a_truncated_gzip_file_is_rejected(write_file, read_entries):
    rows = HEADER + "".join(f"{index},{index % 7},1\n" for index in range(40_000))
    with pytest.raises(InputError, match="truncated"):
        read_entries(write_file(gzip.compress(rows.encode())[:-2000], "r.csv.gz"))


def test_the_size_limit(write_file, read_entries, monkeypatch):
    for module in (table, database):
        monkeypatch.setattr(module, "MAX_CELLS", 9)
    monkeypatch.setattr(table, "CHUNK_CELLS", 3)
    with pytest.raises(InputError, match="limit of 9 cells"):
        read_entries(write_file(CLEAN))


def test_pairs_keep_their_order_and_text(write_file):
    path = write_file("day,site\n007,b\n7.0,a\n007,b\n")
    rows, cols, _ = read_pairs(path, ReadOptions(id_names=("site", "day")))
    assert (rows.name, rows.get_labels().tolist()) == ("site", ["b", "a", "b"])
    assert cols.get_labels().tolist() == ["007", "7.0", "007"]
    assert cols.locate_in(np.array([6, 7])).tolist() == [-1, 1, -1]


ids = st.text("ab07 ,;\"'\né=", min_size=1, max_size=4).map(lambda text: f"k{text}.")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    expected=st.dictionaries(st.tuples(ids, ids), st.floats(-1e30, 1e30), min_size=1, max_size=8),
    separator=st.sampled_from(",;\t"),
)
def test_csv_module_output_round_trips(expected, separator, write_file, read_entries):
    stream = io.StringIO()
    rows = [("user", "item", "rating"), *((*pair, value) for pair, value in expected.items())]
    csv.writer(stream, delimiter=separator).writerows(rows)
    assert read_entries(write_file(stream.getvalue())) == expected


def test_pairs_match_ids_after_unicode_normalization(write_file):
    _, cols, _ = read_pairs(
        write_file("user,item\n1,Ame\u0301lie\n1,Big\xa0Fish\n1,Up\n"), ReadOptions()
    )
    assert cols.locate_in(np.array(["Am\xe9lie", "Big Fish"])).tolist() == [0, 1, -1]
