"""Benchmarks of altmin.backends."""
