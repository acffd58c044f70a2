"""What a compression returns: the model, and what it gained and lost."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from priorwise.compression.draft import Draft
from priorwise.posterior.summary import aligned

_STEP_BYTES = 4


class Entry(NamedTuple):
    """One compressed parameter. On a grid, its values are integers of `bits` bits times `step`."""

    shape_before: tuple[int, ...]
    shape: tuple[int, ...]
    nonzero: int
    bits: int
    step: float | None


@dataclass(frozen=True, repr=False)
class Report:
    """`before` and `after` are the metrics of the mean network and of the compressed one.

    `bytes_after` is what all the parameters would take once packed; the model's tensors are
    ordinary dense ones. `learned` holds the loss's own parameters, such as `log_noise`.
    """

    method: str
    epochs: int
    entries: dict[str, Entry]
    parameters_before: int
    parameters_after: int
    bytes_before: int
    bytes_after: int
    scored_on: str | None
    before: dict[str, float]
    after: dict[str, float]
    learned: dict[str, Tensor]

    @property
    def kept(self) -> float:
        """The share of the compressed parameters' weights that is left and is not 0."""
        entries = self.entries.values()
        return sum(e.nonzero for e in entries) / sum(math.prod(e.shape_before) for e in entries)

    def __repr__(self) -> str:
        totals = [
            [f"on the {self.scored_on} data" if self.scored_on else "", "before", "after"],
            ["parameters", f"{self.parameters_before:,}", f"{self.parameters_after:,}"],
            ["bytes, packed", f"{self.bytes_before:,}", f"{self.bytes_after:,}"],
            *(
                [key, f"{value:.4f}", f"{self.after[key]:.4f}"]
                for key, value in self.before.items()
            ),
        ]
        rows = [["parameter", "shape", "not 0", "bits", "step"]]
        for name, entry in self.entries.items():
            shapes = dict.fromkeys("x".join(map(str, s)) for s in (entry.shape_before, entry.shape))
            left = f"{entry.nonzero / math.prod(entry.shape_before):.1%}"
            step = f"{entry.step:.4g}" if entry.step else "-"
            rows.append([name, " to ".join(shapes) or "1", left, str(entry.bits), step])
        effort = f"{self.epochs} epochs of retraining" if self.epochs else "no retraining"
        title = f"{self.method}, with {effort}: {self.kept:.1%} of the weights are not 0"
        return "\n".join([title, "", *aligned(totals), "", *aligned(rows)])


class Compressed(NamedTuple):
    """`model` is a plain module of the user's own class, in eval mode."""

    model: nn.Module
    report: Report


class Reporter:
    """Measures a draft as it starts, so that data which cannot be scored are refused at once."""

    def __init__(self, draft: Draft, data: Any, validation: Any) -> None:
        self._draft, self._data = draft, data if validation is None else validation
        self._scored_on = "training" if validation is None else "validation"
        self._shapes = {name: own.site.shape for name, own in draft.weights.items()}
        self._parameters = sum(p.numel() for p in draft.skeleton.parameters())
        self._bytes = sum(p.nbytes for p in draft.skeleton.parameters())
        self._before = self._metrics()

    def _metrics(self) -> dict[str, float]:
        return {} if self._data is None else self._draft.as_point().evaluate(self._data)

    def result(self, method: str, compressed: Collection[str], epochs: int) -> Compressed:
        draft, model = self._draft, self._draft.plain()
        parameters = dict(model.named_parameters())
        shrunk = [
            n for n, was in self._shapes.items() if len(was) > 1 and parameters[n].shape != was
        ]
        entries = {
            name: _entry(self._shapes[name], parameter.detach(), draft.steps.get(name))
            for name, parameter in parameters.items()
            if name in compressed or name in shrunk
        }
        sizes = (_packed(entries[n]) if n in entries else p.nbytes for n, p in parameters.items())
        report = Report(
            method,
            epochs,
            entries,
            self._parameters,
            sum(parameter.numel() for parameter in parameters.values()),
            self._bytes,
            sum(sizes),
            None if self._data is None else self._scored_on,
            self._before,
            self._metrics(),
            {name: value.clone() for name, value in draft.learned.items()},
        )
        return Compressed(model, report)


def _entry(shape_before: tuple[int, ...], values: Tensor, step: float | None) -> Entry:
    bits = 8 * values.element_size()
    if step:
        low, high = (round(float(end) / step) for end in values.aminmax())
        bits = 1 + max(high, -low - 1, 0).bit_length()
    return Entry(shape_before, tuple(values.shape), int(values.count_nonzero()), bits, step)


def _packed(entry: Entry) -> int:
    """The least of three layouts: dense, a bitmap with the values, or indices with the values."""
    size = math.prod(entry.shape)
    places = min(size, entry.nonzero * (size - 1).bit_length())
    bits = min(size * entry.bits, places + entry.nonzero * entry.bits)
    return math.ceil(bits / 8) + _STEP_BYTES * bool(entry.step)
