"""Separates a penalty on the function from those on the weights."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, cast

from priorwise.engine.options import Options
from priorwise.errors import ObjectiveError
from priorwise.objective.families import Dirac, as_family
from priorwise.objective.penalties import KL, FunctionKL, Penalty, Sum
from priorwise.objective.priors import FanIn

_VAGUE_GAIN = 10.0


class FunctionTerm(NamedTuple):
    """A penalty's `FunctionKL`, its weight in the sum, and whether the sum has nothing else."""

    penalty: FunctionKL
    weight: float
    is_alone: bool


def function_term(options: Options) -> FunctionTerm | None:
    """The term on the function, if the user's penalty has one."""
    terms = options.penalty.terms if isinstance(options.penalty, Penalty) else ()
    found = [(weight, term) for weight, term in terms if term.is_on_function]
    if len(found) > 1:
        raise ObjectiveError(
            "A penalty can hold only one FunctionKL. For a function with several parts, add the "
            "processes: FunctionKL(first + second)."
        )
    return (
        FunctionTerm(cast(FunctionKL, found[0][1]), found[0][0], len(terms) == 1) if found else None
    )


def on_weights(options: Options, term: FunctionTerm) -> Options:
    """The options for all but that term. A vague prior settles the weights that it leaves free."""
    given = "linearised" if options.family is None else options.family
    family = None if isinstance(given, Mapping) else as_family(given)
    if family is None or not (family.is_linearised or family == Dirac()) or options.members:
        raise ObjectiveError(
            "FunctionKL needs the covariance of the outputs, which only one linearised Gaussian "
            "has in closed form. Leave `family` and `members` out of pw.fit, or give it "
            "family='dirac' for the mean alone."
        )
    if getattr(family, "structure", None) == "kronecker":
        raise ObjectiveError(
            "A Gaussian process correlates the layers, so its curvature has no Kronecker blocks. "
            "Leave `structure` out."
        )
    if options.factor is not None and not isinstance(options.factor, int | float):
        raise ObjectiveError("Beside FunctionKL, `factor` must be a number. Leave it out for 1.")
    others = [pair for pair in options.penalty.terms if not pair[1].is_on_function]
    penalty = KL(FanIn(_VAGUE_GAIN)) if term.is_alone else Sum(*others)
    return dataclasses.replace(options, penalty=penalty, family=family)
