"""The table commands' arguments. Each checks where it will write before it starts any work."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from priorwise.cli.destinations import Destinations
from priorwise.cli.options import FileOptions, FitOptions, OutputOptions, numbers, with_groups

Data = Annotated[Path, Argument(metavar="TABLE", help="A CSV, TSV, Parquet or xlsx file.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file from priorwise fit.")]
Target = Annotated[str, Option(metavar="COLUMN", help="The column to predict.")]
Page = Annotated[Path | None, Option(metavar="PAGE.html", help="Write a page with plots.")]


@with_groups
def fit(
    *,
    data: Data,
    target: Annotated[
        list[str], Option(metavar="COLUMN", help="The column to predict. May be repeated.")
    ],
    out: Annotated[Path | None, Option(metavar="MODEL", help="Save the model here.")] = None,
    report: Page = None,
    factor: Annotated[float | None, Option(help="The penalty's weight.")] = None,
    learning: FitOptions,
    showing: OutputOptions,
    reading: FileOptions,
) -> None:
    """Learn to predict one column of a table from the others.

    Example: priorwise fit cars.csv --target mpg --out model
    """
    destinations = Destinations([data], showing.force)
    out, report = destinations.model(out, target), destinations.page(report)
    from priorwise.cli.scoring import conclude, holdouts

    splits = holdouts(data, target, reading, learning, showing)
    conclude([split.fit(factor, out) for split in splits], out, report, showing)


@with_groups
def predict(
    *,
    model: Model,
    data: Data,
    out: Annotated[
        Path | None, Option(metavar="TABLE", help="Write here instead of to standard output.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Copy only this column of the table. May be repeated."),
    ] = None,
    showing: OutputOptions,
    reading: FileOptions,
) -> None:
    """Add predictions and their uncertainty to each row of a table.

    Example: priorwise predict model new.csv --out predictions.csv
    """
    out = Destinations([model, data], showing.force).predictions(out)
    from priorwise.cli.predicting import predict_table

    predict_table(model, data, out, keep, reading, showing)


@with_groups
def evaluate(
    *,
    model: Model,
    data: Data,
    target: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="By default, it is named as in training.")
    ] = None,
    report: Page = None,
    showing: OutputOptions,
    reading: FileOptions,
) -> None:
    """Score a model on a table that has the true values.

    Example: priorwise evaluate model test.csv --report scores.html
    """
    report = Destinations([model, data], showing.force).page(report)
    from priorwise.cli.scoring import evaluate_model

    evaluate_model(model, data, target, report, reading, showing)


@with_groups
def sweep(
    *,
    data: Data,
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,  # --factors 1 2 3
    target: Target,
    factors: Annotated[
        list[str] | None, Option(metavar="NUMBERS", help="[default: 0.01,0.03,0.1,0.3,1]")
    ] = None,
    out: Annotated[Path | None, Option(metavar="MODEL", help="Save the best model here.")] = None,
    report: Page = None,
    learning: FitOptions,
    showing: OutputOptions,
    reading: FileOptions,
) -> None:
    """Compare weights of the penalty on held-out rows.

    Example: priorwise sweep cars.csv --target mpg --factors 0.01,0.1,1
    """
    values = numbers("--factors", [*(factors or ["0.01,0.03,0.1,0.3,1"]), *(more or ())])
    destinations = Destinations([data], showing.force)
    out, report = destinations.model(out, [target]), destinations.page(report)
    from priorwise.cli.scoring import conclude, holdouts

    (split,) = holdouts(data, [target], reading, learning, showing)
    conclude([split.sweep(values, out)], out, report, showing)
