"""Rating prediction and item recommendation, indexed by user and item ids."""

from altmin.recommend.recommender import Recommender

__all__ = ["Recommender"]
