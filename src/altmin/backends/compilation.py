"""Numba compilation, with an on-disk cache that any change to a kernel's source invalidates."""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numba

from altmin import __version__

_SOURCE_ROOT = Path(__file__).parents[2]
# Absolute imports at module level, the only kind whose values a kernel can compile in.
_IMPORT_PATTERN = re.compile(
    r"^(?:from (altmin[\w.]*) import (\([^)]*\)|.*)|import (altmin[\w.]*))", re.MULTILINE
)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, without the GIL, and cache it on disk where possible.

    Numba keys its cache on the function's own file, yet compiles in constants and callees from
    other files. The cache's file name includes `__qualname__`, so a digest of those files is
    appended to it.
    """
    function.__qualname__ += f"_{compute_source_digest(Path(function.__code__.co_filename))}"
    options: dict[str, Any] = {"nogil": True, "fastmath": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No cache directory is writable.
        return numba.njit(**options)(function)


@cache
def compute_source_digest(path: Path) -> str:
    """Hash the package's version, `path`, and every package module that it imports transitively."""
    sources: dict[Path, str] = {}
    pending_paths = [path]
    while pending_paths:
        current_path = pending_paths.pop()
        if current_path not in sources and current_path.is_file():
            sources[current_path] = current_path.read_text("utf-8")
            pending_paths += _list_import_candidates(sources[current_path])
    return hashlib.sha256("\0".join([__version__, *sources.values()]).encode()).hexdigest()[:12]


def _list_import_candidates(source: str) -> Iterator[Path]:
    """Yield each path that an import in `source` may refer to, whether it exists or not."""
    for package, names, module in _IMPORT_PATTERN.findall(source):
        base_path = _SOURCE_ROOT.joinpath(*(package or module).split("."))
        for stem in [base_path, *(base_path / name for name in re.findall(r"\w+", names))]:
            yield stem.with_suffix(".py")
            yield stem / "__init__.py"
