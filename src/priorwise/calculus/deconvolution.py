"""Regularised numerical deconvolution, for a smooth penalty whose inverse has no closed form.

The inverse is sought as a weighted sum of shifted copies of the penalty. So it is again a
formula, holds on the whole line, and has the right tails.
"""

from collections.abc import Callable
from typing import Any

import sympy

from priorwise.calculus.families import Family
from priorwise.calculus.numerics import array_function, real_function
from priorwise.calculus.pieces import has_kinks
from priorwise.calculus.quadrature import landmarks
from priorwise.calculus.rationals import rational
from priorwise.calculus.roughness import excess_growth
from priorwise.calculus.signs import Undecided
from priorwise.calculus.singularities import singularity_within, vanishing_parts
from priorwise.calculus.symbols import MU, Z

TOLERANCE = 1e-5
# Copies on each side, and their spacing in standard deviations of the noise.
_FILTERS = ((2, 1 / 2), (4, 1 / 2), (7, 1 / 2), (12, 1 / 2), (12, 1 / 4), (20, 1 / 5))


def deconvolve(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> tuple[sympy.Expr, float]:
    """An f in mu with E[f(mu + N)] close to the penalty, and the relative residual."""
    if not _has_inverse(penalty, family, sigma):
        raise Undecided("its inverse has no closed form, and may not exist")
    import numpy as np

    value = array_function(penalty, MU)
    deviation = float(sigma * sympy.sqrt(family.variance))
    marks = np.array([0.0, *landmarks(penalty, MU)[:3]])[:, None]
    reach = np.sinh(np.linspace(-4, 4, 81)) * max(1, float(sigma)) / 2
    fitted, held_out = (marks + reach + 0.0123).ravel(), (marks + 1.07 * reach - 0.031).ravel()
    for n, fraction in _FILTERS:
        spacing = rational(float(f"{deviation * fraction:.2g}"))
        steps = np.arange(-n, n + 1)
        shifts = steps * float(spacing)
        design = _smoothed(value, fitted[:, None] + shifts, family, sigma, 161)
        # The weights must undo the smoothing of every quadratic exactly.
        moments = np.vander(steps, 3, increasing=True).T
        wanted = [1, 0, -float(family.variance * sigma**2 / spacing**2)]
        start, free = np.linalg.lstsq(moments, wanted)[0], np.linalg.svd(moments)[2][3:].T
        if not np.isfinite(design).all():
            break
        miss = value(fitted) - design @ start
        weights = start + free @ np.linalg.lstsq(design @ free, miss, rcond=1e-9)[0]
        check = _smoothed(value, held_out[:, None] + shifts, family, sigma, 301)
        # Relative to what smoothing changes, so that doing nothing cannot pass.
        change = np.abs(check[:, n] - value(held_out))
        typical = np.quantile(change, 0.75)
        residual = float(np.max(np.abs(check @ weights - value(held_out)) / (change + typical)))
        if residual < TOLERANCE:
            exact = {k: rational(w) for k, w in enumerate(weights.round(12), -n) if k}
            exact[0] = 1 - sum(exact.values())
            copies = (w * penalty.xreplace({MU: MU + k * spacing}) for k, w in exact.items())
            return sympy.Add(*copies), residual
    raise Undecided("numerical deconvolution left too large a residual")


def _has_inverse(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    """A small residual proves nothing, so the penalty must first be smoother than the family."""
    if penalty.free_symbols != {MU} or has_kinks(penalty, MU) or family.log_density is None:
        return False
    if not family.variance.is_finite or (family.multiplicative and not family.is_gaussian):
        return False
    if family.is_gaussian and not (
        all(part.is_polynomial(MU) for part in vanishing_parts(penalty, MU))
        and all(call.args[-1].is_polynomial(MU) for call in penalty.atoms(sympy.Function))
        and excess_growth(penalty, family, sigma) < 0.99
    ):
        return False
    if family.analytic_width == 0 and family.invertible is not False:
        return False
    width = 1.01 * float(family.analytic_width * sigma) + 1e-9
    return singularity_within(penalty, MU, width) is None


def _smoothed(
    value: Callable[[Any], Any], points: Any, family: Family, sigma: sympy.Expr, nodes: int
) -> Any:
    """The trapezoid rule after a change of variable, which is exponentially accurate here."""
    import numpy as np

    low, high = map(float, family.support)
    log_density = real_function(family.log_density, Z)
    if np.isfinite(low) and np.isfinite(high):
        unit, weights = np.polynomial.legendre.leggauss(nodes // 2)
        z = (low + high + (high - low) * unit) / 2
    else:
        u = np.linspace(-1, 1, nodes) * (4 if log_density(60.0) < -50 else 9)
        z, weights = 2 * np.sinh(u), np.cosh(u)
    weights = weights * np.exp([log_density(float(node)) for node in z])
    kept = weights > 1e-30
    return value(points[..., None] + float(sigma) * z[kept]) @ (weights[kept] / weights[kept].sum())
