"""From a penalty to its prior."""

import sympy

from priorwise.calculus.analysis import Analysis
from priorwise.calculus.families import Family, get_family


def analyse(penalty: sympy.Expr, family: str | Family = "gaussian") -> Analysis:
    return Analysis(penalty, get_family(family), None, "undecided", exact=False)
