"""The leading term of a formula as its variable X tends to infinity.

One pass over the expression finds it in milliseconds, and it copes with sines, which SymPy's
general limits do not. Those are called only when leading terms cancel. A limit at another point is
taken by substitution, such as sigma = 1/X.
"""

import functools
from dataclasses import dataclass, replace

import sympy

from priorwise.calculus.analysis.piecewise import KINKS, sign_of_range, without_kinks
from priorwise.calculus.analysis.signs import Sign, sign
from priorwise.calculus.formula.algebra import is_natural_power
from priorwise.calculus.formula.deadline import Undecided, within

X = sympy.Dummy("x", positive=True)  # the variable that tends to infinity
_0, _1 = sympy.S.Zero, sympy.S.One
_LIMIT_SECONDS = 1.0
_SLOPE_AT_ZERO = {
    **dict.fromkeys((sympy.sin, sympy.tan, sympy.sinh, sympy.tanh, sympy.asinh, sympy.atan), _1),
    sympy.erf: 2 / sympy.sqrt(sympy.pi),
}
_AT_INFINITY = {sympy.tanh: _1, sympy.erf: _1, sympy.atan: sympy.pi / 2}


@dataclass(frozen=True)
class LeadingTerm:
    """The term coefficient * exp(rate) * X**a * log(X)**b * log(log(X))**c, for powers a, b, c.

    The coefficient is constant or a bounded oscillation, and `rate` is 0 or outgrows log(X).
    """

    coefficient: sympy.Expr
    rate: sympy.Expr = _0
    powers: tuple[sympy.Expr, ...] = (_0, _0, _0)

    def __mul__(self, other: "LeadingTerm") -> "LeadingTerm":
        powers = tuple(a + b for a, b in zip(self.powers, other.powers, strict=True))
        return LeadingTerm(self.coefficient * other.coefficient, self.rate + other.rate, powers)

    def __pow__(self, exponent: sympy.Expr) -> "LeadingTerm":
        powers = tuple(power * exponent for power in self.powers)
        return LeadingTerm(self.coefficient**exponent, self.rate * exponent, powers)


CONSTANT = LeadingTerm(_1)
LOGARITHM = LeadingTerm(_1, powers=(_0, _1, _0))


def limit(expression: sympy.Expr) -> sympy.Expr:
    """SymPy's general limit as X grows: slow, so it is the last resort."""
    value = within(_LIMIT_SECONDS, lambda: sympy.gruntz(expression, X, sympy.oo))
    if value.has(X, sympy.nan, sympy.zoo, sympy.I, sympy.AccumBounds):
        raise Undecided("a limit is unknown")
    return value


