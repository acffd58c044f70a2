"""What a compression returns: the model, and what it gained and lost."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from priorwise.compression.working_copy import WorkingCopy
from priorwise.posterior.summary import aligned

_STEP_BYTES = 4  # a grid's step, in float32


class Entry(NamedTuple):
    """One compressed parameter. On a grid, its values are integers of `bits` bits times `step`."""

    shape_before: tuple[int, ...]
    shape: tuple[int, ...]
    nonzero: int
    bits: int
    step: float | None


@dataclass(frozen=True, repr=False)
class Report:
    """What a compression saved in size and cost in quality. `print` gives it as tables.

    `before` and `after` are the metrics of the mean network and of the compressed one.
    `bytes_after` is what all the parameters would take once packed; the model's tensors are
    ordinary dense ones. `learned` holds the loss's parameters, such as `log_noise`.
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
        ]
        for metric, value in self.before.items():
            totals.append([metric, f"{value:.4f}", f"{self.after[metric]:.4f}"])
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
    """A compressed model and its report. The model is of the user's class, and in eval mode."""

    model: nn.Module
    report: Report


class Reporter:
    """Measures a working copy before compression and again after it, to make the report.

    It is made at the start, so that data which cannot be scored are refused at once.
    """

    def __init__(self, work: WorkingCopy, data: Any, validation: Any) -> None:
        self._work = work
        self._data = data if validation is None else validation
        self._scored_on = "training" if validation is None else "validation"
        self._shapes = {name: state.site.shape for name, state in work.states.items()}
        self._parameters = sum(p.numel() for p in work.template.parameters())
        self._bytes = sum(p.nbytes for p in work.template.parameters())
        self._before = self._metrics()

    def _metrics(self) -> dict[str, float]:
        return {} if self._data is None else self._work.evaluate(self._data)

    def result(self, method: str, compressed: Collection[str], epochs: int) -> Compressed:
        """The final model, with an entry for each matrix that was `compressed` or has shrunk."""
        model = self._work.export()
        entries, bytes_after = {}, 0
        for name, parameter in self._work.model().named_parameters():
            shape_before = self._shapes.get(name, ())
            has_shrunk = len(shape_before) > 1 and parameter.shape != shape_before
            if name in compressed or has_shrunk:
                step = self._work.grid_steps.get(name)
                entries[name] = _entry(shape_before, parameter.detach(), step)
                bytes_after += _packed_bytes(entries[name])
            else:
                bytes_after += parameter.nbytes
        learned = self._work.units.learned(self._work.loss_params)
        report = Report(
            method=method,
            epochs=epochs,
            entries=entries,
            parameters_before=self._parameters,
            parameters_after=sum(p.numel() for p in model.parameters()),
            bytes_before=self._bytes,
            bytes_after=bytes_after,
            scored_on=None if self._data is None else self._scored_on,
            before=self._before,
            after=self._metrics(),
            learned={name: value.clone() for name, value in learned.items()},
        )
        return Compressed(model, report)


def _entry(shape_before: tuple[int, ...], values: Tensor, step: float | None) -> Entry:
    """A parameter's entry. On a grid, it counts only the bits that its integers need."""
    bits = 8 * values.element_size()
    if step:
        low, high = (round(float(end) / step) for end in values.aminmax())
        bits = 1 + max(high, -low - 1, 0).bit_length()
    return Entry(shape_before, tuple(values.shape), int(values.count_nonzero()), bits, step)


def _packed_bytes(entry: Entry) -> int:
    """The size of the smallest of three layouts: dense, bitmap and values, indices and values."""
    size = math.prod(entry.shape)
    values = entry.nonzero * entry.bits
    indices = entry.nonzero * (size - 1).bit_length()
    bits = min(size * entry.bits, size + values, indices + values)
    return math.ceil(bits / 8) + (_STEP_BYTES if entry.step else 0)
