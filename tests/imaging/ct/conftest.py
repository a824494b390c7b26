import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from altmin.synthetic.scans import phantom


@pytest.fixture(scope="session")
def textured_phantom():
    """A head with soft edges and some texture, 48 × 48."""
    head = np.pad(phantom((42, 42)), 3)
    texture = gaussian_filter(np.random.default_rng(0).normal(size=head.shape), 2)
    return gaussian_filter(np.abs(head) * (1 + 2 * texture), 0.8, truncate=2)
