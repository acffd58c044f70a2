"""The variational families, each a weight as a formula of `mu`, `sigma` and a standard noise.

A `Family` holds what the theorems need of it: the entropy H(q), and the moments and moment
generating function of its noise, which give E_q[f(theta)].
"""

import difflib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import sympy
from sympy import EulerGamma, exp, log, oo, pi

from priorwise.calculus.formula.algebra import rational
from priorwise.calculus.formula.grammar import loggamma, polygamma
from priorwise.calculus.formula.symbols import MU, SIGMA, S, U, Z
from priorwise.errors import ObjectiveError

_0, _1 = sympy.S.Zero, sympy.S.One


@dataclass(frozen=True, repr=False)
class Family:
    """A family of posteriors q(theta; mu, sigma), described by formulas.

    In a location family theta = mu + N, and in a `multiplicative` one theta = mu * exp(N), for a
    noise N made from the standard noise `Z`. Taking logarithms turns the second kind into the
    first, and its Mellin transform into `mgf`, so one calculus serves both.

    >>> get_family("laplace").entropy
    log(sigma) + log(2) + 1
    """

    name: str
    log_density: sympy.Expr | None  # of Z; None for Dirac and for a bare characteristic function
    entropy: sympy.Expr  # of theta
    variance: sympy.Expr  # of Z
    mgf: sympy.Expr | None  # E[exp(S*N)]
    # E[Z**k], which is `oo` where it is infinite.
    moment: Callable[[int], sympy.Expr] | None = field(default=None, compare=False)
    weight: sympy.Expr = MU + SIGMA * Z  # theta
    support: tuple[sympy.Expr, sympy.Expr] = (-oo, oo)  # of Z
    quantile: sympy.Expr | None = None  # of Z, in U
    multiplicative: bool = False
    # Smoothing by N makes any function analytic within this many sigma of the real line.
    analytic_width: sympy.Expr = _0
    smooth: bool = True  # whether the density has derivatives of every order
    invertible: bool | None = True  # whether the characteristic function is never 0, if known
    entropy_is_known: bool = True  # or only up to a constant
    caveat: str = ""  # how it falls short of the theorem's assumption, if it does

    @property
    def has_scale(self) -> bool:
        """Whether it has a `sigma`. A point mass and a Gamma of fixed shape have none."""
        return self.entropy.has(SIGMA)

    @property
    def is_point(self) -> bool:
        """Whether q is a point mass at `mu`."""
        return self.weight == MU

    @property
    def is_gaussian(self) -> bool:
        """Whether the noise N is Gaussian, as it is in the log-normal family too."""
        return self.mgf == GAUSSIAN.mgf

    def entropy_at(self, sigma: sympy.Expr | int) -> sympy.Expr:
        """The entropy H(q) at this scale."""
        return self.entropy.xreplace({SIGMA: sigma})

    def __repr__(self) -> str:
        return self.name


# The moments E[Z**k] of each family's standard noise.


def gaussian_moment(k: int) -> sympy.Expr:
    return sympy.Integer(0 if k % 2 else math.prod(range(1, k, 2)))


def laplace_moment(k: int) -> sympy.Expr:
    return sympy.Integer(0 if k % 2 else math.factorial(k))


def uniform_moment(k: int) -> sympy.Expr:
    return _0 if k % 2 else sympy.Rational(1, k + 1)


def logistic_moment(k: int) -> sympy.Expr:
    return _0 if k % 2 else sympy.pi**k * abs((2**k - 2) * sympy.bernoulli(k))


@functools.cache
def gumbel_moment(k: int) -> sympy.Expr:
    """E[Z**k] for a centred Gumbel, from its cumulants (j - 1)! zeta(j) for j > 1."""
    if k == 0:
        return _1
    orders = range(2, k + 1)
    summands = (math.perm(k - 1, j - 1) * sympy.zeta(j) * gumbel_moment(k - j) for j in orders)
    return sympy.expand(sympy.Add(*summands))


