# TEMPORARY-SHIM
from priorwise.objective.penalties.penalty import of_mu_and_sigma as of_mu_and_sigma  # noqa
from priorwise.objective.penalties.penalty import call_adapted as _call  # noqa
