"""Optional dependencies."""

import sys
from importlib import import_module
from typing import Any

from altmin.core.errors import InputError

# The `imaging` extra omits these on Python 3.15, for which h5py has no wheel.
HDF5_MODULES = ("h5py", "pymatreader")


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an InputError that says how to install it.

    `purpose` is the subject of the message, such as "Writing TIFF".
    """
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f'To install it, run `pip install ".[{extra}]"` in a clone of altmin'
        if module in HDF5_MODULES and sys.version_info >= (3, 15):
            remedy += " on Python 3.14: the extra omits it on 3.15, for which h5py has no wheel"
        raise InputError(f"{purpose} needs {module}. {remedy}.") from error
