"""`priorwise evaluate`."""

from pathlib import Path

from priorwise import tabular
from priorwise.cli.tables.findings import Findings
from priorwise.cli.tables.options import Reading, Showing
from priorwise.cli.tables.scores import Scored
from priorwise.errors import DataError
from priorwise.tables.labelled import for_scoring


def run(
    path: Path,
    data: Path,
    target: str | None,
    page: Path | None,
    reading: Reading,
    showing: Showing,
) -> None:
    model = tabular.load(path)
    target = target or model.target_name_
    if target is None:
        raise DataError(f"{path} was fitted on a target without a name. Give --target.")
    table = reading.open(data, [target, *model.schema_.spellings])
    classes = list(getattr(model, "classes_", ()))
    rows = for_scoring(table, target, model.schema_, classes, model.target_unit_)
    model.schema_ = model.schema_.unspelt()
    showing.progress(f"Scoring {len(rows.y):,} rows")
    findings = Findings(data, rows, showing.level)
    findings.model, findings.summary = Scored(model, rows.x, rows.y, showing.level), model.summary()
    findings.show(showing.as_json, page)
