"""A posterior in a few lines of text, and its parameters as a table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from priorwise.models.statistical import Model
from priorwise.posterior.contents import LOSS_PREFIX, Contents, Record
from priorwise.posterior.diagnostics import Diagnostics

if TYPE_CHECKING:
    import pandas

_MOST_LISTED_WEIGHTS = 24  # of a model that was trained
_MOST_LISTED, _LISTED_ENDS = 40, 5  # of each parameter of a statistical model
_LEVELS = {"5%": 0.05, "50%": 0.5, "95%": 0.95}
_FORMATS = {"sd": ".3g", "ess": ".0f", "rhat": ".2f"}
# By parameter, each column's values in its shape.
Table = Mapping[str, Mapping[str, Tensor]]


class Summary(str):
    """A posterior's summary as text. It also holds a row for each weight, for `to_frame`."""

    _table: Table

    def __new__(cls, text: str, table: Table | None = None) -> Self:
        made = super().__new__(cls, text)
        made._table = table or {}
        return made

    def to_frame(self) -> "pandas.DataFrame":
        """Each weight's mean and sd. A statistical model's have quantiles, ESS and R-hat too."""
        import pandas

        frames = [
            pandas.DataFrame(
                {key: values.flatten().cpu().double().numpy() for key, values in columns.items()},
                index=_labels(name, columns["mean"]),
            )
            for name, columns in self._table.items()
        ]
        return pandas.concat(frames).rename_axis("parameter")

    def __repr__(self) -> str:
        return str(self)


def readable(chains: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Draws by name, with the loss's parameters out of their logarithms and prefix."""
    found = {name: each for name, each in chains.items() if not name.startswith(LOSS_PREFIX)}
    for name in [name for name in chains if name not in found]:
        short = name.removeprefix(LOSS_PREFIX)
        values = chains[name].exp() if short.startswith("log_") else chains[name]
        short = short.removeprefix("log_")
        found[LOSS_PREFIX + short if short in found else short] = values
    return found


def summary(
    contents: Contents,
    mean: Mapping[str, Tensor],
    std: Mapping[str, Tensor],
    diagnostics: Diagnostics | None,
    chains: Mapping[str, Tensor],
) -> Summary:
    """The objective, and a table of the weights or, for a large network, of the parameters."""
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
    if contents.units:
        sides = ["inputs"] * bool(contents.units.inputs) + ["targets"] * bool(contents.units.target)
        facts.append(
            ("units", f"the prior is on the weights for standardised {' and '.join(sides)}")
        )
    if record.method:
        facts.append(("method", record.method))
        if any(name.startswith(LOSS_PREFIX) for name in chains):
            facts[0] = "loss", f"{facts[0][1]}, integrated over under a weak prior"
    elif record.ending != "own loop":
        facts.append(("epoch", _epoch(record)))
    # A calibrated covariance is not fitted to the default prior, so its bound is far too loose.
    if record.elbo is not None and not (contents.is_linearised and record.had_default_penalty):
        facts.append(("elbo", f"{record.elbo:.2f}"))
    if record.method and diagnostics:
        facts.append(("chains", str(diagnostics)))
    elif contents.members:
        mixing = f", {diagnostics}" if diagnostics else ""
        facts.append(("members", f"{contents.members:,}{mixing}"))
    if contents.calibration:
        facts.append(("coverage", str(contents.calibration)))
    if record.beats_constant is False:
        facts.append(("result", "nothing was learned: it predicts no better than a constant"))
    table: Table = {name: {"mean": mean[name], "sd": std[name]} for name in mean}
    if record.method:
        table = _with_quantiles(table, contents, readable(chains), diagnostics)
    is_listed = record.method or size <= _MOST_LISTED_WEIGHTS or isinstance(contents.model, Model)
    rows = _each_weight(table) if is_listed else _each_tensor(mean, std)
    examples = f", from {record.rows:,} examples" if record.rows else ""
    title = f"Posterior over {size:,} weights{examples}"
    lines = [title, *(f"  {key:<8} {text}" for key, text in facts), "", *aligned(rows)]
    return Summary("\n".join(lines), table)


def _with_quantiles(
    table: Table, contents: Contents, draws: Mapping[str, Tensor], found: Diagnostics | None
) -> Table:
    """A solved model's table. A parameter without draws is normal or log-normal."""
    levels, rows = np.array([*_LEVELS.values()]), {}
    z = torch.special.ndtri(torch.from_numpy(levels)).tolist()
    positive = {site.name for q in contents.blocks for site in q.sites if site.positive}
    for name in dict.fromkeys([*table, *draws]):
        if name in draws:
            pooled = draws[name].flatten(0, 1).cpu().double()
            moments = table.get(name) or {"mean": pooled.mean(0), "sd": pooled.std(0)}
            quantiles = [*torch.as_tensor(np.quantile(pooled.numpy(), levels, axis=0))]
        else:
            mean, sd = (moments := table[name]).values()
            quantiles = [mean + each * sd for each in z]
            if name in positive:
                variance = torch.log1p((sd / mean) ** 2)
                quantiles = [mean * (each * variance.sqrt() - variance / 2).exp() for each in z]
        rows[name] = {**moments, **dict(zip(_LEVELS, quantiles, strict=True))}
        # Independent draws need no diagnosis, and a formula has no sampling error at all.
        one, count = torch.ones_like(moments["mean"]), len(pooled) if name in draws else torch.inf
        rows[name]["ess"] = found.ess[name] if found else count * one
        rows[name]["rhat"] = found.rhat[name] if found else one
    return rows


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


def _labels(name: str, values: Tensor) -> list[str]:
    return [f"{name}{list(i)}" if values.numel() > 1 else name for i in np.ndindex(*values.shape)]


def _each_weight(table: Table) -> list[list[str]]:
    keys = [*next(iter(table.values()))]
    rows = [["parameter", *keys]]
    for name, columns in table.items():
        labels = _labels(name, columns["mean"])
        places: list[Any] = [*range(len(labels))]
        if len(places) > _MOST_LISTED:
            places[_LISTED_ENDS:-_LISTED_ENDS] = [None]
        for place in places:
            if place is None:
                rows.append([f"... {len(labels) - 2 * _LISTED_ENDS:,} more", *[""] * len(keys)])
                continue
            row = {key: float(columns[key].flatten()[place]) for key in keys}
            # Enough digits to show the sd, however far from 0 the mean is.
            digits = 4
            if row["sd"] > 0 and 100 * row["sd"] < abs(row["mean"]) < np.inf:
                digits = min(9, int(np.log10(abs(row["mean"]) / row["sd"])) + 3)
            rows.append(
                [labels[place], *(f"{row[k]:{_FORMATS.get(k, f'.{digits}g')}}" for k in keys)]
            )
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
