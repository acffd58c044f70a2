"""The heuristic of Wolinski et al., Section 6.2, for any penalty.

A penalty implies a prior. Multiplying its logarithm narrows it, and the multiple to use is the one
that makes it as wide as a good initialisation: gain**2 / fan-in in variance.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise._util.pickling import reduced
from priorwise.calculus import THETA
from priorwise.engine.groups import ParameterGroup, penalties_of
from priorwise.engine.prior_scaling import is_normal
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.info import ModelInfo
from priorwise.objective.block import Site
from priorwise.objective.families import Family
from priorwise.objective.penalties import KL, Penalty
from priorwise.objective.priors.prior import LOC, SCALE, Density, FormulaPrior, Prior, normal
from priorwise.quadrature import features
from priorwise.quadrature.integrand import value_at
from priorwise.quadrature.table import Table

_NORMAL_QUARTILES = 1.3489795003921634  # their distance apart, in sds
_FARTHEST_LOG_POWER = 24
_POWER, _LOG_MASS = sympy.Symbol("power", positive=True), sympy.Symbol("log mass", real=True)


class Match(NamedTuple):
    """One layer's answer: `factor` times its penalty implies `density` to this `power`.

    `log_mass` is the logarithm of that power's integral.
    """

    factor: float
    density: Density
    power: float
    log_mass: float


@dataclass(frozen=True)
class Heuristic:
    """The factor that makes the penalty's prior as wide as a good initialisation.

    For the default prior it is 1 / gain**2. Without a `gain`, it is that of the model's
    activation. Eq. 15 has two readings, which differ in the entropy term: the penalty is
    multiplied by the factor, or with `rescale` it becomes a KL to the matched prior, at factor 1.

    Pass one to `fit`, as in `factor=pw.Heuristic(gain=2**0.5)`.
    """

    gain: float | None = None
    rescale: bool = False

    def __post_init__(self) -> None:
        if self.gain is not None:
            object.__setattr__(self, "gain", number("gain", self.gain, above=0))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, "priorwise", vars(self))  # an estimator's pickle may hold one

    def factor(self, info: ModelInfo, groups: Sequence[ParameterGroup]) -> float:
        """The one factor that comes nearest to matching all the layers."""
        return _overall(self._matches(info, groups))

    def apply(
        self, info: ModelInfo, groups: Sequence[ParameterGroup]
    ) -> tuple[float, dict[str, Penalty]]:
        """The factor, and the penalties by name. Layers that need other factors have weights."""
        matches, given = self._matches(info, groups), penalties_of(groups)
        if self.rescale:
            matched = KL(_MatchedPrior({site.name: match for site, match in matches.items()}))
            return 1.0, {s.name: matched if s in matches else p for s, p in given.items()}
        factor = _overall(matches)
        weighted = functools.cache(lambda weight, p: p if weight == 1 else weight * p)
        return factor, {
            site.name: weighted(
                _rounded(matches[site].factor / factor if site in matches else 1), penalty
            )
            for site, penalty in given.items()
        }

    def _matches(self, info: ModelInfo, groups: Sequence[ParameterGroup]) -> dict[Site, Match]:
        gain = self.gain or info.activation_gain
        families = {site: group.family.at(site) for group in groups for site in group.sites}
        found: dict[Any, Match] = {}
        matches = {}
        for site, penalty in penalties_of(groups).items():
            if not site.positive:  # no initialisation says how wide those should be
                temperature, density = _implied(penalty, families[site], site)
                width = gain * site.spread
                _require_one_width(density, penalty)
                key = (density.integrand, temperature, width, *map(_first, density.values.values()))
                if key not in found:
                    found[key] = _match(density, temperature, width, penalty)
                matches[site] = found[key]._replace(density=density)
        if not matches:
            raise ObjectiveError("The heuristic has no rule for positive weights. Give a factor.")
        return matches


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _overall(matches: dict[Site, Match]) -> float:
    """The geometric mean of the factors, over all the weights."""
    logs = sum(site.size * math.log(match.factor) for site, match in matches.items())
    return _rounded(math.exp(logs / sum(site.size for site in matches)))


def _implied(penalty: Penalty, family: Family, site: Site) -> tuple[float, Density]:
    """The temperature T and the prior, if the penalty is T times a KL, or else of its repair."""
    (weight, term), *others = penalty.terms
    if (prior := term.kl_prior) is not None and not others and not prior.is_coupled(site):
        return weight, prior.at(site)
    priors = (term.named_prior for _, term in penalty.terms)
    fan_in = any(prior is not None and prior.depends_on_fan_in for prior in priors)
    return _explained(penalty, family, site.spread**-2 if fan_in else None)


@functools.lru_cache(maxsize=64)
def _explained(penalty: Penalty, family: Family, fan_in: float | None) -> tuple[float, Density]:
    from priorwise.explanation import explain  # most fits never need it

    found = explain(penalty, family, constants={"fan_in": fan_in} if fan_in else None)
    if found.log_prior is not None and found.log_prior.free_symbols <= {THETA}:
        return float(found.temperature or 1), FormulaPrior(found.log_prior, None).at(None)
    if found.repair is not None and (prior := found.repair.kl_prior) is not None:
        return 1.0, prior.at(None)
    raise ObjectiveError(
        f"The heuristic matches a penalty's prior to the initialisation, and {penalty!r} implies "
        f"none for a single weight (it is {found.verdict}). Give a factor, or use factor='auto'."
    )


def _first(value: float | Tensor) -> float:
    return float(value.flatten()[0]) if isinstance(value, Tensor) else value


def _require_one_width(density: Density, penalty: Penalty) -> None:
    for name, value in density.values.items():
        if name != LOC.name and isinstance(value, Tensor) and (value != _first(value)).any():
            raise ObjectiveError(
                f"The width of {penalty!r} differs from weight to weight, so no one factor matches "
                "it to the initialisation. Give a factor, or use factor='auto'."
            )


def _match(density: Density, temperature: float, width: float, penalty: Penalty) -> Match:
    """Matches the sd to `width`, or the quartiles to a Gaussian's where there is no sd."""
    values = {name: _first(value) for name, value in density.values.items()}
    if is_normal(density):
        power = (values[SCALE.name] / width) ** 2
        return Match(power / temperature, density, power, 0.0)
    marks = features(density.integrand, values)
    tensors = {
        name: torch.tensor(value, dtype=torch.float64, device="cpu")
        for name, value in values.items()
    }

    def table(power: float) -> Table:
        return Table(lambda t: power * value_at(density.integrand, tensors, t), marks, -math.inf)

    by_quartiles = density.proper and not math.isfinite(_sd(table(1.0)))

    def excess(log_power: float) -> float:
        narrowed = table(math.exp(log_power))
        quartiles = narrowed.icdf(torch.tensor([0.25, 0.75], dtype=torch.float64, device="cpu"))
        spread = float(quartiles.diff()) / _NORMAL_QUARTILES if by_quartiles else _sd(narrowed)
        return math.log(min(max(spread / width, 1e-9), 1e9))

    log_power = _root(excess)
    if log_power is None:
        raise ObjectiveError(
            f"No multiple of {penalty!r} implies a prior of width {width:.3g}, as the heuristic "
            "needs: it is improper, or has several modes. Give a factor, or use factor='auto'."
        )
    power = math.exp(log_power)
    return Match(power / temperature, density, power, table(power).log_normaliser)


