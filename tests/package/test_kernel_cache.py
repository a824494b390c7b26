"""A cached kernel is compiled again when anything that it compiled in changes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import altmin
from altmin.backends.compilation import compile_kernel

IMPORT_KERNEL = f"from {compile_kernel.__module__} import compile_kernel\n"
MODULES = {
    "example_constants.py": "OFFSET = 1\n",
    "example_callee.py": IMPORT_KERNEL
    + """from altmin.example_constants import (
    OFFSET,
)
@compile_kernel
def add_offset(x):
    return x + OFFSET
""",
    "example_caller.py": IMPORT_KERNEL
    + """from altmin import example_callee as callee
@compile_kernel
def compute_value(x):
    return 10 * callee.add_offset(x)
""",
}
SCRIPT = """
from altmin.example_caller import compute_value
print(compute_value(5), len(compute_value.stats.cache_hits))
"""


@pytest.fixture
def package_directory(tmp_path):
    directory = tmp_path / "altmin"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(altmin.__file__).parent, directory, ignore=ignore)
    for name, source in MODULES.items():
        (directory / name).write_text(source)
    return directory


def run_kernel(package_directory):
    """Return the kernel's value and its count of cache hits, in a new process."""
    environment = os.environ | {"PYTHONPATH": str(package_directory.parent)}
    output = subprocess.check_output([sys.executable, "-B", "-c", SCRIPT], env=environment)
    return tuple(map(int, output.split()))


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_the_cache_is_used_until_a_constant_a_callee_or_the_version_changes(package_directory):
    assert run_kernel(package_directory) == (60, 0)
    assert run_kernel(package_directory) == (60, 1)
    replace_text(package_directory / "example_constants.py", "1", "2")
    assert run_kernel(package_directory) == (70, 0)
    replace_text(package_directory / "example_callee.py", "x + OFFSET", "x - OFFSET")
    assert run_kernel(package_directory) == (30, 0)
    replace_text(package_directory / "__init__.py", altmin.__version__, "99.0.0")
    assert run_kernel(package_directory) == (30, 0)
