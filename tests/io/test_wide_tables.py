import gzip

import numpy as np
import pytest

from altmin import InputError
from altmin.io.options import ReadOptions
from altmin.io.tables.files import read_incomplete_table

pytestmark = pytest.mark.usefixtures("csv_backend")


def read_modelled_columns(path, **options):
    incomplete = read_incomplete_table(path, ReadOptions(**options))
    return incomplete.get_column_labels().tolist()


def fill_table(path, **options):
    incomplete = read_incomplete_table(path, ReadOptions(**options))
    rows, cols = np.nonzero(np.isnan(incomplete.values))
    target = path.with_name("filled" + path.suffix)
    incomplete.write_filled(rows, cols, np.full(len(rows), 9.5), target)
    return target.read_bytes()


@pytest.mark.parametrize(
    "header", ["id,1,3,8", "name,1999,2004,2020", "gene,a,b,c", ",x,y,z", ",0,1,2"]
)
def test_the_header_and_the_labels_become_ids(header, write_file, read_entries):
    actual = read_entries(write_file(f"{header}\nq,1.5,,3\np,,2,4\nr,7,8,\n"))
    first, second, third = (int(n) if n.isdigit() else n for n in header.split(",")[1:])
    assert actual == {
        ("q", first): 1.5,
        ("q", third): 3,
        ("p", second): 2,
        ("p", third): 4,
        ("r", first): 7,
        ("r", second): 8,
    }


@pytest.mark.parametrize("first_row", ["1.5,2.5,4,5,9", ",2,4,5,9", ",,,,9", ",,,,"])
def test_a_headerless_matrix_keeps_its_row_indices(first_row, write_file, read_entries):
    actual = read_entries(write_file(f"{first_row}\n5,,1,2,2\n,,,,\n\n3,4,,1,1\n,,,,\n"))
    assert (actual[1, 0], actual[3, 1], max(actual)) == (5, 4, (3, 4))


def test_an_integer_table_without_ids_is_detected_as_wide(write_file, read_entries):
    answers = np.random.default_rng(0).integers(1, 6, (60, 5))
    text = "a,b,c,d,e\n" + "".join(",".join(map(str, row)) + "\n" for row in answers)
    assert len(read_entries(write_file(text))) == 300


def test_ids_and_text_are_not_modelled(write_file):
    rng = np.random.default_rng(0)
    serial = rng.permutation(30) + 500
    rows = [
        f"{61617 + 2 * index},{index % 4},{index % 3:05},{serial[index]},town {index},"
        f"2024-01-{index + 1:02},{index % 7}.5,{index % 5}"
        for index in range(30)
    ]
    path = write_file("\n".join(["person,site_id,area,ticket,town,day,NO,score", *rows]))
    assert read_modelled_columns(path) == ["NO", "score"]
    assert read_modelled_columns(path, ignore=("score",)) == ["NO"]
    assert read_modelled_columns(path, columns=("site_id", "score")) == ["site_id", "score"]


def test_a_real_survey(data_directory):
    incomplete = read_incomplete_table(data_directory / "tables/bfi.csv", ReadOptions())
    assert incomplete.values.shape == (2800, 28)
    assert np.isnan(incomplete.values).sum() == 731


@pytest.mark.parametrize(
    "template",
    [
        "id,a,b,note\n007,1.50,@,\n008,@,+2e0,NA\n009,3,4,ok\n010,1,1,fine",
        '\ufeffSurvey\r\n\r\nname,a,b\r\n"Lee, ""J""\r\nJr",@,1\r\n,,\r\nKim,2,@\r\nTotal,,\r\n',
        "name;a;b\nx;1,5;@\ny;@;2,25\n",
        "name, a, b\nx, 1, @\ny, @, 2\n",
        "a\tb\tc\n@\t1\t2\n@\t@\t@\n3\t4\t@\n",
        "1,@,3\n@,5,6\n7,8,@\n",
    ],
)
@pytest.mark.parametrize("marker", ["", "NA"])
def test_filling_changes_only_missing_cells(template, marker, write_file):
    value = "9,5" if ";" in template else "9.5"
    assert fill_table(write_file(template.replace("@", marker))).decode() == template.replace(
        "@", value
    )


def test_filling_short_rows_and_gzip(write_file):
    path = write_file(gzip.compress(b"name,a,b\nx,1\ny,2,3\n"), "t.csv.gz")
    assert gzip.decompress(fill_table(path)) == b"name,a,b\nx,1,9.5\ny,2,3\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name,a,b\nx,1,2\ny,ten,\nz,3,4\n", "line 3, column 'a': 'ten' is not a number"),
        ("name,a,b\nx,1,2\ny,3,inf\n", "line 3, column 'b': 'inf' is infinite"),
        ("name,town\nx,Oslo\ny,Rome\n", "no columns of numbers"),
        ("user,item,rating\n1,1,\n1,2,3\n", "is a long table"),
    ],
)
def test_invalid_tables_are_rejected(content, message, write_file):
    with pytest.raises(InputError, match=message):
        read_modelled_columns(write_file(content))


def test_duplicate_column_names_are_rejected_as_ids(write_file, read_entries):
    with pytest.raises(InputError, match="columns 1 and 3 have the duplicate name 'a'"):
        read_entries(write_file("a,b,a\n1.5,,2\n,3,4\n"))
