"""The results that a user sees, and how they are shown as text, as LaTeX and as plain data.

An `Analysis` holds a verdict, and a `Check` for Assumption 1 and each condition of Corollary 1:

    (i)   growth      the log-prior has an expectation under q
    (ii)  smoothness  the penalty is the smoothing of some function
    (iii) one prior   that function is the same at every scale
    (iv)  integral    the prior can be normalised
"""

import abc
import dataclasses
import textwrap
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import sympy

from priorwise.calculus.families import Family
from priorwise.calculus.formula.printer import rounded, to_latex, to_text
from priorwise.calculus.formula.symbols import constants_of, without_constant
from priorwise.calculus.theorems.findings import Reason, Refusal
from priorwise.calculus.theorems.proper import is_proper, made_proper
from priorwise.calculus.theorems.question import Question

Verdict = Literal["bayesian", "improper", "tempered", "not-bayesian", "undecided"]
_CONDITIONS = {
    "grows-too-fast": "(i) growth",
    "too-rough": "(ii) smoothness",
    "depends-on-scale": "(iii) one prior",
}
_INTEGRAL = {
    True: "the prior has a finite integral",
    False: "the prior's integral is infinite",
    None: "whether the prior has a finite integral is unknown",
}
WIDTH = 100


@dataclass(frozen=True)
class Divergence:
    """A penalty closed(mu, sigma) + E_q[remainder(theta)], whose remainder has no closed form.

    One that comes from `kl` is KL(q, exp(log_prior)) for q in `family`.
    """

    closed: sympy.Expr
    remainder: sympy.Expr = sympy.S.Zero
    log_prior: sympy.Expr | None = None
    family: Family | None = None

    def __str__(self) -> str:
        return to_text(self.closed) + (f" + E[{to_text(self.remainder)}]" if self.remainder else "")


# A label and what stands beside it. A row whose value is None is left out.
Row = tuple[str, str | sympy.Basic | Divergence | tuple[sympy.Basic, ...] | None]


