"""``altmin demo``: mask pixels of handwritten digits, complete them, and measure the error."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import altmin
from altmin.cli.execution import check_outputs, report_result
from altmin.cli.options import ReportOptions

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from altmin.core.arrays import Array

# Small enough that the fit uses the NumPy kernels, and so needs no Numba compilation.
IMAGE_COUNT = 600
MISSING_FRACTION = 0.35
PLOTTED_IMAGE_COUNT = 16
DEFAULT_REPORT_PATH = Path("altmin-demo.html")


def demo(report_options: ReportOptions) -> None:
    """Restore hidden pixels of handwritten digits, and write altmin-demo.html here."""
    import numpy as np
    from sklearn.datasets import load_digits

    from altmin.core.arrays import compute_rms
    from altmin.report import Panel

    report_options = replace(report_options, report=report_options.report or DEFAULT_REPORT_PATH)
    check_outputs([], report=report_options.report)
    truth = load_digits().data[:IMAGE_COUNT]
    is_missing = np.random.default_rng(0).random(truth.shape) < MISSING_FRACTION
    observed = np.where(is_missing, np.nan, truth)
    result = altmin.matrix_completion(observed)
    means = np.nanmean(observed, axis=0)
    restored = observed.copy()
    restored[is_missing] = result.model.predict(*np.nonzero(is_missing)).value
    metadata = {
        "hidden_pixel_rmse": compute_rms((restored - truth)[is_missing]),
        "pixel_mean_rmse": compute_rms((means - truth)[is_missing]),
    }
    notes = [
        f"{IMAGE_COUNT} handwritten digits of 8 × 8 pixels, one per row, with "
        f"{MISSING_FRACTION:.0%} of the pixels hidden. Values range from 0 to 16.",
        "Data: Alpaydin and Kaynak's optical digits (UCI), as scikit-learn ships them.",
    ]
    caption = "The top row is the input of the fit, with hidden pixels in orange."
    stages = {"observed": observed, "restored": restored, "original": truth}
    digits = Panel("Before and after", caption, partial(_draw_digits, stages), wide=True)
    title = "altmin demo: restoring handwritten digits"
    report_result(
        result, report_options, title=title, metadata=metadata, notes=notes, first_panels=[digits]
    )


def _draw_digits(stages: dict[str, "Array"], axes: "Axes") -> None:
    import numpy as np
    from matplotlib import colormaps

    tiles = np.stack(
        [
            images[:PLOTTED_IMAGE_COUNT].reshape(PLOTTED_IMAGE_COUNT, 8, 8)
            for images in stages.values()
        ]
    )
    padded = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1)])
    colormap = colormaps["gray_r"].with_extremes(bad="#fbd9b5")
    axes.imshow(
        np.block([list(row) for row in padded]), colormap, vmin=0, vmax=16, interpolation="none"
    )
    axes.set_yticks(10 * np.arange(len(stages)) + 4.5, list(stages), fontsize=13)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    axes.spines[:].set_visible(False)
