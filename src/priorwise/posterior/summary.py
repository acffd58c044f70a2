"""A posterior in a few lines of text."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from priorwise.posterior.contents import Contents, Record
from priorwise.posterior.diagnostics import Diagnostics

_MOST_LISTED_WEIGHTS = 24


def summary(
    contents: Contents,
    mean: Mapping[str, Tensor],
    std: Mapping[str, Tensor],
    diagnostics: Diagnostics | None,
) -> str:
    """The objective, and a table of the weights or, if they are many, of the parameters."""
    blocks, record = contents.blocks, contents.record
    # By name, since a file keeps no other order.
    learned = [_learned(name, contents.learned[name]) for name in sorted(contents.learned)]
    size = sum(q.size for q in blocks)
    facts = [
        ("loss", ", ".join([repr(contents.loss), *learned])),
        ("penalty", record.penalty),
        ("factor", f"{record.factor:g}"),
        ("family", ", ".join(dict.fromkeys(repr(q.family) for q in blocks))),
    ]
    if record.ending != "own loop":
        facts.append(("epoch", _epoch(record)))
    if record.elbo is not None:
        facts.append(("elbo", f"{record.elbo:.2f}"))
    if contents.members:
        mixing = f", {diagnostics}" if diagnostics else ""
        facts.append(("members", f"{contents.members:,}{mixing}"))
    if contents.calibration:
        facts.append(("coverage", str(contents.calibration)))
    rows = _each_weight(mean, std) if size <= _MOST_LISTED_WEIGHTS else _each_tensor(mean, std)
    examples = f", from {record.rows:,} examples" if record.rows else ""
    title = f"Posterior over {size:,} weights{examples}"
    return "\n".join([title, *(f"  {key:<8} {text}" for key, text in facts), "", *aligned(rows)])


def _learned(name: str, value: Tensor) -> str:
    if name.startswith("log_"):
        name, value = name.removeprefix("log_"), value.exp()
    shown = " ".join(f"{number:.4g}" for number in value.flatten()[:4].tolist())
    return f"learned {name} {shown}{' ...' if value.numel() > 4 else ''}"


def _epoch(record: Record) -> str:
    text = f"{record.best_epoch} of {record.epochs}"
    for epoch in record.history:
        if epoch.epoch == record.best_epoch and epoch.validation is not None:
            text += f", the best on validation ({epoch.validation:.4f})"
    return text if record.ending == "completed" else f"{text}; training {record.ending}"


def _each_weight(mean: Mapping[str, Tensor], std: Mapping[str, Tensor]) -> list[list[str]]:
    rows = [["parameter", "mean", "sd"]]
    for name, values in mean.items():
        for index in np.ndindex(*values.shape):
            label = f"{name}{list(index)}" if values.numel() > 1 else name
            rows.append([label, f"{values[index]:.4g}", f"{std[name][index]:.3g}"])
    return rows


def _each_tensor(mean: Mapping[str, Tensor], std: Mapping[str, Tensor]) -> list[list[str]]:
    rows = [["parameter", "shape", "rms mean", "median sd", "|mean| > 2 sd"]]
    for name, values in mean.items():
        figures = [f"{values.square().mean().sqrt():.3g}", f"{std[name].median():.3g}"]
        clear = (values.abs() > 2 * std[name]).float().mean()
        rows.append([name, "x".join(map(str, values.shape)) or "1", *figures, f"{clear:.0%}"])
    return rows


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines, with the first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    ]
