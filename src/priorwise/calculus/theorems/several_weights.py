"""The calculus over a block. Parts that share no weight are settled apart (Proposition 1)."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import sympy

from priorwise.calculus.analysis.expectation import (
    block_entropy,
    block_expectation,
    coordinatewise,
    from_additive,
    has_expectation,
    sections,
    to_additive,
)
from priorwise.calculus.analysis.identity import constant_value
from priorwise.calculus.analysis.piecewise import STEPS
from priorwise.calculus.analysis.signs import require, sign
from priorwise.calculus.analysis.small_scale import SmallScaleLimit, small_scale_limit
from priorwise.calculus.families import Family
from priorwise.calculus.formula import algebra, blocks
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.grammar import NON_REAL_ATOMS
from priorwise.calculus.formula.symbols import (
    DETERMINANT,
    MU,
    SIGMA,
    THETA,
    as_scalar,
    at_coordinate,
    indexed,
)
from priorwise.calculus.theorems.findings import DIVERGES, NO_ENTROPY, Finding, FoundPrior, Refusal
from priorwise.calculus.theorems.fixed_scale import (
    at_fixed_scale,
    invert_exactly,
    obstacle_to_inversion,
)
from priorwise.calculus.theorems.free_scale import (
    at_free_scale,
    by_heat_equation,
    candidate_log_prior,
    mismatch,
    rough_at_some_scale,
)
from priorwise.calculus.theorems.smoothness import isolated_jump

_ORDER_OF_REASONS = ("grows-too-fast", "too-rough", "depends-on-scale")
_LARGEST_DETERMINANT = 5
_UNEQUAL = Refusal("depends-on-scale", "the weights' entropies enter with different temperatures")


def for_block(
    penalty: sympy.Expr, family: Family, sigma: sympy.Expr | None, block: list[int]
) -> Finding:
    """The penalty is in coordinates. A fixed `sigma` is that of every weight."""
    if family.is_point:
        return FoundPrior(-penalty.xreplace({indexed(MU, i): indexed(THETA, i) for i in block}))
    independent = blocks.diagonal(penalty, block)
    if sigma is not None:
        independent = independent.xreplace({indexed(SIGMA, i): sigma for i in block})
    constant, parts = blocks.components(independent)
    present = {index for part in parts for index in part}
    parts |= {(index,): sympy.S.Zero for index in block if index not in present}

    @functools.cache
    def one(part: sympy.Expr) -> Finding:
        return at_free_scale(part, family) if sigma is None else at_fixed_scale(part, family, sigma)

    priors, refusals, doubts = [], [], []
    for own, part in parts.items():
        try:
            found = (
                one(as_scalar(part, *own)) if len(own) == 1 else _coupled(part, family, sigma, own)
            )
        except Undecided as doubt:
            doubts.append(doubt)
            continue
        if isinstance(found, Refusal):
            names = ", ".join(map(str, own))
            refusals.append(
                dataclasses.replace(
                    found, detail=f"in weight{'s' * (len(own) > 1)} {names}, {found.detail}"
                )
            )
        else:
            priors.append(
                FoundPrior(
                    at_coordinate(found.log_prior, own[0]), found.temperature, found.residual
                )
            )
    if refusals:
        return min(refusals, key=lambda refusal: _ORDER_OF_REASONS.index(refusal.reason))
    if doubts:
        raise doubts[0]
    if not _all_equal([prior.temperature for prior in priors]):
        return _UNEQUAL
    temperature = priors[0].temperature
    log_prior = sympy.Add(*(prior.log_prior for prior in priors)) - constant / temperature
    residual = max((p.residual for p in priors if p.residual is not None), default=None)
    return FoundPrior(log_prior, temperature, residual)


def for_full_covariance(penalty: sympy.Expr, family: Family, block: list[int]) -> Finding:
    """A full covariance includes the diagonal ones, which already name the prior."""
    found = for_block(penalty, family, None, block)
    if isinstance(found, Refusal):
        return found
    return _compare_with_block_kl(
        penalty, found.log_prior, found.temperature, family, block, full=True
    )


def _all_equal(temperatures: list[sympy.Expr]) -> bool:
    gaps = {algebra.cancel(temperature - temperatures[0]) for temperature in temperatures} - {0}
    if gaps:
        require(sympy.Or(*(sympy.Ne(gap, 0) for gap in gaps)))
    return not gaps


def _coupled(
    penalty: sympy.Expr, family: Family, sigma: sympy.Expr | None, block: tuple[int, ...]
) -> Finding:
    if sigma is not None:
        return _coupled_at_fixed_scale(penalty, family, sigma, block)
    along_axes = functools.partial(on_some_axis, penalty, block, family)
    rough = functools.partial(rough_at_some_scale, family=family)
    try:
        found = _coupled_at_free_scale(penalty, family, block)
    except Undecided:
        heat_test = functools.partial(by_heat_equation, family=family)
        if not (refusal := along_axes(rough) or (family.is_gaussian and along_axes(heat_test))):
            raise
        return refusal
    if isinstance(found, FoundPrior):
        return (penalty.has(*STEPS) and along_axes(isolated_jump)) or found
    return (found.reason == "depends-on-scale" and along_axes(rough)) or found


def _coupled_at_free_scale(penalty: sympy.Expr, family: Family, block: tuple[int, ...]) -> Finding:
    limits = coordinate_limits(penalty, family, list(block))
    temperatures = [limits[(index,)].temperature for index in block]
    if any(limit.shape is None for limit in limits.values()):
        return NO_ENTROPY
    weights = {MU: THETA} | {indexed(MU, index): indexed(THETA, index) for index in block}
    for own, limit in limits.items():
        shape: sympy.Expr = limit.shape
        for line in sections(shape.xreplace(weights), own, family, SIGMA) if own else ():
            # In a coupled term, what is left open here is settled by the comparison below.
            with contextlib.suppress(*[Undecided] * (len(own) > 1)):
                if not has_expectation(line, family, SIGMA):
                    return DIVERGES
    if any(t is None or sign(t) <= 0 for t in temperatures):
        return NO_ENTROPY
    if not _all_equal(temperatures):
        return _UNEQUAL
    log_prior = block_candidate(limits, temperatures[0], family)
    return _compare_with_block_kl(
        penalty, log_prior, temperatures[0], family, list(block), full=False
    )


def coordinate_limits(
    penalty: sympy.Expr, family: Family, block: list[int]
) -> dict[tuple[int, ...], SmallScaleLimit]:
    """The small-scale limit of each weight's own terms, in `mu`, and of the coupled terms."""
    groups = {(index,): sympy.S.Zero for index in block} | blocks.by_indices(penalty)
    one = functools.cache(lambda part: small_scale_limit(part, family.multiplicative))
    limits: dict[tuple[int, ...], SmallScaleLimit] = {}
    for own, part in groups.items():
        if len(own) == 1:
            limits[own] = one(as_scalar(part, *own))
            continue
        shape = part.xreplace({indexed(SIGMA, index): 0 for index in own})
        divisors = (p.base for p in part.atoms(sympy.Pow) if not p.exp.is_positive)
        vanishes = any(d.xreplace({indexed(SIGMA, i): 0 for i in own}) == 0 for d in divisors)
        if vanishes or shape.has(*NON_REAL_ATOMS):
            shape = _limit_of_ridge(part, own)
        limits[own] = SmallScaleLimit(shape, sympy.S.Zero)
    return limits


