"""The commands that work on formulas: `explain`, `solve` and `penalty`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from priorwise.errors import FileError, FormulaError, ObjectiveError

if TYPE_CHECKING:
    from priorwise.calculus import Analysis, Family
    from priorwise.calculus.theorems.results import Displayable

_FAMILIES = "gaussian, dirac, laplace, logistic, uniform, gumbel, student-t(DF), lognormal or gamma"

FamilyName = Annotated[
    str | None, typer.Option("--family", help=f"{_FAMILIES}. [default: gaussian]")
]
Density = Annotated[str | None, typer.Option(help="Your own family, by its density in z.")]
Characteristic = Annotated[
    str | None, typer.Option(help="Your own family, by its characteristic function in t.")
]
Sigma = Annotated[float | None, typer.Option(help="Fix the scale at this value.")]
Constants = Annotated[
    list[str] | None,
    typer.Option("--constant", metavar="NAME=VALUE", help="Give a name a value. May be repeated."),
]
Dimension = Annotated[int | None, typer.Option(help="The number of weights in a block.")]
TimeLimit = Annotated[float | None, typer.Option(help="Seconds allowed for the algebra.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsLatex = Annotated[bool, typer.Option("--latex", help="Print LaTeX.")]


def explain(
    formula: Annotated[
        list[str],
        typer.Argument(metavar="PENALTY", help="A formula in mu and sigma, or a name such as L1."),
    ],
    rows: Annotated[
        int | None, typer.Option(help="The number of rows, if it stood beside a mean loss.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add each condition of the theorem.")
    ] = False,
    family: FamilyName = None,
    density: Density = None,
    characteristic: Characteristic = None,
    sigma: Sigma = None,
    constants: Constants = None,
    dimension: Dimension = None,
    time_limit: TimeLimit = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the penalty, its repair and the prior in this file.")
    ] = None,
    as_json: AsJson = False,
    as_latex: AsLatex = False,
) -> None:
    """Say which prior a penalty stands for, or how to repair it.

    Example: priorwise explain "weight decay 1e-4" --rows 50000
    """
    from priorwise import calculus
    from priorwise.calculus.account.regularisers import is_name

    words = " ".join(formula)
    account = calculus.explain(
        words if is_name(words) and "--" not in words else _one(formula),
        _family(family, density, characteristic),
        sigma,
        _values(constants),
        rows=rows,
        dimension=dimension,
        time_limit=calculus.TIME_LIMIT if time_limit is None else time_limit,
    )
    if details and not (as_json or as_latex):
        print(account.details())
    else:
        _show(account, as_json, as_latex)
    if plot:
        _draw(account.analysis, plot)


def solve(
    formula: Annotated[
        list[str], typer.Argument(metavar="TEMPLATE", help="A penalty with unknown functions.")
    ],
    family: FamilyName = None,
    density: Density = None,
    characteristic: Characteristic = None,
    constants: Constants = None,
    dimension: Dimension = None,
    time_limit: TimeLimit = None,
    as_json: AsJson = False,
    as_latex: AsLatex = False,
) -> None:
    """Find the functions of sigma that make a penalty Bayesian.

    Example: priorwise solve "a(sigma) + b(sigma)*mu**2/2"
    """
    from priorwise import calculus

    solution = calculus.solve(
        _one(formula),
        _family(family, density, characteristic),
        _values(constants),
        dimension=dimension,
        time_limit=calculus.TIME_LIMIT if time_limit is None else time_limit,
    )
    _show(solution, as_json, as_latex)


def penalty(
    formula: Annotated[list[str], typer.Argument(metavar="LOG_PRIOR", help="In theta.")],
    family: FamilyName = None,
    density: Density = None,
    characteristic: Characteristic = None,
    sigma: Sigma = None,
    constants: Constants = None,
    dimension: Dimension = None,
    full_covariance: Annotated[
        bool, typer.Option("--full-covariance", help="A Gaussian block with a covariance Sigma.")
    ] = False,
    as_json: AsJson = False,
    as_latex: AsLatex = False,
) -> None:
    """Derive the penalty that a prior stands for.

    Example: priorwise penalty "-abs(theta)" --family laplace
    """
    from priorwise import calculus

    derivation = calculus.derive(
        _one(formula),
        _family(family, density, characteristic),
        sigma,
        _values(constants),
        dimension=dimension,
        full_covariance=full_covariance,
    )
    _show(derivation, as_json, as_latex)


def _one(words: list[str]) -> str:
    """Unknown options arrive here too, since a formula may look like one."""
    if len(words) == 1 and not words[0].startswith("--"):
        return words[0]
    if option := next((word for word in words if word.startswith("--")), None):
        raise FormulaError(f"There is no option {option}. --help lists them.")
    raise FormulaError(f'Put the formula in quotes, as in "{" ".join(words)}".')


def _family(name: str | None, density: str | None, characteristic: str | None) -> "Family":
    from priorwise import calculus

    if sum(given is not None for given in (name, density, characteristic)) > 1:
        raise ObjectiveError("Give only one of --family, --density and --characteristic.")
    if density is not None:
        return calculus.from_density(density)
    if characteristic is not None:
        return calculus.from_characteristic(characteristic)
    return calculus.get_family("gaussian" if name is None else name)


def _values(assignments: list[str] | None) -> dict[str, float]:
    values = {}
    for assignment in assignments or ():
        name, _, value = assignment.partition("=")
        try:
            values[name.strip()] = float(value)
        except ValueError:
            raise FormulaError(
                f"--constant takes NAME=VALUE, such as lambda=0.1, not {assignment!r}."
            ) from None
    return values


def _show(result: "Displayable", as_json: bool, as_latex: bool) -> None:
    if as_json and as_latex:
        raise ObjectiveError("Give only one of --json and --latex.")
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        print(result.to_latex() if as_latex else result.to_text())


def _draw(analysis: "Analysis", path: Path) -> None:
    from priorwise.plots import plot_analysis

    figure = plot_analysis(analysis)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise FileError(f"The plot cannot be written to {path}: {error}") from None