class Displayable(abc.ABC):
    """A result that is shown as labelled rows, in a terminal or a notebook."""

    @abc.abstractmethod
    def rows(self) -> list[Row]:
        """The labels and values to show, in order."""

    def to_text(self) -> str:
        """The account that `print` gives."""
        return as_text(self.rows())

    def to_latex(self) -> str:
        """The same account, for a paper or a notebook."""
        return as_latex(self.rows())

    def to_dict(self) -> dict[str, Any]:
        """The fields, fit for JSON. Formulas are text that `parse` reads."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return as_plain_data(fields)

    def _repr_latex_(self) -> str:
        return f"$${self.to_latex()}$$"

    def __repr__(self) -> str:
        return self.to_text()


class Check(NamedTuple):
    """One condition of the theorem. `holds` is None where it was not settled."""

    name: str
    holds: bool | None
    detail: str


@dataclass(frozen=True, repr=False)
class Analysis(Displayable):
    """What `analyse` found: a verdict, with the prior or else the reason and a repair.

    Where there is a prior,

        penalty + E_q[remainder] + constant = temperature * KL(q, exp(log_prior) / normaliser).

    The verdict is `bayesian` at temperature 1, `improper` if the normaliser is infinite, and
    `tempered` at any other temperature. It is `not-bayesian` if there is no prior, and `undecided`
    if the calculus cannot tell.

    Attributes:
        sigma: None when the scale is free, or the family has none.
        log_prior: in theta, without its additive constant.
        repair: the KL that stands in for a penalty with no prior.
        exact: whether the verdict is proved.
        unique: whether no other prior gives this penalty.
        residual: relative; what numerical evidence measured.
        conditions: on symbolic constants, for the verdict to hold.
        proper: whether the prior has a finite integral.
        constant: the K of Corollary 1.
        block: the indices of the weights; empty for a single weight.
    """

    penalty: sympy.Expr
    family: Family
    sigma: sympy.Expr | None
    verdict: Verdict
    reason: Reason | None = None
    log_prior: sympy.Expr | None = None
    temperature: sympy.Expr | None = None
    repair_log_prior: sympy.Expr | None = None
    repair: Divergence | None = None
    exact: bool = True
    unique: bool | None = None
    residual: float | None = None
    conditions: tuple[sympy.Basic, ...] = ()
    proper: bool | None = None
    log_normaliser: sympy.Expr | None = None
    constant: sympy.Expr | None = None
    checks: tuple[Check, ...] = ()
    remainder: sympy.Expr = sympy.S.Zero
    block: tuple[int, ...] = ()

    @property
    def normaliser(self) -> sympy.Expr | None:
        """The integral of exp(log_prior), where it is finite and known."""
        return None if self.log_normaliser is None else sympy.exp(self.log_normaliser)

    def _repair_integral(self) -> str | None:
        """What to do if the repair's prior is improper. No verdict waits for this."""
        question = self.repair_log_prior, self.block, self.family.multiplicative
        if self.repair_log_prior is None or is_proper(*question) is not False:
            return None
        if (proper := made_proper(*question)) is None:
            return "infinite"
        return f"infinite; to train with it, {proper.change}: {_text(proper.log_prior)}"

    def rows(self) -> list[Row]:
        scale = "" if self.sigma is None else f", sigma = {float(self.sigma):g}"
        size = f", {len(self.block)} weights" if self.block else ""
        evidence = "proved" if self.exact else "numerical"
        if self.residual is not None:
            evidence += f", relative residual {self.residual:.1e}"
        unique = {True: None, False: "no", None: "unknown"}[self.unique]
        rows: list[Row] = [
            ("penalty", Divergence(self.penalty, self.remainder)),
            ("family", f"{self.family}{scale}{size}"),
            ("verdict", verdict_text(self.verdict, self.reason)),
            ("provided", self.conditions or None),
            ("temperature", self.temperature if self.verdict == "tempered" else None),
            ("log prior", self.log_prior),
            ("unique", None if self.log_prior is None else unique),
            ("normaliser", self.normaliser),
            ("constant K", self.constant),
            ("repair", up_to_a_constant(self.repair) if self.repair else None),
            ("its log prior", self.repair_log_prior),
            ("its integral", self._repair_integral()),
            ("evidence", None if self.verdict == "undecided" else evidence),
        ]
        marks = {True: "holds", False: "fails", None: "open"}
        return rows + [(c.name, f"{marks[c.holds]}: {c.detail}") for c in self.checks]

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict() | {"normaliser": as_plain_data(self.normaliser)}
        for name in ("sigma", "temperature"):
            if (value := getattr(self, name)) is not None and value.is_number:
                fields[name] = float(value)
        return fields | {"checks": [check._asdict() for check in self.checks]}


def verdict_fields(proper: bool | None, tempered: bool = False) -> dict[str, Any]:
    """The `verdict` and `reason` of a penalty that is a KL to some prior, as keyword arguments."""
    by_integral = {True: "bayesian", False: "improper", None: "undecided"}
    return {
        "verdict": "tempered" if tempered else by_integral[proper],
        "reason": "not-integrable" if proper is False else None,
    }


def verdict_text(verdict: Verdict, reason: Reason | None) -> str:
    return f"{verdict} ({reason})" if reason else verdict


def check_assumption(family: Family) -> Check:
    """Whether the family meets Assumption 1: smooth, light-tailed, and with no zero transform."""
    name = "assumption 1"
    if family.caveat:
        return Check(name, False, f"{family.caveat}; candidates are checked directly instead")
    if family.invertible is None:
        return Check(name, None, "whether the characteristic function has zeros is unknown")
    transform = "Mellin" if family.multiplicative else "Fourier"
    return Check(
        name, True, f"a smooth, light-tailed density whose {transform} transform is never 0"
    )


