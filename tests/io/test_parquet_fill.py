"""Filling a Parquet file changes only its missing values."""

import uuid
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from altmin import InputError
from altmin.io.options import ReadOptions
from altmin.io.tables.files import read_incomplete_table

UNFILLED_COLUMNS = [
    ("key", pa.array([Decimal("1234567890123456789012.25")] * 3, pa.decimal256(50, 2))),
    ("name", pa.array(["a", None, "=1"], pa.large_string())),
    ("Name", pa.array(["b", "c", "b"]).dictionary_encode()),
    ("Name", pa.array([b"\xff", b"", None])),
    ("", pa.array([1, None, 2**64 - 1], pa.uint64())),
    ("a.b", pa.array([1, 2, None], pa.timestamp("ns", "Asia/Tokyo"))),
    ("span", pa.array([1, 2, 3], pa.duration("ns"))),
    ("clock", pa.array([1, 2, 3], pa.time32("ms"))),
    ("half", pa.array(np.float16([1.5, np.nan, -0.0]))),
    ("nested", pa.array([{"x": [1, None]}, None, {"x": []}])),
    ("vector", pa.array([[1, 2]] * 3, pa.list_(pa.float32(), 2))),
    ("map", pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8()))),
    ("token", pa.array([uuid.UUID(int=1).bytes] * 3, pa.uuid())),
    ("nothing", pa.nulls(3)),
]


def fill_column(path, value):
    """Fill column "x" with `value`, and return the path of the copy."""
    incomplete = read_incomplete_table(path, ReadOptions(columns=("x",)))
    rows, columns = np.nonzero(np.isnan(incomplete.values))
    target = path.with_name("filled.parquet")
    incomplete.write_filled(rows, columns, np.full(len(rows), value), target)
    return target


@pytest.mark.parametrize("compliant", [True, False])
def test_unfilled_columns_and_metadata_are_identical(compliant, tmp_path):
    columns = [("x", pa.array([1, None, 3])), *UNFILLED_COLUMNS]
    fields = [
        pa.field(name, array.type, nullable=name != "key", metadata={"unit": name})
        for name, array in columns
    ]
    table = pa.table([array for _, array in columns], pa.schema(fields, {"origin": b"\xff"}))
    path = tmp_path / "table.parquet"
    options = {"compression": "zstd", "use_compliant_nested_type": compliant}
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        writer.write_table(table, row_group_size=2)
        writer.add_key_value_metadata({"footer": "kept"})
    with pq.ParquetFile(path) as source, pq.ParquetFile(fill_column(path, 2.5)) as target:
        expected, actual = source.read().remove_column(0), target.read().remove_column(0)
        assert actual.schema.equals(expected.schema, check_metadata=True)
        assert actual.to_string(preview_cols=99) == expected.to_string(preview_cols=99)
        assert actual.drop_columns("half").equals(expected.drop_columns("half"))
        assert target.read(["x"])["x"].to_pylist() == [1, 2.5, 3]
        assert target.schema_arrow.field("x").metadata == {b"unit": b"x"}
        assert target.metadata.metadata[b"footer"] == b"kept"
        assert target.metadata.row_group(0).column(1).compression == "ZSTD"


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([2**60 + 1, None]), 3),
        (pa.array([Decimal("1234567890123456789.01"), None]), Decimal("2.75")),
        (pa.array(["1.50", "NA"]), "2.75"),
        (pa.array([0.1, None], pa.float32()), 2.75),
    ],
)
def test_observed_values_of_a_filled_column_are_identical(column, expected, tmp_path):
    pq.write_table(pa.table({"x": column}), path := tmp_path / "table.parquet")
    actual = pq.read_table(fill_column(path, 2.75))["x"]
    assert actual.type == column.type
    assert actual.to_pylist() == [column[0].as_py(), expected]


@pytest.mark.parametrize(("unit", "value"), [("ns", 123), ("us", 253_402_214_400 * 10**6)])
def test_int96_timestamps_keep_their_precision_and_range(unit, value, tmp_path):
    table = pa.table({"x": [1.0, None], "until": pa.array([value, None], pa.timestamp(unit))})
    path = tmp_path / "table.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    actual = pq.read_table(fill_column(path, 2.0), coerce_int96_timestamp_unit=unit)
    assert actual["until"].equals(table["until"])


def test_a_type_that_cannot_be_written_is_rejected(tmp_path):
    query = "select if(i = 1, null, i / 2) x, interval 3 day as span from range(3) t(i)"
    duckdb.sql(query).to_parquet(str(path := tmp_path / "table.parquet"))
    with pytest.raises(InputError, match=r"'span' .* type Interval"):
        fill_column(path, 0.5)
    assert list(tmp_path.iterdir()) == [path]
