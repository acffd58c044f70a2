"""A write that fails leaves the earlier file, and nothing else."""

import errno

import pytest

from priorwise._util.atomic import replacing, write_bytes
from priorwise.errors import FileError


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), FileError), (KeyboardInterrupt(), KeyboardInterrupt)],
    ids=["full disk", "interrupted"],
)
def test_a_failed_write_changes_nothing(failure, raised, tmp_path):
    write_bytes(path := tmp_path / "table.csv", b"old")
    with pytest.raises(raised), replacing(path) as draft:
        draft.write_bytes(b"ne")
        assert draft.suffix == ".csv"
        assert path.read_bytes() == b"old"
        raise failure
    assert [(own.name, own.read_bytes()) for own in tmp_path.iterdir()] == [("table.csv", b"old")]


def test_a_link_and_its_targets_permissions_survive(tmp_path):
    write_bytes(path := tmp_path / "private", b"old")
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    write_bytes(link, b"new")
    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o640)
