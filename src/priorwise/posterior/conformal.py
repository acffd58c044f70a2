"""Split conformal prediction: intervals and sets whose coverage does not rest on the model.

Every possible target of a row has a *score*, which says how far it lies from the prediction. If a
new row and n held-out rows are exchangeable, the new score is at most the k-th smallest of theirs
with probability at least k / (n + 1) (Vovk, Gammerman and Shafer, 2005). So k = ceil((n + 1) level)
gives a threshold, and the interval or set is all that scores no more. Scores are float64, on a CPU.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.errors import DataError, ObjectiveError, warn

BY_CLASS = "class"
_WORST = 1e300  # the score of an impossible target, which files can hold as they cannot infinity
_ROUNDING = 1e-12


def as_scores(values: Tensor) -> Tensor:
    """Values in the type and on the device of scores."""
    return values.detach().cpu().double()


class Band(NamedTuple):
    """The scores of real targets: their distance from `centre`, in units of `below` or `above`.

    So a calibrated interval is the prediction's own, stretched alike on both sides. It is then cut
    to lie from `least` to `most`, and if the targets are `whole` numbers its ends are too.
    """

    centre: Tensor
    below: Tensor
    above: Tensor
    least: Tensor
    most: Tensor
    whole: bool = False

    @classmethod
    def of(cls, low: Tensor, centre: Tensor, high: Tensor, ends: Any, whole: bool = False) -> Self:
        """From a prediction's quantiles, and the least and the most that a target can be."""
        # A side of no width could never be stretched. A count stands for a unit of the line.
        kind, (low, centre, high) = torch.finfo(centre.dtype), map(as_scores, (low, centre, high))
        narrowest = kind.eps * centre.abs() + kind.tiny
        below, above = (
            (side + whole / 2).maximum(narrowest) for side in (centre - low, high - centre)
        )
        least, most = (as_scores(torch.as_tensor(end)) for end in ends)
        return cls(centre, below, above, least, most, whole)

    def scores(self, target: Tensor) -> Tensor:
        """The least stretch at which each target is inside its interval."""
        under = ((self.centre - target) / self.below).where(target < self.most, 0)
        over = ((target - self.centre) / self.above).where(target > self.least, 0)
        is_possible = (self.least <= target) & (target <= self.most)
        return under.maximum(over).clamp(min=0).where(is_possible, _WORST).nan_to_num(_WORST)

    def interval(self, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """The ends of all that scores at most `thresholds`."""
        stretch, slack = thresholds * (1 + _ROUNDING), _ROUNDING * self.centre.abs() * self.whole
        low, high = self.centre - stretch * self.below, self.centre + stretch * self.above
        if self.whole:
            low, high = (low - slack).ceil(), (high + slack).floor()
        low, high = low.clamp(self.least, self.most), high.clamp(self.least, self.most)
        return low.where(stretch < math.inf, -math.inf), high.where(stretch < math.inf, math.inf)


def class_scores(probs: Tensor) -> Tensor:
    """The odds against each class, which give the smallest sets on average (Sadinle et al., 2019).

    The likeliest class's come from the other classes, since its own probability may round to 1.
    """
    probs = as_scores(probs)
    likeliest = probs.argmax(-1, keepdim=True)
    others = probs.scatter(-1, likeliest, 0.0).sum(-1, keepdim=True)
    return (1 - probs).scatter_(-1, likeliest, others).div_(probs).nan_to_num(_WORST, _WORST)


class HeldOut(NamedTuple):
    """Some held-out rows' scores as (row, target), with NaN for padding, and any labels alike."""

    scores: Tensor
    labels: Tensor | None = None


@dataclass(frozen=True)
class Calibration:
    """The scores of held-out rows, from which thresholds at any level follow.

    Attributes:
        scores: sorted by group, then by target, and then by size.
        counts: how many belong to each group and target.
        groups: the groups' names: the classes if it is `by` them, or None for one group of all.
        by: `BY_CLASS`, or how to find a row's group, as in `grouping`, or else None.
        joint: whether a row has one score, the largest of its targets'.
        samples: the draws of the prediction that was scored.
    """

    scores: Tensor
    counts: Tensor
    groups: tuple[Any, ...] | None = None
    by: Any = None
    joint: bool = False
    samples: int | None = None

    @classmethod
    def of(
        cls,
        parts: Iterable[HeldOut],
        by: Any = None,
        groups: Sequence | None = None,
        joint: bool = False,
    ) -> Self:
        """From the held-out rows in parts, and the name of each row's group if they have any."""
        parts = list(parts)
        if joint and by == BY_CLASS and parts[0].scores.shape[1] > 1:
            raise ObjectiveError(
                "A row with several labels has no one class. Drop `by` or `joint`."
            )
        scores = _joined([_largest(part.scores) if joint else part.scores for part in parts])
        labels = [part.labels for part in parts if part.labels is not None]
        if (
            by is None
            and labels
            and list(groups or ()) == torch.cat([*map(Tensor.flatten, labels)]).tolist()
        ):
            by = BY_CLASS  # the labels themselves, which new rows will not come with
        names, codes = None, torch.zeros(len(scores), 1, dtype=torch.long, device="cpu")
        if by == BY_CLASS:
            if not labels:
                raise ObjectiveError("by='class' needs a prediction of labels. Give other groups.")
            codes = _joined(labels).where(~scores.isnan(), 0)
            names = tuple(range(int(codes.max()) + 1))
        elif groups is not None:
            names = tuple(dict.fromkeys(groups))
            codes = _codes(names, groups, len(scores))[:, None]
        shape, is_counted = (len(names or [None]), scores.shape[1]), ~scores.isnan()
        cells = (codes * shape[1] + torch.arange(shape[1], device="cpu"))[is_counted]
        ranked, order = scores[is_counted].clamp(max=_WORST).sort()
        counts = torch.bincount(cells, minlength=math.prod(shape)).view(shape)
        return cls(ranked[cells[order].argsort(stable=True)], counts, names, by, joint)

    @property
    def has_groups(self) -> bool:
        """Whether a prediction needs to know each row's group."""
        return self.groups is not None and self.by != BY_CLASS

    def thresholds(self, level: float, codes: Tensor) -> Tensor:
        """The threshold of each target, along a new last axis, for groups by their numbers.

        It is infinite where the rows are too few, as for any number beyond the groups'.
        """
        level = number("level", level, above=0, below=1)
        counts = torch.cat([self.counts, 0 * self.counts[:1]])
        starts = counts.flatten().cumsum(0).view_as(counts) - counts
        ranks = ((counts.double() + 1) * level * (1 - _ROUNDING)).ceil().long()
        with_worst = torch.cat([self.scores, self.scores.new_tensor([_WORST])])
        table = with_worst[(starts + ranks - 1).where(ranks <= counts, -1)]
        codes = codes.clamp(max=len(self.counts))
        if (ranks > counts)[codes].any():
            self._warn_of_few_rows(level, counts, codes.unique())
        return table.where(table < _WORST, math.inf)[codes]

    def _warn_of_few_rows(self, level: float, counts: Tensor, codes: Tensor) -> None:
        fewest, place = counts[codes].amin(1).min(0)
        owner, code = "the calibration has", int(codes[place])
        if self.by == BY_CLASS:
            owner = f"class {code} has"
        elif self.groups is not None:
            owner = (
                f"the group {self.groups[code]!r} has"
                if code < len(self.groups)
                else "a new group has"
            )
        needed = math.ceil(level / (1 - level) - 1e-6)
        warn(
            f"Too few rows: a level of {level:g} needs at least {needed} to calibrate on, and "
            f"{owner} {int(fewest)}. So no value or class can be ruled out there. Lower the level, "
            "or calibrate on more rows."
        )

    def __str__(self) -> str:
        text = f"conformal, on {int(self.counts.sum(0).max()):,} rows"
        if self.groups is not None:
            kind = "classes" if self.by == BY_CLASS else "groups"
            text += f", within each of {len(self.groups):,} {kind}"
        return text + ", for all of a row's targets at once" * self.joint

    def to_state(self) -> dict[str, Any]:
        """Plain data, but for the tensor "scores", and for "by" if that is a function."""
        return {
            "scores": self.scores,
            "counts": self.counts.tolist(),
            "groups": self.groups and list(self.groups),
            "by": self.by,
            "joint": self.joint,
            "samples": self.samples,
        }

    def to_plain_state(self) -> dict[str, Any]:
        """The same for a file, which holds no function."""
        return (dataclasses.replace(self, by=None) if callable(self.by) else self).to_state()

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The inverse of `to_state`. The scores may also be a list."""
        scores = torch.as_tensor(state["scores"], dtype=torch.float64).clone()
        counts, groups = (
            torch.tensor(state["counts"], device="cpu"),
            state["groups"] and tuple(state["groups"]),
        )
        if counts.sum() != len(scores) or len(counts) != len(groups or [None]):
            raise ValueError("its calibration's counts do not match its scores")
        return cls(scores, counts, groups, state["by"], state["joint"], state["samples"])


class CalibratedRows(NamedTuple):
    """A calibration, with the group of each predicted row if that is known.

    `warning` is for whoever asks for thresholds.
    """

    calibration: Calibration
    groups: Sequence | None = None
    warning: str = ""

    def select(self, rows: slice) -> "CalibratedRows":
        """The same for some of the rows."""
        return self._replace(groups=self.groups and self.groups[rows])

    def thresholds(self, level: float, shape: torch.Size, classes: int = 0) -> Tensor:
        """The thresholds for targets of this shape, with a last axis for any `classes`."""
        calibration, rows, targets = self.calibration, shape[0], shape[1:].numel()
        if not calibration.joint and targets != calibration.counts.shape[1]:
            raise DataError(
                f"Each of {calibration.counts.shape[1]} targets a row was calibrated, and these "
                f"rows have {targets}. Pad them to one length, or calibrate with joint=True."
            )
        if self.warning:
            warn(self.warning)
        if calibration.by == BY_CLASS:
            found = calibration.thresholds(level, torch.arange(classes, device="cpu")).T
            return found.expand(rows, targets, classes).reshape(*shape, classes)
        if calibration.groups is None:
            found = calibration.thresholds(level, torch.tensor(0, device="cpu"))
        elif self.groups is not None:
            found = calibration.thresholds(level, _codes(calibration.groups, self.groups, rows))
        else:
            warn(
                "The calibration is by group, and these rows' groups are not known, so each gets "
                "the widest threshold of any. Give them with `by` when you predict."
            )
            found = calibration.thresholds(
                level, torch.arange(len(calibration.groups), device="cpu")
            ).amax(0)
        found = found.expand(rows, targets).reshape(shape)
        return found[..., None] if classes else found


def check_count(groups: Sequence | None, rows: int) -> None:
    """Refuses groups that are not one for each row."""
    if groups is not None and len(groups) != rows:
        raise DataError(f"by has {len(groups)} values for {rows} rows. Give one for each.")


def _codes(names: Sequence, groups: Sequence, rows: int) -> Tensor:
    """Each row's place among `names`, or the next for a group that is not there."""
    check_count(groups, rows)
    places = {name: place for place, name in enumerate(names)}
    return torch.tensor([places.get(group, len(names)) for group in groups], device="cpu")


def _largest(scores: Tensor) -> Tensor:
    """Each row's largest score, or NaN if it is all padding."""
    largest = scores.nan_to_num(-1.0).amax(1, keepdim=True)
    return largest.where(largest >= 0, math.nan)


def _joined(parts: Sequence[Any]) -> Tensor:
    if len({part.shape[1] for part in parts}) > 1:
        raise DataError(
            "The batches have different numbers of targets a row, so each cannot be calibrated "
            "alone. Pad them to one length, or pass joint=True."
        )
    return torch.cat(list(parts))
