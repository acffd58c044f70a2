"""Families in which the weights are independent."""

from dataclasses import dataclass

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import U
from priorwise.formulas import Operations, TensorOperations, program
from priorwise.objective.block import Block, Site
from priorwise.objective.families.base import Family, paired

V = sympy.Symbol("v", positive=True)  # like U, uniform on (0, 1), and independent of it
EDGE = 2.0**-24  # in float32, 1 - U would round to 1 below this


class MeanField(Family):
    """Independent weights, each a formula of `mu`, `sigma` and its own noise.

    Because all of it is formulas, these families train on the fused path.
    """

    is_mean_field = True

    @property
    def noise_formulas(self) -> tuple[sympy.Expr, sympy.Expr]:
        """The standard noise and its mirror image, in terms of `U` and `V`."""
        quantile: sympy.Expr = self.marginal.quantile
        return quantile, quantile.subs(U, 1 - U)

    @property
    def noise_variance(self) -> float | None:
        variance = self.marginal.variance
        return float(variance) if self.marginal.has_scale and variance.is_finite else None

    def steadied(self, slopes: list[Tensor], noise: Tensor) -> list[Tensor]:
        variance = self.noise_variance
        return [slopes[0] * noise.square().mean(0) / variance] if variance else slopes

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        shape = ((draws + 1) // 2 if antithetic else draws, len(q.mu))
        pair = self._noise_pair(shape, q.mu, generator)
        return paired(pair[0], pair[1], draws) if antithetic else pair[0]

    def _noise_pair(
        self, shape: tuple[int, int], like: Tensor, generator: torch.Generator | None
    ) -> list[Tensor]:
        ops = TensorOperations(like.dtype, like.device)
        formulas = program(*self.noise_formulas)
        uniforms = {
            name: inside_unit(ops, like.new_empty(shape).uniform_(generator=generator))
            for name in formulas.inputs
        }
        return [ops.lift(noise).expand(shape) for noise in formulas(ops, uniforms)]

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        ops = TensorOperations(q.mu.dtype, q.mu.device)
        values = {"mu": q.mu, "sigma": q.sigma, calculus.Z.name: noise}
        return program(self.marginal.weight)(ops, values)[0].expand(noise.shape)


def inside_unit(ops: Operations, uniform: Tensor) -> Tensor:
    """Keeps a uniform number off 0 and 1, where quantiles are infinite."""
    return ops.minimum(ops.maximum(uniform, EDGE), 1 - EDGE)


class _NormalNoise(MeanField):
    @property
    def noise_formulas(self) -> tuple[sympy.Expr, sympy.Expr]:
        box_muller = sympy.sqrt(-2 * sympy.log(U), evaluate=False) * sympy.cos(2 * sympy.pi * V)
        return box_muller, -box_muller

    def _noise_pair(
        self, shape: tuple[int, int], like: Tensor, generator: torch.Generator | None
    ) -> list[Tensor]:
        noise = like.new_empty(shape).normal_(generator=generator)
        return [noise, -noise]


@dataclass(frozen=True, repr=False)
class Gaussian(_NormalNoise):
    """theta = mu + sigma * z, with z standard normal. On a positive parameter it is LogNormal."""

    is_gaussian = True

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("gaussian")

    def at(self, site: Site | None) -> Family:
        if site is None or not site.positive:
            return self
        return LogNormal(sigma=self.sigma, min_sigma=self.min_sigma, max_sigma=self.max_sigma)


@dataclass(frozen=True, repr=False)
class LogNormal(_NormalNoise):
    """theta = mu * exp(sigma * z), with z standard normal: for positive parameters."""

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("lognormal")

    def mean(self, q: Block) -> Tensor:
        return q.mu * (q.sigma**2 / 2).exp()

    def std(self, q: Block) -> Tensor:
        return self.mean(q) * (q.sigma**2).expm1().sqrt()


@dataclass(frozen=True, repr=False)
class Dirac(MeanField):
    """theta = mu: ordinary penalised training, which with a KL finds the posterior's mode."""

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("dirac")

    @property
    def noise_formulas(self) -> tuple[sympy.Expr, sympy.Expr]:
        return sympy.S.Zero, sympy.S.Zero

    def std(self, q: Block) -> Tensor:
        return torch.zeros_like(q.mu)
