"""The losses, penalties, priors and families in the pickles of 0.3.0, and all that they held.

Such a pickle names the module that defined each class, and holds the object's attributes.
"""

from collections.abc import Mapping
from typing import Any

# The classes that kept their names, by the module that exports them and then by their old module.
_MOVED = {
    "objective.families": {
        "objective.families.base": "Family",
        "objective.families.by_quantile": "FromDensity Gamma",
        "objective.families.particles": "Particles",
        "objective.families.shapes": "Gumbel Laplace Logistic StudentT Uniform",
    },
    "objective.losses": {
        "objective.losses.base": "Likelihood Loss",
        "objective.losses.bernoulli": "Bernoulli",
        "objective.losses.categorical": "Categorical",
        "objective.losses.from_distribution": "FromDistribution",
        "objective.losses.function": "Unstated",
        "objective.losses.poisson": "Poisson",
    },
    "objective.distributions": {"objective.losses.densities": "LogRatePoisson SharedStudentT"},
    "objective.penalties": {
        "objective.penalties.base": "Penalty Sum",
        "objective.penalties.blocks": "Grouped",
        "objective.penalties.by_name": "ByName",
    },
    "objective.priors": {
        "objective.priors.base": "Density Prior",
        "objective.priors.distribution": "DistributionPrior",
        "objective.priors.fan_in": "FanIn",
        "objective.priors.fitted": "FittedPrior",
        "objective.priors.formula": "FormulaPrior",
        "objective.priors.function": "FunctionPrior",
        "objective.priors.joint": "JointNormal",
        "objective.priors.named": "GeneralisedNormal Horseshoe Periodic ScaleMixture SpikeAndSlab",
        "objective.priors.pretrained": "Pretrained",
    },
    "objective.divergences": {
        "objective.divergences.fisher": "Fisher",
        "objective.divergences.mmd": "MMD",
        "objective.divergences.powers": "Alpha Beta Gamma Renyi",
        "objective.divergences.reverse": "Jeffreys ReverseKL",
        "objective.divergences.wasserstein": "Wasserstein",
    },
    "calculus": {"calculus.divergence": "Divergence"},
}

PICKLED_CLASSES: dict[str, str | None] = {
    f"{old}.{name}": f"{home}.{name}"
    for home, modules in _MOVED.items()
    for old, names in modules.items()
    for name in names.split()
} | {
    "objective.losses.function.Function": "objective.losses.FunctionLoss",
    "objective.penalties.base.Formula": "objective.penalties.FormulaPenalty",
    "objective.penalties.base.Function": "objective.penalties.FunctionPenalty",
    "objective.penalties.arguments._call": "objective.penalties.penalty.call_adapted",
    # A repair holds the calculus's family, and so the function that gives its moments.
    "calculus.moments.gaussian": "calculus.families.gaussian_moment",
    "calculus.moments.gumbel": "calculus.families.gumbel_moment",
    "calculus.moments.laplace": "calculus.families.laplace_moment",
    "calculus.moments.logistic": "calculus.families.logistic_moment",
    "calculus.moments.student_t": "calculus.families.student_t_moment",
    "calculus.moments.uniform": "calculus.families.uniform_moment",
    "calculus.own_family._moment_of_density": "calculus.custom_families._moment_of_density",
    "calculus.own_family._moment_of_transform": "calculus.custom_families._moment_of_transform",
    # These were only in caches, which a constructor makes anew.
    "objective.priors.distribution._log_prob": None,
    "objective.priors.distribution._Slot": None,
    "objective.quadrature.integrand.value_at": None,
    "objective.quadrature.table.Table": None,
}

# The constructor's argument that each attribute held, where their names differ.
_ARGUMENT_NAMES = {
    "_function": "function",
    "_given": "log_density",
    "_name": "name",
    "_positive": "positive",
    "_terms": "terms",
    "_weights": "weights",
    "expression": "formula",
}


def current_arguments(state: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments, perhaps among other things, from a pickle of any release."""
    if "version" in state:
        return dict(state["arguments"])
    arguments = {_ARGUMENT_NAMES.get(name, name): value for name, value in state.items()}
    if "ignore_index" in state:  # a Categorical
        arguments.setdefault("label_smoothing", 0.0)
    if "_homes" in state:  # a FittedPrior held its block under each parameter's name
        arguments["blocks"] = list({id(q): q for q in state["_homes"].values()}.values())
    return arguments


def current_attributes(kind: type, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a user's subclass, with today's names for those that it inherits."""
    ancestors = {c.__name__ for c in kind.__mro__ if c.__module__.startswith("priorwise.")}
    current = dict(attributes)
    if "LogDensity" in ancestors and "log_density" not in current:
        current.pop("_table", None)  # a cache, of a class that is gone
        for old in ("_given", "_name", "_positive"):
            current[_ARGUMENT_NAMES[old]] = current.pop(old)
    if "Pretrained" in ancestors and "weights" not in current:
        current["weights"] = current.pop("_weights")
    return current