def _sd(table: Table) -> float:
    mean = table.moment(1)
    return math.sqrt(table.moment(2, mean)) if math.isfinite(mean) else math.inf


def _root(excess: Callable[[float], float]) -> float | None:
    """The root of a falling function, if it passes through 0 rather than jumps over it."""
    from scipy.optimize import brentq

    excess = functools.cache(excess)
    side = math.copysign(2.0, excess(0.0))
    for far in (side * step for step in range(1, _FARTHEST_LOG_POWER // 2 + 1)):
        if excess(far) * side <= 0:
            root = brentq(excess, far - side, far, xtol=1e-7)
            return root if abs(excess(root)) < 1e-3 else None
    return None


class _MatchedPrior(Prior):
    """Each parameter's implied prior, raised to its power and normalised."""

    def __init__(self, matches: dict[str, Match]) -> None:
        self._matches = matches

    def at(self, site: Site | None) -> Density:
        if site is None:
            raise ObjectiveError("The heuristic's prior differs by layer, so it needs a model.")
        _, density, power, log_mass = self._matches[site.name]
        if is_normal(density):
            return normal(density.values[LOC.name], density.values[SCALE.name] / math.sqrt(power))
        if function := density.function:
            return Density(
                density.log_density,
                density.values,
                function=lambda theta, **values: power * function(theta, **values) - log_mass,
            )
        values = {**density.values, _POWER.name: power, _LOG_MASS.name: log_mass}
        return Density(_POWER * density.log_density - _LOG_MASS, values)

    def __repr__(self) -> str:
        return "the prior matched to the initialisation"
