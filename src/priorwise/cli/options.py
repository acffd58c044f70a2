"""The options that several commands share. Nothing heavy is imported, so `--help` is quick."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from priorwise.errors import ObjectiveError

if TYPE_CHECKING:
    from priorwise.tables.reading import TableFile

TaskName = StrEnum("TaskName", ["regression", "classification"])
DateOrder = StrEnum("DateOrder", ["dmy", "mdy"])
LossName = StrEnum("LossName", ["gaussian", "laplace", "student-t", "poisson"])
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _each(metavar: str, purpose: str) -> Any:
    return Option(metavar=metavar, help=f"{purpose} May be repeated.")


@dataclass(frozen=True)
class FileOptions:
    """How to read a table's file. Each is needed only where the file does not show it."""

    missing: Annotated[list[str] | None, _each("TEXT", "Another word for a missing value.")] = None
    decimal: Annotated[str | None, Option(metavar=".|,", help="The decimal mark.")] = None
    date_order: Annotated[DateOrder | None, Option(help="How to read 01/02/2024.")] = None
    separator: Annotated[str | None, Option(help="A character, tab or space.")] = None
    header_line: Annotated[int | None, Option(min=1, help="The line of the columns' names.")] = None
    no_header: Annotated[
        bool, Option("--no-header", help="Name the columns column_1, column_2 and so on.")
    ] = False
    sheet: Annotated[str | None, Option(help="The name of a workbook's sheet.")] = None
    encoding: Annotated[str, Option(help="The text's encoding, such as cp1252.")] = "utf-8"

    def open(self, path: Path, wanted: list[str]) -> "TableFile":
        """Opens a table that should have the `wanted` columns."""
        from priorwise.tables.grid import ReadOptions
        from priorwise.tables.reading import TableFile

        separator = self.separator and _SEPARATOR_NAMES.get(self.separator, self.separator)
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise ObjectiveError(f"--separator takes one character or tab, not {separator!r}.")
        if self.decimal not in (None, ".", ","):
            raise ObjectiveError(f"--decimal takes . or , and not {self.decimal!r}.")
        checked: dict[str, Any] = {"separator": separator, "missing": tuple(self.missing or ())}
        checked["date_order"] = self.date_order and self.date_order.value
        return TableFile(path, wanted, ReadOptions(**vars(self) | checked))


@dataclass(frozen=True)
class FitOptions:
    """What to learn from a table, and with which model."""

    task: Annotated[TaskName | None, Option(help="By default, the target decides.")] = None
    ignore: Annotated[list[str] | None, _each("COLUMN", "Leave a column out.")] = None
    category: Annotated[list[str] | None, _each("COLUMN", "Read a column as categories.")] = None
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Rows that share its value belong together.")
    ] = None
    time: Annotated[str | None, Option(metavar="COLUMN", help="When each row was observed.")] = None
    independent: Annotated[
        bool, Option("--independent", help="Look for no groups or times among the rows.")
    ] = False
    holdout: Annotated[float, Option(help="The share of rows held out for the scores.")] = 0.2
    loss: Annotated[
        LossName | None, Option(help="For regression. By default, the data decide.")
    ] = None
    penalty: Annotated[str | None, Option(help="A penalty's formula or name.")] = None
    family: Annotated[str | None, Option(help="The posterior family, such as gaussian.")] = None
    hidden: Annotated[
        str | None, Option(metavar="WIDTHS", help="Layers, as 64,64, or none for a linear model.")
    ] = None
    members: Annotated[int | None, Option(min=2, help="The size of each ensemble.")] = None
    epochs: Annotated[int | None, Option(min=1, help="The most passes over the rows.")] = None
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Fixes the split and the fit.")] = 0

    def parameters(self) -> dict[str, Any]:
        """The estimator's parameters that the user gave."""
        names = ("penalty", "family", "members", "epochs")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.loss is not None:
            from priorwise.objective import losses

            given["loss"] = getattr(losses, self.loss.value.title().replace("-", ""))()
        if self.hidden is not None:
            widths = (
                [] if self.hidden.lower() == "none" else numbers("--hidden", [self.hidden], int)
            )
            given["hidden"] = tuple(widths)
        return given | {"random_state": self.seed}


@dataclass(frozen=True)
class OutputOptions:
    """How results and progress are shown and written."""

    level: Annotated[float, Option(help="The probability that an interval holds.")] = 0.9
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False
    force: Annotated[bool, Option("--force", help="Replace a file that holds other work.")] = False
    quiet: Annotated[bool, Option("--quiet", help="Show no progress.")] = False

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise ObjectiveError(f"--level lies between 0 and 1, as 0.9 does, not {self.level:g}.")

    def progress(self, text: str) -> None:
        if not self.quiet:
            typer.echo(text, err=True)


def numbers(option: str, words: list[str], kind: type = float) -> list:
    """The numbers in an option's words, which commas or spaces separate."""
    try:
        return [kind(part) for word in words for part in word.replace(",", " ").split()]
    except ValueError:
        raise ObjectiveError(
            f"{option} takes numbers with commas between them, not {' '.join(words)!r}."
        ) from None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows each dataclass among a command's parameters to Typer as its fields."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in declared.items() if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        built = {n: groups[n](**{field: given.pop(field) for field in fields[n]}) for n in groups}
        command(**given, **built)

    flat = [
        p
        for name in declared
        for p in (fields[name].values() if name in groups else [declared[name]])
    ]
    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])
    vars(run)["__signature__"] = signature
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run
