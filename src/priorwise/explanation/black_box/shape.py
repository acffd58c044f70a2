"""What can be told of a function of one weight from its values."""

import contextlib
import math
from collections.abc import Callable, Iterable

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import THETA, Z
from priorwise.calculus.rationals import rational
from priorwise.errors import PriorwiseError
from priorwise.formulas import evaluate
from priorwise.quadrature import features

Curve = Callable[[Tensor], Tensor]
_HIGHEST_DEGREE = 6


def as_formula(
    theta: Tensor, values: Tensor, error: Tensor, hints: Iterable[sympy.Expr] = ()
) -> sympy.Expr | None:
    """A hint or a polynomial that gives the values, up to a constant and within their error."""
    if not (values.isfinite() & error.isfinite()).all():
        return None
    error = 4 * error + 1e-11 * values.abs()

    def fits(guess: Tensor) -> bool:
        gap, best = values - guess, error.argmin()
        return bool(((gap - gap[best]).abs() <= error + error[best]).all())

    for hint in hints:
        with contextlib.suppress(PriorwiseError):
            if fits(evaluate(hint, {"theta": theta}, theta)):
                return hint
    for degree in range(_HIGHEST_DEGREE + 1):
        powers = torch.vander(theta, degree + 1, increasing=True)
        design = powers / error[:, None]
        lengths = design.norm(dim=0)
        sizes = (
            torch.linalg.lstsq(design / lengths, values / error, driver="gelsd").solution / lengths
        )
        if fits(powers @ sizes):
            for k in range(degree, 0, -1):  # each coefficient gets the fewest digits that fit
                for short in (0.0, *(float(f"{sizes[k]:.{digits}g}") for digits in range(1, 13))):
                    trial = sizes.index_fill(0, torch.tensor(k), short)
                    if fits(powers @ trial):
                        sizes = trial
                        break
            return sympy.Add(*(rational(c) * THETA**k for k, c in enumerate(sizes.tolist()) if k))
    return None


def roughness(curve: Curve, error: Curve, sigma: float, family: calculus.Family) -> float | None:
    """The place of a kink or a jump that smoothing by this family could not have left."""
    if family.smooth or family.name == "laplace":
        slowest = 30.0  # a second difference falls 100-fold with a 10-fold step, but 10 at a kink
    elif family.name == "uniform":
        slowest = 3.0
    else:
        return None
    for place in features(curve, {}):
        if family.multiplicative and place <= 0:
            continue
        steps = (
            sigma
            * (place if family.multiplicative else 1)
            * torch.tensor([1e-2, 1e-3, 1e-4]).double()
        )
        theta = place + steps[:, None] * torch.tensor([-1.0, 0.1, 1.2], dtype=torch.float64)
        bends = curve(theta).diff(n=2).abs()[:, 0]
        if (
            bends[-1] > 10 * error(theta[-1, ::2]).max()
            and (bends[:-1] < slowest * bends[1:]).all()
        ):
            return place
    return None


def outgrows(curve: Curve, family: calculus.Family) -> bool:
    """Whether it grows so fast that its expectation is infinite at some scale."""
    if family.multiplicative or family.log_density is None or family.support[1].is_finite:
        return False
    for side in (1, -1):
        theta = side * 1.5 ** torch.arange(1, 30, dtype=torch.float64)
        decay = -evaluate(family.log_density, {Z.name: theta}, theta) - theta.abs().log()
        growth = curve(theta).abs().log()
        growth, decay = growth[growth.isfinite()].diff(), decay[growth.isfinite()].diff()
        ratio = growth / decay
        if (
            len(ratio) >= 2
            and ratio[-1] > 0.999 * ratio[-2]
            and ratio[-1] > (0.999 if decay[-1] < 50 else 1e-3)
        ):
            return True
    return False


def is_integrable(log_density: Curve, positive: bool, reach: float = 1e14) -> bool | None:
    """From the power at which the mass falls off, towards infinity and towards each pole."""
    distances = torch.logspace(0, math.log10(reach), 1400, dtype=torch.float64)
    ends = [(0.0, side * distances) for side in ((1,) if positive else (1, -1))]
    for place in features(log_density, {}):
        if log_density(distances.new_tensor([place + 1e-3])).abs() > 1e4:
            continue  # so far from the bulk, rounding error would pass for a pole
        near = torch.logspace(-3, -9, 1400, dtype=torch.float64) * (abs(place) or 1)
        ends += [
            (place, side * near) for side in (1, -1) if not positive or place + side * near[0] > 0
        ]
    answers = [_falls_off(log_density(at + steps) + steps.abs().log()) for at, steps in ends]
    return False if False in answers else None if None in answers else True


def _falls_off(log_mass: Tensor) -> bool | None:
    known = log_mass[: int((~log_mass.isnan()).cumprod(0).sum())]
    if len(known) < 60:
        return None
    before, last = (float(part.max()) for part in known[-len(known) // 3 :].tensor_split(2))
    if last == -math.inf or last < before - 0.1:
        return True
    return False if last > before - 1e-3 else None
