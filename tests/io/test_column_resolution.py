"""Every entry point selects the same columns of the same table."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from altmin import InputError, Recommender, communities, matrix_completion
from altmin.core.columns import EDGES, ENTRIES, EVENTS
from altmin.core.frames import collect_frame, select_columns, select_dask_columns
from altmin.io.options import ReadOptions
from altmin.io.tables.events import read_events
from altmin.io.tables.files import open_file, read_observed
from altmin.io.tables.long import resolve_table_columns
from altmin.io.tables.partitioned import read_partitioned
from altmin.sampling.validation import as_coordinate_entries

ROWS, COLUMNS = np.nonzero(np.random.default_rng(0).random((30, 12)) < 0.7)
DATA = {
    "r": ROWS,
    "c": COLUMNS + 100,
    "v": 1.0 + (ROWS % 5) * (COLUMNS % 3) / 2,
    "t": 10**9 + np.arange(len(ROWS)),
    "d": pd.to_datetime(np.arange(len(ROWS)), unit="D"),
    "n": np.arange(len(ROWS)),
}


def create_frame(specification):
    """Create a frame from words of the form `name:key`, where `key` selects from DATA."""
    pairs = (word.split(":") for word in specification.split())
    return pd.DataFrame({name: DATA[key] for name, key in pairs})


def select_from_source(frame, kind, source, directory):
    if source == "dask":
        return select_dask_columns(dd.from_pandas(frame, 3), None, kind, lambda x: x.compute())
    converters = {"pandas": pd.DataFrame, "polars": pl.LazyFrame, "arrow": pa.table}
    if source in converters:
        return select_columns(collect_frame(converters[source](frame)), None, kind)
    path = directory / f"table.{source}"
    if source == "csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    table = open_file(directory if source == "directory.parquet" else path, ReadOptions())
    return [table.names[index] for index in resolve_table_columns(table, kind, check_layout=True)]


@pytest.fixture(params=["pandas", "polars", "arrow", "dask", "csv", "parquet", "directory.parquet"])
def select_names(request, tmp_path):
    return lambda frame, kind: select_from_source(frame, kind, request.param, tmp_path)


@pytest.mark.parametrize(
    ("kind", "specification", "expected"),
    [
        (ENTRIES, "user:r item:c timestamp:t rating:v", "user item rating"),
        (ENTRIES, "row_id:n userId:r movieId:c rating:v", "userId movieId rating"),
        (ENTRIES, "User-ID:r ISBN:c Age:n avg_rating:n Book-Rating:v", "User-ID ISBN Book-Rating"),
        (ENTRIES, "item_id:c user_id:r rating:v", "user_id item_id rating"),
        (ENTRIES, "artist:c listener:r x:v", "listener artist x"),
        (ENTRIES, "u:r i:c rating:v", "u i rating"),
        (ENTRIES, "j:c i:r x:v", "i j x"),
        (ENTRIES, "product:r store:c sales:v", "product store sales"),
        (ENTRIES, "value:v a:r b:c", "a b value"),
        (ENTRIES, "user:r item:c date:d x:v", "user item x"),
        (ENTRIES, "store:r item:c customers:v", "store item customers"),
        (EVENTS, "items:c users:r", "users items"),
        (EVENTS, "user:r item:c when:t", "user item"),
        (ENTRIES, "user:r item:c order_id:n x:v", "user item x"),
        (ENTRIES, "sensor:r date:d level:v", "sensor date level"),
        (EVENTS, "user:r item:c timestamp:t", "user item"),
        (EVENTS, "time:d song:c person:r", "person song"),
        (EVENTS, "user:r item:c time:n minutes:v", "user item minutes"),
        (EVENTS, "item:c plays:v account:r", "account item plays"),
        (EDGES, "weight:v target:c source:r", "source target weight"),
        (EDGES, "a:r b:c timestamp:t", "a b"),
        (EDGES, "a:r b:c x:v", "a b x"),
    ],
)
def test_every_source_selects_the_same_columns(kind, specification, expected, select_names):
    assert select_names(create_frame(specification), kind) == expected.split()


@pytest.mark.parametrize("column", ["timestamp:t", "x:t", "x:t y:v", "time:n", "created_at:d"])
def test_a_timestamp_is_rejected_as_the_value(column, select_names):
    with pytest.raises(InputError, match="holds timestamps"):
        select_names(create_frame(f"user:r item:c {column}"), ENTRIES)


@pytest.mark.parametrize("kind", [ENTRIES, EVENTS, EDGES])
@pytest.mark.parametrize("width", [5, 12])
@pytest.mark.parametrize("content", ["binary", "real", "missing", "labelled"])
def test_a_wide_table_is_not_read_as_pairs(kind, width, content, select_names):
    values = np.random.default_rng(0).random((40, width))
    matrix = {"real": values, "missing": np.where(values < 0.3, np.nan, (5 * values).round())}
    frame = pd.DataFrame(matrix.get(content, values.round())).add_prefix("q")
    if content == "labelled":
        frame.insert(0, "person", [f"p{index}" for index in range(40)])
    with pytest.raises(InputError, match="looks like a wide table"):
        select_names(frame, kind)


def test_a_small_pivot_table_is_rejected():
    frame = create_frame("user:r item:c rating:v").pivot(index="user", columns="item").rating
    with pytest.raises(InputError, match="wide table"):
        matrix_completion(frame.iloc[:4, :3].fillna(0))


def test_explicit_columns_override_the_names():
    frame = create_frame("user:r item:c timestamp:t")
    observed = as_coordinate_entries(frame, ["item", "user", "timestamp"])
    assert observed.shape == (12, 30)
    assert observed.values.min() == 10**9


@pytest.mark.parametrize("reader", [read_observed, read_events])
def test_read_options_apply_to_a_directory(reader, tmp_path):
    frame = create_frame("item:c user:r other:n x:v").astype({"x": "float32"})
    frame.loc[::9, "x"] = -99.9
    frame.to_parquet(tmp_path, partition_cols=["item"])
    (tmp_path / "_SUCCESS").touch()
    options = ReadOptions(missing=("-99.9",), ignore=("other",))
    expected = np.sort(frame.x[frame.x > 0])
    observed = reader(tmp_path, options).observed
    assert observed.shape == (30, 12)
    np.testing.assert_array_equal(np.sort(observed.values[observed.values > 0]), expected)
    assert np.nanmin(observed.values) > 0
    partitioned = read_partitioned(tmp_path, options, is_implicit=reader is read_events)
    assert partitioned.id_names == ("user", "item")
    computed = partitioned.observed.compute()
    assert computed.row.nunique() == 30
    np.testing.assert_array_equal(np.sort(computed.value.dropna()), expected)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_recommender_methods_resolve_columns_like_fit():
    frame = create_frame("user:r item:c rating:v")
    shuffled = create_frame("timestamp:t item:c rating:v user:r")
    model = Recommender(workers=1).fit(shuffled[10:])
    assert model.items.tolist() == list(range(100, 112))
    assert model.score(shuffled[:10]) == model.score(frame[:10])
    assert set(model.recommend(0, 12, seen=shuffled).items).isdisjoint(frame.item[frame.user == 0])
    assert model.fold_in(shuffled[:5].assign(user=77)).knows(77)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_recommender_methods_reuse_the_columns_of_fit():
    frame = create_frame("x:v b:c a:r")
    model = Recommender(workers=1).fit(frame[10:], columns=frame.columns[::-1])
    assert model.score(frame[:10]) == model.score(frame[:10], columns=["a", "b", "x"])


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
def test_communities_finds_endpoint_columns_by_name():
    result = communities(create_frame("timestamp:t source:r target:c"), workers=1)
    assert result.ids.tolist() == [*range(30), *range(100, 112)]
