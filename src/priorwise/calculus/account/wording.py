"""`Account`, which puts an analysis in plain sentences, and `explain`, which makes one."""

import contextlib
import functools
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy

from priorwise.calculus.account.guards import without_guards
from priorwise.calculus.account.priors import prior_name
from priorwise.calculus.account.regularisers import Regulariser, find_regulariser
from priorwise.calculus.account.remedy import (
    example_values,
    fit_code,
    penalty_code,
)
from priorwise.calculus.families import Family
from priorwise.calculus.formula import blocks
from priorwise.calculus.formula.deadline import TIME_LIMIT
from priorwise.calculus.formula.printer import rounded, to_text
from priorwise.calculus.formula.symbols import MU, THETA, has_scale, without_constant
from priorwise.calculus.theorems.proper import is_proper, made_proper
from priorwise.calculus.theorems.results import (
    WIDTH,
    Analysis,
    Displayable,
    Divergence,
    Row,
    as_latex,
    as_text,
)
from priorwise.calculus.theorems.verdict import analyse
from priorwise.errors import PriorwiseError

_LONGEST_IN_A_SENTENCE = 50  # characters of a formula
_DETAILS = {"normaliser", "constant K", "its integral", "assumption 1"}
_PROPER_NOUNS = ("gaussian", "laplace", "gumbel", "student-t", "gamma")
_WHY = {
    "grows-too-fast": "it grows too fast to be the average of any log-prior",
    "too-rough": "it is too rough to be a KL, which is an average over the posterior",
    "depends-on-scale": "its terms in sigma do not match those of any one prior",
}
_BY_NAME = "explanation.remedy"  # the code of a penalty that has no short formula


class _Advice(NamedTuple):
    """What to do, as a sentence, and the penalty that does it: its code and its log-prior."""

    sentence: str
    penalty: str | None = None
    log_prior: sympy.Expr | None = None


