import numpy as np
import pytest

from altmin import InputError
from altmin.io.storage.archive import add_arrays, load_archive, save_archive
from altmin.io.storage.atomic import atomic_write, check_writable


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_old_file_unchanged(failure, write_file, tmp_path):
    path = write_file("old")

    def write_half():
        with atomic_write(path) as temporary:
            temporary.write_text("ne")
            raise failure

    with pytest.raises(failure):
        write_half()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_write_keeps_permissions_and_links(write_file, tmp_path):
    path, link = write_file("old"), tmp_path / "link"
    path.chmod(0o600)
    link.symlink_to(path)
    with atomic_write(link) as temporary:
        temporary.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == (
        "new",
        0o600,
        True,
    )


def test_errors_name_unwritable_paths(tmp_path):
    with pytest.raises(InputError, match="it is a directory"):
        check_writable(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"absent/m\.npz"):
        check_writable(tmp_path / "absent/m.npz")


def test_an_archive_states_its_kind_and_version(tmp_path):
    path = tmp_path / "model"
    save_archive(path, "completion", 2, {"left": np.eye(2)})
    add_arrays(path, {"names": ["a"]})
    version, arrays = load_archive(path, "completion", 2)
    assert (version, arrays["left"].trace(), arrays["names"].tolist()) == (2, 2, ["a"])
    with pytest.raises(InputError, match="format version 2"):
        load_archive(path, "completion", 1)
    with pytest.raises(InputError, match="not a ranking file"):
        load_archive(path, "ranking", 2)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        load_archive(path, "completion", 2)
