"""A JSON Lines file of finished trials, from which an experiment resumes."""

import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from altmin import __version__
from altmin.core.errors import InputError
from altmin.io.storage.atomic import atomic_write, check_writable
from altmin.io.storage.checkpoint import compute_fingerprint
from altmin.io.storage.formats import check_output_format

type Outcome = dict[str, Any]
HEADER = b'{"format": "altmin trials 1"}'


class Journal:
    """An append-only record of outcomes. An interruption can corrupt only the last line."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._lock = threading.Lock()
        self.outcomes: dict[str, Outcome] = {}
        check_writable(path)
        if not self.path.exists() or not self.path.stat().st_size:
            check_output_format(path, "JSON Lines")
            with atomic_write(path) as temporary:
                temporary.write_bytes(HEADER)
        with self.path.open("rb") as lines:
            if lines.readline(len(HEADER) + 2).strip() != HEADER:
                raise InputError(
                    f"{path} is not the checkpoint of an experiment. Name another file."
                )
            for line in lines:
                with suppress(ValueError, TypeError):
                    version, key, outcome = json.loads(line)
                    self.outcomes |= {key: outcome} if version == __version__ else {}

    def add(self, key: str, outcome: Outcome) -> None:
        # Write the newline first, so that a truncated line cannot corrupt the next one.
        try:
            with self._lock, self.path.open("ab") as file:
                file.write(b"\n" + json.dumps([__version__, key, outcome]).encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(self.path)) from None


def compute_code_fingerprint(value: Any, ancestors: tuple[Any, ...] = ()) -> str:
    """Extend `compute_fingerprint` to distinguish functions by bytecode, defaults and closures."""
    parts: Any
    if isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, FunctionType) and not any(value is outer for outer in ancestors):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, cells
    elif isinstance(value, CodeType):
        parts = value.co_code, value.co_consts, value.co_names
    elif isinstance(value, Mapping):
        parts = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, list | tuple):
        parts = value
    else:
        return compute_fingerprint(value.item() if isinstance(value, np.generic) else value)
    return compute_fingerprint(
        [compute_code_fingerprint(part, (*ancestors, value)) for part in parts]
    )
