"""Atomic writes: the target is either replaced completely or left unchanged."""

import os
import secrets
import shutil
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from altmin.core.errors import InputError
from altmin.core.interrupts import raise_pending_signal, unwind_on_termination
from altmin.io.storage.formats import get_named_formats


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which replaces it if the block succeeds.

    An existing file keeps its permissions, and a symbolic link keeps pointing at the result.
    An `OSError` of the write names `path`. No error or catchable signal leaves the temporary file.
    """
    with _create_temporary_file(path) as (target, temporary):
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        # `ndarray.tofile`, which `np.save` and tifffile call, ignores a failure of its last flush.
        _check_appendable(temporary)
        with temporary.open("rb+") as stream:
            os.fsync(stream.fileno())
        raise_pending_signal()
        temporary.replace(target)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise any error that `atomic_write(path)` would raise before writing."""
    with _create_temporary_file(path):
        pass


def get_file_identity(path: str | os.PathLike[str]) -> Hashable:
    """Return a key that all paths to one file share: links, relative paths and letter cases."""
    target = os.path.realpath(path)
    try:
        status = os.stat(target)
    except OSError:
        return os.path.normcase(target)
    return status.st_dev, status.st_ino


@contextmanager
def attribute_write_errors(path: str | os.PathLike[str], temporary: Path) -> Iterator[None]:
    """Make an `OSError` from writing `temporary` name `path`. Those of other files pass."""
    try:
        yield
    except OSError as error:
        if error.filename and str(error.filename) != str(temporary):
            raise
        cause = error
        if not error.errno:
            # NumPy reports a short write without its errno.
            try:
                _check_appendable(temporary)
            except OSError as append_error:
                cause = append_error
        message = os.strerror(cause.errno) if cause.errno else str(cause)
        message = message.replace(str(temporary), os.fspath(path))
        raise OSError(cause.errno, message, os.fspath(path)) from None


def _check_appendable(path: Path) -> None:
    """Raise `OSError` if `path` cannot grow by one byte, as after a short write to a full disk."""
    with path.open("ab", buffering=0) as stream:
        size = stream.tell()
        stream.write(b"\0")
        stream.truncate(size)


@contextmanager
def _create_temporary_file(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """Yield the resolved `path` and an empty file in its directory, which is removed on exit."""
    target = Path(os.path.realpath(path))
    # A rename would replace a device or a pipe with a regular file.
    if target.exists() and not target.is_file():
        kind = "a directory" if target.is_dir() else "not a regular file"
        raise InputError(f"Cannot write {path}: it is {kind}.")
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"Cannot write {path}: it is read-only.")
    link_formats = get_named_formats(Path(path))
    target_formats = get_named_formats(target)
    if link_formats and target_formats and link_formats.isdisjoint(target_formats):
        raise InputError(f"Cannot write {path}: it links to {target}, which has another format.")
    # Keep the suffix, because some writers select the format by it.
    temporary = target.with_name(f".altmin-{secrets.token_hex(6)}{target.suffix}")
    with unwind_on_termination(redeliver=True):
        try:
            with attribute_write_errors(path, temporary):
                temporary.touch(exist_ok=False)
                yield target, temporary
        finally:
            with suppress(OSError):
                temporary.unlink()
