"""The user's family, scale and penalty, as the families and formulas that the calculus takes."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.checks import number
from priorwise.calculus import THETA
from priorwise.calculus.formula import symbols
from priorwise.calculus.formula.algebra import rational
from priorwise.errors import ObjectiveError
from priorwise.objective.families import Family, MeanField, as_family
from priorwise.objective.penalties import Penalty

_MOST_COUPLED = 16  # weights of a multivariate normal that is written out as a formula


def read_setting(family: Any, sigma: float | None) -> tuple[calculus.Family, float | None]:
    """The calculus's family for one weight, and the fixed scale if there is one.

    `family` is a name, one of `pw.families`, or one of the calculus's.
    """
    if sigma is not None:
        sigma = number("sigma", sigma, above=0)
    if isinstance(family, str) and family.strip().lower().replace("_", "-") in ("low-rank", "full"):
        family = as_family(family)
    if isinstance(family, Family):
        if sigma and family.sigma and sigma != family.sigma:
            raise ObjectiveError(f"{family!r} already fixes sigma. Leave sigma={sigma:g} out.")
        sigma = sigma or family.sigma
        family = family.at(None).marginal
    family = calculus.get_family(family)
    if sigma and not family.has_scale:
        raise ObjectiveError(f"The {family} family has no sigma. Leave sigma out.")
    return family, sigma


def trainable(family: calculus.Family, sigma: float | None = None) -> Family:
    """The reverse of `read_setting`: one of the calculus's families, as penalties take it."""
    with contextlib.suppress(ObjectiveError):
        if (named := as_family(str(family))).marginal == family:
            return dataclasses.replace(named, sigma=sigma)
    return _Given(family, sigma=sigma)


@dataclass(frozen=True, repr=False)
class _Given(MeanField):
    """The mean-field family of a marginal that has no name in `pw.families`."""

    given: calculus.Family

    @property
    def marginal(self) -> calculus.Family:
        return self.given

    def __repr__(self) -> str:
        return repr(str(self.given))


def log_jacobian(family: calculus.Family) -> sympy.Expr:
    """The term in theta that the entropy holds: log(theta) for multipliers, and otherwise 0."""
    return sympy.log(THETA) if family.multiplicative else sympy.S.Zero


def analyse_penalty(
    penalty: Penalty, family: calculus.Family, sigma: float | None, **options: Any
) -> calculus.Analysis | None:
    """The calculus's analysis of a penalty, or None if one of its terms has no formula.

    Its KLs are passed on by their priors, so that the calculus need not recover those.
    """
    closed = remainder = log_priors = temperature = sympy.S.Zero
    for given_weight, term in penalty.terms:
        weight = rational(given_weight)
        if term.kl_prior is not None:
            log_prior = log_prior_formula(term, family)
            if log_prior is None:
                return None
            log_priors += weight * log_prior
            temperature += weight
        elif term.given_formula is not None:
            closed += weight * term.given_formula
        elif form := term.form(trainable(family, sigma), None):
            closed += weight * _with_values(form.closed, form.values, term)
            remainder += weight * _with_values(form.remainder, form.values, term)
        else:
            return None
    others = calculus.Divergence(closed, remainder)
    if not temperature:
        return calculus.analyse(others, family, sigma, **options)
    return calculus.analyse_kl(
        log_priors / temperature, family, sigma, temperature=temperature, plus=others, **options
    )


def log_prior_formula(kl: Any, family: calculus.Family) -> sympy.Expr | None:
    """A KL's log-prior in theta, with numbers for its parameters. None if it is only code."""
    prior = kl.kl_prior
    if (written := prior.given_formula) is not None:
        if symbols.is_block(written) or symbols.constants_of(written):
            return written
        if family.is_point and not prior.positive:
            return prior.at(None).log_density  # where it is not real, the density is 0
    if prior.joint_size is not None and prior.joint_size <= _MOST_COUPLED:
        return _quadratic_form(prior.given_distribution)
    density = kl.density(family, None)
    if density.function:
        return None
    log_density = _with_values(density.log_density, density.values, kl)
    if family.is_point and density.support[0] == 0:
        raise ObjectiveError(
            f"The prior {prior!r} is on the positive numbers. Use family='lognormal'."
        )
    return log_density


def _quadratic_form(normal: Any) -> sympy.Expr:
    """A multivariate normal's log-density in theta[0], theta[1]..., less its constant."""
    centred = sympy.Matrix(
        [symbols.indexed(THETA, i) - as_rational(x) for i, x in enumerate(normal.loc)]
    )
    symmetric = (normal.precision_matrix + normal.precision_matrix.T) / 2
    precision = sympy.Matrix([[as_rational(x) for x in row] for row in symmetric])
    return sympy.expand(-centred.dot(precision * centred) / 2)


def _with_values(
    formula: sympy.Expr, values: Mapping[str, float | Tensor], term: Penalty
) -> sympy.Expr:
    """The formula with a number for each named value, which must be the same for all weights."""
    numbers = {}
    for symbol in formula.free_symbols:
        if symbol.name in values:
            value = values[symbol.name]
            if isinstance(value, Tensor) and value.unique().numel() != 1:
                raise ObjectiveError(
                    f"{term!r} differs from weight to weight. Explain one weight's penalty, by "
                    "giving the prior single numbers as parameters."
                )
            numbers[symbol] = as_rational(value)
    return formula.xreplace(numbers)


def as_rational(value: float | Tensor) -> sympy.Expr:
    """The shortest decimal that rounds to the value in its dtype.

    >>> as_rational(torch.tensor(0.1))
    1/10
    """
    if isinstance(value, Tensor):
        first = value.detach().flatten()[:1].cpu()
        value = float(str(first.numpy()[0])) if first.dtype == torch.float32 else float(first)
    return rational(value)
