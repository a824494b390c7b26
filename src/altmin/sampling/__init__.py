"""Sparse observed entries and their kernels, for completion and recommending."""
