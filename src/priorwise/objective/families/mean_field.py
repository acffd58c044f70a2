"""Families in which the weights are independent.

Those under `MeanField` draw a weight by a formula, so they train in the fused kernel. `Gamma` and
`FromDensity` compute a quantile numerically, so autograd trains them.
"""

import functools
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util import checks
from priorwise.calculus import U
from priorwise.errors import ObjectiveError
from priorwise.formulas import Operations, TensorOperations, program
from priorwise.objective.block import Block, Family, Site, antithetic_pairs
from priorwise.objective.covariance import Covariance, DiagonalPlusLowRank
from priorwise.quadrature.table import noise_table

V = sympy.Symbol("v", positive=True)  # like U, uniform on (0, 1), and independent of it
_EDGE = 2.0**-24  # in float32, 1 - U would round to 1 below this
_DIFFERENCE_STEP = 1e-5  # relative, in sigma
_SMALLEST_GAMMA_DRAW = 1e-30
_CDF_CELLS = 2**15

# The calculus derives these anew at each call, and `marginal` is read at each step.
_student_t = functools.lru_cache(maxsize=32)(calculus.student_t)
_gamma = functools.cache(calculus.gamma)
_from_density = functools.lru_cache(maxsize=32)(calculus.from_density)


class MeanField(Family):
    """A family of independent weights, each a formula of `mu`, `sigma` and a standard noise.

    A subclass defines `marginal`, with a `quantile`, and trains in the fused kernel.

    >>> import dataclasses
    >>> secant = calculus.from_density("1/cosh(z)")
    >>> secant = dataclasses.replace(secant, quantile=sympy.log(sympy.tan(sympy.pi * U / 2)))
    >>> class HyperbolicSecant(MeanField):
    ...     marginal = secant
    >>> HyperbolicSecant().noise_formulas[0]
    log(tan(pi*u/2))
    """

    is_mean_field = True

    @property
    def noise_formulas(self) -> tuple[sympy.Expr, sympy.Expr]:
        """The standard noise and its antithetic partner, in the uniform numbers `U` and `V`."""
        quantile: sympy.Expr = self.marginal.quantile
        return quantile, quantile.subs(U, 1 - U)

    @property
    def noise_variance(self) -> float | None:
        """The variance of the standard noise. None if it is infinite, or there is no scale."""
        variance = self.marginal.variance
        return float(variance) if self.marginal.has_scale and variance.is_finite else None

    def steadied(self, grads: list[Tensor], noise: Tensor) -> list[Tensor]:
        variance = self.noise_variance
        return [grads[0] * noise.square().mean(0) / variance] if variance else grads

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        shape = ((draws + 1) // 2 if antithetic else draws, len(q.mu))
        pair = self._noise_pair(shape, q.mu, generator)
        return antithetic_pairs(pair[0], pair[1], draws) if antithetic else pair[0]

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
    return ops.minimum(ops.maximum(uniform, _EDGE), 1 - _EDGE)


class _NormalNoise(MeanField):
    """The families whose noise is standard normal. Kernels make it by Box and Muller's method."""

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
    """The default family: theta = mu + sigma * z, with z standard normal.

    On a positive parameter it is `LogNormal`.
    """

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
    """A point mass, theta = mu. This is ordinary penalised training.

    With a KL it finds the mode of the posterior.
    """

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("dirac")

    @property
    def noise_formulas(self) -> tuple[sympy.Expr, sympy.Expr]:
        return sympy.S.Zero, sympy.S.Zero

    def std(self, q: Block) -> Tensor:
        return torch.zeros_like(q.mu)


@dataclass(frozen=True, repr=False)
class Particles(Dirac):
    """`count` copies of the weights, which follow the objective's Wasserstein gradient flow.

    The penalty picks the method (Wild et al., 2023): none gives a deep ensemble, a KL a Langevin
    ensemble, and a KL plus an MMD a repulsive one.
    """

    count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "count", checks.count("The number of particles", self.count))

    @property
    def particles(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"Particles({self.count})"


@dataclass(frozen=True, repr=False)
class Laplace(MeanField):
    """theta = mu + sigma * z, with z of density exp(-abs(z)) / 2."""

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("laplace")


@dataclass(frozen=True, repr=False)
class Logistic(MeanField):
    """theta = mu + sigma * z, with z standard logistic."""

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("logistic")


@dataclass(frozen=True, repr=False)
class Uniform(MeanField):
    """theta is uniform between mu - sigma and mu + sigma."""

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("uniform")


@dataclass(frozen=True, repr=False)
class Gumbel(MeanField):
    """theta = mu + sigma * z, with z standard Gumbel less its mean: skewed to the right."""

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("gumbel")


@dataclass(frozen=True, repr=False)
class StudentT(MeanField):
    """theta = mu + sigma * z, with z Student-t. `df` must be above 2, for a finite variance."""

    df: float = 5.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "df", checks.number("df", self.df, above=2, below=1000))
        super().__post_init__()

    @property
    def marginal(self) -> calculus.Family:
        return _student_t(self.df)

    @property
    def noise_formulas(self) -> tuple[sympy.Expr, sympy.Expr]:
        df = sympy.Rational(repr(self.df))
        # The polar method of Bailey (1994), which tends to Box and Muller's as df grows.
        squared_radius = df * sympy.Max(
            sympy.exp(-2 * sympy.log(U) / df, evaluate=False) - 1, 0, evaluate=False
        )
        polar = sympy.sqrt(squared_radius, evaluate=False) * sympy.cos(2 * sympy.pi * V)
        return polar, -polar


