"""Solves a template, a penalty with unknown functions of the scale, so that it is a KL.

Theorem 1 (Eq. 5) gives a log-prior at each scale,

    log_prior(theta; sigma) = sum_k c_k(sigma) * f_k(theta),

whose coefficients c_k hold the unknown functions. Condition (iii) says that each c_k is constant,
and these equations are solved from the top degree down. Corollaries 3 to 6 are examples.

If a prior's smoothings at all scales combine finitely many fixed functions of mu, their span is
closed under smoothing, so the log-prior is an exponential polynomial. Whatever else the template
holds, or whatever has no expectation in the family, must therefore vanish.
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
    vector,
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
from priorwise.calculus.theorems.results import (
    Displayable,
    Row,
    Verdict,
    verdict_fields,
    verdict_text,
)
from priorwise.calculus.theorems.several_weights import block_inverse, on_some_axis
from priorwise.errors import FormulaError, ObjectiveError

_TEMPERATURE = sympy.Dummy("T", real=True)
_SPECIAL = "there is a solution only for special values of the constants, if any"
_OTHER_SHAPE = Refusal("depends-on-scale", "a prior would give it another shape at each scale")


@dataclass(frozen=True, repr=False)
class Solution(Displayable):
    """What `solve` found: the functions that make a template a KL, and its prior.

    With `functions` put in, the template is temperature * KL(q, exp(log_prior)) + a constant.
    """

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
            ("verdict", verdict_text(self.verdict, self.reason)),
            *((calls[name], value) for name, value in self.functions.items()),
            ("for any", self.constants or None),
            ("provided", self.conditions or None),
            ("temperature", self.temperature if self.verdict == "tempered" else None),
            ("penalty", self.penalty),
            ("log prior", self.log_prior),
            ("normaliser", None if self.log_normaliser is None else sympy.exp(self.log_normaliser)),
            ("note", self.detail),
        ]


class _Vanishing(NamedTuple):
    """A coefficient that must be 0, and the refusal if it cannot be."""

    coefficient: sympy.Expr
    otherwise: Refusal


class _Impossible(Exception):
    """Raised when no choice of the unknown functions meets an equation."""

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
    # Each call becomes a symbol, so a function of plain `sigma` may stand in a block too.
    unknowns = {call: sympy.Symbol(f"{call.name}(.)", real=True) for call in calls}
    question = pose(formula.xreplace(unknowns), sympy.S.Zero, family, None, dimension)
    positives = {c: p for c, p in question.positives.items() if c not in unknowns.values()}
    question = dataclasses.replace(question, positives=positives)
    if any(blocks.has_covariance(call) for call in calls):
        require_gaussian(question.family)
        question = dataclasses.replace(question, full_covariance=bool(question.block))
    undecided = Solution(formula, question.family, "undecided")
    try:
        return within(checked_time_limit(time_limit), lambda: _solve(undecided, question, unknowns))
    except Undecided as doubt:
        return dataclasses.replace(undecided, detail=str(doubt))


def _solve(
    undecided: Solution, question: Question, unknowns: dict[sympy.Expr, sympy.Symbol]
) -> Solution:
    """Solves at temperature 1 if that can be done, and otherwise with the temperature unknown."""
    names = list(unknowns.values())
    log_prior, rest = _log_prior_at_each_scale(question)
    with assuming([c for c in constants_of(rest) if c not in names]) as assumed:
        vanishing = _vanishing_terms(rest, question.family, names) if rest != 0 else []
    undecided = dataclasses.replace(undecided, conditions=question.conditions(assumed))
    solve_at = functools.partial(_solve_at, undecided, question, unknowns, vanishing)
    try:
        return solve_at(log_prior.xreplace({_TEMPERATURE: 1}))
    except (_Impossible, Undecided) as failure:
        with contextlib.suppress(_Impossible):
            return solve_at(log_prior)
        if isinstance(failure, Undecided):
            raise
        reason, detail = failure.refusal.reason, failure.refusal.detail
        return dataclasses.replace(undecided, verdict="not-bayesian", reason=reason, detail=detail)


def _solve_at(
    undecided: Solution,
    question: Question,
    unknowns: dict[sympy.Expr, sympy.Symbol],
    vanishing: list[_Vanishing],
    log_prior: sympy.Expr,
) -> Solution:
    """Makes each coefficient of the log-prior constant, and then integrates the prior."""
    weights = vector(THETA, question.block) or [THETA]
    coefficients = collect_terms(_separated(log_prior), *weights)
    if any(has_scale(term) or term.has(*unknowns.values()) for term in coefficients):
        raise Undecided("the shape of the prior changes with the scale")
    order = sorted(coefficients, key=lambda term: (-_degree(term, weights), term == 1, str(term)))
    taken = {symbol.name for symbol in undecided.template.free_symbols}
    equations = _Equations(list(unknowns.values()), taken)
    if log_prior.has(_TEMPERATURE):
        equations.constants.append(_TEMPERATURE)
    for coefficient, otherwise in vanishing:
        equations.make_zero(coefficient, otherwise)
    for term in order:
        equations.make_constant(-coefficients[term])
    _check_arguments(equations.values, unknowns, question)
    temperature = equations.values.get(_TEMPERATURE, sympy.S.One)
    if _TEMPERATURE in equations.constants or temperature.has(*equations.constants):
        raise Undecided("the template leaves the temperature open")
    if temperature == 0:
        raise _Impossible(NO_ENTROPY)

    def user_form(expression: sympy.Expr) -> sympy.Expr:
        expression = question.user_form(expression.xreplace({v: k for k, v in unknowns.items()}))
        if question.full_covariance:
            return blocks.with_variances(expression, question.block)
        return expression

    shapes = (term for term in order if term != 1)
    prior = sympy.Add(*(equations.reduced(coefficients[f] / temperature) * f for f in shapes))
    solved = dataclasses.replace(
        undecided,
        functions={c.name: user_form(equations.values.get(u, u)) for c, u in unknowns.items()},
        constants=tuple(sorted(equations.constants, key=str)),
        penalty=user_form(question.internal_form(question.penalty).xreplace(equations.values)),
        log_prior=user_form(prior),
        temperature=user_form(temperature),
        detail="whether the prior has a finite integral is unknown",
    )
    constants = constants_of(sympy.Tuple(prior, temperature))
    with contextlib.suppress(Undecided), assuming(constants, signed=equations.constants) as found:
        if sign(temperature) <= 0:
            raise _Impossible(NO_ENTROPY)
        if temperature != 1:
            require(sympy.Ne(temperature, 1))
        proper, log_normaliser, _ = normalise_over(
            prior, question.block, question.family.multiplicative
        )
        return dataclasses.replace(
            solved,
            **verdict_fields(proper, temperature != 1),
            conditions=without_implied([*undecided.conditions, *question.conditions(found)]),
            log_normaliser=None if log_normaliser is None else user_form(log_normaliser),
            detail=None,
        )
    return solved


def _log_prior_at_each_scale(question: Question) -> tuple[sympy.Expr, sympy.Expr]:
    """Equation 5 times the temperature, and the terms that have no closed inverse."""
    family, penalty = question.family, question.internal_form(question.penalty)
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


class _Equations:
    """Equations saying that expressions in the unknown functions do not vary with the scale."""

    def __init__(self, unknowns: list[sympy.Symbol], taken: set[str]) -> None:
        self.unknowns = unknowns
        self.taken = taken  # names that a new constant must avoid
        self.values: dict[sympy.Symbol, sympy.Expr] = {}  # what is solved so far
        self.constants: list[sympy.Symbol] = []  # those that the solution leaves free

    def reduced(self, expression: sympy.Expr) -> sympy.Expr:
        """The expression with the values found so far put in."""
        expression = sympy.expand_mul(expression.xreplace(self.values))
        if has_scale(expression) and not expression.has(*self.unknowns):
            return algebra.simplify(expression)
        return expression

    def make_zero(self, expression: sympy.Expr, otherwise: Refusal) -> None:
        """Solves expression = 0. If nothing can, the template is refused as `otherwise` says."""
        expression = self.reduced(expression)
        if expression.has(*self.unknowns):
            unknown, slope, offset = self._linear_in_unknown(expression)
            self._set(unknown, sympy.expand_mul(-offset / slope))
        elif constants_of(expression):
            raise Undecided(_SPECIAL)
        elif expression != 0:
            raise _Impossible(otherwise)

    def make_constant(self, expression: sympy.Expr) -> None:
        """Solves expression = a constant, which is new and free if an unknown can absorb it."""
        expression = self.reduced(expression)
        present = [unknown for unknown in self.unknowns if expression.has(unknown)]
        if not present:
            self._constrain(expression)
            return
        first, *others = present
        if not (others or has_scale(expression)) and expression.diff(first).has(first):
            self._set(first, self._new_constant(first))
            return
        unknown, slope, offset = self._linear_in_unknown(expression)
        # Scaled so that b(sigma) reads b0 times a function of sigma.
        level = self._new_constant(unknown) * slope.as_coeff_Mul()[0]
        self._set(unknown, sympy.expand_mul((level - offset) / slope))

    def _linear_in_unknown(
        self, expression: sympy.Expr
    ) -> tuple[sympy.Symbol, sympy.Expr, sympy.Expr]:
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
        """Ties the free constants so that an expression with no unknown does not vary."""
        scales = [s for s in expression.free_symbols if has_scale(s)]
        if not scales or constant_value(expression) is not None:
            return
        coefficients = collect_terms(sympy.expand(expression), *scales)
        equations = [coefficient for term, coefficient in coefficients.items() if term != 1]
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
    """Raises Undecided if a function of `sigma[0]` alone would have to depend on `sigma[1]`."""
    for call, unknown in unknowns.items():
        needed = {s for s in values.get(unknown, unknown).free_symbols if has_scale(s)}
        given = question.internal_form(call).free_symbols
        if not (call.has(COVARIANCE, SIGMA) or needed <= given):
            raise Undecided(f"{to_text(call)} would have to depend on more than its arguments")


def _separated(expression: sympy.Expr) -> sympy.Expr:
    """The expression as a sum of products, with the scale outside the functions of theta."""
    expression = expression.replace(sympy.exp, lambda u: sympy.exp(algebra.cancel(u)))
    expression = expression.replace(
        lambda node: node.func in (sympy.sin, sympy.cos) and node.args[0].is_Add, _without_phase
    )
    return sympy.expand(expression, log=False)


def _without_phase(sinusoid: sympy.Expr) -> sympy.Expr:
    """Expands sin or cos of (angle + shift), so that the shift leaves the function of theta."""
    weights = [s for s in sinusoid.free_symbols if s.name.startswith("theta")]
    if not weights:
        return sinusoid
    shift, angle = sinusoid.args[0].as_independent(*weights, as_Add=True)
    function = sinusoid.func
    return function(angle) * sympy.cos(shift) + function(angle + sympy.pi / 2) * sympy.sin(shift)


def _degree(term: sympy.Expr, weights: list[sympy.Symbol]) -> int:
    powers = term.as_powers_dict()
    return sum(int(p) for w in weights if (p := sympy.S(powers.get(w, 0))).is_Integer)


def _vanishing_terms(
    rest: sympy.Expr, family: Family, unknowns: list[sympy.Symbol]
) -> list[_Vanishing]:
    """The coefficients in `rest`, the part of a template that has no closed inverse."""
    variables = variables_of(rest)
    means = [variable for variable in variables if variable.name.startswith("mu")]
    free = [*unknowns, *(variable for variable in variables if variable not in means)]
    shapes: dict[sympy.Expr, sympy.Expr] = collections.defaultdict(lambda: sympy.S.Zero)
    for term, coefficient in collect_terms(rest, *means).items():
        if term.has(*free):
            raise Undecided("a term that has no closed inverse changes its shape with the scale")
        fixed, coefficient = sympy.factor_terms(coefficient).as_independent(*free, as_Add=False)
        shapes[coefficient] += fixed * term
    if len(shapes) > 1 and not _are_independent(list(shapes.values()), family):
        raise Undecided("the terms that have no closed inverse may cancel each other")
    return [_Vanishing(c, _refusal_of_shape(shape, family)) for c, shape in shapes.items()]


def _are_independent(shapes: list[sympy.Expr], family: Family) -> bool:
    """Whether the shapes are linearly independent, as their first kinks being apart shows.

    One of them may have no kink.
    """
    if any(map(indices, shapes)):
        return False
    lines = (without_removable_kinks(to_additive(shape, MU, family), MU) for shape in shapes)
    firsts = {pieces(line, MU)[0].high if has_kinks(line, MU) else None for line in lines}
    return len(firsts) == len(shapes)


def _refusal_of_shape(shape: sympy.Expr, family: Family) -> Refusal:
    """Why no prior gives this fixed function of the means."""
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
    return dataclasses.replace(_OTHER_SHAPE, faulty_part=refusal.faulty_part) if refusal else None
