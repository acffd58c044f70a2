"""What the safetensors files share: an atomic write, a version check and their errors."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from priorwise._util.atomic import replacing
from priorwise.errors import FileError


def write(path: str | os.PathLike, tensors: dict[str, Tensor], key: str, header: Any) -> None:
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(tensors, draft, {key: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def read_header(path: str | os.PathLike, text: str, latest: int) -> dict[str, Any]:
    header = json.loads(text)
    if header["version"] > latest:
        raise FileError(
            f"{path} has format version {header['version']}, and this priorwise reads up to "
            f"{latest}. Upgrade priorwise."
        )
    return header


@contextlib.contextmanager
def explaining(
    path: str | os.PathLike, kind: str, remedy: str, clear: type[Exception]
) -> Iterator[None]:
    """Turns a failure to read a saved `kind` into a FileError. `clear` errors pass as they are."""
    try:
        yield
    except clear:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}. Check the path.") from error
    except (
        safetensors.SafetensorError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        RuntimeError,
    ) as error:
        raise FileError(
            f"{path} is truncated, damaged or not a saved {kind} ({error!r}). "
            f"Copy it again, or {remedy} again."
        ) from error
