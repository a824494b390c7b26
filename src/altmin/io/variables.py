"""Files of named arrays, npz and MATLAB: the input and the result of ``altmin solve``."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.records import get_stored_fields
from altmin.core.result import Result
from altmin.io.matlab import is_matlab_file, read_matlab
from altmin.io.matrices import SPARSE_MEMBERS, check_indices, check_shape, load_sparse, map_npy
from altmin.io.storage.archive import KIND_KEY, list_npz_names, read_npz, save_archive
from altmin.io.storage.atomic import atomic_write
from altmin.io.storage.formats import check_output_format

type Variables = dict[str, Callable[[], Any]]
RESULT_KIND = "result"
RESULT_VERSION = 1


def open_variables(path: Path) -> Variables:
    """Return a function that loads each variable of an npz, npy or MATLAB file, by name."""
    path.stat()
    match path.suffix.lower():
        case ".mat":
            variables = _flatten_structs(read_matlab(path))
            return {name: partial(_convert_matlab_value, path, value) for name, value in variables}
        case ".npy":
            return {path.stem: partial(map_npy, path)}
        case ".npz":
            names = list_npz_names(path)
            if KIND_KEY in names:
                raise InputError(f"{path} is a file that altmin wrote, and not a problem.")
            if set(names) >= SPARSE_MEMBERS:
                return {path.stem: partial(load_sparse, path)}
            return {name: partial(_read_member, path, name) for name in names}
    raise InputError(f"{path} is not an npz, npy or MATLAB file. For a table, use altmin complete.")


def _read_member(path: Path, name: str) -> np.ndarray:
    return read_npz(path, [name])[name]


def _flatten_structs(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (name, value) pairs, with each field of a struct named ``struct.field``."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _flatten_structs(value, f"{prefix}{name}.")
        elif not name.startswith("__"):
            yield prefix + name, value


def _convert_matlab_value(path: Path, value: Any) -> Any:
    """Convert a sparse matrix to validated CSR, a cell array to a list, and others to arrays."""
    if sp.issparse(value):
        try:
            check_indices(value)
        except ValueError as error:
            raise InputError(f"A sparse matrix in {path} is damaged: {error}.") from None
        check_shape(path, value.shape, value.nnz)
        return sp.csr_array(value)
    if isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
        return [_convert_matlab_value(path, cell) for cell in value]
    return np.asarray(value)


def check_result_path(path: Path) -> None:
    """Raise `InputError` if `path` denotes neither of the formats of `save_result`."""
    check_output_format(path, "MATLAB" if is_matlab_file(path) else "npz")


def save_result(result: Result[Any], path: Path, **metadata: Any) -> None:
    """Write the summary and the stored fields of a result, as MATLAB or npz by file suffix."""
    arrays: dict[str, Any] = {}
    fields = get_stored_fields(result)
    for name, value in [*metadata.items(), *result.summary().items(), *fields.items()]:
        arrays.update(_flatten_field(name, value))
    check_result_path(path)
    if not is_matlab_file(path):
        save_archive(path, RESULT_KIND, RESULT_VERSION, arrays)
        return
    from scipy.io import matlab, savemat

    with atomic_write(path) as temporary:
        try:
            savemat(temporary, arrays, oned_as="column")
        except matlab.MatWriteError as error:
            raise InputError(f"Cannot write {path}: {error}. Use an npz file.") from None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | complex | np.generic)


def _flatten_field(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield `value` as (name, array) pairs. A nested field is named ``name_field``."""
    children: dict[str, Any] = {}
    if sp.issparse(value):
        coo = value.tocoo()
        children = {"rows": coo.row, "cols": coo.col, "values": coo.data}
    elif isinstance(value, dict):
        children = value
    elif dataclasses.is_dataclass(value):
        children = get_stored_fields(value)
    elif isinstance(value, np.ndarray | list | tuple) or _is_scalar(value):
        items = value.flat if isinstance(value, np.ndarray) else np.array(value, object).flat
        if getattr(value, "dtype", object) != np.dtype(object):
            yield name, np.asarray(value)
        elif all(map(_is_scalar, items)):
            yield name, np.array(np.array(value, object).tolist())
    prefix = "" if name == "estimate" and isinstance(value, LowRank) else f"{name}_"
    for key, child in children.items():
        yield from _flatten_field(f"{prefix}{key}", child)