def checks_of_prior(question: Question, proved: bool, proper: bool | None) -> tuple[Check, ...]:
    """The checks of a penalty that has a prior: (i) to (iii) hold, and (iv) if it is `proper`."""
    growth, smoothness, scale = _CONDITIONS.values()
    how = "exactly" if proved else "to within the residual"
    free = question.sigma is None
    return (
        check_assumption(question.family),
        Check(growth, True, "the log-prior has an expectation"),
        Check(smoothness, True, f"the prior's KL gives the penalty back {how}"),
        Check(scale, True, "the same prior serves every sigma" if free else "there is one scale"),
        Check("(iv) integral", proper, _INTEGRAL[proper]),
    )


def checks_of_refusal(question: Question, refusal: Refusal) -> tuple[Check, ...]:
    """The checks of a penalty that has no prior, up to the first that fails."""
    checks = [check_assumption(question.family)]
    for reason, name in _CONDITIONS.items():
        if reason == refusal.reason:
            return (*checks, Check(name, False, refusal.detail))
        checks.append(Check(name, True, "no obstacle was found"))
    return tuple(checks)


def checks_of_doubt(question: Question, doubt: str) -> tuple[Check, ...]:
    """The checks of a penalty whose verdict is undecided, with the cause of the doubt."""
    if constants_of(question.penalty):
        doubt += "; values for the constants may settle it"
    return check_assumption(question.family), Check("(i) to (iii)", None, doubt)


def up_to_a_constant(divergence: Divergence) -> Divergence:
    """The divergence without its additive constant."""
    return dataclasses.replace(divergence, closed=without_constant(divergence.closed))


def as_plain_data(value: Any) -> Any:
    """The value as strings, numbers, lists and dicts, fit for JSON."""
    if isinstance(value, sympy.Basic):
        return to_text(value)
    if isinstance(value, Divergence):
        return {"closed": to_text(value.closed), "remainder": to_text(value.remainder)}
    if isinstance(value, Family):
        return value.name
    if isinstance(value, dict):
        return {name: as_plain_data(entry) for name, entry in value.items()}
    return [as_plain_data(entry) for entry in value] if isinstance(value, tuple) else value


def as_text(rows: list[Row]) -> str:
    """Rows in two columns. A formula that is wrapped can still be copied, since it parses."""
    rows = [(label, value) for label, value in rows if value is not None]
    margin = max(len(label) for label, _ in rows) + 2
    wrapper = textwrap.TextWrapper(WIDTH - margin, break_long_words=False, break_on_hyphens=False)
    indent = "\n" + " " * margin
    return "\n".join(name.ljust(margin) + indent.join(wrapper.wrap(_text(v))) for name, v in rows)


def as_latex(rows: list[Row]) -> str:
    """Rows as a LaTeX array."""
    lines = [f"{_words(label)} & {_latex(value)}" for label, value in rows if value is not None]
    return "\\begin{array}{ll}\n" + " \\\\\n".join(lines) + "\n\\end{array}"


def _text(value: Any) -> str:
    if isinstance(value, Divergence):
        return str(Divergence(rounded(value.closed), rounded(value.remainder)))
    if isinstance(value, tuple):
        return ", ".join(map(to_text, value))
    return to_text(rounded(value)) if isinstance(value, sympy.Basic) else str(value)


def _latex(value: Any) -> str:
    if isinstance(value, tuple):
        return r",\; ".join(map(to_latex, value))
    if isinstance(value, Divergence):
        rest = rf" + \mathbb{{E}}_q\left[{to_latex(rounded(value.remainder))}\right]"
        return to_latex(rounded(value.closed)) + (rest if value.remainder != 0 else "")
    return _words(value) if isinstance(value, str) else to_latex(rounded(value))


def _words(text: str) -> str:
    return r"\text{" + text.replace("_", r"}\_\text{") + "}"
