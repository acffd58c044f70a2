"""Mean-field families of other shapes than the Gaussian, each centred on `mu`."""

import functools
from dataclasses import dataclass

import sympy

from priorwise import calculus
from priorwise._util.checks import number
from priorwise.calculus import U
from priorwise.objective.families.mean_field import MeanField, V

_student_t = functools.lru_cache(maxsize=32)(calculus.student_t)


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
    """theta = mu + sigma * z, with z Student-t. Above 2, `df` gives it a finite variance."""

    df: float = 5.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "df", number("df", self.df, above=2, below=1000))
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
