"""Generators of synthetic problems with a known ground truth."""

from altmin.synthetic.clips import clip, stream
from altmin.synthetic.graphs import block_model, comparisons
from altmin.synthetic.linear import labels, regression
from altmin.synthetic.matrices import completion, low_rank
from altmin.synthetic.measurements import rank_one_sensing, sensing
from altmin.synthetic.phase import magnitudes
from altmin.synthetic.signals import compressive

__all__ = [
    "block_model",
    "clip",
    "comparisons",
    "completion",
    "compressive",
    "labels",
    "low_rank",
    "magnitudes",
    "rank_one_sensing",
    "regression",
    "sensing",
    "stream",
]
