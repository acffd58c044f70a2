"""Different penalties on the parameters of one correlated block."""

from collections.abc import Mapping

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.penalties.base import Penalty
from priorwise.objective.penalties.kl import KL


class ByName(Penalty):
    """KLs to priors on different parameters join into one KL, to the product of those priors."""

    def __init__(self, penalties: Mapping[str, Penalty]) -> None:
        self.penalties = dict(penalties)
        terms = [term for penalty in penalties.values() for _, term in penalty.terms]
        weights = {penalty.entropy_weight for penalty in penalties.values()}
        joint = (term for term in terms if term.sees_dependence or term.entropy_weight)
        if len(weights) > 1 or not all(isinstance(term, KL) for term in joint):
            raise ObjectiveError(
                f"The correlated parameters {', '.join(penalties)} have penalties that do not "
                "join into one. Give them the same penalty, or ungrouped KLs of equal weight."
            )
        self._entropy_weight = weights.pop()

    def value(self, q: Block) -> Tensor:
        owned: dict[Penalty, list[Site]] = {}
        for site in q.sites:
            owned.setdefault(self.penalties[site.name], []).append(site)
        shares = [
            weight * _share(term, q, sites)
            for penalty, sites in owned.items()
            for weight, term in penalty.terms
        ]
        return torch.stack(shares).sum() + self._entropy_weight * q.family.dependence(q)

    @property
    def has_barrier(self) -> bool:
        return any(penalty.has_barrier for penalty in self.penalties.values())

    @property
    def sees_dependence(self) -> bool:
        return self._entropy_weight > 0

    def at_site(self, site: Site) -> Penalty:
        return self.penalties[site.name]

    def is_proper_kl(self, site: Site) -> bool:
        return self.penalties[site.name].is_proper_kl(site)

    def __repr__(self) -> str:
        return repr(self.penalties)


def _share(term: Penalty, q: Block, sites: list[Site]) -> Tensor:
    if isinstance(term, KL):  # its prior may correlate the weights, so it needs their covariance
        return term.share(q, sites)
    places = q.places(sites)
    return term.value(Block(q.family.at(None), tuple(sites), q.mu[places], q.sigma[places]))
