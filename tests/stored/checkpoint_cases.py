"""The fits whose checkpoints are fixtures: one for each solver, strategy and named method.

The inputs are integers from NumPy's frozen `RandomState`, so their checksums are the same on every
machine. ``python checkpoint_cases.py DIRECTORY [CASE ...]`` writes checkpoints with the installed
altmin: version 0.1.0 wrote `format_1`. Add fixtures for new records, and never rewrite old ones.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

import altmin


def make_matrix(shape, seed, noise=1):
    rng = np.random.RandomState(seed)
    left, right = (rng.randint(-6, 7, (size, 2)) for size in shape)
    return (left @ right.T + rng.randint(-noise, noise + 1, shape)).astype(float)


def sample_entries(matrix, fraction):
    rows, cols = np.nonzero(np.random.RandomState(1).rand(*matrix.shape) < fraction)
    return sp.coo_array((matrix[rows, cols], (rows, cols)), matrix.shape)


def make_operator(shape):
    return np.random.RandomState(2).binomial(64, 0.5, shape) - 32.0


def fit_implicit(**keywords):
    rng = np.random.RandomState(3)
    is_same_group = np.arange(40)[:, None] % 2 == np.arange(24) % 2
    users, items = np.nonzero(rng.rand(40, 24) < np.where(is_same_group, 0.7, 0.03))
    events = pd.DataFrame({"user": users, "item": items})
    return altmin.Recommender("implicit", rank=2, **keywords).fit(events).result


SPARSE_ENTRIES = sample_entries(make_matrix((30, 24), 0), 0.45)
ROW_FEATURES = make_matrix((30, 24), 0)[:, :2]
MANY_ENTRIES = sample_entries(make_matrix((640, 600), 0), 0.8)
DENSE_TABLE = sample_entries(make_matrix((120, 8), 0), 0.9)
SPIKES = np.random.RandomState(8).choice([-12, 0, 12], (40, 30), p=[0.025, 0.95, 0.025])
# Fractions keep the values from counting as ratings, and are exact in binary.
FRACTIONS = np.random.RandomState(10).randint(-32, 33, (40, 30)) / 64
UNEVEN_ENTRIES = sample_entries(make_matrix((40, 30), 0, noise=0) + FRACTIONS + SPIKES, 0.6)
PANEL = np.random.RandomState(9).randint(-9, 12, (30, 20)).cumsum(1).astype(float)
PANEL[:10, 10:] = np.nan
PEAK_OFFSETS = np.arange(40) - np.random.RandomState(11).randint(0, 640, (2, 80, 1)) / 16
SPECTRA = (2**22 // (64 + PEAK_OFFSETS**2)).sum(0)
SPECTRA[np.random.RandomState(12).rand(80, 40) < 0.15] = np.nan
SENSING_OPERATOR = make_operator((110, 8, 7))
SENSING_VALUES = np.tensordot(SENSING_OPERATOR, make_matrix((8, 7), 4))
STACK = make_operator((16, 24, 8))
SIGNAL_VALUES = np.matvec(STACK, make_matrix((16, 8), 5))
CORRUPTED = make_matrix((30, 24), 6) + 200 * (np.random.RandomState(7).rand(30, 24) < 0.04)

DEFAULT_FITS = {
    "completion": partial(altmin.matrix_completion, SPARSE_ENTRIES, noise="shared"),
    "completion_features": partial(
        altmin.matrix_completion, SPARSE_ENTRIES, noise="shared", row_features=ROW_FEATURES
    ),
    "completion_variational": partial(altmin.matrix_completion, MANY_ENTRIES, 2, noise="shared"),
    "completion_tabular": partial(altmin.matrix_completion, DENSE_TABLE, noise="per_column"),
    "completion_uneven": partial(altmin.matrix_completion, UNEVEN_ENTRIES),
    "completion_panel": partial(altmin.matrix_completion, PANEL),
    "completion_smooth": partial(altmin.matrix_completion, SPECTRA, noise="per_column"),
    "sensing": partial(altmin.matrix_sensing, SENSING_OPERATOR, SENSING_VALUES),
    "compressive": partial(altmin.compressive_pca, STACK, SIGNAL_VALUES, 2),
    "phaseless": partial(altmin.low_rank_phase_retrieval, STACK, abs(SIGNAL_VALUES), 2),
    "robust": partial(altmin.robust_pca, CORRUPTED),
    "implicit": fit_implicit,
}
METHOD_NAMES = {
    "completion": ("altmin", "stagewise_altmin", "svp", "trace_norm", "altgdmin"),
    "sensing": ("altmin", "stagewise_altmin", "svp", "trace_norm"),
    "compressive": ("altmin", "altgdmin", "sl_ecm", "convex"),
    "phaseless": ("altmin_lowrap", "altgdmin"),
    "robust": ("pcp", "altproj"),
}
FITS = DEFAULT_FITS | {
    f"{solver}_{method}": partial(DEFAULT_FITS[solver], method=method)
    for solver, methods in METHOD_NAMES.items()
    for method in methods
}


def write_checkpoints(directory, name):
    """Write CASE.finished.npz, and CASE.unfinished.npz if the method can resume."""
    iteration_count = FITS[name](checkpoint=directory / f"{name}.finished.npz").iterations
    path = directory / f"{name}.unfinished.npz"
    first_limit = iteration_count // 2 if name in DEFAULT_FITS else 2
    for max_iter in range(first_limit, iteration_count):
        FITS[name](checkpoint=path, max_iter=max_iter)
        if path.exists():
            return


if __name__ == "__main__":
    warnings.simplefilter("ignore", altmin.UnreliableWarning)
    for case_name in sys.argv[2:] or FITS:
        write_checkpoints(Path(sys.argv[1]), case_name)