def student_t_moment(df: sympy.Rational, k: int) -> sympy.Expr:
    if k >= df:
        return sympy.oo
    return gaussian_moment(k) * sympy.Mul(*(df / (df - 2 * j) for j in range(1, k // 2 + 1)))


def student_t_characteristic(df: sympy.Rational, t: sympy.Expr) -> sympy.Expr:
    """Student's characteristic function at the positive frequency t / sqrt(df).

    Its Bessel function is elementary for odd df.
    """
    if not df.is_odd:
        return 2 * (t / 2) ** (df / 2) * sympy.besselk(df / 2, t) / sympy.gamma(df / 2)
    n = int(df) // 2
    weights = (sympy.Rational(math.comb(n, j), math.perm(2 * n, j)) for j in range(n + 1))
    return sympy.exp(-t) * sympy.Add(*(w * (2 * t) ** j for j, w in enumerate(weights)))


GAUSSIAN = Family(
    "gaussian",
    log_density=-(Z**2) / 2 - log(2 * pi) / 2,
    entropy=log(SIGMA) + (1 + log(2 * pi)) / 2,
    variance=_1,
    mgf=exp(SIGMA**2 * S**2 / 2),
    moment=gaussian_moment,
    analytic_width=oo,
)
DIRAC = Family(
    "dirac",
    log_density=None,
    entropy=_0,
    variance=_0,
    mgf=_1,
    weight=MU,
    support=(_0, _0),
    quantile=_0,
    smooth=False,
    caveat="a point mass has no density, so its infinite entropy is left out as a constant",
)
LAPLACE = Family(
    "laplace",
    log_density=-abs(Z) - log(2),
    entropy=log(SIGMA) + 1 + log(2),
    variance=2 * _1,
    mgf=1 / (1 - SIGMA**2 * S**2),
    moment=laplace_moment,
    quantile=sympy.sign(1 - 2 * U) * log(2 * sympy.Min(U, 1 - U, evaluate=False)),
    smooth=False,
    caveat="its density has a kink",
)
LOGISTIC = Family(
    "logistic",
    log_density=-abs(Z) - 2 * log(1 + exp(-abs(Z))),
    entropy=log(SIGMA) + 2,
    variance=pi**2 / 3,
    mgf=pi * SIGMA * S / sympy.sin(pi * SIGMA * S),
    moment=logistic_moment,
    quantile=log(U) - log(1 - U),
    analytic_width=pi,
)
UNIFORM = Family(
    "uniform",
    log_density=-log(2),
    entropy=log(SIGMA) + log(2),
    variance=_1 / 3,
    mgf=sympy.sinh(SIGMA * S) / (SIGMA * S),
    moment=uniform_moment,
    support=(-_1, _1),
    quantile=2 * U - 1,
    smooth=False,
    invertible=False,
    caveat="its density has jumps and its characteristic function has zeros",
)
GUMBEL = Family(
    "gumbel",
    log_density=-(Z + EulerGamma) - exp(-(Z + EulerGamma)),
    entropy=log(SIGMA) + 1 + EulerGamma,
    variance=pi**2 / 6,
    mgf=sympy.gamma(1 - SIGMA * S) * exp(-EulerGamma * SIGMA * S),
    moment=gumbel_moment,
    quantile=-log(-log(U)) - EulerGamma,
    analytic_width=pi / 2,
)
LOGNORMAL = Family(
    "lognormal",
    log_density=GAUSSIAN.log_density,
    entropy=GAUSSIAN.entropy + log(MU),
    variance=_1,
    mgf=GAUSSIAN.mgf,
    moment=gaussian_moment,
    weight=MU * exp(SIGMA * Z),
    multiplicative=True,
    analytic_width=oo,
)


def student_t(df: float) -> Family:
    """The family theta = mu + sigma * z, with z Student-t.

    Only the powers of theta below `df` have an expectation.
    """
    nu = _checked_parameter("df", df)
    half, t = (nu + 1) / 2, -sympy.I * sympy.sqrt(nu) * SIGMA * S
    log_beta = loggamma(nu / 2) - loggamma(half) + log(pi) / 2
    digammas = polygamma(0, half) - polygamma(0, nu / 2)
    return Family(
        f"student-t({float(nu):g})",
        log_density=-half * log(1 + Z**2 / nu) - log(nu) / 2 - log_beta,
        entropy=log(SIGMA) + half * digammas + log(nu) / 2 + log_beta,
        variance=nu / (nu - 2) if nu > 2 else oo,
        mgf=student_t_characteristic(nu, t) if nu <= 30 else None,
        moment=functools.partial(student_t_moment, nu),
        analytic_width=sympy.sqrt(nu),
        caveat="its tails decay only as a power",
    )


def gamma(shape: float | None = None) -> Family:
    """The family theta = mu * z, with z Gamma-distributed with mean 1.

    Without a `shape`, sigma is z's standard deviation, so the shape is 1/sigma**2.
    """
    k = 1 / SIGMA**2 if shape is None else _checked_parameter("shape", shape)
    return Family(
        "gamma" if shape is None else f"gamma({float(k):g})",
        log_density=k * log(k) - loggamma(k) + (k - 1) * log(Z) - k * Z,
        entropy=log(MU) + k - log(k) + loggamma(k) + (1 - k) * polygamma(0, k),
        variance=1 / k,
        mgf=sympy.gamma(k + S) / (sympy.gamma(k) * k**S),
        weight=MU * Z,
        support=(_0, oo),
        multiplicative=True,
    )


def _checked_parameter(name: str, value: float) -> sympy.Rational:
    if not (isinstance(value, int | float) and math.isfinite(value) and 0 < value <= 1000):
        raise ObjectiveError(f"{name} must be a number above 0 and up to 1000, not {value!r}.")
    return rational(value)


_NAMED = {f.name: f for f in (GAUSSIAN, DIRAC, LAPLACE, LOGISTIC, UNIFORM, GUMBEL, LOGNORMAL)}
_ALIASES = {"normal": "gaussian", "log-normal": "lognormal", "map": "dirac"}
_WITH_PARAMETER: dict[str, Callable[[float], Family]] = {"student-t": student_t, "gamma": gamma}
FAMILY_NAMES = (*_NAMED, "student-t(DF)", "gamma", "gamma(SHAPE)")


def get_family(family: str | Family) -> Family:
    """A family from its name, such as "gaussian", "student-t(5)" or "gamma(3)"."""
    if isinstance(family, Family):
        return family
    name = str(family).strip().lower().replace("_", "-")
    name = _ALIASES.get(name, name)
    if name in _NAMED:
        return _NAMED[name]
    if name == "gamma":
        return gamma()
    stem, _, parameter = name.removesuffix(")").partition("(")
    if stem in _WITH_PARAMETER and parameter.replace(".", "", 1).isdecimal():
        return _WITH_PARAMETER[stem](float(parameter))
    nearest = difflib.get_close_matches(name, FAMILY_NAMES, 1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    raise ObjectiveError(
        f"Unknown family {family!r}.{hint} The families are {', '.join(FAMILY_NAMES)}."
    )


def checked_scale(sigma: float) -> sympy.Rational:
    """A user's fixed `sigma` as an exact number. It must be positive and finite."""
    try:
        usable = not isinstance(sigma, str | bytes) and 0 < float(sigma) < math.inf
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise ObjectiveError(
            f"A fixed sigma must be a positive number, not {sigma!r}. "
            "For no spread at all, use the dirac family."
        )
    return rational(sigma)


def require_gaussian(family: Family) -> None:
    """Refuses any family but the Gaussian, the only one that may have a covariance."""
    if family != GAUSSIAN:
        raise ObjectiveError(
            f"Only the gaussian family has a covariance Sigma, and this is {family}."
        )
