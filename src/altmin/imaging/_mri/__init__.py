"""Magnetic resonance imaging, from k-space with gaps."""
