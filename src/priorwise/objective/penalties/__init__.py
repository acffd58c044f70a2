"""Penalties: what the posterior costs, as a formula, a function or a KL to a prior.

Read `penalty` first: its `Penalty` says how to add one. The divergences other than the KL are in
`objective.divergences`. Pickles find each class by its name here.
"""

from priorwise.objective.penalties.form import Form
from priorwise.objective.penalties.function_kl import FunctionKL
from priorwise.objective.penalties.grouped import Grouped
from priorwise.objective.penalties.kl import KL, ByName
from priorwise.objective.penalties.penalty import (
    FormulaPenalty,
    FunctionPenalty,
    Penalty,
    Sum,
    as_penalty,
)

__all__ = [
    "KL",
    "ByName",
    "Form",
    "FormulaPenalty",
    "FunctionKL",
    "FunctionPenalty",
    "Grouped",
    "Penalty",
    "Sum",
    "as_penalty",
]
