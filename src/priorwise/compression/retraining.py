"""Fits a draft again between the stages of its compression."""

import glob
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.distributions import LogNormal, Normal

from priorwise._util.checks import count, number
from priorwise._util.patterns import assign
from priorwise.compression.draft import Draft, Weights
from priorwise.compression.norms import keep_frozen_norms, refresh_norms
from priorwise.compression.pull import Pull, slack
from priorwise.engine.recipe import BATCH_SIZE
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.pretrained import detect_pretrained
from priorwise.models.replica import aliases
from priorwise.objective.penalties import KL, Penalty
from priorwise.objective.penalties.base import as_penalty
from priorwise.objective.priors import FanIn, Pretrained
from priorwise.training.fit import fit

_FEWEST_EPOCHS, _FEWEST_STEPS = 10, 500
_PASSED_ON = ("sample_weight", "batch_size", "lr", "draws", "pretrained", "autocast", "progress")
_OPTIONS = ("epochs", "penalty", "factor", "seed", *_PASSED_ON)


class Retraining:
    """With no data it has no epochs, and a stage only compresses."""

    def __init__(self, draft: Draft, data: Any, options: Mapping[str, Any]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        for name in given:
            if name not in _OPTIONS:
                raise ObjectiveError(
                    f"{name!r} is no option here. Retraining takes {', '.join(_OPTIONS)}."
                )
            if data is None and name not in ("seed", "progress"):
                raise ObjectiveError(f"{name} is for retraining. Give the training data as `data`.")
        record = draft.posterior.record
        if data is None or "epochs" in given:
            self._epochs = count("epochs", given.get("epochs", 0), least=0)
        else:
            size = count("batch_size", given.get("batch_size", BATCH_SIZE))
            enough = math.ceil(_FEWEST_STEPS / draft.source(data).epoch(size)[0])
            self._epochs = max(record.epochs, _FEWEST_EPOCHS, enough)
        self.spent = 0
        self._draft, self._data, self._penalty = draft, data, given.get("penalty")
        self._factor = number("factor", given.get("factor", record.factor))
        if self._factor < 0:
            raise ObjectiveError(f"factor must be 0 or more, not {self._factor:g}.")
        self._seeds = itertools.count(count("seed", given.get("seed", record.seed), least=0) + 1)
        self._passed_on = {name: given[name] for name in _PASSED_ON if name in given}
        if self._epochs and "pretrained" not in given:
            self._passed_on["pretrained"] = _pretrained(draft)

    def stages(self, shares: Sequence[float]) -> list[tuple[int, int]]:
        """The index and epochs of each stage that gets any. The last stage is always there."""
        left = [sum(shares[index:]) / sum(shares) for index in range(len(shares) + 1)]
        marks = [max(round(self._epochs * share), bool(share and self._epochs)) for share in left]
        spans = (start - end for start, end in itertools.pairwise(marks))
        return [(i, epochs) for i, epochs in enumerate(spans) if epochs] or [(len(shares) - 1, 0)]

    def run(self, epochs: int, pulled: Collection[str], strength: float = 0.0) -> None:
        """Trains with a `Pull` on the named parameters."""
        if not epochs:
            return
        draft, self.spent = self._draft, self.spent + epochs
        weights = {glob.escape(name): own for name, own in draft.weights.items()}
        sigmas = {
            name: own.sigma.masked_fill(own.removed, slack(own))
            for name, own in weights.items()
            if own.has_spread
        }
        fitted = fit(
            keep_frozen_norms(draft.model().train()),
            self._data,
            loss=draft.posterior.loss,
            penalty=self._penalties(pulled, strength),
            family={name: own.family for name, own in weights.items()},
            factor=self._factor or 1.0,
            init_sigma=sigmas or None,
            epochs=epochs,
            distributed=False,
            seed=next(self._seeds),
            **self._passed_on,
        )
        if fitted.record.ending == "interrupted":  # half a compression is no result
            raise KeyboardInterrupt
        draft.absorb(fitted)

    def finish(self) -> None:
        if self._data is not None:
            refresh_norms(self._draft, self._data, next(self._seeds))

    def _penalties(self, pulled: Collection[str], strength: float) -> dict[str, Penalty]:
        draft, bases = self._draft, self._bases()
        weights = {name: draft.weights[name] for name in pulled}
        pull = Pull(weights, self._factor or 1.0, draft.steps, strength)
        # Parameters that share a penalty object share one pass of the optimiser.
        sums = {base: base + pull for base in bases.values()}
        return {glob.escape(n): sums[base] if n in pulled else base for n, base in bases.items()}

    def _bases(self) -> dict[str, Penalty]:
        draft = self._draft
        if not self._factor:
            return dict.fromkeys(draft.weights, Penalty("0"))
        given = self._penalty if isinstance(self._penalty, Mapping) else {"*": self._penalty}
        chosen = {pattern: as_penalty(own) for pattern, own in given.items() if own is not None}
        usual = _usual_penalties(draft, bool(chosen), self._passed_on["pretrained"] is not False)
        return usual | assign(chosen, aliases(draft.skeleton))


def _usual_penalties(draft: Draft, given: bool, stay_near: bool) -> dict[str, Penalty]:
    """Those of `fit`, unless the posterior had another that has not been `given` again."""
    fan_in, positive = KL(FanIn()), KL(LogNormal(0.0, 1.0))
    near = KL(Pretrained({name: own.origin for name, own in draft.weights.items()}))
    is_default = given or draft.posterior.record.had_default_penalty

    def usual(own: Weights) -> Penalty:
        if own.site.pretrained and not own.site.positive:
            return near if stay_near else _around_origin(own)
        if not is_default:
            return _around_origin(own)
        return positive if own.site.positive else fan_in

    return {name: usual(own) for name, own in draft.weights.items()}


def _pretrained(draft: Draft) -> list[str] | bool:
    """As in the first fit. Left to look, `fit` would now find every parameter trained."""
    frozen = detect_pretrained(draft.skeleton).pretrained - set(draft.weights)
    names = [name for name, own in draft.weights.items() if own.site.pretrained]
    return [glob.escape(name) for name in (*names, *sorted(frozen))] or False


def _around_origin(weights: Weights) -> Penalty:
    """For a penalty that was only recorded as text. A wide prior at the fitted means neither
    forgets what that penalty knew nor counts the data twice."""
    origin, site = weights.origin, weights.site
    if site.positive:
        return KL(LogNormal(origin.log(), origin.new_ones(())))
    size = max(float((origin - site.centre).square().mean().sqrt()), float(weights.sigma.max()))
    return KL(Normal(origin, origin.new_tensor(size or site.spread)))
