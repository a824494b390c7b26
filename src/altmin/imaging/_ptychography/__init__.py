"""Fourier ptychography."""
