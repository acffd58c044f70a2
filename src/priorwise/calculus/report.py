# TEMPORARY-SHIM
from priorwise.calculus.theorems.results import Row as Row  # noqa
from priorwise.calculus.theorems.results import Displayable as Report  # noqa
from priorwise.calculus.theorems.results import up_to_a_constant as up_to_a_constant  # noqa
from priorwise.calculus.theorems.results import as_plain_data as plain  # noqa
