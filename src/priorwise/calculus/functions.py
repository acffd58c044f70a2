# TEMPORARY-SHIM
from priorwise.calculus.formula.grammar import SPELLINGS as SPELLINGS  # noqa
from priorwise.calculus.formula.grammar import is_writable as is_writable  # noqa
