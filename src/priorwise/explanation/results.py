"""What `explain` and `solve` return: the calculus's results, with torch objects beside them."""

import functools
import json
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.distributions import Distribution

from priorwise import calculus
from priorwise.calculus.formula import symbols
from priorwise.calculus.theorems.proper import log_tails
from priorwise.calculus.theorems.results import Displayable, Row
from priorwise.errors import ObjectiveError
from priorwise.explanation.distributions import as_distribution, recognise
from priorwise.explanation.repair import Repair
from priorwise.explanation.setting import trainable
from priorwise.objective.penalties import KL, Grouped, Penalty
from priorwise.objective.priors import FanIn
from priorwise.objective.priors.from_torch import describe_distribution
from priorwise.objective.priors.prior import FormulaPrior

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _AnalysisWrapper(Displayable):
    """A wrapper that has every field of the calculus's result, `analysis`, as an attribute."""

    analysis: Any

    def __getattr__(self, name: str) -> Any:
        if name == "analysis" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.analysis, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.analysis)})

    def rows(self) -> list[Row]:
        return self.analysis.rows()

    def to_dict(self) -> dict[str, Any]:
        return self.analysis.to_dict()

    def to_json(self, indent: int | None = 2) -> str:
        """Every field, with formulas as text."""
        return json.dumps(self.to_dict(), indent=indent)


