"""The terms of a template that no prior can give, so that their coefficients must be 0.

Let a prior's smoothings, at all scales, be combinations of finitely many fixed functions of mu.
Their span is then closed under smoothing, so the log-prior is an exponential polynomial. Whatever
else the template holds, or whatever has no expectation in the family, must cancel.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from sympy.core.function import AppliedUndef

from priorwise.calculus.analysis.expectation import (
    block_entropy,
    correlated,
    from_additive,
    has_expectation,
    to_additive,
)
from priorwise.calculus.analysis.identity import constant_value
from priorwise.calculus.analysis.normaliser import normalise_over
from priorwise.calculus.analysis.piecewise import has_kinks, pieces, without_removable_kinks
from priorwise.calculus.analysis.signs import assuming, require, sign, without_implied
from priorwise.calculus.families import GAUSSIAN, Family, get_family, require_gaussian
from priorwise.calculus.formula import algebra, blocks
from priorwise.calculus.formula.algebra import collect_terms
from priorwise.calculus.formula.deadline import TIME_LIMIT, Undecided, checked_time_limit, within
from priorwise.calculus.formula.parser import read
from priorwise.calculus.formula.printer import to_text
from priorwise.calculus.formula.symbols import (
    COVARIANCE,
    MU,
    SIGMA,
    THETA,
    constants_of,
    has_scale,
    indexed,
    indices,
    variables_of,
    without_constant,
)
from priorwise.calculus.theorems.findings import (
    DIVERGES,
    NO_ENTROPY,
    Reason,
    Refusal,
    record_conditions,
)
from priorwise.calculus.theorems.fixed_scale import invert_exactly
from priorwise.calculus.theorems.free_scale import rough_at_some_scale
from priorwise.calculus.theorems.question import Question, pose
from priorwise.calculus.theorems.results import Displayable, Row, Verdict, verdict_fields
from priorwise.calculus.theorems.several_weights import block_inverse, on_some_axis
from priorwise.errors import FormulaError, ObjectiveError

_TEMPERATURE = sympy.Dummy("T", real=True)
_SPECIAL = "there is a solution only for special values of the constants, if any"
_OTHER_SHAPE = Refusal("depends-on-scale", "a prior would give it another shape at each scale")


@dataclass(frozen=True, repr=False)
class Solution(Displayable):
    """With `functions` put in, the penalty is temperature * KL(q, exp(log_prior)) + a constant."""

    template: sympy.Expr
    family: Family
    verdict: Verdict  # `not-bayesian` when no choice of the functions will do
    reason: Reason | None = None
    functions: Mapping[str, sympy.Expr] = dataclasses.field(default_factory=dict)  # by name
    constants: tuple[sympy.Symbol, ...] = ()  # the free constants that the solution brings in
    penalty: sympy.Expr | None = None
    log_prior: sympy.Expr | None = None
    conditions: tuple[sympy.Basic, ...] = ()  # on the constants, for the verdict to hold
    log_normaliser: sympy.Expr | None = None
    detail: str | None = None
    temperature: sympy.Expr | None = None

    def rows(self) -> list[Row]:
        calls = {call.name: to_text(call) for call in self.template.atoms(AppliedUndef)}
        return [
            ("template", self.template),
            ("family", self.family.name),
            ("verdict", self.verdict + (f" ({self.reason})" if self.reason else "")),
            *((calls[name], value) for name, value in self.functions.items()),
            ("for any", self.constants or None),
            ("provided", self.conditions or None),
            ("temperature", self.temperature if self.verdict == "tempered" else None),
            ("penalty", self.penalty),
            ("log prior", self.log_prior),
            ("normaliser", None if self.log_normaliser is None else sympy.exp(self.log_normaliser)),
            ("note", self.detail),
        ]


class Vanishing(NamedTuple):
    size: sympy.Expr
    otherwise: Refusal


class _Impossible(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def solve(
    template: str | sympy.Expr,
    family: str | Family = "gaussian",
    constants: Mapping[str, float] | None = None,
    *,
    dimension: int | None = None,
    time_limit: float = TIME_LIMIT,
) -> Solution:
    """The functions of the scale that make a penalty a KL, and the prior that results.

    >>> solve("a(sigma) - b(sigma)*cos(mu)").functions["b"]
    b0*exp(-sigma**2/2)
    """
    formula = read(template, ("mu", "sigma"), constants, unknown_functions=True)
    calls = sorted(formula.atoms(AppliedUndef), key=lambda call: call.name)
    if not calls:
        raise FormulaError(
            "The formula has no unknown function, such as a(sigma), to solve for. Use explain."
        )
    if len({call.name for call in calls}) < len(calls):
        raise FormulaError("Call each unknown function with the same arguments every time.")
    if not get_family(family).has_scale:
        raise ObjectiveError(f"The {family} family has no scale for a function to depend on.")
    # A function of plain `sigma` may stand in a block too, for one of all the scales.
    unknowns = {call: sympy.Symbol(f"{call.name}(.)", real=True) for call in calls}
    question = pose(formula.xreplace(unknowns), sympy.S.Zero, family, None, dimension)
    positives = {c: p for c, p in question.positives.items() if c not in unknowns.values()}
    question = dataclasses.replace(question, positives=positives)
    if any(blocks.has_covariance(call) for call in calls):
        require_gaussian(question.family)
        question = dataclasses.replace(question, full_covariance=bool(question.block))
    blank = Solution(formula, question.family, "undecided")
    try:
        return within(checked_time_limit(time_limit), lambda: _solve(blank, question, unknowns))
    except Undecided as doubt:
        return dataclasses.replace(blank, detail=str(doubt))


def _solve(
    blank: Solution, question: Question, unknowns: dict[sympy.Expr, sympy.Symbol]
) -> Solution:
    """At temperature 1 if that can be done, and otherwise at another."""
    names = list(unknowns.values())
    log_prior, rest = _log_prior_at_each_scale(question)
    with assuming([c for c in constants_of(rest) if c not in names]) as assumed:
        vanishing = must_vanish(rest, question.family, names) if rest != 0 else []
    blank = dataclasses.replace(blank, conditions=question.conditions(assumed))
    solve_at = functools.partial(_solve_at, blank, question, unknowns, vanishing)
    try:
        return solve_at(log_prior.xreplace({_TEMPERATURE: 1}))
    except (_Impossible, Undecided) as failure:
        with contextlib.suppress(_Impossible):
            return solve_at(log_prior)
        if isinstance(failure, Undecided):
            raise
        reason, detail = failure.refusal.reason, failure.refusal.detail
        return dataclasses.replace(blank, verdict="not-bayesian", reason=reason, detail=detail)


def _solve_at(
    blank: Solution,
    question: Question,
    unknowns: dict[sympy.Expr, sympy.Symbol],
    vanishing: list[Vanishing],
    log_prior: sympy.Expr,
) -> Solution:
    weights = [indexed(THETA, index) for index in question.block] or [THETA]
    sizes = collect_terms(_expanded(log_prior), *weights)
    if any(has_scale(term) or term.has(*unknowns.values()) for term in sizes):
        raise Undecided("the shape of the prior changes with the scale")
    order = sorted(sizes, key=lambda term: (-_degree(term, weights), term == 1, str(term)))
    system = _System(list(unknowns.values()), {s.name for s in blank.template.free_symbols})
    system.constants += log_prior.free_symbols & {_TEMPERATURE}
    for size, otherwise in vanishing:
        system.cancel(size, otherwise)
    for term in order:
        system.fix(-sizes[term])
    _check_arguments(system.values, unknowns, question)
    temperature = system.values.get(_TEMPERATURE, sympy.S.One)
    if _TEMPERATURE in system.constants or temperature.has(*system.constants):
        raise Undecided("the template leaves the temperature open")
    if temperature == 0:
        raise _Impossible(NO_ENTROPY)

    def shown(expression: sympy.Expr) -> sympy.Expr:
        expression = question.shown(expression.xreplace({v: k for k, v in unknowns.items()}))
        return (
            blocks.with_variances(expression, question.block)
            if question.full_covariance
            else expression
        )

    prior = sympy.Add(*(system.reduced(sizes[t] / temperature) * t for t in order if t != 1))
    solved = dataclasses.replace(
        blank,
        functions={c.name: shown(system.values.get(u, u)) for c, u in unknowns.items()},
        constants=tuple(sorted(system.constants, key=str)),
        penalty=shown(question.working(question.penalty).xreplace(system.values)),
        log_prior=shown(prior),
        temperature=shown(temperature),
        detail="whether the prior has a finite integral is unknown",
    )
    with (
        contextlib.suppress(Undecided),
        assuming(constants_of(sympy.Tuple(prior, temperature)), signed=system.constants) as found,
    ):
        if sign(temperature) <= 0:
            raise _Impossible(NO_ENTROPY)
        require(sympy.Ne(temperature, 1) if temperature != 1 else sympy.true)
        proper, log_normaliser, _ = normalise_over(
            prior, question.block, question.family.multiplicative
        )
        return dataclasses.replace(
            solved,
            **verdict_fields(proper, temperature != 1),
            conditions=without_implied([*blank.conditions, *question.conditions(found)]),
            log_normaliser=None if log_normaliser is None else shown(log_normaliser),
            detail=None,
        )
    return solved


def _log_prior_at_each_scale(question: Question) -> tuple[sympy.Expr, sympy.Expr]:
    """Equation 5 times the temperature, and the terms that have no closed inverse."""
    family, penalty = question.family, question.working(question.penalty)
    if not question.block:
        line = to_additive(penalty + _TEMPERATURE * family.entropy, MU, family)
        inverse, rest = (from_additive(f, MU, family) for f in invert_exactly(line, family, SIGMA))
        return -inverse.xreplace({MU: THETA}), rest
    entropy = block_entropy(family, question.block, question.full_covariance)
    log_prior = rest = sympy.S.Zero
    for group in blocks.by_indices(penalty + _TEMPERATURE * entropy).values():
        for term in sympy.Add.make_args(group):
            try:
                apart = correlated(term, MU, -1) if question.full_covariance else term
                log_prior -= block_inverse(apart, family, lambda i: indexed(SIGMA, i))
            except Undecided:
                rest += term
    return log_prior, rest


class _System:
    """Equations saying that expressions in the unknown functions do not vary with the scale."""

    def __init__(self, unknowns: list[sympy.Symbol], taken: set[str]) -> None:
        self.unknowns, self.taken = unknowns, taken
        self.values: dict[sympy.Symbol, sympy.Expr] = {}
        self.constants: list[sympy.Symbol] = []

    def reduced(self, expression: sympy.Expr) -> sympy.Expr:
        expression = sympy.expand_mul(expression.xreplace(self.values))
        return (
            algebra.simplify(expression)
            if has_scale(expression) and not expression.has(*self.unknowns)
            else expression
        )

    def cancel(self, expression: sympy.Expr, otherwise: Refusal) -> None:
        """Makes the expression 0."""
        expression = self.reduced(expression)
        if expression.has(*self.unknowns):
            unknown, slope, offset = self._line(expression)
            self._set(unknown, sympy.expand_mul(-offset / slope))
        elif constants_of(expression):
            raise Undecided(_SPECIAL)
        elif expression != 0:
            raise _Impossible(otherwise)

    def fix(self, expression: sympy.Expr) -> None:
        """Makes the expression some constant."""
        expression = self.reduced(expression)
        present = [unknown for unknown in self.unknowns if expression.has(unknown)]
        if not present:
            self._constrain(expression)
            return
        first, *others = present
        if not (others or has_scale(expression)) and expression.diff(first).has(first):
            self._set(first, self._new_constant(first))
            return
        unknown, slope, offset = self._line(expression)
        # Scaled so that b(sigma) reads b0 times a function of sigma.
        level = self._new_constant(unknown) * slope.as_coeff_Mul()[0]
        self._set(unknown, sympy.expand_mul((level - offset) / slope))

    def _line(self, expression: sympy.Expr) -> tuple[sympy.Symbol, sympy.Expr, sympy.Expr]:
        """An unknown in which the expression is linear, with its slope and offset."""
        for unknown in filter(expression.has, self.unknowns):
            if not (slope := expression.diff(unknown)).has(*self.unknowns):
                return unknown, algebra.factor(slope), expression.xreplace({unknown: 0})
        raise Undecided("the unknown functions enter nonlinearly")

    def _new_constant(self, unknown: sympy.Symbol) -> sympy.Symbol:
        name = unknown.name.removesuffix("(.)")
        name += "_0" if name[-1].isdigit() else "0"
        while name in self.taken:
            name += "_"
        self.constants.append(sympy.Symbol(name, real=True))
        return self.constants[-1]

    def _constrain(self, expression: sympy.Expr) -> None:
        """No unknown is left to absorb the variation, so the free constants must remove it."""
        scales = [s for s in expression.free_symbols if has_scale(s)]
        if not scales or constant_value(expression) is not None:
            return
        sizes = collect_terms(sympy.expand(expression), *scales)
        equations = [size for term, size in sizes.items() if term != 1]
        answers = sympy.solve(equations, self.constants, dict=True) if self.constants else []
        if len(answers) != 1 or any(sympy.expand(e.xreplace(answers[0])) != 0 for e in equations):
            if set(constants_of(expression)) - set(self.constants):
                raise Undecided(_SPECIAL)
            varying = to_text(without_constant(-expression))
            detail = f"the log-prior keeps a coefficient {varying}, which varies with scale"
            raise _Impossible(Refusal("depends-on-scale", detail))
        for constant, value in answers[0].items():
            self.constants.remove(constant)
            self._set(constant, value)

    def _set(self, symbol: sympy.Symbol, value: sympy.Expr) -> None:
        self.values = {s: v.xreplace({symbol: value}) for s, v in self.values.items()}
        self.values[symbol] = value


def _check_arguments(
    values: dict[sympy.Symbol, sympy.Expr],
    unknowns: dict[sympy.Expr, sympy.Symbol],
    question: Question,
) -> None:
    """A function of `sigma[0]` alone cannot be made to depend on `sigma[1]`."""
    for call, unknown in unknowns.items():
        needed = {s for s in values.get(unknown, unknown).free_symbols if has_scale(s)}
        given = question.working(call).free_symbols
        if not (call.has(COVARIANCE, SIGMA) or needed <= given):
            raise Undecided(f"{to_text(call)} would have to depend on more than its arguments")


def _expanded(expression: sympy.Expr) -> sympy.Expr:
    """A sum of products, each with the scale outside its functions of theta where it can be."""
    expression = expression.replace(sympy.exp, lambda u: sympy.exp(algebra.cancel(u)))
    return sympy.expand(
        expression.replace(
            lambda n: n.func in (sympy.sin, sympy.cos) and n.args[0].is_Add, _unshifted
        ),
        log=False,
    )


def _unshifted(wave: sympy.Expr) -> sympy.Expr:
    weights = [s for s in wave.free_symbols if s.name.startswith("theta")]
    shift, angle = wave.args[0].as_independent(*weights, as_Add=True)
    return (
        wave.func(angle) * sympy.cos(shift) + wave.func(angle + sympy.pi / 2) * sympy.sin(shift)
        if weights
        else wave
    )


def _degree(term: sympy.Expr, weights: list[sympy.Symbol]) -> int:
    powers = term.as_powers_dict()
    return sum(int(p) for w in weights if (p := sympy.S(powers.get(w, 0))).is_Integer)


def must_vanish(rest: sympy.Expr, family: Family, unknowns: list[sympy.Symbol]) -> list[Vanishing]:
    """`rest` is the part of a template, in `mu` or `mu[i]`, that has no closed inverse."""
    variables = variables_of(rest)
    means = [variable for variable in variables if variable.name.startswith("mu")]
    free = [*unknowns, *(variable for variable in variables if variable not in means)]
    shapes: dict[sympy.Expr, sympy.Expr] = collections.defaultdict(lambda: sympy.S.Zero)
    for term, size in collect_terms(rest, *means).items():
        if term.has(*free):
            raise Undecided("a term that has no closed inverse changes its shape with the scale")
        fixed, size = sympy.factor_terms(size).as_independent(*free, as_Add=False)
        shapes[size] += fixed * term
    if len(shapes) > 1 and not _are_independent(list(shapes.values()), family):
        raise Undecided("the terms that have no closed inverse may cancel each other")
    return [Vanishing(size, _refusal_of_shape(shape, family)) for size, shape in shapes.items()]


def _are_independent(shapes: list[sympy.Expr], family: Family) -> bool:
    """They are if each has its first kink at a place of its own. One may have no kink."""
    if any(map(indices, shapes)):
        return False
    lines = (without_removable_kinks(to_additive(shape, MU, family), MU) for shape in shapes)
    firsts = {pieces(line, MU)[0].high if has_kinks(line, MU) else None for line in lines}
    return len(firsts) == len(shapes)


def _refusal_of_shape(shape: sympy.Expr, family: Family) -> Refusal:
    test = functools.partial(_refusal_in_one_weight, family=family)
    block = tuple(indices(shape))
    if not (refusal := on_some_axis(shape, block, family, test) if block else test(shape)):
        raise Undecided(f"{to_text(shape)} has no closed inverse")
    record_conditions(shape, refusal)
    return refusal


def _refusal_in_one_weight(shape: sympy.Expr, family: Family) -> Refusal | None:
    if refusal := rough_at_some_scale(shape, family):
        return refusal
    if not has_expectation(shape.xreplace({MU: THETA}), family, SIGMA):
        return DIVERGES
    # What is too rough for Gaussian noise is no exponential polynomial.
    refusal = rough_at_some_scale(to_additive(shape, MU, family), GAUSSIAN)
    return refusal and dataclasses.replace(_OTHER_SHAPE, faulty_part=refusal.faulty_part)
