"""Writes a file so that a full disk, an error or a kill leaves the earlier one whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from priorwise.errors import FileError


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """An empty draft beside `path`, which takes its place if the block ends without an error.

    The draft has the same suffix, for writers that choose their format by it.
    """
    target = Path(path).expanduser().resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.part{target.suffix[:16]}"
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.is_file() else draft).stat().st_mode
        draft.chmod(mode | 0o600)  # a private file's draft is private too
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # some writers put a file of their own in the draft's place
        draft.replace(target)
    except OSError as error:
        raise FileError(
            f"Cannot write {path}: {error.strerror or error}. Nothing there was changed. "
            "Give a file's path in a folder that exists and has room."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_bytes(path: str | os.PathLike, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)
