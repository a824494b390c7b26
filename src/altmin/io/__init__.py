"""File input, and atomic file output."""
