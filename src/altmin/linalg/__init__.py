"""Iterative linear algebra that several solvers share: one implementation of each method."""
