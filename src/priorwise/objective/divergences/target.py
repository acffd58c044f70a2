"""One parameter's prior as the target of a divergence: its moments, its poles and its mass."""

import functools
import math
from collections.abc import Callable

import sympy
import torch
from torch import Tensor

from priorwise.calculus import THETA
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate, stabilise
from priorwise.objective.priors.prior import LINE, LOC, NORMAL, POSITIVES, SCALE, Density
from priorwise.quadrature.chunks import CHUNK
from priorwise.quadrature.integrand import Integrand, features_by_weight, rows_of, value_at
from priorwise.quadrature.log_space import FAR, Univariate, quantiles

Value = float | Tensor  # one number for all weights, or a tensor in the prior's own shape
# The normal scores of the quantiles that give a prior's centre, its scale, and cuts in its tails.
_SCORES = (0.0, -1.0, 1.0, -3.0, 3.0, -6.5, 6.5)


class Target:
    """A prior's density, with what divergences need to know of it worked out once.

    Its constants may be tensors, which broadcast to `shape`. Each entry of that shape is a *row*,
    so a prior that is the same for all weights has one row. A prior on the positive numbers is
    `logarithmic`: it is handled as a density of x = log(theta), and any other as one of x = theta.
    """

    def __init__(self, density: Density) -> None:
        self.density = density
        self.logarithmic = density.support == POSITIVES
        shapes = (value.shape for value in density.values.values() if isinstance(value, Tensor))
        self.shape = torch.broadcast_shapes(*shapes)
        self._moments: dict[bool, tuple[Value, Value]] = {}

    @functools.cached_property
    def rows(self) -> Tensor:
        return torch.arange(self.shape.numel(), device="cpu")

    @functools.cached_property
    def _values(self) -> dict[str, Value]:
        return {
            name: self.column(value) if isinstance(value, Tensor) and value.ndim else float(value)
            for name, value in self.density.values.items()
        }

    def column(self, value: Value) -> Tensor:
        """A value as a float64 column, with one entry per row."""
        wide = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        return wide.expand(self.shape).reshape(-1, 1)

    def _as_value(self, column: Tensor) -> Value:
        return column.reshape(self.shape) if self.shape else float(column)

    @functools.cached_property
    def _log_density(self) -> Integrand:
        """The log-density of x. A formula is rewritten to hold where exp(x) is beyond float64."""
        if not self.logarithmic:
            return self.density.integrand
        if function := self.density.function:
            return lambda x, **values: function(x.exp(), **values) + x
        on_logs = self.density.log_density.xreplace({THETA: sympy.exp(THETA)})
        return sympy.expand_log(on_logs) + THETA

    @functools.cached_property
    def _normal(self) -> tuple[Value, Value] | None:
        """The mean and sd of x, if its log-density is a quadratic."""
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

    def distribution(self, rows: Tensor) -> Univariate:
        """The prior of these rows, on their device."""
        centre, scale, marks = (part.to(rows.device)[rows] for part in self._layout)
        return self._distribution(rows, centre, scale, marks)

    def _distribution(
        self, rows: Tensor, centre: Tensor, scale: Tensor, marks: Tensor
    ) -> Univariate:
        values = {
            name: value.to(rows.device)[rows] if isinstance(value, Tensor) else value
            for name, value in self._values.items()
        }
        low, high = (min(max(end, -FAR), FAR) for end in self.density.support)

        def at(function: Integrand, x: Tensor) -> Tensor:
            if not self.logarithmic and self.density.support != LINE:  # nodes round onto the ends
                x = x.clamp(math.nextafter(low, high), math.nextafter(high, low))
            if x.requires_grad and not self.logarithmic:  # and onto cusps, which have no gradient
                x = x.detach().where((x[:, :, None] == marks[:, None]).any(2), x)
            return value_at(function, values, x)

        # Autograd's second derivative of a mixture overflows, and the formula's does not.
        score = None if self.density.function else functools.partial(at, _score(self._log_density))
        return Univariate(
            log_density=functools.partial(at, self._log_density),
            centre=centre,
            scale=scale,
            low=torch.full_like(centre, low),
            high=torch.full_like(centre, high),
            marks=marks,
            logarithmic=self.logarithmic,
            known_score=score,
        )

    def _features(self, rows: Tensor) -> Tensor:
        """The values of theta at which the density may have a kink, a pole or a spike."""
        like = torch.zeros(len(rows), dtype=torch.float64, device="cpu")
        places = features_by_weight(self.density.integrand, rows_of(self._values, rows), like)[0]
        return places.nan_to_num(0.0, 0.0, 0.0)

    @functools.cached_property
    @torch.no_grad()
    def _layout(self) -> list[Tensor]:
        """Every row's centre, scale and marks."""
        chunks = map(self._locate_mass, self.rows.split(CHUNK))
        return [torch.cat(parts) for parts in zip(*chunks, strict=True)]

    def _locate_mass(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """These rows' centres, scales and marks, from the quantiles of a first integration."""
        features, zero = (
            self._features(rows),
            torch.zeros(len(rows), 1, dtype=torch.float64, device="cpu"),
        )
        if not self.density.proper:
            return zero, zero + 1, features
        prior = self._distribution(rows, zero, zero + 1, features)
        rule = prior.rule(prior.log_density)
        mass = prior.masses(rule)
        if not ((mass.sum(1) - 1).abs() < 1e-3).all():
            raise ObjectiveError(
                "The prior's density could not be integrated to 1. Give it one support for all "
                "weights and no very heavy tails or poles, or use pw.KL(prior)."
            )
        x = quantiles(rule.x, mass, mass.new_tensor(_SCORES))
        median, lower, upper, tails = x.tensor_split([1, 2, 3], 1)
        return median, (upper - lower) / 2, torch.cat([features, prior.theta(tails)], 1)

    @torch.no_grad()
    def map_rows(self, function: Callable[[Tensor], Tensor]) -> Value:
        """Applies a function from row numbers to a column to all rows, giving the prior's shape."""
        return self._as_value(torch.cat([function(rows) for rows in self.rows.split(CHUNK)]))

    def moments(self, logarithmic: bool = False) -> tuple[Value, Value]:
        """The mean and sd of theta, or of its logarithm. Infinite where they do not exist."""
        if normal := self.normal(logarithmic):
            return normal
        if logarithmic not in self._moments:
            mean = self.map_rows(lambda rows: self._moment(rows, logarithmic))
            sd = self.map_rows(
                lambda rows: self._moment(rows, logarithmic, self.column(mean)[rows])
            )
            self._moments[logarithmic] = mean, sd
        return self._moments[logarithmic]

    def _moment(self, rows: Tensor, logarithmic: bool, mean: Tensor | None = None) -> Tensor:
        """These rows' means or, given their means, their standard deviations."""
        prior = self.distribution(rows).on_logs() if logarithmic else self.distribution(rows)

        def variable(x: Tensor) -> Tensor:
            return x if logarithmic else prior.theta(x)

        # In standard units, since the integrals' errors are relative to 1.
        centre = variable(prior.centre)
        unit = variable(prior.centre + prior.scale) - centre
        if mean is None:
            found = centre + unit * prior.mean(lambda x: (variable(x) - centre) / unit)
            return found.masked_fill(found.abs() < 1e-11 * unit, 0.0)
        sd = unit * prior.mean(lambda x: ((variable(x) - mean) / unit) ** 2).sqrt()
        return sd.where(mean.isfinite(), math.inf)

    @torch.no_grad()
    def has_pole(self, log_size: Callable[[Univariate, Tensor], Tensor]) -> bool:
        """Whether exp(log_size(prior, x)) has a pole at a finite x that cannot be integrated."""
        rows = self.rows[:CHUNK]
        prior = self.distribution(rows)
        places = torch.cat([self._features(rows), prior.low, prior.high], 1)
        inside = (places >= prior.low) & (places <= prior.high) & (places.abs() < FAR)
        if prior.logarithmic:
            places, inside = places.log(), inside & (places > 0)
        unit = prior.scale + places.abs()
        # Near an integrable pole, the height times the distance from it falls towards 0.
        for side in (-1, 1):
            near, nearer = (
                log_size(prior, places + side * step * unit) + math.log(step)
                for step in (1e-8, 1e-11)
            )
            if (inside & (nearer > near - 0.01)).any():
                return True
        return False


@functools.lru_cache(maxsize=256)
def _score(formula: sympy.Expr) -> sympy.Expr:
    return stabilise(formula).diff(THETA)


def is_finite(value: Value) -> bool:
    return bool(torch.as_tensor(value, dtype=torch.float64).isfinite().all())
