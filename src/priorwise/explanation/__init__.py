"""The calculus's results dressed as penalties and torch distributions, and black-box audits."""

from priorwise.explanation.entry import explain, solve
from priorwise.explanation.results import Explanation, Solution

__all__ = ["Explanation", "Solution", "explain", "solve"]
