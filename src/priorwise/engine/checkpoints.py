"""The file that an unfinished fit resumes from."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors
from torch import Tensor

from priorwise._util import archive
from priorwise.errors import FileError
from priorwise.migrations.checkpoint import upgrade_header

FORMAT_VERSION = 3
_FORMAT = archive.Format(
    "priorwise-checkpoint",
    FORMAT_VERSION,
    checked_since=3,
    if_absent="is not a checkpoint, and was left as it is. Give the path that fit wrote.",
)
_TENSOR = "$tensor"


class CheckpointFile:
    """A safetensors file whose header holds a seed, a job's fingerprint and the loop's state.

    Unless it is to `resume`, a path that exists is refused.
    """

    def __init__(self, path: str | os.PathLike, resume: bool) -> None:
        self.path, self._resume = Path(path).expanduser(), resume
        if self.path.exists() and not resume:
            raise FileError(
                f"{path} exists, and would be overwritten. Pass resume=True to go on from it, "
                "or delete it, or give another path."
            )

    def sibling(self, suffix: object) -> Self:
        """Another file beside this one, for one run among several."""
        return type(self)(f"{self.path}.{suffix}", self._resume)

    def write(self, seed: int, fingerprint: Mapping[str, Any], state: Any) -> None:
        """Replaces the file, atomically."""
        tensors: dict[str, Tensor] = {}
        header = {"seed": seed, "fingerprint": fingerprint}
        header["state"] = _without_tensors(state, tensors)
        _FORMAT.write(self.path, archive.Archive(header, tensors))

    def header(self) -> dict[str, Any] | None:
        """The header in today's format, or None if there is nothing to resume from."""
        if not self.path.exists():
            return None
        with self.reading():
            return upgrade_header(_FORMAT.read(self.path).header)

    def state(self) -> Any:
        """The state that `write` was given."""
        with self.reading():
            header, tensors = _FORMAT.read(self.path)
            return _with_tensors(upgrade_header(header)["state"], tensors)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turns whatever a damaged file raises into a `FileError`."""
        try:
            yield
        except FileError:
            raise
        except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
            raise FileError(
                f"{self.path} is damaged or is not a checkpoint ({error!r}), and was left as it "
                "is. Give the path that fit wrote, or a new one to start again."
            ) from error


def _without_tensors(tree: Any, tensors: dict[str, Tensor]) -> Any:
    """Nested dicts and lists as JSON's types, with the tensors moved to `tensors`."""
    if isinstance(tree, Mapping):
        return {key: _without_tensors(value, tensors) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_without_tensors(value, tensors) for value in tree]
    if not isinstance(tree, Tensor):
        return tree
    tensors[str(len(tensors))] = tree
    return {_TENSOR: str(len(tensors) - 1)}


def _with_tensors(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(tree, list):
        return [_with_tensors(value, tensors) for value in tree]
    if not isinstance(tree, dict):
        return tree
    if _TENSOR in tree:
        return tensors[tree[_TENSOR]].clone()
    return {key: _with_tensors(value, tensors) for key, value in tree.items()}
