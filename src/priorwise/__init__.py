"""Translate between penalties and priors, and train any PyTorch model with them."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from priorwise._util.runtime import collector_paused

if TYPE_CHECKING:
    from priorwise import errors as errors
    from priorwise import plots as plots
    from priorwise.certification import certify as certify
    from priorwise.engine import callbacks as callbacks
    from priorwise.engine.heuristic import Heuristic as Heuristic
    from priorwise.explanation import explain as explain
    from priorwise.explanation import solve as solve
    from priorwise.models.statistical import Model as Model
    from priorwise.models.statistical import Positive as Positive
    from priorwise.objective import families as families
    from priorwise.objective import losses as losses
    from priorwise.objective import priors as priors
    from priorwise.objective.divergences import MMD as MMD
    from priorwise.objective.divergences import Alpha as Alpha
    from priorwise.objective.divergences import Beta as Beta
    from priorwise.objective.divergences import Fisher as Fisher
    from priorwise.objective.divergences import Gamma as Gamma
    from priorwise.objective.divergences import Jeffreys as Jeffreys
    from priorwise.objective.divergences import Renyi as Renyi
    from priorwise.objective.divergences import ReverseKL as ReverseKL
    from priorwise.objective.divergences import Wasserstein as Wasserstein
    from priorwise.objective.families import Particles as Particles
    from priorwise.objective.penalties import KL as KL
    from priorwise.objective.penalties import FunctionKL as FunctionKL
    from priorwise.objective.penalties import Grouped as Grouped
    from priorwise.objective.penalties import Penalty as Penalty
    from priorwise.objective.priors import FanIn as FanIn
    from priorwise.results import Posterior as Posterior
    from priorwise.results import load as load
    from priorwise.training.fit import fit as fit
    from priorwise.training.laplace import laplace as laplace
    from priorwise.training.sweep import sweep as sweep
    from priorwise.training.variational import Variational as Variational

# Names load on first use, so that the import is quick and the calculus runs without torch.
_MODULES = {
    "callbacks": "priorwise.engine.callbacks",
    "errors": "priorwise.errors",
    "families": "priorwise.objective.families",
    "losses": "priorwise.objective.losses",
    "plots": "priorwise.plots",
    "priors": "priorwise.objective.priors",
}
_HOMES = {
    "Alpha": "priorwise.objective.divergences",
    "Beta": "priorwise.objective.divergences",
    "Fisher": "priorwise.objective.divergences",
    "Gamma": "priorwise.objective.divergences",
    "Jeffreys": "priorwise.objective.divergences",
    "MMD": "priorwise.objective.divergences",
    "Renyi": "priorwise.objective.divergences",
    "ReverseKL": "priorwise.objective.divergences",
    "Wasserstein": "priorwise.objective.divergences",
    "FanIn": "priorwise.objective.priors",
    "FunctionKL": "priorwise.objective.penalties",
    "Grouped": "priorwise.objective.penalties",
    "Heuristic": "priorwise.engine.heuristic",
    "KL": "priorwise.objective.penalties",
    "Model": "priorwise.models.statistical",
    "Positive": "priorwise.models.statistical",
    "Particles": "priorwise.objective.families",
    "Penalty": "priorwise.objective.penalties",
    "Posterior": "priorwise.results",
    "Variational": "priorwise.training.variational",
    "certify": "priorwise.certification",
    "explain": "priorwise.explanation",
    "fit": "priorwise.training.fit",
    "laplace": "priorwise.training.laplace",
    "load": "priorwise.results",
    "solve": "priorwise.explanation",
    "sweep": "priorwise.training.sweep",
}
__all__ = [*_MODULES, *_HOMES]


def _imported(module: str) -> Any:
    # Imports make no garbage, and looking for it among torch's objects takes a third of their time.
    with collector_paused():
        return importlib.import_module(module)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        value = _imported(_MODULES[name])
    elif name in _HOMES:
        value = getattr(_imported(_HOMES[name]), name)
    elif name == "__version__":
        value = importlib.import_module("importlib.metadata").version("priorwise")
    else:
        raise AttributeError(f"module 'priorwise' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


class _PickledModuleFinder:
    """Lets `pickle` find the classes that an earlier release kept in modules that are now gone.

    Python asks it last, so only about a module that does not exist.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if not name.startswith("priorwise."):
            return None
        from priorwise.migrations.old_modules import spec_for

        return spec_for(name)


sys.meta_path.append(_PickledModuleFinder)
