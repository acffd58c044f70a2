"""The Gaussian that belongs to a network's linearisation around its trained weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from priorwise import calculus
from priorwise._util.checks import count
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Family, Site, antithetic_pairs
from priorwise.objective.families.mean_field import Gaussian
from priorwise.objective.spectral import SpectralCovariance

_STRUCTURES = ("exact", "kronecker")


@dataclass(frozen=True, repr=False)
class Linearised(Family):
    """A Gaussian around trained weights `mu`, which predicts through the linearised network.

        w ~ N(mu, (GGN / factor + prior precision)^-1),     f(x; mu) + J(x) (w - mu)

    J is the Jacobian of the output in the weights, and the GGN is the sum over the rows of
    J' H J, where H is the loss's curvature in the output (Immer, Korzepa and Bauer, 2021). A
    positive parameter takes part through its logarithm, and `mu` is its median.

    Args:
        structure: "exact", or "kronecker" for a block for each layer. By default it is exact
            wherever that is cheap.
        rank: how many directions a Kronecker block resolves among a layer's inputs, and among
            its outputs. A side of up to twice that size is resolved whole.
        rows: the most rows to measure the curvature on. By default it suits the model's size.
    """

    structure: str | None = None
    rank: int = 32
    rows: int | None = None
    is_joint = True
    is_gaussian = True
    is_linearised = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.structure is not None and self.structure not in _STRUCTURES:
            raise ObjectiveError(f"structure must be one of {_STRUCTURES}, not {self.structure!r}.")
        object.__setattr__(self, "rank", count("rank", self.rank))
        if self.rows is not None:
            object.__setattr__(self, "rows", count("rows", self.rows))
        if any(self.sigma_bounds):
            raise ObjectiveError(
                "The curvature sets a linearised Gaussian's scales. To bound them, use Gaussian."
            )

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("gaussian")

    def at(self, site: Site | None) -> Family:
        return Gaussian().at(site)

    def block(self, mu: Tensor, covariance: SpectralCovariance) -> Block:
        """The posterior with this mean and covariance, in the dtype of `mu`."""
        sigma = covariance.sds().to(mu)
        return Block(self, covariance.sites, mu, sigma, covariance.to(mu).extras())

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        rows = (draws + 1) // 2 if antithetic else draws
        noise = q.mu.new_empty(rows, q.size).normal_(generator=generator)
        return antithetic_pairs(noise, -noise, draws) if antithetic else noise

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        return q.from_location(q.location + SpectralCovariance.of(q).deviations(noise))

    def covariance_operator(self, q: Block) -> SpectralCovariance:
        return SpectralCovariance.of(q)

    def dependence(self, q: Block) -> Tensor:
        covariance = SpectralCovariance.of(q)
        return (covariance.variances().log().sum() - covariance.log_det()) / 2

    def std(self, q: Block) -> Tensor:
        return torch.cat([part.family.std(part) for part in q.marginals()])

    def independent_scales(self, q: Block) -> Tensor:
        return SpectralCovariance.of(q).conditional_sds()

    def stacked(self, members: Sequence[Block]) -> Block:
        """An ensemble's block, from those of its members, which must have one structure."""

        def stack(tensors: Sequence[Tensor]) -> Tensor:
            # Exact bases differ in rank. Their eigenvalues end in 0, so zeros pad both.
            width = max(tensor.shape[-1] for tensor in tensors)
            return torch.stack([functional.pad(t, (0, width - t.shape[-1])) for t in tensors])

        extras = {name: stack([q.extras[name] for q in members]) for name in members[0].extras}
        mu, sigma = stack([q.mu for q in members]), stack([q.sigma for q in members])
        return Block(self, members[0].sites, mu, sigma, extras)
