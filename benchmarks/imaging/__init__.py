"""Benchmarks of altmin.imaging."""
