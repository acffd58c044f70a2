"""Writes a file so that a full disk, an error or a kill leaves the earlier one whole."""

import contextlib
import glob
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from priorwise.errors import FileError

_OPEN_FILES = Path("/proc/self/fd")
_ABANDONED_AFTER = 600  # seconds in which nothing was written to a draft


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """An empty draft to write into, which takes the place of `path` if the block ends well.

    Where the system allows it the draft has no name until it is whole, so a kill leaves nothing.
    Elsewhere it lies in plain sight, as `NAME.*.part`, until a later write clears it away.
    """
    target = Path(path).expanduser().resolve()
    stem = target.name[:48]  # the longest name has no room for more
    named = target.with_name(f"{stem}.{uuid.uuid4().hex}.part") if stem else target / "part"
    try:
        with _draft(named) as draft:
            if draft == named:
                _remove_abandoned(target.parent, stem)
            mode = (target if target.is_file() else draft).stat().st_mode
            _set_mode(draft, mode | 0o600)  # a private file's draft is private too
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            _set_mode(draft, mode)
            if draft != named:
                with contextlib.suppress(FileExistsError):
                    return _link(draft, target)
                _link(draft, named)  # a link cannot take another file's place
        named.replace(target)
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. Nothing there was changed. "
            "Give a file's path in a folder that exists and has room."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            named.unlink()


def write_bytes(path: str | os.PathLike, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def _draft(named: Path) -> Iterator[Path]:
    """A way to a new file without a name, in the folder of `named`, or else `named` itself."""
    descriptor = None
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with contextlib.suppress(OSError):  # not every file system has such files
            descriptor = os.open(named.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    if descriptor is None:
        named.touch(exist_ok=False)
        yield named
        return
    try:
        yield _OPEN_FILES / str(descriptor)
    finally:
        os.close(descriptor)


def _link(draft: Path, name: Path) -> None:
    # Only with a folder's descriptor does Python follow the link in /proc to the file itself.
    folder = os.open(_OPEN_FILES, os.O_RDONLY)
    try:
        os.link(draft.name, name, src_dir_fd=folder, follow_symlinks=True)
    finally:
        os.close(folder)


def _set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # mounted buckets and shares have no permissions to set
        path.chmod(mode)


def _remove_abandoned(folder: Path, stem: str) -> None:
    for draft in folder.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 32}.part"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()
