"""The penalty to train with in a regulariser's place, and the line of code that does it."""

import itertools
import textwrap
from collections.abc import Sequence

import sympy

from priorwise.calculus.families import FAMILY_NAMES, Family
from priorwise.calculus.formula.printer import rounded, to_text
from priorwise.calculus.formula.symbols import constants_of
from priorwise.calculus.theorems.results import WIDTH, Analysis

_EXAMPLES = [sympy.Rational(*ratio) for ratio in ((1, 1), (2, 1), (1, 2), (10, 1))]
_MOST_TRIES = 256
_CLASSES = {"lognormal": "LogNormal", "student-t": "StudentT"}


def example_values(
    formula: sympy.Expr, conditions: Sequence[sympy.Basic]
) -> dict[sympy.Symbol, sympy.Expr]:
    """Simple values for a formula's constants, which meet the conditions if any such do."""
    names = constants_of(sympy.Tuple(formula, *conditions))
    tries = itertools.islice(itertools.product(_EXAMPLES, repeat=len(names)), _MOST_TRIES)
    examples = [dict(zip(names, values, strict=True)) for values in tries]
    meeting = (e for e in examples if all(c.xreplace(e) is sympy.true for c in conditions))
    values = next(meeting, examples[0])
    return {name: values[name] for name in constants_of(formula)}


def penalty_code(
    call: str,
    formula: sympy.Expr,
    values: dict[sympy.Symbol, sympy.Expr],
    groups: str | int | None,
) -> str:
    """The code of `call` on a formula and its constants, applied to these groups of weights."""
    lines = textwrap.wrap(
        to_text(rounded(formula)), WIDTH - 36, break_long_words=False, break_on_hyphens=False
    )
    code = '"' + ' "\n        "'.join(lines) + '"'
    if constants := [f'"{name}": {float(values[name]):g}' for name in constants_of(formula)]:
        code += f", constants={{{', '.join(constants)}}}"
    if groups is None:
        return f"{call}({code})"
    size = f'"{groups}"' if isinstance(groups, str) else groups
    return f'{{"*weight": pw.Grouped({call}({code}), {size})}}'


def fit_code(penalty: str, analysis: Analysis) -> str:
    """A call of `pw.fit` with this penalty, in the analysis's family."""
    arguments = ["model, data", f"penalty={penalty}", f"family={_family_code(analysis)}"]
    line = f"pw.fit({', '.join(arguments)})"
    if len(line) <= WIDTH - 4 and "\n" not in line:
        return line
    return "pw.fit(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


def _family_code(analysis: Analysis) -> str:
    family: Family = analysis.family
    stem, _, parameter = family.name.removesuffix(")").partition("(")
    scale = [] if analysis.sigma is None else [f"sigma={float(analysis.sigma):g}"]
    if stem not in (name.partition("(")[0] for name in FAMILY_NAMES):
        if family.log_density is None:
            return "your_family"  # a characteristic function gives no way to draw weights
        kind, parameter = "FromDensity", f'"{to_text(sympy.exp(family.log_density))}"'
    elif stem == "gamma" and parameter:  # a fixed shape is a fixed sigma
        kind, parameter = "Gamma", f"sigma={float(parameter) ** -0.5:g}"
    elif scale:
        kind = _CLASSES.get(stem, stem.title())
    else:
        return f'"{family.name}"'
    return f"pw.families.{kind}({', '.join(filter(None, [parameter, *scale]))})"
