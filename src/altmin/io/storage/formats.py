"""Format detection by suffix and signature, so that no output replaces a file of another format."""

import os
import re
from pathlib import Path

from altmin.core.errors import InputError

SUFFIXES = {
    "text": (".csv", ".tsv", ".tab", ".psv", ".txt"),
    "Parquet": (".parquet", ".parq", ".pq"),
    "xlsx": (".xlsx", ".xlsm"),
    "Matrix Market": (".mtx", ".mm"),
    "npy": (".npy",),
    "npz": (".npz",),
    "MATLAB": (".mat",),
    "HTML": (".html", ".htm"),
    "JSON Lines": (".jsonl", ".ndjson", ".json", ".txt"),
    "TIFF": (".tif", ".tiff"),
    "NIfTI": (".nii",),
    "BART": (".cfl", ".hdr"),
    "PNG": (".png",),
    "MP4": (".mp4",),
    # Formats that altmin never writes.
    "other": (
        *(".xls", ".ods", ".feather", ".arrow", ".orc", ".db", ".sqlite", ".duckdb"),
        *(".h5", ".hdf5", ".hdf", ".mrd", ".dcm", ".pkl", ".pickle", ".joblib"),
        *(".jpg", ".jpeg", ".bmp", ".gif", ".pgm", ".ppm", ".webp", ".svg"),
        *(".avi", ".mkv", ".mov", ".webm", ".zip", ".tar", ".bz2", ".xz", ".zst"),
        *(".toml", ".yaml", ".yml", ".xml", ".gml", ".graphml", ".gexf"),
        *(".pdf", ".docx", ".md", ".py", ".ipynb", ".m"),
    ),
}
GZIP_FORMATS = ("text", "Matrix Market", "NIfTI")
# The first bytes of the formats that may be written under a suffix that `SUFFIXES` does not list.
SIGNATURES = {
    "npz": rb"PK\x03\x04.{26}\w+\.npy",
    "HTML": rb"\s*<(!doctype html|html)",
    "JSON Lines": rb'\{"',
}
SIGNATURE_BYTES = 512


def get_named_formats(path: Path) -> set[str]:
    """Return the formats that the suffix of `path` can denote: none if it is not a known one."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    formats = {file_format for file_format, suffixes in SUFFIXES.items() if suffix in suffixes}
    if not name.endswith(".gz"):
        return formats
    return (formats or {"text"}).intersection(GZIP_FORMATS) or {"other"}


def check_output_format(path: str | os.PathLike[str], file_format: str) -> None:
    """Refuse to write `file_format`, a key of `SUFFIXES`, under the name of another format.

    The target of a symbolic link counts too. Under an unknown suffix, only a file that already
    holds `file_format` may be replaced.

    Raises
    ------
    InputError
        If the name, or the content of the existing file, is that of another format.
    """
    target = Path(os.path.realpath(path))
    advice = f"End the name with {SUFFIXES[file_format][0]}."
    for candidate in (Path(path), target):
        formats = get_named_formats(candidate)
        if formats and file_format not in formats:
            raise InputError(
                f"Cannot write {path}: the output is in {file_format} format, but the name "
                f"{candidate.name} denotes another format. {advice}"
            )
    if not get_named_formats(target) and target.is_file() and not _has_format(target, file_format):
        raise InputError(
            f"Cannot write {path}: the output is in {file_format} format, and would replace a "
            f"file of another format. {advice}"
        )


def _has_format(path: Path, file_format: str) -> bool:
    """Return whether the file is empty, or starts as a file of `file_format` does."""
    with path.open("rb") as stream:
        header = stream.read(SIGNATURE_BYTES)
    detected = {
        name
        for name, signature in SIGNATURES.items()
        if re.match(signature, header, re.DOTALL | re.IGNORECASE)
    }
    if file_format == "text":
        return not detected and b"\0" not in header
    return not header or file_format in detected
