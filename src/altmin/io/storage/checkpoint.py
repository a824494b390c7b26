"""The checkpoint file: a fit's run state, with fingerprints of its data and settings."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, compute_rms, get_float_info
from altmin.core.context import get_method_name
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.io.storage.archive import load_archive, save_archive
from altmin.io.storage.atomic import check_writable
from altmin.io.storage.checkpoint_migration import migrate_manifest
from altmin.io.storage.formats import check_output_format
from altmin.io.storage.state_codec import decode_state, encode_states

KIND = "checkpoint"
FORMAT_VERSION = 2
# The interval between writes is max(MIN_INTERVAL_SECONDS, INTERVAL_PER_WRITE_TIME * write time).
MIN_INTERVAL_SECONDS = 0.5
INTERVAL_PER_WRITE_TIME = 10
DECODE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError)


class Checkpoint:
    """A `core.driver.CheckpointStore` in one file.

    Parameters
    ----------
    path : path-like
        An npz file, which is loaded if it exists.
    settings : mapping
        All values that the result depends on, by name. They must equal those of the stored fit.
    rng : numpy.random.Generator
        The generator whose state is saved and restored.
    externals : mapping
        Objects that the resuming process constructs itself. The file stores only their names.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, Any],
        rng: np.random.Generator,
        externals: Mapping[str, Any],
    ) -> None:
        self.path = path
        self.rng = rng
        self.externals = dict(externals)
        self._next_save_time = 0.0
        self._settings = {name: compute_fingerprint(value) for name, value in settings.items()}
        self.saved_state: Any = None
        check_writable(path)
        check_output_format(path, "npz")
        if Path(path).exists():
            self._load()

    def restore_rng(self) -> None:
        if self.saved_state is not None:
            self.rng.bit_generator.state = self._rng_state

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save(self, run_state: Any) -> None:
        start_time = time.monotonic()
        states = {"run_state": run_state, "rng_state": self.rng.bit_generator.state}
        trees, arrays = encode_states(states, self.externals)
        manifest = json.dumps({"settings": self._settings, **trees})
        try:
            save_archive(self.path, KIND, FORMAT_VERSION, {"manifest": manifest, **arrays})
        except OSError as error:
            cause = f"{error.strerror} (any earlier checkpoint is whole)"
            raise OSError(error.errno, cause, os.fspath(self.path)) from None
        now = time.monotonic()
        self._next_save_time = now + max(
            MIN_INTERVAL_SECONDS, INTERVAL_PER_WRITE_TIME * (now - start_time)
        )

    def _load(self) -> None:
        version, arrays = load_archive(self.path, KIND, FORMAT_VERSION)
        try:
            if version == 1:
                manifest = migrate_manifest(json.loads(str(arrays["described"])))
            else:
                manifest = json.loads(str(arrays["manifest"]))
            stored_settings = manifest["settings"]
            changed_names = [
                name
                for name, fingerprint in self._settings.items()
                if stored_settings.get(name) != fingerprint
            ]
            if not changed_names:
                self.saved_state = decode_state(manifest["run_state"], arrays, self.externals)
                self._rng_state = decode_state(manifest["rng_state"], arrays, self.externals)
                type(self.rng.bit_generator)(0).state = self._rng_state
        except DECODE_ERRORS as error:
            raise InputError(f"The checkpoint {self.path} is damaged: {error!r}.") from None
        if changed_names:
            raise InputError(
                f"The checkpoint {self.path} is from a fit that differs in its "
                f"{' and '.join(changed_names)}. Delete it, or specify another file."
            )


def compute_fingerprint(value: Any) -> str:
    """Return a short string that is equal for equal values, in any process."""
    if sp.issparse(value):
        csr = value.tocsr()
        value = csr.data, csr.indices.astype(np.int64), csr.indptr.astype(np.int64)
    elif isinstance(value, LowRank):
        value = value.left, value.right
    elif isinstance(value, partial):
        value = value.func, value.args, sorted(value.keywords.items())
    elif isinstance(value, np.random.Generator):
        value = list(value.bit_generator.state.values())
    if isinstance(value, list | tuple):
        return hashlib.sha256(" ".join(map(compute_fingerprint, value)).encode()).hexdigest()
    if isinstance(value, np.ndarray):
        digest = hashlib.sha256(
            np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        ).hexdigest()
        return f"{value.dtype} {value.shape} {digest}"
    # A built-in method is identified by its public name, and a user's function by its own.
    return get_method_name(value) or str(getattr(value, "__qualname__", value))


def compute_approximate_fingerprint(values: Array) -> str:
    """Return a fingerprint of computed `values` that rounding differences very rarely change.

    It consists of the shape, the root mean square and one random projection, both rounded.
    """
    digits = 8 if get_float_info(values.dtype).bits == 64 else 2
    rms = compute_rms(values) or 1.0
    weights = np.random.default_rng(0).standard_normal(values.size)
    projection = complex(weights @ (values.reshape(-1) / rms)) / values.size**0.5
    checksum = projection.real + projection.imag
    return f"{values.shape} {rms:.{digits}e} {checksum:.{digits + 1}f}"
