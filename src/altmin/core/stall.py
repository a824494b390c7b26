"""Detect that a loss has stopped decreasing."""

import math
from dataclasses import dataclass

import numpy as np

from altmin.core.arrays import Array


def is_improvement(loss: float, reference: float, ratio: float) -> bool:
    """Return whether ``loss < ratio * reference``. A negative loss needs the same margin."""
    return loss + (1 / ratio - 1) * abs(loss) < reference


@dataclass(slots=True)
class StallCounter:
    """Count the consecutive iterations in which a loss is not below ``ratio * reference``.

    Parameters
    ----------
    ratio
        A number in (0, 1]: 0.99 requires a decrease of 1%.
    reference
        The loss at the last improvement. Small decreases therefore add up to an improvement.
    count
        The number of iterations since the last improvement.
    tracks_minimum
        Whether every new minimum lowers `reference`, so that small decreases do not add up.
    """

    ratio: float
    reference: float = math.inf
    count: int = 0
    tracks_minimum: bool = False

    def update(self, loss: float, *, force_reset: bool = False) -> None:
        """Record one iteration. With `force_reset`, it is an improvement whatever its `loss`."""
        if force_reset or is_improvement(loss, self.reference, self.ratio):
            self.reference = loss
            self.count = 0
            return
        self.count += 1
        if self.tracks_minimum:
            self.reference = min(loss, self.reference)


class BatchStallCounter:
    """A `StallCounter` for each signal in a batch, whose losses are not negative."""

    def __init__(self, ratio: float, references: Array) -> None:
        self.ratio = ratio
        self.references = references
        self.counts = np.zeros(len(references), int)

    def update(self, losses: Array) -> None:
        """Record one iteration of every signal."""
        has_improved = losses < self.ratio * self.references
        self.references = np.where(has_improved, losses, self.references)
        self.counts = np.where(has_improved, 0, self.counts + 1)
