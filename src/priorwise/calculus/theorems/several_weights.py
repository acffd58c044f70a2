"""Proposition 1: a sum of penalties on separate weights gives a product of priors.

    r = sum_k r_k(q_k),  r_k = T * KL(q_k, prior_k)    =>    r = T * KL(q, product_k prior_k)

So a block's penalty is split into parts that share no weight, which must agree on T. A part in one
weight goes to `fixed_scale.py` or `free_scale.py`, and one that couples several is treated here by
the same two methods.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable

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
    vector,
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
    rough_at_some_scale,
    scale_mismatch,
)
from priorwise.calculus.theorems.smoothness import isolated_jump

_ORDER_OF_REASONS = ("grows-too-fast", "too-rough", "depends-on-scale")
_LARGEST_DETERMINANT = 5
_UNEQUAL = Refusal("depends-on-scale", "the weights' entropies enter with different temperatures")


def for_block(
    penalty: sympy.Expr, family: Family, sigma: sympy.Expr | None, block: list[int]
) -> Finding:
    """The prior of a penalty in coordinates, on independent weights, or why there is none.

    A fixed `sigma` is that of every weight.
    """
    if family.is_point:
        return FoundPrior(-blocks.at_weights(penalty, block))
    independent = blocks.diagonal(penalty, block)
    if sigma is not None:
        independent = blocks.at_scale(independent, block, sigma)
    constant, parts = blocks.components(independent)
    present = {index for part in parts for index in part}
    parts |= {(index,): sympy.S.Zero for index in block if index not in present}

    @functools.cache  # many weights usually share one formula
    def for_one_weight(part: sympy.Expr) -> Finding:
        return at_free_scale(part, family) if sigma is None else at_fixed_scale(part, family, sigma)

    priors, refusals, doubts = [], [], []
    for group, part in parts.items():
        try:
            if len(group) == 1:
                found = for_one_weight(as_scalar(part, *group))
            elif sigma is None:
                found = _coupled_at_free_scale(part, family, group)
            else:
                found = _coupled_at_fixed_scale(part, family, sigma, group)
        except Undecided as doubt:  # a refusal of another part would still settle it
            doubts.append(doubt)
            continue
        if isinstance(found, Refusal):
            refusals.append(_located(found, group))
        else:
            priors.append(_at_index(found, group[0]))
    if refusals:
        return min(refusals, key=lambda refusal: _ORDER_OF_REASONS.index(refusal.reason))
    if doubts:
        raise doubts[0]
    if not _all_equal([prior.temperature for prior in priors]):
        return _UNEQUAL
    product = _product_of(priors)
    log_prior = product.log_prior - constant / product.temperature
    return dataclasses.replace(product, log_prior=log_prior)


def for_full_covariance(penalty: sympy.Expr, family: Family, block: list[int]) -> Finding:
    """The prior of a penalty on correlated Gaussian weights, or why there is none.

    The diagonal covariances already name the prior, so it remains to compare at a full one.
    """
    found = for_block(penalty, family, None, block)
    if isinstance(found, Refusal):
        return found
    return _compare_with_block_kl(
        penalty, found.log_prior, found.temperature, family, block, full=True
    )


def _located(refusal: Refusal, group: tuple[int, ...]) -> Refusal:
    """The refusal, saying which weights it is about."""
    noun = "weights" if len(group) > 1 else "weight"
    detail = f"in {noun} {', '.join(map(str, group))}, {refusal.detail}"
    return dataclasses.replace(refusal, detail=detail)


def _at_index(prior: FoundPrior, index: int) -> FoundPrior:
    return dataclasses.replace(prior, log_prior=at_coordinate(prior.log_prior, index))


def _product_of(priors: list[FoundPrior]) -> FoundPrior:
    """The product of priors at one temperature, which is as certain as the least certain."""
    log_prior = sympy.Add(*(prior.log_prior for prior in priors))
    residuals = [prior.residual for prior in priors if prior.residual is not None]
    return FoundPrior(log_prior, priors[0].temperature, max(residuals, default=None))


def _term_groups(penalty: sympy.Expr, block: Iterable[int]) -> dict[tuple[int, ...], sympy.Expr]:
    """The terms by the weights that they mention, with 0 for a weight that has none to itself."""
    return {(index,): sympy.S.Zero for index in block} | blocks.by_indices(penalty)


def _all_equal(temperatures: list[sympy.Expr]) -> bool:
    """Whether the temperatures are all the same. If not, it records that they must differ."""
    gaps = {algebra.cancel(temperature - temperatures[0]) for temperature in temperatures} - {0}
    if gaps:
        require(sympy.Or(*(sympy.Ne(gap, 0) for gap in gaps)))
    return not gaps


def _coupled_at_free_scale(penalty: sympy.Expr, family: Family, block: tuple[int, ...]) -> Finding:
    """`at_free_scale` for coupled weights, whose roughness is sought along each axis."""
    along_axes = functools.partial(on_some_axis, penalty, block, family)
    rough = functools.partial(rough_at_some_scale, family=family)
    try:
        found = _test_block_candidate(penalty, family, block)
    except Undecided:
        refusal = along_axes(rough)
        if refusal is None and family.is_gaussian:
            refusal = along_axes(functools.partial(by_heat_equation, family=family))
        if refusal is None:
            raise
        return refusal
    if isinstance(found, FoundPrior):
        refusal = along_axes(isolated_jump) if penalty.has(*STEPS) else None
    else:
        refusal = along_axes(rough) if found.reason == "depends-on-scale" else None
    return refusal or found


def _test_block_candidate(penalty: sympy.Expr, family: Family, block: tuple[int, ...]) -> Finding:
    """Tests the candidate that the small-scale limits name against Conditions (i) and (iii)."""
    limits = coordinate_limits(penalty, family, list(block))
    temperatures = [limits[(index,)].temperature for index in block]
    if any(limit.shape is None for limit in limits.values()):
        return NO_ENTROPY
    for group, limit in limits.items():
        shape = blocks.at_weights(limit.shape, block).xreplace({MU: THETA})
        for line in sections(shape, group, family, SIGMA) if group else ():
            try:
                if not has_expectation(line, family, SIGMA):
                    return DIVERGES
            except Undecided:
                if len(group) == 1:  # for a coupled term, the comparison below settles it
                    raise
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
    """The small-scale limit of each group of terms. That of a single weight is in plain `mu`."""
    for_one_weight = functools.cache(lambda part: small_scale_limit(part, family.multiplicative))
    limits: dict[tuple[int, ...], SmallScaleLimit] = {}
    for group, part in _term_groups(penalty, block).items():
        if len(group) == 1:
            limits[group] = for_one_weight(as_scalar(part, *group))
            continue
        shape = blocks.at_scale(part, group, 0)
        divisors = (p.base for p in part.atoms(sympy.Pow) if not p.exp.is_positive)
        vanishes = any(blocks.at_scale(d, group, 0) == 0 for d in divisors)
        if vanishes or shape.has(*NON_REAL_ATOMS):
            shape = _limit_of_ridge(part, group)
        limits[group] = SmallScaleLimit(shape, sympy.S.Zero)
    return limits


def _limit_of_ridge(part: sympy.Expr, block: tuple[int, ...]) -> sympy.Expr:
    """The small-scale limit of terms in one linear form of the means, such as a fused lasso's."""
    means = vector(MU, block)
    part = blocks.at_scale(part, block, SIGMA)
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
    for group, limit in limits.items():
        if len(group) == 1:
            log_prior = candidate_log_prior(limit.shape, temperature, family)
            parts.append(at_coordinate(log_prior, *group))
        else:
            parts.append(-blocks.at_weights(limit.shape, group) / temperature)
    return sympy.Add(*parts)