class _ByQuantile(Family):
    """The families whose noise is each weight's quantile level, uniform between 0 and 1."""

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        rows = (draws + 1) // 2 if antithetic else draws
        level = q.mu.new_empty(rows, len(q.mu)).uniform_(_EDGE, 1 - _EDGE, generator=generator)
        return antithetic_pairs(level, 1 - level, draws) if antithetic else level


@dataclass(frozen=True, repr=False)
class Gamma(_ByQuantile):
    """theta = mu * z, with z Gamma of mean 1 and sd `sigma`: for positive parameters."""

    sigma_range = (1e-4, 10.0)

    @property
    def marginal(self) -> calculus.Family:
        return _gamma()

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        sigma = q.sigma.detach()
        z = _gamma_quantile(noise, sigma, 0.0).to(sigma)
        if q.sigma.requires_grad:  # no library differentiates the quantile in the shape
            above = _gamma_quantile(noise, sigma, _DIFFERENCE_STEP)
            below = _gamma_quantile(noise, sigma, -_DIFFERENCE_STEP)
            grad_log_sigma = ((above - below) / (2 * _DIFFERENCE_STEP)).to(sigma)
            z = z + grad_log_sigma * (q.sigma / sigma - 1)
        return q.mu * z

    def covariance(self, q: Block) -> Covariance:
        return DiagonalPlusLowRank(self.std(q) ** 2, q.mu.new_zeros(len(q.mu), 0))

    def std(self, q: Block) -> Tensor:
        return q.mu * q.sigma


def _gamma_quantile(level: Tensor, sigma: Tensor, step: float) -> Tensor:
    """The quantile of the Gamma distribution of mean 1 and sd sigma * (1 + step)."""
    from scipy.special import gammaincinv  # slow to import

    shape = (sigma.cpu().double().numpy() * (1 + step)) ** -2
    z = gammaincinv(shape, level.cpu().double().numpy()) / shape
    return torch.from_numpy(z).clamp(min=_SMALLEST_GAMMA_DRAW)


@dataclass(frozen=True, repr=False)
class FromDensity(_ByQuantile):
    """theta = mu + sigma * z, for a density in `z` that is normalised and centred here.

    >>> FromDensity("max(1 - abs(z), 0)").marginal.variance
    1/6
    """

    density: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.marginal.variance.is_finite:
            raise ObjectiveError(f"{self.density} has no variance. Give it lighter tails.")

    @property
    def marginal(self) -> calculus.Family:
        return _from_density(self.density)

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        levels, points = _tabulated_cdf(self.marginal)
        level = noise.cpu().double()
        cell = torch.searchsorted(levels, level.contiguous()).clamp(1, _CDF_CELLS)
        fraction = (level - levels[cell - 1]) / (levels[cell] - levels[cell - 1])
        return q.mu + q.sigma * torch.lerp(points[cell - 1], points[cell], fraction).to(noise)


@functools.lru_cache(maxsize=32)
def _tabulated_cdf(family: calculus.Family) -> tuple[Tensor, Tensor]:
    """The noise's cdf and its grid, which is fine in the centre and reaches 10,000 sds."""
    spread = float(family.variance) ** 0.5
    ends = torch.tensor(
        [float(end) / spread for end in family.support], dtype=torch.float64, device="cpu"
    )
    low, high = ends.clamp(-1e4, 1e4).asinh()
    points = (
        spread * torch.linspace(low, high, _CDF_CELLS + 1, dtype=torch.float64, device="cpu").sinh()
    )
    return noise_table(family).cdf(points), points
