"""Checks of the paths that a command will write, so that no write loses anything."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from priorwise.errors import FileError, PriorwiseError

PAGE_MARK = '<meta name="generator" content="priorwise">'
PREDICTION = "prediction"


class Destinations:
    """The paths that one command reads and writes.

    Each method claims a path for one kind of output, and returns it. Without `force`, a file is
    replaced only if it is an earlier run's output of that kind.
    """

    def __init__(self, inputs: list[Path], force: bool) -> None:
        self._taken = {path.expanduser(): "reads" for path in inputs}
        self._force = force

    def model(self, path: Path | None, targets: list[str]) -> Path | None:
        like = f"a model of {' and '.join(map(repr, targets))}"
        return self._claim(path, like, lambda p: _is_model_of(p, targets))

    def page(self, path: Path | None) -> Path | None:
        return self._claim(path, "an earlier report", _is_page)

    def predictions(self, path: Path | None) -> Path | None:
        return self._claim(path, "a table of predictions", _has_predictions)

    def _claim(self, path: Path | None, like: str, is_like: Callable[[Path], bool]) -> Path | None:
        if path is None:
            return None
        path = path.expanduser()
        try:
            self._check_place(path)
            if path.exists() and path.stat().st_size and not (self._force or is_like(path)):
                raise FileError(
                    f"{path} exists and is not {like}. Choose another path, or give --force to "
                    "replace it."
                )
        except OSError as error:
            raise FileError(f"Cannot write {path}: {error.strerror}. Check the path.") from None
        self._taken[path] = "also writes"
        return path

    def _check_place(self, path: Path) -> None:
        for other, use in self._taken.items():
            both_exist = path.exists() and other.exists()
            if path.samefile(other) if both_exist else path.resolve() == other.resolve():
                raise FileError(f"{path} is a file that this command {use}. Choose another path.")
        if path.exists() and not path.is_file():
            raise FileError(f"{path} is a folder or a device. Give the path of a file.")
        folder = path.resolve().parent
        if not folder.is_dir():
            raise FileError(f"Cannot write {path}: there is no folder {folder}. Create it first.")
        if not os.access(path if path.exists() else folder, os.W_OK):
            raise FileError(f"Cannot write {path}: it is read-only. Choose another path.")


def _is_model_of(path: Path, targets: list[str]) -> bool:
    import safetensors

    from priorwise.tables.names import name_key

    try:
        with safetensors.safe_open(path, framework="np") as file:
            saved = json.loads((file.metadata() or {})["priorwise-table"])
        names = [str(each["target"]) for each in (saved, *saved.get("other_targets", ()))]
    except (safetensors.SafetensorError, LookupError, ValueError):
        return False
    return set(map(name_key, names)) == set(map(name_key, targets))


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return PAGE_MARK.encode() in file.read(1024)


def _has_predictions(path: Path) -> bool:
    from priorwise.tables.reading import TableFile

    try:
        names = [name.split("new_")[-1] for name in TableFile(path, [PREDICTION]).names]
    except PriorwiseError:
        return False
    if names[-1].endswith("]"):  # one of several targets
        names = [name.split(" [")[0] for name in names]
    return PREDICTION in names and names[-1].startswith(("upper", "probability_"))
