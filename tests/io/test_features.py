import numpy as np
import pytest

from altmin import InputError
from altmin.io.options import ReadOptions
from altmin.io.tables.features import read_features

FILMS = """film,title,year,genres,studio_id,shown,kind
1,"Heat, The",1995,Action|Comedy,7,1970-01-03,film
2,Casino,,comedy,7,1970-01-05,film
3,Sabrina,1997,Drama | Action,8,1970-01-04,film
9,Nixon,1999,,8,1970-01-02,film
"""


@pytest.fixture
def load_features(write_file):
    def load_text(text, known_ids=(1, 2, 4)):
        return read_features(write_file(text), np.array(known_ids), ReadOptions())

    return load_text


def test_numbers_dates_and_categories(load_features, csv_backend):
    actual = load_features(FILMS)
    assert actual.ids.tolist() == [1, 2, 3, 9]
    assert actual.values.toarray().tolist() == [
        [1995, 0, 1, 1, 1, 0, 2],
        [1997, 1, 0, 1, 1, 0, 4],
        [1997, 0, 1, 0, 0, 1, 3],
        [1999, 0, 0, 0, 0, 1, 1],
    ]
    assert "2 of the 3 ids with entries, and of 2 more" in actual.notes[0]
    assert "'title' (free text or ids), 'kind' (constant)" in actual.notes[1]


def test_whitespace_splits_tags_but_not_names(load_features):
    tags = ["a b", "a c", "b c", "a", "b", "c"]
    lines = [
        f"{index},{tag},New {'York' if index % 2 else 'Delhi'}" for index, tag in enumerate(tags)
    ]
    assert (
        "'tags' (3 categories), 'city' (2"
        in load_features("\n".join(["id,tags,city", *lines])).notes[0]
    )


@pytest.mark.parametrize("header", ["who,job\n", ""])
def test_header_detection_in_a_text_only_table(header, load_features):
    actual = load_features(header + "ann,cook\nbo,cook\n007,spy\ncy,spy\n", ["007", "bo"])
    assert actual.ids.tolist() == ["ann", "bo", "007", "cy"]


def test_rare_text_in_a_numeric_column_is_missing_and_reported(load_features):
    actual = load_features(
        "id,age\n" + "".join(f"{index},{20 + index % 2}\n" for index in range(20)) + "20,unknown\n"
    )
    assert actual.values.toarray()[-1].tolist() == [20.5, 1]
    assert "'unknown' in line 22" in actual.notes[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,age\n1,3\n2,4\n1,5\n", "lines 2 and 4: duplicate id '1'"),
        ("id,age\n1,3\n,4\n", "line 3, column 'id': the id is missing"),
        ("id,age\n1,3\n2,inf\n", "line 3, column 'age': 'inf' is infinite"),
        ("age,id\n30,1\n40,2\n", "The first column must contain the ids"),
        ("id,title\n1,Heat\n2,Casino\n", "no column of numbers or categories"),
        ("id\n1\n2\n", "no column of numbers or categories"),
    ],
)
def test_invalid_tables_are_rejected(text, message, load_features):
    with pytest.raises(InputError, match=message):
        load_features(text)


def test_movielens_genres(data_directory):
    path = data_directory / "ratings/ml-latest-small/movies.csv"
    actual = read_features(path, np.arange(1, 9), ReadOptions())
    assert actual.values.shape == (9742, 20)
    assert actual.values[[0]].sum() == 5


def test_dates_with_the_year_last_give_their_year(load_features):
    actual = load_features("id,out\n1,01-Jan-1995\n2,03/04/1997\n")
    assert actual.values.toarray().tolist() == [[1995], [1997]]
