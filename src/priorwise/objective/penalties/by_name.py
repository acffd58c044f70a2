"""Different penalties on the parameters of one correlated block."""

from collections.abc import Mapping

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.penalties.base import Penalty
from priorwise.objective.penalties.kl import KL


class ByName(Penalty):
    """KLs to independent priors join into one KL, to the product of those priors."""

    def __init__(self, penalties: Mapping[str, Penalty]) -> None:
        self.penalties = dict(penalties)
        terms = [term for penalty in penalties.values() for _, term in penalty.terms]
        weights = {penalty.entropy_weight for penalty in penalties.values()}
        if len(weights) > 1 or any(t.sees_dependence and not isinstance(t, KL) for t in terms):
            raise ObjectiveError(
                f"The correlated parameters {', '.join(penalties)} have penalties that do not "
                "join into one. Give them the same penalty, or KLs of equal weight."
            )
        self._entropy_weight = weights.pop()

    def value(self, q: Block) -> Tensor:
        each = [self.penalties[own.sites[0].name].value(own) for own in q.marginals()]
        return torch.stack(each).sum() + self._entropy_weight * q.family.dependence(q)

    @property
    def sees_dependence(self) -> bool:
        return self._entropy_weight > 0

    def is_proper_kl(self, site: Site) -> bool:
        return self.penalties[site.name].is_proper_kl(site)

    def __repr__(self) -> str:
        return repr(self.penalties)