def _limit_of_ridge(part: sympy.Expr, block: tuple[int, ...]) -> sympy.Expr:
    """For terms that depend on the means through one linear form, as a fused lasso's do."""
    means = [indexed(MU, index) for index in block]
    part = part.xreplace({indexed(SIGMA, index): SIGMA for index in block})
    for line in sympy.ordered(part.atoms(sympy.Add)):
        slopes = [line.diff(mean) for mean in means]
        if not line.has(SIGMA) and all(slope.is_number and slope != 0 for slope in slopes):
            ridge = sympy.expand(part.xreplace({means[0]: means[0] + (MU - line) / slopes[0]}))
            if not ridge.has(*means):
                shape, temperature = small_scale_limit(ridge)
                if shape is not None and temperature == 0:
                    return shape.xreplace({MU: line})
    raise Undecided("a coupled term is singular as the scales tend to 0")


def block_candidate(
    limits: dict[tuple[int, ...], SmallScaleLimit], temperature: sympy.Expr, family: Family
) -> sympy.Expr:
    """`candidate_log_prior` for a block, all of whose limits exist."""
    parts = []
    for own, limit in limits.items():
        shape: sympy.Expr = limit.shape
        if len(own) == 1:
            parts.append(at_coordinate(candidate_log_prior(shape, temperature, family), *own))
        else:
            weights = {indexed(MU, index): indexed(THETA, index) for index in own}
            parts.append(-shape.xreplace(weights) / temperature)
    return sympy.Add(*parts)


