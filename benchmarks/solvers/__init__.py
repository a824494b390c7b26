"""Benchmarks of altmin.solvers."""
