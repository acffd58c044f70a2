"""The log-prior that a function tends to as sigma tends to 0, and what its values show of it.

Values can show a formula, a kink, a growth that is too fast, and whether an integral is finite.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import THETA, Z
from priorwise.calculus.formula.algebra import rational
from priorwise.errors import PriorwiseError
from priorwise.explanation.black_box.commutation import entropy_of
from priorwise.explanation.black_box.probe import Probe, ordinary_points, scale_range
from priorwise.formulas import evaluate
from priorwise.quadrature import expectation, features

Curve = Callable[[Tensor], Tensor]  # a function of one weight

_GENERIC_WEIGHT = 0.3719  # unlikely to be a special point of any penalty
_HIGHEST_DEGREE = 6


@dataclass(frozen=True)
class Limit:
    """A penalty's candidate log-prior, as a torch function of theta.

    It is -(r(theta, sigma) / temperature + entropy), at a `sigma` small enough to stand for 0.
    """

    probe: Probe
    family: calculus.Family
    sigma: float
    temperature: float

    def __call__(self, theta: Tensor) -> Tensor:
        at = theta.detach().cpu().double()
        with torch.no_grad():
            value = self._value(at).to(theta)
            if not theta.requires_grad:
                return value
            # Central differences, since the user's code need not be differentiable.
            floor = 0.0 if self.family.multiplicative else 0.1
            step = self.probe.precision ** (1 / 3) * (at.abs() + floor)
            grad = (self._value(at + step) - self._value(at - step)) / (2 * step)
        return value + (theta - theta.detach()) * grad.to(theta)

    def error(self, theta: Tensor) -> Tensor:
        """A bound on its rounding error."""
        return self.probe.error(theta, self._sigma_at(theta)) / self.temperature

    def is_proper(self) -> bool | None:
        """Whether its integral is finite, judged on weights at which the scale is still small."""
        return is_integrable(self, self.family.multiplicative, 1 / max(self.sigma, 1e-14))

    def has_converged(self) -> bool:
        """Whether a smaller scale would give the same function, up to a constant."""
        theta = ordinary_points(self.family, 64)[0]
        coarser = replace(self, sigma=3 * self.sigma)
        values = self(theta)
        change = values - coarser(theta)
        spread = (values - values.nanmedian()).abs().nanmedian()
        drift = (change - change.nanmedian()).abs().nanmedian()
        error = self.error(theta).nanmedian()
        if not (drift <= 1e-4 * spread + 3 * error and error < 1e-3 * (spread + 1)):
            return False
        # A peak that keeps its area as it narrows is a point mass, which no function has.
        peaks = torch.tensor(features(self, {}), dtype=torch.float64)[:, None]
        theta = peaks + self._sigma_at(peaks) * torch.tensor([-1.1, 0.1, 0.9])
        values = self(theta)
        change_at_peaks = (values - coarser(theta) - change.nanmedian()).abs()
        return not (change_at_peaks > 0.01 / self.sigma**0.5 + 1e-4 * values.abs()).any()

    def reproduces_penalty(self) -> bool:
        """Whether the KL to it, times the temperature, is the function at ordinary points."""
        mu, sigma = ordinary_points(self.family, 8 if self.probe.is_slow else 48)
        wanted = self._expected_log_prior(mu, sigma)
        found = expectation(self, {}, mu, sigma, self.family, precision=30 * self.probe.precision)
        finite = found.isfinite()
        agrees = (found - wanted).abs() < 1e-3 * (1 + wanted.abs())
        return bool(finite.sum() > len(mu) / 2 and agrees[finite].all())

    def _expected_log_prior(self, mu: Tensor, sigma: Tensor) -> Tensor:
        """What E_q[log prior] must be, if the penalty is temperature * KL(q, prior)."""
        return -self.probe(mu, sigma) / self.temperature - entropy_of(self.family)(mu, sigma)

    def _sigma_at(self, theta: Tensor) -> Tensor:
        """The scale for each weight. It grows with a large weight, which would round it away."""
        if self.family.multiplicative:
            return torch.full_like(theta, self.sigma)
        return self.sigma * theta.abs().clamp(min=1)

    def _value(self, theta: Tensor) -> Tensor:
        sigma = self._sigma_at(theta)
        value = self._expected_log_prior(theta, sigma)
        return value - self._drift * (sigma / self.sigma).log() if self.sigma else value

    @functools.cached_property
    def _drift(self) -> float:
        """The derivative in log(sigma), which is 0 if `temperature` is the function's true one."""
        sigma = self.sigma * torch.tensor([1.0, 10.0], dtype=torch.float64)
        change = self._expected_log_prior(torch.full_like(sigma, _GENERIC_WEIGHT), sigma).diff()
        return float(change.nan_to_num(0, 0, 0)) / math.log(10)


def converged_limits(probe: Probe, family: calculus.Family, temperature: float) -> Iterator[Limit]:
    """The limits that have converged, from the smallest scale up.

    The smallest is best, unless the user's code loses its digits there.
    """
    lowest = scale_range(family)[0] / 101
    for sigma in (1e-12, 1e-8, 1e-6, 1e-4, 1e-3):
        if sigma > lowest and (limit := Limit(probe, family, sigma, temperature)).has_converged():
            yield limit


