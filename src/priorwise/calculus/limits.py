# TEMPORARY-SHIM
from priorwise.calculus.formula.grammar import MAX_DEPTH as MAX_DEPTH  # noqa
from priorwise.calculus.formula.grammar import MAX_EXPONENT as MAX_EXPONENT  # noqa
from priorwise.calculus.formula.grammar import MAX_DIGITS as MAX_DIGITS  # noqa
from priorwise.calculus.formula.grammar import MAX_INDEX as MAX_INDEX  # noqa
from priorwise.calculus.formula.grammar import MAX_SECONDS as MAX_SECONDS  # noqa
from priorwise.calculus.formula.grammar import checked_power as power  # noqa
from priorwise.calculus.formula.grammar import check_exponential as check_exponential  # noqa
from priorwise.calculus.formula.grammar import check_numbers as check_numbers  # noqa