class Asymptotics:
    """Finds and compares leading terms, with the signs of constants settled by `decide`."""

    def __init__(self, decide: Sign = sign) -> None:
        self._decide = decide
        self._known: dict[sympy.Expr, LeadingTerm] = {}

    def beyond_kinks(self, expression: sympy.Expr, *others: sympy.Symbol) -> sympy.Expr:
        """The expression beyond its last kink in X, and without its kinks in `others`."""

        def smooth_term(term: sympy.Expr) -> sympy.Expr:
            try:
                return without_kinks(term, lambda s: self.sign(self.leading(s)), X, *others)
            except Undecided:  # kinks without end, as in abs(sin(X))
                if others:
                    raise
                return term

        return sympy.Add(*map(smooth_term, sympy.Add.make_args(expression)))

    def leading(self, expression: sympy.Expr) -> LeadingTerm:
        """The term to which the expression is asymptotic as X tends to infinity."""
        if expression not in self._known:
            self._known[expression] = self._leading(expression)
        return self._known[expression]

    def tail(self, expression: sympy.Expr) -> LeadingTerm:
        """`leading`, for an expression that may have kinks."""
        return self.leading(self.beyond_kinks(expression))

    def sign(self, lead: LeadingTerm) -> int:
        """The sign that a leading term keeps for all large X."""
        if not lead.coefficient.has(X):
            return self._decide(lead.coefficient)
        if steady := sign_of_range(lead.coefficient, X):
            return steady
        raise Undecided("the formula oscillates for ever")

    def compare(self, a: LeadingTerm, b: LeadingTerm = CONSTANT) -> int:
        """1 if a outgrows b, -1 if b outgrows a, and 0 if they are of one order."""
        if a.coefficient == 0:
            return 0 if b.coefficient == 0 else -1
        if b.coefficient == 0:
            return 1
        if a.rate != b.rate and (gap := sympy.expand(a.rate - b.rate)) != 0:
            lead = self.leading(gap)
            if self.compare(lead, LOGARITHM) <= 0:
                raise Undecided("two exponentials are too close to rank")
            return self.sign(lead)
        gaps = (self._decide(p - q) for p, q in zip(a.powers, b.powers, strict=True) if p != q)
        return next((gap for gap in gaps if gap), 0)

    def _leading(self, node: sympy.Expr) -> LeadingTerm:
        if not node.has(X):
            return LeadingTerm(node)
        if node == X:
            return LeadingTerm(_1, powers=(_1, _0, _0))
        if node.is_Add:
            return self._sum(node)
        if node.is_Mul:
            product = functools.reduce(LeadingTerm.__mul__, map(self.leading, node.args))
            if product.rate != 0:
                merged = self._exponential(sympy.expand(product.rate))
                return replace(product, rate=_0) * merged
            return product
        if node.is_Pow and node.exp.has(X):
            return self._exponential(node.exp * sympy.log(node.base))
        if node.is_Pow:
            base = self.leading(node.base)
            if base.coefficient.has(X) and not is_natural_power(node):
                self.sign(base)  # an oscillation through zero has no bounded power
            return base**node.exp
        if node.func is sympy.exp:
            return self._exponential(node.args[0])
        if node.func is sympy.log:
            return self._logarithm(node.args[0])
        if node.func in KINKS:
            return self._recurring_kink(node)
        return self._call(node)

    def _recurring_kink(self, node: sympy.Expr) -> LeadingTerm:
        """For a kink that switches branch for ever, as abs(sin(X)) does."""
        if node.func is sympy.Abs:
            lead = self.leading(node.args[0])
            return replace(lead, coefficient=abs(lead.coefficient))
        values = [case.expr for case in node.args] if node.is_Piecewise else node.args
        if node.func in (sympy.sign, sympy.Heaviside) or all(
            self.compare(self.leading(value)) <= 0 for value in values
        ):
            return LeadingTerm(node)
        raise Undecided("the formula switches branch for ever")

    def _sum(self, node: sympy.Expr) -> LeadingTerm:
        """The largest of the terms. Where those cancel, it expands, and then takes limits."""
        leads = [self.leading(term) for term in node.args]
        top = max(leads, key=functools.cmp_to_key(self.compare))
        total = sympy.Add(*(lead.coefficient for lead in leads if self.compare(lead, top) == 0))
        if sympy.expand(total) != 0 and not (total.is_number and sign(total) == 0):
            return replace(top, coefficient=total)
        if (expanded := sympy.expand(node)) != node:
            return self.leading(expanded)
        if node.free_symbols != {X} or any(w.has(X) for w in node.atoms(sympy.sin, sympy.cos)):
            raise Undecided("leading terms cancel")
        power = limit(sympy.log(node**2) / (2 * sympy.log(X)))
        coefficient = limit(node / X**power) if power.is_finite else _0
        if coefficient == 0 or not coefficient.is_finite:
            raise Undecided("leading terms cancel")
        return LeadingTerm(coefficient, powers=(power, _0, _0))

    def _exponential(self, argument: sympy.Expr) -> LeadingTerm:
        """The leading term of exp(argument)."""
        result = CONSTANT
        for term in sympy.Add.make_args(argument):
            lead = self.leading(term)
            if (order := self.compare(lead)) <= 0:
                result *= LeadingTerm(sympy.exp(lead.coefficient) if order == 0 else _1)
            elif self.compare(lead, LOGARITHM) > 0:
                result *= LeadingTerm(_1, term)
            else:
                factor, call = term.as_independent(X, as_Add=False)
                if call.func is not sympy.log:
                    raise Undecided("an exponent grows too slowly to rank")
                result *= self.leading(call.args[0]) ** factor
        if result.rate.is_Add and self.compare(self.leading(result.rate), LOGARITHM) <= 0:
            raise Undecided("exponents cancel")
        return result

    def _logarithm(self, argument: sympy.Expr) -> LeadingTerm:
        """The leading term of log(argument)."""
        lead = self.leading(argument)
        if lead.coefficient.has(X):
            self.sign(lead)
        if lead.rate != 0:
            return self.leading(lead.rate)
        a, b, c = lead.powers
        if a != 0:
            return LeadingTerm(a, powers=(_0, _1, _0))
        if b != 0:
            return LeadingTerm(b, powers=(_0, _0, _1))
        if c != 0:
            raise Undecided("three logarithms deep")
        if lead.coefficient == 1:  # log(1 + u) is asymptotic to u
            return self.leading(argument - 1)
        return LeadingTerm(sympy.log(lead.coefficient))

    def _call(self, node: sympy.Expr) -> LeadingTerm:
        """For any other function, by whether its argument tends to 0, a constant or infinity."""
        function, argument = node.func, node.args[-1]
        lead = self.leading(argument)
        order = self.compare(lead)
        if order > 0:
            return self._call_at_infinity(node, argument, lead)
        if order < 0 and function in _SLOPE_AT_ZERO:
            return LeadingTerm(_SLOPE_AT_ZERO[function]) * lead
        if order < 0 and function in (sympy.expint, sympy.loggamma):
            return self.leading(-sympy.log(argument))
        if order < 0 and function is sympy.gamma:
            return lead**-_1
        value = function(*node.args[:-1], lead.coefficient if order == 0 else _0)
        unbounded = function in (sympy.tan, sympy.gamma, sympy.loggamma, sympy.polygamma)
        if value == 0 or value.has(sympy.zoo, sympy.oo, sympy.nan) or (unbounded and value.has(X)):
            raise Undecided(f"{function.__name__} is at a zero or a pole")
        return LeadingTerm(value)

    def _call_at_infinity(
        self, node: sympy.Expr, argument: sympy.Expr, lead: LeadingTerm
    ) -> LeadingTerm:
        function = node.func
        if function in (sympy.sin, sympy.cos):
            return LeadingTerm(node)
        side = self.sign(lead)
        if function in _AT_INFINITY:
            return LeadingTerm(side * _AT_INFINITY[function])
        if function in (sympy.sinh, sympy.cosh):
            half = sympy.Rational(side if function is sympy.sinh else 1, 2)
            return LeadingTerm(half) * self._exponential(side * argument)
        if function is sympy.asinh:
            return LeadingTerm(side * _1) * self._logarithm(side * argument)
        if function is sympy.erfc:
            tail = sympy.exp(-(argument**2)) / (argument * sympy.sqrt(sympy.pi))
            return self.leading(tail) if side > 0 else LeadingTerm(2 * _1)
        if side > 0 and function is sympy.expint:
            return self.leading(sympy.exp(-argument) / argument)
        if side > 0 and function is sympy.loggamma:
            return lead * self._logarithm(argument)
        raise Undecided(f"{function.__name__} has no known growth")
