"""A Penalty as the formulas that the calculus takes."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import symbols
from priorwise.calculus.rationals import rational
from priorwise.errors import ObjectiveError
from priorwise.explanation.setting import trainable
from priorwise.objective.penalties import KL, Penalty
from priorwise.objective.penalties.base import Formula
from priorwise.objective.priors.formula import FormulaPrior
from priorwise.objective.priors.joint import JointNormal

_MOST_COUPLED = 16  # weights


def analyse_penalty(
    penalty: Penalty, family: calculus.Family, sigma: float | None, **options: Any
) -> calculus.Analysis | None:
    """None if some term has no formula."""
    closed = remainder = log_priors = temperature = sympy.S.Zero
    for given, term in penalty.terms:
        weight = rational(given)
        if isinstance(term, KL):
            if (log_prior := log_prior_of(term, family)) is None:
                return None
            log_priors, temperature = log_priors + weight * log_prior, temperature + weight
        elif isinstance(term, Formula):
            closed += weight * term.expression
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


def log_prior_of(term: KL, family: calculus.Family) -> sympy.Expr | None:
    if isinstance(term.prior, FormulaPrior):
        written = term.prior.log_density
        if symbols.is_block(written) or symbols.constants_of(written):
            return written
        if family.is_point and not term.prior.positive:
            return term.prior.at(None).log_density  # where it is not real, it is 0
    if isinstance(term.prior, JointNormal) and term.prior.size <= _MOST_COUPLED:
        return _quadratic_form(term.prior.distribution)
    density = term.density(family, None)
    if density.function:
        return None
    log_density = _with_values(density.log_density, density.values, term)
    if family.is_point and density.support[0] == 0:
        raise ObjectiveError(
            f"The prior {term.prior!r} is on the positive numbers. Use family='lognormal'."
        )
    return log_density


def _quadratic_form(normal: Any) -> sympy.Expr:
    gap = sympy.Matrix(
        [symbols.indexed(calculus.THETA, i) - as_typed(x) for i, x in enumerate(normal.loc)]
    )
    precision = (normal.precision_matrix + normal.precision_matrix.T) / 2
    matrix = sympy.Matrix([[*map(as_typed, row)] for row in precision])
    return sympy.expand(-gap.dot(matrix * gap) / 2)


def _with_values(
    formula: sympy.Expr, values: Mapping[str, float | Tensor], term: Penalty
) -> sympy.Expr:
    numbers = {}
    for symbol in formula.free_symbols:
        if symbol.name in values:
            value = values[symbol.name]
            if isinstance(value, Tensor) and value.unique().numel() != 1:
                raise ObjectiveError(
                    f"{term!r} differs from weight to weight. Explain one weight's penalty, by "
                    "giving the prior single numbers as parameters."
                )
            numbers[symbol] = as_typed(value)
    return formula.xreplace(numbers)


def as_typed(value: float | Tensor) -> sympy.Expr:
    """The shortest decimal that rounds to the value, so that float32's 0.1 is 1/10."""
    if isinstance(value, Tensor):
        first = value.detach().flatten()[:1].cpu()
        value = float(str(first.numpy()[0])) if first.dtype == torch.float32 else float(first)
    return rational(value)