def _compare_with_block_kl(
    penalty: sympy.Expr,
    log_prior: sympy.Expr,
    temperature: sympy.Expr,
    family: Family,
    block: list[int],
    full: bool,
) -> Finding:
    """`compare_with_kl` for a block, whose KL must have a closed form."""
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
        return scale_mismatch(log_prior, gap)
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
    """`at_fixed_scale` for coupled weights, whose shared terms must be exponential polynomials."""

    def rough(line: sympy.Expr) -> Refusal | None:
        rest = invert_exactly(to_additive(line, MU, family), family, sigma)[1]
        return obstacle_to_inversion(rest, family, sigma)

    parts = []
    try:
        for group, part in _term_groups(penalty, block).items():
            if len(group) > 1:
                parts.append(FoundPrior(-block_inverse(part, family, lambda _: sigma)))
                continue
            found = at_fixed_scale(as_scalar(part, *group), family, sigma)
            if isinstance(found, Refusal):
                raise Undecided("one weight's own terms have no inverse")
            parts.append(_at_index(found, *group))
    except Undecided:
        if refusal := on_some_axis(penalty, block, family, rough):
            return refusal
        raise
    return _product_of(parts)


def on_some_axis(
    penalty: sympy.Expr,
    block: tuple[int, ...],
    family: Family,
    test: Callable[[sympy.Expr], Refusal | None],
) -> Refusal | None:
    """A refusal by `test` of the penalty in one weight, with the others held fixed.

    With the other weights held fixed, a KL is a KL in the remaining one.
    """
    seen = set()
    origin = sympy.S.One if family.multiplicative else sympy.S.Zero
    for held in (origin, sympy.Rational(3, 7)):
        for index in block:
            others = {indexed(MU, i): held for i in block if i != index}
            others |= {indexed(SIGMA, i): sympy.Rational(5, 7) for i in block if i != index}
            line = as_scalar(penalty.xreplace(others), index)
            if line not in seen and not line.has(*NON_REAL_ATOMS):
                seen.add(line)
                with contextlib.suppress(Undecided):
                    if refusal := test(line):
                        return refusal
    return None
