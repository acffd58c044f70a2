# TEMPORARY-SHIM
from priorwise.calculus.theorems.results import checks_of_doubt as of_doubt  # noqa
from priorwise.calculus.theorems.results import checks_of_prior as of_prior  # noqa
from priorwise.calculus.theorems.results import checks_of_refusal as of_refusal  # noqa
