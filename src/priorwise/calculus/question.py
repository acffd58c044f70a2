# TEMPORARY-SHIM
from priorwise.calculus.theorems.question import Question as Question  # noqa
from priorwise.calculus.theorems.question import pose as pose  # noqa
from priorwise.calculus.formula.parser import read as read  # noqa