def fit_formula(
    theta: Tensor, values: Tensor, error: Tensor, guess: sympy.Expr | None = None
) -> sympy.Expr | None:
    """The guess or a polynomial, if it gives the values up to a constant and within their error."""
    if not (values.isfinite() & error.isfinite()).all():
        return None
    error = 4 * error + 1e-11 * values.abs()
    best = error.argmin()

    def fits(predicted: Tensor) -> bool:
        residuals = values - predicted
        return bool(((residuals - residuals[best]).abs() <= error + error[best]).all())

    with contextlib.suppress(PriorwiseError):
        if guess is not None and fits(evaluate(guess, {"theta": theta}, theta)):
            return guess
    for degree in range(_HIGHEST_DEGREE + 1):
        powers = torch.vander(theta, degree + 1, increasing=True)
        design = powers / error[:, None]
        lengths = design.norm(dim=0)
        scaled = torch.linalg.lstsq(design / lengths, values / error, driver="gelsd").solution
        coefficients = scaled / lengths
        if fits(powers @ coefficients):
            return _shortest_polynomial(coefficients, powers, fits)
    return None


def _shortest_polynomial(
    coefficients: Tensor, powers: Tensor, fits: Callable[[Tensor], bool]
) -> sympy.Expr:
    """The polynomial less its constant, with each coefficient in the fewest digits that fit."""
    for k in range(len(coefficients) - 1, 0, -1):
        roundings = [float(f"{coefficients[k]:.{digits}g}") for digits in range(1, 13)]
        for rounded in (0.0, *roundings):
            trial = coefficients.index_fill(0, torch.tensor(k), rounded)
            if fits(powers @ trial):
                coefficients = trial
                break
    return sympy.Add(*(rational(c) * THETA**k for k, c in enumerate(coefficients.tolist()) if k))


def find_kink(probe: Probe, sigma: float, family: calculus.Family) -> float | None:
    """The mu of a kink or a jump that smoothing by this family could not have left.

    With a step 10 times smaller, a second difference falls 100-fold where the function is smooth,
    10-fold at a kink, and not at all at a jump.
    """
    if family.smooth or family.name == "laplace":
        least_fall = 30.0
    elif family.name == "uniform":  # which leaves kinks, but no jumps
        least_fall = 3.0
    else:
        return None
    for mu in features(functools.partial(probe, sigma=sigma), {}):
        if family.multiplicative and mu <= 0:
            continue
        unit = sigma * mu if family.multiplicative else sigma
        steps = unit * torch.tensor([1e-2, 1e-3, 1e-4]).double()
        theta = mu + steps[:, None] * torch.tensor([-1.0, 0.1, 1.2], dtype=torch.float64)
        second = probe(theta, sigma).diff(n=2).abs()[:, 0]
        is_above_rounding = second[-1] > 10 * probe.error(theta[-1, ::2], sigma).max()
        if is_above_rounding and (second[:-1] < least_fall * second[1:]).all():
            return mu
    return None


def grows_too_fast(curve: Curve, family: calculus.Family) -> bool:
    """Whether it grows so fast that its expectation is infinite at some scale."""
    if family.multiplicative or family.log_density is None or family.support[1].is_finite:
        return False
    for side in (1, -1):
        theta = side * 1.5 ** torch.arange(1, 30, dtype=torch.float64)
        log_size = curve(theta).abs().log()
        log_mass = evaluate(family.log_density, {Z.name: theta}, theta) + theta.abs().log()
        finite = log_size.isfinite()
        growth, decay = log_size[finite].diff(), -log_mass[finite].diff()
        if len(growth) < 2:
            continue
        # A wider scale slows the decay of light tails at will, but not that of power tails.
        least_ratio = 0.999 if decay[-1] < 50 else 1e-3
        before, last = (growth / decay)[-2:]
        if last > 0.999 * before and last > least_ratio:
            return True
    return False


def is_integrable(log_density: Curve, positive: bool, farthest: float = 1e14) -> bool | None:
    """Whether a density's mass falls off towards infinity and each pole. None if unclear."""
    distances = torch.logspace(0, math.log10(farthest), 1400, dtype=torch.float64)
    approaches = [(0.0, side * distances) for side in ((1,) if positive else (1, -1))]
    for pole in features(log_density, {}):
        if log_density(distances.new_tensor([pole + 1e-3])).abs() > 1e4:
            continue  # so far from the bulk, rounding error would pass for a pole
        near = torch.logspace(-3, -9, 1400, dtype=torch.float64) * (abs(pole) or 1)
        for side in (1, -1):
            if not positive or pole + side * near[0] > 0:
                approaches.append((pole, side * near))
    answers = [_falls_off(log_density(at + steps) + steps.abs().log()) for at, steps in approaches]
    if False in answers:
        return False
    return None if None in answers else True


def _falls_off(log_mass: Tensor) -> bool | None:
    """Whether the mass per decade shrinks towards the end of a sequence. None if unclear."""
    before_any_nan = log_mass[: int((~log_mass.isnan()).cumprod(0).sum())]
    if len(before_any_nan) < 60:
        return None
    last_third = before_any_nan[-len(before_any_nan) // 3 :]
    before, last = (float(half.max()) for half in last_third.tensor_split(2))
    if last == -math.inf or last < before - 0.1:
        return True
    return False if last > before - 1e-3 else None
