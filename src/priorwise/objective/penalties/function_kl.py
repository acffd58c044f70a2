"""The penalty on the function that a model computes, rather than on its weights."""

from typing import Any

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Family, Site
from priorwise.objective.penalties.form import Form
from priorwise.objective.penalties.penalty import Penalty
from priorwise.objective.priors.gaussian_process import GaussianProcess


class FunctionKL(Penalty):
    """The KL divergence from the model's outputs to a Gaussian process, at some context inputs.

    The posterior is the Gaussian that minimises it for the linearised network (Wild, Hu and
    Sejdinovic, 2022; Cinquin and Bamler, 2025). For labels it acts on the logits.

    >>> FunctionKL(GaussianProcess("periodic", period=7), context=(0, 100))
    FunctionKL(GaussianProcess('periodic', period=7))

    Args:
        process: a `pw.priors.GaussianProcess`.
        context: where the prior holds, besides at training inputs: an array of inputs, a tuple
            `(low, high)` of numbers or of one for each column, or a function that gives so many
            random inputs. By default, the data's range and a margin.
    """

    is_on_function = True

    def __init__(self, process: GaussianProcess, context: Any = None) -> None:
        if not isinstance(process, GaussianProcess):
            raise ObjectiveError(
                f"FunctionKL needs a prior on functions, not {process!r}. Give "
                "pw.priors.GaussianProcess(...), or use pw.KL for a prior on the weights."
            )
        self.process, self.context = process, context

    def form(self, family: Family, site: Site | None) -> Form:
        raise ObjectiveError(
            f"{self!r} depends on the whole network and its inputs, so it has no formula in single "
            "weights, and no prior on them. Give it to pw.fit as `penalty`, alone or in a sum."
        )

    def __repr__(self) -> str:
        return f"FunctionKL({self.process!r})"
