"""A mean-field part, whose weights are drawn one by one from the family's formulas."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import sympy
import torch
from torch import Tensor

from priorwise.calculus import MU, SIGMA
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.update.remainder import feature_places
from priorwise.engine.update.slopes import values_in
from priorwise.formulas import Program, evaluate
from priorwise.kernels.lanes import LaneOperations
from priorwise.objective.block import Site
from priorwise.objective.penalties import Form
from priorwise.training.variational import shards
from priorwise.training.variational.bundle import Bundle, bundles
from priorwise.training.variational.group import Group, Settings
from priorwise.training.variational.passes import passes
from priorwise.training.variational.slots import Slot


def fresh_key() -> int:
    """From torch's global generator, which a checkpoint puts back before it recomputes."""
    return int(torch.randint(2**62, (), device="cpu"))


def _closed_part(forms: Sequence[Form], sites: Sequence[Site]) -> sympy.Expr:
    """A normaliser that the lanes cannot compute, such as Student's, becomes its mean over the
    weights, which leaves the sum as it is."""
    constant, rest = forms[0].closed.as_independent(MU, SIGMA, as_Add=True)
    if Program(constant).runs_on(LaneOperations):
        return forms[0].closed
    like = torch.zeros((), dtype=torch.float64, device="cpu")
    means = [float(evaluate(constant, form.values, like).mean()) for form in forms]
    return rest + statistics.fmean(means, [site.size for site in sites])


class Independent(Group):
    def __init__(
        self, part: ParameterGroup, settings: Sequence[Settings], slots: Sequence[Slot]
    ) -> None:
        forms = part.forms or [Form(sympy.S.Zero)] * len(part.sites)
        places = feature_places(forms)
        settings = [
            {**own, **{f"value {name}": value for name, value in form.values.items()}}
            | {f"feature {index}": by_site[row] for index, by_site in enumerate(places)}
            for row, (own, form) in enumerate(zip(settings, forms, strict=True))
        ]
        super().__init__(part, settings, slots)
        self._formulas = _closed_part(forms, part.sites), forms[0].remainder
        self._features = len(places)
        if part.forms:  # all of it is now in the settings, which follow `to` and `state_dict`
            self.penalty = None

    def sources(
        self, slots: Sequence[Slot], take: Callable[[Tensor], Tensor] = shards.whole
    ) -> Iterator[Bundle]:
        own = passes(self.family, self.sites[0].positive, *self._formulas, self._features)
        return bundles(self, own, slots, take)

    def value(self) -> Tensor:
        if self.penalty is not None:
            return super().value()
        like, own = self.slots[0].tensors()["location"], self.sources(self.slots, shards.local)
        if torch.is_grad_enabled():
            key = 0 if self._formulas[1] == 0 else shards.agreed(fresh_key(), like)
            values = [bundle.draw(key, 1.0)[-1] for bundle in own]
        else:
            values = [self._exact(self.now(*item)) for b in own for item in b.members.items()]
        return shards.summed(functools.reduce(torch.add, values), like)

    def _exact(self, now: Mapping[str, Tensor]) -> Tensor:
        mu = now["location"].exp() if self.sites[0].positive else now["location"]
        form = Form(*self._formulas, values_in(now))
        return form(mu, self.sigma(now), self.family).sum() if mu.numel() else mu.sum()