class Explanation(_AnalysisWrapper):
    """The verdict on whether a penalty is a KL divergence, and to which prior. `print` shows it.

    Besides `summary`, `code`, `remedy`, `prior` and `repair`, it has the fields of its `analysis`:
    `verdict`, `reason`, `log_prior`, `temperature`, `exact`, `unique`, `residual`, `conditions`,
    `normaliser`, `constant` and `checks`.

    >>> explanation = Explanation(calculus.analyse("(mu**2 + sigma**2)/8 - log(sigma)"))
    >>> explanation.verdict, explanation.prior
    ('bayesian', Normal(loc: 0.0, scale: 2.0))
    """

    reading: Mapping[str, Any] = MappingProxyType({})  # how it was asked, as fields of `Account`

    def __init__(
        self,
        analysis: calculus.Analysis,
        prior: Distribution | None = None,
        repair: Penalty | None = None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        """`prior`, `repair` and the penalty's `function` stand in where there is no formula."""
        self.analysis = analysis
        self._prior, self._repair, self._function = prior, repair, function

    @functools.cached_property
    def prior(self) -> Distribution | None:
        """The prior as a torch distribution, if it is proper and its constants have values."""
        analysis = self.analysis
        if self._prior or not analysis.proper or analysis.log_prior is None:
            return self._prior
        return as_distribution(analysis.log_prior, analysis.family.multiplicative, analysis.block)

    @functools.cached_property
    def repair(self) -> Penalty | None:
        """For a penalty that is not Bayesian, the KL that agrees with it as sigma tends to 0."""
        if self._repair is not None or self.analysis.repair is None:
            return self._repair
        return Repair(self.analysis.repair, self.analysis.family)

    @functools.cached_property
    def remedy(self) -> Penalty | None:
        """The KL that the summary advises. Unlike the repair's, its prior is always proper.

        None if the verdict is undecided.
        """
        account, family = self._account, self.analysis.family
        groups: Any = account.group_size
        if self.analysis.verdict == "undecided":
            return None
        if self._prior is not None:
            return KL(self._prior)
        if (log_prior := account.advised_log_prior) is not None:
            remedy = KL(FormulaPrior(log_prior, positive=family.multiplicative))
            return remedy if groups is None else Grouped(remedy, groups)
        if self._repair is None or account.given_repair_is_proper is None:
            return KL(FanIn())
        if account.given_repair_is_proper:
            return self._repair
        tails = calculus.kl(log_tails((), family.multiplicative), family)
        return self._repair + Penalty(sympy.expand(tails.closed + family.entropy))

    @functools.cached_property
    def _account(self) -> calculus.Account:
        """The analysis in words, with what is known of it only as torch objects."""
        facts: dict[str, Any] = {"is_text": False}
        if self._prior is not None:
            facts["given_prior"] = describe_distribution(self._prior)
        if self._repair is not None:
            facts["given_repair"] = repr(self._repair)
            if self._repair.kl_prior is not None:
                facts["given_repair_is_proper"] = self._repair.kl_prior.at(None).proper
        return calculus.Account(self.analysis, **facts | dict(self.reading))

    @property
    def summary(self) -> str:
        """In plain words: what the penalty is, and what to use instead."""
        return self._account.summary

    @property
    def code(self) -> str | None:
        """A call of `pw.fit` that follows the summary's advice, as text."""
        return self._account.code

    def details(self) -> str:
        """The printed account, followed by the constants and each condition of the theorem."""
        return self._account.details()

    def rows(self) -> list[Row]:
        return self._account.rows()

    def to_text(self) -> str:
        return self._account.to_text()

    def _repr_markdown_(self) -> str:
        return self._account._repr_markdown_()

    def _prior_name(self) -> str | None:
        analysis = self.analysis
        known = self._prior
        if not known and analysis.proper and analysis.log_prior is not None:
            known = recognise(analysis.log_prior, analysis.family.multiplicative)
        return describe_distribution(known) if known else None

    def to_dict(self) -> dict[str, Any]:
        return self._account.to_dict() | {"prior": self._prior_name()}

    def plot(self) -> "Figure":
        """Draws the penalty, its repair and the prior, and returns the Matplotlib figure."""
        from priorwise.plots import plot_analysis

        curves = {} if self._function is None else {"penalty": self._function}
        prior: Any = None if self.analysis.block else self._prior  # a block is cut by its formula
        if self._repair is not None and self._repair.kl_prior is not None:
            family = trainable(self.analysis.family)
            curves["repair"] = functools.partial(self._repair.each, family=family)
            prior = self._repair.kl_prior
        if prior is not None:
            kl = KL(prior)
            curves["log_prior"] = lambda theta: -kl(theta, family="dirac")
        on_arrays = {name: _on_arrays(curve) for name, curve in curves.items()}
        return plot_analysis(self.analysis, **on_arrays)


class Solution(_AnalysisWrapper):
    """What the unknown functions in a penalty's template must be for it to be a KL divergence.

    It has every field of its `analysis`: `verdict`, `functions`, `constants`, `conditions`,
    `penalty` and `log_prior`.
    """

    def __init__(self, analysis: calculus.Solution, dimension: int | None = None) -> None:
        self.analysis, self._dimension = analysis, dimension

    def at(self, **values: float) -> Explanation:
        """The explanation of the solved penalty, once these constants have these values."""
        analysis = self.analysis
        if analysis.penalty is None:
            raise ObjectiveError(
                f"The template is {analysis.verdict}, so it has no penalty to use."
            )
        names = [constant.name for constant in symbols.constants_of(analysis.penalty)]
        if unknown := sorted(set(values) - set(names)):
            raise ObjectiveError(
                f"The solution has no constant {unknown[0]!r}. It has {', '.join(names) or 'none'}."
            )
        return Explanation(
            calculus.analyse(
                analysis.penalty, analysis.family, constants=values, dimension=self._dimension
            )
        )

    @functools.cached_property
    def prior(self) -> Distribution | None:
        """The prior, if it is proper and no constant is left in it. Otherwise, use `at`."""
        log_prior: sympy.Expr | None = self.analysis.log_prior
        return None if log_prior is None or symbols.constants_of(log_prior) else self.at().prior


def _on_arrays(function: Callable[..., Tensor]) -> Callable[..., np.ndarray]:
    """A torch function as one of NumPy arrays that broadcast, which is what a plot takes."""

    @torch.no_grad()
    def on_arrays(*arguments: Any) -> np.ndarray:
        tensors = (torch.as_tensor(x, dtype=torch.float64) for x in arguments)
        return function(*torch.broadcast_tensors(*tensors)).numpy()

    return on_arrays