@dataclass(frozen=True, repr=False)
class Account(Displayable):
    """An analysis in plain words: what the penalty is, what to use instead, and the code for that.

    The penalty of the `analysis` has already been multiplied by the `row_count`, if there is one.
    """

    analysis: Analysis
    regulariser: Regulariser | None = None
    row_count: int | None = None  # None if the penalty stands beside a summed loss
    groups: str | int | None = None  # how a penalty on a block is applied to a model
    is_text: bool = True  # or else the user holds it as an object or a function
    # What the calculus cannot know of torch's objects: their names, and if a repair's is proper.
    given_prior: str | None = None
    given_repair: str | None = None
    given_repair_is_proper: bool | None = None

    @property
    def summary(self) -> str:
        """What the penalty is, for point weights and in its family, and what to use instead."""
        return " ".join(filter(None, (self._finding(), self._advice.sentence)))

    @property
    def code(self) -> str | None:
        """A call of `pw.fit` that follows the advice. None if there is nothing to advise."""
        penalty = self._advice.penalty
        return penalty and fit_code(penalty, self.analysis)

    @property
    def advised_log_prior(self) -> sympy.Expr | None:
        """The proper log-prior whose KL the summary advises, if it has a formula."""
        return self._advice.log_prior

    @property
    def group_size(self) -> str | int | None:
        """The `groups` of `pw.Grouped` that apply a block's penalty to a model."""
        block = self.analysis.block
        return (self.groups or max(block) + 1) if block else None

    def to_text(self, details: bool = False) -> str:
        """The account that `print` gives. With `details`, the theorem's conditions follow."""
        code = self.code and textwrap.indent(self.code, "    ")
        parts = [_wrapped(self.summary), code, _wrapped(self._reading(details))]
        return "\n\n".join([*filter(None, parts), as_text(self.rows(details))])

    def to_latex(self, details: bool = True) -> str:
        return as_latex(self.rows(details))

    def _repr_markdown_(self) -> str:
        summary, reading = (t.replace("*", r"\*") for t in (self.summary, self._reading(False)))
        code = f"\n\n```python\n{self.code}\n```" if self.code else ""
        return f"{summary}{code}\n\n{reading}\n\n$${self.to_latex(False)}$$"

    def to_dict(self) -> dict[str, Any]:
        return self.analysis.to_dict() | {
            "summary": self.summary,
            "code": self.code,
            "name": self.regulariser and self.regulariser.name,
            "rows": self.row_count,
        }

    def rows(self, details: bool = True) -> list[Row]:
        """The analysis's rows, with the prior and the repair named where they have a name."""
        rows: list[Row] = []
        for label, value in self.analysis.rows():
            if label == "log prior":
                rows.append(("prior", self.given_prior or self._name(self.analysis.log_prior)))
            if label == "repair":
                name = self._name(self.analysis.repair_log_prior)
                if name := self.given_repair or (name and f"KL({name})"):
                    rows.append(("repair", name))
                    label = "its formula"
                if value is not None and not details and len(str(value)) > WIDTH - 20:
                    value = None if name else "the KL to the log prior below"
            if details or not (label in _DETAILS or label.startswith("(i")):
                rows.append((label, value))
        return rows

    def _finding(self) -> str:
        """What the penalty is."""
        found = self.analysis
        subject = self.regulariser.name if self.regulariser else "this penalty"
        if self.regulariser and "anchor" in self.regulariser.constants:
            subject += f" around an anchor of {self.regulariser.constants['anchor']:g}"
        if found.verdict == "undecided":
            cause = next(check.detail for check in reversed(found.checks) if check.holds is None)
            return f"Whether {subject} is Bayesian for {self._setting()} is undecided: {cause}."
        if found.verdict != "not-bayesian":
            provided = " and ".join(map(to_text, found.conditions))
            claim = self._as_kl(found) + (f", provided that {provided}" if provided else "")
            opening = self._for_points(subject) if found.sigma else None
            if opening:
                return f"{opening}, and for {self._setting()} it {claim}."
            return f"For {self._setting()}, {subject} {claim}."
        if self._unguarded:
            unguarded, guards = self._unguarded
            names = " and ".join(f"{float(g):g}" if g.is_number else str(g) for g in guards)
            obstacle = "obstacle" if unguarded.verdict == "bayesian" else "obstacle to a prior"
            return (
                f"For {self._setting()}, the only {obstacle} is the guard {names}, which keeps "
                f"{subject} finite as sigma tends to 0. Without it, this {self._as_kl(unguarded)}."
            )
        why = _WHY[str(found.reason)]
        if found.reason == "depends-on-scale" and not has_scale(found.penalty):
            why = "nothing in it keeps sigma from shrinking to 0"
        if opening := self._for_points(subject):
            return f"{opening}, but for {self._setting()} it is not Bayesian, because {why}."
        return f"For {self._setting()}, {subject} is not Bayesian, because {why}."

    def _setting(self) -> str:
        family, sigma = self.analysis.family, self.analysis.sigma
        if family.is_point:
            return "point weights"
        name = family.name.capitalize() if family.name.startswith(_PROPER_NOUNS) else family.name
        return f"{name} posteriors" + (f" with sigma fixed at {float(sigma):g}" if sigma else "")

    def _for_points(self, subject: str) -> str | None:
        """What it is for point weights: minus a log-prior, as any penalty on the mean alone is."""
        found, block = self.analysis, list(self.analysis.block)
        if found.family.multiplicative:
            return None
        if has_scale(found.penalty) or found.remainder != 0:
            log_prior, limit = found.repair_log_prior, "as sigma tends to 0, "
        else:
            weights = blocks.at_weights(blocks.in_coordinates(found.penalty, block), block)
            log_prior, limit = without_constant(-weights.xreplace({MU: THETA})), ""
            if found.repair_log_prior is not None:  # the same, in tidier form
                log_prior = found.repair_log_prior
        if log_prior is None:
            return None
        return f"For point weights, {limit}{subject} stands for {self._prior_words(log_prior)}"

    def _as_kl(self, found: Analysis) -> str:
        """What an analysis that has a prior says of its penalty, from the verb on."""
        prior = self._prior_words(found.log_prior, found.proper)
        if found.family.is_point:
            return f"stands for {prior}"
        if found.verdict == "tempered":
            times = to_text(rounded(found.temperature))
            return f"is {times} times the KL to {prior}, which tempers the posterior"
        return f"is the KL to {prior}{', and so is Bayesian' * bool(found.proper)}"

    def _name(self, log_prior: sympy.Expr | None) -> str | None:
        """The name of the distribution with this log-density, if it is proper and has one."""
        positive = self.analysis.family.multiplicative
        name = None if log_prior is None else prior_name(log_prior, positive)
        return name if name and is_proper(log_prior, (), positive) else None

    def _prior_words(self, log_prior: sympy.Expr | None, proper: bool | None = None) -> str:
        found = self.analysis
        if name := (proper and self.given_prior) or self._name(log_prior):
            return f"the prior {name}"
        if log_prior is not None and proper is None:
            proper = is_proper(log_prior, found.block, found.family.multiplicative)
        kind = "improper prior" if proper is False else "prior"
        if log_prior == 0:
            return f"the flat, {kind}"
        text = "" if log_prior is None else to_text(rounded(log_prior))
        if 0 < len(text) <= _LONGEST_IN_A_SENTENCE:
            return f"the {kind} exp({text})"
        return f"{'an' if proper is False else 'a'} {kind} of its own"

    @functools.cached_property
    def _unguarded(self) -> tuple[Analysis, list[sympy.Expr]] | None:
        """The analysis without the penalty's guards, and those, if it then has a prior."""
        found = self.analysis
        penalty, guards = without_guards(found.penalty)
        if found.verdict == "not-bayesian" and guards:
            with contextlib.suppress(PriorwiseError):
                again = analyse(
                    Divergence(penalty, found.remainder),
                    found.family,
                    found.sigma and float(found.sigma),
                    dimension=len(found.block) or None,
                )
                if again.log_prior is not None:
                    return again, guards
        return None

    @functools.cached_property
    def _advice(self) -> _Advice:
        found = self._unguarded[0] if self._unguarded else self.analysis
        if found.verdict == "undecided":
            return _Advice("")
        if self.analysis.verdict == "bayesian":
            return self._to_keep()
        log_prior = found.repair_log_prior if found.log_prior is None else found.log_prior
        if log_prior is None:
            return self._without_formula()
        values = example_values(log_prior, found.conditions)
        proper = made_proper(log_prior.xreplace(values), found.block, found.family.multiplicative)
        if proper is None:
            return self._default()
        is_named = found.log_prior is not None or self._for_points("")
        prior = "that prior" if is_named else self._prior_words(log_prior)
        if proper.change:
            sentence = f"To make {prior} proper, {proper.change}, and use the KL to it:"
            return self._by_kl(sentence, proper.log_prior, {})
        sentence = f"Use the KL to {prior} instead:"
        if found.verdict == "tempered":
            factor = to_text(rounded(found.temperature))
            sentence = f"For Bayes, use the KL alone (factor={factor} would temper it again):"
        elif self._unguarded:
            sentence = "Use that KL, which needs no guard:"
        return self._by_kl(sentence, log_prior, values)

    def _to_keep(self) -> _Advice:
        """The advice for a penalty that is Bayesian."""
        found, sentence = self.analysis, "To train with it:"
        if not self.is_text and self.row_count is None:
            return _Advice("Train with it as it is.", None, found.log_prior)
        if found.log_prior is None:
            return _Advice(sentence, _BY_NAME)
        values = example_values(sympy.Tuple(found.log_prior, found.penalty), found.conditions)
        if found.exact or found.block or found.remainder != 0 or not self.is_text:
            return self._by_kl(sentence, found.log_prior, values)
        # A prior that was found numerically is long, and no better than the penalty itself.
        code = penalty_code("pw.Penalty", found.penalty, values, None)
        return _Advice(sentence, code, found.log_prior)

    def _without_formula(self) -> _Advice:
        """The advice where the prior or the repair, if there is one, is only a function."""
        if self.analysis.proper:
            return _Advice("For Bayes, use the KL alone:", _BY_NAME)
        if self.given_repair_is_proper is None:
            return self._default()
        if self.given_repair_is_proper:
            return _Advice("Use its repair, a KL, instead:", _BY_NAME)
        return _Advice("Its repair has an improper prior, so add tails, and use that:", _BY_NAME)

    def _default(self) -> _Advice:
        sentence = "No KL to a proper prior was found close to it, so use the default prior:"
        return _Advice(sentence, "pw.KL(pw.FanIn())")

    def _by_kl(
        self, sentence: str, log_prior: sympy.Expr, values: dict[sympy.Symbol, sympy.Expr]
    ) -> _Advice:
        """The advice to use the KL to this prior."""
        known = self.regulariser
        code = penalty_code("pw.KL", log_prior, values, self.group_size)
        if known and known.code:
            precision = known.constants["lambda"] * (self.row_count or 1)
            code = known.code.format(precision=f"{precision:.8g}", scale=f"{precision**-0.5:.8g}")
        elif not self.is_text and "\n" in code and not values:
            code = _BY_NAME
        return _Advice(sentence, code, log_prior)

    def _reading(self, details: bool) -> str:
        """How the question was read: the formula of a name, and the loss that it stands beside."""
        sentences = []
        if known := self.regulariser:
            values = ", ".join(
                f"{name} = {float(value):g}{' (assumed)' * (name in known.assumed)}"
                for name, value in known.constants.items()
            )
            sentences += [f"Here {known.name} is {known.formula}, with {values}.", known.remark]
            if (coefficient := next(iter(known.constants))) in known.assumed:
                example = "1e-4" if coefficient == "lambda" else "2"
                sentences.append(f'Give your own as in "{known.name} {example}".')
        if isinstance(size := self.group_size, int) and self.code:
            sentences.append(f"In the code, a group is {size} consecutive weights of a layer.")
        if self.row_count is None:
            sentences.append(
                "The penalty is read as standing beside a loss summed over the rows. If yours is a "
                "mean, give the number of rows, as rows= or --rows."
            )
        else:
            sentences.append(
                f"It stood beside a mean loss over {self.row_count:,} rows, so it is multiplied "
                f"by {self.row_count:,} to stand beside their sum."
            )
        if not details:
            sentences.append("For the theorem's conditions, use .details() or --details.")
        return " ".join(filter(None, sentences))

    def details(self) -> str:
        """The account with the normaliser, the constant K and each condition of the theorem."""
        return self.to_text(details=True)


def explain(
    penalty: str | sympy.Expr,
    family: str | Family = "gaussian",
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    rows: int | None = None,
    dimension: int | None = None,
    time_limit: float = TIME_LIMIT,
) -> Account:
    """`analyse` for a formula or a regulariser's name, with the answer in plain words.

    >>> explain("weight decay 1e-4", rows=40_000).code
    'pw.fit(model, data, penalty=pw.KL("-2*theta**2"), family="gaussian")'
    """
    known = find_regulariser(penalty, constants)
    if known:
        penalty, constants = known.formula, known.constants
    analysis = analyse(
        penalty, family, sigma, constants, rows=rows, dimension=dimension, time_limit=time_limit
    )
    return Account(analysis, known, rows, known.groups if known and not dimension else None)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)
