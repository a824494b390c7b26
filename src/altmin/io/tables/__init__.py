"""Tables: delimited text, Parquet and Excel workbooks."""