def _compare_with_block_kl(
    penalty: sympy.Expr,
    log_prior: sympy.Expr,
    temperature: sympy.Expr,
    family: Family,
    block: list[int],
    full: bool,
) -> Finding:
    closed, rest = block_expectation(-log_prior, family, full, stable=False)
    if rest != 0:
        raise Undecided("the candidate's KL has no closed form")
    gap = sympy.expand_mul(
        sympy.expand_log(penalty - temperature * (closed - block_entropy(family, block, full)))
    )
    if gap.has(DETERMINANT) and len(block) <= _LARGEST_DETERMINANT:
        matrix = sympy.Matrix([[blocks.covariance_entry(i, j) for j in block] for i in block])
        gap = gap.xreplace({DETERMINANT: sympy.expand(matrix.det(method="berkowitz"))})
    elif gap.has(DETERMINANT) and not gap.is_polynomial(*blocks.off_diagonal(gap) or [MU]):
        raise Undecided("write the determinant of so large a covariance as det(Sigma)")
    if (offset := constant_value(gap, family.multiplicative, beside=penalty)) is None:
        return mismatch(log_prior, gap)
    return FoundPrior(log_prior - offset.value / temperature, temperature, offset.residual)


def block_inverse(
    function: sympy.Expr, family: Family, scale: Callable[[int], sympy.Expr]
) -> sympy.Expr:
    """The f in `theta[i]` with E[f] = function, for an exponential polynomial."""

    def step(part: sympy.Expr, index: int) -> sympy.Expr:
        inverse, rest = invert_exactly(to_additive(part, MU, family), family, scale(index))
        if rest != 0:
            raise Undecided("the coupled terms have no closed inverse")
        return from_additive(inverse, MU, family).xreplace({MU: THETA})

    return coordinatewise(function, MU, THETA, step)


def _coupled_at_fixed_scale(
    penalty: sympy.Expr, family: Family, sigma: sympy.Expr, block: tuple[int, ...]
) -> Finding:
    def rough(line: sympy.Expr) -> Refusal | None:
        rest = invert_exactly(to_additive(line, MU, family), family, sigma)[1]
        return obstacle_to_inversion(rest, family, sigma)

    groups = {(index,): sympy.S.Zero for index in block} | blocks.by_indices(penalty)
    parts = []
    try:
        for own, part in groups.items():
            if len(own) > 1:
                parts.append(FoundPrior(-block_inverse(part, family, lambda _: sigma)))
            elif isinstance(
                found := at_fixed_scale(as_scalar(part, *own), family, sigma), FoundPrior
            ):
                parts.append(
                    FoundPrior(at_coordinate(found.log_prior, *own), residual=found.residual)
                )
            else:
                raise Undecided("one weight's own terms have no inverse")
    except Undecided:
        if refusal := on_some_axis(penalty, block, family, rough):
            return refusal
        raise
    residual = max((p.residual for p in parts if p.residual is not None), default=None)
    return FoundPrior(sympy.Add(*(part.log_prior for part in parts)), residual=residual)


def on_some_axis(
    penalty: sympy.Expr,
    block: tuple[int, ...],
    family: Family,
    test: Callable[[sympy.Expr], Refusal | None],
) -> Refusal | None:
    """With the other weights held still, a KL is a KL in the remaining one."""
    seen = set()
    for held in (sympy.S(int(family.multiplicative)), sympy.Rational(3, 7)):
        for index in block:
            still = {indexed(MU, i): held for i in block if i != index}
            still |= {indexed(SIGMA, i): sympy.Rational(5, 7) for i in block if i != index}
            line = as_scalar(penalty.xreplace(still), index)
            if line not in seen and not line.has(*NON_REAL_ATOMS):
                seen.add(line)
                with contextlib.suppress(Undecided):
                    if refusal := test(line):
                        return refusal
    return None
