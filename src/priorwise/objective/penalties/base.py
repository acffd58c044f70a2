# TEMPORARY-SHIM
from priorwise.objective.penalties.penalty import LangevinTerms as LangevinTerms  # noqa
from priorwise.objective.penalties.penalty import Penalty as Penalty  # noqa
from priorwise.objective.penalties.penalty import FormulaPenalty as Formula  # noqa
from priorwise.objective.penalties.penalty import FunctionPenalty as Function  # noqa
from priorwise.objective.penalties.penalty import Sum as Sum  # noqa
from priorwise.objective.penalties.penalty import as_penalty as as_penalty  # noqa
