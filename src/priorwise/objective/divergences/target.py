"""What divergences need to know of one parameter's prior."""

import functools
import math
from collections.abc import Callable

import sympy
import torch
from torch import Tensor

from priorwise.calculus import THETA
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate, stabilise
from priorwise.objective.divergences.law import Law
from priorwise.objective.divergences.rule import FAR
from priorwise.objective.divergences.scores import quantiles
from priorwise.objective.priors.base import LINE, LOC, NORMAL, POSITIVES, SCALE, Density
from priorwise.quadrature.chunks import CHUNK
from priorwise.quadrature.integrand import Integrand, rows_of, value_at
from priorwise.quadrature.sharpness import sharp_places

Value = float | Tensor  # one number for all weights, or a tensor in the prior's own shape
_LANDMARKS = (0.0, -1.0, 1.0, -3.0, 3.0, -6.5, 6.5)  # normal scores


class Target:
    """A prior's density, with one row for each distinct place in its parameters' shape."""

    def __init__(self, density: Density) -> None:
        self.density = density
        self.logarithmic = density.support == POSITIVES
        shapes = (value.shape for value in density.values.values() if isinstance(value, Tensor))
        self.shape = torch.broadcast_shapes(*shapes)
        self._moments: dict[bool, tuple[Value, Value]] = {}

    @functools.cached_property
    def rows(self) -> Tensor:
        return torch.arange(self.shape.numel())

    @functools.cached_property
    def _values(self) -> dict[str, Value]:
        return {
            name: self.column(value) if isinstance(value, Tensor) and value.ndim else float(value)
            for name, value in self.density.values.items()
        }

    def column(self, value: Value) -> Tensor:
        wide = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        return wide.expand(self.shape).reshape(-1, 1)

    def _as_value(self, column: Tensor) -> Value:
        return column.reshape(self.shape) if self.shape else float(column)

    @functools.cached_property
    def _log_density(self) -> Integrand:
        """Of x. A formula is rewritten, so that it holds where exp(x) is beyond float64."""
        if not self.logarithmic:
            return self.density.integrand
        if function := self.density.function:
            return lambda x, **values: function(x.exp(), **values) + x
        on_logs = self.density.log_density.xreplace({THETA: sympy.exp(THETA)})
        return sympy.expand_log(on_logs) + THETA

    @functools.cached_property
    def _normal(self) -> tuple[Value, Value] | None:
        formula, given = self._log_density, self.density.values
        if self.shape and formula == NORMAL and isinstance(given[SCALE.name], float):
            return given[LOC.name], given[SCALE.name]  # a whole network's centres, left uncopied
        if self.density.support not in (LINE, POSITIVES) or not isinstance(formula, sympy.Expr):
            return None
        formula = sympy.expand_log(formula)
        if not formula.is_polynomial(THETA) or sympy.degree(formula, THETA) != 2:
            return None
        square, linear, _ = sympy.Poly(formula, THETA).all_coeffs()
        loc, scale = (
            self._as_value(evaluate(expression, self._values, self.column(0.0)))
            for expression in (sympy.cancel(-linear / square / 2), sympy.sqrt(-1 / square / 2))
        )
        return loc, scale

    def normal(self, logarithmic: bool) -> tuple[Value, Value] | None:
        """The mean and sd, if theta is normal or, with `logarithmic`, its logarithm is."""
        return self._normal if self.density.proper and logarithmic == self.logarithmic else None

    def law(self, rows: Tensor) -> Law:
        """The prior of these rows, on their device."""
        centre, scale, marks = (part.to(rows.device)[rows] for part in self._layout)
        return self._law(rows, centre, scale, marks)

    def _law(self, rows: Tensor, centre: Tensor, scale: Tensor, marks: Tensor) -> Law:
        values = {
            name: value.to(rows.device)[rows] if isinstance(value, Tensor) else value
            for name, value in self._values.items()
        }
        low, high = (min(max(end, -FAR), FAR) for end in self.density.support)

        def at(function: Integrand, x: Tensor) -> Tensor:
            if not self.logarithmic and self.density.support != LINE:  # nodes round onto the ends
                x = x.clamp(math.nextafter(low, high), math.nextafter(high, low))
            if x.requires_grad and not self.logarithmic:  # and onto cusps, which have no slope
                x = x.detach().where((x[:, :, None] == marks[:, None]).any(2), x)
            return value_at(function, values, x)

        # Autograd's second derivative of a mixture overflows, and the formula's does not.
        slope = None if self.density.function else functools.partial(at, _slope(self._log_density))
        ends = torch.full_like(centre, low), torch.full_like(centre, high)
        log_density = functools.partial(at, self._log_density)
        return Law(log_density, centre, scale, *ends, marks, self.logarithmic, slope)

    def features(self, rows: Tensor) -> Tensor:
        """The values of theta at which the density may have a kink, a pole or a spike."""
        like = torch.zeros(len(rows), dtype=torch.float64)
        places = sharp_places(self.density.integrand, rows_of(self._values, rows), like)[0]
        return places.nan_to_num(0.0, 0.0, 0.0)

    @functools.cached_property
    @torch.no_grad()
    def _layout(self) -> list[Tensor]:
        surveys = map(self._survey, self.rows.split(CHUNK))
        return [torch.cat(parts) for parts in zip(*surveys, strict=True)]

    def _survey(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Finds where the mass lies."""
        features, zero = self.features(rows), torch.zeros(len(rows), 1, dtype=torch.float64)
        if not self.density.proper:
            return zero, zero + 1, features
        law = self._law(rows, zero, zero + 1, features)
        rule = law.rule(law.log_density)
        mass = law.masses(rule)
        if not ((mass.sum(1) - 1).abs() < 1e-3).all():
            raise ObjectiveError(
                "The prior's density could not be integrated to 1. Give it one support for all "
                "weights and no very heavy tails or poles, or use pw.KL(prior)."
            )
        x = quantiles(rule.x, mass, mass.new_tensor(_LANDMARKS))
        return x[:, :1], (x[:, 2:3] - x[:, 1:2]) / 2, torch.cat([features, law.theta(x[:, 3:])], 1)

    @torch.no_grad()
    def summary(self, function: Callable[[Tensor], Tensor]) -> Value:
        """A column computed from row numbers, in the prior's shape."""
        return self._as_value(torch.cat([function(rows) for rows in self.rows.split(CHUNK)]))

    def moments(self, logarithmic: bool = False) -> tuple[Value, Value]:
        """The mean and sd of theta, or of its logarithm. Infinite where they do not exist."""

        def moment(rows: Tensor, about: Tensor | None) -> Tensor:
            law = self.law(rows).on_logs() if logarithmic else self.law(rows)
            change = torch.positive if logarithmic else law.theta
            centre = change(law.centre) if about is None else about[rows]
            unit = change(law.centre + law.scale) - change(law.centre)
            if about is None:
                mean = centre + unit * law.mean(lambda x: (change(x) - centre) / unit)
                return mean.masked_fill(mean.abs() < 1e-11 * unit, 0.0)
            spread = unit * law.mean(lambda x: ((change(x) - centre) / unit) ** 2).sqrt()
            return spread.where(centre.isfinite(), math.inf)

        if normal := self.normal(logarithmic):
            return normal
        if logarithmic not in self._moments:
            mean = self.summary(lambda rows: moment(rows, None))
            sd = self.summary(lambda rows: moment(rows, self.column(mean)))
            self._moments[logarithmic] = mean, sd
        return self._moments[logarithmic]

    @torch.no_grad()
    def has_pole(self, log_size: Callable[[Law, Tensor], Tensor]) -> bool:
        """Whether exp(log_size) of the prior and x is not integrable at some finite place."""
        rows = self.rows[:CHUNK]
        law = self.law(rows)
        places = torch.cat([self.features(rows), law.low, law.high], 1)
        inside = (places >= law.low) & (places <= law.high) & (places.abs() < FAR)
        if law.logarithmic:
            places, inside = places.log(), inside & (places > 0)
        for side in (-1, 1):
            near, nearer = (
                log_size(law, places + side * step * (law.scale + places.abs())) + math.log(step)
                for step in (1e-8, 1e-11)
            )
            if (inside & (nearer > near - 0.01)).any():
                return True
        return False


@functools.lru_cache(maxsize=256)
def _slope(formula: sympy.Expr) -> sympy.Expr:
    return stabilise(formula).diff(THETA)


def is_finite(value: Value) -> bool:
    return bool(torch.as_tensor(value, dtype=torch.float64).isfinite().all())
