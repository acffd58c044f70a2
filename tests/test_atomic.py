"""A write that fails leaves the earlier file, and nothing else."""

import errno
import os
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.parametrize("unnamed", [True, False], ids=["unnamed drafts", "named drafts"])
def test_a_killed_write_leaves_no_hidden_file(tmp_path, unnamed, monkeypatch):
    write_bytes(path := tmp_path / "model", b"old")
    program = f"""
import os
from priorwise._util.atomic import replacing
{"" if unnamed else "vars(os).pop('O_TMPFILE', None)"}
with replacing({str(path)!r}) as draft:
    draft.write_bytes(b"ne")
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    assert path.read_bytes() == b"old"
    for left in set(tmp_path.iterdir()) - {path}:
        assert left.match("model.*.part")
        os.utime(left, (0, 0))
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    write_bytes(path, b"new")
    assert list(tmp_path.iterdir()) == [path]


def test_a_mount_without_permissions_is_written(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "chmod", refuse)
    for content in b"old", b"new":
        write_bytes(tmp_path / "model", content)
        assert (tmp_path / "model").read_bytes() == content
