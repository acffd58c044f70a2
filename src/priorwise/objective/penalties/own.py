"""The penalty of a parameter whose prior is written into its `pw.Model`."""

from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.penalties.penalty import Penalty


class OwnPriors(Penalty):
    """The KL to a model's own priors. It is only a marker: the exact solver evaluates them."""

    def value(self, q: Block) -> Tensor:
        raise ObjectiveError(
            f"The model's own prior for {q.sites[0].name!r} cannot be trained by gradient steps. "
            "Use pw.fit with `family` left out, 'full' or pw.Particles, and without `members`, "
            "`start`, `random`, `callbacks` or `checkpoint`. With family='gaussian', a prior must "
            "be a fixed distribution of one real or positive number."
        )

    @property
    def entropy_weight(self) -> float:
        return 1.0

    @property
    def is_on_points(self) -> bool:
        return True

    def is_proper_kl(self, site: Site) -> bool:
        return True

    def __repr__(self) -> str:
        return "KL(the model's priors)"
