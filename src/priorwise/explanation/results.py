"""What `explain` and `solve` return."""

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
from torch.distributions import Distribution

from priorwise import calculus
from priorwise.calculus import report, symbols
from priorwise.errors import ObjectiveError
from priorwise.explanation.distributions import as_distribution
from priorwise.explanation.recognise import recognise
from priorwise.explanation.repair import Repair
from priorwise.objective.penalties import Penalty
from priorwise.objective.priors.distribution import describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Dressed(report.Report):
    """A result of the calculus, whose fields show through."""

    analysis: Any

    def __getattr__(self, name: str) -> Any:
        if name == "analysis" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.analysis, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.analysis)})

    def rows(self) -> list[report.Row]:
        return self.analysis.rows()

    def to_dict(self) -> dict[str, Any]:
        return self.analysis.to_dict()

    def to_json(self, indent: int | None = 2) -> str:
        """Every field, with formulas as text."""
        return json.dumps(self.to_dict(), indent=indent)


class Explanation(_Dressed):
    """Whether a penalty is a KL divergence, and to which prior. `print` gives the account.

    Besides `prior` and `repair`, it has every field of its `analysis`: `verdict`, `reason`,
    `log_prior`, `temperature`, `exact`, `unique`, `residual`, `conditions`, `normaliser`,
    `constant` and `checks`.
    """

    def __init__(
        self,
        analysis: calculus.Analysis,
        prior: Distribution | None = None,
        repair: Penalty | None = None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        """The arguments after the first are for what the analysis has no formula for."""
        self.analysis = analysis
        self._prior, self._repair, self._function = prior, repair, function

    @functools.cached_property
    def prior(self) -> Distribution | None:
        """The prior as a torch distribution, if it is proper and its constants have values."""
        found = self.analysis
        if self._prior or not found.proper or found.log_prior is None:
            return self._prior
        return as_distribution(found.log_prior, found.family.multiplicative, found.block)

    @functools.cached_property
    def repair(self) -> Penalty | None:
        """For a penalty that is not Bayesian, the KL that agrees with it as sigma tends to 0."""
        found = self.analysis
        return self._repair or (found.repair and Repair(found.repair, found.family))

    def rows(self) -> list[report.Row]:
        rows: list[report.Row] = []
        for label, value in self.analysis.rows():
            if label == "log prior":
                rows.append(("prior", self._prior_name()))
            if label == "repair" and self.repair is not None:
                rows.append(("repair", repr(self.repair)))
                label = "its formula"
            if label != "its log prior":
                rows.append((label, value))
        return rows

    def _prior_name(self) -> str | None:
        found = self.analysis
        known = self._prior
        if not known and found.proper and found.log_prior is not None:
            known = recognise(found.log_prior, found.family.multiplicative)
        return describe(known) if known else None

    def to_dict(self) -> dict[str, Any]:
        return self.analysis.to_dict() | {"prior": self._prior_name()}

    def plot(self) -> "Figure":
        """The penalty, its repair and the prior, as a Matplotlib figure."""
        from priorwise.explanation.curves import curves
        from priorwise.plots import plot_analysis

        return plot_analysis(
            self.analysis, **curves(self._function, self._prior, self._repair, self.analysis.family)
        )


class Solution(_Dressed):
    """What a template's unknown functions must be. It has every field of its `analysis`:
    `verdict`, `functions`, `constants`, `conditions`, `penalty` and `log_prior`."""

    def __init__(self, analysis: calculus.Solution, dimension: int | None = None) -> None:
        self.analysis, self._dimension = analysis, dimension

    def at(self, **values: float) -> Explanation:
        """The explanation of the solved penalty, once these constants have these values."""
        found = self.analysis
        if found.penalty is None:
            raise ObjectiveError(f"The template is {found.verdict}, so it has no penalty to use.")
        names = [constant.name for constant in symbols.constants_of(found.penalty)]
        if unknown := sorted(set(values) - set(names)):
            raise ObjectiveError(
                f"The solution has no constant {unknown[0]!r}. It has {', '.join(names) or 'none'}."
            )
        dimension = self._dimension
        return Explanation(
            calculus.analyse(found.penalty, found.family, None, values, dimension=dimension)
        )

    @functools.cached_property
    def prior(self) -> Distribution | None:
        """The prior, if it is proper and no constant is left in it. Otherwise, use `at`."""
        log_prior: sympy.Expr | None = self.analysis.log_prior
        return None if log_prior is None or symbols.constants_of(log_prior) else self.at().prior
