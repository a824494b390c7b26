import pytest

from altmin.io.options import ReadOptions
from altmin.io.tables import text
from altmin.io.tables.files import read_observed


@pytest.fixture(params=["csv module", "duckdb"])
def csv_backend(request, monkeypatch):
    """Run the test twice: with the csv module, and with DuckDB regardless of file size."""
    if request.param == "duckdb":
        monkeypatch.setattr(text, "MIN_DATABASE_BYTES", 0)


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def read_entries():
    """Return a function that reads a file into a dictionary from id pairs to values."""

    def read_as_dict(path, **options):
        observed = read_observed(path, ReadOptions(**options)).observed
        rows = observed.rows if observed.row_ids is None else observed.row_ids[observed.rows]
        cols = observed.cols if observed.col_ids is None else observed.col_ids[observed.cols]
        pairs = zip(rows.tolist(), cols.tolist(), strict=True)
        return dict(zip(pairs, observed.values.tolist(), strict=True))

    return read_as_dict
