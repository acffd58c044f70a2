"""The `priorwise` program: its commands, and how errors reach the user."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from priorwise.cli import formulas
from priorwise.cli import table_commands as tables
from priorwise.errors import PriorwiseError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # formulas hold brackets, as in mu[0]
)
for command in (formulas.explain, formulas.solve, formulas.penalty):
    # A formula may begin with a minus sign, which would otherwise be read as an option.
    app.command(context_settings={"ignore_unknown_options": True})(command)
for command in (tables.fit, tables.predict, tables.evaluate, tables.sweep):
    app.command()(command)


@app.command()
def demo() -> None:
    """Explain and repair a penalty, then train a network with it."""
    from priorwise.cli.demo import run

    run()


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"priorwise {version('priorwise')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Translate between penalties and priors, and predict from tables with uncertainty."""


def main(arguments: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # by default it sweeps again and again through what is being imported
    atexit.register(gc.freeze)  # or Python's exit sweeps through all of SymPy's and torch's objects
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="priorwise")
    except PriorwiseError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
