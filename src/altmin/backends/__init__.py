"""Where work runs: threads, Dask clusters, devices and compiled SIMD code."""
